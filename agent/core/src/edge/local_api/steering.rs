//! The rules that send pods' connections for the API server to the node-local API.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use serde::{Deserialize, Serialize};

pub const TABLE: &str = "inet holdfast-api";
/// The node-local API's addresses on the loopback device, which every node has whatever its uplink does.
pub const OWN: [IpAddr; 2] =
    [IpAddr::V4(Ipv4Addr::new(169, 254, 20, 11)), IpAddr::V6(Ipv6Addr::new(0xfd68, 0x6f6c, 0x6466, 0, 0, 0, 0, 0x11))];
/// The first chain to translate a connection wins, and kube-proxy's are at -100 in either mode.
const BEFORE_KUBE_PROXY: i32 = -110;
/// Older kernels count a cgroup's level from the machine's root, which may be this far above the agent's.
const HIDDEN_LEVELS: usize = 6;

/// What tells a pod's packets from all others.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Source {
    Address(IpAddr),
    /// For a pod on the host's network: its cgroup's path in the v2 hierarchy. nft turns that into an id when it
    /// reads the rule, so a new sandbox, which may have a new cgroup, needs the rule anew.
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

fn family(address: &IpAddr) -> &'static str {
    if address.is_ipv4() { "ip" } else { "ip6" }
}

/// nft has no way to escape a letter in a string.
pub fn can_name(cgroup: &str) -> bool {
    cgroup.chars().all(|it| it != '"' && !it.is_control())
}

impl Steering {
    /// The own address of each family that has a target.
    pub fn listeners(&self) -> impl Iterator<Item = SocketAddr> {
        let own = OWN.into_iter().filter(|own| self.targets.iter().any(|it| it.is_ipv4() == own.is_ipv4()));
        own.map(|own| SocketAddr::new(own, self.port))
    }

    /// A script for nft that replaces the table in one step. `hierarchy` leads from `/sys/fs/cgroup` to the v2 one.
    pub fn script(&self, hierarchy: &str) -> String {
        let (mut addressed, mut hosted) = (Vec::new(), Vec::new());
        for source in &self.sources {
            match source {
                Source::Address(address) => addressed.push(format!("{} saddr {address}", family(address))),
                Source::Cgroup { path, .. } if can_name(path) => {
                    let (level, path) = (path.matches('/').count(), format!("{hierarchy}{path}"));
                    let rule = |level| format!("socket cgroupv2 level {level} \"{}\"", path.trim_start_matches('/'));
                    hosted.extend((level..=level + HIDDEN_LEVELS).map(rule));
                }
                Source::Cgroup { .. } => {}
            }
        }
        let (mut bound, mut astray) = (Vec::new(), Vec::new());
        for target in &self.targets {
            let (ip, address, port) = (family(&target.ip()), target.ip(), target.port());
            bound.push(format!("{ip} daddr {address} tcp dport {port}"));
            let own = OWN[usize::from(target.is_ipv6())];
            astray.push(format!(
                "meta l4proto tcp ct direction original ct original {ip} daddr {address} ct original proto-dst {port} \
                 {ip} daddr != {own}"
            ));
        }
        let steer = self.listeners().map(|own| {
            format!(
                "meta nfproto ipv{} meta l4proto tcp dnat {} to {own}",
                if own.is_ipv4() { 4 } else { 6 },
                family(&own.ip())
            )
        });
        let guard = self.listeners().map(|own| {
            format!(
                "{} daddr {} tcp dport {} ct status & dnat == 0 reject with tcp reset",
                family(&own.ip()),
                own.ip(),
                self.port
            )
        });
        let chain = |name: &str, rules: Vec<String>| format!("chain {name} {{\n{}\n}}\n", rules.join("\n"));
        let hook = |kind: &str, hook: &str, priority: i32| format!("type {kind} hook {hook} priority {priority};");
        let mut chains = chain("steer", steer.collect())
            + &chain("cut", vec!["meta l4proto tcp reject with tcp reset".into()])
            + &chain("guard", [hook("filter", "input", 0)].into_iter().chain(guard).collect());
        // A connection that was made while the rules were away could last for ever, and the cache would go stale.
        for (name, hook, wanted, who, action) in [
            ("steer-pods", hook("nat", "prerouting", BEFORE_KUBE_PROXY), &bound, &addressed, "steer"),
            ("steer-host", hook("nat", "output", BEFORE_KUBE_PROXY), &bound, &hosted, "steer"),
            ("cut-pods", hook("filter", "forward", 0), &astray, &addressed, "cut"),
            ("cut-host", hook("filter", "output", 0), &astray, &hosted, "cut"),
        ] {
            chains += &chain(&format!("{name}-who"), who.iter().map(|it| format!("{it} jump {action}")).collect());
            chains += &chain(
                name,
                [hook].into_iter().chain(wanted.iter().map(|it| format!("{it} jump {name}-who"))).collect(),
            );
        }
        format!("{}table {TABLE} {{\n{chains}}}\n", removal())
    }
}

/// A script that removes the table, whether or not it is there.
pub fn removal() -> String {
    format!("table {TABLE} {{}}\ndelete table {TABLE}\n")
}
