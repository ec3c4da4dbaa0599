//! Whose connections for the API server are sent to the node-local API.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use serde::{Deserialize, Serialize};

/// The node-local API's addresses on the loopback device, which every node has whatever its uplink does.
pub const OWN: [IpAddr; 2] =
    [IpAddr::V4(Ipv4Addr::new(169, 254, 20, 11)), IpAddr::V6(Ipv6Addr::new(0xfd68, 0x6f6c, 0x6466, 0, 0, 0, 0, 0x11))];

/// What tells a pod's packets from all others.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Source {
    Address(IpAddr),
    /// For a pod on the host's network: its cgroup's path in the v2 hierarchy. A rule holds that cgroup's
    /// id, so a new sandbox, which may have a new cgroup, needs the rule anew.
    Cgroup {
        path: String,
        sandbox: u32,
    },
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Steering {
    pub sources: BTreeSet<Source>,
    /// Where pods look for the API server.
    pub targets: BTreeSet<SocketAddr>,
    pub port: u16,
}

impl Steering {
    /// The own address of each family that has a target.
    pub fn listeners(&self) -> impl Iterator<Item = SocketAddr> {
        let own = OWN.into_iter().filter(|own| self.targets.iter().any(|it| it.is_ipv4() == own.is_ipv4()));
        own.map(|own| SocketAddr::new(own, self.port))
    }
}
