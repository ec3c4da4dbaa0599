//! Keeps nodes' marks, found units, and the status of units and groups.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use holdfast_controller::api::{CONFIG_MAP, Error, Kind, NODE, is_leaving, name, text};
use holdfast_controller::mirror::{EVERYTHING, Mirror, Objects, Scope, slim_node, values};
use holdfast_controller::monitor::Unready;
use holdfast_controller::part::Part;
use holdfast_controller::status::{self, Fault};
use holdfast_formats::peers;
use serde_json::{Value, json};
use tokio::sync::Notify;

use super::crds::{GROUP, UNIT};
use super::group::Group;
use super::marks::{Mark, Marks, Record};
use super::unit::{self, Face, Unit};

/// The label of the ConfigMaps that hold records, and their key.
pub const RECORD: &str = "holdfast-marks";

pub struct Members {
    pub wake: Arc<Notify>,
    pub nodes: Mirror,
    pub units: Mirror,
    pub groups: Mirror,
    pub records: Mirror,
}

/// What units and groups ask for. Each is known as `KIND NAME`.
#[derive(Default)]
struct Plan<'a> {
    /// By node.
    marks: BTreeMap<&'a str, Marks>,
    statuses: BTreeMap<String, Value>,
    faults: BTreeMap<String, Fault>,
    /// Those that cannot be read. Their marks stay as they are, so that a slip of the hand moves no pod.
    frozen: BTreeSet<String>,
    found: Vec<Value>,
    spare: Vec<&'a Value>,
}

fn known_as(kind: Kind, object: &Value) -> String {
    format!("{} {}", kind.name, name(object))
}

fn standing(all: &Objects) -> impl Iterator<Item = &Value> {
    values(all).filter(|it| !is_leaving(it))
}

impl<'a> Plan<'a> {
    /// `faces` are those of `nodes`, bare.
    fn new(nodes: &[&'a Value], faces: &[Face], units: &'a Objects, groups: &'a Objects) -> Self {
        let mut plan = Self::default();
        let mut members = BTreeMap::new();
        for object in standing(units) {
            let by = known_as(UNIT, object);
            let Some(unit) = plan.accept(&by, Unit::read(object)) else { continue };
            let own = Vec::from_iter(nodes.iter().zip(faces).filter(|it| unit.members.has(it.1)).map(|it| *it.0));
            for (place, value) in &unit.marks {
                own.iter().for_each(|node| plan.mark(node, place, value, &by));
            }
            plan.statuses.insert(by, unit::status(&own));
            members.insert(name(object), own);
        }
        let by_name = BTreeMap::from_iter(values(units).map(|it| (name(it), it)));
        for object in standing(groups) {
            let by = known_as(GROUP, object);
            let Some(group) = plan.accept(&by, Group::read(object)) else { continue };
            let own = Vec::from_iter(standing(units).filter(|it| group.has(it)));
            for unit in &own {
                let place = format!("label {}", name(object));
                let value = json!(name(unit));
                match members.get(name(unit)) {
                    Some(nodes) => nodes.iter().for_each(|node| plan.mark(node, &place, &value, &by)),
                    None => drop(plan.frozen.insert(by.clone())),
                }
            }
            plan.statuses
                .insert(by, json!({"unitNumber": own.len(), "nodeUnits": Vec::from_iter(own.into_iter().map(name))}));
            let (found, spare) = group.find(faces, &by_name);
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
    fn mark(&mut self, node: &'a Value, place: &str, value: &Value, by: &str) {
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
fn record_name(node: &Value) -> String {
    format!("marks-{}", peers::id(text(&node["metadata"]["uid"])))
}

impl Members {
    pub fn follow(part: &Part) -> Self {
        let wake = Arc::default();
        let follow = |kind, scope| Mirror::follow(&part.api, kind, &scope, &wake);
        Self {
            nodes: follow(NODE, Scope { trim: slim_node, ..EVERYTHING }),
            units: follow(UNIT, EVERYTHING),
            groups: follow(GROUP, EVERYTHING),
            records: follow(CONFIG_MAP, Scope { namespace: &part.namespace, labels: RECORD, ..EVERYTHING }),
            wake,
        }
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
        let read = |node| stored(node).and_then(|it| serde_json::from_str::<Record>(text(&it["data"][RECORD])).ok());
        let records = Vec::from_iter(nodes.iter().map(|it| read(it).unwrap_or_default()));
        let faces = Vec::from_iter(nodes.iter().zip(&records).map(|(node, record)| Face::of(&record.bare(node))));
        let mut plan = Plan::new(&nodes, &faces, &units, &groups);
        let mut tried = |what: String, outcome: Result<(), Error>| {
            problems.extend(outcome.err().filter(|it| !it.is_race()).map(|it| format!("cannot write {what}: {it}")));
        };
        for (node, record) in nodes.iter().zip(&records) {
            let mut marks = Marks::from_iter(record.marks().filter(|it| plan.frozen.contains(&it.1.by)));
            marks.extend(plan.marks.remove(name(node)).unwrap_or_default());
            let outcome = self.mark(part, node, stored(node), record, &marks).await;
            if let Some(error) = outcome.as_ref().err().filter(|it| it.is_refusal()) {
                let fault = Fault::invalid(format!("node {}: {error}", name(node)));
                marks.into_values().for_each(|it| _ = plan.faults.entry(it.by).or_insert(fault.clone()));
            }
            tried(known_as(NODE, node), outcome);
        }
        for unit in plan.found {
            tried(known_as(UNIT, &unit), api.create(UNIT, unit).await.map(drop));
        }
        for unit in plan.spare {
            tried(known_as(UNIT, unit), api.delete(UNIT, unit).await);
        }
        for (kind, mirror, all) in [(UNIT, &self.units, &units), (GROUP, &self.groups, &groups)] {
            for object in standing(all) {
                let by = known_as(kind, object);
                let status = plan.statuses.remove(&by).unwrap_or_else(|| object["status"].clone());
                let outcome = status::show(api, (kind, mirror), object, status, plan.faults.get(&by)).await;
                tried(by, outcome);
            }
        }
        Ok(problems)
    }

    async fn mark(
        &self,
        part: &Part,
        node: &Value,
        stored: Option<&Value>,
        old: &Record,
        marks: &Marks,
    ) -> Result<(), Error> {
        let api = &part.api;
        let (record, patch) = old.plan(node, marks);
        let data = json!({"node": name(node), RECORD: json!(record).to_string()});
        match stored {
            _ if record == *old => {}
            Some(stored) if record.is_empty() => api.delete(CONFIG_MAP, stored).await?,
            Some(stored) => self.records.note(api.patch(CONFIG_MAP, stored, "", json!({"data": data})).await?),
            None => {
                let name = record_name(node);
                let owners = [NODE.owner(node)];
                let metadata = json!({"name": name, "namespace": part.namespace, "labels": {RECORD: ""}, "ownerReferences": owners});
                api.create(CONFIG_MAP, json!({"metadata": metadata, "data": data})).await?;
            }
        }
        let Some(patch) = patch else { return Ok(()) };
        api.patch(NODE, node, "", patch).await.map(|it| self.nodes.note(it))
    }
}
