//! A sandbox with no pause container. Its containers need only `/proc/ID/ns`, and a thread that does nothing has that.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, mpsc};
use std::time::SystemTime;

use holdfast_sys::file::At;
use holdfast_sys::sync::lock;
use nix::sched::{CloneFlags, setns, unshare};
use tokio::sync::oneshot;

use crate::bundle::Spec;
use crate::reaper::Exit;

const STACK: usize = 64 << 10;

/// All that a pause container would leave for the others to see.
#[derive(Debug, PartialEq)]
pub struct Plan {
    network: Option<PathBuf>,
    new: CloneFlags,
    hostname: String,
    sysctls: Vec<(PathBuf, String)>,
}

/// Dropping it ends the thread.
pub struct Holder {
    pub thread: u32,
    end: Mutex<Option<(mpsc::Sender<()>, oneshot::Sender<Exit>)>>,
}

impl Plan {
    /// `None` where the sandbox asks for more. The runtime then makes it, or says what is wrong with it.
    pub fn of(sandbox: &Spec) -> Option<Self> {
        let mut plan =
            Self { network: None, new: CloneFlags::empty(), hostname: sandbox.hostname.clone(), sysctls: Vec::new() };
        for namespace in &sandbox.linux.namespaces {
            match (&*namespace.r#type, &*namespace.path) {
                ("ipc", "") => plan.new |= CloneFlags::CLONE_NEWIPC,
                ("uts", "") => plan.new |= CloneFlags::CLONE_NEWUTS,
                ("mount" | "pid" | "cgroup", "") => {}
                ("network", path) if !path.is_empty() => plan.network = Some(path.into()),
                _ => return None,
            }
        }
        for (key, value) in &sandbox.linux.sysctl {
            let name = key.strip_prefix("net.").filter(|it| plan.network.is_some() && !it.contains('/'))?;
            plan.sysctls.push((format!("/proc/sys/net/{}", name.replace('.', "/")).into(), value.clone()));
        }
        let can_be_named = plan.hostname.is_empty() || plan.new.contains(CloneFlags::CLONE_NEWUTS);
        (sandbox.is_bare() && can_be_named && sandbox.hooks.values().all(Vec::is_empty)).then_some(plan)
    }

    /// It changes the calling thread alone.
    fn enter(self) -> io::Result<()> {
        if let Some(path) = &self.network {
            File::open(path).and_then(|it| Ok(setns(it, CloneFlags::CLONE_NEWNET)?)).at(path)?;
        }
        unshare(self.new)?;
        if !self.hostname.is_empty() {
            nix::unistd::sethostname(&self.hostname).at(Path::new(&self.hostname))?;
        }
        self.sysctls.iter().try_for_each(|(file, value)| std::fs::write(file, value).at(file))
    }
}

impl Holder {
    /// Also returns what tells of its end.
    pub async fn start(plan: Plan) -> io::Result<(Self, oneshot::Receiver<Exit>)> {
        let (tell, entered) = oneshot::channel();
        let (keep, released) = mpsc::channel();
        std::thread::Builder::new().name("sandbox".into()).stack_size(STACK).spawn(move || {
            let _ = tell.send(plan.enter().map(|()| nix::unistd::gettid().as_raw().unsigned_abs()));
            let _ = released.recv();
        })?;
        let thread = entered.await.map_err(io::Error::other)??;
        let (end, ended) = oneshot::channel();
        Ok((Self { thread, end: Some((keep, end)).into() }, ended))
    }

    /// As a signal would end a pause container. Returns whether it was there.
    pub fn end(&self, signal: u32) -> bool {
        let exit = Exit { status: signal.saturating_add(128), at: SystemTime::now() };
        lock(&self.end).take().map(|(_, end)| end.send(exit)).is_some()
    }

    /// A thread cannot have a process namespace of its own, so such a container would get the host's.
    pub fn is_asked_for_processes(&self, container: &Spec) -> bool {
        container.namespace("pid") == Some(&format!("/proc/{}/ns/pid", self.thread))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn plan(change: impl FnOnce(&mut Value)) -> Option<Plan> {
        let namespaces = json!([{"type": "network", "path": "/n"}, {"type": "uts"}, {"type": "pid"}, {"type": "ipc"}]);
        let linux = json!({"namespaces": namespaces, "sysctl": {"net.ipv4.ping_group_range": "0 9"}});
        let mut spec = json!({"annotations": {"holdfast.sandbox.bare": "true"}, "hostname": "till", "linux": linux});
        change(&mut spec);
        Plan::of(&serde_json::from_value(spec).unwrap())
    }

    #[test]
    fn nothing_of_the_hosts_is_set_and_what_is_unusual_is_left_to_the_runtime() {
        let sysctls = vec![("/proc/sys/net/ipv4/ping_group_range".into(), "0 9".into())];
        let new = CloneFlags::CLONE_NEWIPC | CloneFlags::CLONE_NEWUTS;
        assert_eq!(plan(|_| ()), Some(Plan { network: Some("/n".into()), new, hostname: "till".into(), sysctls }));
        for lost in [0, 1] {
            assert_eq!(plan(|it| it["linux"]["namespaces"][lost] = json!({"type": "mount"})), None);
        }
        for key in ["kernel.shm_rmid_forced", "net./../kernel/panic", "network"] {
            assert_eq!(plan(|it| it["linux"]["sysctl"][key] = "1".into()), None, "{key}");
        }
        assert_eq!(plan(|it| it["linux"]["namespaces"][3]["path"] = "/i".into()), None);
        assert_eq!(plan(|it| it["hooks"] = json!({"prestart": [{"path": "/h"}]})), None);
        assert_eq!(plan(|it| it["annotations"] = json!({})), None);
    }
}
