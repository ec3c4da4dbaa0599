//! `pod-resources/kubelet.sock`, which tells which container holds which device.

use std::collections::BTreeMap;
use std::sync::Arc;

use holdfast_core::device::Assignment;
use holdfast_core::model::{Container, Pod};
use holdfast_proto::pod_resources::pod_resources_lister_server::{PodResourcesLister, PodResourcesListerServer};
use holdfast_proto::pod_resources::{
    AllocatableResourcesRequest, AllocatableResourcesResponse, ContainerDevices, ContainerResources,
    GetPodResourcesRequest, GetPodResourcesResponse, ListPodResourcesRequest, ListPodResourcesResponse, NumaNode,
    PodResources, TopologyInfo,
};
use tonic::transport::Server;
use tonic::{Request, Response, Status};

use super::counters::{self, Lookup};
use crate::agent::Agent;
use crate::grpc;

pub fn serve(agent: &Arc<Agent>) {
    let incoming = grpc::listen(&agent.layout.root.join("pod-resources/kubelet.sock"));
    let service = PodResourcesListerServer::new(Lister(agent.clone()));
    tokio::spawn(async move {
        if let Err(error) = Server::builder().serve_with_incoming(service, incoming).await {
            tracing::error!("the pod-resources socket is no longer served: {error}");
        }
    });
}

struct Lister(Arc<Agent>);

/// One entry for each device, so that each has its own NUMA nodes.
fn devices(resource: &str, all: &BTreeMap<String, Vec<i64>>) -> Vec<ContainerDevices> {
    let device = |(id, nodes): (&String, &Vec<i64>)| {
        let nodes: Vec<NumaNode> = nodes.iter().filter(|id| **id >= 0).map(|id| NumaNode { id: *id }).collect();
        let topology = (!nodes.is_empty()).then_some(TopologyInfo { nodes });
        ContainerDevices { resource_name: resource.into(), device_ids: vec![id.clone()], topology }
    };
    all.iter().map(device).collect()
}

/// An init container that ends has handed its devices on, so it is not listed.
fn describe(pod: &Pod, assignments: &[Assignment]) -> PodResources {
    let container = |container: &Container| {
        let own = assignments.iter().filter(|it| it.pod == pod.uid().as_str() && it.container == container.name);
        let devices = own.flat_map(|it| devices(&it.resource, &it.devices)).collect();
        ContainerResources { name: container.name.clone(), devices, ..Default::default() }
    };
    let meta = &pod.metadata;
    PodResources {
        name: meta.name.clone(),
        namespace: meta.namespace.clone(),
        containers: pod.serving_containers().map(container).collect(),
    }
}

impl Lister {
    fn pods(&self) -> impl Iterator<Item = Arc<Pod>> {
        self.0.board.all().into_iter().filter(|it| it.active).map(|it| it.pod)
    }
}

#[tonic::async_trait]
impl PodResourcesLister for Lister {
    async fn list(&self, _: Request<ListPodResourcesRequest>) -> Result<Response<ListPodResourcesResponse>, Status> {
        counters::lookup(Lookup::List);
        let assignments = self.0.devices.assignments();
        Ok(ListPodResourcesResponse { pod_resources: self.pods().map(|it| describe(&it, &assignments)).collect() }
            .into())
    }

    async fn get(&self, request: Request<GetPodResourcesRequest>) -> Result<Response<GetPodResourcesResponse>, Status> {
        counters::lookup(Lookup::Get);
        let GetPodResourcesRequest { pod_name: name, pod_namespace: namespace } = request.into_inner();
        let pod = self.pods().find(|it| it.metadata.name == name && it.metadata.namespace == namespace);
        let pod = pod.ok_or_else(|| Status::not_found(format!("pod {name} in namespace {namespace} not found")))?;
        Ok(GetPodResourcesResponse { pod_resources: Some(describe(&pod, &self.0.devices.assignments())) }.into())
    }

    async fn get_allocatable_resources(
        &self,
        _: Request<AllocatableResourcesRequest>,
    ) -> Result<Response<AllocatableResourcesResponse>, Status> {
        counters::lookup(Lookup::Allocatable);
        let devices = self.0.devices.healthy().iter().flat_map(|(resource, all)| devices(resource, all)).collect();
        Ok(AllocatableResourcesResponse { devices, ..Default::default() }.into())
    }
}
