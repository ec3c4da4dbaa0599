//! `pod-resources/kubelet.sock`, which tells which container holds which devices, CPUs and memory.

use std::collections::BTreeMap;
use std::sync::Arc;

use holdfast_core::device::Assignment;
use holdfast_core::dra;
use holdfast_core::model::{Container, Pod};
use holdfast_core::policy::ids::Ids;
use holdfast_core::policy::{Block, Policy};
use holdfast_host::grpc;
use holdfast_proto::pod_resources::pod_resources_lister_server::{PodResourcesLister, PodResourcesListerServer};
use holdfast_proto::pod_resources::{
    AllocatableResourcesRequest, AllocatableResourcesResponse, CdiDevice, ClaimResource, ContainerDevices,
    ContainerMemory, ContainerResources, DynamicResource, GetPodResourcesRequest, GetPodResourcesResponse,
    ListPodResourcesRequest, ListPodResourcesResponse, NumaNode, PodResources, TopologyInfo,
};
use tonic::transport::Server;
use tonic::{Request, Response, Status};

use super::Stats;
use super::counters::{self, Lookup};

pub fn serve(stats: &Arc<Stats>) {
    let incoming = grpc::listen(&stats.layout.root.join("pod-resources/kubelet.sock"));
    let service = PodResourcesListerServer::new(Lister(stats.clone()));
    tokio::spawn(async move {
        if let Err(error) = Server::builder().serve_with_incoming(service, incoming).await {
            tracing::error!("the pod-resources socket is no longer served: {error}");
        }
    });
}

struct Lister(Arc<Stats>);

/// One entry for each device, so that each has its own NUMA nodes.
fn devices(resource: &str, all: &BTreeMap<String, Vec<i64>>) -> Vec<ContainerDevices> {
    let device = |(id, nodes): (&String, &Vec<i64>)| {
        let nodes: Vec<NumaNode> = nodes.iter().filter(|id| **id >= 0).map(|id| NumaNode { id: *id }).collect();
        let topology = (!nodes.is_empty()).then_some(TopologyInfo { nodes });
        ContainerDevices { resource_name: resource.into(), device_ids: vec![id.clone()], topology }
    };
    all.iter().map(device).collect()
}

fn cpu_ids(cpus: Option<Ids>) -> Vec<i64> {
    cpus.into_iter().flatten().map(i64::from).collect()
}

fn memory(blocks: Option<Vec<Block>>) -> Vec<ContainerMemory> {
    let entry = |Block { nodes, kind, size }| {
        let nodes = nodes.into_iter().map(|id| NumaNode { id: id.into() }).collect();
        ContainerMemory { memory_type: kind, size, topology: Some(TopologyInfo { nodes }) }
    };
    blocks.into_iter().flatten().map(entry).collect()
}

fn dynamic((claim, devices): (&dra::Claim, Vec<(&str, &dra::Device)>)) -> DynamicResource {
    let device = |(driver, it): (&str, &dra::Device)| ClaimResource {
        cdi_devices: it.cdi.iter().flatten().map(|name| CdiDevice { name: name.clone() }).collect(),
        driver_name: driver.into(),
        pool_name: it.pool_name.clone(),
        device_name: it.device_name.clone(),
    };
    let claim_name = claim.claim_name.clone();
    let claim_namespace = claim.namespace.clone();
    DynamicResource { claim_name, claim_namespace, claim_resources: devices.into_iter().map(device).collect() }
}

/// An init container that ends has handed its share on, so it is not listed.
fn describe(stats: &Stats, pod: &Pod, assignments: &[Assignment]) -> PodResources {
    let mut held = stats.policies.holding(pod.uid());
    let claims = stats.claims.of_pod(pod.uid());
    let container = |container: &Container| {
        let own = assignments.iter().filter(|it| it.pod == pod.uid().as_str() && it.container == container.name);
        let devices = own.flat_map(|it| devices(&it.resource, &it.devices)).collect();
        let cpu_ids = cpu_ids(held.cpus.remove(&container.name));
        let memory = memory(held.memory.remove(&container.name));
        let dynamic_resources = dra::of_container(pod, container, &claims).into_iter().map(dynamic).collect();
        ContainerResources { name: container.name.clone(), devices, cpu_ids, memory, dynamic_resources }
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
        self.0.pods.all().into_iter().filter(|it| it.active).map(|it| it.pod)
    }
}

#[tonic::async_trait]
impl PodResourcesLister for Lister {
    async fn list(&self, _: Request<ListPodResourcesRequest>) -> Result<Response<ListPodResourcesResponse>, Status> {
        counters::lookup(Lookup::List);
        let assignments = self.0.devices.assignments();
        Ok(ListPodResourcesResponse {
            pod_resources: self.pods().map(|it| describe(&self.0, &it, &assignments)).collect(),
        }
        .into())
    }

    async fn get(&self, request: Request<GetPodResourcesRequest>) -> Result<Response<GetPodResourcesResponse>, Status> {
        counters::lookup(Lookup::Get);
        let GetPodResourcesRequest { pod_name: name, pod_namespace: namespace } = request.into_inner();
        let pod = self.pods().find(|it| it.metadata.name == name && it.metadata.namespace == namespace);
        let pod = pod.ok_or_else(|| Status::not_found(format!("pod {name} in namespace {namespace} not found")))?;
        Ok(GetPodResourcesResponse { pod_resources: Some(describe(&self.0, &pod, &self.0.devices.assignments())) }
            .into())
    }

    async fn get_allocatable_resources(
        &self,
        _: Request<AllocatableResourcesRequest>,
    ) -> Result<Response<AllocatableResourcesResponse>, Status> {
        counters::lookup(Lookup::Allocatable);
        let devices = self.0.devices.healthy().iter().flat_map(|(resource, all)| devices(resource, all)).collect();
        let policy = self.0.policies.policy();
        let cpu_ids = cpu_ids(policy.map(Policy::allocatable_cpus));
        let memory = memory(policy.map(Policy::allocatable_memory));
        Ok(AllocatableResourcesResponse { devices, cpu_ids, memory }.into())
    }
}
