//! The command line of runc and crun, which make the containers.

use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use containerd_shim_protos::protobuf::Message;
use containerd_shim_protos::shim::oci::Options;
use holdfast_sys::file::{At, if_present, read_bounded};
use serde::Deserialize;

use crate::bundle::Bundle;
use crate::error::{Error, Result};
use crate::reaper::Reaper;

/// In the bundle, while the runtime may know the container.
const RECORD: &str = "holdfast-options";
const USUAL_ROOT: &str = "/run/containerd/runc";
const MAX_LOG: usize = 1 << 20;

pub struct Runtime {
    pub options: Options,
    root: PathBuf,
    bundle: Bundle,
}

/// One call, to which arguments and streams are still to be added.
pub struct Call {
    pub command: Command,
    name: &'static str,
    log: Scratch,
}

/// A file's name in the bundle. Dropping it removes the file.
pub struct Scratch(pub PathBuf);

impl Scratch {
    pub fn new(folder: &Path, kind: &str) -> Self {
        static COUNT: AtomicU64 = AtomicU64::new(0);
        Self(folder.join(format!("{}.{kind}", COUNT.fetch_add(1, Relaxed))))
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}

/// The one that `holdfast setup` has tried, while it is installed.
pub fn crun() -> Option<String> {
    fs::read_link(holdfast_formats::shim::CRUN).ok().filter(|it| it.exists())?.into_os_string().into_string().ok()
}

impl Runtime {
    pub fn new(options: Options, bundle: &Bundle, namespace: &str) -> Self {
        let root = Path::new(if options.root.is_empty() { USUAL_ROOT } else { &options.root }).join(namespace);
        Self { options, root, bundle: bundle.clone() }
    }

    pub fn recorded_in(bundle: &Bundle, namespace: &str) -> Option<Self> {
        Some(Self::new(Options::parse_from_bytes(&fs::read(bundle.0.join(RECORD)).ok()?).ok()?, bundle, namespace))
    }

    /// So that the container can be removed if the shim dies.
    pub fn record(&self) -> Result<()> {
        let file = self.bundle.0.join(RECORD);
        Ok(fs::write(&file, self.options.write_to_bytes()?).at(&file)?)
    }

    /// Any other may count on a sandbox's container, as gVisor does.
    pub fn is_plain(&self) -> bool {
        matches!(self.options.binary_name.rsplit('/').next(), Some("" | "runc" | "crun"))
    }

    pub fn scratch(&self, kind: &str) -> Scratch {
        Scratch::new(&self.bundle.0, kind)
    }

    fn command(&self) -> Command {
        let mut command =
            Command::new(if self.options.binary_name.is_empty() { "runc" } else { &self.options.binary_name });
        command.arg("--root").arg(&self.root).args(self.options.systemd_cgroup.then_some("--systemd-cgroup"));
        // With that variable, the runtime would wait for the container to tell systemd that it is ready.
        command.env_remove("NOTIFY_SOCKET");
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
        command
    }

    pub fn call(&self, name: &'static str) -> Call {
        let log = self.scratch("log");
        let mut command = self.command();
        command.args(["--log-format", "json", "--log"]).arg(&log.0).arg(name);
        Call { command, name, log }
    }

    pub async fn remove(&self, reaper: &Reaper, id: &str) -> Result<()> {
        match self.call("delete").with(["--force", id]).run(reaper).await {
            Err(Error::Runtime { said, .. }) if said.contains("does not exist") => {}
            outcome => outcome?,
        }
        Ok(if_present(fs::remove_file(self.bundle.0.join(RECORD))).map(drop)?)
    }

    /// The same with no need of the bundle, for a container that may never have been made.
    pub fn forced_removal(&self, id: &str) -> Command {
        let mut command = self.command();
        command.args(["delete", "--force", id]);
        command
    }
}

impl Call {
    pub fn with(mut self, arguments: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        self.command.args(arguments);
        self
    }

    pub async fn run(self, reaper: &Reaper) -> Result<()> {
        let program = PathBuf::from(self.command.get_program());
        let exit = reaper.spawn(self.command).at(&program)?.await.map_or(255, |it| it.status);
        if exit == 0 {
            return Ok(());
        }
        let said = last_error(&read_bounded(&self.log.0, MAX_LOG).unwrap_or_default());
        Err(Error::Runtime {
            command: self.name,
            said: said.unwrap_or(format!("{} ended with {exit}", program.display())),
        })
    }
}

fn last_error(log: &[u8]) -> Option<String> {
    #[derive(Deserialize)]
    struct Line {
        level: String,
        msg: String,
    }
    let lines = serde_json::Deserializer::from_slice(log).into_iter::<Line>().map_while(std::result::Result::ok);
    lines.filter(|it| it.level == "error").last().map(|it| it.msg.trim().into())
}
