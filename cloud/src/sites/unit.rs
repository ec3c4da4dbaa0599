//! A NodeUnit's members, and the marks that it asks for.

use std::collections::{BTreeMap, BTreeSet};

use holdfast_controller::custom::Checked;
use holdfast_controller::status::Fault;
use holdfast_formats::names::{is_label_key, is_label_value};
use holdfast_kube::{Strings, items, name, readiness, text};
use k8s_openapi::api::core::v1::Node;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{LabelSelector, LabelSelectorRequirement};
use kube::ResourceExt;
use kube::core::SelectorExt;
use serde_json::{Value, json};

use super::crds::{Expression, Membership, NO_CLUSTER, NodeUnit, Selector};
use super::marks::CORDON;

const MEMBER: &str = "nodeunits.superedge.io";
const EFFECTS: [&str; 3] = ["NoSchedule", "PreferNoSchedule", "NoExecute"];

/// Selects by name too.
pub struct Choice {
    names: BTreeSet<String>,
    selector: Option<(kube::core::Selector, Strings)>,
}

pub struct Unit {
    pub members: Choice,
    pub marks: Vec<(String, Value)>,
}

impl Choice {
    pub fn read(names: &Option<Vec<String>>, selector: &Option<Selector>) -> Result<Self, Fault> {
        let Selector { match_labels, match_expressions, annotations } = selector.clone().unwrap_or_default();
        let requirement = |it: Expression| LabelSelectorRequirement {
            key: it.key.unwrap_or_default(),
            operator: it.operator.unwrap_or_default(),
            values: it.values,
        };
        let match_expressions = Some(match_expressions.into_iter().map(requirement).collect());
        let labels =
            kube::core::Selector::try_from(LabelSelector { match_labels: Some(match_labels), match_expressions })
                .map_err(|error| Fault::invalid(format!("spec.selector: {}", error.0)))?;
        let selector = (!labels.selects_all() || !annotations.is_empty()).then_some((labels, annotations));
        Ok(Self { names: items(names).iter().cloned().collect(), selector })
    }

    pub fn has(&self, object: &impl ResourceExt) -> bool {
        self.names.contains(name(object))
            || self.selector.as_ref().is_some_and(|(labels, annotations)| {
                labels.matches(object.labels())
                    && annotations.iter().all(|(key, it)| object.annotations().get(key) == Some(it))
            })
    }
}

pub fn check(is_good: bool, field: &str, found: &str, expected: &str) -> Result<(), Fault> {
    if is_good { Ok(()) } else { Err(Fault::invalid(format!("{field}: {found:?} is not {expected}"))) }
}

impl Unit {
    /// The definition refuses some of this already, but SuperEdge's own may be the one that is installed.
    pub fn read(unit: &Checked<NodeUnit>) -> Result<Self, Fault> {
        let spec = unit.spec.as_ref().map_err(Fault::invalid)?;
        let set = spec.set_node.clone().unwrap_or_default();
        let of_a_cluster = [
            ("autonomyLevel", spec.autonomy_level.as_ref().is_some_and(|it| it != "L3")),
            ("unitCredentialConfigMapRef", spec.unit_credential_config_map_ref.is_some()),
            ("unitClusterInfo", spec.unit_cluster_info.is_some()),
        ];
        if let Some((field, _)) = of_a_cluster.iter().find(|it| it.1) {
            return Err(Fault::invalid(format!("spec.{field} is not supported: {NO_CLUSTER}")));
        }
        check(is_label_key(name(unit)), "metadata.name", name(unit), "short enough for a label's key")?;
        let mut marks = vec![(format!("label {}", name(unit)), json!(MEMBER))];
        for (key, value) in set.labels {
            check(is_label_key(&key), "spec.setNode.labels", &key, "a label's key")?;
            check(is_label_value(&value), "spec.setNode.labels", &value, "a label's value")?;
            marks.push((format!("label {key}"), value.into()));
        }
        for (key, value) in set.annotations {
            check(is_label_key(&key.to_ascii_lowercase()), "spec.setNode.annotations", &key, "an annotation's key")?;
            marks.push((format!("annotation {key}"), value.into()));
        }
        for taint in &set.taints {
            let [key, value, effect] = [&taint.key, &taint.value, &taint.effect].map(text);
            check(is_label_key(key), "spec.setNode.taints", key, "a taint's key")?;
            check(is_label_value(value), "spec.setNode.taints", value, "a taint's value")?;
            check(EFFECTS.contains(&effect), "spec.setNode.taints", effect, &format!("one of {}", EFFECTS.join(", ")))?;
            marks.push((format!("taint {key}:{effect}"), value.into()));
        }
        marks.extend((spec.unschedulable == Some(true)).then(|| (CORDON.into(), true.into())));
        // A label that it sets itself stands in place of the usual one.
        let marks = BTreeMap::from_iter(marks).into_iter().collect();
        Ok(Self { members: Choice::read(&spec.nodes, &spec.selector)?, marks })
    }
}

pub fn status(members: &[&Node]) -> Membership {
    let (ready, others): (Vec<_>, Vec<_>) = members.iter().partition(|it| readiness(it) == "True");
    let names = |all: Vec<&&Node>| all.into_iter().map(|it| it.name_any()).collect();
    Membership {
        ready_rate: format!("{}/{}", ready.len(), members.len()),
        ready_nodes: names(ready),
        not_ready_nodes: names(others),
    }
}

#[cfg(test)]
mod tests {
    use serde::Deserialize;

    use super::*;

    #[test]
    fn members_are_those_listed_and_those_selected_and_an_empty_selector_selects_none() {
        let node = json!({"metadata": {"name": "a", "labels": {"shop": "1"}, "annotations": {"rack": "2"}}});
        let node = Node::deserialize(node).unwrap();
        let expression =
            |operator| json!({"matchExpressions": [{"key": "shop", "operator": operator, "values": ["1"]}]});
        for (names, selector, is_member) in [
            (json!(null), json!(null), false),
            (json!(["b"]), json!({"matchLabels": {}}), false),
            (json!(["a"]), json!({"matchLabels": {"shop": "9"}}), true),
            (json!([]), expression("In"), true),
            (json!([]), expression("NotIn"), false),
            (json!([]), json!({"annotations": {"rack": "2"}}), true),
            (json!([]), json!({"matchLabels": {"shop": "1"}, "annotations": {"rack": "3"}}), false),
        ] {
            let choice = Choice::read(&Option::deserialize(&names).unwrap(), &Option::deserialize(&selector).unwrap());
            assert_eq!(choice.unwrap().has(&node), is_member, "{names} {selector}");
        }
    }

    #[test]
    fn a_unit_that_cannot_be_followed_names_its_field() {
        for (spec, field) in [
            (json!({"autonomyLevel": "L4"}), "spec.autonomyLevel"),
            (json!({"nodes": "a"}), "spec.nodes"),
            (json!({"unitClusterInfo": {}}), "spec.unitClusterInfo"),
            (json!({"setNode": {"labels": {"a": "b c"}}}), "spec.setNode.labels"),
            (json!({"setNode": {"annotations": {"a b": "c"}}}), "spec.setNode.annotations"),
            (json!({"setNode": {"taints": [{"key": "a", "effect": "Never"}]}}), "spec.setNode.taints"),
            (json!({"selector": {"matchExpressions": [{"key": "a", "operator": "Near"}]}}), "spec.selector"),
        ] {
            let unit = Checked::deserialize(json!({"metadata": {"name": "u"}, "spec": spec})).unwrap();
            let fault = Unit::read(&unit).err().unwrap();
            assert!(fault.message.starts_with(field), "{fault:?}");
        }
    }
}
