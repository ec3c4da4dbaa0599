//! Makes edits in the kernel. Every call blocks.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use holdfast_cni::kernel::conntrack;
use holdfast_cni::kernel::netlink::Message;
use holdfast_core::edge::services::table::{Edit, Family, Item};

use super::rules::{self, affinity_name, table};
use crate::netfilter::Kernel;

type Kept = BTreeSet<(Family, String)>;

pub fn change(kernel: &mut Kernel, edit: &Edit) -> nix::Result<()> {
    kernel.change(
        rules::changes(edit),
        (kernel.size + rules::size(&edit.added)).saturating_sub(rules::size(&edit.removed)),
    )
}

/// Makes the tables hold what the edit adds, and nothing else. Clients keep their endpoints, if they can.
pub fn replace(kernel: &mut Kernel, edit: &Edit) -> nix::Result<()> {
    let wanted = Kept::from_iter(edit.added.iter().filter_map(|item| match item {
        Item::Affinity(family, it) => Some((*family, affinity_name(it))),
        _ => None,
    }));
    let mut replace_but_for = |kept: &Kept| {
        let mut changes = clearing(kernel, Family::V4, kept)?;
        changes.extend(clearing(kernel, Family::V6, kept)?.into_iter().chain(rules::changes(edit)));
        kernel.replace(changes, rules::size(&edit.added))
    };
    // Someone may have added a thing that only goes with its table.
    replace_but_for(&wanted).or_else(|errno| if wanted.is_empty() { Err(errno) } else { replace_but_for(&Kept::new()) })
}

fn clearing(kernel: &Kernel, family: Family, kept: &Kept) -> nix::Result<Vec<Message>> {
    let table = table(family);
    let (staying, going): (Vec<_>, Vec<_>) =
        kernel.nftables.set_names(table)?.into_iter().partition(|it| kept.contains(&(family, it.clone())));
    if staying.is_empty() {
        return kernel.removal(table);
    }
    let sets = going.iter().flat_map(|it| [table.set(it).flush(), table.set(it).remove()]);
    let chains = kernel.nftables.chain_names(table)?;
    Ok([table.flush()].into_iter().chain(sets).chain(chains.iter().map(|it| table.chain(it).remove())).collect())
}

/// A UDP flow keeps the destination of its first packet for as long as packets come, also when nothing is there.
pub fn forget_flows(flows: &BTreeMap<SocketAddr, Option<Vec<SocketAddr>>>) -> nix::Result<()> {
    let is_stale = |frontend, sent_to| match flows.get(&frontend) {
        Some(Some(serving)) => !serving.contains(&sent_to),
        Some(None) => sent_to != frontend,
        None => false,
    };
    let families = BTreeSet::from_iter(flows.keys().map(|it| Family::of(it.ip())));
    families.into_iter().try_for_each(|it| conntrack::forget_udp(table(it).family, is_stale))
}
