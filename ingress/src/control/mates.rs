//! The nodes of this one's site. Only those are watched, and only while a Service asks to be confined.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use holdfast_controller::collection::Watcher;
use holdfast_controller::monitor::Unready;
use holdfast_formats::site::{Mates, Unit};
use holdfast_kube::Selection;
use k8s_openapi::api::core::v1::Node;

use super::collection::{self, Collection};
use crate::objects::{All, Service};

#[derive(Default)]
pub struct Site {
    own: Option<Collection<BTreeMap<String, String>>>,
    /// By a label's key and value.
    units: BTreeMap<(String, String), Collection<()>>,
}

impl Site {
    pub fn mates(&mut self, watcher: &Watcher, node: &str, services: &All<Service>) -> Result<Mates, Unready> {
        let keys = BTreeSet::from_iter(services.values().flat_map(|it| &it.topology_keys));
        if keys.is_empty() {
            *self = Self::default();
            return Ok(Mates::default());
        }
        let selection = Selection { fields: format!("metadata.name={node}"), ..Selection::default() };
        let labels = |it: Node| it.metadata.labels.unwrap_or_default();
        let own = self.own.get_or_insert_with(|| collection::follow(watcher, selection, labels)).all()?;
        let labels =
            own.values().flat_map(|it| it.iter()).filter(|(key, value)| keys.contains(key) && !value.is_empty());
        let mut old = std::mem::take(&mut self.units);
        for label in labels.map(|(key, value)| (key.clone(), value.clone())) {
            let selection = Selection { labels: format!("{}={}", label.0, label.1), ..Selection::default() };
            let unit = old.remove(&label).unwrap_or_else(|| collection::follow(watcher, selection, drop::<Node>));
            self.units.insert(label, unit);
        }
        let unit = |((key, value), nodes): (&(String, String), &Collection<()>)| {
            Ok((key.clone(), Unit { value: value.clone(), nodes: Arc::new(nodes.all()?.keys().cloned().collect()) }))
        };
        self.units.iter().map(unit).collect::<Result<_, _>>().map(Mates)
    }
}
