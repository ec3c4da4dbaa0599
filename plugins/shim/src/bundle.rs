//! A task's folder, which containerd makes and removes.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};

use holdfast_formats::shim::{APART, BARE};
use holdfast_sys::file::At;
use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::error::Result;

const SANDBOX: &str = "io.kubernetes.cri.sandbox-id";
/// Ours alone, so it also says whose task this is.
const ADDRESS: &str = "holdfast-address";

#[derive(Clone)]
pub struct Bundle(pub PathBuf);

/// The little of `config.json` that matters here.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Spec {
    annotations: BTreeMap<String, String>,
    pub hostname: String,
    pub hooks: BTreeMap<String, Vec<IgnoredAny>>,
    pub linux: Linux,
    mounts: Vec<Mount>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Mount {
    options: Vec<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Linux {
    pub namespaces: Vec<Namespace>,
    pub sysctl: BTreeMap<String, String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Namespace {
    pub r#type: String,
    /// Empty for a new one.
    pub path: String,
}

impl Spec {
    /// `None` for a task that is no pod's. Another client than CRI may name streams of other kinds.
    pub fn sandbox(&self) -> Option<&str> {
        self.annotations.get(SANDBOX).map(String::as_str)
    }

    fn says(&self, annotation: &str) -> bool {
        self.annotations.get(annotation).is_some_and(|it| it == "true")
    }

    pub fn is_apart(&self) -> bool {
        self.says(APART)
    }

    pub fn is_bare(&self) -> bool {
        self.says(BARE)
    }

    /// A crun that was built for an old kernel claims to make those, and cannot.
    pub fn has_recursive_read_only_mount(&self) -> bool {
        self.mounts.iter().flat_map(|it| &it.options).any(|it| it == "rro")
    }

    /// Its path, unless it is the host's.
    pub fn namespace(&self, kind: &str) -> Option<&str> {
        self.linux.namespaces.iter().find(|it| it.r#type == kind).map(|it| &*it.path)
    }
}

impl Bundle {
    pub fn spec(&self) -> Result<Spec> {
        let file = self.0.join("config.json");
        Ok(serde_json::from_slice(&std::fs::read(&file).at(&file)?)?)
    }

    /// That of another task of the same namespace.
    pub fn beside(&self, id: &str) -> Self {
        Self(self.0.with_file_name(id))
    }

    pub fn rootfs(&self) -> PathBuf {
        self.0.join("rootfs")
    }

    pub fn pid_file(&self) -> PathBuf {
        self.0.join("init.pid")
    }

    pub fn pid(&self) -> io::Result<u32> {
        read_pid(&self.pid_file())
    }

    pub fn address(&self) -> io::Result<String> {
        let file = self.0.join(ADDRESS);
        std::fs::read_to_string(&file).at(&file)
    }

    /// After its own restart, containerd 1 finds the shim by the second file.
    pub fn note_address(&self, address: &str) -> io::Result<()> {
        [ADDRESS, "address"].iter().map(|it| self.0.join(it)).try_for_each(|it| std::fs::write(&it, address).at(&it))
    }
}

pub fn read_pid(file: &Path) -> io::Result<u32> {
    std::fs::read_to_string(file).and_then(|it| it.trim().parse().map_err(io::Error::other)).at(file)
}
