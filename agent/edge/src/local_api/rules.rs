//! The nftables table that sends pods' connections for the API server to the node-local API.

use std::net::IpAddr;

use holdfast_cni::kernel::netlink::Message;
use holdfast_cni::kernel::nftables::{Chain, Hook, INET};
use holdfast_cni::kernel::rule::{REDIRECTED, Rule, Test};
use holdfast_core::edge::local_api::steering::{OWN, Source, Steering};

use crate::netfilter::Owned;

pub const STEER: Chain<'static> = chain("steer");
const CUT: Chain<'static> = chain("cut");
const TCP: u8 = 6;
const PREROUTING: u32 = 0;
const INPUT: u32 = 1;
const FORWARD: u32 = 2;
const OUTPUT: u32 = 3;
/// The first chain to translate a connection wins, and kube-proxy's are at -100 in either mode.
const BEFORE_KUBE_PROXY: i32 = -110;
/// Older kernels count a cgroup's level from the machine's root, which may be this far above the agent's.
const HIDDEN_LEVELS: u32 = 6;

pub const TABLES: Owned = Owned { name: "holdfast-api", families: &[INET], is_counted: |_| false };

/// The cgroup of a pod on the host's network.
pub struct Cgroup {
    pub id: u64,
    /// How far it is below the hierarchy's root, as the agent sees that.
    pub level: u32,
}

const fn chain(name: &str) -> Chain<'_> {
    Chain { family: INET, table: TABLES.name, name }
}

fn tcp_over(ip: IpAddr) -> Rule {
    Rule::default().family_of(ip).protocol(TCP)
}

/// The changes that replace the table in one step.
pub fn replacement(steering: &Steering, cgroups: &[Cgroup]) -> Vec<Message> {
    let address = |source: &Source| match *source {
        Source::Address(ip) => Some(Rule::default().family_of(ip).source(Test::Is, ip)),
        Source::Cgroup { .. } => None,
    };
    let by_address = Vec::from_iter(steering.sources.iter().filter_map(address));
    let at_each_level =
        |&Cgroup { id, level }| (level..=level + HIDDEN_LEVELS).map(move |it| Rule::default().in_cgroup(it, id));
    let by_cgroup = Vec::from_iter(cgroups.iter().flat_map(at_each_level));
    let mut bound = Vec::new();
    let mut astray = Vec::new();
    for target in &steering.targets {
        let own = OWN[usize::from(target.is_ipv6())];
        bound.push(tcp_over(own).destination(Test::Is, target.ip()).port(target.port()));
        astray.push(
            tcp_over(own).first_bound_for(target.ip()).original_port(target.port()).destination(Test::IsNot, own),
        );
    }

    let filter = |number| Hook { kind: "filter", number, priority: 0 };
    let nat = |number| Hook { kind: "nat", number, priority: BEFORE_KUBE_PROXY };
    let guard = chain("guard");
    let mut all = Vec::from_iter(guard.table().remove().into_iter().chain(guard.declare(filter(INPUT))));
    all.extend([STEER.declare_target(), CUT.declare_target(), CUT.append(&Rule::default().protocol(TCP).reset(), "")]);
    for own in steering.listeners() {
        all.push(STEER.append(&tcp_over(own.ip()).redirect(own), ""));
        let direct =
            tcp_over(own.ip()).destination(Test::Is, own.ip()).port(own.port()).status(Test::IsNot, REDIRECTED);
        all.push(guard.append(&direct.reset(), ""));
    }
    // A connection that was made while the rules were away could last for ever, and the cache would go stale.
    for (name, hook, connections, pods, action) in [
        ("steer-pods", nat(PREROUTING), &bound, &by_address, STEER),
        ("steer-host", nat(OUTPUT), &bound, &by_cgroup, STEER),
        ("cut-pods", filter(FORWARD), &astray, &by_address, CUT),
        ("cut-host", filter(OUTPUT), &astray, &by_cgroup, CUT),
    ] {
        let who = format!("{name}-who");
        all.push(chain(&who).declare_target());
        all.extend(pods.iter().map(|it| chain(&who).append(&it.clone().jump(action.name), "")));
        all.extend(chain(name).declare(hook));
        all.extend(connections.iter().map(|it| chain(name).append(&it.clone().jump(&who), "")));
    }
    all
}
