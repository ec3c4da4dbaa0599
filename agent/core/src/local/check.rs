//! Whether a change to the local objects leaves every local pod able to start, and what local pods take of the node.

use holdfast_formats::quantity::Quantity;

use super::item::{Content, Id, Item, Kind};
use crate::blocker::{Blocker, Flaw};
use crate::model::{Amounts, Objects, Pod, Strings};
use crate::pod::admission::requests;
use crate::pod::field::Place;
use crate::pod::{env, needs, support};
use crate::volume::declared::{Answer, Declaration, Declared, History};
use crate::volume::want;

/// What the node is, as far as a pod's volumes and variables depend on it.
pub struct Ground<'a> {
    pub history: &'a History,
    pub labels: &'a Strings,
    pub place: &'a Place,
}

pub fn declarations(items: &[Item]) -> Vec<Declaration> {
    items
        .iter()
        .filter_map(|it| if let Content::Declared(it) = &it.content { Some(it.clone()) } else { None })
        .collect()
}

/// What the store would hold for this pod. What a driver has yet to make stays awaited.
pub fn objects(pod: &Pod, declared: &Declared<'_>) -> Objects {
    let mut objects = Objects::default();
    loop {
        let known = objects.0.len();
        for key in needs::keys(pod, &objects).into_iter().filter(|it| it.is_local()) {
            if let Answer::Known(entry) = declared.answer(&key) {
                objects.0.insert(key, entry);
            }
        }
        if objects.0.len() == known {
            return objects;
        }
    }
}

/// The first thing that a start of the pod would wait for in vain, by the code that starts it.
pub fn lack(pod: &Pod, place: &Place, labels: &Strings, objects: &Objects) -> Option<Blocker> {
    let volumes = want::wishes(pod, place, labels, objects).wants.into_iter();
    let volumes = volumes.filter_map(|it| Some(it.source.err()?.within(format!("volume {:?}", it.volume))));
    let variables = pod.all_containers().filter_map(|it| {
        Some(
            env::environment(pod, it, place, objects, &env::FromFiles::new())
                .err()?
                .within(format!("container {:?}", it.name)),
        )
    });
    let mut all = volumes.chain(variables).chain(support::handler(pod, objects).err());
    all.find(|it| !it.is_awaited())
}

/// Why `after` must not replace `before`. A pod that stays as it is counts only if the change is what breaks it.
pub fn faults(before: &[Item], after: &[Item], ground: &Ground<'_>) -> Vec<String> {
    let old = declarations(before);
    let new = declarations(after);
    let lack = |pod: &Pod, declared: &[Declaration]| {
        lack(pod, ground.place, ground.labels, &objects(pod, &Declared(declared, ground.history)))
    };
    let fault = |item: &Item| {
        let earlier = before.iter().find(|it| it.id == item.id);
        let Some(pod) = item.pod() else {
            let is_broken =
                earlier.is_some_and(|it| it.is_immutable && (it.content != item.content || !item.is_immutable));
            return is_broken.then(|| format!("{}: is immutable; delete it first", item.id));
        };
        let why = lack(pod, &new)?;
        match earlier.is_some_and(|it| it.hash == item.hash) {
            true => lack(pod, &old).is_none().then(|| format!("{} could not start again: {why}", item.id)),
            false if matches!(why.root(), Blocker::Object(_, Flaw::Missing)) => {
                Some(format!("{}: {why} among the local objects", item.id))
            }
            false => Some(format!("{}: {why}", item.id)),
        }
    };
    after.iter().filter_map(fault).collect()
}

/// Why a name means no one object.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Miss {
    #[error("there is no local {} {typed:?}; {advice}", kind.word())]
    NotFound { kind: Kind, typed: String, advice: String },
    #[error("{name:?} is ambiguous; say which: {choices}")]
    Ambiguous { name: String, choices: String },
}

/// The one object that `NAME` or `NAMESPACE/NAME` means.
pub fn find<'a>(known: &[&'a Id], kind: Kind, typed: &str, namespace: Option<&str>) -> Result<&'a Id, Miss> {
    let (own, name) = typed.split_once('/').map_or((None, typed), |(own, name)| (Some(own), name));
    let is_there = |it: &Id| {
        !kind.has_namespace() || [own, namespace].into_iter().flatten().all(|one| super::namespace(one) == it.namespace)
    };
    let of_kind = || known.iter().copied().filter(|it| it.kind == kind);
    let listed = |all: &[&Id]| all.iter().map(ToString::to_string).collect::<Vec<_>>().join(" or ");
    match of_kind().filter(|it| it.name == name && is_there(it)).collect::<Vec<_>>()[..] {
        [one] => Ok(one),
        [] => {
            let near: Vec<_> = of_kind().filter(|it| strsim::osa_distance(&it.name, name) <= 2).take(5).collect();
            let advice = match near.is_empty() {
                true => "`holdfast apply --list` shows what was applied".into(),
                false => format!("did you mean {}?", listed(&near)),
            };
            Err(Miss::NotFound { kind, typed: typed.into(), advice })
        }
        ref several => Err(Miss::Ambiguous { name: name.into(), choices: listed(several) }),
    }
}

/// Takes a local pod's requests off what the scheduler may hand out, since it cannot see the pod.
pub fn reserve(allocatable: &mut Amounts, pod: &Pod) {
    for (name, wanted) in requests(pod) {
        let Some(left) = allocatable.get_mut(name) else { continue };
        *left = match name {
            "cpu" => Quantity::from_milli(left.milli().saturating_sub(wanted).max(0)),
            _ => Quantity::from_value(left.value().saturating_sub(wanted).max(0)),
        };
    }
}
