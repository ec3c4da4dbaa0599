//! The keys of the labels and annotations that put a node in a site. An admission policy reads them from a ConfigMap,
//! and keeps nodes from changing their own, or a stolen box could draw another site's pods and their Secrets.

use std::collections::BTreeSet;

use holdfast_controller::custom::Checked;
use holdfast_controller::mirror::values;
use holdfast_controller::monitor::Unready;
use holdfast_controller::part::Part;
use holdfast_kube::{items, name, strings, text};

use super::Sites;
use super::crds::{NodeGroup, NodeUnit};

/// `deploy/sites/policy.yaml` names it too.
const NAME: &str = "guarded-keys";

fn of_unit(unit: &Checked<NodeUnit>) -> impl Iterator<Item = &str> {
    let selector = unit.spec.iter().flat_map(|it| &it.selector);
    let expressions = selector.clone().flat_map(|it| &it.match_expressions).map(|it| text(&it.key));
    let set = unit.spec.iter().flat_map(|it| &it.set_node).map(|it| &it.labels);
    let maps = selector.flat_map(|it| [&it.match_labels, &it.annotations]).chain(set);
    maps.flat_map(|it| it.keys()).map(String::as_str).chain(expressions).chain([name(unit)])
}

fn of_group(group: &Checked<NodeGroup>) -> impl Iterator<Item = &str> {
    group.spec.iter().flat_map(|it| items(&it.auto_find_node_keys)).map(String::as_str).chain([name(group)])
}

/// Returns what it could not do.
pub async fn pass(sites: &Sites, part: &Part) -> Result<Vec<String>, Unready> {
    let members = &sites.members;
    let of_grids = sites.grids.keys()?;
    let units = members.units.objects()?;
    let groups = members.groups.objects()?;
    let stored = members.records.objects()?;
    let mut keys = BTreeSet::from_iter(of_grids.iter().map(String::as_str));
    keys.extend(values(&units).flat_map(of_unit).chain(values(&groups).flat_map(of_group)));
    let data = strings([("keys", &*Vec::from_iter(keys).join(","))]);
    let outcome = match stored.get(&format!("{}/{NAME}", part.namespace)).map(|it| &*it.object) {
        Some(old) if old.data == data => Ok(()),
        old => members.store(part, NAME, old, data, None).await,
    };
    Ok(Vec::from_iter(
        outcome.err().filter(|it| !it.is_race()).map(|it| format!("cannot write ConfigMap {NAME}: {it}")),
    ))
}
