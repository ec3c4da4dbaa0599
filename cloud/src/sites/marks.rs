//! What units and groups put on a node, and how that is taken off again.

use std::collections::BTreeMap;

use holdfast_kube::{Strings, annotation, items, label, text};
use k8s_openapi::api::core::v1::{Node, Taint};
use kube::ResourceExt;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

pub const CORDON: &str = "field unschedulable";

/// By place: `label KEY`, `annotation KEY`, `taint KEY:EFFECT` or [`CORDON`].
pub type Marks = BTreeMap<String, Mark>;

#[derive(Clone, Debug, PartialEq)]
pub struct Mark {
    pub value: Value,
    /// `KIND NAME`
    pub by: String,
}

/// What has been done to one node, by place. It is stored before the node is changed, and not on the Node, whose own
/// credentials could then have any label "restored".
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Record(BTreeMap<String, Entry>);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Entry {
    original: Value,
    /// What may stand there by our hand. The last is what was last wanted.
    ours: Vec<Value>,
    by: String,
}

fn taint_place(taint: &Taint) -> String {
    format!("{}:{}", taint.key, taint.effect)
}

fn taints(node: &Node) -> &[Taint] {
    node.spec.as_ref().map_or(&[], |it| items(&it.taints))
}

/// Null where the node has nothing there.
fn read(node: &Node, place: &str) -> Value {
    match place.split_once(' ').unwrap_or_default() {
        ("label", key) => json!(label(node, key)),
        ("annotation", key) => json!(annotation(node, key)),
        ("taint", key) => json!(taints(node).iter().find(|it| taint_place(it) == key).map(|it| text(&it.value))),
        _ => json!(node.spec.as_ref().and_then(|it| it.unschedulable)),
    }
}

fn write(node: &mut Node, place: &str, value: &Value) {
    let word = value.as_str().map(String::from);
    let set = |all: &mut Strings, key: &str| {
        all.remove(key);
        all.extend(word.clone().map(|it| (key.into(), it)));
    };
    match place.split_once(' ').unwrap_or_default() {
        _ if read(node, place) == *value => {}
        ("label", key) => set(node.labels_mut(), key),
        ("annotation", key) => set(node.annotations_mut(), key),
        ("taint", both) => {
            let (key, effect) = both.split_once(':').unwrap_or_default();
            let all = node.spec.get_or_insert_default().taints.get_or_insert_default();
            all.retain(|it| taint_place(it) != both);
            all.extend(word.map(|it| Taint {
                key: key.into(),
                effect: effect.into(),
                value: Some(it),
                time_added: None,
            }));
        }
        _ => node.spec.get_or_insert_default().unschedulable = value.as_bool(),
    }
}

/// The merge patch that gives one node the marks of another, if they differ.
fn patch(old: &Node, new: &Node) -> Option<Value> {
    let mut patch = json!({});
    for (field, old, new) in
        [("labels", old.labels(), new.labels()), ("annotations", old.annotations(), new.annotations())]
    {
        let changed = old.keys().chain(new.keys()).filter(|it| old.get(*it) != new.get(*it));
        let changed = Map::from_iter(changed.map(|it| (it.clone(), json!(new.get(it)))));
        if !changed.is_empty() {
            patch["metadata"][field] = changed.into();
        }
    }
    if taints(old) != taints(new) {
        patch["spec"]["taints"] = json!(taints(new));
    }
    if read(old, CORDON) != read(new, CORDON) {
        patch["spec"]["unschedulable"] = read(new, CORDON);
    }
    (patch != json!({})).then_some(patch)
}

impl Record {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// What someone else has put there since is theirs.
    fn original(&self, node: &Node, place: &str) -> Value {
        let live = read(node, place);
        self.0.get(place).filter(|it| it.ours.contains(&live)).map_or(live, |it| it.original.clone())
    }

    /// The node as it would be with no units. Selectors see this, so that no unit holds a node by its own marks.
    pub fn bare(&self, node: &Node) -> Node {
        let mut bare = node.clone();
        self.0.keys().for_each(|place| write(&mut bare, place, &self.original(node, place)));
        bare
    }

    pub fn marks(&self) -> impl Iterator<Item = (String, Mark)> {
        self.0
            .iter()
            .filter_map(|(place, it)| Some((place.clone(), Mark { value: it.ours.last()?.clone(), by: it.by.clone() })))
    }

    /// The record to store, and then the merge patch to apply, if the node needs one.
    pub fn plan(&self, node: &Node, wanted: &Marks) -> (Self, Option<Value>) {
        let mut record = Self::default();
        let mut marked = node.clone();
        for (place, old) in self.0.iter().filter(|it| !wanted.contains_key(it.0)) {
            let original = self.original(node, place);
            record.0.extend((original != read(node, place)).then(|| (place.clone(), old.clone())));
            write(&mut marked, place, &original);
        }
        for (place, Mark { value, by }) in wanted {
            let original = self.original(node, place);
            let live = read(node, place);
            let former = (live != original && live != *value).then_some(live);
            let ours = former.into_iter().chain([value.clone()]).collect();
            record.0.insert(place.clone(), Entry { original, ours, by: by.clone() });
            write(&mut marked, place, value);
        }
        (record, patch(node, &marked))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PLACES: [&str; 3] = ["label k", "annotation k", "taint k:NoSchedule"];

    /// One pass, which may be cut short between its two writes.
    fn pass(record: &mut Record, node: &mut Node, place: &str, wanted: Option<&str>, is_cut: bool) {
        let marks = Marks::from_iter(wanted.map(|it| (place.into(), Mark { value: it.into(), by: "u".into() })));
        let patch;
        (*record, patch) = record.plan(node, &marks);
        if let Some(patch) = patch.filter(|_| !is_cut) {
            let mut object = json!(node);
            json_patch::merge(&mut object, &patch);
            *node = Node::deserialize(object).unwrap();
        }
    }

    #[test]
    fn a_node_gets_back_what_it_had_wherever_the_passes_were_cut_short() {
        let choices = [None, Some("own"), Some("a"), Some("b")];
        for (place, original) in PLACES.iter().flat_map(|it| [(it, json!(null)), (it, json!("own"))]) {
            for history in 0..8_usize.pow(4) {
                let mut record = Record::default();
                let mut node = Node::default();
                write(&mut node, place, &original);
                for step in (0..4).map(|it| history >> (3 * it) & 7) {
                    pass(&mut record, &mut node, place, choices[step & 3], step > 3);
                    assert!(step > 3 || read(&node, place) == choices[step & 3].map_or(original.clone(), Value::from));
                    assert_eq!(read(&record.bare(&node), place), original);
                }
                (0..2).for_each(|_| pass(&mut record, &mut node, place, None, false));
                assert_eq!((read(&node, place), record), (original.clone(), Record::default()));
            }
        }
    }

    #[test]
    fn what_someone_else_sets_meanwhile_is_what_comes_back() {
        let mut record = Record::default();
        let mut node = Node::deserialize(json!({"metadata": {"labels": {"k": "a"}}})).unwrap();
        pass(&mut record, &mut node, PLACES[0], Some("a"), false);
        write(&mut node, PLACES[0], &json!("b"));
        assert_eq!(read(&record.bare(&node), PLACES[0]), "b");
        pass(&mut record, &mut node, PLACES[0], Some("a"), false);
        assert_eq!(read(&node, PLACES[0]), "a");
        pass(&mut record, &mut node, PLACES[0], None, false);
        assert_eq!(read(&node, PLACES[0]), "b");
    }
}
