//! A pod's network namespace, and the sysctls of whichever one a thread is in.

use std::fs::{self, File, OpenOptions};
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use holdfast_sys::file::At;
use nix::sched::{CloneFlags, setns};

use super::link::Stack;
use crate::error::{BAD_NAMESPACE, Context, Error, OTHER};
use crate::machine;

pub struct Namespace(File);

impl Namespace {
    /// Refuses the caller's own namespace, whose interfaces are the host's.
    pub fn open(path: &str) -> Result<Namespace, Error> {
        let refuse = |cause| Err(Error::new(BAD_NAMESPACE, format!("CNI_NETNS: {path:?} {cause}")));
        if !machine::is_namespace(path) {
            return refuse("is not a namespace");
        }
        let file = File::open(path).at(path.as_ref())?;
        let own = Path::new("/proc/thread-self/ns/net");
        if file.metadata()?.ino() == own.metadata().at(own)?.ino() {
            return refuse("is the plugin's own namespace");
        }
        Ok(Namespace(file))
    }

    /// For DEL, which goes on where the namespace is gone.
    pub fn if_present(path: &str) -> Result<Option<Namespace>, Error> {
        match Namespace::open(path) {
            Err(error) if error.code() == BAD_NAMESPACE => Ok(None),
            other => other.map(Some),
        }
    }

    pub fn file(&self) -> &File {
        &self.0
    }

    /// Works inside, on a thread that ends afterwards, so that no caller's thread ever leaves the host.
    pub fn enter<T: Send>(&self, work: impl FnOnce() -> Result<T, Error> + Send) -> Result<T, Error> {
        let inside = || setns(&self.0, CloneFlags::CLONE_NEWNET).context("entering CNI_NETNS").and_then(|()| work());
        std::thread::scope(|scope| {
            let thread = std::thread::Builder::new().spawn_scoped(scope, inside)?;
            thread.join().map_err(|_| Error::new(OTHER, "the work in CNI_NETNS was cut short"))?
        })
    }

    pub fn stack(&self) -> Result<Stack, Error> {
        self.enter(Stack::here)
    }
}

/// `name` is a path under `/proc/sys/net`.
pub fn sysctl(name: &str) -> Result<String, Error> {
    let path = Path::new("/proc/sys/net").join(name);
    Ok(fs::read_to_string(&path).at(&path)?.trim_end().into())
}

/// Writes only a change: `/proc/sys` may be read-only, and writing `forwarding` again resets other settings.
pub fn set_sysctl(name: &str, value: &str) -> Result<(), Error> {
    if sysctl(name).is_ok_and(|now| now == value) {
        return Ok(());
    }
    let path = Path::new("/proc/sys/net").join(name);
    Ok(OpenOptions::new().write(true).open(&path).and_then(|mut file| file.write_all(value.as_bytes())).at(&path)?)
}
