//! `holdfast-csi` on a node, and blocking calls to it.

use std::sync::Arc;

use holdfast_proto::csi::controller_client::ControllerClient;
use holdfast_proto::csi::node_client::NodeClient;
use holdfast_proto::csi::volume_capability::{AccessMode, AccessType, BlockVolume, MountVolume, access_mode::Mode};
use holdfast_proto::csi::*;
use holdfast_tests::node::{Node, Process};
use holdfast_tests::prelude::*;
use holdfast_tests::{block_on, dial};
use tonic::transport::Channel;
use tonic::{Response, Status};

pub const MIB: i64 = 1 << 20;
pub const POOL: &str = "/var/lib/holdfast-csi";

pub type Outcome<T> = Result<T, Status>;

/// The build that is beside the agent under test, or beside this program.
pub fn program() -> String {
    let beside = match Agent::chosen() {
        Agent::Holdfast(agent) => agent,
        Agent::Kubelet => std::env::current_exe().unwrap().parent().unwrap().into(),
    };
    let program = beside.with_file_name("holdfast-csi");
    assert!(program.exists(), "{} is missing; run cargo build", program.display());
    program.to_string_lossy().into()
}

/// `format` is `block` or a filesystem.
pub fn capability(format: &str) -> Option<VolumeCapability> {
    let kind = match format {
        "block" => AccessType::Block(BlockVolume {}),
        _ => AccessType::Mount(MountVolume { fs_type: format.into(), ..Default::default() }),
    };
    let access_mode = Some(AccessMode { mode: Mode::SingleNodeWriter.into() });
    Some(VolumeCapability { access_type: Some(kind), access_mode })
}

pub fn range(mib: i64) -> Option<CapacityRange> {
    Some(CapacityRange { required_bytes: mib * MIB, limit_bytes: 0 })
}

pub fn order(name: &str, format: &str, mib: i64) -> CreateVolumeRequest {
    let volume_capabilities = capability(format).into_iter().collect();
    CreateVolumeRequest { name: name.into(), capacity_range: range(mib), volume_capabilities, ..Default::default() }
}

/// A volume `ID` is staged at `/run/stage/ID`, and published under `/run/pod`.
pub struct Rig {
    pub node: Arc<Node>,
    pub name: String,
    flags: Vec<String>,
    process: Option<Process>,
}

impl Rig {
    /// On a node with no agent.
    pub fn alone(t: &Scope, flags: &[&str]) -> Self {
        Self::on(&t.standalone(t.spec()), "local.example", flags)
    }

    pub fn on(node: &Arc<Node>, name: &str, flags: &[&str]) -> Self {
        let own = [program(), "driver".into(), format!("--name={name}"), format!("--node={}", node.name)];
        let flags = own.into_iter().chain(flags.iter().map(|it| it.to_string())).collect();
        let mut rig = Self { node: node.clone(), name: name.into(), flags, process: None };
        rig.start();
        rig
    }

    pub fn socket(&self) -> String {
        format!("/var/lib/kubelet/plugins/{}/csi.sock", self.name)
    }

    pub fn signal(&self, signal: nix::sys::signal::Signal) {
        nix::sys::signal::kill(self.process.as_ref().unwrap().pid(), signal).unwrap();
    }

    pub fn kill(&mut self) {
        self.process = None;
    }

    pub fn start(&mut self) {
        self.process = Some(self.node.spawn("driver", &self.flags.iter().map(String::as_str).collect::<Vec<_>>()));
        until("the driver", || self.available().is_ok());
    }

    pub fn registrar(&self, flags: &[&str]) -> Process {
        let own = [
            &program(),
            "registrar",
            &format!("--csi-address={}", self.socket()),
            &format!("--kubelet-registration-path={}", self.socket()),
            "--plugin-registration-path=/var/lib/kubelet/plugins_registry",
            "--timeout=30s",
        ];
        self.node.spawn("registrar", &[&own, flags].concat())
    }

    pub fn controller<T>(
        &self,
        call: impl AsyncFnOnce(ControllerClient<Channel>) -> Outcome<Response<T>>,
    ) -> Outcome<T> {
        let socket = self.node.path(&self.socket());
        block_on(async { Ok(call(ControllerClient::new(dial(&socket).await?)).await?.into_inner()) })
    }

    pub fn on_node<T>(&self, call: impl AsyncFnOnce(NodeClient<Channel>) -> Outcome<Response<T>>) -> Outcome<T> {
        let socket = self.node.path(&self.socket());
        block_on(async { Ok(call(NodeClient::new(dial(&socket).await?)).await?.into_inner()) })
    }

    pub fn available(&self) -> Outcome<i64> {
        Ok(self.controller(async |mut it| it.get_capacity(GetCapacityRequest::default()).await)?.available_capacity)
    }

    pub fn create(&self, call: CreateVolumeRequest) -> Outcome<Volume> {
        Ok(self.controller(async |mut it| it.create_volume(call).await)?.volume.unwrap())
    }

    pub fn delete(&self, id: &str) -> Outcome<()> {
        self.controller(async |mut it| it.delete_volume(DeleteVolumeRequest { volume_id: id.into() }).await).map(drop)
    }

    /// Each volume's id, and its size in MiB.
    pub fn volumes(&self) -> Vec<(String, i64)> {
        let list = self.controller(async |mut it| it.list_volumes(ListVolumesRequest::default()).await).unwrap();
        list.entries.into_iter().filter_map(|it| it.volume).map(|it| (it.volume_id, it.capacity_bytes / MIB)).collect()
    }

    pub fn snapshot(&self, name: &str, id: &str) -> Outcome<()> {
        let call = CreateSnapshotRequest { name: name.into(), source_volume_id: id.into(), ..Default::default() };
        self.controller(async |mut it| it.create_snapshot(call).await).map(drop)
    }

    pub fn delete_snapshot(&self, id: &str) -> Outcome<()> {
        let call = DeleteSnapshotRequest { snapshot_id: id.into() };
        self.controller(async |mut it| it.delete_snapshot(call).await).map(drop)
    }

    pub fn restore(&self, snapshot: &str, call: CreateVolumeRequest) -> Outcome<Volume> {
        let source = volume_content_source::SnapshotSource { snapshot_id: snapshot.into() };
        let source = VolumeContentSource { r#type: Some(volume_content_source::Type::Snapshot(source)) };
        self.create(CreateVolumeRequest { volume_content_source: Some(source), ..call })
    }

    pub fn expand(&self, id: &str, mib: i64) -> Outcome<()> {
        let call = ControllerExpandVolumeRequest { volume_id: id.into(), capacity_range: range(mib) };
        self.controller(async |mut it| it.controller_expand_volume(call).await).map(drop)
    }

    pub fn expand_on_node(&self, id: &str) -> Outcome<()> {
        let volume_path = format!("/run/pod/{id}");
        let call = NodeExpandVolumeRequest { volume_id: id.into(), volume_path, ..Default::default() };
        self.on_node(async |mut it| it.node_expand_volume(call).await).map(drop)
    }

    pub fn stage(&self, id: &str, format: &str) -> Outcome<()> {
        let staging_target_path = format!("/run/stage/{id}");
        std::fs::create_dir_all(self.node.path(&staging_target_path)).unwrap();
        let volume_id = id.into();
        let volume_capability = capability(format);
        let call = NodeStageVolumeRequest { volume_id, staging_target_path, volume_capability, ..Default::default() };
        self.on_node(async |mut it| it.node_stage_volume(call).await).map(drop)
    }

    pub fn publish(&self, id: &str, format: &str, target: &str, readonly: bool) -> Outcome<()> {
        self.publish_with(NodePublishVolumeRequest {
            volume_id: id.into(),
            staging_target_path: format!("/run/stage/{id}"),
            target_path: format!("/run/pod/{target}"),
            volume_capability: capability(format),
            readonly,
            ..Default::default()
        })
    }

    pub fn publish_with(&self, call: NodePublishVolumeRequest) -> Outcome<()> {
        std::fs::create_dir_all(self.node.path("/run/pod")).unwrap();
        self.on_node(async |mut it| it.node_publish_volume(call).await).map(drop)
    }

    pub fn unpublish(&self, id: &str, target: &str) -> Outcome<()> {
        let call = NodeUnpublishVolumeRequest { volume_id: id.into(), target_path: format!("/run/pod/{target}") };
        self.on_node(async |mut it| it.node_unpublish_volume(call).await).map(drop)
    }

    pub fn unstage(&self, id: &str) -> Outcome<()> {
        let call = NodeUnstageVolumeRequest { volume_id: id.into(), staging_target_path: format!("/run/stage/{id}") };
        self.on_node(async |mut it| it.node_unstage_volume(call).await).map(drop)
    }

    /// Brings a volume to `/run/pod/ID`.
    #[track_caller]
    pub fn mount(&self, id: &str, format: &str) {
        self.stage(id, format).unwrap();
        self.publish(id, format, id, false).unwrap();
    }

    #[track_caller]
    pub fn unmount(&self, id: &str) {
        self.unpublish(id, id).unwrap();
        self.unstage(id).unwrap();
        until("the device to go", || self.devices().iter().all(|it| !it.contains(&format!("/{id}/"))));
    }

    /// The bytes of the volume at `/run/pod/ID`.
    pub fn usage(&self, id: &str) -> VolumeUsage {
        let volume_path = format!("/run/pod/{id}");
        let call = NodeGetVolumeStatsRequest { volume_id: id.into(), volume_path, ..Default::default() };
        self.on_node(async |mut it| it.node_get_volume_stats(call).await).unwrap().usage[0]
    }

    /// The file of each loop device of this node's pool.
    pub fn devices(&self) -> Vec<String> {
        self.node.sh(&each_device("BACK-FILE")).lines().map(String::from).collect()
    }
}

/// losetup compares device and inode, so the pools of other nodes and runs do not match.
fn each_device(column: &str) -> String {
    format!("find {POOL} -name image -exec losetup --noheadings --output {column} --associated {{}} ';'")
}

/// A frozen filesystem and a block volume's device would both outlast the node.
impl Drop for Rig {
    fn drop(&mut self) {
        self.kill();
        self.node.run(&format!(
            "for point in /run/stage/*; do ! mountpoint -q $point || fsfreeze --unfreeze $point || true; done
             {} | xargs -r losetup --detach",
            each_device("NAME")
        ));
    }
}
