//! Our tables in the kernel: changing them, and noticing when someone else has. Every call blocks.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use holdfast_cni::kernel::conntrack;
use holdfast_cni::kernel::netlink::Message;
use holdfast_cni::kernel::nftables::Nftables;
use holdfast_core::edge::services::table::{Edit, Family, Item};

use super::rules::{self, SETS, affinity_name, table};

const FAMILIES: [Family; 2] = [Family::V4, Family::V6];

pub struct Kernel {
    /// It stays open, as closing it after a change waits for every CPU.
    pub nftables: Nftables,
    /// As of which transaction the tables are known to be whole.
    generation: Option<u32>,
    /// How many rules and elements they should have.
    size: usize,
}

impl Kernel {
    pub fn open() -> nix::Result<Self> {
        Ok(Self { nftables: Nftables::open()?, generation: None, size: 0 })
    }

    /// Whether another program has changed any table since ours were last checked. It costs one message.
    pub fn has_news(&self) -> bool {
        self.generation.is_none_or(|known| self.nftables.generation() != Ok(known))
    }

    pub fn is_whole(&mut self) -> nix::Result<bool> {
        let generation = self.nftables.generation()?;
        let mut size = 0;
        for table in FAMILIES.map(table) {
            size += self.nftables.count_rules(table)?;
            for set in SETS {
                size += self.nftables.count_elements(table.set(set))?;
            }
        }
        self.generation = Some(generation);
        Ok(size == self.size)
    }

    pub fn change(&mut self, edit: &Edit) -> nix::Result<()> {
        let changes = rules::changes(edit);
        let transactions = u32::from(!changes.is_empty());
        self.nftables.apply(changes)?;
        // If another program's came between, the numbers differ from now on.
        self.generation = self.generation.map(|it| it.wrapping_add(transactions));
        self.size = (self.size + rules::size(&edit.added)).saturating_sub(rules::size(&edit.removed));
        Ok(())
    }

    /// Makes the tables hold what the edit adds, and nothing else. Clients keep their endpoints, if they can.
    pub fn replace(&mut self, edit: &Edit) -> nix::Result<()> {
        let wanted = BTreeSet::from_iter(edit.added.iter().filter_map(|item| match item {
            Item::Affinity(family, it) => Some((*family, affinity_name(it))),
            _ => None,
        }));
        self.replace_but_for(edit, &wanted).or_else(|errno| match wanted.is_empty() {
            true => Err(errno),
            // Someone may have added a thing that only goes with its table.
            false => self.replace_but_for(edit, &BTreeSet::new()),
        })
    }

    fn replace_but_for(&mut self, edit: &Edit, kept: &BTreeSet<(Family, String)>) -> nix::Result<()> {
        let generation = self.nftables.generation()?;
        let mut changes = Vec::new();
        for family in FAMILIES {
            changes.extend(self.clearing(family, kept)?);
        }
        changes.extend(rules::changes(edit));
        let transactions = u32::from(!changes.is_empty());
        self.nftables.apply(changes)?;
        self.generation = Some(generation.wrapping_add(transactions));
        self.size = rules::size(&edit.added);
        Ok(())
    }

    fn clearing(&self, family: Family, kept: &BTreeSet<(Family, String)>) -> nix::Result<Vec<Message>> {
        let table = table(family);
        let chains = self.nftables.chain_names(table)?;
        let (staying, going): (Vec<_>, Vec<_>) =
            self.nftables.set_names(table)?.into_iter().partition(|it| kept.contains(&(family, it.clone())));
        Ok(match staying.is_empty() {
            // A kernel with no IPv6 could not make the table in order to remove it.
            true if chains.is_empty() && going.is_empty() => Vec::new(),
            true => table.remove().into(),
            false => {
                let sets = going.iter().flat_map(|it| [table.set(it).flush(), table.set(it).remove()]);
                let chains = chains.iter().map(|it| table.chain(it).remove());
                [table.flush()].into_iter().chain(sets).chain(chains).collect()
            }
        })
    }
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
