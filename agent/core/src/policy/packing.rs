//! Which of the free CPUs to take: whole units first, and then from the fullest ones, so that large units stay whole.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::ids::Ids;
use super::machine::{Cpu, Level, Machine};
use crate::settings::CpuOptions;

const NODE: Level = |it| it.node;
const SOCKET: Level = |it| it.socket;
const CACHE: Level = |it| it.cache;
pub(super) const CORE: Level = |it| it.core;

/// `count` of the `free` CPUs, or all of them where there are fewer.
pub(super) fn take(machine: &Machine, options: CpuOptions, free: &Ids, count: usize) -> Ids {
    let step = if options.whole_cores { machine.cpus_per(CORE) } else { 1 };
    let spread = options.across_nodes.then(|| shares(machine, free, count, step)).flatten();
    let on = |node: u32| free & &machine.cpus_where(|it| it.node == node);
    match spread {
        Some(shares) => shares.into_iter().flat_map(|(node, count)| pack(machine, &on(node), count, false)).collect(),
        None => pack(machine, free, count, options.by_cache),
    }
}

/// How many CPUs to take from each node, in multiples of `step`: evenly, from the fewest nodes that allow it.
/// What does not divide comes from those with the most left.
fn shares(machine: &Machine, free: &Ids, count: usize, step: usize) -> Option<Vec<(u32, usize)>> {
    let wanted = count.is_multiple_of(step).then_some(count / step)?;
    let mut nodes = Vec::from_iter(Pile::new(machine, free, 0).sizes(NODE));
    nodes.sort_by_key(|(_, free)| Reverse(*free));
    let largest = machine.cpus.len().div_ceil(step).div_ceil(machine.units(NODE).len().max(1)).max(1);
    (wanted.div_ceil(largest).max(1)..=wanted.min(nodes.len())).find_map(|width| {
        let share =
            |(node, free): &(u32, usize)| Some((*node, wanted / width, free.checked_sub(wanted / width * step)?));
        let mut shares = nodes[..width].iter().map(share).collect::<Option<Vec<_>>>()?;
        for _ in 0..wanted % width {
            let (_, taken, left) = shares.iter_mut().min_by_key(|(_, taken, left)| (Reverse(*left), *taken))?;
            (*taken, *left) = (*taken + 1, left.checked_sub(step)?);
        }
        Some(shares.into_iter().map(|(node, taken, _)| (node, taken * step)).collect())
    })
}

fn pack(machine: &Machine, free: &Ids, count: usize, by_cache: bool) -> Ids {
    let mut pile = Pile::new(machine, free, count);
    for level in pile.levels() {
        pile.take_whole(level, pile.in_order(level));
    }
    if by_cache {
        pile.take_by_cache();
    }
    pile.take_whole(CORE, pile.in_order(CORE));
    let rest = pile.in_order(|it| it.id).into_iter().take(pile.needed).collect();
    pile.take(rest);
    pile.taken
}

struct Pile<'a> {
    machine: &'a Machine,
    free: Vec<Cpu>,
    taken: Ids,
    needed: usize,
}

impl<'a> Pile<'a> {
    fn new(machine: &'a Machine, free: &Ids, needed: usize) -> Self {
        let free = machine.cpus.iter().filter(|it| free.contains(&it.id)).copied().collect();
        Self { machine, free, taken: Ids::new(), needed }
    }

    /// The larger kind of unit, then the smaller: a socket may hold several NUMA nodes, or a node several sockets.
    fn levels(&self) -> [Level; 2] {
        if self.machine.units(SOCKET).len() >= self.machine.units(NODE).len() { [NODE, SOCKET] } else { [SOCKET, NODE] }
    }

    /// How many free CPUs each unit has, of those that have any.
    fn sizes(&self, level: Level) -> BTreeMap<u32, usize> {
        let mut sizes = BTreeMap::new();
        self.free.iter().for_each(|it| *sizes.entry(level(it)).or_default() += 1);
        sizes
    }

    /// The units of `level` that have free CPUs. At each level of `path`, the one with the fewest comes first.
    fn ordered_by(&self, path: &[Level], level: Level) -> Vec<u32> {
        let mut cpus = self.free.clone();
        let mut seen = Ids::new();
        for unit in path.iter().rev() {
            let sizes = self.sizes(*unit);
            cpus.sort_by_key(|it| (sizes.get(&unit(it)), unit(it)));
        }
        cpus.iter().map(level).filter(|unit| seen.insert(*unit)).collect()
    }

    fn in_order(&self, level: Level) -> Vec<u32> {
        let [outer, inner] = self.levels();
        self.ordered_by(&[outer, inner, CORE], level)
    }

    fn take(&mut self, cpus: Ids) {
        self.free.retain(|it| !cpus.contains(&it.id));
        self.needed = self.needed.saturating_sub(cpus.len());
        self.taken.extend(cpus);
    }

    fn take_whole(&mut self, level: Level, units: Vec<u32>) {
        let sizes = self.sizes(level);
        for unit in units {
            let cpus = self.machine.cpus_where(|it| level(it) == unit);
            if cpus.len() <= self.needed && sizes.get(&unit) == Some(&cpus.len()) {
                self.take(cpus);
            }
        }
    }

    /// Whole caches, and then the rest from one cache, if there is one whose first cores make it up exactly.
    fn take_by_cache(&mut self) {
        let [outer, _] = self.levels();
        let caches = self.ordered_by(&[outer, NODE, CACHE], CACHE);
        let threads = self.machine.cpus_per(CORE);
        if self.needed >= self.machine.cpus_per(CACHE) {
            self.take_whole(CACHE, caches.clone());
        }
        for cache in caches {
            let cores: Ids = self.free.iter().filter(|it| it.cache == cache).map(CORE).collect();
            let cores: Ids = cores.into_iter().take(self.needed.div_ceil(threads)).collect();
            let mut cpus: Ids = self.free.iter().filter(|it| cores.contains(&it.core)).map(|it| it.id).collect();
            if self.needed % 2 == 1 && threads > 1 && cpus.len() > self.needed {
                cpus.pop_last();
            }
            if cpus.len() == self.needed {
                return self.take(cpus);
            }
        }
    }
}
