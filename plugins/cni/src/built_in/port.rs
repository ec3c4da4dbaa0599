//! Where a pod is plugged into the bridge.

use std::net::IpAddr;
use std::path::Path;

use super::BRIDGE;
use crate::bundled::Outcome;
use crate::kernel::link::Mac;
use crate::record::{Found, Key, POD_INTERFACE, Records};
use crate::version::Version;

#[derive(Clone, Debug, PartialEq)]
pub struct Port {
    /// The host's end of the pod's link.
    pub name: String,
    /// The pod's own.
    pub mac: Mac,
    pub addresses: Vec<IpAddr>,
}

impl Port {
    /// From the record of a sandbox. `None` where there is none, or it is on another network. It blocks.
    pub fn of(state_dir: &Path, sandbox: &str) -> Option<Self> {
        let Found::Whole(record) = Records(state_dir).read(&Key::new(sandbox, POD_INTERFACE).ok()?) else {
            return None;
        };
        let outcome = Outcome::read(record.result?.at(Version::LATEST).ok()?, Version::LATEST).ok()?;
        let [bridge, port, own, ..] = &outcome.interfaces[..] else { return None };
        let addresses = outcome.ips_of(POD_INTERFACE).map(|it| it.address.addr()).collect();
        (bridge.name == BRIDGE).then_some(Self { name: port.name.clone(), mac: own.mac.parse().ok()?, addresses })
    }
}
