//! The plugins that pods need, beside those that are there.

use std::collections::BTreeMap;

use super::Plugin;

impl Plugin {
    pub fn new(kind: &str, name: &str, actual: &str, detail: String) -> Self {
        Self { kind: kind.into(), name: name.into(), wanted_by: 0, actual: actual.into(), detail }
    }

    /// `devices` has each one's id and health, and is `None` while the plugin is away.
    pub fn of_devices(resource: &str, devices: Option<Vec<(String, bool)>>, held: usize) -> Self {
        let Some(devices) = devices else {
            return Self::new("device", resource, "Missing", "its plugin is away".into());
        };
        let sick: Vec<&str> = devices.iter().filter(|(_, healthy)| !healthy).map(|(id, _)| id.as_str()).collect();
        let mut detail =
            format!("{} of {} devices as healthy, with {held} in use", devices.len() - sick.len(), devices.len());
        if !sick.is_empty() {
            detail += &format!("; unhealthy: {}", sick[..sick.len().min(8)].join(", "));
        }
        Self::new("device", resource, if sick.is_empty() && !devices.is_empty() { "Ready" } else { "Degraded" }, detail)
    }
}

/// `needs` has the kind and name of a plugin once for each pod that needs it.
pub fn beside(present: Vec<Plugin>, needs: impl Iterator<Item = (&'static str, String)>) -> Vec<Plugin> {
    let mut all: BTreeMap<_, _> = present.into_iter().map(|it| ((it.kind.clone(), it.name.clone()), it)).collect();
    for (kind, name) in needs {
        let missing = || Plugin::new(kind, &name, "Missing", "it has not registered".into());
        all.entry((kind.into(), name.clone())).or_insert_with(missing).wanted_by += 1;
    }
    all.into_values().collect()
}
