//! A device plugin.

use std::pin::Pin;
use std::sync::Arc;

use futures_util::{Stream, stream};
use holdfast_proto::device::device_plugin_server::{self, DevicePluginServer};
use holdfast_proto::device::registration_client::RegistrationClient;
use holdfast_proto::device::*;
use holdfast_proto::registration::PluginInfo;
use serde_json::json;
use tokio::sync::watch;
use tonic::service::Routes;
use tonic::{Code, Request, Response, Status};

use super::server::Server;
use super::{Registrar, Script};
use crate::node::Node;
use crate::shell::find;
use crate::{block_on, dial};

const FOLDER: &str = "/var/lib/kubelet/device-plugins";

type Answer<T> = Result<Response<T>, Status>;

/// What a plugin has and does.
#[derive(Clone, Default)]
pub struct Offer {
    /// The ids of its devices, all healthy at first.
    pub devices: Vec<&'static str>,
    /// Where there are any, it offers GetPreferredAllocation and prefers the first of these that are free.
    pub preferred: Vec<&'static str>,
    pub pre_start: bool,
    /// Its answer to Allocate, to which it adds the ids, sorted, as the variable `DEVICES`.
    pub grant: ContainerAllocateResponse,
}

impl Offer {
    /// These devices and nothing else.
    pub fn of(devices: &[&'static str]) -> Self {
        Self { devices: devices.into(), ..Self::default() }
    }

    fn options(&self) -> DevicePluginOptions {
        DevicePluginOptions {
            pre_start_required: self.pre_start,
            get_preferred_allocation_available: !self.preferred.is_empty(),
        }
    }
}

/// It does not notice an agent's restart by itself: start another, as a real one would.
pub struct DevicePlugin {
    pub resource: String,
    pub script: Script,
    node: Arc<Node>,
    options: DevicePluginOptions,
    devices: watch::Sender<Vec<Device>>,
    _server: Server,
}

impl DevicePlugin {
    /// Listens in `device-plugins/`. No agent knows of it until it registers.
    pub fn start(node: &Arc<Node>, resource: &str, offer: Offer) -> Self {
        let healthy = |id: &&str| Device { id: (*id).into(), health: "Healthy".into(), topology: None };
        let devices = watch::Sender::new(offer.devices.iter().map(healthy).collect());
        let script = Script::default();
        let options = offer.options();
        let service = Service { offer, devices: devices.subscribe(), script: script.clone() };
        let socket = node.path(&format!("{FOLDER}/{}", socket_name(resource)));
        let _server = Server::unix(socket, Routes::new(DevicePluginServer::new(service)));
        Self { resource: resource.into(), script, node: node.clone(), options, devices, _server }
    }

    /// Calls Register on `kubelet.sock` with this version of the API, once the socket answers.
    pub fn register(&self, version: &str) -> Result<(), Status> {
        let request = RegisterRequest {
            version: version.into(),
            endpoint: socket_name(&self.resource),
            resource_name: self.resource.clone(),
            options: Some(self.options),
        };
        let socket = self.node.path(&format!("{FOLDER}/kubelet.sock"));
        find("kubelet.sock to answer", || {
            let call = async { RegistrationClient::new(dial(&socket).await?).register(request.clone()).await };
            Some(block_on(call).map(drop)).filter(|answer| !matches!(answer, Err(no) if no.code() == Code::Unavailable))
        })
    }

    /// Registers through `plugins_registry/` instead.
    pub fn register_through_folder(&self) -> Registrar {
        let socket = socket_name(&self.resource);
        let info = PluginInfo {
            r#type: "DevicePlugin".into(),
            name: self.resource.clone(),
            endpoint: format!("{FOLDER}/{socket}"),
            supported_versions: vec!["v1beta1".into()],
        };
        Registrar::start(&self.node, &socket, info, Script::default())
    }

    /// Says which NUMA node a device is on.
    pub fn set_numa_node(&self, id: &str, node: i64) {
        let topology = Some(TopologyInfo { nodes: vec![NumaNode { id: node }] });
        self.devices
            .send_modify(|all| all.iter_mut().filter(|it| it.id == id).for_each(|it| it.topology = topology.clone()));
    }

    /// Changes a device's health, and tells whoever watches.
    pub fn set_healthy(&self, id: &str, healthy: bool) {
        self.devices.send_modify(|devices| {
            let device = devices.iter_mut().find(|device| device.id == id).expect("a device of this plugin");
            device.health = if healthy { "Healthy" } else { "Unhealthy" }.into();
        });
    }
}

fn socket_name(resource: &str) -> String {
    format!("{}.sock", resource.replace('/', "-"))
}

struct Service {
    offer: Offer,
    devices: watch::Receiver<Vec<Device>>,
    script: Script,
}

#[tonic::async_trait]
impl device_plugin_server::DevicePlugin for Service {
    type ListAndWatchStream = Pin<Box<dyn Stream<Item = Result<ListAndWatchResponse, Status>> + Send>>;

    async fn get_device_plugin_options(&self, _: Request<Empty>) -> Answer<DevicePluginOptions> {
        self.script.arrive("GetDevicePluginOptions", json!({})).await?;
        Ok(self.offer.options().into())
    }

    async fn list_and_watch(&self, _: Request<Empty>) -> Answer<Self::ListAndWatchStream> {
        self.script.arrive("ListAndWatch", json!({})).await?;
        let mut changes = self.devices.clone();
        changes.mark_changed();
        Ok(Response::new(Box::pin(stream::unfold(changes, async |mut changes| {
            changes.changed().await.ok()?;
            let devices = changes.borrow_and_update().clone();
            Some((Ok(ListAndWatchResponse { devices }), changes))
        }))))
    }

    async fn get_preferred_allocation(
        &self,
        request: Request<PreferredAllocationRequest>,
    ) -> Answer<PreferredAllocationResponse> {
        let mut container_responses = Vec::new();
        for wish in request.into_inner().container_requests {
            let mut free = wish.available_device_i_ds;
            free.sort();
            self.script.arrive("GetPreferredAllocation", json!({"free": free, "size": wish.allocation_size})).await?;
            let liked = self.offer.preferred.iter().map(|id| id.to_string()).filter(|id| free.contains(id));
            let device_i_ds = liked.take(wish.allocation_size as usize).collect();
            container_responses.push(ContainerPreferredAllocationResponse { device_i_ds });
        }
        Ok(PreferredAllocationResponse { container_responses }.into())
    }

    async fn allocate(&self, request: Request<AllocateRequest>) -> Answer<AllocateResponse> {
        let mut container_responses = Vec::new();
        for ContainerAllocateRequest { mut devices_ids } in request.into_inner().container_requests {
            devices_ids.sort();
            self.script.arrive("Allocate", json!(devices_ids)).await?;
            let mut grant = self.offer.grant.clone();
            grant.envs.insert("DEVICES".into(), devices_ids.join(","));
            container_responses.push(grant);
        }
        Ok(AllocateResponse { container_responses }.into())
    }

    async fn pre_start_container(
        &self,
        request: Request<PreStartContainerRequest>,
    ) -> Answer<PreStartContainerResponse> {
        self.script.arrive("PreStartContainer", json!(request.into_inner().devices_ids)).await?;
        Ok(PreStartContainerResponse {}.into())
    }
}
