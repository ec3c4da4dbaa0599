//! A CSI node driver whose volumes are folders on the node's disk, really mounted.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};

use holdfast_proto::csi::controller_server::ControllerServer;
use holdfast_proto::csi::identity_server::{Identity, IdentityServer};
use holdfast_proto::csi::node_server::{self, NodeServer};
use holdfast_proto::csi::node_service_capability::{Rpc, Type, rpc};
use holdfast_proto::csi::volume_capability::AccessType;
use holdfast_proto::csi::*;
use holdfast_proto::registration::PluginInfo;
use serde_json::{Value, json};
use tonic::service::Routes;
use tonic::{Request, Response, Status};

use super::csi_controller::Attacher;
use super::server::Server;
use super::{Registrar, Script};
use crate::node::{Node, Process};
use crate::objects::merge;
use crate::parts::tool;
use crate::scope::Scope;
use crate::shell::quote;

type Answer<T> = Result<Response<T>, Status>;

/// Whether a driver has `STAGE_UNSTAGE_VOLUME`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Staging {
    Stages,
    PublishesOnly,
}

/// Its node id is `id-of-NODE`, and its topology is `NAME/shelf=top`.
pub struct CsiDriver {
    pub name: String,
    pub script: Script,
    /// How many volumes it says that the node can have.
    pub limit: Arc<AtomicI64>,
    node: Arc<Node>,
    _server: Server,
}

impl CsiDriver {
    /// Listens on the driver's own socket. No agent knows of it until it has a registrar.
    pub fn start(node: &Arc<Node>, name: &str, staging: Staging) -> Self {
        let script = Script::default();
        let limit = Arc::new(AtomicI64::new(7));
        let service =
            Service { node: node.clone(), name: name.into(), staging, script: script.clone(), limit: limit.clone() };
        let routes = Routes::new(IdentityServer::new(service.clone())).add_service(NodeServer::new(service));
        let routes = routes.add_service(ControllerServer::new(Attacher(script.clone())));
        Self {
            _server: Server::unix(node.path(&endpoint(name)), routes),
            name: name.into(),
            script,
            limit,
            node: node.clone(),
        }
    }

    /// What a registrar says of this driver.
    pub fn info(&self) -> PluginInfo {
        let name = self.name.clone();
        let supported_versions = vec!["1.0.0".into()];
        PluginInfo { r#type: "CSIPlugin".into(), endpoint: endpoint(&name), name, supported_versions }
    }

    /// Starts a double as its registrar.
    pub fn register(&self) -> Registrar {
        Registrar::start(&self.node, &format!("{}-reg.sock", self.name), self.info(), Script::default())
    }

    /// Starts upstream's node-driver-registrar as its registrar.
    pub fn register_with_upstream(&self) -> Process {
        let program = tool("bin/csi-node-driver-registrar");
        let socket = endpoint(&self.name);
        self.node.sh("mkdir -p /var/lib/kubelet/plugins_registry");
        let arguments = [
            &*program.to_string_lossy(),
            &format!("--csi-address={socket}"),
            &format!("--kubelet-registration-path={socket}"),
            "--plugin-registration-path=/var/lib/kubelet/plugins_registry",
            "--timeout=30s",
        ];
        self.node.spawn("registrar", &arguments)
    }

    /// Creates the CSIDriver object. Unless `spec` says otherwise, it needs no attachment.
    pub fn declare(&self, t: &Scope, spec: Value) {
        let spec = merge(json!({"attachRequired": false}), spec);
        let metadata = json!({"name": self.name});
        t.api().create(
            &json!({"apiVersion": "storage.k8s.io/v1", "kind": "CSIDriver", "metadata": metadata, "spec": spec}),
        );
    }

    /// Creates a volume, with further fields of its spec, and a bound claim. The claim and the handle are `name`.
    /// Returns the entry for a pod's `volumes`.
    pub fn claim(&self, t: &Scope, name: &str, spec: Value) -> Value {
        let volume = format!("{}-{name}", t.namespace());
        let mut terms = json!({"accessModes": ["ReadWriteOnce"], "storageClassName": ""});
        let own = json!({"capacity": {"storage": "1Gi"}, "csi": {"driver": self.name, "volumeHandle": name}});
        let spec = merge(merge(terms.clone(), own), spec);
        let object =
            json!({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": volume}, "spec": spec});
        // A claim that the controller sees before its volume waits for the next resync.
        t.await_that(&t.api().create(&object), "seen", |it| it["status"]["phase"] != "Pending");
        terms["accessModes"] = spec["accessModes"].clone();
        let spec = merge(terms, json!({"volumeName": volume, "resources": {"requests": {"storage": "1Gi"}}}));
        let claim =
            json!({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": name}, "spec": spec});
        t.await_phase(&t.create(claim), "Bound");
        json!({"name": name, "persistentVolumeClaim": {"claimName": name}})
    }

    /// The node's folder that holds a volume's data.
    pub fn data(&self, handle: &str) -> String {
        data(&self.name, handle)
    }
}

fn endpoint(driver: &str) -> String {
    format!("/var/lib/kubelet/plugins/{driver}/csi.sock")
}

fn data(driver: &str, handle: &str) -> String {
    format!("/var/lib/volumes/{driver}/{handle}")
}

#[derive(Clone)]
struct Service {
    limit: Arc<AtomicI64>,
    node: Arc<Node>,
    name: String,
    staging: Staging,
    script: Script,
}

impl Service {
    fn perform<T: Default>(&self, script: &str) -> Answer<T> {
        let done = tokio::task::block_in_place(|| self.node.run(script));
        if done.code == Some(0) {
            Ok(T::default().into())
        } else {
            Err(Status::internal(format!("{script}: {done:?}")))
        }
    }
}

fn describe(capability: Option<VolumeCapability>) -> Value {
    let capability = capability.unwrap_or_default();
    let mode = capability.access_mode.map(|access| access.mode().as_str_name());
    match capability.access_type {
        Some(AccessType::Mount(mount)) => json!({"mode": mode, "fsType": mount.fs_type, "flags": mount.mount_flags}),
        other => json!({"mode": mode, "block": other.is_some()}),
    }
}

#[tonic::async_trait]
impl node_server::Node for Service {
    async fn node_get_info(&self, _: Request<NodeGetInfoRequest>) -> Answer<NodeGetInfoResponse> {
        self.script.arrive("NodeGetInfo", json!({})).await?;
        let accessible_topology = Some(Topology { segments: [(format!("{}/shelf", self.name), "top".into())].into() });
        let node_id = format!("id-of-{}", self.node.name);
        Ok(NodeGetInfoResponse {
            node_id,
            max_volumes_per_node: self.limit.load(Ordering::Relaxed),
            accessible_topology,
        }
        .into())
    }

    async fn node_get_capabilities(
        &self,
        _: Request<NodeGetCapabilitiesRequest>,
    ) -> Answer<NodeGetCapabilitiesResponse> {
        self.script.arrive("NodeGetCapabilities", json!({})).await?;
        let able = |to: rpc::Type| NodeServiceCapability { r#type: Some(Type::Rpc(Rpc { r#type: to.into() })) };
        let stages = (self.staging == Staging::Stages).then_some(rpc::Type::StageUnstageVolume);
        let capabilities =
            stages.into_iter().chain([rpc::Type::GetVolumeStats, rpc::Type::ExpandVolume]).map(able).collect();
        Ok(NodeGetCapabilitiesResponse { capabilities }.into())
    }

    async fn node_stage_volume(&self, request: Request<NodeStageVolumeRequest>) -> Answer<NodeStageVolumeResponse> {
        let call = request.into_inner();
        let record = json!({
            "volume": call.volume_id, "staging": call.staging_target_path, "secrets": call.secrets,
            "publishContext": call.publish_context, "context": call.volume_context,
            "capability": describe(call.volume_capability),
        });
        self.script.arrive("NodeStageVolume", record).await?;
        let source = quote(data(&self.name, &call.volume_id));
        let target = quote(call.staging_target_path);
        // CSI has the caller make the staging folder, so a missing one is an error here.
        self.perform(&format!("mkdir -p {source}; mountpoint -q {target} || mount --bind {source} {target}"))
    }

    async fn node_publish_volume(
        &self,
        request: Request<NodePublishVolumeRequest>,
    ) -> Answer<NodePublishVolumeResponse> {
        let call = request.into_inner();
        let record = json!({
            "volume": call.volume_id, "staging": call.staging_target_path, "target": call.target_path,
            "secrets": call.secrets, "publishContext": call.publish_context, "context": call.volume_context,
            "readOnly": call.readonly, "capability": describe(call.volume_capability),
        });
        self.script.arrive("NodePublishVolume", record).await?;
        let is_inline = call.volume_context.get("csi.storage.k8s.io/ephemeral").is_some_and(|it| it == "true");
        let (check, source) = match self.staging {
            Staging::Stages if !is_inline => ("mountpoint", quote(call.staging_target_path)),
            _ => ("mkdir -p", quote(data(&self.name, &call.volume_id))),
        };
        let target = quote(call.target_path);
        let mode = if call.readonly { "ro" } else { "rw" };
        // The caller makes the target's parent, and the driver the target.
        self.perform(&format!(
            "{check} {source}; [ -d {target} ] || mkdir {target}
             mountpoint -q {target} || mount -o bind,{mode} {source} {target}"
        ))
    }

    async fn node_unpublish_volume(
        &self,
        request: Request<NodeUnpublishVolumeRequest>,
    ) -> Answer<NodeUnpublishVolumeResponse> {
        let call = request.into_inner();
        self.script
            .arrive("NodeUnpublishVolume", json!({"volume": call.volume_id, "target": call.target_path}))
            .await?;
        let target = quote(call.target_path);
        self.perform(&format!("! mountpoint -q {target} || umount {target}; [ ! -d {target} ] || rmdir {target}"))
    }

    async fn node_unstage_volume(
        &self,
        request: Request<NodeUnstageVolumeRequest>,
    ) -> Answer<NodeUnstageVolumeResponse> {
        let call = request.into_inner();
        let record = json!({"volume": call.volume_id, "staging": call.staging_target_path});
        self.script.arrive("NodeUnstageVolume", record).await?;
        self.perform(&format!("! mountpoint -q {0} || umount {0}", quote(call.staging_target_path)))
    }

    async fn node_get_volume_stats(
        &self,
        request: Request<NodeGetVolumeStatsRequest>,
    ) -> Answer<NodeGetVolumeStatsResponse> {
        let call = request.into_inner();
        self.script.arrive("NodeGetVolumeStats", json!({"volume": call.volume_id})).await?;
        // Each volume claims a size of 1 GB and 1000 inodes, of which its files are in use.
        let files = std::fs::read_dir(self.node.path(&call.volume_path))?.flatten();
        let sizes: Vec<i64> = files.map(|it| it.metadata().unwrap().len().cast_signed()).collect();
        let usage = |unit: volume_usage::Unit, total, used| VolumeUsage {
            unit: unit.into(),
            total,
            used,
            available: total - used,
        };
        let bytes = usage(volume_usage::Unit::Bytes, 1_000_000_000, sizes.iter().sum());
        let inodes = usage(volume_usage::Unit::Inodes, 1000, sizes.len() as i64);
        Ok(NodeGetVolumeStatsResponse { usage: vec![bytes, inodes], volume_condition: None }.into())
    }

    async fn node_expand_volume(&self, request: Request<NodeExpandVolumeRequest>) -> Answer<NodeExpandVolumeResponse> {
        let call = request.into_inner();
        let bytes = call.capacity_range.unwrap_or_default().required_bytes;
        let record =
            json!({"volume": call.volume_id, "bytes": bytes, "path": call.volume_path, "secrets": call.secrets});
        self.script.arrive("NodeExpandVolume", record).await?;
        Ok(NodeExpandVolumeResponse { capacity_bytes: bytes }.into())
    }
}

#[tonic::async_trait]
impl Identity for Service {
    async fn get_plugin_info(&self, _: Request<GetPluginInfoRequest>) -> Answer<GetPluginInfoResponse> {
        Ok(GetPluginInfoResponse { name: self.name.clone(), vendor_version: "1".into(), ..Default::default() }.into())
    }

    async fn get_plugin_capabilities(
        &self,
        _: Request<GetPluginCapabilitiesRequest>,
    ) -> Answer<GetPluginCapabilitiesResponse> {
        Ok(GetPluginCapabilitiesResponse::default().into())
    }

    async fn probe(&self, _: Request<ProbeRequest>) -> Answer<ProbeResponse> {
        Ok(ProbeResponse { ready: Some(true) }.into())
    }
}
