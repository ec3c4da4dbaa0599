//! The calls to a CSI driver's node service.

mod controller;
mod expand;
pub mod folders;

use std::path::PathBuf;
use std::time::Duration;

use holdfast_core::model::{AccessMode, texts};
use holdfast_core::volume::csi::Csi;
use holdfast_core::volume::driven::{Attach, Driven};
use holdfast_core::volume::id::{CsiId, Form};
use holdfast_core::volume::slot::Slot;
use holdfast_device::registration::CsiDriver;
use holdfast_host::confirmed;
use holdfast_host::grpc::ask;
use holdfast_host::layout::Layout;
use holdfast_host::task::blocking;
use holdfast_proto::csi;
use holdfast_proto::csi::node_client::NodeClient;
use holdfast_proto::csi::volume_capability::{self, AccessType, access_mode::Mode};
use holdfast_sys::mount;
use serde_json::json;
use tonic::transport::Channel;
use tonic::{Code, Response, Status};

pub use self::controller::provision;
use super::{disk, points};
use crate::Error;

const TIMEOUT: Duration = Duration::from_secs(120);

/// One volume, and its driver.
pub struct Driver<'a> {
    pub driver: CsiDriver,
    pub id: &'a CsiId,
    pub layout: &'a Layout,
    pub node: &'a str,
}

fn text(path: PathBuf) -> String {
    path.to_string_lossy().into_owned()
}

/// Whether a call that failed so is over. After any other code it may still be at work, as the kubelet has it.
fn is_final(code: Code) -> bool {
    !matches!(
        code,
        Code::Ok
            | Code::Cancelled
            | Code::DeadlineExceeded
            | Code::Unavailable
            | Code::ResourceExhausted
            | Code::Aborted
    )
}

/// Asks for a volume to be let go. Returns whether the driver did so. It has not where it knows no such volume, which
/// no retry would change.
async fn undo<T>(method: &'static str, call: impl Future<Output = Result<Response<T>, Status>>) -> Result<bool, Error> {
    match ask(method, TIMEOUT, call).await {
        Ok(_) => Ok(true),
        Err(why) if matches!(why.code(), Code::NotFound | Code::InvalidArgument) => {
            tracing::warn!("{why}; the volume is unmounted without its driver");
            Ok(false)
        }
        Err(why) => Err(why.into()),
    }
}

/// Takes down a staged volume that nothing names any more.
pub async fn abandon_stage(layout: &Layout, id: &CsiId) -> Result<(), Error> {
    let point = folders::staging_path(layout, id);
    let layout = layout.clone();
    let id = id.clone();
    tracing::warn!("{}: its record is lost, so it is unmounted without its driver", point.display());
    disk::unmount(&point).await?;
    Ok(blocking(move || folders::remove_stage(&layout, &id)).await?)
}

/// With no `mount` it is a raw device.
fn capability(
    driver: &CsiDriver,
    access: AccessMode,
    mount: Option<volume_capability::MountVolume>,
) -> csi::VolumeCapability {
    let mode = match (access, driver.single_node_multi_writer) {
        (AccessMode::ReadOnlyMany, _) => Mode::MultiNodeReaderOnly,
        (AccessMode::ReadWriteMany, _) => Mode::MultiNodeMultiWriter,
        (AccessMode::ReadWriteOnce, true) => Mode::SingleNodeMultiWriter,
        (AccessMode::ReadWriteOncePod, true) => Mode::SingleNodeSingleWriter,
        (_, false) => Mode::SingleNodeWriter,
    };
    csi::VolumeCapability {
        access_mode: Some(volume_capability::AccessMode { mode: mode.into() }),
        access_type: Some(mount.map_or(AccessType::Block(Default::default()), AccessType::Mount)),
    }
}

/// Takes down a slot whose record is lost.
pub async fn abandon(layout: &Layout, slot: &Slot) -> Result<(), Error> {
    let layout = layout.clone();
    let slot = slot.clone();
    Ok(blocking(move || {
        let target = folders::target_path(&layout, &slot);
        folders::check_read(&layout.slot(&slot))?;
        folders::let_go(&layout, &slot)?;
        if !mount::Table::read()?.under(&target).is_empty() {
            tracing::warn!("{}: its record is lost, so it is unmounted without its driver", target.display());
            mount::clear(&target)?;
        }
        folders::remove_slot(&layout, &slot)
    })
    .await?)
}

impl Driver<'_> {
    fn client(&self) -> NodeClient<Channel> {
        NodeClient::new(self.driver.channel.clone())
    }

    fn stages(&self) -> bool {
        self.driver.stages && self.id.form != Form::Inline
    }

    fn staging_path(&self) -> String {
        if self.stages() { text(folders::staging_path(self.layout, self.id)) } else { String::new() }
    }

    fn capability(&self, volume: &Driven, detail: &Csi) -> Option<csi::VolumeCapability> {
        let mount = volume_capability::MountVolume {
            fs_type: volume.fs_type.clone(),
            mount_flags: volume.mount_options.clone(),
            volume_mount_group: detail
                .group
                .filter(|_| self.driver.mount_group)
                .map(|it| it.to_string())
                .unwrap_or_default(),
        };
        Some(capability(&self.driver, volume.access, (!volume.is_device).then_some(mount)))
    }

    fn record(&self, name: &str) -> serde_json::Value {
        json!({
            "specVolID": name,
            "nodeName": self.node,
            "attachmentID": self.id.attachment_name(self.node),
            "volumeLifecycleMode": if self.id.form == Form::Inline { "Ephemeral" } else { "Persistent" },
        })
    }

    pub async fn stage(&self, volume: &Driven, detail: &Csi) -> Result<(), Error> {
        let folder = folders::stage(self.layout, self.id);
        match &self.id.form {
            Form::Device(name) => folders::write(folder.clone(), self.id, self.record(name)).await?,
            _ if self.stages() || volume.attach == Attach::ByNode => {
                folders::write(folder.clone(), self.id, json!({})).await?
            }
            _ => return Ok(()),
        }
        if volume.attach == Attach::ByNode {
            self.attach(volume, detail).await?;
        }
        if self.stages() {
            folders::make_point(folders::staging_path(self.layout, self.id)).await?;
            let request = csi::NodeStageVolumeRequest {
                volume_id: self.id.handle.clone(),
                publish_context: self.publish_context(volume).await?,
                staging_target_path: self.staging_path(),
                volume_capability: self.capability(volume, detail),
                secrets: texts(&detail.stage_secrets)?,
                volume_context: detail.attributes.clone(),
            };
            ask("NodeStageVolume", TIMEOUT, self.client().node_stage_volume(request)).await?;
        }
        confirmed::set(&folder);
        Ok(())
    }

    /// A slot that is new, and that the driver refuses for good, is removed again. There is nothing to undo, and a driver
    /// that cannot publish a volume often cannot unpublish it either.
    pub async fn publish(&self, slot: &Slot, volume: &Driven, detail: &Csi) -> Result<(), Error> {
        let target = folders::target_path(self.layout, slot);
        let is_new = points::is_absent(self.layout.slot(slot)).await;
        if slot.is_device {
            points::make_parent(&target).await?;
            points::link(target.clone(), self.layout.slot(slot)).await?;
        } else {
            folders::write(self.layout.slot(slot), self.id, self.record(&slot.name)).await?;
        }
        let outcome = self.republish(slot, volume, detail).await;
        if is_new && outcome.as_ref().is_err_and(|it| it.code().is_some_and(is_final)) {
            let layout = self.layout.clone();
            let slot = slot.clone();
            // This fails, as it should, where the driver has left a mount or any content.
            let _ = blocking(move || folders::remove_slot(&layout, &slot)).await;
        }
        outcome
    }

    pub async fn republish(&self, slot: &Slot, volume: &Driven, detail: &Csi) -> Result<(), Error> {
        let target = folders::target_path(self.layout, slot);
        let request = csi::NodePublishVolumeRequest {
            volume_id: self.id.handle.clone(),
            publish_context: self.publish_context(volume).await?,
            staging_target_path: self.staging_path(),
            target_path: text(target.clone()),
            volume_capability: self.capability(volume, detail),
            readonly: volume.read_only,
            secrets: texts(&detail.publish_secrets)?,
            volume_context: detail.attributes.clone().into_iter().chain(texts(&detail.pod_info)?).collect(),
        };
        ask("NodePublishVolume", TIMEOUT, self.client().node_publish_volume(request)).await?;
        points::give(target, volume.ownership.filter(|_| !self.driver.mount_group)).await
    }

    pub async fn unpublish(&self, slot: &Slot) -> Result<(), Error> {
        let owned = || (self.layout.clone(), slot.clone());
        let (layout, held) = owned();
        let target = folders::target_path(self.layout, slot);
        blocking(move || folders::let_go(&layout, &held)).await?;
        let request =
            csi::NodeUnpublishVolumeRequest { volume_id: self.id.handle.clone(), target_path: text(target.clone()) };
        if !undo("NodeUnpublishVolume", self.client().node_unpublish_volume(request)).await? {
            blocking(move || mount::clear(&target)).await?;
        }
        let (layout, slot) = owned();
        Ok(blocking(move || folders::remove_slot(&layout, &slot)).await?)
    }

    pub async fn unstage(&self) -> Result<(), Error> {
        confirmed::unset(&folders::stage(self.layout, self.id))?;
        if self.stages() {
            let volume_id = self.id.handle.clone();
            let staging_target_path = self.staging_path();
            let request = csi::NodeUnstageVolumeRequest { volume_id, staging_target_path };
            if !undo("NodeUnstageVolume", self.client().node_unstage_volume(request)).await? {
                disk::unmount(&folders::staging_path(self.layout, self.id)).await?;
            }
        }
        self.detach().await?;
        let layout = self.layout.clone();
        let id = self.id.clone();
        Ok(blocking(move || folders::remove_stage(&layout, &id)).await?)
    }

    /// Empty where the driver does not tell.
    pub async fn usage(&self, slot: &Slot) -> Result<Vec<csi::VolumeUsage>, Error> {
        let request = csi::NodeGetVolumeStatsRequest {
            volume_id: self.id.handle.clone(),
            volume_path: text(folders::target_path(self.layout, slot)),
            staging_target_path: self.staging_path(),
        };
        match self.driver.volume_stats {
            true => Ok(ask("NodeGetVolumeStats", TIMEOUT, self.client().node_get_volume_stats(request)).await?.usage),
            false => Ok(Vec::new()),
        }
    }
}
