//! The calls to a CSI driver. Each is preceded by a record that outlives it, since a call that timed
//! out may still complete. The records are the kubelet's `vol_data.json`, so either agent can undo them.

use std::collections::BTreeMap;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use holdfast_core::model::{AccessMode, Bytes, ChangePolicy, Strings};
use holdfast_core::volume::claim::{Csi, VolumeId};
use holdfast_core::volume::want::{Ownership, Slot};
use holdfast_proto::csi;
use holdfast_proto::csi::node_client::NodeClient;
use holdfast_proto::csi::volume_capability::{self, access_mode::Mode};
use holdfast_sys::file::{At, if_present, make_folder, read_bounded, write_durably};
use serde_json::{Value, json};
use tonic::transport::Channel;

use super::confirmed;
use crate::grpc::ask;
use crate::layout::Layout;
use crate::registry::CsiDriver;
use crate::task::blocking;

const RECORD: &str = "vol_data.json";
pub const STAGE_POINT: &str = "globalmount";
pub const PUBLISH_POINT: &str = "mount";
const TIMEOUT: Duration = Duration::from_secs(120);

pub struct Driver<'a> {
    pub driver: CsiDriver,
    pub layout: &'a Layout,
    pub node: &'a str,
}

pub fn read_record(folder: &Path) -> Option<VolumeId> {
    let record: Value = serde_json::from_slice(&read_bounded(&folder.join(RECORD), 1 << 20).ok()?).ok()?;
    Some(VolumeId { driver: record["driverName"].as_str()?.into(), handle: record["volumeHandle"].as_str()?.into() })
}

async fn write_record(
    folder: PathBuf,
    point: Option<&'static str>,
    id: &VolumeId,
    mut record: Value,
) -> Result<(), String> {
    (record["driverName"], record["volumeHandle"]) = (json!(id.driver), json!(id.handle));
    let id = id.clone();
    blocking(move || {
        confirmed::unset(&folder)?;
        make_folder(&folder, 0o750)?;
        if read_record(&folder) != Some(id) {
            write_durably(&folder.join(RECORD), record.to_string().as_bytes(), 0o640)?;
        }
        // It may be a broken mount, which is for the driver to mend.
        match point.map(|point| std::fs::create_dir(folder.join(point))) {
            Some(Err(error)) if error.kind() != io::ErrorKind::AlreadyExists => Err(error).at(&folder),
            _ => Ok(()),
        }
    })
    .await
}

/// Removes a mount point and then its record. It deletes no content: a point that is mounted or not empty is an error.
pub fn remove_folder(folder: &Path, point: &str) -> io::Result<()> {
    let point = folder.join(point);
    match if_present(std::fs::remove_dir(&point)) {
        // Some drivers publish a link.
        Err(_) if point.is_symlink() => std::fs::remove_file(&point).at(&point)?,
        outcome => drop(outcome.at(&point)?),
    }
    for file in holdfast_sys::file::children(folder)? {
        std::fs::remove_file(&file).at(&file)?;
    }
    if_present(std::fs::remove_dir(folder)).at(folder).map(drop)
}

fn text(path: PathBuf) -> String {
    path.to_string_lossy().into_owned()
}

fn secrets(values: &BTreeMap<String, Bytes>) -> Strings {
    values.iter().map(|(key, value)| (key.clone(), value.text())).collect()
}

fn publish_context(volume: &Csi) -> Strings {
    volume.attachment.clone().and_then(Result::ok).unwrap_or_default()
}

fn set_ownership(point: &Path, Ownership { group, policy }: Ownership) -> io::Result<()> {
    let root = point.metadata().at(point)?;
    let already = policy == ChangePolicy::OnRootMismatch && root.gid() == group && root.mode() & 0o2770 == 0o2770;
    if already { Ok(()) } else { holdfast_sys::beneath::give_to_group(point, group) }
}

impl Driver<'_> {
    fn client(&self) -> NodeClient<Channel> {
        NodeClient::new(self.driver.channel.clone())
    }

    fn staging_path(&self, id: &VolumeId) -> String {
        if self.driver.stages { text(self.layout.stage(id).join(STAGE_POINT)) } else { String::new() }
    }

    fn capability(&self, volume: &Csi) -> Option<csi::VolumeCapability> {
        let mode = match (volume.access, self.driver.single_node_multi_writer) {
            (AccessMode::ReadOnlyMany, _) => Mode::MultiNodeReaderOnly,
            (AccessMode::ReadWriteMany, _) => Mode::MultiNodeMultiWriter,
            (AccessMode::ReadWriteOnce, true) => Mode::SingleNodeMultiWriter,
            (AccessMode::ReadWriteOncePod, true) => Mode::SingleNodeSingleWriter,
            (_, false) => Mode::SingleNodeWriter,
        };
        let mount = volume_capability::MountVolume {
            fs_type: volume.fs_type.clone(),
            mount_flags: volume.mount_options.clone(),
            volume_mount_group: volume
                .group
                .filter(|_| self.driver.mount_group)
                .map(|it| it.to_string())
                .unwrap_or_default(),
        };
        Some(csi::VolumeCapability {
            access_mode: Some(volume_capability::AccessMode { mode: mode.into() }),
            access_type: Some(volume_capability::AccessType::Mount(mount)),
        })
    }

    pub async fn stage(&self, volume: &Csi) -> Result<(), String> {
        if !self.driver.stages {
            return Ok(());
        }
        let folder = self.layout.stage(&volume.id);
        write_record(folder.clone(), Some(STAGE_POINT), &volume.id, json!({})).await?;
        let request = csi::NodeStageVolumeRequest {
            volume_id: volume.id.handle.clone(),
            publish_context: publish_context(volume),
            staging_target_path: self.staging_path(&volume.id),
            volume_capability: self.capability(volume),
            secrets: secrets(&volume.stage_secrets),
            volume_context: volume.attributes.clone(),
        };
        ask("NodeStageVolume", TIMEOUT, self.client().node_stage_volume(request)).await?;
        confirmed::set(&folder);
        Ok(())
    }

    pub async fn publish(&self, slot: &Slot, volume: &Csi) -> Result<(), String> {
        let (folder, point) = (self.layout.slot(slot), self.layout.content(slot));
        let record = json!({
            "specVolID": slot.name,
            "nodeName": self.node,
            "attachmentID": volume.id.attachment_name(self.node),
            "volumeLifecycleMode": "Persistent",
        });
        write_record(folder.clone(), None, &volume.id, record).await?;
        let request = csi::NodePublishVolumeRequest {
            volume_id: volume.id.handle.clone(),
            publish_context: publish_context(volume),
            staging_target_path: self.staging_path(&volume.id),
            target_path: text(point.clone()),
            volume_capability: self.capability(volume),
            readonly: volume.read_only,
            secrets: secrets(&volume.publish_secrets),
            volume_context: volume.attributes.clone().into_iter().chain(volume.pod_info.clone()).collect(),
        };
        ask("NodePublishVolume", TIMEOUT, self.client().node_publish_volume(request)).await?;
        if let Some(ownership) = volume.ownership.filter(|_| !self.driver.mount_group) {
            blocking(move || set_ownership(&point, ownership)).await?;
        }
        confirmed::set(&folder);
        Ok(())
    }

    pub async fn unpublish(&self, slot: &Slot, id: &VolumeId) -> Result<(), String> {
        let folder = self.layout.slot(slot);
        confirmed::unset(&folder).map_err(|error| error.to_string())?;
        let request = csi::NodeUnpublishVolumeRequest {
            volume_id: id.handle.clone(),
            target_path: text(self.layout.content(slot)),
        };
        ask("NodeUnpublishVolume", TIMEOUT, self.client().node_unpublish_volume(request)).await?;
        blocking(move || remove_folder(&folder, PUBLISH_POINT)).await
    }

    pub async fn unstage(&self, id: &VolumeId) -> Result<(), String> {
        let folder = self.layout.stage(id);
        confirmed::unset(&folder).map_err(|error| error.to_string())?;
        if self.driver.stages {
            let request = csi::NodeUnstageVolumeRequest {
                volume_id: id.handle.clone(),
                staging_target_path: self.staging_path(id),
            };
            ask("NodeUnstageVolume", TIMEOUT, self.client().node_unstage_volume(request)).await?;
        }
        blocking(move || remove_folder(&folder, STAGE_POINT)).await
    }
}
