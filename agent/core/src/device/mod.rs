//! Which devices a container gets.

pub mod checkpoint;
pub mod health;

use std::collections::{BTreeMap, BTreeSet};

use holdfast_formats::names::is_extended_resource;

use crate::blocker::{Blocker, Shortfall};
use crate::model::Pod;
use crate::policy::ids::Ids;

/// What one container asks of one resource.
#[derive(Clone, Debug, PartialEq)]
pub struct Request {
    pub container: String,
    /// A plain init container, whose devices later containers may reuse.
    pub transient: bool,
    pub resource: String,
    pub count: usize,
}

/// What a pod asks of extended resources, in container order. Those that no plugin serves are among them.
pub fn requests(pod: &Pod) -> Vec<Request> {
    let inits = pod.spec.init_containers.iter().map(|it| (it, !it.is_sidecar()));
    let mut all = Vec::new();
    for (container, transient) in inits.chain(pod.spec.containers.iter().map(|it| (it, false))) {
        let is_a_plugins = |name: &String| is_extended_resource(name) && !container.claimed_resources.contains(name);
        for (name, amount) in
            container.resources.limits.iter().filter(|(name, it)| is_a_plugins(name) && it.value() > 0)
        {
            let count = amount.value().try_into().unwrap_or(usize::MAX);
            all.push(Request { container: container.name.clone(), transient, resource: name.clone(), count });
        }
    }
    all
}

impl Request {
    /// The assignment of these devices, before their plugin has answered.
    pub fn met_by(&self, pod: &str, ids: BTreeSet<String>, inventory: &Inventory) -> Assignment {
        let nodes = |id: &String| inventory.get(id).map(|it| it.numa_nodes.clone()).unwrap_or_default();
        Assignment {
            pod: pod.into(),
            container: self.container.clone(),
            resource: self.resource.clone(),
            devices: ids.iter().map(|id| (id.clone(), nodes(id))).collect(),
            ..Assignment::default()
        }
    }
}

/// One device, as its plugin lists it.
#[derive(Clone, Debug, PartialEq)]
pub struct Device {
    pub healthy: bool,
    pub numa_nodes: Vec<i64>,
}

/// A plugin's devices by id.
pub type Inventory = BTreeMap<String, Device>;

/// The devices of one resource that one container holds.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Assignment {
    pub pod: String,
    pub container: String,
    pub resource: String,
    /// Each id with its NUMA nodes.
    pub devices: BTreeMap<String, Vec<i64>>,
    /// The plugin's `ContainerAllocateResponse`, encoded.
    pub answer: Vec<u8>,
    /// The boot in which the plugin answered. The kubelet does not record it.
    pub boot: Option<String>,
}

impl Assignment {
    pub fn serves(&self, pod: &str, request: &Request) -> bool {
        self.pod == pod && self.container == request.container && self.resource == request.resource
    }

    pub fn ids(&self) -> Vec<String> {
        self.devices.keys().cloned().collect()
    }
}

/// What a request may choose from. There is always enough.
#[derive(Clone, Debug, PartialEq)]
pub struct Offer {
    /// Left by the pod's own init containers. These come first, as the scheduler counts on it.
    pub reused: Vec<String>,
    pub free: BTreeSet<String>,
    pub count: usize,
}

impl Offer {
    /// Leaves only the devices on these NUMA nodes to choose from. Where those are too few, all of them are a must.
    pub fn near(mut self, nodes: &Ids, inventory: &Inventory) -> Self {
        let is_near = |id: &String| {
            inventory.get(id).is_some_and(|it| nodes.iter().any(|node| it.numa_nodes.contains(&(*node).into())))
        };
        let (near, far): (BTreeSet<_>, _) = self.free.into_iter().partition(is_near);
        if self.reused.len() + near.len() > self.count {
            return Self { free: near, ..self };
        }
        self.reused.extend(near);
        Self { free: far, ..self }
    }

    /// Takes the plugin's preference as far as it names devices on offer, then the lowest ids.
    pub fn choose(&self, preferred: &[String]) -> BTreeSet<String> {
        let mut chosen = BTreeSet::new();
        for id in self.reused.iter().chain(preferred.iter().filter(|id| self.free.contains(*id))).chain(&self.free) {
            if chosen.len() < self.count {
                chosen.insert(id.clone());
            }
        }
        chosen
    }
}

/// The first of a pod's requests that `held`, every pod's assignments, does not meet yet, with what
/// is on offer for it. `inventory` is `None` while a resource's plugin is away. The error says what
/// the pod waits for, and covers the later requests too, so that no plugin is troubled in vain.
pub fn next<'a, 'i>(
    pod: &str,
    requests: &'a [Request],
    held: &[&Assignment],
    inventory: impl Fn(&str) -> Option<&'i Inventory>,
) -> Result<Option<(&'a Request, Offer)>, Blocker> {
    let mut taken: BTreeSet<(&str, String)> =
        held.iter().flat_map(|one| one.devices.keys().map(|id| (one.resource.as_str(), id.clone()))).collect();
    let mut reusable: BTreeMap<&str, BTreeSet<String>> = BTreeMap::new();
    let mut first = None;
    for request in requests.iter().filter(|request| request.count > 0) {
        let Request { container, resource, count, .. } = request;
        let short = |shortfall| Blocker::Device(resource.clone(), shortfall);
        let devices = inventory(resource).ok_or_else(|| short(Shortfall::PluginAway))?;
        let healthy = |id: &String| devices.get(id).is_some_and(|device| device.healthy);
        let reusable = reusable.entry(resource).or_default();
        let chosen = if let Some(assignment) = held.iter().find(|one| one.serves(pod, request)) {
            let had = assignment.devices.len();
            if had != *count {
                return Err(short(Shortfall::CountChanged { container: container.clone(), held: had, wanted: *count }));
            }
            if let Some(id) = assignment.devices.keys().find(|id| !healthy(id)) {
                return Err(short(Shortfall::Unhealthy { container: container.clone(), device: id.clone() }));
            }
            assignment.devices.keys().cloned().collect()
        } else {
            let free = devices.keys().filter(|id| healthy(id) && !taken.contains(&(resource, (*id).clone())));
            let reused = reusable.iter().take(*count).cloned().collect();
            let offer = Offer { reused, free: free.cloned().collect(), count: *count };
            let enough = offer.reused.len() + offer.free.len();
            if enough < *count {
                return Err(short(Shortfall::TooFew { container: container.clone(), wanted: *count, free: enough }));
            }
            let chosen = offer.choose(&[]);
            taken.extend(chosen.iter().map(|id| (resource.as_str(), id.clone())));
            first.get_or_insert((request, offer));
            chosen
        };
        if request.transient {
            reusable.extend(chosen);
        } else {
            reusable.retain(|id| !chosen.contains(id));
        }
    }
    Ok(first)
}

/// The pod's assignments to give up, because a device of theirs has gone or is unhealthy, and others can take its place.
/// A container that `runs` keeps what it has.
pub fn replaceable<'i>(
    pod: &str,
    requests: &[Request],
    held: &[&Assignment],
    inventory: impl Fn(&str) -> Option<&'i Inventory>,
    runs: impl Fn(&str) -> bool,
) -> Vec<Assignment> {
    let is_lost = |one: &&Assignment| {
        let lacks = |all: &Inventory| one.devices.keys().any(|id| all.get(id).is_none_or(|it| !it.healthy));
        one.pod == pod && !runs(&one.container) && inventory(&one.resource).is_some_and(lacks)
    };
    let (lost, kept): (Vec<&Assignment>, Vec<_>) = held.iter().copied().partition(is_lost);
    let can_be_met = !lost.is_empty() && next(pod, requests, &kept, inventory).is_ok();
    lost.into_iter().filter(|_| can_be_met).cloned().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn request(container: &str, count: usize) -> Request {
        Request { container: container.into(), transient: container.starts_with("init"), resource: "r".into(), count }
    }

    /// Devices a to d, of which `sick` are unhealthy.
    fn inventory(sick: &str) -> Inventory {
        "abcd".chars().map(|id| (id.into(), Device { healthy: !sick.contains(id), numa_nodes: vec![] })).collect()
    }

    /// Meets all requests, and returns each container's devices.
    fn assign(held: &mut Vec<Assignment>, pod: &str, requests: &[Request], sick: &str) -> Result<Vec<String>, Blocker> {
        let devices = inventory(sick);
        while let Some((request, offer)) = next(pod, requests, &held.iter().collect::<Vec<_>>(), |_| Some(&devices))? {
            held.push(Assignment {
                pod: pod.into(),
                container: request.container.clone(),
                resource: request.resource.clone(),
                devices: offer.choose(&[]).into_iter().map(|id| (id, vec![])).collect(),
                ..Assignment::default()
            });
        }
        Ok(held.iter().filter(|one| one.pod == pod).map(|one| one.ids().concat()).collect())
    }

    #[test]
    fn later_containers_reuse_an_init_containers_devices_but_not_a_sidecars() {
        let requests = [request("init", 2), request("sidecar", 1), request("init2", 2), request("app", 3)];
        assert_eq!(assign(&mut vec![], "p", &requests, "").unwrap(), ["ab", "a", "bc", "bcd"]);
    }

    #[test]
    fn a_pod_that_cannot_have_everything_is_offered_nothing() {
        let mut held = vec![];
        assert_eq!(assign(&mut held, "p", &[request("app", 1)], "a").unwrap(), ["b"]);
        let error = assign(&mut held, "q", &[request("one", 1), request("two", 2)], "a").unwrap_err();
        assert_eq!(
            (error.to_string().as_str(), held.len()),
            ("container \"two\" waits for 2 of r; healthy and free: 1", 1)
        );
    }

    #[test]
    fn a_record_stands_only_with_its_plugin_its_health_and_its_count() {
        let mut held = vec![];
        let requests = [request("app", 1)];
        assert_eq!(assign(&mut held, "p", &requests, "a").unwrap(), ["b"]);
        assert_eq!(assign(&mut held, "p", &requests, "").unwrap(), ["b"]);
        assert!(assign(&mut held, "p", &requests, "b").unwrap_err().to_string().contains("\"b\" of r to be healthy"));
        assert!(
            assign(&mut held, "p", &[request("app", 2)], "").unwrap_err().to_string().contains("cannot change to 2")
        );
        assert_eq!(
            next("p", &requests, &[&held[0]], |_| None),
            Err(Blocker::Device("r".into(), Shortfall::PluginAway))
        );
        assert_eq!(next("p", &[request("app", 0)], &[], |_| None), Ok(None));
    }

    #[test]
    fn a_lost_device_is_given_up_only_by_a_container_that_is_down_and_only_for_another() {
        let mut held = vec![];
        let requests = [request("app", 1)];
        assign(&mut held, "p", &requests, "").unwrap();
        assign(&mut held, "q", &[request("app", 2)], "").unwrap();
        let mut unplugged = inventory("");
        unplugged.remove("a");
        for (devices, runs, expected) in [
            (inventory(""), false, 0),
            (unplugged.clone(), false, 1),
            (unplugged, true, 0),
            (inventory("a"), false, 1),
            (inventory("ad"), false, 0),
        ] {
            let lost = replaceable("p", &requests, &Vec::from_iter(&held), |_| Some(&devices), |_| runs);
            assert_eq!(lost, held[..expected], "{devices:?}");
        }
    }

    #[test]
    fn a_preference_counts_only_for_devices_on_offer() {
        let ids = |text: &str| text.chars().map(String::from).collect::<Vec<_>>();
        let offer = Offer { reused: ids("e"), free: ids("abcd").into_iter().collect(), count: 3 };
        for (preferred, chosen) in [("", "abe"), ("dcb", "cde"), ("xdde", "ade")] {
            assert_eq!(Vec::from_iter(offer.choose(&ids(preferred))), ids(chosen));
        }
    }

    #[test]
    fn any_pod_that_the_scheduler_would_place_fits_and_shares_nothing_at_once() {
        for shape in 0..8 * 4usize.pow(3) {
            let one = |i: usize| Request {
                transient: shape >> i & 1 == 1,
                ..request(&i.to_string(), 1 + (shape >> (3 + 2 * i)) % 4)
            };
            let requests = [one(0), one(1), one(2)];
            let lasting =
                |end| requests[..end].iter().filter(|r: &&Request| !r.transient).map(|r| r.count).sum::<usize>();
            let peak = (0..3).map(|i| lasting(i) + requests[i].count).max().unwrap();
            let outcome = assign(&mut vec![], "p", &requests, "");
            assert_eq!(outcome.is_ok(), peak <= 4, "{requests:?}");
            let Ok(ids) = outcome else { continue };
            for (early, late) in [(0, 1), (0, 2), (1, 2)] {
                assert!(requests[early].transient || !ids[early].chars().any(|id| ids[late].contains(id)), "{ids:?}");
            }
        }
    }
}
