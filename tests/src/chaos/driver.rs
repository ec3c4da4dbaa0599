//! The CSI driver of a node under chaos, and the claim that it serves.

use std::sync::Arc;

use holdfast_proto::csi::controller_client::ControllerClient;
use holdfast_proto::csi::volume_capability::{AccessMode, AccessType, MountVolume, access_mode::Mode};
use holdfast_proto::csi::{CapacityRange, CreateVolumeRequest, VolumeCapability};
use serde_json::json;

use super::script::Kit;
use super::shop::CLAIM;
use crate::doubles::{CsiDriver, Staging};
use crate::node::{Node, Process};
use crate::objects::{merge, pinned_to};
use crate::parts::Agent;
use crate::scope::Scope;
use crate::shell::until;
use crate::{block_on, dial};

/// The bundled driver's file for the claim.
pub const IMAGE: &str = "/var/lib/holdfast-csi/volumes/ledger/image";

/// Dropping it kills the driver and its registrar.
pub enum Driver {
    Double { driver: CsiDriver, _registrar: Process },
    Bundled { _processes: [Process; 2] },
}

fn name(t: &Scope) -> String {
    format!("{}.example", t.namespace())
}

fn socket(t: &Scope) -> String {
    format!("/var/lib/kubelet/plugins/{}/csi.sock", name(t))
}

impl Driver {
    pub fn start(t: &Scope, node: &Arc<Node>, kit: Kit) -> Self {
        if kit == Kit::Foreign {
            let driver = CsiDriver::start(node, &name(t), Staging::Stages);
            return Self::Double { _registrar: driver.register_with_upstream(), driver };
        }
        let program = Agent::chosen().program().with_file_name("holdfast-csi");
        let socket = socket(t);
        let program = &*program.to_string_lossy();
        let registrar = [
            program,
            "registrar",
            &format!("--csi-address={socket}"),
            &format!("--kubelet-registration-path={socket}"),
            "--plugin-registration-path=/var/lib/kubelet/plugins_registry",
            "--timeout=30s",
        ];
        let driver = [program, "driver", &format!("--name={}", name(t)), &format!("--node={}", node.name)];
        Self::Bundled { _processes: [node.spawn("driver", &driver), node.spawn("registrar", &registrar)] }
    }

    /// Declares the driver, and makes the claim and its volume.
    pub fn provide_claim(&self, t: &Scope, node: &Node) {
        if let Self::Double { driver, .. } = self {
            driver.declare(t, json!({}));
            driver.claim(t, CLAIM, pinned_to(&node.name));
            return;
        }
        let capability = VolumeCapability {
            access_type: Some(AccessType::Mount(MountVolume::default())),
            access_mode: Some(AccessMode { mode: Mode::SingleNodeWriter.into() }),
        };
        let order = CreateVolumeRequest {
            name: CLAIM.into(),
            capacity_range: Some(CapacityRange { required_bytes: 16 << 20, limit_bytes: 0 }),
            volume_capabilities: vec![capability],
            ..Default::default()
        };
        let socket = node.path(&socket(t));
        let create = async || ControllerClient::new(dial(&socket).await?).create_volume(order.clone()).await;
        until("the claim's volume", || block_on(create()).is_ok());

        let object = |version, kind, name: &str, spec| json!({"apiVersion": version, "kind": kind, "metadata": {"name": name}, "spec": spec});
        let name = name(t);
        let size = json!({"storage": "16Mi"});
        let terms = |own| merge(json!({"accessModes": ["ReadWriteOnce"], "storageClassName": ""}), own);
        t.api().create(&object("storage.k8s.io/v1", "CSIDriver", &name, json!({"attachRequired": false})));
        let volume = terms(json!({"capacity": size, "csi": {"driver": name, "volumeHandle": CLAIM}}));
        t.api().create(&object("v1", "PersistentVolume", &name, merge(volume, pinned_to(&node.name))));
        let claim = terms(json!({"volumeName": name, "resources": {"requests": size}}));
        t.await_phase(&t.create(object("v1", "PersistentVolumeClaim", CLAIM, claim)), "Bound");
    }
}

/// A path of the node's that holds the claim's lines. An image that is not staged is read through a copy, since its
/// journal may have to be replayed.
pub fn ledger(t: &Scope, node: &Node, kit: Kit) -> String {
    if kit == Kit::Foreign {
        return format!("/var/lib/volumes/{}/{CLAIM}/record", name(t));
    }
    if let Some(point) = node.mounts("/globalmount ").iter().find_map(|it| it.split(' ').nth(4)) {
        return format!("{point}/record");
    }
    node.run(&format!(
        "cd /run; rm -f record; cp {IMAGE} image; e2fsck -p -E journal_only image || true
         debugfs -R 'dump record record' image; rm image"
    ));
    "/run/record".into()
}

/// losetup compares device and inode, so the images of other nodes do not match.
pub fn loop_devices(node: &Node) -> usize {
    let list = || node.sh(&format!("losetup --noheadings --output NAME --associated {IMAGE}")).lines().count();
    if node.path(IMAGE).exists() { list() } else { 0 }
}
