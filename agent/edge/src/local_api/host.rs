//! What steering needs of the host: an address, a route of last resort, and rules. All of it goes over netlink.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use holdfast_cni::kernel::link::Stack;
use holdfast_core::edge::local_api::steering::{OWN, Source, Steering};
use holdfast_host::task::urgent;

use super::rules::{self, Cgroup};
use crate::Error;
use crate::netfilter::Handle;

const LOOPBACK: &str = "lo";
const HIERARCHIES: [&str; 2] = ["/sys/fs/cgroup", "/sys/fs/cgroup/unified"];
/// Our routing table's number, and its rules' priority, which is after the main and default tables'.
const LAST_RESORT: u32 = 32811;

pub async fn add_address(own: IpAddr) -> Result<(), Error> {
    let add = move || {
        let host = Stack::here()?;
        host.add_unchosen_address(&host.link(LOOPBACK)?, own)
    };
    Ok(urgent(add).await?)
}

/// A box that boots with no uplink has no route to the targets, and `connect` fails before any rule is asked.
pub async fn route(targets: &BTreeSet<SocketAddr>) -> Result<(), Error> {
    let targets = targets.clone();
    let replace = move || {
        let host = Stack::here()?;
        let loopback = host.link(LOOPBACK)?;
        host.remove_table(LAST_RESORT)?;
        targets
            .into_iter()
            .try_for_each(|it| host.deliver_here(&loopback, LAST_RESORT, it, OWN[usize::from(it.is_ipv6())]))
    };
    Ok(urgent(replace).await?)
}

/// Replaces the rules. `Ok` may hold why pods on the host's network are left out.
pub async fn steer(kernel: &mut Handle, steering: Steering) -> Result<Option<&'static str>, Error> {
    kernel
        .run(move |kernel| {
            let hierarchy = HIERARCHIES.into_iter().find(|it| Path::new(it).join("cgroup.controllers").exists());
            let paths = Vec::from_iter(steering.sources.iter().filter_map(|source| match source {
                Source::Cgroup { path, .. } => Some(path),
                Source::Address(_) => None,
            }));
            // A pod that has just ended may have lost its cgroup.
            let find = |path: &&String| {
                let id = std::fs::metadata(format!("{}{path}", hierarchy?)).ok()?.ino();
                Some(Cgroup { id, level: path.matches('/').count().try_into().ok()? })
            };
            let cgroups = Vec::from_iter(paths.iter().filter_map(find));
            kernel.nftables.commit(|| Ok(rules::replacement(&steering, &cgroups)))?;
            let are_left_out = hierarchy.is_none() && !paths.is_empty();
            Ok(are_left_out.then_some("no cgroup v2 hierarchy is mounted at /sys/fs/cgroup or /sys/fs/cgroup/unified"))
        })
        .await
}

/// A firewall's reload may flush every table.
pub async fn has_rules(kernel: &mut Handle) -> bool {
    matches!(kernel.run(|it| it.nftables.has(rules::STEER)).await, Ok(true))
}

/// Lets pods reach the API server themselves. One part that cannot be removed does not keep the others. It blocks.
pub fn unsteer() -> Result<(), Error> {
    let rules = rules::TABLES.clear();
    let host = Stack::here()?;
    let routes = host.remove_table(LAST_RESORT);
    let loopback = host.link(LOOPBACK)?;
    // The kernel may have no IPv6.
    OWN.into_iter().for_each(|own| drop(host.remove_address(&loopback, own.into())));
    rules.and(routes.map_err(Error::from))
}
