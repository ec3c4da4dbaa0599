//! From a pod's JSON to the model.
//!
//! In a manifest, a field that the model lacks is a slip, so the pod is refused. From the API server it is a newer
//! release's, and the pod runs without it, as under an older kubelet, unless that would be unsafe or make no sense.

use std::borrow::Cow;

use holdfast_formats::{Invalid, invalid};
use serde::Deserialize;
use serde_json::Value;

use super::unknown::{self, Path, Weight};
use super::validate;
use crate::model::{Origin, Pod};

/// In the metadata of a stored pod: an earlier version of it was not refused. Little of a spec can be edited, so what has
/// appeared since is a newer API server's default, which asks for nothing new.
const ACCEPTED: &str = "acceptedByHoldfast";
/// The pod is read once more for each value that cannot be read.
const MAX_UNREADABLE: usize = 200;
const EPHEMERAL: &str = "spec.ephemeralContainers";

/// Reads a manifest. `Err` is a pod that cannot be read; a readable one that must not start has `refusals`.
pub fn decode(value: &mut Value, origin: Origin) -> Result<Pod, Invalid> {
    drop_nulls(value);
    let (mut pod, dropped) = read(value).map_err(|(_, why)| why)?;
    pod.origin = origin;
    pod.refusals = unknown::fields(&dropped, value).map(|it| it.refusal).collect();
    finish(pod, value)
}

/// Reads a pod that the API server holds. One that cannot be read is still known, and refused, so that
/// it is never taken for a deleted one.
pub fn decode_from_api(value: &mut Value) -> Pod {
    drop_nulls(value);
    tolerate(value).unwrap_or_else(|why| Pod {
        metadata: Deserialize::deserialize(&value["metadata"]).unwrap_or_default(),
        status: Deserialize::deserialize(&value["status"]).unwrap_or_default(),
        refusals: vec![why.to_string()],
        ..Pod::default()
    })
}

/// The same for a pod of which the node may have an `earlier` version. `value` is left as it is to be stored.
pub fn decode_next(value: &mut Value, earlier: Option<&Pod>) -> Pod {
    let pod = decode_from_api(value);
    let is_newly_refused = !pod.refusals.is_empty() && earlier.is_some_and(|it| it.refusals.is_empty());
    let Some(Value::Object(metadata)) = value.get_mut("metadata").filter(|_| is_newly_refused) else { return pod };
    metadata.insert(ACCEPTED.into(), true.into());
    decode_from_api(value)
}

fn tolerate(value: &Value) -> Result<Pod, Invalid> {
    let mut readable = Cow::Borrowed(value);
    let mut all = Vec::new();
    let (mut pod, dropped) = loop {
        match read(&readable) {
            Ok(read) => break read,
            Err((path, why)) if all.len() < MAX_UNREADABLE && path.remove_from(readable.to_mut()) => {
                all.push(unknown::value(&path, why));
            }
            Err((_, why)) => return Err(why),
        }
    };
    let is_accepted = value["metadata"][ACCEPTED] == true;
    for it in all.into_iter().flatten().chain(unknown::fields(&dropped, value)) {
        match it.weight {
            Weight::Light => pod.ignored.push(it.path),
            // An ephemeral container may be new to a pod that is not.
            Weight::Grave if is_accepted && !it.path.starts_with(EPHEMERAL) => pod.ignored.push(it.path),
            Weight::Grave | Weight::Kind => pod.refusals.push(it.refusal),
        }
    }
    finish(pod, value)
}

/// With the paths of the fields that the model lacks.
fn read(value: &Value) -> Result<(Pod, Vec<Path>), (Path, Invalid)> {
    let mut dropped = Vec::new();
    let mut note = |path: serde_ignored::Path<'_>| dropped.push(Path::from(&path));
    let pod = serde_path_to_error::deserialize(serde_ignored::Deserializer::new(value, &mut note))
        .map_err(|error| (Path::from(error.path()), invalid!("{}: {}", error.path(), error.inner())))?;
    Ok((pod, dropped))
}

fn finish(mut pod: Pod, value: &Value) -> Result<Pod, Invalid> {
    read_claims(&mut pod, value)?;
    pod.refusals.extend(validate::faults(&pod));
    crate::dra::add_extended_claim(&mut pod, &value["status"]["extendedResourceClaimStatus"]);
    for (index, container) in pod.spec.ephemeral_containers.iter_mut().enumerate() {
        let own = format!("{EPHEMERAL}[{index}]");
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

#[cfg(test)]
mod tests;
