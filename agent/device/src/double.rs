//! A device plugin for tests, which can be made to hang, fail and change its list.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::{self, BoxStream};
use holdfast_proto::device::device_plugin_server::{DevicePlugin, DevicePluginServer};
use holdfast_proto::device::*;
use tokio::sync::watch;
use tonic::transport::Server;
use tonic::{Request, Response, Status};

type Answer<T> = Result<Response<T>, Status>;

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Mood {
    #[default]
    Willing,
    Hung,
    Failing,
}

/// Prefers its last devices, and wants PreStartContainer.
#[derive(Default)]
pub struct Double {
    /// One letter for each device, a capital for an unhealthy one. `None` ends the stream.
    pub list: watch::Sender<Option<&'static str>>,
    /// How Allocate behaves.
    pub mood: watch::Sender<Mood>,
    calls: Mutex<Vec<String>>,
}

impl Double {
    pub fn serve(socket: &Path, list: &'static str) -> Arc<Self> {
        let double = Arc::new(Self::default());
        double.list.send_replace(Some(list));
        let service = DevicePluginServer::from_arc(double.clone());
        tokio::spawn(Server::builder().serve_with_incoming(service, holdfast_host::grpc::listen(socket)));
        double
    }

    pub fn calls(&self) -> Vec<String> {
        self.calls.lock().unwrap().clone()
    }
}

/// Waits for something that no channel announces.
pub async fn until(what: &str, mut holds: impl FnMut() -> bool) {
    let wait = async {
        while !holds() {
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(60), wait).await.expect(what);
}

#[tonic::async_trait]
impl DevicePlugin for Double {
    type ListAndWatchStream = BoxStream<'static, Result<ListAndWatchResponse, Status>>;

    async fn get_device_plugin_options(&self, _: Request<Empty>) -> Answer<DevicePluginOptions> {
        Ok(Response::new(DevicePluginOptions { pre_start_required: true, get_preferred_allocation_available: true }))
    }

    async fn list_and_watch(&self, _: Request<Empty>) -> Answer<Self::ListAndWatchStream> {
        let mut lists = self.list.subscribe();
        lists.mark_changed();
        let device = |letter: char| Device {
            id: letter.to_ascii_lowercase().into(),
            health: if letter.is_lowercase() { "Healthy" } else { "Unhealthy" }.into(),
            topology: None,
        };
        let lists = stream::unfold(lists, move |mut lists| async move {
            lists.changed().await.ok()?;
            let devices = (*lists.borrow_and_update())?.chars().map(device).collect();
            Some((Ok(ListAndWatchResponse { devices }), lists))
        });
        Ok(Response::new(lists.boxed()))
    }

    async fn get_preferred_allocation(
        &self,
        request: Request<PreferredAllocationRequest>,
    ) -> Answer<PreferredAllocationResponse> {
        let asked = request.into_inner().container_requests.remove(0);
        let device_i_ds = asked.available_device_i_ds.into_iter().rev().take(asked.allocation_size as usize).collect();
        let container_responses = vec![ContainerPreferredAllocationResponse { device_i_ds }];
        Ok(Response::new(PreferredAllocationResponse { container_responses }))
    }

    async fn allocate(&self, request: Request<AllocateRequest>) -> Answer<AllocateResponse> {
        let ids = request.into_inner().container_requests[0].devices_ids.concat();
        self.calls.lock().unwrap().push(format!("Allocate {ids}"));
        if *self.mood.subscribe().wait_for(|mood| *mood != Mood::Hung).await.unwrap() == Mood::Failing {
            return Err(Status::internal("the device is jammed"));
        }
        let answer = ContainerAllocateResponse {
            envs: BTreeMap::from([("IDS".into(), ids.clone())]),
            annotations: BTreeMap::from([("list".into(), self.list.borrow().unwrap_or_default().into())]),
            mounts: vec![Mount { container_path: "/lib".into(), host_path: format!("/opt/{ids}"), read_only: true }],
            devices: vec![DeviceSpec {
                container_path: format!("/dev/{ids}"),
                host_path: "/dev/null".into(),
                permissions: "rw".into(),
            }],
            cdi_devices: vec![CdiDevice { name: "a.example/kind=all".into() }],
        };
        Ok(Response::new(AllocateResponse { container_responses: vec![answer] }))
    }

    async fn pre_start_container(
        &self,
        request: Request<PreStartContainerRequest>,
    ) -> Answer<PreStartContainerResponse> {
        self.calls.lock().unwrap().push(format!("PreStart {}", request.into_inner().devices_ids.concat()));
        Ok(Response::new(PreStartContainerResponse {}))
    }
}
