//! Whether a kube-proxy serves this node.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use holdfast_cni::kernel::nftables::{IPV4, IPV6, Nftables, Table};

/// Its table in the nftables mode.
const OWN_TABLE: &str = "kube-proxy";
/// What its first sync fills: in that mode, and in the iptables and IPVS modes.
const CHAINS: [(&str, &str); 2] = [(OWN_TABLE, "services"), ("nat", "KUBE-SERVICES")];

#[derive(Clone, Debug, PartialEq)]
pub enum Rival {
    Absent,
    /// It runs and has no rules, as when it cannot reach the API server.
    Starting,
    /// With its folder under `/proc`.
    Serving(PathBuf),
}

/// Rules alone say nothing, as they outlast it.
pub fn look(nftables: &Nftables, is_online: bool) -> Rival {
    let processes = fs::read_dir("/proc").into_iter().flatten().flatten().map(|it| it.path());
    match processes.into_iter().find(|it| is_kube_proxy(it)) {
        Some(process) if has_rules(nftables) || (is_online && has_legacy_nat()) => Rival::Serving(process),
        Some(_) => Rival::Starting,
        None => Rival::Absent,
    }
}

/// Anyone can call a process anything, but only root in the host's network can serve the node.
pub fn is_kube_proxy(process: &Path) -> bool {
    let network = |process: &Path| fs::read_link(process.join("ns/net")).ok();
    fs::read(process.join("comm")).is_ok_and(|it| it == b"kube-proxy\n")
        && fs::metadata(process).is_ok_and(|it| it.uid() == 0)
        && network(process) == network("/proc/self".as_ref())
}

fn has_rules(nftables: &Nftables) -> bool {
    let is_filled =
        |family, (name, chain)| nftables.rules(Table { family, name }.chain(chain)).is_ok_and(|it| !it.is_empty());
    [IPV4, IPV6].into_iter().any(|family| CHAINS.into_iter().any(|it| is_filled(family, it)))
}

/// The rules of the old iptables cannot be read over netlink. It makes that table at its start, and fills it only with an uplink.
fn has_legacy_nat() -> bool {
    fs::read_to_string("/proc/net/ip_tables_names").is_ok_and(|it| it.lines().any(|it| it == "nat"))
}

/// Left in place, they would refuse connections and forward them by what was true when it ended. A kube-proxy that comes back
/// makes them anew.
pub fn remove_leftovers(nftables: &Nftables) -> nix::Result<()> {
    let tables = [IPV4, IPV6].map(|family| Table { family, name: OWN_TABLE });
    let present = tables.iter().filter(|it| nftables.has(it.chain(CHAINS[0].1)) == Ok(true));
    nftables.apply(present.flat_map(Table::remove).collect())
}
