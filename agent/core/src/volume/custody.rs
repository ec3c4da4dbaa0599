//! One writer for a single-writer volume.
//!
//! While a node is cut off, the cluster may give its volume to another node. A second mount, even a read-only one that only
//! replays the journal, can then ruin the filesystem. So such a volume is mounted only on the API server's word.

use serde::Deserialize;

use super::backing::Backing;
use super::driven::Use;
use crate::model::{AccessMode, Identity, NodeSelector, PersistentVolume, Requirement};

/// Its owner's word that a volume may be mounted with no uplink.
pub const ANNOTATION: &str = "holdfast.local/mount-offline";

pub const RULE: &str = "it has a single writer and may have moved to another node, so it is mounted only once the API server \
    confirms that the pod is still here";

pub fn advice() -> String {
    format!(
        "If no other node can ever mount it, annotate its PersistentVolume or CSIDriver with {ANNOTATION}=true, or the pod \
         where it names the volume itself."
    )
}

/// What stands between a volume and a mount with no uplink.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Doubt {
    /// For each term of its affinity that does not name the node, the values that alone would satisfy it.
    unpinned: Option<Vec<Vec<String>>>,
    /// Its attachment was read from the disk, and has not been heard of since.
    pub has_stored_attachment: bool,
}

impl Doubt {
    /// Whether it stands, for a driver that knows this node by that id.
    pub fn stands(&self, node_id: &str) -> bool {
        let names_node = |values: &Vec<String>| values.iter().any(|it| it == node_id);
        self.unpinned.as_ref().is_none_or(|terms| !terms.iter().all(names_node))
    }

    /// Whether some node id would lift it.
    pub fn turns_on_node_id(&self) -> bool {
        self.unpinned.as_ref().is_some_and(|terms| terms.iter().all(|it| !it.is_empty()))
    }
}

pub fn is_marked(metadata: &Identity) -> bool {
    metadata.annotations.mount_offline.as_deref() == Some("true")
}

/// `None` for a PersistentVolume that cannot have moved or cannot be harmed, whoever marks it or uses it. `names` are the node's.
pub fn of_volume(volume: &PersistentVolume, names: &[&str]) -> Option<Doubt> {
    let modes = &volume.spec.access_modes;
    if modes.contains(&AccessMode::ReadWriteMany) || modes[..] == [AccessMode::ReadOnlyMany] {
        return None;
    }
    let required =
        volume.spec.rest.get("nodeAffinity").and_then(|it| NodeSelector::deserialize(it.get("required")?).ok());
    let Some(terms) = required.map(|it| it.node_selector_terms).filter(|it| !it.is_empty()) else {
        return Some(Doubt::default());
    };
    let only_value = |it: &Requirement| match &it.values[..] {
        [value] if it.operator == "In" => Some(value.clone()),
        _ => None,
    };
    let values = terms
        .iter()
        .map(|it| Vec::from_iter(it.match_expressions.iter().chain(&it.match_fields).filter_map(only_value)));
    let unpinned = Vec::from_iter(values.filter(|all| !all.iter().any(|it| names.contains(&it.as_str()))));
    (!unpinned.is_empty()).then_some(Doubt { unpinned: Some(unpinned), has_stored_attachment: false })
}

/// `None` for a volume that may be mounted with no uplink. `hostname` is the node's label of that name.
pub(super) fn of_use(it: &Use<'_>, hostname: Option<&str>) -> Option<Doubt> {
    // The cluster cannot give away what a pod of the node's own has.
    if it.pod.is_static() {
        return None;
    }
    let Some(bound) = &it.bound else {
        let is_marked = it.pod.metadata.annotations.get(ANNOTATION).is_some_and(|it| it == "true");
        let is_disk = matches!(it.backing, Backing::Iscsi(_) | Backing::Flex(_));
        return (is_disk && !it.is_read_only() && !is_marked).then(Doubt::default);
    };
    let is_reader = it.is_read_only() && bound.volume.spec.access_modes.first() == Some(&AccessMode::ReadOnlyMany);
    if is_reader || is_marked(&bound.volume.metadata) || super::csi::is_driver_marked(it) {
        return None;
    }
    of_volume(bound.volume, &Vec::from_iter([it.pod.spec.node_name.as_str()].into_iter().chain(hostname)))
}
