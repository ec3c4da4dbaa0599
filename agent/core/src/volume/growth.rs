//! The node's part in enlarging a claim, which follows the controller's.

use holdfast_formats::quantity::Quantity;
use serde_json::{Value, json};

use crate::model::{AccessMode, Amounts, Claim, Name, PersistentVolume};

const STORAGE: &str = "storage";
const PENDING: &str = "FileSystemResizePending";
const ERROR: &str = "NodeResizeError";
const IN_PROGRESS: &str = "NodeResizeInProgress";

#[derive(Clone, Debug, PartialEq)]
pub struct Growth {
    pub claim: Name,
    /// The size that the volume is to have on this node.
    pub size: Quantity,
    /// Whether the claim waits for a node. One that does not is shared, and another node may have been first.
    pub is_awaited: bool,
}

fn storage(amounts: &Amounts) -> Option<Quantity> {
    amounts.get(STORAGE).copied()
}

fn stage(claim: &Claim) -> Option<&str> {
    claim.status.allocated_resource_statuses.get(STORAGE).map(String::as_str)
}

/// Whether more has been asked for than the claim has, so that news may come soon.
pub fn is_under_way(claim: &Claim) -> bool {
    storage(&claim.spec.resources.requests) > storage(&claim.status.capacity)
}

impl Growth {
    pub fn of(name: &Name, claim: &Claim, volume: &PersistentVolume) -> Option<Self> {
        let status = &claim.status;
        let asked = storage(&claim.spec.resources.requests);
        let is_shared = volume.spec.access_modes.contains(&AccessMode::ReadWriteMany)
            && claim.metadata.annotations.grows_without_node.is_none();
        let (size, is_awaited) = match stage(claim) {
            Some("NodeResizePending" | IN_PROGRESS) => (storage(&status.allocated_resources), true),
            // An older resizer has only the condition.
            None if status.conditions.iter().any(|it| it.kind == PENDING) => {
                (storage(&volume.spec.capacity).max(asked), true)
            }
            _ => (storage(&status.capacity).filter(|_| is_shared), false),
        };
        Some(Self { claim: name.clone(), size: size?, is_awaited })
    }

    /// Whether there is work, given the size that the volume is known to have here.
    pub fn is_due(&self, here: Option<Quantity>) -> bool {
        here.map_or(self.is_awaited, |here| here < self.size)
    }
}

/// The patch of the claim's status before the driver is called, where it needs one.
pub fn begun(claim: &Claim) -> Option<Value> {
    stage(claim).filter(|it| *it != IN_PROGRESS).map(|_| json!({"allocatedResourceStatuses": {STORAGE: IN_PROGRESS}}))
}

pub fn finished(size: Quantity) -> Value {
    let conditions =
        ["Resizing", PENDING, "ControllerResizeError", ERROR].map(|it| json!({"type": it, "$patch": "delete"}));
    json!({"capacity": {STORAGE: size}, "allocatedResourceStatuses": {STORAGE: null}, "conditions": conditions})
}

/// `None` where the claim says so already. The resizer takes over again from a size that can never be had.
pub fn failed(claim: &Claim, why: &str, is_infeasible: bool, now: jiff::Timestamp) -> Option<Value> {
    let now = now.strftime("%Y-%m-%dT%H:%M:%SZ").to_string();
    let mut patch =
        json!({"conditions": [{"type": ERROR, "status": "True", "message": why, "lastTransitionTime": now}]});
    if is_infeasible && stage(claim).is_some() {
        patch["allocatedResourceStatuses"] = json!({STORAGE: "NodeResizeInfeasible"});
        return Some(patch);
    }
    claim.status.conditions.iter().all(|it| it.kind != ERROR || it.message != why).then_some(patch)
}

#[cfg(test)]
mod tests {
    use serde::Deserialize;

    use super::*;

    fn growth(mode: &str, mut status: Value) -> Option<(String, bool)> {
        status["capacity"] = json!({"storage": "1Gi"});
        let claim = json!({"spec": {"resources": {"requests": {"storage": "3Gi"}}}, "status": status});
        let volume = json!({"spec": {"accessModes": [mode], "capacity": {"storage": "4Gi"}}});
        let claim = Claim::deserialize(claim).unwrap();
        let volume = PersistentVolume::deserialize(volume).unwrap();
        Growth::of(&Name::new("n", "c"), &claim, &volume)
            .map(|it| (format!("{}Gi", it.size.value() >> 30), it.is_awaited))
    }

    #[test]
    fn the_node_grows_a_volume_only_after_the_controller_and_to_what_that_allocated() {
        let pending = json!([{"type": PENDING}]);
        let at = |stage: &str| json!({"allocatedResourceStatuses": {"storage": stage}, "allocatedResources": {"storage": "2Gi"}, "conditions": pending});
        assert_eq!(growth("ReadWriteOnce", json!({})), None);
        assert_eq!(growth("ReadWriteOnce", at("ControllerResizeInProgress")), None);
        assert_eq!(growth("ReadWriteOnce", at("NodeResizeInfeasible")), None);
        assert_eq!(growth("ReadWriteOnce", at("NodeResizePending")), Some(("2Gi".into(), true)));
        assert_eq!(growth("ReadWriteOnce", json!({"conditions": pending})), Some(("4Gi".into(), true)));
        assert_eq!(growth("ReadWriteMany", json!({})), Some(("1Gi".into(), false)));
    }
}
