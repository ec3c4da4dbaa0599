//! The cluster's Services and their endpoints, cut down to what DNS, the rules and the confinement to a site need.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use holdfast_formats::readiness::Verdicts;
use holdfast_formats::site::{Mates, Scope, Siting};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::services::routing::{Hints, Routing};
use super::services::sighting::Sightings;

/// A Service's namespace and name.
pub type ServiceName = (String, String);

#[derive(Clone, Debug, PartialEq)]
pub struct Service {
    pub shape: Shape,
    pub siting: Option<Box<Siting>>,
    /// Only where this node has rules for it.
    pub routing: Option<Box<Routing>>,
    /// Its `publishNotReadyAddresses`.
    pub ignores_readiness: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Shape {
    Addressed { addresses: Vec<IpAddr>, ports: Vec<Port> },
    Headless,
    Alias(String),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Port {
    pub name: String,
    /// In lower case.
    pub protocol: String,
    pub number: u16,
}

/// One EndpointSlice.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Slice {
    pub ports: Vec<Port>,
    /// Those that are ready.
    pub endpoints: Vec<Endpoint>,
    /// The others. A StatefulSetGrid's names do not wait for readiness, and offline one may become ready.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub unready: Vec<Endpoint>,
    /// Those that are terminating, and still serve.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub ending: Vec<Endpoint>,
    /// Its label says that it is for DNS alone, whatever its Service is.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub headless: bool,
}

/// The parts that are on, and need more of a Service than DNS does.
#[derive(Clone, Copy)]
pub struct Uses {
    pub sites: bool,
    pub rules: bool,
}

impl Service {
    /// Drops what this node has no use for.
    pub fn trim(&mut self, uses: Uses) {
        self.siting.take_if(|_| !uses.sites);
        self.routing.take_if(|_| !uses.rules);
    }
}

impl Slice {
    /// Drops what this node has no use for.
    pub fn trim(&mut self, uses: Uses) {
        if !uses.rules {
            self.unready.retain(|it| uses.sites && it.hostname.is_some());
            self.unready.shrink_to_fit();
            self.ending = Vec::new();
            for endpoint in self.endpoints.iter_mut().chain(&mut self.unready) {
                endpoint.hints = None;
                endpoint.node.take_if(|_| !uses.sites);
            }
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Endpoint {
    pub address: IpAddr,
    pub hostname: Option<Box<str>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub node: Option<Box<str>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub hints: Option<Box<Hints>>,
}

impl Endpoint {
    /// Its label under its Service's name.
    pub fn label(&self) -> String {
        self.hostname.as_deref().map_or_else(|| self.address.to_string().replace(['.', ':'], "-"), Into::into)
    }
}

/// What is stored for one Service. Only one that is headless, confined or routed has slices here, so other pods come
/// and go with no write.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Stored {
    name: ServiceName,
    service: Shape,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    siting: Option<Box<Siting>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    routing: Option<Box<Routing>>,
    #[serde(default, rename = "publishNotReadyAddresses", skip_serializing_if = "std::ops::Not::not")]
    ignores_readiness: bool,
    slices: BTreeMap<String, Slice>,
}

/// The two kinds arrive in any order, so each is kept without the other. Every change returns the Services whose
/// [`Stored`] form it changed.
#[derive(Debug, Default)]
pub struct Zone {
    services: BTreeMap<ServiceName, Service>,
    /// In the order of their names. Most Services have one, for which a map would take room for eleven.
    slices: BTreeMap<ServiceName, Vec<(String, Slice)>>,
    pub mates: Mates,
    /// They are never stored.
    sightings: Sightings,
}

/// A slice's Service, its own name, and its content.
pub type NamedSlice = (ServiceName, String, Slice);
/// Whether a list speaks for the Service of this name.
pub type Covers<'a> = &'a dyn Fn(&ServiceName) -> bool;

impl Zone {
    pub fn restore(records: impl IntoIterator<Item = Stored>) -> Self {
        let mut zone = Self::default();
        for Stored { name, service, siting, routing, ignores_readiness, slices } in records {
            zone.slices.extend((!slices.is_empty()).then(|| (name.clone(), sorted(slices))));
            zone.services.insert(name, Service { shape: service, siting, routing, ignores_readiness });
        }
        zone
    }

    pub fn stored(&self, name: &ServiceName) -> Option<Stored> {
        let slices = self.slices.get(name).filter(|_| self.needs_slices(name)).into_iter().flatten().cloned().collect();
        let Service { shape, siting, routing, ignores_readiness } = self.services.get(name)?.clone();
        Some(Stored { name: name.clone(), service: shape, siting, routing, ignores_readiness, slices })
    }

    pub fn services(&self) -> &BTreeMap<ServiceName, Service> {
        &self.services
    }

    pub fn slices(&self, name: &ServiceName) -> impl Iterator<Item = &Slice> + use<'_> {
        self.slices.get(name).into_iter().flatten().map(|it| &it.1)
    }

    /// Those that its rules go by.
    pub fn routed_slices(&self, name: &ServiceName) -> impl Iterator<Item = &Slice> + use<'_> {
        self.slices(name).filter(|it| !it.headless)
    }

    /// The endpoints of one of a Service's slices that are ready, by the cluster's word or by a later sighting.
    pub fn ready<'a>(&'a self, name: &ServiceName, slice: &'a Slice) -> impl Iterator<Item = &'a Endpoint> + use<'a> {
        let is_sighted =
            !self.sightings.0.is_empty() && self.services.get(name).is_some_and(|it| !it.ignores_readiness);
        let seen = move |it| is_sighted.then(|| self.sightings.is_ready(it)).flatten();
        let recovered = slice.unready.iter().filter(move |it| seen(it) == Some(true) && !slice.ending.contains(it));
        slice.endpoints.iter().filter(move |it| seen(it) != Some(false)).chain(recovered)
    }

    /// The same for those that are terminating, and still serve.
    pub fn ending<'a>(&'a self, slice: &'a Slice) -> impl Iterator<Item = &'a Endpoint> + use<'a> {
        slice.ending.iter().filter(|it| self.sightings.is_ready(it) != Some(false))
    }

    /// Returns the Services that have an endpoint which is now seen otherwise.
    pub fn sight(&mut self, sightings: Sightings) -> BTreeSet<ServiceName> {
        let earlier = std::mem::replace(&mut self.sightings, sightings);
        let differs = |slice: &Slice| {
            let mut all = slice.endpoints.iter().chain(&slice.unready);
            all.any(|it| earlier.is_ready(it) != self.sightings.is_ready(it))
        };
        let all = self.slices.iter().filter(|_| earlier != self.sightings);
        all.filter(|(_, slices)| slices.iter().any(|it| differs(&it.1))).map(|it| it.0.clone()).collect()
    }

    /// What is seen of each endpoint, where anything is.
    pub fn verdicts(&self) -> Verdicts {
        let heeding = self.slices.iter().filter(|it| self.services.get(it.0).is_some_and(|it| !it.ignores_readiness));
        let all = heeding.flat_map(|it| it.1).flat_map(|it| it.1.endpoints.iter().chain(&it.1.unready));
        all.filter_map(|it| Some((it.address, self.sightings.is_ready(it)?))).collect()
    }

    /// Takes these for all the Services that `covers` picks.
    pub fn list_services(&mut self, all: Vec<(ServiceName, Service)>, covers: Covers) -> BTreeSet<ServiceName> {
        replace(&mut self.services, all.into_iter().collect(), covers)
    }

    pub fn put_service(&mut self, name: ServiceName, service: Option<Service>) -> BTreeSet<ServiceName> {
        let old = self.services.remove(&name);
        let changed = (old != service).then(|| name.clone());
        self.services.extend(service.map(|service| (name, service)));
        changed.into_iter().collect()
    }

    /// The same for their slices.
    pub fn list_slices(&mut self, all: Vec<NamedSlice>, covers: Covers) -> BTreeSet<ServiceName> {
        let mut listed = BTreeMap::<_, Vec<_>>::new();
        for (service, name, slice) in all {
            listed.entry(service).or_insert_with(|| Vec::with_capacity(1)).push((name, slice));
        }
        listed.values_mut().for_each(|it| *it = sorted(std::mem::take(it)));
        replace(&mut self.slices, listed, covers).into_iter().filter(|it| self.needs_slices(it)).collect()
    }

    pub fn put_slice(&mut self, service: ServiceName, name: String, slice: Option<Slice>) -> BTreeSet<ServiceName> {
        let mut changed = BTreeSet::new();
        let known =
            self.slices.get_mut(&service).and_then(|all| all.iter_mut().find(|it| it.0 == name)).map(|it| &mut it.1);
        if let (Some(known), Some(slice)) = (known, &slice) {
            let is_news = std::mem::replace(known, slice.clone()) != *slice;
            return BTreeSet::from_iter((is_news && self.needs_slices(&service)).then_some(service));
        }
        // A change of label moves a slice to another Service.
        self.slices.retain(|owner, all| {
            changed.extend(
                (owner.0 == service.0 && all.extract_if(.., |it| it.0 == name).count() > 0).then(|| owner.clone()),
            );
            !all.is_empty()
        });
        if let Some(slice) = slice {
            let all = self.slices.entry(service.clone()).or_default();
            *all = sorted(all.drain(..).chain([(name, slice)]));
            changed.insert(service);
        }
        changed.retain(|it| self.needs_slices(it));
        changed
    }

    /// Whose endpoints of a Service this node is to use.
    pub fn scope(&self, name: &ServiceName) -> Scope {
        let Some(siting) = self.services.get(name).and_then(|it| it.siting.as_ref()) else { return Scope::All };
        let serving = self.slices(name).flat_map(|it| self.ready(name, it)).filter_map(|it| it.node.as_deref());
        self.mates.scope(&siting.topology_keys, &serving.collect())
    }

    fn needs_slices(&self, name: &ServiceName) -> bool {
        self.services
            .get(name)
            .is_some_and(|it| it.shape == Shape::Headless || it.siting.is_some() || it.routing.is_some())
    }
}

fn sorted(slices: impl IntoIterator<Item = (String, Slice)>) -> Vec<(String, Slice)> {
    let mut all = exact(slices);
    all.sort_unstable_by(|one, other| one.0.cmp(&other.0));
    all
}

/// With no room to grow, which adds up over thousands of Services.
pub(super) fn exact<T>(items: impl IntoIterator<Item = T>) -> Vec<T> {
    let mut all = Vec::from_iter(items);
    all.shrink_to_fit();
    all
}

/// Returns the names that differ.
fn replace<T: PartialEq>(
    known: &mut BTreeMap<ServiceName, T>,
    mut listed: BTreeMap<ServiceName, T>,
    covers: Covers,
) -> BTreeSet<ServiceName> {
    let old = BTreeMap::from_iter(known.extract_if(.., |name, _| covers(name)));
    let differing =
        old.keys().chain(listed.keys()).filter(|name| old.get(*name) != listed.get(*name)).cloned().collect();
    known.append(&mut listed);
    differing
}

pub fn read_service(object: Value) -> (ServiceName, Service) {
    let meta = &object["metadata"];
    let spec = &object["spec"];
    let shape = if spec["type"] == "ExternalName" {
        Shape::Alias(text(&spec["externalName"]).trim_end_matches('.').to_lowercase())
    } else if spec["clusterIP"] == "None" {
        Shape::Headless
    } else {
        Shape::Addressed { addresses: exact(addresses(&spec["clusterIPs"])), ports: ports(&spec["ports"], "port") }
    };
    let routing = matches!(shape, Shape::Addressed { .. }).then(|| Routing::of(&object)).flatten();
    (
        (text(&meta["namespace"]).into(), text(&meta["name"]).into()),
        Service {
            shape,
            siting: Siting::of(meta),
            routing,
            ignores_readiness: spec["publishNotReadyAddresses"] == true,
        },
    )
}

pub fn read_slice(object: Value) -> NamedSlice {
    let meta = &object["metadata"];
    let those = |is_wanted: fn(&Value) -> bool| {
        let mut all = exact(items(&object["endpoints"]).filter(|it| is_wanted(it)).flat_map(|it| {
            let word = |key| it[key].as_str().filter(|it| !it.is_empty()).map(Into::into);
            addresses(&it["addresses"]).map(move |address| Endpoint {
                address,
                hostname: word("hostname"),
                node: word("nodeName"),
                hints: Hints::of(&it["hints"]),
            })
        }));
        // The controller shuffles them, which is no change.
        all.sort();
        all
    };
    // An unknown readiness counts as ready. The controller applies `publishNotReadyAddresses` to this condition.
    let endpoints = those(|it| it["conditions"]["ready"] != false);
    let unready = those(|it| it["conditions"]["ready"] == false);
    let ending = those(|it| {
        let is = &it["conditions"];
        is["ready"] == false && is["serving"] != false && is["terminating"] == true
    });
    let service = (text(&meta["namespace"]).into(), text(&meta["labels"]["kubernetes.io/service-name"]).into());
    let headless = meta["labels"]["service.kubernetes.io/headless"].is_string();
    let ports = ports(&object["ports"], "port");
    (service, text(&meta["name"]).into(), Slice { ports, endpoints, unready, ending, headless })
}

/// Those that have a number in this field.
pub(super) fn ports(list: &Value, field: &str) -> Vec<Port> {
    let port = |it: &Value| {
        let name = text(&it["name"]).into();
        let protocol = it["protocol"].as_str().unwrap_or("TCP").to_lowercase();
        Some(Port { name, protocol, number: it[field].as_u64()?.try_into().ok()? })
    };
    exact(items(list).filter_map(port))
}

pub(super) fn addresses(list: &Value) -> impl Iterator<Item = IpAddr> {
    items(list).filter_map(|it| text(it).parse().ok())
}

pub(super) fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

pub(super) fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}
