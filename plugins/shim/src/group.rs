//! Which shim serves a pod. Each has a folder, with its socket and a link to the bundle of each of its pods.
//!
//! One lock covers joining a shim and its decision to end, so a new pod never gets one that is leaving.

use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{MetadataExt, symlink};
use std::os::unix::net::{UnixListener, UnixStream};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use holdfast_sys::file::{At, children, if_present, make_folder};

use crate::bundle::Bundle;
use crate::flags::{Flags, SERVE};

const ROOT: &str = "/run/holdfast-shim";
/// What one kill can cost.
const MAX_PODS: usize = 16;

pub struct Group(pub PathBuf);

fn lock() -> io::Result<File> {
    let root = Path::new(ROOT);
    make_folder(root, 0o700)?;
    File::open(root).and_then(|it| it.lock().map(|()| it)).at(root)
}

/// A new build of this program takes no pod to the shims of an old one, which so end with their pods.
fn family(flags: &Flags, is_apart: bool) -> io::Result<String> {
    let own = fs::metadata("/proc/self/exe")?;
    let mut hasher = DefaultHasher::new();
    (own.ino(), own.mtime(), own.len(), &flags.address, &flags.namespace).hash(&mut hasher);
    Ok(format!("{:016x}-{}", hasher.finish(), if is_apart { "apart" } else { "plain" }))
}

/// Returns the address of a new pod's shim, which is started if need be.
pub fn admit(flags: &Flags, bundle: &Bundle, is_apart: bool) -> io::Result<String> {
    let family = family(flags, is_apart)?;
    let _alone = lock()?;
    for number in 0_u32.. {
        let group = Group(Path::new(ROOT).join(format!("{family}-{number}")));
        if UnixStream::connect(group.socket()).is_err() {
            group.start(flags)?;
        }
        if group.pods()? < MAX_PODS {
            let link = group.link(&flags.id);
            return if_present(fs::remove_file(&link))
                .and_then(|_| symlink(&bundle.0, &link))
                .at(&link)
                .map(|()| format!("unix://{}", group.socket().display()));
        }
    }
    Err(io::ErrorKind::QuotaExceeded.into())
}

impl Group {
    fn socket(&self) -> PathBuf {
        self.0.join("socket")
    }

    fn link(&self, id: &str) -> PathBuf {
        self.0.join("pods").join(id)
    }

    /// A link whose bundle has gone is that of a start which containerd gave up.
    fn pods(&self) -> io::Result<usize> {
        Ok(children(&self.0.join("pods"))?.iter().filter(|it| it.exists()).count())
    }

    /// The socket is open before the shim runs, so nobody waits for that.
    fn start(&self, flags: &Flags) -> io::Result<()> {
        if_present(fs::remove_dir_all(&self.0)).at(&self.0)?;
        make_folder(&self.0.join("pods"), 0o700)?;
        let listener = UnixListener::bind(self.socket()).at(&self.0)?;
        let mut shim = Command::new(std::env::current_exe()?);
        shim.args(["-namespace", &flags.namespace, "-address", &flags.address, SERVE]).current_dir(&self.0);
        shim.stdin(OwnedFd::from(listener))
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .process_group(0)
            .spawn()
            .map(drop)
    }

    /// Forgets a task that has gone. Where `is_idle` and no pod is on its way, it removes the folder, and returns that
    /// the shim is to end. It blocks.
    pub fn release(&self, id: &str, is_idle: bool) -> io::Result<bool> {
        let _alone = lock()?;
        if_present(fs::remove_file(self.link(id))).at(&self.0)?;
        if !is_idle || self.pods()? > 0 {
            return Ok(false);
        }
        fs::remove_dir_all(&self.0).at(&self.0).map(|()| true)
    }
}
