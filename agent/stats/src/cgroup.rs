//! Finds a cgroup's files. Everything here blocks.

use std::path::PathBuf;

use holdfast_core::cgroup::Version;
use holdfast_core::stats::cgroup::{Detail, Files, Memory};
use holdfast_resources::cgroup::tree;
use jiff::Timestamp;

/// One reading of a cgroup.
#[derive(Clone, Debug, Default)]
pub struct Usage {
    /// Its path from the root of the hierarchy.
    pub path: String,
    pub time: Timestamp,
    pub created: Option<Timestamp>,
    /// In nanoseconds.
    pub cpu: Option<u64>,
    pub memory: Option<Memory>,
    pub detail: Option<Box<Detail>>,
}

/// A cgroup, by its path from the root of every hierarchy.
#[derive(Clone, Copy)]
pub struct Group<'a>(pub &'a str);

pub fn is_unified() -> bool {
    tree::version() == Version::V2
}

/// A process's cgroup. Under v1 that is its place in the memory hierarchy.
pub fn of_process(pid: &str) -> Option<String> {
    let text = std::fs::read_to_string(format!("/proc/{pid}/cgroup")).ok()?;
    let wanted = if is_unified() { "" } else { "memory" };
    text.lines().find_map(|line| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        controllers.split(',').any(|it| it == wanted).then(|| path.to_owned())
    })
}

impl Group<'_> {
    fn folder(self, controller: &str) -> PathBuf {
        tree::folder(controller, self.0)
    }

    fn with<T>(self, look: impl FnOnce(&Files) -> T) -> T {
        let read = |file: &str| {
            // A file's name begins with its controller's. Stalls are counted only by v2, which most v1 hosts mount too.
            let hierarchy = if file.ends_with(".pressure") { "unified" } else { file.split('.').next()? };
            std::fs::read_to_string(self.folder(hierarchy).join(file)).ok()
        };
        look(&Files { unified: is_unified(), read: &read })
    }

    pub fn cpu(self) -> Option<u64> {
        self.with(|files| files.cpu())
    }

    pub fn memory(self) -> Option<Memory> {
        self.with(|files| files.memory())
    }

    /// `None` where there is no such cgroup.
    pub fn usage(self, detailed: bool) -> Option<Usage> {
        let memory = self.memory();
        let cpu = self.cpu();
        let time = Timestamp::now();
        // The folder's own time moves with each child that is made.
        let made = || self.folder("cpu").join("cgroup.procs").metadata().ok()?.modified().ok()?.try_into().ok();
        (cpu.is_some() || memory.is_some()).then(|| Usage {
            path: self.0.into(),
            time,
            created: detailed.then(made).flatten(),
            cpu,
            memory,
            detail: detailed.then(|| Box::new(self.with(|files| files.detail()))),
        })
    }

    /// The paths of the cgroups just below.
    pub fn children(self) -> Vec<String> {
        let entries = std::fs::read_dir(self.folder("cpu")).into_iter().flatten().flatten();
        let folders = entries.filter(|it| it.file_type().is_ok_and(|kind| kind.is_dir()));
        folders.map(|it| format!("{}/{}", self.0.trim_end_matches('/'), it.file_name().display())).collect()
    }

    /// The processes in it, and as many levels below as runtimes put them.
    pub fn processes(self, levels: u8) -> Vec<u32> {
        let text = std::fs::read_to_string(self.folder("cpu").join("cgroup.procs")).unwrap_or_default();
        let mut all: Vec<u32> = text.lines().filter_map(|line| line.parse().ok()).collect();
        if let Some(levels) = levels.checked_sub(1) {
            all.extend(self.children().iter().flat_map(|child| Group(child).processes(levels)));
        }
        all
    }
}
