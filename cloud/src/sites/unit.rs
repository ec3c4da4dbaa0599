//! A NodeUnit's members, and the marks that it asks for.

use std::collections::{BTreeMap, BTreeSet};

use holdfast_controller::api::{condition, items, name, text};
use holdfast_controller::status::Fault;
use holdfast_formats::names::{is_label_key, is_label_value};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::core::SelectorExt;
use serde::Deserialize;
use serde_json::{Value, json};

use super::crds::NO_CLUSTER;
use super::marks::CORDON;

const MEMBER: &str = "nodeunits.superedge.io";
const EFFECTS: [&str; 3] = ["NoSchedule", "PreferNoSchedule", "NoExecute"];

pub type Strings = BTreeMap<String, String>;

/// What a selector sees of an object.
pub struct Face {
    pub name: String,
    pub labels: Strings,
    annotations: Strings,
}

/// Selects by name too.
pub struct Choice {
    names: BTreeSet<String>,
    selector: Option<(kube::core::Selector, Strings)>,
}

pub struct Unit {
    pub members: Choice,
    pub marks: Vec<(String, Value)>,
}

fn strings(map: &Value) -> Strings {
    map.as_object().into_iter().flatten().filter_map(|(key, it)| Some((key.clone(), it.as_str()?.into()))).collect()
}

impl Face {
    pub fn of(object: &Value) -> Self {
        let metadata = &object["metadata"];
        Self {
            name: name(object).into(),
            labels: strings(&metadata["labels"]),
            annotations: strings(&metadata["annotations"]),
        }
    }
}

impl Choice {
    pub fn read(names: &Value, selector: &Value) -> Result<Self, Fault> {
        let invalid = |why: String| Fault::invalid(format!("spec.selector: {why}"));
        let labels = Option::<LabelSelector>::deserialize(selector).map_err(|error| invalid(error.to_string()))?;
        let labels = kube::core::Selector::try_from(labels.unwrap_or_default()).map_err(|error| invalid(error.0))?;
        let annotations = strings(&selector["annotations"]);
        let selector = (!labels.selects_all() || !annotations.is_empty()).then_some((labels, annotations));
        Ok(Self { names: items(names).iter().map(|it| text(it).into()).collect(), selector })
    }

    pub fn has(&self, face: &Face) -> bool {
        self.names.contains(&face.name)
            || self.selector.as_ref().is_some_and(|(labels, annotations)| {
                labels.matches(&face.labels)
                    && annotations.iter().all(|(key, it)| face.annotations.get(key) == Some(it))
            })
    }
}

pub fn check(is_good: bool, field: &str, found: &str, expected: &str) -> Result<(), Fault> {
    if is_good { Ok(()) } else { Err(Fault::invalid(format!("{field}: {found:?} is not {expected}"))) }
}

impl Unit {
    /// The definition refuses some of this already, but SuperEdge's own may be the one that is installed.
    pub fn read(unit: &Value) -> Result<Self, Fault> {
        let set = &unit["spec"]["setNode"];
        let spec = &unit["spec"];
        let fields = ["autonomyLevel", "unitCredentialConfigMapRef", "unitClusterInfo"];
        if let Some(field) = fields.iter().find(|it| !spec[it].is_null() && spec[it] != "L3") {
            return Err(Fault::invalid(format!("spec.{field} is not supported: {NO_CLUSTER}")));
        }
        check(is_label_key(name(unit)), "metadata.name", name(unit), "short enough for a label's key")?;
        let mut marks = vec![(format!("label {}", name(unit)), json!(MEMBER))];
        for (key, value) in strings(&set["labels"]) {
            check(is_label_key(&key), "spec.setNode.labels", &key, "a label's key")?;
            check(is_label_value(&value), "spec.setNode.labels", &value, "a label's value")?;
            marks.push((format!("label {key}"), value.into()));
        }
        for (key, value) in strings(&set["annotations"]) {
            check(is_label_key(&key.to_ascii_lowercase()), "spec.setNode.annotations", &key, "an annotation's key")?;
            marks.push((format!("annotation {key}"), value.into()));
        }
        for taint in items(&set["taints"]) {
            let [key, value, effect] = ["key", "value", "effect"].map(|it| text(&taint[it]));
            check(is_label_key(key), "spec.setNode.taints", key, "a taint's key")?;
            check(is_label_value(value), "spec.setNode.taints", value, "a taint's value")?;
            check(EFFECTS.contains(&effect), "spec.setNode.taints", effect, &format!("one of {}", EFFECTS.join(", ")))?;
            marks.push((format!("taint {key}:{effect}"), value.into()));
        }
        marks.extend((spec["unschedulable"] == true).then(|| (CORDON.into(), true.into())));
        // A label that it sets itself stands in place of the usual one.
        let marks = BTreeMap::from_iter(marks).into_iter().collect();
        Ok(Self { members: Choice::read(&spec["nodes"], &spec["selector"])?, marks })
    }
}

pub fn status(members: &[&Value]) -> Value {
    let those = |is_ready| {
        Vec::from_iter(members.iter().filter(|it| (condition(it, "Ready") == "True") == is_ready).map(|it| name(it)))
    };
    let ready = those(true);
    json!({"readyRate": format!("{}/{}", ready.len(), members.len()), "readyNodes": ready, "notReadyNodes": those(false)})
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn members_are_those_listed_and_those_selected_and_an_empty_selector_selects_none() {
        let node = Face::of(&json!({"metadata": {"name": "a", "labels": {"shop": "1"}, "annotations": {"rack": "2"}}}));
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
            assert_eq!(Choice::read(&names, &selector).unwrap().has(&node), is_member, "{names} {selector}");
        }
    }

    #[test]
    fn a_unit_that_cannot_be_followed_names_its_field() {
        for (spec, field) in [
            (json!({"autonomyLevel": "L4"}), "spec.autonomyLevel"),
            (json!({"unitClusterInfo": {}}), "spec.unitClusterInfo"),
            (json!({"setNode": {"labels": {"a": "b c"}}}), "spec.setNode.labels"),
            (json!({"setNode": {"annotations": {"a b": "c"}}}), "spec.setNode.annotations"),
            (json!({"setNode": {"taints": [{"key": "a", "effect": "Never"}]}}), "spec.setNode.taints"),
            (json!({"selector": {"matchExpressions": [{"key": "a", "operator": "Near"}]}}), "spec.selector"),
        ] {
            let fault = Unit::read(&json!({"metadata": {"name": "u"}, "spec": spec})).err().unwrap();
            assert!(fault.message.starts_with(field), "{fault:?}");
        }
    }
}
