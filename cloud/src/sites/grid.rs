//! The children that a grid calls for.

use std::collections::{BTreeMap, BTreeSet};

use holdfast_controller::custom::{Checked, Custom, Opaque, Unchecked};
use holdfast_controller::status::Fault;
use holdfast_formats::names::is_label_key;
use holdfast_formats::site::{GRID_KEY, TOPOLOGY_KEYS};
use holdfast_kube::{Object, annotation, label, metadata, name, namespace, owned_by, strings, text};
use k8s_openapi::api::apps::v1::{Deployment, StatefulSet};
use k8s_openapi::api::core::v1::{Node, Service};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::ResourceExt;
use serde_json::{Map, Value, json};

use super::crds::{DeploymentGrid, GridStatus, Pattern, Pool, ServiceGrid, StatefulSetGrid};

/// On a child: its grid's name.
pub const GRID_NAME: &str = "superedge.io/grid-selector";

pub trait Grid: Custom<Status = GridStatus> {
    type Made: Object + PartialEq;

    /// Only a grid of workloads has a pool.
    fn parts(spec: &Self::Spec) -> (&Pattern, Option<&Pool>);
}

pub type Child<G> = Unchecked<<G as Grid>::Made>;

impl Grid for DeploymentGrid {
    type Made = Deployment;

    fn parts(spec: &Self::Spec) -> (&Pattern, Option<&Pool>) {
        (&spec.pattern, Some(&spec.pool))
    }
}

impl Grid for StatefulSetGrid {
    type Made = StatefulSet;

    fn parts(spec: &Self::Spec) -> (&Pattern, Option<&Pool>) {
        (&spec.pattern, Some(&spec.pool))
    }
}

impl Grid for ServiceGrid {
    type Made = Service;

    fn parts(spec: &Self::Spec) -> (&Pattern, Option<&Pool>) {
        (&spec.pattern, None)
    }
}

fn pool<G: Grid>(grid: &Checked<G>) -> Option<&Pool> {
    G::parts(grid.spec.as_ref().ok()?).1
}

pub fn has_workloads<G: Grid>(grid: &Checked<G>) -> bool {
    pool(grid).is_some()
}

/// The label whose values are its units.
pub fn key<G: Grid>(grid: &Checked<G>) -> &str {
    grid.spec.as_ref().map_or("", |it| text(&G::parts(it).0.grid_uniq_key))
}

pub fn units<'a>(key: &str, nodes: impl Iterator<Item = &'a Node>) -> BTreeSet<&'a str> {
    nodes.filter_map(|it| label(it, key)).filter(|it| !it.is_empty()).collect()
}

/// By unit. A ServiceGrid's one child has the empty unit.
pub fn children<G: Grid>(grid: &Checked<G>, units: &BTreeSet<&str>) -> Result<BTreeMap<String, Child<G>>, Fault> {
    let (pattern, pool) = G::parts(grid.spec.as_ref().map_err(Fault::invalid)?);
    let key = key(grid);
    if key.is_empty() {
        return Err(Fault { reason: "Empty", message: "spec.gridUniqKey is empty: give a node label's key".into() });
    }
    if !is_label_key(key) {
        return Err(Fault::invalid(format!("spec.gridUniqKey: {key:?} is not a label's key")));
    }
    let child = |suffix: &str, spec: &Opaque| {
        let mut labels = grid.labels().clone();
        labels.insert(GRID_NAME.into(), name(grid).into());
        // A key with a prefix cannot be a label's value.
        labels.insert(GRID_KEY.into(), key.rsplit('/').next().unwrap_or_default().into());
        let named = metadata(namespace(grid), &format!("{}-{suffix}", name(grid)));
        Child::<G>::new(ObjectMeta { labels: Some(labels), owner_references: owned_by(grid), ..named }, json!(spec))
    };
    let plain = || pattern.template.as_ref().ok_or_else(|| Fault::invalid("spec.template is missing"));
    let Some(pool) = pool else {
        let mut service = child("svc", plain()?);
        service.metadata.annotations = strings([(TOPOLOGY_KEYS, &*topology_keys(grid, key)?), (GRID_KEY, key)]);
        return Ok([(String::new(), service)].into());
    };
    let template = |field: &str, chosen: &str| match chosen {
        "" | "default" => plain(),
        _ => (pool.template_pool.as_ref().and_then(|it| it.get(chosen)))
            .ok_or_else(|| Fault::invalid(format!("{field}: spec.templatePool has no template {chosen:?}"))),
    };
    for (unit, chosen) in pool.templates.iter().flatten() {
        template(&format!("spec.templates.{unit}"), chosen)?;
    }
    let workload = |unit: &&str| {
        let own = pool.templates.as_ref().and_then(|it| it.get(*unit));
        let chosen = own.map_or(text(&pool.default_template_name), String::as_str);
        let mut workload = child(unit, template("spec.defaultTemplateName", chosen)?);
        if workload.spec["persistentVolumeClaimRetentionPolicy"]["whenDeleted"] == "Delete" {
            let why = "persistentVolumeClaimRetentionPolicy.whenDeleted: Delete is not supported, as a unit's data would go with a node's label";
            return Err(Fault::invalid(why));
        }
        let selector = descend(&mut workload.spec, &["template", "spec", "nodeSelector"]);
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

fn topology_keys(grid: &impl Object, key: &str) -> Result<String, Fault> {
    let Some(own) = annotation(grid, TOPOLOGY_KEYS) else {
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
pub fn pruning<G: Grid>(grid: &Checked<G>) -> Option<Value> {
    let pool = pool(grid).filter(|it| it.auto_delete_unused_template == Some(true))?;
    let named =
        BTreeSet::from_iter(pool.templates.iter().flat_map(|it| it.values()).chain(&pool.default_template_name));
    let unused = pool.template_pool.as_ref()?.keys().filter(|it| !named.contains(it));
    let unused = Map::from_iter(unused.map(|it| (it.clone(), Value::Null)));
    (!unused.is_empty()).then(|| json!({"spec": {"templatePool": unused}}))
}

/// A child as it is, brought in line with what is wanted. Annotations and other owners stay. So does the number of
/// replicas where the template gives none, which leaves that to an autoscaler.
pub fn mended<K: Object>(live: &Unchecked<K>, wanted: &Unchecked<K>) -> Unchecked<K> {
    let mut new = Unchecked::<K>::new(live.metadata.clone(), wanted.spec.clone());
    if wanted.spec["replicas"].is_null() && !live.spec["replicas"].is_null() {
        new.spec["replicas"] = live.spec["replicas"].clone();
    }
    new.metadata.labels.clone_from(&wanted.metadata.labels);
    new.annotations_mut().extend(wanted.annotations().clone());
    let own = wanted.owner_references();
    new.owner_references_mut().retain(|other| own.iter().all(|it| it.uid != other.uid));
    new.owner_references_mut().extend_from_slice(own);
    new
}

#[cfg(test)]
mod tests {
    use super::*;

    fn grid(spec: Value) -> Checked<DeploymentGrid> {
        Unchecked::new(metadata("", "till"), spec).into()
    }

    fn made(spec: Value) -> Result<BTreeMap<String, Child<DeploymentGrid>>, Fault> {
        children(&grid(spec), &["a", "b", "c"].into())
    }

    #[test]
    fn each_unit_takes_its_own_template_or_the_default() {
        let pool = json!({"big": {"replicas": 3}, "small": {"replicas": 2}, "spare": {}});
        let spec = json!({
            "gridUniqKey": "shop", "template": {"replicas": 1}, "templatePool": pool,
            "templates": {"a": "big", "b": "default"}, "defaultTemplateName": "small", "autoDeleteUnusedTemplate": true,
        });
        let all = made(spec.clone()).unwrap();
        assert_eq!(Vec::from_iter(all.values().map(|it| it.spec["replicas"].clone())), [3, 1, 2]);
        assert_eq!(
            (name(&all["c"]), &all["c"].spec["template"]["spec"]["nodeSelector"]),
            ("till-c", &json!({"shop": "c"}))
        );
        assert_eq!(pruning(&grid(spec)), Some(json!({"spec": {"templatePool": {"spare": null}}})));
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
