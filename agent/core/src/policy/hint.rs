//! The topology policies: from where each resource could be had, to one set of NUMA nodes for all.

use super::machine::{Machine, Mask};
use super::{Refusal, ids::Ids};
use crate::settings::{Alignment, Topology};

/// Nodes that can meet a request now. It is preferred if fewer could not, even on an idle machine.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Hint {
    pub mask: Mask,
    pub preferred: bool,
}

/// The nodes to take resources from. With none named, any will do.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Affinity {
    pub nodes: Ids,
    pub preferred: bool,
}

/// `could` is whether some nodes would do if they were idle, and `can` whether they do now.
pub(super) fn survey(machine: &Machine, could: impl Fn(Mask) -> bool, can: impl Fn(Mask) -> bool) -> Vec<Hint> {
    let all = machine.mask(|_| true);
    let fewest = (1..=all).filter(|mask| could(*mask)).map(Mask::count_ones).min().unwrap_or(all.count_ones());
    (1..=all).filter(|mask| can(*mask)).map(|mask| Hint { mask, preferred: mask.count_ones() == fewest }).collect()
}

/// Merges the hints of each resource that has a preference. An empty list is a resource that cannot be had.
pub(super) fn merge(machine: &Machine, policy: &Topology, resources: &[Vec<Hint>]) -> Result<Affinity, Refusal> {
    let all = machine.mask(|_| true);
    let single = policy.alignment == Alignment::SingleNumaNode;
    let closeness =
        |mask: &Mask| (mask.count_ones(), if policy.closest && !single { machine.span(*mask) } else { 0 }, *mask);
    let preferred = |hints: &Vec<Hint>| -> Ids {
        hints.iter().filter(|it| it.preferred && (!single || it.mask.count_ones() == 1)).map(|it| it.mask).collect()
    };
    let agreed = resources.iter().map(preferred).reduce(|all, one| &all & &one).unwrap_or([all].into());
    match agreed.into_iter().min_by_key(closeness) {
        Some(mask) if single && mask == all => Ok(Affinity { nodes: Ids::new(), preferred: true }),
        Some(mask) => Ok(Affinity { nodes: machine.nodes_in(mask), preferred: true }),
        None if policy.alignment == Alignment::BestEffort => {
            // As wide as the most demanding resource needs; failing that just narrower, and only then wider.
            let narrowest = |hints: &Vec<Hint>| hints.iter().map(|it| it.mask.count_ones()).min();
            let width = resources.iter().filter_map(narrowest).max().unwrap_or(0);
            let rank = |mask: &Mask| (mask.count_ones() > width, mask.count_ones().abs_diff(width), closeness(mask));
            let best = overlaps(all, resources).into_iter().min_by_key(rank).unwrap_or(all);
            Ok(Affinity { nodes: machine.nodes_in(best), preferred: false })
        }
        None => Err(Refusal::reject("TopologyAffinityError", "Resources cannot be allocated with Topology locality")),
    }
}

/// Every set of nodes, but the empty one, that is the intersection of one hint of each resource.
///
/// Trying each combination would take billions of steps for four resources on eight nodes. The pairs whose
/// intersection contains a mask number the product of each side's supersets of it, and that sum can be undone.
fn overlaps(all: Mask, resources: &[Vec<Hint>]) -> Vec<Mask> {
    let sweep = |counts: &mut [i64], sign: i64| {
        for bit in (0..all.count_ones()).map(|place| 1 << place) {
            (0..counts.len()).filter(|mask| mask & bit == 0).for_each(|mask| counts[mask] += sign * counts[mask | bit]);
        }
    };
    let supersets = |masks: Vec<Mask>| {
        let mut counts = vec![0; all as usize + 1];
        masks.into_iter().for_each(|mask| counts[mask as usize] = 1);
        sweep(&mut counts, 1);
        counts
    };
    resources.iter().filter(|hints| !hints.is_empty()).fold(vec![all], |so_far, hints| {
        let left = supersets(so_far);
        let right = supersets(hints.iter().map(|it| it.mask).collect());
        let mut pairs: Vec<i64> = left.iter().zip(right).map(|(left, right)| left * right).collect();
        sweep(&mut pairs, -1);
        (1..=all).filter(|mask| pairs[*mask as usize] > 0).collect()
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::pod::simulation::seeded;

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn the_overlaps_are_those_that_trying_every_combination_finds(
            lists in prop::collection::vec(prop::collection::btree_set(1..32_u32, 1..6), 0..4),
        ) {
            let cross = |so_far: Ids, list: &Ids| so_far.iter().flat_map(|a| list.iter().map(move |b| a & b)).collect();
            let expected = lists.iter().fold(Ids::from([31]), cross).into_iter().filter(|mask| *mask != 0);
            let hints = |list: &Ids| list.iter().map(|mask| Hint { mask: *mask, preferred: false }).collect();
            prop_assert_eq!(overlaps(31, &Vec::from_iter(lists.iter().map(hints))), Vec::from_iter(expected));
        }
    }
}
