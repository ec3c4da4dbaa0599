//! The downward API: a pod's own fields and resources as text.

use std::fmt::Write;

use holdfast_formats::{Invalid, invalid};

use crate::model::{Amounts, Container, DownwardFile, FieldRef, Pod, ResourceRef, Strings};

/// What a pod can learn about where it runs.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Place {
    pub host_ips: Vec<String>,
    pub pod_ips: Vec<String>,
    /// Stands in for a limit that neither a container nor its pod sets.
    pub allocatable: Amounts,
    /// The label of containers' files, where SELinux is on and the pod has options for it.
    pub file_context: Option<String>,
}

impl Place {
    /// Keeps one pod address of each family, the node's own family first, as the API demands.
    pub fn in_family_order(mut self) -> Self {
        let v6_first = self.host_ips.first().is_some_and(|ip| ip.contains(':'));
        self.pod_ips.sort_by_key(|ip| ip.contains(':') != v6_first);
        self.pod_ips.dedup_by_key(|ip| ip.contains(':'));
        self
    }
}

pub fn of_pod(pod: &Pod, place: &Place, field: &FieldRef) -> Result<String, Invalid> {
    let meta = &pod.metadata;
    let path = field.field_path.as_str();
    let first = |addresses: &[String]| addresses.first().cloned().unwrap_or_default();
    if let Some((map, key)) = path.strip_suffix("']").and_then(|path| path.split_once("['")) {
        return match map {
            "metadata.labels" => Ok(meta.labels.get(key).cloned().unwrap_or_default()),
            "metadata.annotations" => Ok(meta.annotations.get(key).cloned().unwrap_or_default()),
            _ => Err(invalid!("{map:?} has no keys")),
        };
    }
    Ok(match path {
        "metadata.name" => meta.name.clone(),
        "metadata.namespace" => pod.written_namespace().into(),
        "metadata.uid" => meta.uid.to_string(),
        "metadata.labels" => lines(&meta.labels),
        "metadata.annotations" => lines(&meta.annotations),
        "spec.nodeName" => pod.spec.node_name.clone(),
        "spec.serviceAccountName" => pod.spec.service_account_name.clone(),
        "status.hostIP" => first(&place.host_ips),
        "status.hostIPs" => place.host_ips.join(","),
        "status.podIP" => first(&place.pod_ips),
        "status.podIPs" => place.pod_ips.join(","),
        _ => return Err(invalid!("{path:?} is not a field that a pod can read")),
    })
}

pub fn of_resources(pod: &Pod, own: Option<&Container>, place: &Place, field: &ResourceRef) -> Result<String, Invalid> {
    let container = if field.container_name.is_empty() { own } else { pod.container(&field.container_name) };
    let container = container.ok_or_else(|| invalid!("the pod has no container {:?}", field.container_name))?;
    let known = |name: &str| matches!(name, "cpu" | "memory" | "ephemeral-storage") || name.starts_with("hugepages-");
    let (name, amount) = match field.resource.split_once('.') {
        Some(("requests", name)) if known(name) => (name, container.resources.request(name)),
        Some(("limits", name)) if known(name) => {
            let own = if matches!(name, "cpu" | "memory") {
                pod.limit_of(container, name)
            } else {
                container.resources.limit(name)
            };
            let own = Some(own).filter(|limit| limit.milli() > 0);
            (name, own.or(place.allocatable.get(name).copied()).unwrap_or_default())
        }
        _ => return Err(invalid!("{:?} is not a resource that a pod can read", field.resource)),
    };
    let (amount, divisor, one) = match name {
        "cpu" => (amount.milli(), field.divisor.milli(), 1000),
        _ => (amount.value(), field.divisor.value(), 1),
    };
    let divisor = if divisor > 0 { divisor } else { one };
    Ok(amount.unsigned_abs().div_ceil(divisor.unsigned_abs()).to_string())
}

pub fn of_file(pod: &Pod, place: &Place, file: &DownwardFile) -> Result<String, Invalid> {
    match (&file.field_ref, &file.resource_field_ref) {
        (Some(field), None) => of_pod(pod, place, field),
        (None, Some(field)) => of_resources(pod, None, place, field),
        _ => Err("needs one of fieldRef and resourceFieldRef".into()),
    }
}

/// One `key="value"` a line, quoted as Go does, since that is what readers of these files parse.
fn lines(map: &Strings) -> String {
    let quote = |value: &str| {
        let mut out = String::new();
        for it in value.chars() {
            let _ = match "\x07\x08\x0c\n\r\t\x0b\"\\".find(it) {
                Some(index) => write!(out, "\\{}", &"abfnrtv\"\\"[index..=index]),
                None if it.is_ascii_control() => write!(out, "\\x{:02x}", u32::from(it)),
                None if it.is_control() || (it.is_whitespace() && it != ' ') => write!(out, "\\u{:04x}", u32::from(it)),
                None => write!(out, "{it}"),
            };
        }
        out
    };
    map.iter().map(|(key, value)| format!("{key}=\"{}\"", quote(value))).collect::<Vec<_>>().join("\n")
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::pod::fixture::pod_with;

    #[test]
    fn maps_are_sorted_lines_with_quoted_values() {
        let map = Strings::from([("b".into(), "x\"y\n\x01é".into()), ("a".into(), String::new())]);
        assert_eq!(lines(&map), "a=\"\"\nb=\"x\\\"y\\n\\x01é\"");
    }

    #[test]
    fn resources_round_up_and_a_missing_limit_is_the_nodes() {
        let pod = pod_with(json!({"resources": {"limits": {"cpu": "1250m"}, "requests": {"memory": "32Mi"}}}));
        let place = Place { allocatable: [("memory".into(), "1Gi".parse().unwrap())].into(), ..Place::default() };
        let cases = [
            ("limits.cpu", "0", "2"),
            ("requests.cpu", "1m", "1250"),
            ("requests.memory", "0", "33554432"),
            ("limits.memory", "1Mi", "1024"),
        ];
        for (resource, divisor, expected) in cases {
            let field = ResourceRef {
                container_name: "main".into(),
                resource: resource.into(),
                divisor: divisor.parse().unwrap(),
            };
            assert_eq!(of_resources(&pod, None, &place, &field).unwrap(), expected, "{resource}");
        }
    }
}
