//! The children that a grid calls for.

use std::collections::{BTreeMap, BTreeSet};

use holdfast_controller::api::{Kind, items, name, namespace, text};
use holdfast_controller::status::Fault;
use holdfast_formats::names::is_label_key;
use holdfast_formats::site::{GRID_KEY, TOPOLOGY_KEYS};
use serde_json::{Map, Value, json};

use super::crds::{DEPLOYMENT_GRID, SERVICE_GRID, STATEFUL_SET_GRID};

/// On a child: its grid's name.
pub const GRID_NAME: &str = "superedge.io/grid-selector";

#[derive(Clone, Copy)]
pub struct GridKind {
    pub grid: Kind,
    pub child: Kind,
}

pub const KINDS: [GridKind; 3] = [
    GridKind { grid: DEPLOYMENT_GRID, child: Kind::new("apps/v1", "Deployment", "deployments") },
    GridKind { grid: STATEFUL_SET_GRID, child: Kind::new("apps/v1", "StatefulSet", "statefulsets") },
    GridKind { grid: SERVICE_GRID, child: Kind::new("v1", "Service", "services") },
];

pub fn units<'a>(grid: &Value, nodes: impl Iterator<Item = &'a Value>) -> BTreeSet<&'a str> {
    let key = text(&grid["spec"]["gridUniqKey"]);
    nodes.map(|it| text(&it["metadata"]["labels"][key])).filter(|it| !it.is_empty()).collect()
}

/// By unit. A ServiceGrid's one child has the empty unit.
pub fn children(kind: Kind, grid: &Value, units: &BTreeSet<&str>) -> Result<BTreeMap<String, Value>, Fault> {
    let key = text(&grid["spec"]["gridUniqKey"]);
    let spec = &grid["spec"];
    if key.is_empty() {
        return Err(Fault { reason: "Empty", message: "spec.gridUniqKey is empty: give a node label's key".into() });
    }
    if !is_label_key(key) {
        return Err(Fault::invalid(format!("spec.gridUniqKey: {key:?} is not a label's key")));
    }
    let child = |suffix: &str, spec: &Value| {
        let mut labels = grid["metadata"]["labels"].clone();
        labels[GRID_NAME] = name(grid).into();
        // A key with a prefix cannot be a label's value.
        labels[GRID_KEY] = key.rsplit('/').next().into();
        let name = format!("{}-{suffix}", name(grid));
        let metadata = json!({"name": name, "namespace": namespace(grid), "labels": labels, "ownerReferences": [kind.owner(grid)]});
        json!({"metadata": metadata, "spec": spec})
    };
    if kind == SERVICE_GRID {
        let mut service = child("svc", template(spec, "spec.template", "")?);
        service["metadata"]["annotations"] = json!({TOPOLOGY_KEYS: topology_keys(grid, key)?, GRID_KEY: key});
        return Ok([(String::new(), service)].into());
    }
    for (unit, chosen) in spec["templates"].as_object().into_iter().flatten() {
        template(spec, &format!("spec.templates.{unit}"), text(chosen))?;
    }
    let workload = |unit: &&str| {
        let chosen = text(spec["templates"].get(unit).unwrap_or(&spec["defaultTemplateName"]));
        let mut workload = child(unit, template(spec, "spec.defaultTemplateName", chosen)?);
        if workload["spec"]["persistentVolumeClaimRetentionPolicy"]["whenDeleted"] == "Delete" {
            let why = "persistentVolumeClaimRetentionPolicy.whenDeleted: Delete is not supported, as a unit's data would go with a node's label";
            return Err(Fault::invalid(why));
        }
        let selector = descend(&mut workload["spec"], &["template", "spec", "nodeSelector"]);
        selector
            .ok_or_else(|| Fault::invalid("a template's template.spec.nodeSelector is not within objects"))?
            .insert(key.into(), json!(unit));
        Ok((unit.to_string(), workload))
    };
    units.iter().map(workload).collect()
}

/// The object at this path, which is made if need be.
fn descend<'a>(mut value: &'a mut Value, path: &[&str]) -> Option<&'a mut Map<String, Value>> {
    for step in path {
        value = value.as_object_mut()?.entry(*step).or_insert(Value::Null);
        if value.is_null() {
            *value = json!({});
        }
    }
    value.as_object_mut()
}

fn template<'a>(spec: &'a Value, field: &str, chosen: &str) -> Result<&'a Value, Fault> {
    let (found, missing) = match chosen {
        "" | "default" => (&spec["template"], "spec.template is missing".into()),
        _ => (&spec["templatePool"][chosen], format!("{field}: spec.templatePool has no template {chosen:?}")),
    };
    if found.is_object() { Ok(found) } else { Err(Fault::invalid(missing)) }
}

fn topology_keys(grid: &Value, key: &str) -> Result<String, Fault> {
    let Some(own) = grid["metadata"]["annotations"][TOPOLOGY_KEYS].as_str() else {
        return Ok(json!([key]).to_string());
    };
    let keys = serde_json::from_str::<Vec<String>>(own).unwrap_or_default();
    if keys.is_empty() || !keys.iter().all(|it| it == "*" || is_label_key(it)) {
        return Err(Fault::invalid(format!(
            "the annotation {TOPOLOGY_KEYS} is not a JSON list of label keys and \"*\""
        )));
    }
    Ok(own.into())
}

/// The patch that drops what nothing names from the pool, where the grid asks for that.
pub fn pruning(grid: &Value) -> Option<Value> {
    let spec = &grid["spec"];
    let named = Vec::from_iter(
        spec["templates"].as_object().into_iter().flat_map(Map::values).chain([&spec["defaultTemplateName"]]),
    );
    let unused = spec["templatePool"].as_object()?.keys().filter(|it| !named.contains(&&json!(it)));
    let unused = Map::from_iter(unused.map(|it| (it.clone(), Value::Null)));
    (spec["autoDeleteUnusedTemplate"] == true && !unused.is_empty()).then(|| json!({"spec": {"templatePool": unused}}))
}

pub fn controller(object: &Value) -> Option<&Value> {
    items(&object["metadata"]["ownerReferences"]).iter().find(|it| it["controller"] == true)
}

/// A child as it is, brought in line with what is wanted. Annotations and other owners stay. So does the number of
/// replicas where the template gives none, which leaves that to an autoscaler.
pub fn mended(live: &Value, wanted: &Value) -> Value {
    let mut new = json!({"metadata": live["metadata"], "spec": wanted["spec"]});
    if wanted["spec"]["replicas"].is_null() && !live["spec"]["replicas"].is_null() {
        new["spec"]["replicas"] = live["spec"]["replicas"].clone();
    }
    let wanted = &wanted["metadata"];
    let metadata = &mut new["metadata"];
    metadata["labels"] = wanted["labels"].clone();
    for (key, value) in wanted["annotations"].as_object().into_iter().flatten() {
        metadata["annotations"][key] = value.clone();
    }
    let own = &wanted["ownerReferences"][0];
    let others = items(&live["metadata"]["ownerReferences"]).iter().filter(|it| it["uid"] != own["uid"]);
    metadata["ownerReferences"] = others.chain([own]).cloned().collect();
    new
}

#[cfg(test)]
mod tests {
    use super::*;

    fn made(spec: Value) -> Result<BTreeMap<String, Value>, Fault> {
        children(DEPLOYMENT_GRID, &json!({"metadata": {"name": "till"}, "spec": spec}), &["a", "b", "c"].into())
    }

    #[test]
    fn each_unit_takes_its_own_template_or_the_default() {
        let pool = json!({"big": {"replicas": 3}, "small": {"replicas": 2}, "spare": {}});
        let spec = json!({
            "gridUniqKey": "shop", "template": {"replicas": 1}, "templatePool": pool,
            "templates": {"a": "big", "b": "default"}, "defaultTemplateName": "small", "autoDeleteUnusedTemplate": true,
        });
        let all = made(spec.clone()).unwrap();
        assert_eq!(Vec::from_iter(all.values().map(|it| it["spec"]["replicas"].clone())), [3, 1, 2]);
        assert_eq!(
            (name(&all["c"]), &all["c"]["spec"]["template"]["spec"]["nodeSelector"]),
            ("till-c", &json!({"shop": "c"}))
        );
        assert_eq!(pruning(&json!({"spec": spec})), Some(json!({"spec": {"templatePool": {"spare": null}}})));
    }

    #[test]
    fn a_grid_that_cannot_be_followed_names_its_field() {
        let retention = json!({"persistentVolumeClaimRetentionPolicy": {"whenDeleted": "Delete"}});
        for (spec, cause) in [
            (json!(null), "gridUniqKey is empty"),
            (json!({"gridUniqKey": "a b"}), "not a label's key"),
            (json!({"gridUniqKey": "k"}), "spec.template is missing"),
            (json!({"gridUniqKey": "k", "template": {}, "templates": {"z": "big"}}), "spec.templates.z: "),
            (json!({"gridUniqKey": "k", "template": {}, "defaultTemplateName": "big"}), "spec.defaultTemplateName: "),
            (json!({"gridUniqKey": "k", "template": {"template": {"spec": 7}}}), "nodeSelector"),
            (json!({"gridUniqKey": "k", "template": retention}), "whenDeleted"),
        ] {
            let fault = made(spec).unwrap_err();
            assert!(fault.message.contains(cause), "{fault:?}");
        }
    }
}
