//! The steps that bring the node's volumes closer to what its pods want.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use super::claim::{Csi, VolumeId};
use super::want::{Kind, Local, Slot, Source, Want};
use crate::model::{Lack, PodUid};

/// What a pod's worker has said. A pod that has said nothing keeps what it has.
#[derive(Clone, Debug, PartialEq)]
pub enum Demand {
    Needs(Vec<Want>),
    /// None of its containers runs for now. It gives up its volumes of this kind, and keeps the rest.
    Paused(Kind),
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
    /// A hash of a local volume's content, where it is known.
    pub content: Option<u64>,
}

/// What the node has, or may have.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Actual {
    pub mounts: BTreeMap<Slot, Mount>,
    /// Every CSI volume that is in use has an entry, even where its driver has no staging call.
    pub stages: BTreeMap<VolumeId, Progress>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Step {
    Fill(Slot, Arc<Local>),
    Stage(Arc<Csi>),
    Publish(Slot, Arc<Csi>),
    /// Unpublishes a CSI volume, or deletes a local one.
    Undo(Slot, Option<VolumeId>),
    Unstage(VolumeId),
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
}

impl Step {
    pub fn lane(&self) -> Lane {
        match self {
            Self::Stage(csi) | Self::Publish(_, csi) => Lane::Volume(csi.id.clone()),
            Self::Undo(_, Some(id)) | Self::Unstage(id) => Lane::Volume(id.clone()),
            Self::Fill(slot, _) | Self::Undo(slot, None) => Lane::Slot(slot.clone()),
        }
    }

    /// What the step is about. Failures are counted by this, so one pod's trouble with a shared volume
    /// does not hold up another's.
    pub fn subject(&self) -> Lane {
        match self {
            Self::Publish(slot, _) | Self::Undo(slot, _) => Lane::Slot(slot.clone()),
            _ => self.lane(),
        }
    }

    pub fn is_undo(&self) -> bool {
        matches!(self, Self::Undo(..) | Self::Unstage(_))
    }
}

fn content(local: &Local) -> Option<u64> {
    let mut hasher = DefaultHasher::new();
    local.hash(&mut hasher);
    Some(hasher.finish())
}

impl State {
    fn wants(&self) -> impl Iterator<Item = &Want> {
        self.demands.values().flat_map(|demand| match demand {
            Demand::Needs(wants) => wants.as_slice(),
            Demand::Paused(_) | Demand::Released => &[],
        })
    }

    fn wanted_csi(&self) -> impl Iterator<Item = &Csi> {
        self.wants().filter_map(|want| match &want.source {
            Ok(Source::Csi(csi)) => Some(&**csi),
            _ => None,
        })
    }

    fn undoing(&self) -> impl Iterator<Item = Step> {
        let given_up = |slot: &Slot| match self.demands.get(&slot.pod) {
            Some(Demand::Released) => true,
            Some(Demand::Paused(kind)) => slot.kind == *kind,
            _ => false,
        };
        let mounts = self.actual.mounts.iter().filter(move |(slot, _)| given_up(slot));
        mounts.map(|(slot, mount)| Step::Undo(slot.clone(), mount.volume.clone()))
    }

    /// The steps that can start now, at most one in each lane. `allowed` holds back those that must wait.
    pub fn plan(&self, allowed: impl Fn(&Step) -> bool) -> Vec<Step> {
        let used: BTreeSet<&VolumeId> = (self.actual.mounts.values().filter_map(|mount| mount.volume.as_ref()))
            .chain(self.wanted_csi().map(|csi| &csi.id))
            .collect();
        // A mount whose record is damaged may be of any volume.
        let is_sure = self.actual.mounts.iter().all(|(slot, mount)| slot.kind != Kind::Csi || mount.volume.is_some());
        let unstage = self.actual.stages.keys().filter(|id| is_sure && !used.contains(id)).cloned().map(Step::Unstage);
        let mut taken = self.busy.clone();
        let all = self.undoing().chain(unstage).chain(self.wants().filter_map(|want| self.next(want).ok().flatten()));
        all.filter(|step| allowed(step) && taken.insert(step.lane())).collect()
    }

    /// The next step for one want: none where it is met, and `Err` where it must wait.
    fn next(&self, want: &Want) -> Result<Option<Step>, Lack> {
        let mount = want.slot.as_ref().and_then(|slot| self.actual.mounts.get(slot));
        let done = mount.filter(|mount| mount.progress == Progress::Done);
        match (&want.source, &want.slot) {
            (Ok(Source::Local(local)), Some(slot)) if done.is_none_or(|it| it.content != content(local)) => {
                Ok(Some(Step::Fill(slot.clone(), local.clone())))
            }
            // What is in place stays, and serves, even when its source has gone.
            _ if done.is_some() => Ok(None),
            (Ok(Source::Csi(csi)), Some(slot)) => {
                if let Some(attachment) = &csi.attachment {
                    attachment.as_ref().map_err(Lack::clone)?;
                    // Until the controller can see that the volume is in use, it may detach it.
                    if !self.offline && !self.announced.contains(&csi.id.unique_name()) {
                        return Err(Lack::Awaited("waiting for the API server to list it in volumesInUse".into()));
                    }
                }
                Ok(Some(match self.actual.stages.get(&csi.id) {
                    Some(Progress::Done) => Step::Publish(slot.clone(), csi.clone()),
                    _ => Step::Stage(csi.clone()),
                }))
            }
            (Err(lack), _) => Err(lack.clone()),
            (Ok(_), _) => Ok(None),
        }
    }

    /// Notes that a step is under way: from here on it may have happened.
    pub fn begin(&mut self, step: &Step) {
        self.busy.insert(step.lane());
        let uncertain = |volume| Mount { progress: Progress::Uncertain, volume, content: None };
        match step {
            // A refill is atomic, so the volume serves throughout.
            Step::Fill(slot, _) => self.actual.mounts.entry(slot.clone()).or_insert(uncertain(None)).content = None,
            Step::Publish(slot, csi) => drop(self.actual.mounts.insert(slot.clone(), uncertain(Some(csi.id.clone())))),
            Step::Undo(slot, id) => drop(self.actual.mounts.insert(slot.clone(), uncertain(id.clone()))),
            Step::Stage(csi) => drop(self.actual.stages.insert(csi.id.clone(), Progress::Uncertain)),
            Step::Unstage(id) => drop(self.actual.stages.insert(id.clone(), Progress::Uncertain)),
        }
    }

    pub fn finish(&mut self, step: &Step, succeeded: bool) {
        self.busy.remove(&step.lane());
        let done = |volume, content| Mount { progress: Progress::Done, volume, content };
        match step {
            _ if !succeeded => {}
            Step::Fill(slot, local) => drop(self.actual.mounts.insert(slot.clone(), done(None, content(local)))),
            Step::Publish(slot, csi) => drop(self.actual.mounts.insert(slot.clone(), done(Some(csi.id.clone()), None))),
            Step::Undo(slot, _) => drop(self.actual.mounts.remove(slot)),
            Step::Stage(csi) => drop(self.actual.stages.insert(csi.id.clone(), Progress::Done)),
            Step::Unstage(id) => drop(self.actual.stages.remove(id)),
        }
    }

    /// Whether this pod's demand is met. `why` tells what keeps a step from succeeding, if anything does.
    pub fn standing(&self, pod: &PodUid, why: impl Fn(&Step) -> Option<Lack>) -> Result<(), Lack> {
        let under_way = |step: &Step| why(step).unwrap_or(Lack::Awaited(String::new()));
        let named = |lack: Lack, name: &str| match lack {
            Lack::Awaited(why) if why.is_empty() => Lack::Awaited(why),
            lack => lack.within(&format!("volume {name:?}")),
        };
        let mut lacks: Vec<Lack> = match self.demands.get(pod) {
            None => vec![Lack::Awaited(String::new())],
            Some(Demand::Paused(_) | Demand::Released) => (self.undoing())
                .filter_map(|step| match &step {
                    Step::Undo(slot, _) if slot.pod == *pod => Some(named(under_way(&step), &slot.name)),
                    _ => None,
                })
                .collect(),
            Some(Demand::Needs(wants)) => (wants.iter())
                .filter(|want| {
                    want.slot
                        .as_ref()
                        .and_then(|it| self.actual.mounts.get(it))
                        .is_none_or(|it| it.progress != Progress::Done)
                })
                .filter_map(|want| match self.next(want) {
                    Ok(step) => step.map(|step| named(under_way(&step), &want.volume)),
                    Err(lack) => Some(named(lack, &want.volume)),
                })
                .collect(),
        };
        // The most telling comes last.
        lacks.sort_by_key(|lack| (matches!(lack, Lack::Fault(_)), *lack != Lack::Awaited(String::new())));
        lacks.pop().map_or(Ok(()), Err)
    }

    /// The Node's `volumesInUse`: attached volumes, from when a pod wants them until they are unstaged.
    /// A record does not say whether its volume was attached, so one stays only if it is `listed` already.
    pub fn in_use(&self, listed: &BTreeSet<String>) -> BTreeSet<String> {
        let held = self.actual.stages.keys().chain(self.actual.mounts.values().filter_map(|it| it.volume.as_ref()));
        let held = held.map(VolumeId::unique_name).filter(|name| listed.contains(name));
        held.chain(self.wanted_csi().filter(|csi| csi.attachment.is_some()).map(|csi| csi.id.unique_name())).collect()
    }
}

#[cfg(test)]
mod tests;
