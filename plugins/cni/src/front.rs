//! The one-plugin list that stands in front of the real network.
//!
//! It carries the chain that the agent selected, so the binary never chooses for itself: it cannot
//! pick a half-written file, or a delegating plugin that would call it back.

use std::path::{Path, PathBuf};

use holdfast_sys::file::{read_bounded, remove_durably, write_durably};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::PROGRAM;
use crate::chain::Chain;
use crate::config::Plugin;
use crate::error::Error;
use crate::json::Object;

/// The second is for a folder in which another file sorts before the first.
pub const FILES: [&str; 2] = ["00-holdfast.conflist", "!holdfast.conflist"];
/// Room for a configuration at its limit, indented, with a pod's annotations and a result.
pub const MAX_BYTES: usize = 16 << 20;
/// All that containerd offers.
const CAPABILITIES: [&str; 5] = ["portMappings", "bandwidth", "dns", "cgroupPath", "io.kubernetes.cri.pod-annotations"];

/// Our entry in that list, which the runtime hands to the binary.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Front {
    pub state_dir: PathBuf,
    /// The last chain that was found usable.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub chain: Option<Chain>,
    /// Why ADD is refused for now. DEL goes on.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub awaiting: Option<String>,
}

pub fn installed(conf_dir: &Path) -> Option<Front> {
    let entries = entries(conf_dir);
    entries.into_iter().filter(|entry| entry["type"] == PROGRAM).find_map(|entry| serde_json::from_value(entry).ok())
}

/// Makes `file` our only list. Writes nothing where it is so already.
pub fn install(conf_dir: &Path, file: &str, front: &Front) -> Result<(), Error> {
    let plugins = front.chain.iter().flat_map(|chain| &chain.network.plugins);
    let capabilities = CAPABILITIES.into_iter().chain(plugins.flat_map(Plugin::capabilities));
    let mut ours: Object = serde_json::from_value(serde_json::to_value(front)?)?;
    ours.insert("type".into(), PROGRAM.into());
    ours.insert("capabilities".into(), capabilities.map(|name| (name, true)).collect());

    // Service meshes append their plugin to the first list, and put it back each time it is removed.
    let guests = entries(conf_dir).into_iter().filter(|entry| entry["type"].as_str().is_some_and(|t| t != PROGRAM));
    let plugins: Vec<Value> = std::iter::once(ours.into()).chain(guests).collect();
    // The newest version that containerd 1.6 can read a result in.
    let list = json!({"cniVersion": "1.0.0", "name": "holdfast", "plugins": plugins});

    let path = conf_dir.join(file);
    let mut bytes = serde_json::to_vec_pretty(&list)?;
    bytes.push(b'\n');
    if read(&path).as_ref() != Some(&list) {
        // A plugin's configuration can hold credentials.
        write_durably(&path, &bytes, 0o600)?;
    }
    remove_all_but(conf_dir, Some(file))
}

pub fn remove_all_but(conf_dir: &Path, kept: Option<&str>) -> Result<(), Error> {
    let paths = FILES.into_iter().filter(|&file| Some(file) != kept).map(|file| conf_dir.join(file));
    // A read-only folder refuses even to remove what it does not hold.
    Ok(paths.filter(|path| path.symlink_metadata().is_ok()).try_for_each(|path| remove_durably(&path))?)
}

fn entries(conf_dir: &Path) -> Vec<Value> {
    let list = FILES.iter().rev().find_map(|file| read(&conf_dir.join(file)));
    list.and_then(|list| list.get("plugins")?.as_array().cloned()).unwrap_or_default()
}

fn read(path: &Path) -> Option<Value> {
    serde_json::from_slice(&path.is_file().then(|| read_bounded(path, MAX_BYTES))?.ok()?).ok()
}
