//! Where a container's cgroup has its files.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};

const ROOT: &str = "/sys/fs/cgroup";

#[derive(Debug, PartialEq)]
pub enum Cgroup {
    /// A folder for each controller.
    V1(BTreeMap<String, PathBuf>),
    V2(PathBuf),
}

impl Cgroup {
    /// It is read before the process runs, as that may move itself further down.
    pub fn of(pid: u32) -> io::Result<Self> {
        let is_unified = Path::new(ROOT).join("cgroup.controllers").exists();
        Ok(Self::read(&std::fs::read_to_string(format!("/proc/{pid}/cgroup"))?, is_unified))
    }

    fn read(text: &str, is_unified: bool) -> Self {
        let mut lines = text.lines().filter_map(|it| it.split_once(':')?.1.split_once(":/"));
        if is_unified {
            return Self::V2(Path::new(ROOT).join(lines.find(|it| it.0.is_empty()).unwrap_or_default().1));
        }
        let folders = lines
            .flat_map(|(all, path)| all.split(',').map(move |it| (it.into(), Path::new(ROOT).join(all).join(path))));
        Self::V1(folders.collect())
    }

    /// A file's name starts with its controller's, as in `memory.stat`.
    pub fn file(&self, name: &str) -> PathBuf {
        match self {
            Self::V1(all) => {
                name.split('.').next().and_then(|it| all.get(it)).map(|it| it.join(name)).unwrap_or_default()
            }
            Self::V2(folder) => folder.join(name),
        }
    }

    /// Empty where the kernel lacks it.
    pub fn text(&self, name: &str) -> String {
        std::fs::read_to_string(self.file(name)).unwrap_or_default()
    }
}

/// The lines of a file such as `memory.stat`.
pub fn pairs(text: &str) -> impl Iterator<Item = (&str, u64)> {
    text.lines().filter_map(|it| it.split_once(' ').and_then(|(key, number)| Some((key, number.parse().ok()?))))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_is_found_under_either_version() {
        let text = "3:cpu,cpuacct:/pods/a:b\n2:memory:/pods/a\n0::/pods/c\n";
        let [old, new] = [false, true].map(|it| Cgroup::read(text, it));
        assert_eq!(old.file("cpuacct.usage"), Path::new("/sys/fs/cgroup/cpu,cpuacct/pods/a:b/cpuacct.usage"));
        assert_eq!(old.text("pids.current"), "");
        assert_eq!(new.file("memory.stat"), Path::new("/sys/fs/cgroup/pods/c/memory.stat"));
    }
}
