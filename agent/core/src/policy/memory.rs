//! The Static memory policy.
//!
//! The kernel does not limit what a container takes from each of its nodes. So nodes that serve one container
//! together are a group, and serve others only as that same group.

use std::collections::BTreeMap;

use holdfast_formats::quantity::Quantity;
use holdfast_formats::{Invalid, invalid};
use serde::{Deserialize, Serialize};

use super::hint::{self, Affinity, Hint};
use super::ids::Ids;
use super::machine::{Machine, NumaNode};
use super::{Holding, Holdings, Policy, Refusal, is_eligible, is_transient};
use crate::housekeeping::pressure::Signal;
use crate::model::{Container, Pod};
use crate::pod::huge;
use crate::settings::Settings;

/// Memory of one kind that a container holds. The field names here and below are those of the state file.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct Block {
    #[serde(rename = "numaAffinity")]
    pub nodes: Ids,
    /// `memory`, or a name such as `hugepages-2Mi`.
    #[serde(rename = "type")]
    pub kind: String,
    pub size: u64,
}

/// One NUMA node's memory.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Bank {
    pub number_of_assignments: usize,
    pub memory_map: BTreeMap<String, Table>,
    /// The node's group.
    pub cells: Ids,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Table {
    pub total: u64,
    pub system_reserved: u64,
    pub allocatable: u64,
    /// What containers hold.
    pub reserved: u64,
    pub free: u64,
}

pub(super) type Banks = BTreeMap<u32, Bank>;
/// Bytes by kind.
pub(super) type Sizes = BTreeMap<String, u64>;

/// The idle machine's memory, less what is reserved.
pub(super) fn banks(settings: &Settings, machine: &Machine, capacity: i64) -> Result<Banks, Invalid> {
    let Some(reserved) = &settings.policies.memory else { return Ok(Banks::new()) };
    if let Some(node) = reserved.keys().find(|id| machine.nodes.iter().all(|it| it.id != **id)) {
        return Err(invalid!("reservedMemory: the machine has no NUMA node {node}"));
    }
    let given = reserved.values().fold(0_i64, |sum, it| sum.saturating_add_unsigned(*it));
    let due =
        settings.reserved("memory").value().saturating_add(settings.housekeeping.margin(Signal::Memory, capacity));
    if given != due {
        let [given, due] = [given, due].map(Quantity::from_value);
        return Err(invalid!(
            "reservedMemory: adds up to {given}, and must equal the memory of kubeReserved, systemReserved and evictionHard, {due}"
        ));
    }
    let table = |total, system_reserved, allocatable| Table {
        total,
        system_reserved,
        allocatable,
        reserved: 0,
        free: allocatable,
    };
    let bank = |node: &NumaNode| {
        let kept = reserved.get(&node.id).copied().unwrap_or(0);
        let left = node.huge_pages.values().chain([&kept]).try_fold(node.memory, |left, it| left.checked_sub(*it));
        let left =
            left.ok_or_else(|| invalid!("reservedMemory: NUMA node {} has less than is reserved on it", node.id))?;
        let pools = node.huge_pages.iter().map(|(size, bytes)| (huge::resource(*size), table(*bytes, 0, *bytes)));
        let memory_map = pools.chain([("memory".into(), table(node.memory, kept, left))]).collect();
        Ok((node.id, Bank { number_of_assignments: 0, memory_map, cells: [node.id].into() }))
    };
    machine.nodes.iter().map(bank).collect()
}

/// One pod's view of the machine's memory.
struct Stock<'a> {
    banks: Banks,
    /// What its init containers leave to those after them.
    reusable: Vec<&'a Block>,
}

impl Stock<'_> {
    fn sum(&self, nodes: &Ids, kind: &str, figure: fn(&Table) -> u64) -> u64 {
        nodes.iter().filter_map(|id| self.banks.get(id)?.memory_map.get(kind)).map(figure).sum()
    }

    fn has_room(&self, nodes: &Ids, wanted: &Sizes) -> bool {
        wanted.iter().all(|(kind, size)| {
            let left = self.reusable.iter().filter(|it| it.nodes == *nodes && it.kind == *kind);
            left.fold(self.sum(nodes, kind, |it| it.free), |sum, it| sum.saturating_add(it.size)) >= *size
        })
    }

    fn keeps_groups(&self, nodes: &Ids) -> bool {
        nodes.iter().filter_map(|id| self.banks.get(id)).all(|it| it.number_of_assignments == 0 || it.cells == *nodes)
    }

    fn hints(&self, machine: &Machine, wanted: &Sizes) -> Vec<Hint> {
        let could = |nodes: Ids| wanted.iter().all(|(kind, size)| self.sum(&nodes, kind, |it| it.allocatable) >= *size);
        let can = |nodes: Ids| self.keeps_groups(&nodes) && self.has_room(&nodes, wanted);
        hint::survey(machine, |mask| could(machine.nodes_in(mask)), |mask| can(machine.nodes_in(mask)))
    }
}

impl Policy {
    /// What each node has for pods, of each kind.
    pub fn allocatable_memory(&self) -> Vec<Block> {
        let tables = self.banks.iter().flat_map(|(id, bank)| bank.memory_map.iter().map(move |it| (*id, it)));
        let block = |(id, (kind, table)): (u32, (&String, &Table))| Block {
            nodes: [id].into(),
            kind: kind.clone(),
            size: table.allocatable,
        };
        tables.map(block).filter(|it| it.size > 0).collect()
    }

    /// Each block fills its nodes in their order.
    pub(super) fn banks_with(&self, all: &Holdings) -> Banks {
        let mut banks = self.banks.clone();
        for block in all.values().flat_map(|it| it.memory.values()).flatten() {
            let mut left = block.size;
            for (_, bank) in banks.iter_mut().filter(|(id, _)| block.nodes.contains(id)) {
                (bank.number_of_assignments, bank.cells) = (bank.number_of_assignments + 1, block.nodes.clone());
                let Some(table) = bank.memory_map.get_mut(&block.kind) else { continue };
                let part = left.min(table.free);
                (table.free, table.reserved, left) = (table.free - part, table.reserved + part, left - part);
            }
        }
        banks
    }

    fn stock<'a>(&self, all: &'a Holdings, pod: &Pod) -> Stock<'a> {
        let held = all.get(pod.uid().as_str()).into_iter().flat_map(|it| &it.memory);
        let reusable = held.filter(|(name, _)| is_transient(pod, name)).flat_map(|(_, it)| it).collect();
        Stock { banks: self.banks_with(all), reusable }
    }

    /// Empty for a container whose memory is not pinned.
    pub(super) fn wanted_memory(&self, pod: &Pod, container: &Container) -> Sizes {
        let it = &container.resources;
        let is_pinned = self.settings.memory.is_some() && is_eligible(pod);
        let names = it.requests.keys().chain(it.limits.keys());
        let kinds = names.filter(|name| is_pinned && (*name == "memory" || huge::page_size(name).is_some()));
        kinds.map(|kind| (kind.clone(), it.request(kind).value().unsigned_abs())).collect()
    }

    /// A list for each kind. Memory that fits nowhere has none, and is refused when it is taken.
    pub(super) fn memory_hints(
        &self,
        all: &Holdings,
        pod: &Pod,
        held: Option<&Block>,
        wanted: &Sizes,
    ) -> Vec<Vec<Hint>> {
        let hints = match held {
            _ if wanted.is_empty() => Vec::new(),
            Some(block) => vec![Hint { mask: self.machine.mask(|id| block.nodes.contains(&id)), preferred: true }],
            None => self.stock(all, pod).hints(&self.machine, wanted),
        };
        if hints.is_empty() { Vec::new() } else { vec![hints; wanted.len()] }
    }

    /// The nodes of the affinity, or else the fewest that include those and have room.
    pub(super) fn memory_nodes(
        &self,
        all: &Holdings,
        pod: &Pod,
        wanted: &Sizes,
        near: &Affinity,
    ) -> Result<Ids, Refusal> {
        let stock = self.stock(all, pod);
        let nodes = &near.nodes;
        let refuse = |why: &str| Err(Refusal::unexpected(&format!("[memorymanager] {why}")));
        if !nodes.is_empty() && stock.has_room(nodes, wanted) {
            match stock.keeps_groups(nodes) {
                true => return Ok(nodes.clone()),
                false if nodes.len() > 1 => return refuse("preferred hint violates NUMA node allocation"),
                false => {}
            }
        }
        let least = self.machine.mask(|id| nodes.contains(&id));
        let wider = stock.hints(&self.machine, wanted).into_iter().filter(|it| it.mask & least == least);
        match wider.min_by_key(|it| (!it.preferred, it.mask.count_ones(), it.mask)) {
            Some(best) if best.preferred || !near.preferred => Ok(self.machine.nodes_in(best.mask)),
            Some(_) if nodes.is_empty() => refuse("failed to find the default preferred hint"),
            Some(_) => refuse("failed to find the extended preferred hint"),
            None if nodes.is_empty() => {
                refuse("failed to get the default NUMA affinity, no NUMA nodes with enough memory is available")
            }
            None => refuse("failed to find NUMA nodes to extend the current topology hint"),
        }
    }
}

impl Holding {
    /// What the container reuses comes off the init containers' blocks, so that the blocks add up to what is taken.
    pub(super) fn add_memory(&mut self, pod: &Pod, container: &str, nodes: &Ids, wanted: Sizes) {
        for (kind, size) in &wanted {
            let mut left = *size;
            let reusable = self.memory.iter_mut().filter(|(name, _)| is_transient(pod, name)).flat_map(|(_, it)| it);
            for block in reusable.filter(|it| it.nodes == *nodes && it.kind == *kind) {
                let part = left.min(block.size);
                (block.size, left) = (block.size - part, left - part);
            }
        }
        self.memory.insert(container.into(), blocks(nodes, wanted));
    }
}

pub(super) fn blocks(nodes: &Ids, sizes: Sizes) -> Vec<Block> {
    sizes.into_iter().map(|(kind, size)| Block { nodes: nodes.clone(), kind, size }).collect()
}
