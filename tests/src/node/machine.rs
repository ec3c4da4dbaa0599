//! One boot of a node: its namespaces, mounts and cgroup, and the processes inside.

use std::fs;
use std::path::Path;
use std::process::{Child, Command};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::cgroup::Group;
use crate::shell::{find, tail, until};
use crate::world::{self, log_to};

/// The kubelet sets these for the whole kernel unless they already have its values. A node sees plain files.
const KERNEL_WIDE: [(&str, &str); 6] = [
    ("kernel/keys/root_maxbytes", "25000000"),
    ("kernel/keys/root_maxkeys", "1000000"),
    ("kernel/panic", "10"),
    ("kernel/panic_on_oops", "1"),
    ("vm/overcommit_memory", "1"),
    ("vm/panic_on_oom", "0"),
];

/// The disk's file is held through a mount of its own, so that a test can make the node's root read-only.
const MOUNTS: &str = "
mount --bind $PWD $PWD
cd $PWD
mount -o loop,noinit_itable disk.img disk
mkdir -p disk/var/lib disk/var/log disk/var/tmp
ln -sfn ../run disk/var/run
for tree in etc opt; do
    mkdir -p disk/upper/$tree disk/work/$tree
    mount -t overlay -o lowerdir=/$tree,upperdir=disk/upper/$tree,workdir=disk/work/$tree overlay /$tree
done
mount --bind disk/var /var
mount -t tmpfs -o mode=755 tmpfs /run
mkdir /run/masks
mask() { echo $2 >/run/masks/${1##*/}; mount --bind /run/masks/${1##*/} /proc/sys/$1; }
mask kernel/random/boot_id $(cat /proc/sys/kernel/random/uuid)
umount --lazy /sys
mount -t sysfs sysfs /sys
";

/// A program in a node's process namespace. Dropping it kills it.
pub struct Process {
    /// `nsenter` or `unshare`, which stays outside and ends when the program does.
    parent: Child,
    pid: Option<Pid>,
}

impl Process {
    pub(super) fn start(command: &mut Command, log: &Path) -> Self {
        let mut parent = log_to(command, log).spawn().unwrap();
        let children = format!("/proc/{0}/task/{0}/children", parent.id());
        let pid = find("a process to start", || match fs::read_to_string(&children).ok()?.trim().parse() {
            Ok(pid) => Some(Some(Pid::from_raw(pid))),
            Err(_) => parent.try_wait().unwrap().map(|_| None),
        });
        Self { parent, pid }
    }

    /// Its id as the harness sees it.
    pub fn pid(&self) -> Pid {
        self.pid.expect("the process ended as soon as it started")
    }

    /// Whether it has not ended.
    pub fn is_running(&mut self) -> bool {
        self.parent.try_wait().unwrap().is_none()
    }

    /// Stops it where it is. A machine cannot go off until it is let go.
    pub fn freeze(&self) -> Frozen {
        kill(self.pid(), Signal::SIGSTOP).unwrap();
        Frozen([self.pid(), Pid::from_raw(self.parent.id().cast_signed())])
    }

    /// Sends a signal, waits for the end, and returns the exit code if there is one.
    pub fn stop(&mut self, signal: Signal) -> Option<i32> {
        if let (true, Some(pid)) = (self.is_running(), self.pid) {
            let _ = kill(pid, signal);
        }
        self.wait()
    }

    /// Waits for the end, and returns the exit code if there is one.
    pub fn wait(&mut self) -> Option<i32> {
        find("a process to end", || self.parent.try_wait().unwrap()).code()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.stop(Signal::SIGKILL);
    }
}

/// Dropping it lets a stopped process go on, and its `nsenter`, which stops when the process does.
#[must_use]
pub struct Frozen([Pid; 2]);

impl Drop for Frozen {
    fn drop(&mut self) {
        for pid in self.0 {
            let _ = kill(pid, Signal::SIGCONT);
        }
    }
}

/// Dropping it ends every process inside, and with them the mounts and the network.
pub(super) struct Machine {
    pub init: Process,
    group: Group,
}

impl Machine {
    /// Boots from `disk.img` in this folder.
    pub fn boot(name: &str, folder: &Path) -> Self {
        let group = world::cgroup().child(name);
        let masks: String = KERNEL_WIDE.iter().map(|(key, value)| format!("mask {key} {value}\n")).collect();
        let script = format!(
            "{MOUNTS}{masks}{}mount --make-rshared /
             echo {name} >/proc/sys/kernel/hostname
             ip link set lo up
             : >up
             exec tini -- sleep infinity",
            group.mount_script()
        );
        let unshare = "exec unshare --net --mount --pid --uts --ipc --cgroup --mount-proc --kill-child sh -ec \"$0\"";
        let mut command = Command::new("sh");
        command.args(["-ec", &(group.join_script() + unshare), &script]).current_dir(folder);
        let log = folder.join("boot.log");
        let mut init = Process::start(&mut command, &log);
        until("the node to boot", || {
            assert!(init.is_running(), "{name} did not boot: {}", tail(&log, 10));
            fs::remove_file(folder.join("up")).is_ok()
        });
        group.hand_down();
        Self { init, group }
    }

    /// A command that runs its arguments inside, with an empty environment.
    pub fn enter(&self) -> Command {
        let nsenter = format!("exec nsenter -t {} --net --mount --pid --uts --ipc --cgroup -- \"$@\"", self.init.pid());
        let mut command = Command::new("/bin/sh");
        command.args(["-ec", &(self.group.join_script() + &nsenter), "sh"]).env_clear();
        command
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        self.init.stop(Signal::SIGKILL);
        until("the node's cgroup to empty", || self.group.remove());
    }
}
