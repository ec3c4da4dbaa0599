//! How a machine's CPUs and memory are laid out.

use std::collections::BTreeMap;

use super::MOST_NODES;
use super::ids::Ids;

/// One hardware thread, and the units that it is part of. Each unit's number is unique in the machine.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Cpu {
    pub id: u32,
    /// The lowest of the core's threads.
    pub core: u32,
    /// The last-level cache.
    pub cache: u32,
    pub socket: u32,
    pub node: u32,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct NumaNode {
    pub id: u32,
    /// In bytes, huge pages included.
    pub memory: u64,
    /// Bytes by page size.
    pub huge_pages: BTreeMap<i64, u64>,
    /// To each node, in the order of the machine's list.
    pub distances: Vec<u32>,
}

/// What is online. Both lists are in the order of their ids.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Machine {
    pub cpus: Vec<Cpu>,
    pub nodes: Vec<NumaNode>,
}

/// A set of NUMA nodes, with a bit for each place in the machine's list.
pub(super) type Mask = u32;

/// Gives the number of one of a CPU's units.
pub(super) type Level = fn(&Cpu) -> u32;

impl Machine {
    pub(super) fn cpus_where(&self, test: impl Fn(&Cpu) -> bool) -> Ids {
        self.cpus.iter().filter(|it| test(it)).map(|it| it.id).collect()
    }

    pub(super) fn units(&self, level: Level) -> Ids {
        self.cpus.iter().map(level).collect()
    }

    /// How many CPUs a unit has on average, and at least one.
    pub(super) fn cpus_per(&self, level: Level) -> usize {
        (self.cpus.len() / self.units(level).len().max(1)).max(1)
    }

    fn bits(&self) -> impl Iterator<Item = (Mask, &NumaNode)> {
        self.nodes.iter().take(MOST_NODES).enumerate().map(|(place, node)| (1 << place, node))
    }

    pub(super) fn mask(&self, has: impl Fn(u32) -> bool) -> Mask {
        self.bits().filter(|(_, node)| has(node.id)).map(|(bit, _)| bit).sum()
    }

    pub(super) fn nodes_in(&self, mask: Mask) -> Ids {
        self.bits().filter(|(bit, _)| mask & bit != 0).map(|(_, node)| node.id).collect()
    }

    /// The sum of the distances from each of these nodes to each.
    pub(super) fn span(&self, mask: Mask) -> u64 {
        let from = |(_, node): (Mask, &NumaNode)| -> u64 {
            let pairs = self.bits().zip(&node.distances);
            pairs.filter(|((bit, _), _)| mask & bit != 0).map(|(_, distance)| u64::from(*distance)).sum()
        };
        self.bits().filter(|(bit, _)| mask & bit != 0).map(from).sum()
    }
}
