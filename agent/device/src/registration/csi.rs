//! The registered CSI drivers.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use holdfast_formats::plugin::admit_node_info;
use holdfast_host::grpc::{self, ask, once_listening};
use holdfast_proto::csi::node_client::NodeClient;
use holdfast_proto::csi::node_service_capability::{self, rpc};
use holdfast_proto::csi::{NodeGetCapabilitiesRequest, NodeGetInfoRequest, NodeGetInfoResponse};
use tokio::sync::watch;
use tonic::transport::Channel;

use crate::Error;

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
    pub expands: bool,
}

/// The drivers by name.
pub type CsiDrivers = watch::Receiver<BTreeMap<String, CsiDriver>>;

impl CsiDriver {
    /// What `max_volumes` would be now.
    pub async fn recount(&self) -> Result<i64, grpc::Error> {
        let mut client = NodeClient::new(self.channel.clone());
        Ok(max_volumes(&ask("NodeGetInfo", CALL_LIMIT, client.node_get_info(NodeGetInfoRequest {})).await?))
    }
}

fn max_volumes(info: &NodeGetInfoResponse) -> i64 {
    info.max_volumes_per_node.clamp(0, i32::MAX.into())
}

pub async fn describe(name: &str, endpoint: &Path) -> Result<CsiDriver, Error> {
    let channel = grpc::channel(endpoint);
    let mut client = NodeClient::new(channel.clone());
    let call = once_listening(|| async { client.clone().node_get_info(NodeGetInfoRequest {}).await });
    let info = ask("NodeGetInfo", CALL_LIMIT, call).await?;
    let max_volumes = max_volumes(&info);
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
        max_volumes,
        topology,
        stages: offers(rpc::Type::StageUnstageVolume),
        mount_group: offers(rpc::Type::VolumeMountGroup),
        single_node_multi_writer: offers(rpc::Type::SingleNodeMultiWriter),
        volume_stats: offers(rpc::Type::GetVolumeStats),
        expands: offers(rpc::Type::ExpandVolume),
    })
}
