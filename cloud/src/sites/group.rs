//! A NodeGroup's units, and those that it makes from nodes' labels.

use std::collections::{BTreeMap, BTreeSet};

use holdfast_controller::custom::Checked;
use holdfast_controller::status::Fault;
use holdfast_formats::names::is_label_key;
use holdfast_formats::peers;
use holdfast_kube::{Strings, is_controlled_by, items, label, name, owned_by, strings};
use k8s_openapi::api::core::v1::Node;
use serde_json::json;

use super::crds::{NO_WORKLOAD, NodeGroup, NodeUnit, NodeUnitSpec, Selector};
use super::unit::{Choice, check};

const FOUND: &str = "nodegroups.superedge.io";

pub struct Group<'a> {
    object: &'a Checked<NodeGroup>,
    units: Choice,
    keys: BTreeSet<&'a str>,
}

impl<'a> Group<'a> {
    pub fn read(object: &'a Checked<NodeGroup>) -> Result<Self, Fault> {
        let spec = object.spec.as_ref().map_err(Fault::invalid)?;
        if !items(&spec.workload).is_empty() {
            return Err(Fault::invalid(format!("spec.{NO_WORKLOAD}")));
        }
        check(is_label_key(name(object)), "metadata.name", name(object), "short enough for a label's key")?;
        let keys = BTreeSet::from_iter(items(&spec.auto_find_node_keys).iter().map(String::as_str));
        keys.iter().try_for_each(|it| check(is_label_key(it), "spec.autoFindNodeKeys", it, "a label's key"))?;
        Ok(Self { object, units: Choice::read(&spec.node_units, &spec.selector)?, keys })
    }

    pub fn has(&self, unit: &Checked<NodeUnit>) -> bool {
        is_controlled_by(unit, self.object) || self.units.has(unit)
    }

    /// The units to make, and those to remove.
    pub fn find<'u>(
        &self,
        nodes: &[Node],
        units: &BTreeMap<&str, &'u Checked<NodeUnit>>,
    ) -> (Vec<NodeUnit>, Vec<&'u Checked<NodeUnit>>) {
        let labels = |node: &Node| -> Option<Strings> {
            self.keys
                .iter()
                .map(|key| Some((key.to_string(), label(node, key).filter(|it| !it.is_empty())?.into())))
                .collect()
        };
        let mut missing = BTreeSet::from_iter(nodes.iter().filter_map(labels).filter(|it| !it.is_empty()));
        let is_spare = |unit: &&Checked<NodeUnit>| {
            let Ok(spec) = &unit.spec else { return false };
            let is_found = spec.selector.as_ref().is_some_and(|it| missing.remove(&it.match_labels));
            // One that someone has added to is kept, though it is empty for now.
            !is_found && spec.nodes.is_none() && spec.set_node.is_none() && spec.unschedulable.is_none()
        };
        let spare = units.values().copied().filter(|it| is_controlled_by(*it, self.object)).filter(is_spare).collect();
        let mut taken = BTreeSet::from_iter(units.keys().map(|it| it.to_string()));
        let unit = |labels: Strings| {
            let plain = Vec::from_iter(labels.values().map(String::as_str)).join("-");
            let is_fit = plain.len() <= 63 && plain.bytes().all(|it| matches!(it, b'a'..=b'z' | b'0'..=b'9' | b'-'));
            let group = name(self.object);
            let name = if is_fit && taken.insert(plain.clone()) {
                plain
            } else {
                format!("unit-{}", peers::id(&json!([group, labels]).to_string()))
            };
            let selector = Some(Selector { match_labels: labels, ..Selector::default() });
            let mut unit = NodeUnit::new(&name, NodeUnitSpec { selector, ..NodeUnitSpec::default() });
            unit.metadata.labels = strings([(group, FOUND)]);
            unit.metadata.owner_references = owned_by(self.object);
            unit
        };
        (missing.into_iter().map(unit).collect(), spare)
    }
}

#[cfg(test)]
mod tests {
    use serde::Deserialize;

    use super::*;

    #[test]
    fn a_unit_is_found_for_each_set_of_values_and_takes_no_name_that_is_taken_or_unfit() {
        let object = json!({"metadata": {"name": "g", "uid": "1"}, "spec": {"autoFindNodeKeys": ["town", "shop"]}});
        let object = Checked::deserialize(object).unwrap();
        let labels = [("a", "x"), ("a", "x"), ("b", "x"), ("C_1", "x"), ("d", "")];
        let nodes = labels.map(|(shop, town)| json!({"metadata": {"labels": {"shop": shop, "town": town}}}));
        let nodes = nodes.map(|it| Node::deserialize(it).unwrap());
        let group = Group::read(&object).unwrap();
        let find = |nodes, units: &BTreeMap<&str, &Checked<NodeUnit>>| {
            let (made, spare) = group.find(nodes, units);
            (Vec::<Checked<NodeUnit>>::deserialize(json!(made)).unwrap(), Vec::from_iter(spare.into_iter().cloned()))
        };
        let stranger = Checked::deserialize(json!({})).unwrap();
        let mut units = BTreeMap::from([("b-x", &stranger)]);
        let (made, spare) = find(&nodes, &units);
        assert_eq!((Vec::from_iter(made.iter().map(|it| &name(it)[..3])), spare), (vec!["uni", "a-x", "uni"], vec![]));

        units.extend(made.iter().map(|it| (name(it), it)));
        assert_eq!(find(&nodes, &units), (vec![], vec![]));
        assert_eq!(find(&nodes[2..], &units), (vec![], vec![made[1].clone()]));
    }
}
