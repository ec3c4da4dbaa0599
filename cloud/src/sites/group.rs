//! A NodeGroup's units, and those that it makes from nodes' labels.

use std::collections::{BTreeMap, BTreeSet};

use holdfast_controller::api::{items, name, text};
use holdfast_controller::status::Fault;
use holdfast_formats::names::is_label_key;
use holdfast_formats::peers;
use serde_json::{Value, json};

use super::crds::{GROUP, NO_WORKLOAD};
use super::grid::controller;
use super::unit::{Choice, Face, Strings, check};

const FOUND: &str = "nodegroups.superedge.io";

pub struct Group<'a> {
    object: &'a Value,
    units: Choice,
    keys: BTreeSet<&'a str>,
}

impl<'a> Group<'a> {
    pub fn read(object: &'a Value) -> Result<Self, Fault> {
        let spec = &object["spec"];
        if !items(&spec["workload"]).is_empty() {
            return Err(Fault::invalid(format!("spec.{NO_WORKLOAD}")));
        }
        check(is_label_key(name(object)), "metadata.name", name(object), "short enough for a label's key")?;
        let keys = BTreeSet::from_iter(items(&spec["autoFindNodeKeys"]).iter().map(text));
        keys.iter().try_for_each(|it| check(is_label_key(it), "spec.autoFindNodeKeys", it, "a label's key"))?;
        Ok(Self { object, units: Choice::read(&spec["nodeUnits"], &spec["selector"])?, keys })
    }

    fn made(&self, unit: &Value) -> bool {
        controller(unit).is_some_and(|it| it["uid"] == self.object["metadata"]["uid"])
    }

    pub fn has(&self, unit: &Value) -> bool {
        self.made(unit) || self.units.has(&Face::of(unit))
    }

    /// The units to make, and those to remove.
    pub fn find<'u>(&self, nodes: &[Face], units: &BTreeMap<&str, &'u Value>) -> (Vec<Value>, Vec<&'u Value>) {
        let labels = |node: &Face| -> Option<Strings> {
            self.keys
                .iter()
                .map(|key| Some((key.to_string(), node.labels.get(*key).filter(|it| !it.is_empty())?.clone())))
                .collect()
        };
        let mut missing = BTreeSet::from_iter(nodes.iter().filter_map(labels).filter(|it| !it.is_empty()));
        let is_spare = |unit: &&Value| {
            let spec = &unit["spec"];
            let is_found = serde_json::from_value(spec["selector"]["matchLabels"].clone())
                .is_ok_and(|it: Strings| missing.remove(&it));
            // One that someone has added to is kept, though it is empty for now.
            !is_found && ["nodes", "setNode", "unschedulable"].iter().all(|it| spec[it].is_null())
        };
        let spare = units.values().copied().filter(|it| self.made(it)).filter(is_spare).collect();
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
            let metadata =
                json!({"name": name, "labels": {group: FOUND}, "ownerReferences": [GROUP.owner(self.object)]});
            json!({"metadata": metadata, "spec": {"selector": {"matchLabels": labels}}})
        };
        (missing.into_iter().map(unit).collect(), spare)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_unit_is_found_for_each_set_of_values_and_takes_no_name_that_is_taken_or_unfit() {
        let object = json!({"metadata": {"name": "g", "uid": "1"}, "spec": {"autoFindNodeKeys": ["town", "shop"]}});
        let labels = [("a", "x"), ("a", "x"), ("b", "x"), ("C_1", "x"), ("d", "")];
        let nodes = labels.map(|(shop, town)| Face::of(&json!({"metadata": {"labels": {"shop": shop, "town": town}}})));
        let group = Group::read(&object).unwrap();
        let stranger = json!({});
        let mut units = BTreeMap::from([("b-x", &stranger)]);
        let (made, spare) = group.find(&nodes, &units);
        assert_eq!((Vec::from_iter(made.iter().map(|it| &name(it)[..3])), spare), (vec!["uni", "a-x", "uni"], vec![]));

        units.extend(made.iter().map(|it| (name(it), it)));
        assert_eq!(group.find(&nodes, &units), (vec![], vec![]));
        assert_eq!(group.find(&nodes[2..], &units), (vec![], vec![&made[1]]));
    }
}
