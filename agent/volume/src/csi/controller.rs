//! The calls to a driver's controller service, which the node makes where no control plane does.

use std::path::PathBuf;

use holdfast_core::model::{Strings, VolumeMode};
use holdfast_core::volume::csi::Csi;
use holdfast_core::volume::declared::Order;
use holdfast_core::volume::driven::{Attach, Driven};
use holdfast_device::registration::CsiDriver;
use holdfast_formats::invalid;
use holdfast_host::grpc::ask;
use holdfast_host::task::blocking;
use holdfast_proto::csi::controller_client::ControllerClient;
use holdfast_proto::csi::controller_service_capability::{Type, rpc};
use holdfast_proto::csi::{self, volume_capability};
use holdfast_sys::file::{if_present, read_bounded, write_durably};
use serde_json::{Value, json};
use tonic::Code;

use super::{Driver, TIMEOUT, capability, folders, undo};
use crate::Error;

/// Beside the volume's record, from before the node attaches it until it is detached. It holds the publish context.
const ATTACHMENT: &str = "attachment.json";

/// What the service can do; nothing, where the driver has none on this socket.
async fn abilities(driver: &CsiDriver) -> Result<Vec<rpc::Type>, Error> {
    let call = async {
        let mut client = ControllerClient::new(driver.channel.clone());
        match client.controller_get_capabilities(csi::ControllerGetCapabilitiesRequest {}).await {
            Err(status) if status.code() == Code::Unimplemented => {
                Ok(csi::ControllerGetCapabilitiesResponse::default().into())
            }
            outcome => outcome,
        }
    };
    let offered = ask("ControllerGetCapabilities", TIMEOUT, call).await?.capabilities;
    Ok(offered.into_iter().filter_map(|it| it.r#type).map(|Type::Rpc(rpc)| rpc.r#type()).collect())
}

/// Has a volume made for a claim, and returns its PersistentVolume.
pub async fn provision(driver: &CsiDriver, order: &Order) -> Result<Value, Error> {
    if !abilities(driver).await?.contains(&rpc::Type::CreateDeleteVolume) {
        return Err(invalid!("driver {} makes no volumes through its socket on this node", driver.name).into());
    }
    let terms = &order.terms;
    let mount_flags = order.class.mount_options.clone();
    let mount = volume_capability::MountVolume { fs_type: order.fs_type().into(), mount_flags, ..Default::default() };
    let mount = (terms.volume_mode == VolumeMode::Filesystem).then_some(mount);
    let access = terms.access_modes.first().copied().unwrap_or_default();
    let here = csi::TopologyRequirement { requisite: vec![csi::Topology { segments: driver.topology.clone() }] };
    let request = csi::CreateVolumeRequest {
        name: order.name.clone(),
        capacity_range: order.size().map(|size| csi::CapacityRange { required_bytes: size.value(), limit_bytes: 0 }),
        volume_capabilities: vec![capability(driver, access, mount)],
        parameters: order.parameters(),
        accessibility_requirements: (!driver.topology.is_empty()).then_some(here),
        ..Default::default()
    };
    let made =
        ask("CreateVolume", TIMEOUT, ControllerClient::new(driver.channel.clone()).create_volume(request)).await?;
    let made =
        made.volume.filter(|it| !it.volume_id.is_empty()).ok_or_else(|| invalid!("CreateVolume named no volume"))?;
    Ok(order.fulfilled(&made.volume_id, &made.volume_context))
}

impl Driver<'_> {
    fn attachment(&self) -> PathBuf {
        folders::stage(self.layout, self.id).join(ATTACHMENT)
    }

    async fn note(&self, context: &Strings) -> Result<(), Error> {
        let file = self.attachment();
        let text = json!(context).to_string();
        Ok(blocking(move || write_durably(&file, text.as_bytes(), 0o600)).await?)
    }

    async fn noted(&self) -> Result<Option<Vec<u8>>, Error> {
        let file = self.attachment();
        Ok(blocking(move || if_present(read_bounded(&file, 1 << 20))).await?)
    }

    pub(super) async fn publish_context(&self, volume: &Driven) -> Result<Strings, Error> {
        match volume.attach {
            Attach::ByNode => {
                Ok(self.noted().await?.and_then(|it| serde_json::from_slice(&it).ok()).unwrap_or_default())
            }
            _ => Ok(volume.attached()),
        }
    }

    pub(super) async fn attach(&self, volume: &Driven, detail: &Csi) -> Result<(), Error> {
        let abilities = abilities(&self.driver).await?;
        if !abilities.contains(&rpc::Type::PublishUnpublishVolume) {
            return Ok(());
        }
        self.note(&Strings::new()).await?;
        let request = csi::ControllerPublishVolumeRequest {
            volume_id: self.id.handle.clone(),
            node_id: self.driver.node_id.clone(),
            volume_capability: self.capability(volume, detail),
            // One attachment serves every pod, and the next may write.
            readonly: false,
            volume_context: detail.attributes.clone(),
        };
        let mut client = ControllerClient::new(self.driver.channel.clone());
        self.note(
            &ask("ControllerPublishVolume", TIMEOUT, client.controller_publish_volume(request)).await?.publish_context,
        )
        .await
    }

    /// Undoes only what the node itself attached.
    pub(super) async fn detach(&self) -> Result<(), Error> {
        if self.noted().await?.is_none() {
            return Ok(());
        }
        let volume_id = self.id.handle.clone();
        let node_id = self.driver.node_id.clone();
        let mut client = ControllerClient::new(self.driver.channel.clone());
        let request = csi::ControllerUnpublishVolumeRequest { volume_id, node_id };
        undo("ControllerUnpublishVolume", client.controller_unpublish_volume(request)).await.map(drop)
    }
}
