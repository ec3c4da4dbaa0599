//! Whether the host has a crun that works. It makes a container sooner than runc, but an old one refuses containerd's
//! specs, and a build may lack seccomp or systemd.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use holdfast_host::program::{self, Command};
use holdfast_host::shim;
use holdfast_sys::file::{At, children, make_folder};
use serde_json::{Value, json};

use super::Order;

const NAME: &str = "holdfast-crun-trial";
const PATIENCE: Duration = Duration::from_secs(60);

fn find() -> Option<PathBuf> {
    let folders = Vec::from_iter(std::env::split_paths(&std::env::var_os("PATH")?));
    folders.into_iter().map(|it| it.join("crun")).find(|it| it.is_absolute() && it.is_file())
}

/// A container with the host's programs, which looks whether it is confined.
fn spec(uses_systemd: bool) -> Value {
    let lent = ["/bin", "/lib", "/lib64", "/usr"].into_iter().filter(|it| Path::new(it).exists());
    let lent = lent.map(|it| json!({"destination": it, "source": it, "type": "bind", "options": ["bind", "ro"]}));
    let own =
        [("/proc", "proc"), ("/dev", "tmpfs")].map(|(at, it)| json!({"destination": at, "source": it, "type": it}));
    let script = "grep -q '^Seccomp:.2' /proc/self/status || { echo it applies no seccomp >&2; exit 1; }";
    let rule = json!({"names": ["reboot"], "action": "SCMP_ACT_ERRNO"});
    json!({
        "ociVersion": "1.3.0",
        "root": {"path": "rootfs"},
        "mounts": Vec::from_iter(lent.chain(own)),
        "process": {"cwd": "/", "args": ["sh", "-c", script], "env": ["PATH=/usr/bin:/bin"]},
        "linux": {
            "cgroupsPath": if uses_systemd { format!("system.slice:{NAME}:1") } else { format!("/{NAME}") },
            "namespaces": (["mount", "pid", "ipc", "uts", "network"].map(|it| json!({"type": it}))),
            "resources": {"devices": [{"allow": false, "access": "rwm"}], "cpu": {"shares": 2}},
            "seccomp": {"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [rule]},
        },
    })
}

async fn try_out(crun: &Path, uses_systemd: bool) -> anyhow::Result<()> {
    let bundle = Path::new("/run").join(NAME);
    make_folder(&bundle.join("rootfs"), 0o700)?;
    fs::write(bundle.join("config.json"), spec(uses_systemd).to_string()).at(&bundle)?;
    let ask = async |words: &[&str]| {
        let mut command = Command::new(crun);
        command.current_dir(&bundle).env_remove("NOTIFY_SOCKET").arg("--root").arg(bundle.join("state"));
        program::check(command.args(uses_systemd.then_some("--systemd-cgroup")).args(words), PATIENCE, &[]).await
    };
    let outcome = ask(&["run", NAME]).await;
    let _ = ask(&["delete", "--force", NAME]).await;
    // Only while empty, in case the host's folders should be mounted there still.
    children(&bundle.join("rootfs"))?.iter().try_for_each(|it| fs::remove_dir(it).at(it))?;
    fs::remove_dir_all(&bundle).at(&bundle)?;
    Ok(outcome.map(drop)?)
}

/// containerd's file does not name it, so pods of the stock shim stay with runc, and so do all once crun has gone.
pub async fn choose(order: &Order<'_>, uses_systemd: bool) -> anyhow::Result<()> {
    let mut found = find();
    if let Some(program) = &found
        && let Err(why) = try_out(program, uses_systemd).await
    {
        (order.say)(&format!("runc makes the containers, as a trial of crun failed: {why}"));
        found = None;
    }
    if found == shim::crun() {
        return Ok(());
    }
    let what = format!("have the shim use {}", found.as_deref().unwrap_or("runc".as_ref()).display());
    order.step(&what, async || Ok(shim::use_crun(found.as_deref())?)).await
}
