//! Hands each step to the code for its kind of volume.

use holdfast_core::volume::driven::{Attach, Detail, Driven};
use holdfast_core::volume::id::{CsiId, Form, VolumeId};
use holdfast_core::volume::plan::Step;
use holdfast_core::volume::slot::{Kind, Slot};
use holdfast_formats::invalid;
use holdfast_host::confirmed;
use holdfast_host::task::{blocking, lock};
use holdfast_sys::mount::{self, Table};

use super::{Volumes, csi, flex, iscsi, local, nfs, own, points};
use crate::Error;

impl Volumes {
    pub fn csi<'a>(&'a self, id: &'a CsiId) -> Result<csi::Driver<'a>, Error> {
        let driver = self.drivers.borrow().get(&id.driver).cloned().ok_or_else(|| self.unregistered(&id.driver))?;
        Ok(csi::Driver { driver, id, layout: &self.layout, node: &self.node })
    }

    fn flex<'a>(&'a self, name: &'a str) -> flex::Driver<'a> {
        flex::Driver { name, folder: &self.settings.volume_plugin_dir, layout: &self.layout, node: &self.node }
    }

    pub(super) async fn act(&self, step: &Step) -> Result<(), Error> {
        match step {
            Step::Fill(slot, volume) => {
                let folder = self.layout.slot(slot);
                let volume = volume.clone();
                Ok(blocking(move || own::fill(&folder, &volume)).await?)
            }
            Step::Stage(volume) => match (&volume.id, &volume.detail) {
                (VolumeId::Csi(id), Detail::Csi(detail)) => self.csi(id)?.stage(volume, detail).await,
                // The others look at what is there each time that they publish.
                _ => Ok(()),
            },
            Step::Publish(slot, volume) => {
                let outcome = self.publish(slot, volume).await;
                match outcome {
                    Ok(()) => confirmed::set(&self.layout.slot(slot)),
                    // A CSI slot exists from before its first call until there is nothing to undo.
                    Err(_) if slot.kind == Kind::Csi && points::is_absent(self.layout.slot(slot)).await => {
                        lock(&self.books).state.actual.mounts.remove(slot);
                    }
                    Err(_) => {}
                }
                outcome
            }
            Step::Republish(slot, volume) | Step::Expand(slot, volume, _) => {
                let (VolumeId::Csi(id), Some(detail)) = (&volume.id, volume.csi()) else { return Ok(()) };
                match (step, &self.api) {
                    (Step::Expand(.., growth), Some(api)) => {
                        self.csi(id)?.expand(api, slot, (volume, detail), growth).await
                    }
                    _ => self.csi(id)?.republish(slot, volume, detail).await,
                }
            }
            Step::Undo(slot, id) => self.undo(slot, id.as_ref()).await,
            Step::Unstage(VolumeId::Csi(id)) if id.form == Form::Nameless => csi::abandon_stage(&self.layout, id).await,
            Step::Unstage(VolumeId::Csi(id)) => self.csi(id)?.unstage().await,
            Step::Unstage(VolumeId::Local(name)) => local::unstage(&self.layout, name).await,
            Step::Unstage(VolumeId::Nfs(_)) => Ok(()),
            Step::Unstage(VolumeId::Iscsi(lun)) => iscsi::unstage(&self.layout, lun).await,
            Step::Unstage(VolumeId::Flex { driver, name }) => {
                self.flex(driver)
                    .unstage(name, self.api.is_none() || !self.settings.enable_controller_attach_detach)
                    .await
            }
        }
    }

    /// Whether another pod has the volume now. One that only waits for it has not, and one that is giving it up still has.
    async fn is_shared(&self, slot: &Slot, id: &VolumeId) -> Result<bool, Error> {
        let others = lock(&self.books).state.other_users(slot, id);
        let points: Vec<_> = others.iter().map(|it| self.layout.slot(it)).collect();
        Ok(blocking(move || Table::read().map(|table| points.iter().any(|it| table.has(it) || confirmed::is_set(it))))
            .await?)
    }

    async fn publish(&self, slot: &Slot, volume: &Driven) -> Result<(), Error> {
        // Each slot of a FlexVolume has its own lane, and those of one device share its mount.
        let is_shared_flex = matches!(volume.detail, Detail::Flex(_)) && volume.attach != Attach::Never;
        let _turn = if is_shared_flex { Some(self.turns.take(&volume.id.to_string()).await) } else { None };
        let layout = &self.layout;
        let point = self.layout.slot(slot);
        let mut ownership = volume.ownership;
        match (&volume.id, &volume.detail) {
            (VolumeId::Csi(id), Detail::Csi(detail)) => return self.csi(id)?.publish(slot, volume, detail).await,
            (_, Detail::Local(path)) => {
                let is_shared = self.is_shared(slot, &volume.id).await?;
                // As under the kubelet, the group of the first pod stays.
                ownership.take_if(|_| is_shared);
                local::publish(layout, slot, volume, path.as_ref(), is_shared).await
            }
            (_, Detail::Nfs(export)) => nfs::publish(&point, volume, export).await,
            (VolumeId::Iscsi(lun), Detail::Iscsi(detail)) => iscsi::publish(layout, slot, lun, volume, detail).await,
            (VolumeId::Flex { driver, .. }, Detail::Flex(detail)) => {
                self.flex(driver).publish(&point, volume, detail, self.is_shared(slot, &volume.id).await?).await
            }
            (id, _) => Err(invalid!("{id} is of two kinds").into()),
        }?;
        points::give(point, ownership).await
    }

    async fn undo(&self, slot: &Slot, id: Option<&VolumeId>) -> Result<(), Error> {
        let layout = &self.layout;
        let point = self.layout.slot(slot);
        confirmed::unset(&point)?;
        match (&slot.kind, id) {
            (Kind::Csi, Some(VolumeId::Csi(id))) => self.csi(id)?.unpublish(slot).await,
            (Kind::Csi, _) => csi::abandon(layout, slot).await,
            (Kind::Local, _) => local::unpublish(layout, slot).await,
            (Kind::Nfs, _) => nfs::unpublish(&point).await,
            (Kind::Iscsi, _) => iscsi::unpublish(layout, slot).await,
            (Kind::Flex(driver), _) => self.flex(driver).unpublish(&point).await,
            (Kind::EmptyDir | Kind::ConfigMap | Kind::Secret | Kind::Downward | Kind::Projected, _) => {
                Ok(blocking(move || mount::remove_tree(&point)).await?)
            }
        }
    }
}
