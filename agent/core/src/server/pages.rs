//! `/flagz` and `/statusz`. They are text, unless the caller asks for the object by its name.

use std::collections::BTreeMap;
use std::time::Duration;

use jiff::Timestamp;
use serde_json::{Map, Value, json};

use crate::settings::flags;

const PATHS: [&str; 7] = ["/configz", "/flagz", "/healthz", "/metrics", "/pods", "/stats", "/statusz"];

pub struct Page {
    kind: &'static str,
    fields: Value,
}

impl Page {
    /// Each flag that stands for a field of the merged configuration, with that field's value.
    pub fn flagz(configuration: &Value) -> Self {
        let value = |field: &str| spelt(field.split('.').fold(configuration, |section, name| &section[name]));
        let all: BTreeMap<_, _> = flags().filter_map(|it| Some((it.name, value(it.field?)))).collect();
        Self { kind: "Flagz", fields: json!({"flags": all}) }
    }

    pub fn statusz(now: Timestamp, uptime: Duration, version: &str) -> Self {
        let started = crate::model::whole_seconds(now.checked_sub(uptime).unwrap_or(now));
        let fields =
            json!({"startTime": started, "uptimeSeconds": uptime.as_secs(), "binaryVersion": version, "paths": PATHS});
        Self { kind: "Statusz", fields }
    }

    /// The object, if this `Accept` header names it.
    pub fn object_for(&self, accept: &str) -> Option<Value> {
        let version = accept.split(',').find_map(|offer| {
            let parts = Vec::from_iter(offer.split(';').map(str::trim));
            let wanted = ["application/json", "g=config.k8s.io", &format!("as={}", self.kind)];
            let version = ["v1beta1", "v1alpha1"].into_iter().find(|it| parts.contains(&&*format!("v={it}")))?;
            wanted.iter().all(|it| parts.contains(it)).then_some(version)
        })?;
        let mut object = self.fields.clone();
        object["kind"] = self.kind.into();
        object["apiVersion"] = format!("config.k8s.io/{version}").into();
        object["metadata"] = json!({"name": "kubelet"});
        Some(object)
    }

    pub fn text(&self) -> String {
        let rows = self.fields.get("flags").unwrap_or(&self.fields).as_object().into_iter().flat_map(Map::iter);
        let rows = String::from_iter(rows.map(|(name, value)| format!("{name}={}\n", spelt(value))));
        format!("kubelet {}\n\n{rows}", self.kind.to_lowercase())
    }
}

/// As on a command line.
fn spelt(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        Value::Array(items) => Vec::from_iter(items.iter().map(spelt)).join(","),
        Value::Object(pairs) => Vec::from_iter(pairs.iter().map(|(key, it)| format!("{key}={}", spelt(it)))).join(","),
        other => other.to_string(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn flags_are_text_unless_the_object_is_asked_for_by_name() {
        let page = Page::flagz(&json!({"maxPods": 40, "clusterDNS": ["a", "b"], "kubeReserved": {"cpu": "1"}}));
        for line in ["\nmax-pods=40\n", "\ncluster-dns=a,b\n", "\nkube-reserved=cpu=1\n"] {
            assert!(page.text().contains(line), "{line}");
        }
        let object = page.object_for("text/html, application/json; as=Flagz;v=v1beta1;g=config.k8s.io").unwrap();
        assert_eq!([&object["apiVersion"], &object["flags"]["max-pods"]], ["config.k8s.io/v1beta1", "40"]);
        for other in ["*/*", "application/json", "application/json;as=Statusz;v=v1beta1;g=config.k8s.io"] {
            assert_eq!(page.object_for(other), None);
        }
    }
}
