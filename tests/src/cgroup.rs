//! A cgroup of the run's own in every hierarchy, and one below it for each node.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use serde_json::json;

use crate::shell::{quote, until};

const ROOT: &str = "/sys/fs/cgroup";
/// Under v2 a group that hands controllers down may hold no process, so its processes go here.
const LEAF: &str = "init";

/// Whether the machine has cgroup v2 alone.
pub fn is_unified() -> bool {
    Path::new(ROOT).join("cgroup.controllers").exists()
}

/// Whether a run must ask systemd for a subtree.
pub fn needs_delegation() -> bool {
    is_unified() && Path::new("/run/systemd/system").exists()
}

/// One folder in each hierarchy, with the hierarchy's controllers; those of v2 are the empty string.
#[derive(Clone)]
pub struct Group(Vec<(String, PathBuf)>);

impl Group {
    /// The group below which this process may make its own.
    pub fn base() -> Self {
        let membership = fs::read_to_string("/proc/self/cgroup").unwrap();
        let places = membership.lines().filter_map(|line| {
            let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
            let mount = mount_point(controllers);
            let own = mount.join(path.trim_start_matches('/'));
            // Without systemd to delegate, a v2 group that we share with a shell can pass on no controller.
            let usable = own.is_dir() && (!is_unified() || needs_delegation());
            mount.is_dir().then(|| (controllers.to_owned(), if usable { own } else { mount }))
        });
        let base = Self(places.collect());
        if needs_delegation() {
            base.hand_down();
        }
        base
    }

    /// Makes a group below this one.
    pub fn child(&self, name: &str) -> Self {
        let places = self.0.iter().map(|(controllers, parent)| {
            let folder = parent.join(name);
            fs::create_dir(&folder).unwrap_or_else(|error| panic!("{}: {error}", folder.display()));
            if controllers.split(',').any(|controller| controller == "cpuset") {
                for file in ["cpuset.cpus", "cpuset.mems"] {
                    fs::write(folder.join(file), fs::read(parent.join(file)).unwrap()).unwrap();
                }
            }
            (controllers.clone(), folder)
        });
        Self(places.collect())
    }

    /// Lets the groups below use every v2 controller that this one has.
    pub fn hand_down(&self) {
        for (_, folder) in self.0.iter().filter(|(controllers, _)| controllers.is_empty()) {
            let read = |file| fs::read_to_string(folder.join(file)).unwrap();
            fs::create_dir_all(folder.join(LEAF)).unwrap();
            // One may fork or end meanwhile.
            until("the group to be empty", || {
                let left = read("cgroup.procs");
                left.lines().for_each(|it| _ = fs::write(folder.join(LEAF).join("cgroup.procs"), it));
                left.is_empty()
            });
            for controller in read("cgroup.controllers").split_whitespace() {
                fs::write(folder.join("cgroup.subtree_control"), format!("+{controller}")).unwrap();
            }
        }
    }

    /// Shell commands by which a shell enters this group.
    pub fn join_script(&self) -> String {
        let line = |(_, folder): &(String, PathBuf)| {
            let place = if folder.join(LEAF).is_dir() { folder.join(LEAF) } else { folder.clone() };
            format!("echo 0 >{}\n", quote(place.join("cgroup.procs")))
        };
        self.0.iter().map(line).collect()
    }

    /// Shell commands that mount the same hierarchies inside a cgroup namespace.
    pub fn mount_script(&self) -> String {
        if is_unified() {
            return format!("mount -t cgroup2 cgroup2 {ROOT}\n");
        }
        let mut script = format!("mount -t tmpfs tmpfs {ROOT}\n");
        for (controllers, _) in &self.0 {
            let point = quote(mount_point(controllers));
            let kind = match controllers.as_str() {
                "" => "cgroup2".to_owned(),
                named if named.starts_with("name=") => format!("cgroup -o none,{named}"),
                listed => format!("cgroup -o {listed}"),
            };
            script += &format!("mkdir {point}; mount -t {kind} cgroup {point}\n");
            for alias in controllers.split(',').filter(|alias| alias != controllers) {
                script += &format!("ln -s {point} {ROOT}/{alias}\n");
            }
        }
        script
    }

    /// Removes the group and all below it. False while a process is still inside.
    pub fn remove(&self) -> bool {
        self.0.iter().filter(|(_, folder)| folder.exists() && remove_tree(folder).is_err()).count() == 0
    }

    /// Text for the environment of another process.
    pub fn encode(&self) -> String {
        json!(self.0).to_string()
    }

    /// The reverse of [`Self::encode`].
    pub fn decode(text: &str) -> Self {
        Self(serde_json::from_str(text).unwrap())
    }
}

fn mount_point(controllers: &str) -> PathBuf {
    match controllers {
        "" if is_unified() => ROOT.into(),
        "" => Path::new(ROOT).join("unified"),
        _ => Path::new(ROOT).join(controllers.trim_start_matches("name=")),
    }
}

fn remove_tree(folder: &Path) -> io::Result<()> {
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            remove_tree(&entry.path())?;
        }
    }
    fs::remove_dir(folder)
}
