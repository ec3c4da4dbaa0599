//! The registered CSI drivers.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use holdfast_core::plugin::admit_node_info;
use holdfast_proto::csi::node_client::NodeClient;
use holdfast_proto::csi::node_service_capability::{self, rpc};
use holdfast_proto::csi::{NodeGetCapabilitiesRequest, NodeGetInfoRequest};
use tokio::sync::watch;
use tonic::transport::Channel;

use super::scan::Socket;
use crate::grpc::{self, ask, once_listening};

/// As long as the kubelet gives a driver, which may have to ask its cloud who the node is.
const CALL_LIMIT: Duration = Duration::from_secs(120);

/// A driver, and what it said of itself when it registered.
#[derive(Clone, Debug)]
pub struct CsiDriver {
    pub name: String,
    pub channel: Channel,
    pub node_id: String,
    /// Zero where the driver sets no limit.
    pub max_volumes: i64,
    pub topology: BTreeMap<String, String>,
    pub stages: bool,
    pub mount_group: bool,
    pub single_node_multi_writer: bool,
    pub volume_stats: bool,
}

/// The drivers by name.
pub type CsiDrivers = watch::Receiver<BTreeMap<String, CsiDriver>>;

pub async fn describe(name: &str, endpoint: &Path) -> Result<CsiDriver, String> {
    let channel = grpc::channel(endpoint);
    let mut client = NodeClient::new(channel.clone());
    let call = once_listening(|| async { client.clone().node_get_info(NodeGetInfoRequest {}).await });
    let info = ask("NodeGetInfo", CALL_LIMIT, call).await?;
    let topology = info.accessible_topology.unwrap_or_default().segments;
    admit_node_info(&info.node_id, &topology)?;
    let call = client.node_get_capabilities(NodeGetCapabilitiesRequest {});
    let offered = ask("NodeGetCapabilities", CALL_LIMIT, call).await?.capabilities;
    let offers = |wanted| {
        offered
            .iter()
            .filter_map(|one| one.r#type)
            .any(|node_service_capability::Type::Rpc(rpc)| rpc.r#type() == wanted)
    };
    Ok(CsiDriver {
        name: name.to_owned(),
        channel,
        node_id: info.node_id,
        max_volumes: info.max_volumes_per_node.clamp(0, i32::MAX.into()),
        topology,
        stages: offers(rpc::Type::StageUnstageVolume),
        mount_group: offers(rpc::Type::VolumeMountGroup),
        single_node_multi_writer: offers(rpc::Type::SingleNodeMultiWriter),
        volume_stats: offers(rpc::Type::GetVolumeStats),
    })
}

/// The drivers by socket. Of two with one name, as during an upgrade, the newer socket's is used.
#[derive(Clone, Default)]
pub struct Drivers {
    by_socket: Arc<Mutex<BTreeMap<Socket, CsiDriver>>>,
    by_name: watch::Sender<BTreeMap<String, CsiDriver>>,
}

/// Dropping this deregisters the driver, without calling it.
pub struct Listing {
    drivers: Drivers,
    socket: Socket,
}

impl Drivers {
    pub fn subscribe(&self) -> CsiDrivers {
        self.by_name.subscribe()
    }

    pub fn list(&self, socket: &Socket, driver: CsiDriver) -> Listing {
        self.edit(|all| {
            if let Some((other, _)) = all.iter().find(|(_, other)| other.name == driver.name) {
                let (name, older, newer) = (&driver.name, &other.min(socket).path, &other.max(socket).path);
                tracing::warn!("CSI driver {name} has two sockets; preferring {newer:?} to the older {older:?}");
            }
            all.insert(socket.clone(), driver);
        });
        Listing { drivers: self.clone(), socket: socket.clone() }
    }

    fn edit(&self, edit: impl FnOnce(&mut BTreeMap<Socket, CsiDriver>)) {
        let mut all = self.by_socket.lock().unwrap_or_else(PoisonError::into_inner);
        edit(&mut all);
        let mut by_name = BTreeMap::new();
        by_name.extend(all.values().map(|driver| (driver.name.clone(), driver.clone())));
        self.by_name.send_replace(by_name);
    }
}

impl Drop for Listing {
    fn drop(&mut self) {
        self.drivers.edit(|all| drop(all.remove(&self.socket)));
    }
}
