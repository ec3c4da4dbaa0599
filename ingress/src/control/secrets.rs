//! The Secrets that this account may read. The shipped role has them only from namespaces that opt in, with a
//! RoleBinding, so each namespace that needs any is watched by itself.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use holdfast_controller::collection::Watcher;
use holdfast_controller::monitor::Unready;
use holdfast_kube::Selection;

use super::collection::{self, Collection};
use crate::certificates::Secret;
use crate::objects::All;

pub enum Secrets {
    /// One watch serves an account that may read them all.
    Everywhere(Collection<Secret>),
    ByNamespace(BTreeMap<String, Collection<Secret>>),
}

pub struct Readable {
    pub all: All<Secret>,
    /// The namespaces that have not opted in.
    pub closed: BTreeSet<String>,
}

fn follow(watcher: &Watcher, namespace: &str) -> Collection<Secret> {
    let fields = "type!=kubernetes.io/service-account-token,type!=helm.sh/release.v1".into();
    collection::follow(watcher, Selection { namespace: namespace.into(), fields, ..Selection::default() }, Secret::read)
}

impl Secrets {
    pub fn start(watcher: &Watcher) -> Self {
        Self::Everywhere(follow(watcher, ""))
    }

    pub fn read(&mut self, watcher: &Watcher, namespaces: &BTreeSet<&str>) -> Result<Readable, Unready> {
        let mut old = match self {
            Self::Everywhere(one) if !one.is_forbidden() => return Ok(Readable { all: one.all()?, closed: [].into() }),
            Self::Everywhere(_) => BTreeMap::new(),
            Self::ByNamespace(each) => std::mem::take(each),
        };
        let each = namespaces.iter().map(|it| (it.to_string(), old.remove(*it).unwrap_or_else(|| follow(watcher, it))));
        let each = BTreeMap::from_iter(each);
        let mut all = BTreeMap::new();
        let mut closed = BTreeSet::new();
        let outcome: Result<(), Unready> = each.iter().try_for_each(|(namespace, one)| {
            match one.is_forbidden() {
                true => _ = closed.insert(namespace.clone()),
                false => all.extend(one.all()?.iter().map(|(title, it)| (title.clone(), it.clone()))),
            }
            Ok(())
        });
        *self = Self::ByNamespace(each);
        outcome.map(|()| Readable { all: Arc::new(all), closed })
    }
}
