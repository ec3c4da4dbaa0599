//! What a node's agent tells its ingress while the uplink is down: which endpoints are ready, as the site's nodes see it.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

/// In the folder that the agent keeps for the ingress. It is there only while the cluster's word does not count.
pub const FILE: &str = "readiness.json";
/// The agent writes it every few seconds, so an older one is from an agent that has gone.
pub const LIFE: Duration = Duration::from_secs(30);

/// Whether each address is ready. For one that is not listed, the cluster's last word stands.
pub type Verdicts = BTreeMap<IpAddr, bool>;
