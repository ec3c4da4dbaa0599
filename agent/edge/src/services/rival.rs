//! Whether a kube-proxy or another data plane serves this node.

use std::fs;
use std::path::{Path, PathBuf};

use holdfast_cni::kernel::nftables::{IPV4, IPV6, Nftables, Table};
use holdfast_host::layout::file_name;
use holdfast_host::process;
use holdfast_sys::file::children;

const KUBE_PROXY: &str = "kube-proxy";
/// Its table in the nftables mode.
const OWN_TABLE: &str = "kube-proxy";
/// What its first sync fills: in that mode, and in the iptables and IPVS modes.
const CHAINS: [(&str, &str); 2] = [(OWN_TABLE, "services"), ("nat", "KUBE-SERVICES")];
/// Networks that can do its job too. Each process does so where this folder has an entry whose name starts so.
const OTHERS: [(&str, &str, &str); 3] = [
    ("cilium-agent", "/sys/fs/bpf/cilium/socketlb/links/cgroup", ""),
    ("calico-node", "/sys/fs/bpf/tc/globals", "cali_v4_nat_fe"),
    ("kube-router", "/sys/class/net", "kube-dummy-if"),
];

#[derive(Clone, Debug, PartialEq)]
pub enum Rival {
    Absent,
    /// A kube-proxy runs and has no rules, as when it cannot reach the API server.
    Starting,
    Serving(Process),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Process {
    pub name: String,
    folder: PathBuf,
}

impl Process {
    pub fn is_running(&self) -> bool {
        process::name(&self.folder).as_ref() == Some(&self.name)
    }
}

/// Rules alone say nothing, as they outlast their program. Only one in the host's network can serve the node.
pub fn look(nftables: &Nftables, is_online: bool) -> Rival {
    let is_known = |name: &str| name == KUBE_PROXY || OTHERS.iter().any(|it| it.0 == name);
    let present = Vec::from_iter(process::all().filter(|it| is_known(&it.0) && process::shares(&it.1, "net")));
    let serves = |name: &str| match OTHERS.iter().find(|it| it.0 == name) {
        Some((_, folder, start)) => {
            children(Path::new(folder)).into_iter().flatten().any(|it| file_name(&it).starts_with(start))
        }
        None => has_rules(nftables) || (is_online && has_legacy_nat()),
    };
    let idle = if present.iter().any(|it| it.0 == KUBE_PROXY) { Rival::Starting } else { Rival::Absent };
    present.into_iter().find(|it| serves(&it.0)).map_or(idle, |(name, folder)| Rival::Serving(Process { name, folder }))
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
