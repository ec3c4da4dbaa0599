//! The namespaces that a whole run lives in.
//!
//! A program that calls [`enter`] runs three times. The *caller* is what was started, and only waits. The *keeper*
//! is in a process group of its own, so whatever ends the caller leaves it to clean up. The *inside* has new
//! network, mount and process namespaces and does the work; when it ends, the kernel ends all that it started.

use std::env;
use std::fs;
use std::io;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio, exit};
use std::thread;

use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, geteuid};

use crate::cgroup::{self, Group};
use crate::shell::{sh, until};

/// The address of the inside on the bridge that every node's uplink joins.
pub const CLOUD_IP: &str = "10.201.0.1";
pub const BRIDGE: &str = "cloud";

const ROLE: &str = "HOLDFAST_WORLD_ROLE";
const FOLDER: &str = "HOLDFAST_WORLD_FOLDER";
const CGROUP: &str = "HOLDFAST_WORLD_CGROUP";
const HOST_PID: &str = "HOLDFAST_WORLD_PID";

/// Runs this program again inside new namespaces, and returns only there.
pub fn enter() {
    match env::var(ROLE).as_deref() {
        Ok("inside") => {
            sh(&format!(
                "ip link set lo up
                 ip link add {BRIDGE} address 02:00:00:00:00:01 up type bridge
                 ip address add {CLOUD_IP}/24 dev {BRIDGE}
                 echo 1 >/proc/sys/net/ipv4/ip_forward"
            ));
        }
        Ok("keeper") => exit(keep()),
        _ => exit(call()),
    }
}

/// The run's folder for disks, keys and logs.
pub fn folder() -> PathBuf {
    env::var_os(FOLDER).expect("world::enter comes first").into()
}

/// The path by which `nsenter --net` joins the inside's network from the host.
pub fn network_namespace() -> String {
    format!("/proc/{}/ns/net", env::var(HOST_PID).unwrap())
}

pub(crate) fn cgroup() -> Group {
    Group::decode(&env::var(CGROUP).unwrap())
}

fn again(wrapper: &[&str], role: &str) -> Command {
    let mut command = Command::new(wrapper[0]);
    command.args(&wrapper[1..]).arg(env::current_exe().unwrap()).args(env::args_os().skip(1)).env(ROLE, role);
    command
}

fn call() -> i32 {
    assert!(geteuid().is_root(), "namespaces need root; use sudo");
    let delegated = ["systemd-run", "--scope", "--quiet", "--collect", "--property=Delegate=yes"];
    let wrapper: &[&str] = if cgroup::needs_delegation() { &delegated } else { &["env"] };
    let mut keeper = again(wrapper, "keeper").process_group(0).stdin(Stdio::piped()).spawn().unwrap();
    // The kernel closes this however we end, and that tells the keeper. `wait` would close it at once.
    let _lifeline = keeper.stdin.take();
    keeper.wait().unwrap().code().unwrap_or(1)
}

fn keep() -> i32 {
    // Not TMPDIR, which may be under /var or /run: each node has its own of those.
    let folder = tempfile::Builder::new().prefix("holdfast-").tempdir_in("/tmp").unwrap().keep();
    let group = Group::base().child(&folder.file_name().unwrap().to_string_lossy());
    group.hand_down();

    let script = format!(
        "{HOST_PID}=$$ exec setpriv --pdeathsig KILL unshare --net --mount --pid --mount-proc --kill-child tini -- \"$@\""
    );
    let mut command = again(&["sh", "-c", &script, "sh"], "inside");
    command.env(FOLDER, &folder).env(CGROUP, group.encode()).stdin(Stdio::null());
    for name in ["http_proxy", "https_proxy", "all_proxy", "no_proxy"] {
        command.env_remove(name).env_remove(name.to_uppercase());
    }
    let mut inside = command.spawn().unwrap();
    let pid = Pid::from_raw(inside.id().cast_signed());
    thread::spawn(move || {
        let _ = io::copy(&mut io::stdin(), &mut io::sink());
        let _ = kill(pid, Signal::SIGKILL);
    });
    let code = inside.wait().unwrap().code();

    until("the run's processes to end", || group.remove());
    if code.is_some_and(|code| code != 0) || env::var_os("HOLDFAST_KEEP").is_some() {
        keep_only_logs(&folder);
        eprintln!("The logs are in {}", folder.display());
    } else {
        fs::remove_dir_all(&folder).unwrap();
    }
    code.unwrap_or(1)
}

fn keep_only_logs(folder: &Path) {
    for entry in fs::read_dir(folder).unwrap().flatten() {
        let path = entry.path();
        if entry.file_type().unwrap().is_dir() {
            keep_only_logs(&path);
            let _ = fs::remove_dir(path);
        } else if path.extension().is_none_or(|extension| extension != "log") {
            fs::remove_file(path).unwrap();
        }
    }
}

/// Sends a command's output to the end of a log.
pub fn log_to<'a>(command: &'a mut Command, log: &Path) -> &'a mut Command {
    let file = fs::File::options().create(true).append(true).open(log).unwrap();
    command.stdin(Stdio::null()).stdout(file.try_clone().unwrap()).stderr(file)
}

/// Starts a program on the cloud's side that lasts as long as the run, with a log of its name.
#[expect(clippy::zombie_processes, reason = "the end of the namespace reaps it")]
pub fn daemon(program: &Path, arguments: &[impl AsRef<std::ffi::OsStr>]) {
    let log = folder().join(program.file_name().unwrap()).with_extension("log");
    log_to(Command::new(program).args(arguments).current_dir(folder()), &log).spawn().unwrap();
}
