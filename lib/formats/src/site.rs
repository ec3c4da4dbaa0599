//! Which endpoints of a Service are within this node's site. See `docs/tasks/sites.md`.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::Value;

/// On a Service: a JSON list of label keys.
pub const TOPOLOGY_KEYS: &str = "topologyKeys";
/// On what a grid makes: the label key whose values are its units. A label cannot hold a key's prefix, so a Service
/// has the whole key as an annotation too.
pub const GRID_KEY: &str = "superedge.io/grid-uniq-key";
const ANYWHERE: &str = "*";

/// What a Service says of sites.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Siting {
    pub topology_keys: Vec<String>,
    pub grid_key: Option<String>,
}

/// For each key in use that this node has a value of: that value, and the nodes that share it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Mates(pub BTreeMap<String, Unit>);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Unit {
    pub value: String,
    pub nodes: Arc<BTreeSet<String>>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Scope {
    All,
    Nodes(Arc<BTreeSet<String>>),
}

/// From the annotation [`TOPOLOGY_KEYS`]. Keys that cannot be read confine nothing, as in SuperEdge.
pub fn topology_keys(annotation: Option<&str>) -> Vec<String> {
    annotation.and_then(|it| serde_json::from_str(it).ok()).unwrap_or_default()
}

impl Siting {
    pub fn of(metadata: &Value) -> Option<Box<Self>> {
        let topology_keys = topology_keys(metadata["annotations"][TOPOLOGY_KEYS].as_str());
        let grid_key =
            ["annotations", "labels"].iter().find_map(|it| metadata[it][GRID_KEY].as_str()).map(String::from);
        (!topology_keys.is_empty() || grid_key.is_some()).then(|| Box::new(Self { topology_keys, grid_key }))
    }

    pub fn keys(&self) -> impl Iterator<Item = &String> {
        self.topology_keys.iter().chain(&self.grid_key)
    }
}

impl Mates {
    pub fn unit(&self, key: &str) -> Option<&str> {
        self.0.get(key).map(|it| it.value.as_str())
    }

    /// The first key under which a ready endpoint is near. With none, the last, so that endpoints which are ending or
    /// not yet ready still show. `serving` are the nodes that have a ready one.
    pub fn scope(&self, keys: &[String], serving: &BTreeSet<&str>) -> Scope {
        let mut scope = if keys.is_empty() { Scope::All } else { Scope::Nodes(Arc::default()) };
        for key in keys {
            if key == ANYWHERE {
                return Scope::All;
            }
            if let Some(unit) = self.0.get(key) {
                scope = Scope::Nodes(unit.nodes.clone());
                if serving.iter().any(|it| unit.nodes.contains(*it)) {
                    break;
                }
            }
        }
        scope
    }

    /// Brings the keys and values in line with what is wanted. A unit that is new holds only this node until its others
    /// are heard, so that nothing leaves the site meanwhile.
    pub fn want(&mut self, node: &str, wanted: &BTreeMap<String, String>) {
        self.0.retain(|key, unit| wanted.get(key) == Some(&unit.value));
        for (key, value) in wanted {
            self.0
                .entry(key.clone())
                .or_insert_with(|| Unit { value: value.clone(), nodes: Arc::new([node.into()].into()) });
        }
    }
}

impl Scope {
    pub fn has(&self, node: &str) -> bool {
        match self {
            Self::All => true,
            Self::Nodes(all) => all.contains(node),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn keys_are_tried_in_order_and_only_a_star_falls_back_to_every_node() {
        let unit =
            |nodes: &str| Unit { value: "own".into(), nodes: Arc::new(nodes.chars().map(String::from).collect()) };
        let mates = Mates([("rack".into(), unit("a")), ("shop".into(), unit("ab"))].into());
        for (keys, serving, expected) in [
            ("", "c", "abc"),
            ("rack,shop", "abc", "a"),
            ("rack,shop", "bc", "ab"),
            ("rack,shop", "c", "ab"),
            ("shop,rack", "bc", "ab"),
            ("rack,shop,*", "bc", "ab"),
            ("rack,shop,*", "c", "abc"),
            ("*,rack", "abc", "abc"),
            ("town", "abc", ""),
            ("town,rack", "abc", "a"),
        ] {
            let keys = Vec::from_iter(keys.split_terminator(',').map(String::from));
            let scope = mates.scope(&keys, &serving.matches(char::is_alphabetic).collect());
            let within: String = ["a", "b", "c"].into_iter().filter(|it| scope.has(it)).collect();
            assert_eq!(within, expected, "{keys:?} with {serving}");
        }
    }

    #[test]
    fn keys_that_cannot_be_read_confine_nothing() {
        let keys = |text: &str| Siting::of(&json!({"annotations": {TOPOLOGY_KEYS: text}})).map(|it| it.topology_keys);
        assert_eq!(keys(" [\"a\", \"*\"]\n").unwrap(), ["a", "*"]);
        assert_eq!(["", "a", "[]", "[1]"].map(keys), [None, None, None, None]);
    }
}
