//! The calls to one device plugin.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use holdfast_core::blocker::{Blocker, Shortfall};
use holdfast_core::device::{Device, Inventory, Offer};
use holdfast_host::grpc::{self, ask, once_listening};
use holdfast_proto::device::device_plugin_client::DevicePluginClient;
use holdfast_proto::device::{self as api, DevicePluginOptions, Empty};
use prost::Message;
use tokio::task::spawn_blocking;
use tonic::transport::Channel;

use super::Devices;
use super::ledger::Ledger;
use crate::Error;

const QUESTION_LIMIT: Duration = Duration::from_secs(10);
/// Allocate may reset or program a device.
const ALLOCATE_LIMIT: Duration = Duration::from_secs(120);
/// The device plugin API promises plugins this long.
const PRE_START_LIMIT: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub struct Plugin {
    resource: Arc<str>,
    client: DevicePluginClient<Channel>,
    options: DevicePluginOptions,
}

impl Devices {
    /// Greets the plugin at `socket`. Its devices count while the returned future is polled, which
    /// ends, with the reason, when the plugin leaves. Dropping it disconnects the plugin.
    pub(crate) async fn connect(
        &self,
        resource: &str,
        socket: &Path,
    ) -> Result<impl Future<Output = String> + Send + use<>, Error> {
        let serial = self.ledger.state().next_serial();
        let client = DevicePluginClient::new(grpc::channel(socket));
        let call = once_listening(|| async { client.clone().get_device_plugin_options(Empty {}).await });
        let options = ask("GetDevicePluginOptions", QUESTION_LIMIT, call).await;
        let options = options.map_err(Error::NoOptions)?;
        let plugin = Plugin { resource: resource.into(), client, options };
        let mut stream = Stream { ledger: self.ledger.clone(), plugin, serial };
        Ok(async move {
            match stream.follow().await {
                Ok(()) => "its list of devices ended".into(),
                Err(status) => format!("ListAndWatch failed: {}", grpc::cause(&status)),
            }
        })
    }
}

/// One ListAndWatch call. What it listed goes when it does.
struct Stream {
    ledger: Arc<Ledger>,
    plugin: Plugin,
    serial: u64,
}

impl Stream {
    async fn follow(&mut self) -> Result<(), tonic::Status> {
        let mut lists = self.plugin.client.list_and_watch(Empty {}).await?.into_inner();
        while let Some(list) = lists.message().await? {
            let entry = (self.plugin.clone(), inventory(list));
            if self.ledger.edit_streams(&self.plugin.resource, |streams| drop(streams.insert(self.serial, entry))) {
                let ledger = self.ledger.clone();
                let _ = spawn_blocking(move || ledger.save(|_| {})).await;
            }
        }
        Ok(())
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // A plugin that never listed anything leaves its resource known, with no devices.
        self.ledger.edit_streams(&self.plugin.resource, |streams| drop(streams.remove(&self.serial)));
        self.ledger.expire_later();
    }
}

fn inventory(list: api::ListAndWatchResponse) -> Inventory {
    let device = |listed: api::Device| {
        let numa_nodes = listed.topology.iter().flat_map(|topology| &topology.nodes).map(|node| node.id).collect();
        (listed.id, Device { healthy: listed.health == "Healthy", numa_nodes })
    };
    list.devices.into_iter().map(device).collect()
}

impl Plugin {
    /// The devices that the plugin would rather give, if it cares and there is a choice.
    pub async fn preferred(mut self, offer: &Offer) -> Result<Vec<String>, Blocker> {
        if !self.options.get_preferred_allocation_available || offer.reused.len() == offer.count {
            return Ok(Vec::new());
        }
        let container_requests = vec![api::ContainerPreferredAllocationRequest {
            available_device_i_ds: offer.reused.iter().chain(&offer.free).cloned().collect(),
            must_include_device_i_ds: offer.reused.clone(),
            allocation_size: offer.count.try_into().unwrap_or(i32::MAX),
        }];
        let call = self.client.get_preferred_allocation(api::PreferredAllocationRequest { container_requests });
        let answer = ask("GetPreferredAllocation", QUESTION_LIMIT, call).await.map_err(|cause| self.blame(cause))?;
        Ok(answer.container_responses.into_iter().next().unwrap_or_default().device_i_ds)
    }

    /// Has the devices made ready for one container, and returns the encoded answer.
    pub async fn allocate(mut self, devices_ids: Vec<String>) -> Result<Vec<u8>, Blocker> {
        let container_requests = vec![api::ContainerAllocateRequest { devices_ids }];
        let call = self.client.allocate(api::AllocateRequest { container_requests });
        let answer = ask("Allocate", ALLOCATE_LIMIT, call).await.map_err(|cause| self.blame(cause))?;
        let first =
            answer.container_responses.first().ok_or_else(|| self.blame("Allocate answered for no container"))?;
        Ok(first.encode_to_vec())
    }

    pub async fn pre_start(mut self, devices_ids: Vec<String>) -> Result<(), Blocker> {
        if self.options.pre_start_required {
            let call = self.client.pre_start_container(api::PreStartContainerRequest { devices_ids });
            ask("PreStartContainer", PRE_START_LIMIT, call).await.map_err(|cause| self.blame(cause))?;
        }
        Ok(())
    }

    fn blame(&self, cause: impl std::fmt::Display) -> Blocker {
        Blocker::Device(self.resource.to_string(), Shortfall::PluginFailed(cause.to_string()))
    }
}
