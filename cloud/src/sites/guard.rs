//! The keys of the labels and annotations that put a node in a site. An admission policy reads them from a ConfigMap,
//! and keeps nodes from changing their own, or a stolen box could draw another site's pods and their Secrets.

use std::collections::BTreeSet;

use holdfast_controller::api::{CONFIG_MAP, items, name, text};
use holdfast_controller::mirror::values;
use holdfast_controller::monitor::Unready;
use holdfast_controller::part::Part;
use serde_json::{Value, json};

use super::Sites;
use super::members::RECORD;

/// `deploy/sites/policy.yaml` names it too.
const NAME: &str = "guarded-keys";

fn keys_of(map: &Value) -> impl Iterator<Item = &str> {
    map.as_object().into_iter().flat_map(|it| it.keys().map(String::as_str))
}

fn of_unit(unit: &Value) -> impl Iterator<Item = &str> {
    let selector = &unit["spec"]["selector"];
    let set = &unit["spec"]["setNode"];
    let expressions = items(&selector["matchExpressions"]).iter().map(|it| text(&it["key"]));
    let maps = [&selector["matchLabels"], &selector["annotations"], &set["labels"]];
    maps.into_iter().flat_map(keys_of).chain(expressions).chain([name(unit)])
}

fn of_group(group: &Value) -> impl Iterator<Item = &str> {
    items(&group["spec"]["autoFindNodeKeys"]).iter().map(text).chain([name(group)])
}

/// Returns what it could not do.
pub async fn pass(sites: &Sites, part: &Part) -> Result<Vec<String>, Unready> {
    let members = &sites.members;
    let grids = sites.grids.families.iter().map(|it| it.grids.objects()).collect::<Result<Vec<_>, _>>()?;
    let units = members.units.objects()?;
    let groups = members.groups.objects()?;
    let stored = members.records.objects()?;
    let of_grids = grids.iter().flat_map(values).map(|it| text(&it["spec"]["gridUniqKey"]));
    let keys = of_grids.chain(values(&units).flat_map(of_unit)).chain(values(&groups).flat_map(of_group));
    let data = json!({"keys": Vec::from_iter(BTreeSet::from_iter(keys)).join(",")});
    let outcome = match stored.get(&format!("{}/{NAME}", part.namespace)) {
        Some(old) if old.object["data"] == data => Ok(()),
        Some(old) => {
            part.api.patch(CONFIG_MAP, &old.object, "", json!({"data": data})).await.map(|it| members.records.note(it))
        }
        None => {
            let metadata = json!({"name": NAME, "namespace": part.namespace, "labels": {RECORD: ""}});
            part.api.create(CONFIG_MAP, json!({"metadata": metadata, "data": data})).await.map(drop)
        }
    };
    Ok(Vec::from_iter(
        outcome.err().filter(|it| !it.is_race()).map(|it| format!("cannot write ConfigMap {NAME}: {it}")),
    ))
}
