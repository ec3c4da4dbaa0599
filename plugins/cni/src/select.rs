//! Decides which network in the configuration folder is the pods'.

use std::path::{Path, PathBuf};

use holdfast_formats::{Invalid, invalid};
use holdfast_sys::file::children;

use crate::built_in::Standing;
use crate::config::{self, Config};
use crate::error::Error;
use crate::front;

/// The configuration folder, without our list.
pub struct Folder {
    path: PathBuf,
    /// In the runtime's order.
    files: Vec<(PathBuf, Result<Config, Error>)>,
    /// Cilium has renamed our list.
    displaced: bool,
}

pub enum Choice<'a> {
    Run(&'a Config),
    /// Keep ADD from any other network meanwhile.
    Await(String),
    StepAside(String),
    /// Our list cannot stay, and the runtime would use the wrong network.
    Conflict(String),
}

impl Folder {
    pub fn read(path: &Path) -> Result<Folder, Error> {
        let ours = |file: &Path| front::FILES.iter().any(|name| file.ends_with(name));
        let files = children(path)?.into_iter().filter(|f| config::has_config_suffix(f) && !ours(f) && !f.is_dir());
        let files = files.map(|file| (file.clone(), config::load(&file))).collect();
        let displaced = front::FILES.iter().any(|name| path.join(format!("{name}.cilium_bak")).exists());
        Ok(Folder { path: path.into(), files, displaced })
    }

    pub fn is_empty(&self) -> bool {
        self.files.is_empty()
    }

    /// A name under which our list sorts first.
    pub fn front_file(&self) -> Result<&'static str, Invalid> {
        let Some((first, _)) = self.files.first() else { return Ok(front::FILES[0]) };
        let file = front::FILES.into_iter().find(|name| self.path.join(name) < *first);
        file.ok_or_else(|| invalid!("{} sorts before every name of holdfast's list; rename it", first.display()))
    }

    pub fn choose(&self, named: Option<&str>) -> Choice<'_> {
        let chosen = named.map_or_else(|| self.first(), |name| self.by_name(name));
        if let Ok((file, config)) = chosen
            && let Some(reason) = owner(file, config)
        {
            return match self.first() {
                Ok((_, first)) if first.network == config.network => Choice::StepAside(reason),
                _ => Choice::Conflict(format!("{reason}, but another file sorts first, and the runtime would use it")),
            };
        }
        match (self.cilium(), named, chosen) {
            (Some(file), Some(name), _) => Choice::Conflict(cilium_renames(&format!("network {name}"), file)),
            (Some(file), None, _) => Choice::StepAside(cilium_owns(file)),
            (None, _, Ok((_, config))) => Choice::Run(config),
            (None, _, Err(reason)) => Choice::Await(reason.to_string()),
        }
    }

    /// The same, where the built-in network is on offer. `None` is for that network.
    pub fn choose_unless(&self, named: Option<&str>, built_in: Option<Standing>) -> Option<Choice<'_>> {
        match (built_in, self.cilium()) {
            (Some(Standing::Always), Some(file)) => {
                Some(Choice::Conflict(cilium_renames("the built-in network", file)))
            }
            (Some(Standing::Always), None) => None,
            (Some(Standing::Fallback), _) if named.is_none() && self.is_empty() => None,
            _ => Some(self.choose(named)),
        }
    }

    /// Cilium's file, once it has renamed our list.
    fn cilium(&self) -> Option<&Path> {
        self.usable().find(|(_, config)| self.displaced && runs(config, &["cilium-cni"])).map(|(file, _)| file)
    }

    /// containerd takes the first file, and fails if that one is broken.
    fn first(&self) -> Result<(&Path, &Config), Invalid> {
        match self.files.first() {
            Some((file, Ok(config))) => Ok((file, config)),
            Some((_, Err(error))) => Err(Invalid::of(error)),
            None => Err(invalid!("no network configuration in {}", self.path.display())),
        }
    }

    fn by_name(&self, name: &str) -> Result<(&Path, &Config), Invalid> {
        let mut matching = self.usable().filter(|(_, config)| config.network.name == name);
        let Some((file, config)) = matching.next() else {
            let broken = self.files.iter().filter_map(|(_, config)| config.as_ref().err());
            let broken: String = broken.map(|error| format!("; {error}")).collect();
            return Err(invalid!("waiting for network {name} in {}{broken}", self.path.display()));
        };
        match matching.find(|(_, other)| other.network != config.network) {
            Some((other, _)) => {
                Err(invalid!("{} and {} disagree about network {name}; remove one", file.display(), other.display()))
            }
            None => Ok((file, config)),
        }
    }

    pub fn usable(&self) -> impl Iterator<Item = (&Path, &Config)> {
        self.files.iter().filter_map(|(file, config)| Some((file.as_path(), config.as_ref().ok()?)))
    }
}

fn runs(config: &Config, kinds: &[&str]) -> bool {
    config.network.plugins.iter().any(|plugin| kinds.contains(&plugin.kind()))
}

pub fn is_multus(config: &Config) -> bool {
    runs(config, &["multus", "multus-shim"])
}

fn cilium_renames(wanted: &str, file: &Path) -> String {
    format!("{wanted} is wanted, but Cilium ({}) renames every other list", file.display())
}

fn cilium_owns(file: &Path) -> String {
    format!("Cilium ({}) renames rival lists, so CNI is left to the runtime", file.display())
}

/// Why this network cannot share the folder with our list.
fn owner(file: &Path, config: &Config) -> Option<String> {
    if is_multus(config) {
        let file = file.display();
        return Some(format!("Multus ({file}) delegates to the first list, so CNI is left to the runtime"));
    }
    runs(config, &["cilium-cni"]).then(|| cilium_owns(file))
}
