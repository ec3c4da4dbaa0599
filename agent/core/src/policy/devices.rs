//! Devices, as the topology policies see them.

use std::collections::{BTreeMap, BTreeSet};

use super::hint::{self, Hint};
use super::ids::Ids;
use super::machine::{Machine, Mask};
use crate::blocker::Blocker;
use crate::device::{self, Assignment, Inventory, Offer, Request};

/// A pod's requests for devices, and what there is to meet them. It is empty where no topology policy is in force.
#[derive(Clone, Debug, Default)]
pub struct DeviceStock {
    /// In container order.
    pub requests: Vec<Request>,
    /// Of the resources whose plugins are there.
    pub inventories: BTreeMap<String, Inventory>,
    /// What every pod holds or has earmarked.
    pub held: Vec<Assignment>,
}

/// Devices that are kept for a container from its admission until their plugin is asked, which may prefer others
/// on the same nodes.
#[derive(Clone, Debug, PartialEq)]
pub struct Earmark {
    pub assignment: Assignment,
    pub nodes: Ids,
}

impl DeviceStock {
    /// Whether any request has no devices yet.
    pub(super) fn lacks(&self, pod: &str) -> bool {
        self.requests.iter().any(|request| !self.held.iter().any(|it| it.serves(pod, request)))
    }

    /// What is on offer for the first of these requests that is not met. The error says what the pod waits for.
    pub(super) fn offer(&self, pod: &str, requests: &[Request]) -> Result<Option<Offer>, Blocker> {
        let next = device::next(pod, requests, &Vec::from_iter(&self.held), |name| self.inventories.get(name))?;
        Ok(next.map(|(_, offer)| offer))
    }

    /// For one request, whose predecessors are met.
    fn offer_for(&self, pod: &str, request: &Request) -> Result<Option<Offer>, Blocker> {
        let mut same = Vec::from_iter(self.requests.iter().filter(|it| it.resource == request.resource).cloned());
        same.truncate(same.iter().position(|it| it == request).map_or(0, |place| place + 1));
        self.offer(pod, &same)
    }

    fn ids_of(&self, test: impl Fn(&Assignment) -> bool) -> BTreeSet<String> {
        self.held.iter().filter(|it| test(it)).flat_map(Assignment::ids).collect()
    }

    pub(super) fn container_hints(&self, machine: &Machine, pod: &str, name: &str) -> Result<Vec<Vec<Hint>>, Blocker> {
        let mut all = Vec::new();
        for request in self.requests.iter().filter(|it| it.container == name) {
            let held = || Offer {
                reused: self.ids_of(|it| it.serves(pod, request)).into_iter().collect(),
                free: BTreeSet::new(),
                count: request.count,
            };
            all.extend(self.hints(machine, &request.resource, &self.offer_for(pod, request)?.unwrap_or_else(held)));
        }
        Ok(all)
    }

    /// For the most of each resource that the pod's containers have at one time.
    pub(super) fn pod_hints(&self, machine: &Machine, pod: &str) -> Vec<Vec<Hint>> {
        let of = |(resource, inventory): (&String, &Inventory)| {
            let mut lasting = 0_usize;
            let mut count = 0;
            for request in self.requests.iter().filter(|it| it.resource == *resource) {
                count = count.max(lasting.saturating_add(request.count));
                lasting = lasting.saturating_add(if request.transient { 0 } else { request.count });
            }
            let taken = self.ids_of(|it| it.resource == *resource);
            let free = inventory.iter().filter(|(id, it)| it.healthy && !taken.contains(*id)).map(|(id, _)| id.clone());
            let reused = self.ids_of(|it| it.resource == *resource && it.pod == pod).into_iter().collect();
            self.hints(machine, resource, &Offer { reused, free: free.collect(), count }).filter(|_| count > 0)
        };
        self.inventories.iter().filter_map(of).collect()
    }

    /// `None` for a resource whose plugin names no NUMA nodes.
    fn hints(&self, machine: &Machine, resource: &str, offer: &Offer) -> Option<Vec<Hint>> {
        let inventory =
            self.inventories.get(resource).filter(|all| all.values().any(|it| !it.numa_nodes.is_empty()))?;
        let masks = |ids: &mut dyn Iterator<Item = &String>| -> Vec<Mask> {
            let placed = ids.filter_map(|id| inventory.get(id)).filter(|it| !it.numa_nodes.is_empty());
            placed.map(|it| machine.mask(|node| it.numa_nodes.contains(&node.into()))).collect()
        };
        let all = masks(&mut inventory.keys());
        let own = masks(&mut offer.reused.iter());
        let free = masks(&mut offer.free.iter());
        let within = |devices: &[Mask], mask: Mask| devices.iter().filter(|it| *it & mask != 0).count();
        Some(hint::survey(
            machine,
            |mask| within(&all, mask) >= offer.count,
            |mask| within(&own, mask) == own.len() && own.len() + within(&free, mask) >= offer.count,
        ))
    }

    /// Sets devices aside for those of the container's requests that have none.
    pub(super) fn earmark(&mut self, pod: &str, container: &str, nodes: &Ids) -> Result<Vec<Earmark>, Blocker> {
        let mut all = Vec::new();
        for request in self.requests.iter().filter(|it| it.container == container) {
            let Some((offer, inventory)) = self.offer_for(pod, request)?.zip(self.inventories.get(&request.resource))
            else {
                continue;
            };
            let assignment = request.met_by(pod, offer.near(nodes, inventory).choose(&[]), inventory);
            self.held.push(assignment.clone());
            all.push(Earmark { assignment, nodes: nodes.clone() });
        }
        Ok(all)
    }
}
