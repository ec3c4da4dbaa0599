//! Keeps nodes' marks, found units, and the status of units and groups.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use holdfast_controller::custom::Checked;
use holdfast_controller::mirror::{Mirror, Objects, Scope, slim_node, values};
use holdfast_controller::monitor::Unready;
use holdfast_controller::part::Part;
use holdfast_controller::status::{self, Fault};
use holdfast_formats::peers;
use holdfast_kube::{Error, Object, Patch, Strings, entry, is_leaving, kind, metadata, name, owned_by, strings, uid};
use k8s_openapi::api::core::v1::{ConfigMap, Node};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::ResourceExt;
use serde_json::{Value, json};
use tokio::sync::Notify;

use super::crds::{Membership, NodeGroup, NodeUnit, Units};
use super::group::Group;
use super::marks::{Mark, Marks, Record};
use super::unit::{self, Unit};

/// The label of the ConfigMaps that hold records, and their key.
const RECORD: &str = "holdfast-marks";

pub struct Members {
    pub wake: Arc<Notify>,
    nodes: Mirror<Node>,
    pub units: Mirror<Checked<NodeUnit>>,
    pub groups: Mirror<Checked<NodeGroup>>,
    pub records: Mirror<ConfigMap>,
}

/// What units and groups ask for. Each is known as `KIND NAME`.
#[derive(Default)]
struct Plan<'a> {
    /// By node.
    marks: BTreeMap<&'a str, Marks>,
    memberships: BTreeMap<String, Membership>,
    units: BTreeMap<String, Units>,
    faults: BTreeMap<String, Fault>,
    /// Those that cannot be read. Their marks stay as they are, so that a slip of the hand moves no pod.
    frozen: BTreeSet<String>,
    found: Vec<NodeUnit>,
    spare: Vec<&'a Checked<NodeUnit>>,
}

fn known_as<K: Object>(object: &K) -> String {
    format!("{} {}", kind::<K>(), name(object))
}

fn standing<K: Object>(all: &Objects<K>) -> impl Iterator<Item = &K> {
    values(all).filter(|it| !is_leaving(*it))
}

impl<'a> Plan<'a> {
    /// `bare` has each of `nodes` as it would be with no units.
    fn new(
        nodes: &[&'a Node],
        bare: &[Node],
        units: &'a Objects<Checked<NodeUnit>>,
        groups: &'a Objects<Checked<NodeGroup>>,
    ) -> Self {
        let mut plan = Self::default();
        let mut members = BTreeMap::new();
        for object in standing(units) {
            let by = known_as(object);
            let Some(unit) = plan.accept(&by, Unit::read(object)) else { continue };
            let own = Vec::from_iter(nodes.iter().zip(bare).filter(|it| unit.members.has(it.1)).map(|it| *it.0));
            for (place, value) in &unit.marks {
                own.iter().for_each(|node| plan.mark(node, place, value, &by));
            }
            plan.memberships.insert(by, unit::status(&own));
            members.insert(name(object), own);
        }
        let by_name = BTreeMap::from_iter(values(units).map(|it| (name(it), it)));
        for object in standing(groups) {
            let by = known_as(object);
            let Some(group) = plan.accept(&by, Group::read(object)) else { continue };
            let own = Vec::from_iter(standing(units).filter(|it| group.has(it)));
            for &unit in &own {
                let place = format!("label {}", name(object));
                let value = json!(name(unit));
                match members.get(name(unit)) {
                    Some(nodes) => nodes.iter().for_each(|node| plan.mark(node, &place, &value, &by)),
                    None => drop(plan.frozen.insert(by.clone())),
                }
            }
            let node_units = Vec::from_iter(own.into_iter().map(ResourceExt::name_any));
            plan.units.insert(by, Units { unit_number: node_units.len(), node_units });
            let (found, spare) = group.find(bare, &by_name);
            plan.found.extend(found);
            plan.spare.extend(spare);
        }
        plan
    }

    fn accept<T>(&mut self, by: &str, read: Result<T, Fault>) -> Option<T> {
        if let Err(fault) = &read {
            self.faults.insert(by.into(), fault.clone());
            self.frozen.insert(by.into());
        }
        read.ok()
    }

    /// The first to ask has its way.
    fn mark(&mut self, node: &'a Node, place: &str, value: &Value, by: &str) {
        let marks = self.marks.entry(name(node)).or_default();
        let first = marks.entry(place.into()).or_insert_with(|| Mark { value: value.clone(), by: by.into() });
        if first.value != *value {
            let why =
                format!("node {}: {place} cannot be {value}, as {} sets it to {}", name(node), first.by, first.value);
            self.faults.entry(by.into()).or_insert(Fault::conflict(why));
        }
    }
}

/// A Node that is made again under its old name starts afresh.
fn record_name(node: &Node) -> String {
    format!("marks-{}", peers::id(uid(node)))
}

impl Members {
    pub fn follow(part: &Part) -> Self {
        let wake = Arc::default();
        let api = &part.api;
        let records = Scope { namespace: &part.namespace, labels: RECORD, ..Scope::default() };
        Self {
            nodes: Mirror::follow(api, Scope { trim: slim_node, ..Scope::default() }, &wake),
            units: Mirror::follow(api, Scope::default(), &wake),
            groups: Mirror::follow(api, Scope::default(), &wake),
            records: Mirror::follow(api, records, &wake),
            wake,
        }
    }

    pub fn ready(&self) -> Result<(), Unready> {
        self.units.objects().and(self.groups.objects()).and(self.nodes.objects()).and(self.records.objects()).map(drop)
    }

    /// Returns what it could not do.
    pub async fn pass(&self, part: &Part) -> Result<Vec<String>, Unready> {
        let nodes = self.nodes.objects()?;
        let units = self.units.objects()?;
        let groups = self.groups.objects()?;
        let stored = self.records.objects()?;
        let api = &part.api;
        let nodes = Vec::from_iter(values(&nodes));
        let mut problems = Vec::new();
        let stored = |node| stored.get(&format!("{}/{}", part.namespace, record_name(node))).map(|it| &*it.object);
        let read = |node| stored(node).and_then(|it| serde_json::from_str::<Record>(entry(it, RECORD)).ok());
        let records = Vec::from_iter(nodes.iter().map(|it| read(it).unwrap_or_default()));
        let bare = Vec::from_iter(nodes.iter().zip(&records).map(|(node, record)| record.bare(node)));
        let mut plan = Plan::new(&nodes, &bare, &units, &groups);
        let mut tried = |what: String, outcome: Result<(), Error>| {
            problems.extend(outcome.err().filter(|it| !it.is_race()).map(|it| format!("cannot write {what}: {it}")));
        };
        for (&node, record) in nodes.iter().zip(&records) {
            let mut marks = Marks::from_iter(record.marks().filter(|it| plan.frozen.contains(&it.1.by)));
            marks.extend(plan.marks.remove(name(node)).unwrap_or_default());
            let outcome = self.mark(part, node, stored(node), record, &marks).await;
            if let Some(error) = outcome.as_ref().err().filter(|it| it.is_refusal()) {
                let fault = Fault::invalid(format!("node {}: {error}", name(node)));
                marks.into_values().for_each(|it| _ = plan.faults.entry(it.by).or_insert(fault.clone()));
            }
            tried(known_as(node), outcome);
        }
        for unit in plan.found {
            tried(known_as(&unit), api.create(&unit).await.map(drop));
        }
        for unit in plan.spare {
            tried(known_as(unit), api.delete(unit).await);
        }
        for unit in standing(&units) {
            let by = known_as(unit);
            let outcome =
                status::show(api, &self.units, unit, plan.memberships.remove(&by), plan.faults.get(&by)).await;
            tried(by, outcome);
        }
        for group in standing(&groups) {
            let by = known_as(group);
            let outcome = status::show(api, &self.groups, group, plan.units.remove(&by), plan.faults.get(&by)).await;
            tried(by, outcome);
        }
        Ok(problems)
    }

    async fn mark(
        &self,
        part: &Part,
        node: &Node,
        stored: Option<&ConfigMap>,
        old: &Record,
        marks: &Marks,
    ) -> Result<(), Error> {
        let api = &part.api;
        let (record, patch) = old.plan(node, marks);
        let data = strings([("node", name(node)), (RECORD, &json!(record).to_string())]);
        match stored {
            _ if record == *old => {}
            Some(stored) if record.is_empty() => api.delete(stored).await?,
            _ => self.store(part, &record_name(node), stored, data, Some(node)).await?,
        }
        let Some(patch) = patch else { return Ok(()) };
        api.patch(node, "", Patch::Merge(patch)).await.map(|it| self.nodes.note(it))
    }

    /// Writes one of the ConfigMaps that `records` follows. `old` is how that has it.
    pub async fn store(
        &self,
        part: &Part,
        name: &str,
        old: Option<&ConfigMap>,
        data: Option<Strings>,
        owner: Option<&Node>,
    ) -> Result<(), Error> {
        if let Some(old) = old {
            return part.api.patch(old, "", Patch::Merge(json!({"data": data}))).await.map(|it| self.records.note(it));
        }
        let metadata = ObjectMeta {
            labels: strings([(RECORD, "")]),
            owner_references: owner.and_then(owned_by),
            ..metadata(&part.namespace, name)
        };
        part.api.create(&ConfigMap { metadata, data, ..ConfigMap::default() }).await.map(drop)
    }
}
