//! The cluster's Services and their endpoints, cut down to what DNS and the confinement to a site need.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use holdfast_formats::site::{Mates, Scope, Siting};
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// A Service's namespace and name.
pub type ServiceName = (String, String);

#[derive(Clone, Debug, PartialEq)]
pub struct Service {
    pub shape: Shape,
    pub siting: Option<Box<Siting>>,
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
    /// The others that have a hostname. A StatefulSetGrid's names do not wait for readiness.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub unready: Vec<Endpoint>,
}

impl Slice {
    /// Drops what only a node with sites on has a use for.
    pub fn forget_sites(&mut self) {
        self.unready = Vec::new();
        self.endpoints.iter_mut().for_each(|it| it.node = None);
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Endpoint {
    pub address: IpAddr,
    pub hostname: Option<Box<str>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub node: Option<Box<str>>,
}

impl Endpoint {
    /// Its label under its Service's name.
    pub fn label(&self) -> String {
        self.hostname.as_deref().map_or_else(|| self.address.to_string().replace(['.', ':'], "-"), Into::into)
    }
}

/// What is stored for one Service. Only one that is headless or confined has slices here, so other pods come and go
/// with no write.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Stored {
    name: ServiceName,
    service: Shape,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    siting: Option<Box<Siting>>,
    slices: BTreeMap<String, Slice>,
}

/// The two kinds arrive in any order, so each is kept without the other. Every change returns the Services whose
/// [`Stored`] form it changed.
#[derive(Debug, Default)]
pub struct Zone {
    services: BTreeMap<ServiceName, Service>,
    slices: BTreeMap<ServiceName, BTreeMap<String, Slice>>,
    pub mates: Mates,
}

/// A slice's Service, its own name, and its content.
pub type NamedSlice = (ServiceName, String, Slice);

impl Zone {
    pub fn restore(records: impl IntoIterator<Item = Stored>) -> Self {
        let mut zone = Self::default();
        for Stored { name, service, siting, slices } in records {
            zone.slices.extend((!slices.is_empty()).then(|| (name.clone(), slices)));
            zone.services.insert(name, Service { shape: service, siting });
        }
        zone
    }

    pub fn stored(&self, name: &ServiceName) -> Option<Stored> {
        let slices = self.slices.get(name).filter(|_| self.needs_slices(name)).cloned().unwrap_or_default();
        let Service { shape, siting } = self.services.get(name)?.clone();
        Some(Stored { name: name.clone(), service: shape, siting, slices })
    }

    pub fn services(&self) -> &BTreeMap<ServiceName, Service> {
        &self.services
    }

    pub fn slices(&self, name: &ServiceName) -> impl Iterator<Item = &Slice> + use<'_> {
        self.slices.get(name).into_iter().flat_map(BTreeMap::values)
    }

    pub fn list_services(&mut self, all: Vec<(ServiceName, Service)>) -> BTreeSet<ServiceName> {
        let old = std::mem::replace(&mut self.services, all.into_iter().collect());
        differing(&old, &self.services)
    }

    pub fn put_service(&mut self, name: ServiceName, service: Option<Service>) -> BTreeSet<ServiceName> {
        let old = self.services.remove(&name);
        let changed = (old != service).then(|| name.clone());
        self.services.extend(service.map(|service| (name, service)));
        changed.into_iter().collect()
    }

    pub fn list_slices(&mut self, all: Vec<NamedSlice>) -> BTreeSet<ServiceName> {
        let old = std::mem::take(&mut self.slices);
        for (service, name, slice) in all {
            self.slices.entry(service).or_default().insert(name, slice);
        }
        differing(&old, &self.slices).into_iter().filter(|it| self.needs_slices(it)).collect()
    }

    pub fn put_slice(&mut self, service: ServiceName, name: String, slice: Option<Slice>) -> BTreeSet<ServiceName> {
        let mut changed = BTreeSet::new();
        if slice.is_some() && self.slices.get(&service).and_then(|all| all.get(&name)) == slice.as_ref() {
            return changed;
        }
        // A change of label moves a slice to another Service.
        self.slices.retain(|owner, all| {
            changed.extend((owner.0 == service.0 && all.remove(&name).is_some()).then(|| owner.clone()));
            !all.is_empty()
        });
        if let Some(slice) = slice {
            self.slices.entry(service.clone()).or_default().insert(name, slice);
            changed.insert(service);
        }
        changed.retain(|it| self.needs_slices(it));
        changed
    }

    /// Whose endpoints of a Service this node is to use.
    pub fn scope(&self, name: &ServiceName) -> Scope {
        let Some(siting) = self.services.get(name).and_then(|it| it.siting.as_ref()) else { return Scope::All };
        let serving = self.slices(name).flat_map(|it| &it.endpoints).filter_map(|it| it.node.as_deref());
        self.mates.scope(&siting.topology_keys, &serving.collect())
    }

    fn needs_slices(&self, name: &ServiceName) -> bool {
        self.services.get(name).is_some_and(|it| it.shape == Shape::Headless || it.siting.is_some())
    }
}

fn differing<T: PartialEq>(old: &BTreeMap<ServiceName, T>, new: &BTreeMap<ServiceName, T>) -> BTreeSet<ServiceName> {
    old.keys().chain(new.keys()).filter(|name| old.get(*name) != new.get(*name)).cloned().collect()
}

pub fn read_service(object: Value) -> (ServiceName, Service) {
    let meta = &object["metadata"];
    let spec = &object["spec"];
    let shape = if spec["type"] == "ExternalName" {
        Shape::Alias(text(&spec["externalName"]).trim_end_matches('.').to_lowercase())
    } else if spec["clusterIP"] == "None" {
        Shape::Headless
    } else {
        Shape::Addressed { addresses: addresses(&spec["clusterIPs"]).collect(), ports: ports(&spec["ports"]) }
    };
    ((text(&meta["namespace"]).into(), text(&meta["name"]).into()), Service { shape, siting: Siting::of(meta) })
}

pub fn read_slice(object: Value) -> NamedSlice {
    let meta = &object["metadata"];
    // An unknown readiness counts as ready. The controller applies `publishNotReadyAddresses` to this condition.
    let of_readiness = |is_ready: bool| {
        let all = items(&object["endpoints"]).filter(|it| (it["conditions"]["ready"] != false) == is_ready);
        let mut all = Vec::from_iter(all.flat_map(|it| {
            let [hostname, node] = ["hostname", "nodeName"].map(|key| it[key].as_str().filter(|it| !it.is_empty()));
            let at =
                move |address| Endpoint { address, hostname: hostname.map(Into::into), node: node.map(Into::into) };
            addresses(&it["addresses"]).map(at).filter(|it| is_ready || it.hostname.is_some())
        }));
        // The controller shuffles them, which is no change.
        all.sort();
        all
    };
    let endpoints = of_readiness(true);
    let unready = of_readiness(false);
    let service = (text(&meta["namespace"]).into(), text(&meta["labels"]["kubernetes.io/service-name"]).into());
    (service, text(&meta["name"]).into(), Slice { ports: ports(&object["ports"]), endpoints, unready })
}

fn ports(list: &Value) -> Vec<Port> {
    let port = |it: &Value| {
        let name = text(&it["name"]).into();
        let protocol = it["protocol"].as_str().unwrap_or("TCP").to_lowercase();
        Some(Port { name, protocol, number: it["port"].as_u64()?.try_into().ok()? })
    };
    items(list).filter_map(port).collect()
}

fn addresses(list: &Value) -> impl Iterator<Item = IpAddr> {
    items(list).filter_map(|it| text(it).parse().ok())
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}
