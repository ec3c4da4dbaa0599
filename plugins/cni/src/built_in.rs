//! The network that needs no configuration: a chain of bundled plugins, and routes to other nodes' pods.

mod host;
mod plan;
mod port;

use ipnet::IpNet;
use serde_json::json;

pub use self::host::tend;
pub use self::plan::Peer;
pub use self::port::Port;
use crate::chain::Chain;
use crate::config;
use crate::error::{Error, TRY_LATER};
pub use crate::kernel::news::route_news;

/// The network's name, and so that of its folder of leases.
pub const NAME: &str = "holdfast-built-in";
/// For a standalone node with no `podCIDR`.
pub const DEFAULT_RANGE: &str = "10.199.0.0/22";
/// The link that its pods are on.
pub const BRIDGE: &str = "holdfast0";

/// When the built-in network is the pods'.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    /// Whatever else is configured.
    Always,
    /// While nothing else is.
    Fallback,
}

impl Standing {
    /// From the setting, which may be unset. `None` is never.
    pub fn of(setting: Option<bool>, is_standalone: bool) -> Option<Self> {
        match setting {
            Some(is_on) => is_on.then_some(Self::Always),
            None => is_standalone.then_some(Self::Fallback),
        }
    }
}

/// The built-in network, as a candidate beside the configured ones.
#[derive(Clone, Debug, PartialEq)]
pub struct Offer {
    /// How it ranks against them.
    pub standing: Standing,
    /// The node's pod ranges, of which there may be none yet.
    pub ranges: Vec<IpNet>,
}

impl Offer {
    /// Takes the first range of each family, in their order.
    pub fn new(standing: Standing, texts: &[String]) -> Self {
        let mut all = texts.iter().flat_map(|it| it.parse()).map(|it: IpNet| it.trunc());
        let first = all.next();
        let other = all.find(|it| Some(it.addr().is_ipv4()) != first.map(|it| it.addr().is_ipv4()));
        Self { standing, ranges: first.into_iter().chain(other).collect() }
    }
}

pub(crate) fn chain(ranges: &[IpNet]) -> Result<Chain, Error> {
    if ranges.is_empty() {
        let cause = "the built-in network is waiting for the Node's spec.podCIDRs, which kube-controller-manager \
                     fills in under --allocate-node-cidrs";
        return Err(Error::new(TRY_LATER, cause));
    }
    let ipam = json!({"type": "host-local", "ranges": Vec::from_iter(ranges.iter().map(|it| json!([{"subnet": it}])))});
    let list = json!({"cniVersion": "1.1.0", "name": NAME, "plugins": [
        // Hairpin mode lets a pod reach itself through a Service.
        {"type": "bridge", "bridge": BRIDGE, "isDefaultGateway": true, "ipMasq": true, "hairpinMode": true, "ipam": ipam},
        {"type": "portmap", "capabilities": {"portMappings": true}},
        {"type": "bandwidth", "capabilities": {"bandwidth": true}},
    ]});
    let network = config::parse(NAME.as_ref(), list.to_string().as_bytes())?.network;
    Ok(Chain { network, bin_dirs: Vec::new() })
}
