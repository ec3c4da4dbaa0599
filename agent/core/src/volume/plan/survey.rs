//! Each volume as it is wanted, beside how it is.

use super::{Demand, Progress, State, Step};
use crate::blocker::Blocker;
use crate::model::PodUid;
use crate::report::VolumeRow;
use crate::volume::id::VolumeId;
use crate::volume::slot::{Kind, Slot};
use crate::volume::want::Source;

fn row(name: &str, slot: Option<&Slot>, id: Option<&VolumeId>, wanted: &str, actual: &str) -> VolumeRow {
    let kind = slot.map_or("claim", |it| match it.kind {
        Kind::EmptyDir => "emptyDir",
        Kind::ConfigMap => "configMap",
        Kind::Secret => "secret",
        Kind::Downward => "downwardAPI",
        Kind::Projected => "projected",
        Kind::Csi => "csi",
        Kind::Local => "local",
        Kind::Nfs => "nfs",
        Kind::Iscsi => "iscsi",
        Kind::Flex(_) => "flexVolume",
    });
    let driver = id.and_then(|id| match id {
        VolumeId::Csi(it) => Some(it.driver.clone()),
        VolumeId::Flex { driver, .. } => Some(driver.clone()),
        _ => None,
    });
    let name = name.into();
    let kind = kind.into();
    let wanted = wanted.into();
    let actual = actual.into();
    VolumeRow { name, kind, driver, wanted, actual, ..VolumeRow::default() }
}

impl State {
    /// `why` tells what keeps a step from succeeding. A row comes with its pod, if it has one.
    pub fn survey(&self, why: &dyn Fn(&Step) -> Option<Blocker>) -> Vec<(Option<PodUid>, VolumeRow)> {
        let actual = |slot: Option<&Slot>, id: Option<&VolumeId>| {
            let mount = slot.and_then(|it| self.actual.mounts.get(it)).map(|it| it.progress);
            match (mount, id.and_then(|it| self.actual.stages.get(it))) {
                (Some(Progress::Done), _) => "Mounted",
                (None, Some(Progress::Done)) => "Staged",
                (None, None) => "Absent",
                _ => "Pending",
            }
        };
        let mut rows = Vec::new();
        for (pod, demand) in &self.demands {
            let Demand::Needs(wants) = demand else { continue };
            for want in wants {
                let slot = want.slot.as_ref();
                let mounted = self.done(want).and_then(|it| it.volume.as_ref());
                let id = if let Ok(Source::Driven(it)) = &want.source { Some(&it.id) } else { mounted };
                let problem = match (self.next(want), &want.source) {
                    (Err(why), _) => Some(why),
                    // It serves as it is, and no longer follows its source.
                    (_, Err(why)) if !why.is_awaited() => Some(why.clone()),
                    (Ok(step), _) => step.into_iter().chain(self.tending(want)).find_map(|step| why(&step)),
                };
                let waits_offline = matches!(&want.source, Ok(Source::Driven(it)) if self.waits_offline(it));
                let row =
                    VolumeRow { problem, waits_offline, ..row(&want.volume, slot, id, "Mounted", actual(slot, id)) };
                rows.push((Some(pod.clone()), row));
            }
        }
        let undone: Vec<Step> = self.undoing().collect();
        for (slot, mount) in &self.actual.mounts {
            if self.wants().any(|it| it.slot.as_ref() == Some(slot)) {
                continue;
            }
            let id = mount.volume.as_ref();
            let undo = undone.iter().find(|it| matches!(it, Step::Undo(own, _) if own == slot));
            let kept = if self.demands.contains_key(&slot.pod) { "Mounted" } else { "Unknown" };
            let row = row(&slot.name, Some(slot), id, undo.map_or(kept, |_| "Released"), actual(Some(slot), id));
            rows.push((Some(slot.pod.clone()), VolumeRow { problem: undo.and_then(why), ..row }));
        }
        for id in self.actual.stages.keys() {
            let is_mounted = self.actual.mounts.values().any(|it| it.volume.as_ref() == Some(id));
            if !is_mounted && self.wanted().all(|it| it.id != *id) {
                let row = row(&id.to_string(), None, Some(id), "Released", actual(None, Some(id)));
                rows.push((None, VolumeRow { problem: why(&Step::Unstage(id.clone())), ..row }));
            }
        }
        rows
    }
}
