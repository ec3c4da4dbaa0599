//! Defaults, the file, drop-ins and flags, laid over one another in the kubelet's order.

use std::collections::BTreeMap;
use std::path::{Component, Path, PathBuf};

use holdfast_formats::document::sort_of;
use serde_json::{Map, Value, json};

use super::Error;
use super::field::Field;
use super::table::FIELDS;

const TYPE: [(&str, &str); 2] = [("kind", "KubeletConfiguration"), ("apiVersion", "kubelet.config.k8s.io/v1beta1")];

/// The fields whose relative paths start from the file's folder. The kubelet does this for no drop-in.
const PATHS: [&str; 7] = [
    "staticPodPath",
    "podLogsDir",
    "resolvConf",
    "volumePluginDir",
    "tlsCertFile",
    "tlsPrivateKeyFile",
    "authentication.x509.clientCAFile",
];

/// The value of each setting, by its key in the table.
#[derive(Default)]
pub(super) struct Values {
    values: BTreeMap<&'static str, Value>,
    /// The flag, or the file and field, that last set each.
    places: BTreeMap<&'static str, String>,
    /// Warnings about fields that the kubelet does not have.
    pub unknown: Vec<String>,
}

impl Values {
    /// Without `--config` the kubelet keeps the defaults that its flags had before there was a file.
    /// Two are left out, anonymous access and the read-only port, since they open the node to anyone.
    pub fn without_file() -> Self {
        let mut values = Self::default();
        values.fill_defaults();
        values
            .values
            .extend([("authentication.webhook.enabled", json!(false)), ("authorization.mode", json!("AlwaysAllow"))]);
        values
    }

    pub fn of_empty_file() -> Self {
        let mut values = Self::default();
        values.fill_defaults();
        values.fill_eviction_defaults();
        values
    }

    pub fn from_file(document: &Value, path: Option<&Path>) -> Result<Self, Error> {
        let mut values = Self::default();
        values.patch(document, path)?;
        values.fill_defaults();
        values.fill_eviction_defaults();
        // Where the file's place is not known, a relative path is as good under one folder as another.
        let folder = path.and_then(Path::parent).unwrap_or(Path::new("/"));
        for key in PATHS {
            let text = values.text(key);
            if !text.is_empty() && !text.starts_with('/') {
                values.values.insert(key, join(folder, text).to_string_lossy().into());
            }
        }
        Ok(values)
    }

    /// Applies a document as a JSON merge patch: maps merge, lists are replaced, and null removes.
    pub fn patch(&mut self, document: &Value, path: Option<&Path>) -> Result<(), Error> {
        let file = path.map(|path| format!("{}: ", path.display())).unwrap_or_default();
        for (key, expected) in TYPE {
            if document[key] != expected {
                let found = document.get(key).map_or("nothing".into(), Value::to_string);
                return Err(Error::new(format!("{file}{key}"), format!("expected {expected}, found {found}")));
            }
        }
        let mut fields = document.as_object().into_iter().flatten();
        fields.try_for_each(|(name, value)| self.patch_field(&file, "", name, value))
    }

    fn patch_field(&mut self, file: &str, section: &str, name: &str, value: &Value) -> Result<(), Error> {
        let key = format!("{section}{name}");
        let place = format!("{file}{}", key.escape_debug());
        let inner = format!("{key}.");
        let known = || FIELDS.iter().filter(|field| field.is_in_file() && !name.contains('.'));
        if let Some(field) = known().find(|field| field.key == key) {
            if value.is_null() {
                self.values.remove(field.key);
            } else {
                self.merge(field, field.kind.read_value(value).map_err(|cause| Error::new(&place, cause))?);
            }
            self.places.insert(field.key, place);
        } else if known().any(|field| field.key.starts_with(&inner)) {
            match value {
                Value::Null => self.values.retain(|key, _| !key.starts_with(&inner)),
                Value::Object(fields) => {
                    fields.iter().try_for_each(|(name, value)| self.patch_field(file, &inner, name, value))?;
                }
                _ => return Err(Error::new(place, format!("expected a map, found {}", sort_of(value)))),
            }
        } else if !TYPE.iter().any(|(known, _)| *known == key) {
            let meant = known().find(|field| field.key.eq_ignore_ascii_case(&key));
            let hint = meant.map(|field| format!("; did you mean {}?", field.key)).unwrap_or_default();
            self.unknown.push(format!("{place}: not a KubeletConfiguration field, and is ignored{hint}"));
        }
        Ok(())
    }

    fn merge(&mut self, field: &Field, mut value: Value) {
        if let Value::Object(entries) = &mut value {
            if let Some(Value::Object(earlier)) = self.values.remove(field.key) {
                for (name, entry) in earlier {
                    entries.entry(name).or_insert(entry);
                }
            }
            entries.retain(|_, entry| !entry.is_null());
        }
        self.values.insert(field.key, value);
    }

    pub fn fill_defaults(&mut self) {
        for field in FIELDS.iter().filter(|field| !field.keeps_zero && !field.default.is_empty()) {
            if field.kind.is_zero(self.get(field.key)) {
                self.values.remove(field.key);
            }
        }
        // Two defaults follow another field.
        if let Some(frequency) = self.values.get("nodeStatusUpdateFrequency").cloned() {
            self.values.entry("nodeStatusReportFrequency").or_insert(frequency);
        }
        if self.get("maxParallelImagePulls").as_i64() > Some(1) {
            self.values.entry("serializeImagePulls").or_insert(false.into());
        }
        for field in FIELDS {
            if let Some(default) = field.default_value() {
                self.values.entry(field.key).or_insert(default);
            }
        }
    }

    fn fill_eviction_defaults(&mut self) {
        if !self.get("evictionHard").is_null() && self.get("mergeDefaultEvictionSettings") != true {
            return;
        }
        if let Value::Object(thresholds) = self.values.entry("evictionHard").or_insert_with(|| json!({})) {
            for (signal, threshold) in [
                ("memory.available", "100Mi"),
                ("nodefs.available", "10%"),
                ("nodefs.inodesFree", "5%"),
                ("imagefs.available", "15%"),
                ("imagefs.inodesFree", "5%"),
            ] {
                thresholds.entry(signal).or_insert(threshold.into());
            }
        }
    }

    /// A flag replaces its whole field, except that feature gates merge. Its zero is zero, not the default.
    pub fn apply_flags(&mut self, flags: &BTreeMap<&str, Vec<String>>) -> Result<(), Error> {
        for (name, uses) in flags.iter().filter(|(_, uses)| !uses.is_empty()) {
            let flag = format!("--{name}");
            let field =
                FIELDS.iter().find(|field| field.flag == flag).ok_or_else(|| Error::new(&flag, "unknown flag"))?;
            let uses: Vec<&str> = uses.iter().map(String::as_str).collect();
            let value = field.kind.read_flags(&uses).map_err(|cause| Error::new(&flag, cause))?;
            if field.key != "featureGates" {
                self.values.remove(field.key);
                self.places.insert(field.key, flag);
            } else {
                // Each gate may have come from either, so neither is named alone.
                let place = self.places.remove(field.key).map_or(flag.clone(), |file| format!("{file} or {flag}"));
                self.places.insert(field.key, place);
            }
            self.merge(field, value);
        }
        Ok(())
    }

    /// A setting's value, or null where it has none.
    pub fn get(&self, key: &str) -> &Value {
        debug_assert!(FIELDS.iter().any(|field| field.key == key), "{key} is not in the table");
        self.values.get(key).unwrap_or(&Value::Null)
    }

    pub fn text(&self, key: &str) -> &str {
        self.get(key).as_str().unwrap_or_default()
    }

    /// What to call a setting in a message.
    pub fn place<'a>(&'a self, key: &'a str) -> &'a str {
        self.places.get(key).map_or(key, String::as_str)
    }

    /// The merged KubeletConfiguration, with the values of the manifest URL's headers masked.
    pub fn effective(&self) -> Value {
        let mut root: Map<String, Value> = TYPE.iter().map(|(key, value)| ((*key).into(), (*value).into())).collect();
        root.insert("crashLoopBackOff".into(), json!({}));
        root.insert("memorySwap".into(), json!({}));
        root.insert("authentication".into(), json!({"x509": {}}));
        let mut root = Value::Object(root);
        for (key, value) in self.values.iter().filter(|(key, _)| !key.starts_with("--")) {
            let slot = key.split('.').fold(&mut root, |section, name| &mut section[name]);
            *slot = value.clone();
            if let ("staticPodURLHeader", Value::Object(headers)) = (*key, slot) {
                headers.values_mut().for_each(|values| *values = json!(["<masked>"]));
            }
        }
        root
    }
}

/// Joins as Go does, where `..` drops the name before it whatever the file system holds.
fn join(folder: &Path, relative: &str) -> PathBuf {
    let mut joined = PathBuf::new();
    for component in folder.join(relative).components() {
        if component == Component::ParentDir {
            joined.pop();
        } else {
            joined.push(component);
        }
    }
    joined
}
