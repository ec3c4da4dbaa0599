//! The cgroup filesystem. Paths are from the root of each hierarchy, with a leading '/'.

use std::collections::BTreeSet;
use std::fs::{self, OpenOptions};
use std::io::{self, ErrorKind, Write as _};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use holdfast_core::cgroup::{Bounds, Version, writes};
use holdfast_host::layout::file_name;
use holdfast_sys::file::{At, children, if_present};
use holdfast_sys::tree::{self, Mounts};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

const ROOT: &str = "/sys/fs/cgroup";
/// A kubelet that takes over restarts a pod whose cgroup lacks one of these that the kernel has.
const CONTROLLERS: [&str; 6] = ["cpu", "cpuset", "io", "memory", "hugetlb", "pids"];

pub fn version() -> Version {
    static VERSION: OnceLock<Version> = OnceLock::new();
    *VERSION.get_or_init(|| if Path::new(ROOT).join("cgroup.controllers").exists() { Version::V2 } else { Version::V1 })
}

/// Under v1, controllers that share a hierarchy each have a link to it.
pub fn folder(controller: &str, path: &str) -> PathBuf {
    match version() {
        Version::V1 => format!("{ROOT}/{controller}{path}").into(),
        Version::V2 => format!("{ROOT}{path}").into(),
    }
}

fn folders_in(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let entries = if_present(fs::read_dir(folder)).at(folder)?.into_iter().flatten().flatten();
    Ok(entries.filter(|it| it.file_type().is_ok_and(|it| it.is_dir())).map(|it| it.path()).collect())
}

fn hierarchies() -> io::Result<Vec<PathBuf>> {
    let all = match version() {
        Version::V1 => children(Path::new(ROOT))?,
        Version::V2 => vec![ROOT.into()],
    };
    let all: Vec<_> = all.into_iter().filter(|it| !it.is_symlink() && it.join("cgroup.procs").exists()).collect();
    if all.is_empty() { Err(io::Error::other(format!("no cgroup hierarchy is mounted at {ROOT}"))) } else { Ok(all) }
}

/// The cgroup's folder in each hierarchy that has it.
fn places(path: &str) -> io::Result<Vec<PathBuf>> {
    Ok(hierarchies()?.iter().map(|it| it.join(path.trim_start_matches('/'))).filter(|it| it.is_dir()).collect())
}

pub fn exists(path: &str) -> io::Result<bool> {
    Ok(!places(path)?.is_empty())
}

fn write(file: &Path, value: &str) -> io::Result<()> {
    OpenOptions::new().write(true).open(file)?.write_all(value.as_bytes())
}

fn read(file: &Path) -> String {
    fs::read_to_string(file).unwrap_or_default()
}

/// Makes the cgroup and those above it, in every hierarchy.
pub fn make(path: &str) -> io::Result<()> {
    for mut parent in hierarchies()? {
        for part in path.split('/').filter(|it| !it.is_empty()) {
            let folder = parent.join(part);
            match fs::create_dir(&folder) {
                Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
                outcome => outcome.at(&folder)?,
            }
            match version() {
                Version::V1 => inherit_cpuset(&parent, &folder)?,
                Version::V2 => hand_down(&parent),
            }
            parent = folder;
        }
    }
    Ok(())
}

/// A new v1 cpuset has no cores and no memory, and so can hold no process.
fn inherit_cpuset(parent: &Path, folder: &Path) -> io::Result<()> {
    for name in ["cpuset.cpus", "cpuset.mems"] {
        let file = folder.join(name);
        if read(&file) == "\n" {
            write(&file, &read(&parent.join(name))).at(&file)?;
        }
    }
    Ok(())
}

/// A controller that cannot be had matters only to a limit that needs it, and that reports it.
fn hand_down(parent: &Path) {
    let file = parent.join("cgroup.subtree_control");
    let given = read(&file);
    for controller in CONTROLLERS.iter().filter(|it| !given.split_whitespace().any(|given| given == **it)) {
        let _ = write(&file, &format!("+{controller}"));
    }
}

/// Writes every figure that it can, and returns the first failure.
pub fn set(path: &str, bounds: &Bounds) -> io::Result<()> {
    let mut outcome = Ok(());
    for it in writes(bounds, version()) {
        let file = folder(it.controller(), path).join(&it.file);
        let why = match write(&file, &it.value) {
            Err(error) if error.kind() != ErrorKind::NotFound => format!("cannot be set to {}: {error}", it.value),
            Err(_) if it.needed => format!("is missing; the {} controller must be enabled", it.controller()),
            _ => continue,
        };
        outcome = outcome.and(Err(io::Error::other(format!("{} {why}", file.display()))));
    }
    outcome
}

fn first_number(controller: &str, path: &str, v1: &str, v2: &str) -> i64 {
    let text = read(&folder(controller, path).join(if version() == Version::V1 { v1 } else { v2 }));
    text.split_whitespace().next().and_then(|it| it.parse().ok()).unwrap_or(0_i64).max(0)
}

/// The CPU quota and the memory limit in force; zero for none.
pub fn limits(path: &str) -> (i64, i64) {
    let memory = first_number("memory", path, "memory.limit_in_bytes", "memory.max");
    (first_number("cpu", path, "cpu.cfs_quota_us", "cpu.max"), memory)
}

/// The memory in use that cannot be dropped at once.
pub fn working_set(path: &str) -> i64 {
    let key = if version() == Version::V1 { "total_inactive_file " } else { "inactive_file " };
    let stat = read(&folder("memory", path).join("memory.stat"));
    let idle: i64 = stat.lines().find_map(|it| it.strip_prefix(key)?.parse().ok()).unwrap_or(0);
    first_number("memory", path, "memory.usage_in_bytes", "memory.current") - idle
}

/// The names of the cgroups directly below this one, in any hierarchy.
pub fn below(path: &str) -> io::Result<BTreeSet<String>> {
    let mut names = BTreeSet::new();
    for place in places(path)? {
        names.extend(folders_in(&place)?.iter().map(|it| file_name(it).to_owned()));
    }
    Ok(names)
}

fn deepest_first(folder: &Path, act: &impl Fn(&Path) -> io::Result<()>) -> io::Result<()> {
    let below = tree::walk(folder, Mounts::Skip, &mut |it| if it.is_folder { act(&it.path()) } else { Ok(()) });
    if_present(below).at(folder)?;
    act(folder)
}

/// Kills what is left in the cgroup and below it.
pub fn empty(path: &str) -> io::Result<()> {
    let kill_all = |folder: &Path| {
        // A process outside our PID namespace is listed as 0, which to kill(2) is our own group.
        let listed = read(&folder.join("cgroup.procs"));
        for pid in listed.lines().filter_map(|it| it.parse().ok()).filter(|pid| *pid > 1).map(Pid::from_raw) {
            if pid != Pid::this() {
                let _ = kill(pid, Signal::SIGKILL);
            }
        }
        Ok(())
    };
    places(path)?.iter().try_for_each(|place| deepest_first(place, &kill_all))
}

/// Fails while a process is still inside.
pub fn remove(path: &str) -> io::Result<()> {
    let remove = |folder: &Path| if_present(fs::remove_dir(folder)).at(folder).map(drop);
    places(path)?.iter().try_for_each(|place| deepest_first(place, &remove))
}
