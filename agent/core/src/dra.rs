//! Dynamic resource allocation: a pod's claims, and the record of those that drivers may have prepared.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::blocker::{Blocker, Flaw};
use crate::model::{ClaimUse, Container, Key, Name, Object, Objects, Pod, PodClaim};

/// The name of the entry that stands for a pod's extended resources. None of the pod's own can have it.
pub(crate) const EXTENDED: &str = "extended resources";

/// The field names are those of the kubelet's checkpoint.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Claim {
    #[serde(rename = "ClaimUID")]
    pub uid: String,
    pub claim_name: String,
    pub namespace: String,
    #[serde(rename = "PodUIDs")]
    pub pods: BTreeMap<String, Nothing>,
    /// By driver.
    pub driver_state: BTreeMap<String, Share>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Nothing {}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Share {
    /// `None` until the driver has answered.
    pub devices: Option<Vec<Device>>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Device {
    pub pool_name: String,
    pub device_name: String,
    pub request_names: Option<Vec<String>>,
    #[serde(rename = "CDIDeviceIDs")]
    pub cdi: Option<Vec<String>>,
}

/// Adds the claim by which the scheduler has met the pod's extended resources, as if the pod had made it from a template.
/// `status` is its `extendedResourceClaimStatus`.
pub(crate) fn add_extended_claim(pod: &mut Pod, status: &Value) {
    let Some(claim) = status["resourceClaimName"].as_str() else { return };
    let entry = PodClaim { name: EXTENDED.into(), ..PodClaim::default() };
    pod.made_claims.push(PodClaim { resource_claim_name: Some(claim.into()), ..entry.clone() });
    pod.spec.resource_claims.push(entry);
    for mapping in status["requestMappings"].as_array().into_iter().flatten() {
        let [container, resource, request] =
            ["containerName", "resourceName", "requestName"].map(|field| mapping[field].as_str().unwrap_or_default());
        let mut all = pod.spec.init_containers.iter_mut().chain(&mut pod.spec.containers);
        if let Some(it) = all.find(|it| it.name == container) {
            it.claims.push(ClaimUse { name: EXTENDED.into(), request: request.into() });
            it.claimed_resources.push(resource.into());
        }
    }
}

/// Each of the pod's entries that has a claim, with that claim's key. A template may turn out to need none.
pub fn keys(pod: &Pod) -> impl Iterator<Item = Result<(&PodClaim, Key), Blocker>> {
    pod.spec.resource_claims.iter().filter_map(|entry| {
        let made = pod.made_claims.iter().find(|it| it.name == entry.name);
        let Some(named) = entry.resource_claim_name.as_ref().map(|_| entry).or(made) else {
            return Some(Err(Blocker::ClaimNotMade(entry.name.clone())));
        };
        let name = Name::new(&pod.metadata.namespace, named.resource_claim_name.as_ref()?);
        Some(Ok((entry, Key::ResourceClaim(name, pod.uid().clone()))))
    })
}

/// What must be prepared before the pod starts, as it would be recorded if no other pod had it.
pub fn needs(pod: &Pod, objects: &Objects) -> Result<Vec<Claim>, Blocker> {
    let claim = |(entry, key): (&PodClaim, Key)| match (objects.required(&key)?, &key) {
        (Object::ResourceClaim(it), _) if entry.resource_claim_name.is_none() && !it.is_owned => {
            Err(Blocker::object(&key, Flaw::Unfit("was not made for this pod")))
        }
        (Object::ResourceClaim(it), _) if !it.is_reserved => {
            Err(Blocker::object(&key, Flaw::Unfit("is not allocated and reserved for this pod")))
        }
        (Object::ResourceClaim(it), Key::ResourceClaim(name, _)) => Ok(Claim {
            uid: it.uid.clone(),
            claim_name: name.name.clone(),
            namespace: name.namespace.clone(),
            pods: [(pod.uid().to_string(), Nothing {})].into(),
            driver_state: it.drivers.iter().map(|name| (name.clone(), Share::default())).collect(),
        }),
        _ => Err(Blocker::object(&key, Flaw::Damaged)),
    };
    keys(pod).map(|it| it.and_then(claim)).collect()
}

/// The recorded claims that a container uses, each with the container's devices and their drivers.
pub fn of_container<'a>(
    pod: &Pod,
    container: &Container,
    all: &'a [Claim],
) -> Vec<(&'a Claim, Vec<(&'a str, &'a Device)>)> {
    of_uses(pod, &container.claims, all)
}

pub(crate) fn of_uses<'a>(
    pod: &Pod,
    uses: &[ClaimUse],
    all: &'a [Claim],
) -> Vec<(&'a Claim, Vec<(&'a str, &'a Device)>)> {
    let used = |(entry, key): (&PodClaim, Key)| {
        let Key::ResourceClaim(name, _) = key else { return None };
        let claim = all.iter().find(|it| it.claim_name == name.name && it.pods.contains_key(pod.uid().as_str()))?;
        let requests: BTreeSet<&str> =
            uses.iter().filter(|it| it.name == entry.name).map(|it| it.request.as_str()).collect();
        // A device that names no request serves all, and `request/alternative` serves its request.
        let is_meant = |device: &Device| {
            let mut names = device.request_names.iter().flatten().filter_map(|it| it.split('/').next()).peekable();
            requests.contains("") || names.peek().is_none() || names.any(|it| requests.contains(it))
        };
        let devices =
            claim.driver_state.iter().flat_map(|(name, it)| it.devices.iter().flatten().map(|it| (name.as_str(), it)));
        (!requests.is_empty()).then(|| (claim, devices.filter(|(_, it)| is_meant(it)).collect()))
    };
    keys(pod).flatten().filter_map(used).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::model::Origin;
    use crate::pod::decode::decode;
    use crate::pod::fixture::{name, objects, pod_json};

    fn pod(made: Value) -> Pod {
        let user = |name: &str, claims| json!({"name": name, "image": "i", "resources": {"claims": claims}});
        let containers = [
            user("all", json!([{"name": "gpu"}])),
            user("part", json!([{"name": "gpu", "request": "a"}])),
            user("none", json!([])),
        ];
        let claims = json!([{"name": "gpu", "resourceClaimTemplateName": "t"}]);
        let mut value = pod_json(json!({"resourceClaims": claims, "containers": containers}));
        value["status"] = json!({"resourceClaimStatuses": made});
        decode(&mut value, Origin::Api).unwrap()
    }

    #[test]
    fn a_claim_must_be_made_for_the_pod_allocated_and_reserved() {
        let made = pod(json!([{"name": "gpu", "resourceClaimName": "c"}]));
        let needed = |pod: &Pod, owner: &str, user: &str| {
            let metadata = json!({"uid": "c1", "ownerReferences": [{"uid": owner, "controller": true}]});
            let status =
                json!({"allocation": {"devices": {"results": [{"driver": "d"}]}}, "reservedFor": [{"uid": user}]});
            let objects = objects([(
                Key::ResourceClaim(name("c"), "u1".into()),
                json!({"metadata": metadata, "status": status}),
            )]);
            needs(pod, &objects)
                .map(|all| all.into_iter().flat_map(|it| it.driver_state.into_keys()).collect::<Vec<_>>())
        };
        assert_eq!((&made.refusals, needed(&made, "u1", "u1")), (&vec![], Ok(vec!["d".into()])));
        assert!(
            matches!(needed(&made, "u2", "u1"), Err(why) if !why.is_awaited() && why.to_string().contains("not made for"))
        );
        assert!(
            matches!(needed(&made, "u1", "u2"), Err(why) if !why.is_awaited() && why.to_string().contains("reserved"))
        );
        assert!(matches!(needed(&pod(json!([])), "u1", "u1"), Err(why) if why.is_awaited()));
        assert_eq!(needed(&pod(json!([{"name": "gpu"}])), "u1", "u1"), Ok(vec![]));
    }

    #[test]
    fn a_container_gets_the_devices_of_the_requests_that_it_names() {
        let device = |name: &str, requests| json!({"DeviceName": name, "RequestNames": requests, "CDIDeviceIDs": null});
        let devices = [
            device("1", json!(["a"])),
            device("2", json!(["b"])),
            device("3", Value::Null),
            device("4", json!(["a/x"])),
        ];
        let claim = json!({"ClaimUID": "c1", "ClaimName": "c", "PodUIDs": {"u1": {}}, "DriverState": {"d": {"Devices": devices}}});
        let pod = pod(json!([{"name": "gpu", "resourceClaimName": "c"}]));
        let all = [Claim::deserialize(claim).unwrap()];
        let names = |it| {
            of_container(&pod, it, &all).into_iter().flat_map(|it| it.1).map(|it| it.1.device_name.as_str()).collect()
        };
        assert_eq!(pod.spec.containers.iter().map(names).collect::<Vec<String>>(), ["1234", "134", ""]);
    }
}
