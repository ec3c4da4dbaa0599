//! Network configuration files: one plugin, or a list of them.

use std::path::Path;

use holdfast_sys::file::{children, read_bounded};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::error::{BAD_CONFIG, Error};
use crate::json::{self, Object};
use crate::version::Version;
use crate::{PROGRAM, bundled};

const MAX_PLUGINS: usize = 64;
const DEFAULT_TIMEOUT_SECONDS: u32 = 60;
const MAX_TIMEOUT_SECONDS: u32 = 3600;

/// One entry of a list. Fields that only the plugin understands are kept as they are.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "Object")]
pub struct Plugin(Object);

/// A network at one version of the specification: all that is needed to run it again.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Network {
    pub name: String,
    pub cni_version: Version,
    pub disable_check: bool,
    #[serde(rename = "disableGC")]
    pub disable_gc: bool,
    pub plugin_timeout_seconds: u32,
    pub plugins: Vec<Plugin>,
}

/// What a file says.
#[derive(Clone, Debug)]
pub struct Config {
    /// At the highest of `versions`.
    pub network: Network,
    /// The versions that the file allows, lowest first.
    pub versions: Vec<Version>,
    pub warnings: Vec<String>,
}

/// Judges a configuration as [`prepare`](crate::prepare) would, with no plugin installed, and
/// returns the warnings. Messages name the field and leave the file to the caller.
pub fn judge(file_name: &Path, bytes: &[u8]) -> Result<Vec<String>, Error> {
    let Config { network, mut warnings, .. } = parse(file_name, bytes)?;
    if !has_config_suffix(file_name) {
        warnings.push("the file is ignored unless its name ends in .conflist, .conf or .json".into());
    }
    if network.plugins.iter().all(|plugin| plugin.kind() == "loopback") {
        warnings.push("plugins: loopback alone gives a pod no address, so this must not be the pods' network".into());
    }
    warnings.extend(network.plugins.iter().flat_map(|plugin| bundled::warnings(&network, plugin)));
    Ok(warnings)
}

pub fn has_config_suffix(file: &Path) -> bool {
    [".conflist", ".conf", ".json"]
        .iter()
        .any(|suffix| file.as_os_str().as_encoded_bytes().ends_with(suffix.as_bytes()))
}

pub fn load(file: &Path) -> Result<Config, Error> {
    parse(file, &read_regular(file)?).map_err(|error| error.within(file.display()))
}

/// Opening a pipe would wait for its writer.
fn read_regular(file: &Path) -> Result<Vec<u8>, Error> {
    if file.metadata().is_ok_and(|metadata| !metadata.is_file()) {
        return Err(bad(file.display(), "not a regular file"));
    }
    Ok(read_bounded(file, json::MAX_BYTES)?)
}

pub fn parse(file: &Path, bytes: &[u8]) -> Result<Config, Error> {
    let top = json::object(bytes)?;
    let mut warnings = Vec::new();
    let name = name(file, &top, &mut warnings)?;
    let (cni_version, versions) = versions(&top, &mut warnings)?;

    let named_as_list = file.extension().is_some_and(|suffix| suffix == "conflist");
    let is_list = match (top.contains_key("plugins"), top.contains_key("type")) {
        (plugins, kind) if plugins != kind => plugins,
        _ => named_as_list,
    };
    if is_list != named_as_list && has_config_suffix(file) {
        let (shape, suffix) = if is_list { ("a list", ".conflist") } else { ("one plugin", ".conf") };
        warnings.push(format!("plugins: read as {shape}, which containerd itself takes only from a {suffix} file"));
    }
    let plugins = if is_list { plugins(file, &name, &top)? } else { vec![Plugin::try_from(top.clone())?] };
    if plugins.iter().any(|plugin| plugin.programs().any(|program| program == PROGRAM)) {
        return Err(bad("type", format!("{PROGRAM} runs the chain, so it cannot be part of it")));
    }

    let plugin_timeout_seconds = match field(&top, "pluginTimeoutSeconds") {
        None => DEFAULT_TIMEOUT_SECONDS,
        Some(value) => value
            .as_u64()
            .and_then(|seconds| u32::try_from(seconds).ok())
            .filter(|seconds| (1..=MAX_TIMEOUT_SECONDS).contains(seconds))
            .ok_or_else(|| bad("pluginTimeoutSeconds", format!("must be from 1 to {MAX_TIMEOUT_SECONDS}")))?,
    };
    let disable_check = flag(&top, "disableCheck")?;
    let disable_gc = flag(&top, "disableGC")?;
    let network = Network { name, cni_version, disable_check, disable_gc, plugin_timeout_seconds, plugins };
    Ok(Config { network, versions, warnings })
}

/// The specification's rule for network names and container ids, which plugins use in paths.
pub fn is_identifier(text: &str) -> bool {
    text.starts_with(|c: char| c.is_ascii_alphanumeric()) && text.chars().all(is_identifier_char) && text.len() <= 200
}

fn is_identifier_char(c: char) -> bool {
    c.is_ascii_alphanumeric() || "_.-".contains(c)
}

fn name(file: &Path, top: &Object, warnings: &mut Vec<String>) -> Result<String, Error> {
    let name = match text(top, "name")? {
        Some(name) => name.to_owned(),
        None => {
            let base = file.file_name().unwrap_or_default().to_string_lossy().replace(|c| !is_identifier_char(c), "-");
            let name = base.trim_start_matches(|c: char| !c.is_ascii_alphanumeric()).to_owned();
            warnings.push(format!("name: missing, so the network is named {name:?} after its file"));
            name
        }
    };
    if !is_identifier(&name) {
        return Err(bad("name", "must be a letter or digit, then at most 199 letters, digits, '_', '.' or '-'"));
    }
    Ok(name)
}

fn versions(top: &Object, warnings: &mut Vec<String>) -> Result<(Version, Vec<Version>), Error> {
    let mut offered: Vec<_> = text(top, "cniVersion")?.map(|version| ("cniVersion", version)).into_iter().collect();
    if let Some(more) = field(top, "cniVersions") {
        let wrong = || bad("cniVersions", "must be a list of strings");
        for version in more.as_array().ok_or_else(wrong)? {
            offered.push(("cniVersions", version.as_str().ok_or_else(wrong)?));
        }
    }
    let mut known = Vec::new();
    let mut unknown = Vec::new();
    for (key, version) in offered {
        match version.parse::<Version>() {
            Ok(version) => known.push(version),
            Err(error) => unknown.push(error.within(key)),
        }
    }
    known.sort();
    known.dedup();
    match (known.last(), unknown.first()) {
        (Some(&highest), _) => {
            warnings.extend(unknown.iter().map(|error| format!("{error}, so it is passed over")));
            Ok((highest, known))
        }
        (None, Some(error)) => Err(error.clone()),
        (None, None) => {
            warnings.push("cniVersion: missing, so plugins are run at 0.1.0".into());
            Ok((Version::V0_1_0, vec![Version::V0_1_0]))
        }
    }
}

/// The list's own plugins, then those in the folder named after the network.
fn plugins(file: &Path, name: &str, top: &Object) -> Result<Vec<Plugin>, Error> {
    let inline = match field(top, "plugins") {
        Some(list) => list.as_array().ok_or_else(|| bad("plugins", "must be a list"))?.as_slice(),
        None => &[],
    };
    let folder = file.with_file_name(name);
    let mut drop_ins =
        if flag(top, "loadOnlyInlinedPlugins")? || !folder.is_dir() { vec![] } else { children(&folder)? };
    drop_ins.retain(|path| path.extension().is_some_and(|suffix| suffix == "conf") && !path.is_dir());
    if !(1..=MAX_PLUGINS).contains(&(inline.len() + drop_ins.len())) {
        return Err(bad("plugins", format!("must hold from 1 to {MAX_PLUGINS} plugins")));
    }

    let mut plugins = Vec::new();
    for (index, entry) in inline.iter().enumerate() {
        let entry = entry.as_object().ok_or_else(|| bad(format!("plugins[{index}]"), "must be an object"))?;
        let plugin = Plugin::try_from(entry.clone());
        plugins.push(plugin.map_err(|error| Error::new(BAD_CONFIG, format!("plugins[{index}].{error}")))?);
    }
    for path in drop_ins {
        let plugin = json::object(&read_regular(&path)?).and_then(Plugin::try_from);
        plugins.push(plugin.map_err(|error| error.within(path.display()))?);
    }
    Ok(plugins)
}

impl TryFrom<Object> for Plugin {
    type Error = Error;

    fn try_from(fields: Object) -> Result<Self, Error> {
        let program = |key: &str, value: &Value| match value.as_str() {
            Some(name) if !name.contains(['/', '\\', '\0']) && !matches!(name, "." | "..") => Ok(()),
            _ => Err(bad(key, "must be the name of a program, with no folder")),
        };
        program("type", field(&fields, "type").ok_or_else(|| bad("type", "missing"))?)?;
        if let Some(ipam) = field(&fields, "ipam") {
            let ipam = ipam.as_object().ok_or_else(|| bad("ipam", "must be an object"))?;
            field(ipam, "type").map_or(Ok(()), |kind| program("ipam.type", kind))?;
        }
        if let Some(capabilities) = field(&fields, "capabilities") {
            let capabilities = capabilities.as_object().ok_or_else(|| bad("capabilities", "must be an object"))?;
            if let Some((key, _)) = capabilities.iter().find(|(_, value)| !value.is_boolean()) {
                return Err(bad(format!("capabilities.{key}"), "must be true or false"));
            }
        }
        Ok(Plugin(fields))
    }
}

impl Network {
    /// The place in the chain of the plugin that gives out addresses.
    pub fn addressing(&self) -> usize {
        self.plugins.iter().position(|plugin| plugin.ipam().is_some()).unwrap_or(0)
    }
}

impl Plugin {
    pub fn kind(&self) -> &str {
        self.0.get("type").and_then(Value::as_str).unwrap_or_default()
    }

    /// The plugin's program, and that of its IPAM.
    pub fn programs(&self) -> impl Iterator<Item = &str> {
        std::iter::once(self.kind()).chain(self.ipam())
    }

    pub fn ipam(&self) -> Option<&str> {
        self.0.get("ipam").and_then(|ipam| ipam["type"].as_str()).filter(|kind| !kind.is_empty())
    }

    pub fn declare(&mut self, capability: &str) {
        let all = self.capabilities().chain([capability]).map(|name| (name, true)).collect();
        self.0.insert("capabilities".into(), all);
    }

    pub fn capabilities(&self) -> impl Iterator<Item = &str> {
        let declared = self.0.get("capabilities").and_then(Value::as_object).into_iter().flatten();
        declared.filter(|(_, wanted)| **wanted == true).map(|(name, _)| name.as_str())
    }

    pub fn fields(&self) -> &Object {
        &self.0
    }
}

/// Go programs, which write most of these files, mean "absent" by null and by the empty string.
fn field<'a>(object: &'a Object, key: &str) -> Option<&'a Value> {
    object.get(key).filter(|value| !value.is_null() && **value != "")
}

fn text<'a>(object: &'a Object, key: &str) -> Result<Option<&'a str>, Error> {
    field(object, key).map(|value| value.as_str().ok_or_else(|| bad(key, "must be a string"))).transpose()
}

/// Version 0.4.0 of the specification wrote `disableCheck` as a string.
fn flag(object: &Object, key: &str) -> Result<bool, Error> {
    let Some(value) = field(object, key) else { return Ok(false) };
    let quoted = || value.as_str()?.to_ascii_lowercase().parse().ok();
    value.as_bool().or_else(quoted).ok_or_else(|| bad(key, "must be true or false"))
}

fn bad(field: impl std::fmt::Display, cause: impl std::fmt::Display) -> Error {
    Error::new(BAD_CONFIG, cause).within(field)
}
