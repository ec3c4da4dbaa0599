//! The steps that bring the node's volumes closer to what its pods want.

mod survey;

use std::collections::{BTreeMap, BTreeSet};
use std::hash::Hash;
use std::sync::Arc;

use holdfast_formats::quantity::Quantity;

use super::driven::{Attach, Driven};
use super::growth::Growth;
use super::id::{CsiId, Form, VolumeId};
use super::slot::{Kind, Share, Slot};
use super::want::{Local, Source, Want};
use crate::blocker::Blocker;
use crate::model::{AccessMode, PodUid};

/// What a pod's worker has said. A pod that has said nothing keeps what it has.
#[derive(Clone, Debug, PartialEq)]
pub enum Demand {
    Needs(Vec<Want>),
    /// None of its containers runs for now. It gives up these volumes, and keeps the rest.
    Paused(Share),
    /// None of its containers runs or will run.
    Released,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress {
    /// A call was made and not confirmed, or was confirmed in another boot. It must be made again or undone.
    Uncertain,
    Done,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Mount {
    pub progress: Progress,
    pub volume: Option<VolumeId>,
    /// A hash of what was last written to it or told to its driver, where that is known.
    pub content: Option<u64>,
}

/// What the node has, or may have.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Actual {
    pub mounts: BTreeMap<Slot, Mount>,
    /// Every driven volume that is in use has an entry, even where there is nothing to stage.
    pub stages: BTreeMap<VolumeId, Progress>,
    /// A pod's folder could not be listed, so any volume may have a mount that is not here.
    pub is_partial: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Step {
    Fill(Slot, Arc<Local>),
    /// Attaches where that is up to the node, and does what is done once for all pods.
    Stage(Arc<Driven>),
    Publish(Slot, Arc<Driven>),
    /// Publishes again what is in place, for a driver that asks for that.
    Republish(Slot, Arc<Driven>),
    Expand(Slot, Arc<Driven>, Growth),
    /// Unpublishes a driven volume, or deletes one that the node made.
    Undo(Slot, Option<VolumeId>),
    Unstage(VolumeId),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Aim {
    Make,
    /// The volume serves whatever comes of it.
    Tend,
    Undo,
}

/// What a step has to itself while it runs.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Lane {
    Slot(Slot),
    Volume(VolumeId),
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct State {
    pub demands: BTreeMap<PodUid, Demand>,
    pub actual: Actual,
    /// The lanes with a step under way.
    pub busy: BTreeSet<Lane>,
    /// The entries of `volumesInUse` that the API server is known to hold.
    pub announced: BTreeSet<String>,
    /// Nothing can be announced, and nothing need be: the controller ignores the list of a node that it cannot hear.
    pub offline: bool,
    /// The pods that the API server is known to want here at this moment.
    pub confirmed: BTreeSet<PodUid>,
    /// What each registered CSI driver calls this node.
    pub node_ids: BTreeMap<String, String>,
    /// The size that each volume is known to have on this node, for those that can grow.
    pub sizes: BTreeMap<VolumeId, Quantity>,
    /// The SELinux label that each volume was staged with, or that it has none, where that is known.
    pub labels: BTreeMap<VolumeId, Option<String>>,
}

impl Mount {
    /// Whether a paused pod gives this up. Unpublishing an inline volume would delete what it holds.
    pub fn goes_with(&self, share: Share, slot: &Slot) -> bool {
        share.covers(&slot.kind) && !matches!(self.volume, Some(VolumeId::Csi(CsiId { form: Form::Inline, .. })))
    }
}

impl Step {
    pub fn volume(&self) -> Option<&VolumeId> {
        match self {
            Self::Stage(it) | Self::Publish(_, it) | Self::Republish(_, it) | Self::Expand(_, it, _) => Some(&it.id),
            Self::Undo(_, id) => id.as_ref(),
            Self::Unstage(id) => Some(id),
            Self::Fill(..) => None,
        }
    }

    pub fn lane(&self) -> Lane {
        // FlexVolumes that have nothing in common may have one name, and so one id.
        let shared = self.volume().filter(|id| !matches!(id, VolumeId::Flex { .. }));
        shared.map_or_else(|| self.subject(), |id| Lane::Volume(id.turn()))
    }

    /// What the step is about. Failures are counted by this, so one pod's trouble with a shared volume
    /// does not hold up another's.
    pub fn subject(&self) -> Lane {
        match self {
            Self::Fill(slot, _) | Self::Publish(slot, _) | Self::Republish(slot, _) | Self::Undo(slot, _) => {
                Lane::Slot(slot.clone())
            }
            Self::Stage(it) | Self::Expand(_, it, _) => Lane::Volume(it.id.clone()),
            Self::Unstage(id) => Lane::Volume(id.clone()),
        }
    }

    pub fn aim(&self) -> Aim {
        match self {
            Self::Fill(..) | Self::Stage(_) | Self::Publish(..) => Aim::Make,
            Self::Republish(..) | Self::Expand(..) => Aim::Tend,
            Self::Undo(..) | Self::Unstage(_) => Aim::Undo,
        }
    }
}

fn hash(it: impl Hash) -> Option<u64> {
    Some(crate::digest(it))
}

/// What must reach a driver again when it changes. `None` for one that wants no republishing.
fn news(driven: &Driven) -> Option<u64> {
    driven.csi().filter(|it| it.republish).and_then(|it| hash((&it.pod_info, &it.publish_secrets)))
}

fn growth(driven: &Driven) -> Option<&Growth> {
    driven.csi()?.growth.as_ref()
}

impl State {
    fn wants(&self) -> impl Iterator<Item = &Want> {
        self.demands.values().flat_map(|demand| match demand {
            Demand::Needs(wants) => wants.as_slice(),
            Demand::Paused(_) | Demand::Released => &[],
        })
    }

    fn wanted(&self) -> impl Iterator<Item = &Driven> {
        self.wants().filter_map(|want| match &want.source {
            Ok(Source::Driven(driven)) => Some(&**driven),
            _ => None,
        })
    }

    /// Returns whether it is news.
    pub fn demand(&mut self, pod: &PodUid, demand: Demand) -> bool {
        if self.demands.get(pod) == Some(&demand) {
            return false;
        }
        self.demands.insert(pod.clone(), demand);
        // A shared volume is taken to have the size at which it is first seen.
        let size = |it: &Driven| growth(it).filter(|it| !it.is_awaited).map(|growth| (it.id.clone(), growth.size));
        for (id, size) in self.wanted().filter_map(size).collect::<Vec<_>>() {
            self.sizes.entry(id).or_insert(size);
        }
        // What an earlier agent staged has the label of the pods that it serves.
        let label = |want: &Want| match &want.source {
            Ok(Source::Driven(it)) => self.done(want).map(|_| (it.id.clone(), it.label.clone())),
            _ => None,
        };
        for (id, label) in self.wants().filter_map(label).collect::<Vec<_>>() {
            self.labels.entry(id).or_insert(label);
        }
        true
    }

    pub fn republishes(&self) -> bool {
        self.wanted().any(|it| news(it).is_some())
    }

    /// Makes it time to republish.
    pub fn age(&mut self) {
        self.actual.mounts.values_mut().filter(|it| it.volume.is_some()).for_each(|it| it.content = None);
    }

    fn undoing(&self) -> impl Iterator<Item = Step> {
        let given_up = |slot: &Slot, mount: &Mount| match self.demands.get(&slot.pod) {
            Some(Demand::Released) => true,
            Some(Demand::Paused(share)) => mount.goes_with(*share, slot),
            _ => false,
        };
        let mounts = self.actual.mounts.iter().filter(move |(slot, mount)| given_up(slot, mount));
        mounts.map(|(slot, mount)| Step::Undo(slot.clone(), mount.volume.clone()))
    }

    /// The steps that can start now, at most one in each lane. `allowed` holds back those that must wait.
    pub fn plan(&self, allowed: impl Fn(&Step) -> bool) -> Vec<Step> {
        let used: BTreeSet<&VolumeId> = (self.actual.mounts.values().filter_map(|mount| mount.volume.as_ref()))
            .chain(self.wants().filter_map(|want| match &want.source {
                Ok(Source::Driven(it)) if !self.has_other_label(want, it) => Some(&it.id),
                _ => None,
            }))
            .collect();
        // A mount whose record is damaged may be of any volume of its kind.
        let is_sure = |id: &VolumeId| {
            !self.actual.is_partial
                && self.actual.mounts.iter().filter(|(_, mount)| mount.volume.is_none()).all(|(slot, _)| {
                    !matches!((&slot.kind, id), (Kind::Csi, VolumeId::Csi(_)) | (Kind::Iscsi, VolumeId::Iscsi(_)))
                })
        };
        let unstage =
            self.actual.stages.keys().filter(|id| !used.contains(id) && is_sure(id)).cloned().map(Step::Unstage);
        let mut taken = self.busy.clone();
        let making = self.wants().filter_map(|want| self.next(want).ok().flatten());
        let all = self.undoing().chain(unstage).chain(making).chain(self.wants().flat_map(|want| self.tending(want)));
        all.filter(|step| allowed(step) && !self.is_taken(step) && taken.insert(step.lane())).collect()
    }

    fn done(&self, want: &Want) -> Option<&Mount> {
        self.actual.mounts.get(want.slot.as_ref()?).filter(|mount| mount.progress == Progress::Done)
    }

    /// Whether it is mounted only on the API server's word. Where that turns on a driver that has not registered, the
    /// driver is what the volume waits for.
    fn waits_offline(&self, driven: &Driven) -> bool {
        driven.doubt.as_ref().is_some_and(|doubt| match &driven.id {
            VolumeId::Csi(id) => match self.node_ids.get(&id.driver) {
                Some(node_id) => doubt.stands(node_id),
                None => !doubt.turns_on_node_id(),
            },
            _ => true,
        })
    }

    /// A filesystem has one label until it is unstaged, and a pod with another could not read it.
    fn has_other_label(&self, want: &Want, driven: &Driven) -> bool {
        let is_other = match (self.actual.stages.get(&driven.id), self.labels.get(&driven.id)) {
            (Some(_), Some(label)) => *label != driven.label,
            (Some(Progress::Done), None) => driven.label.is_some(),
            _ => false,
        };
        is_other && want.slot.as_ref().is_none_or(|slot| !self.actual.mounts.contains_key(slot))
    }

    /// The next step for one want: none where it is met, and `Err` where it must wait.
    fn next(&self, want: &Want) -> Result<Option<Step>, Blocker> {
        let done = self.done(want);
        match (&want.source, &want.slot) {
            (Ok(Source::Local(local)), Some(slot)) if done.is_none_or(|it| it.content != hash(local)) => {
                Ok(Some(Step::Fill(slot.clone(), local.clone())))
            }
            // What is in place stays, and serves, even when its source has gone.
            _ if done.is_some() => Ok(None),
            (Ok(Source::Driven(driven)), Some(slot)) => {
                let is_stored = driven.doubt.as_ref().is_some_and(|it| it.has_stored_attachment);
                if self.waits_offline(driven) && (is_stored || !self.confirmed.contains(&slot.pod)) {
                    return Err(Blocker::VolumeMayHaveMoved);
                }
                if self.has_other_label(want, driven) {
                    return Err(Blocker::VolumeHasOtherLabel);
                }
                if let Attach::ByController(entry, context) = &driven.attach {
                    context.as_ref().map_err(Blocker::clone)?;
                    // Until the controller can see that the volume is in use, it may detach it.
                    if !self.offline && !self.announced.contains(entry) {
                        return Err(Blocker::VolumeNotAnnounced);
                    }
                }
                Ok(Some(match self.actual.stages.get(&driven.id) {
                    Some(Progress::Done) => Step::Publish(slot.clone(), driven.clone()),
                    _ => Step::Stage(driven.clone()),
                }))
            }
            (Err(lack), _) => Err(lack.clone()),
            (Ok(_), _) => Ok(None),
        }
    }

    /// What a volume that is in place still calls for.
    fn tending(&self, want: &Want) -> Vec<Step> {
        let (Some(done), Ok(Source::Driven(driven)), Some(slot)) = (self.done(want), &want.source, &want.slot) else {
            return Vec::new();
        };
        // The claim is read before, and written after.
        let growth = growth(driven).filter(|it| !self.offline && it.is_due(self.sizes.get(&driven.id).copied()));
        let is_stale = news(driven).is_some_and(|news| done.content != Some(news));
        let expand = growth.map(|it| Step::Expand(slot.clone(), driven.clone(), it.clone()));
        expand.into_iter().chain(is_stale.then(|| Step::Republish(slot.clone(), driven.clone()))).collect()
    }

    /// The volume's other slots.
    pub fn other_users(&self, slot: &Slot, id: &VolumeId) -> Vec<Slot> {
        let others = self.actual.mounts.iter().filter(|(other, it)| *other != slot && it.volume.as_ref() == Some(id));
        others.map(|(other, _)| other.clone()).collect()
    }

    /// Whether a step would give a second pod a volume that is for one.
    pub fn is_taken(&self, step: &Step) -> bool {
        let Step::Publish(slot, driven) = step else { return false };
        driven.access == AccessMode::ReadWriteOncePod
            && !self.actual.mounts.contains_key(slot)
            && !self.other_users(slot, &driven.id).is_empty()
    }

    /// Whether a step would attach more volumes than their driver takes. In a cluster the scheduler counts them.
    pub fn is_past_limit(&self, step: &Step, most: i64) -> bool {
        let Step::Stage(driven) = step else { return false };
        let VolumeId::Csi(CsiId { driver, .. }) = &driven.id else { return false };
        let is_its =
            |id: &&VolumeId| matches!(id, VolumeId::Csi(it) if it.driver == *driver && it.form != Form::Inline);
        let is_new = driven.attach == Attach::ByNode && !self.actual.stages.contains_key(&driven.id);
        is_new && most > 0 && self.actual.stages.keys().filter(is_its).count() as i64 >= most
    }

    /// Notes that a step is under way: from here on it may have happened.
    pub fn begin(&mut self, step: &Step) {
        self.busy.insert(step.lane());
        let uncertain = |volume| Mount { progress: Progress::Uncertain, volume, content: None };
        match step {
            // A refill is atomic, so the volume serves throughout.
            Step::Fill(slot, _) => self.actual.mounts.entry(slot.clone()).or_insert(uncertain(None)).content = None,
            Step::Publish(slot, it) => drop(self.actual.mounts.insert(slot.clone(), uncertain(Some(it.id.clone())))),
            Step::Undo(slot, id) => drop(self.actual.mounts.insert(slot.clone(), uncertain(id.clone()))),
            Step::Stage(it) => {
                if matches!(it.id, VolumeId::Csi(_)) {
                    self.actual.stages.remove(&it.id.turn());
                }
                self.actual.stages.insert(it.id.clone(), Progress::Uncertain);
                self.labels.insert(it.id.clone(), it.label.clone());
            }
            Step::Unstage(id) => drop(self.actual.stages.insert(id.clone(), Progress::Uncertain)),
            Step::Republish(..) | Step::Expand(..) => {}
        }
    }

    pub fn finish(&mut self, step: &Step, succeeded: bool) {
        self.busy.remove(&step.lane());
        let done = |volume, content| Mount { progress: Progress::Done, volume, content };
        match step {
            _ if !succeeded => {}
            Step::Fill(slot, local) => drop(self.actual.mounts.insert(slot.clone(), done(None, hash(local)))),
            Step::Publish(slot, it) | Step::Republish(slot, it) => {
                self.actual.mounts.insert(slot.clone(), done(Some(it.id.clone()), news(it)));
            }
            Step::Expand(_, it, growth) => drop(self.sizes.insert(it.id.clone(), growth.size)),
            Step::Undo(slot, _) => drop(self.actual.mounts.remove(slot)),
            Step::Stage(it) => drop(self.actual.stages.insert(it.id.clone(), Progress::Done)),
            Step::Unstage(id) => {
                self.actual.stages.remove(id);
                self.sizes.remove(id);
                self.labels.remove(id);
            }
        }
    }

    /// Whether this pod's demand is met. `why` tells what keeps a step from succeeding, if anything does.
    pub fn standing(&self, pod: &PodUid, why: impl Fn(&Step) -> Option<Blocker>) -> Result<(), Blocker> {
        let under_way = |step: &Step| why(step).unwrap_or(Blocker::UnderWay);
        let named = |lack: Blocker, name: &str| lack.within(format!("volume {name:?}"));
        let mut lacks: Vec<Blocker> = match self.demands.get(pod) {
            None => vec![Blocker::UnderWay],
            Some(Demand::Paused(_) | Demand::Released) => (self.undoing())
                .filter_map(|step| match &step {
                    Step::Undo(slot, _) if slot.pod == *pod => Some(named(under_way(&step), &slot.name)),
                    _ => None,
                })
                .collect(),
            Some(Demand::Needs(wants)) => (wants.iter())
                .filter_map(|want| match (self.done(want), self.next(want)) {
                    // A container sees the new size from its start, but a volume that cannot grow still serves.
                    (Some(_), _) => (self.tending(want).iter())
                        .any(|step| matches!(step, Step::Expand(..)) && why(step).is_none())
                        .then_some(Blocker::UnderWay),
                    (None, Ok(step)) => step.map(|step| named(under_way(&step), &want.volume)),
                    (None, Err(lack)) => Some(named(lack, &want.volume)),
                })
                .collect(),
        };
        // The most telling comes last.
        lacks.sort_by_key(|lack| (!lack.is_awaited(), *lack != Blocker::UnderWay));
        lacks.pop().map_or(Ok(()), Err)
    }

    /// The Node's `volumesInUse`: attached volumes, from when a pod wants them until they are unstaged.
    /// A record does not say whether its volume was attached, so one stays only if it is `listed` already.
    pub fn in_use(&self, listed: &BTreeSet<String>) -> BTreeSet<String> {
        let held = self.actual.stages.keys().chain(self.actual.mounts.values().filter_map(|it| it.volume.as_ref()));
        let held = held.flat_map(VolumeId::unique_names).filter(|name| listed.contains(name));
        let entries = |it: &Driven| match (&it.attach, &it.id) {
            (Attach::ByController(entry, _), _) => vec![entry.clone()],
            // The controller sees a static pod's volume in its mirror, and would detach it when that goes.
            (Attach::ByNode, id @ VolumeId::Flex { .. }) => id.unique_names(),
            _ => Vec::new(),
        };
        held.chain(self.wanted().flat_map(entries)).collect()
    }
}

#[cfg(test)]
mod tests;
