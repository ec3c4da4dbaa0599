//! From a pod's JSON to the model, refusing whatever the model would drop.

use holdfast_formats::{Invalid, invalid};
use serde::Deserialize;
use serde_json::Value;

use super::validate;
use crate::model::{Origin, Pod};

/// Fields that ask nothing of the node: the control plane acts on them, or they are for Windows.
const NOT_FOR_THE_NODE: &[&str] = &[
    "spec.affinity.nodeAffinity.preferredDuringSchedulingIgnoredDuringExecution",
    "spec.affinity.podAffinity",
    "spec.affinity.podAntiAffinity",
    "spec.automountServiceAccountToken",
    "spec.preemptionPolicy",
    "spec.schedulerName",
    "spec.schedulingGates",
    "spec.securityContext.windowsOptions",
    "spec.serviceAccount",
    "spec.tolerations.tolerationSeconds",
    "spec.topologySpreadConstraints",
    "container.securityContext.windowsOptions",
];

/// Unbuilt fields that have a value which asks for nothing, as JSON. Any other value is refused, and so
/// is any other field that the model lacks, whatever its value.
const HARMLESS: &[(&str, &str)] =
    &[("spec.securityContext.seLinuxChangePolicy", "\"Recursive\""), ("container.restartPolicyRules", "[]")];

/// Read by [`read_claims`].
const CLAIMS: &str = "container.resources.claims";

/// Reads a pod. `Err` is a pod that cannot be read; a readable one that must not start has `refusals`.
pub fn decode(value: &mut Value, origin: Origin) -> Result<Pod, Invalid> {
    drop_nulls(value);
    let mut dropped = Vec::new();
    let mut note = |path: serde_ignored::Path<'_>| dropped.push(segments(&path));
    let mut pod: Pod = serde_path_to_error::deserialize(serde_ignored::Deserializer::new(&*value, &mut note))
        .map_err(|error| invalid!("{}: {}", error.path(), error.inner()))?;
    pod.origin = origin;
    read_claims(&mut pod, value)?;
    pod.refusals = dropped.iter().filter_map(|path| refusal(path, value)).collect();
    pod.refusals.extend(validate::faults(&pod));
    for (index, container) in pod.spec.ephemeral_containers.iter_mut().enumerate() {
        let own = format!("spec.ephemeralContainers[{index}]");
        container.refusal = pod.refusals.extract_if(.., |it| it.starts_with(&own)).reduce(|all, one| all + "; " + &one);
    }
    Ok(pod)
}

/// The two fields about resource claims that the model keeps elsewhere than the API does.
fn read_claims(pod: &mut Pod, value: &Value) -> Result<(), Invalid> {
    fn list<'a, T: Deserialize<'a>>(value: &'a Value, at: impl Fn() -> String) -> Result<Vec<T>, Invalid> {
        Option::deserialize(value).map(Option::unwrap_or_default).map_err(|error| invalid!("{}: {error}", at()))
    }
    pod.made_claims = list(&value["status"]["resourceClaimStatuses"], || "status.resourceClaimStatuses".into())?;
    let spec = &mut pod.spec;
    for (field, containers) in [
        ("initContainers", &mut spec.init_containers),
        ("containers", &mut spec.containers),
        ("ephemeralContainers", &mut spec.ephemeral_containers),
    ] {
        for (index, container) in containers.iter_mut().enumerate() {
            let claims = &value["spec"][field][index]["resources"]["claims"];
            container.claims = list(claims, || format!("spec.{field}[{index}].resources.claims"))?;
        }
    }
    Ok(())
}

/// Reads a pod that the API server holds. One that cannot be read is still known, and refused, so that
/// it is never taken for a deleted one.
pub fn decode_from_api(value: &mut Value) -> Pod {
    decode(value, Origin::Api).unwrap_or_else(|why| Pod {
        metadata: Deserialize::deserialize(&value["metadata"]).unwrap_or_default(),
        status: Deserialize::deserialize(&value["status"]).unwrap_or_default(),
        refusals: vec![why.to_string()],
        ..Pod::default()
    })
}

/// To Kubernetes a null member is an absent one, and YAML makes them easily: `env:` with no entries.
pub(crate) fn drop_nulls(value: &mut Value) {
    match value {
        Value::Object(members) => {
            members.retain(|_, member| !member.is_null());
            members.values_mut().for_each(drop_nulls);
        }
        Value::Array(items) => items.iter_mut().for_each(drop_nulls),
        _ => {}
    }
}

enum Segment {
    Member(String),
    Item(usize),
}

fn segments(path: &serde_ignored::Path<'_>) -> Vec<Segment> {
    use serde_ignored::Path;
    let (parent, last) = match path {
        Path::Root => return Vec::new(),
        Path::Seq { parent, index } => (parent, Some(Segment::Item(*index))),
        Path::Map { parent, key } => (parent, Some(Segment::Member(key.clone()))),
        Path::Some { parent } | Path::NewtypeStruct { parent } | Path::NewtypeVariant { parent } => (parent, None),
    };
    let mut all = segments(parent);
    all.extend(last);
    all
}

fn refusal(path: &[Segment], root: &Value) -> Option<String> {
    let mut shown = String::new();
    let mut names = Vec::new();
    let mut value = root;
    for segment in path {
        match segment {
            Segment::Member(name) => {
                shown = if shown.is_empty() { name.clone() } else { format!("{shown}.{name}") };
                names.push(name.as_str());
                value = &value[name];
            }
            Segment::Item(index) => {
                shown = format!("{shown}[{index}]");
                value = &value[index];
            }
        }
    }
    let field = match names.as_slice() {
        ["apiVersion" | "kind" | "metadata" | "status", ..] => return None,
        ["spec", "volumes", kind] => return Some(format!("{shown}: volumes of kind {kind} are not supported")),
        ["spec", "containers" | "initContainers" | "ephemeralContainers", rest @ ..] => {
            format!("container.{}", rest.join("."))
        }
        all => all.join("."),
    };
    let harmless = field == CLAIMS
        || NOT_FOR_THE_NODE.contains(&field.as_str())
        || HARMLESS.contains(&(&field, &value.to_string()));
    (!harmless).then(|| format!("{shown}: this field is not supported"))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::pod::fixture::{pod, pod_json};

    #[test]
    fn a_field_that_would_be_dropped_is_refused_by_its_path() {
        let cases = [
            (json!({"hostnameOverride": "a"}), "spec.hostnameOverride: this field is not supported"),
            (json!({"fromTheFuture": false}), "spec.fromTheFuture: this field is not supported"),
            (
                json!({"volumes": [{"name": "v", "rbd": {"image": "i"}}]}),
                "spec.volumes[0].rbd: volumes of kind rbd are not supported",
            ),
            (
                json!({"containers": [{"name": "a", "image": "i", "securityContext": {"allowPrivilegeEscalaton": false}}]}),
                "spec.containers[0].securityContext.allowPrivilegeEscalaton: this field is not supported",
            ),
        ];
        for (spec, expected) in cases {
            assert_eq!(pod(spec).refusals, [expected]);
        }
    }

    #[test]
    fn defaults_nulls_and_the_schedulers_fields_are_not_refused() {
        let spec = json!({"hostUsers": true, "resources": {}, "schedulerName": "mine", "volumes": null,
            "containers": [{"name": "a", "image": "i", "env": null, "securityContext": {"procMount": "Default"}}]});
        assert_eq!(pod(spec).refusals, [""; 0]);
    }

    #[test]
    fn an_ephemeral_container_is_refused_alone() {
        let pod = pod(json!({"ephemeralContainers": [{"name": "debug", "image": "i", "novel": 1}]}));
        assert_eq!(pod.refusals, [""; 0]);
        let refusal = pod.spec.ephemeral_containers[0].refusal.as_deref();
        assert_eq!(refusal, Some("spec.ephemeralContainers[0].novel: this field is not supported"));
    }

    #[test]
    fn an_unreadable_pod_from_the_api_keeps_its_identity_and_names_the_field() {
        let pod = decode_from_api(&mut pod_json(json!({"restartPolicy": "Sometimes"})));
        assert_eq!(pod.uid().as_str(), "u1");
        assert!(pod.refusals[0].starts_with("spec.restartPolicy: unknown variant `Sometimes`"), "{:?}", pod.refusals);
    }
}
