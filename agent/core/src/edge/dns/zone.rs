//! The cluster's Services and their endpoints, cut down to what DNS needs.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use serde::{Deserialize, Serialize};
use serde_json::Value;

/// A Service's namespace and name.
pub type ServiceName = (String, String);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Service {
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

/// The ready endpoints of one EndpointSlice.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Slice {
    pub ports: Vec<Port>,
    pub endpoints: Vec<Endpoint>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Endpoint {
    pub address: IpAddr,
    pub hostname: Option<Box<str>>,
}

impl Endpoint {
    /// Its label under its Service's name.
    pub fn label(&self) -> String {
        self.hostname.as_deref().map_or_else(|| self.address.to_string().replace(['.', ':'], "-"), Into::into)
    }
}

/// What is stored for one Service. Only a headless one has slices here, so other pods come and go with no write.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Stored {
    name: ServiceName,
    service: Service,
    slices: BTreeMap<String, Slice>,
}

/// The two kinds arrive in any order, so each is kept without the other. Every change returns the Services whose
/// [`Stored`] form it changed.
#[derive(Debug, Default)]
pub struct Zone {
    services: BTreeMap<ServiceName, Service>,
    slices: BTreeMap<ServiceName, BTreeMap<String, Slice>>,
}

/// A slice's Service, its own name, and its content.
pub type NamedSlice = (ServiceName, String, Slice);

impl Zone {
    pub fn restore(records: impl IntoIterator<Item = Stored>) -> Self {
        let mut zone = Self::default();
        for Stored { name, service, slices } in records {
            zone.slices.extend((!slices.is_empty()).then(|| (name.clone(), slices)));
            zone.services.insert(name, service);
        }
        zone
    }

    pub fn stored(&self, name: &ServiceName) -> Option<Stored> {
        let slices = self.slices.get(name).filter(|_| self.is_headless(name)).cloned().unwrap_or_default();
        Some(Stored { name: name.clone(), service: self.services.get(name)?.clone(), slices })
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
        differing(&old, &self.slices).into_iter().filter(|it| self.is_headless(it)).collect()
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
        changed.retain(|it| self.is_headless(it));
        changed
    }

    fn is_headless(&self, name: &ServiceName) -> bool {
        self.services.get(name) == Some(&Service::Headless)
    }
}

fn differing<T: PartialEq>(old: &BTreeMap<ServiceName, T>, new: &BTreeMap<ServiceName, T>) -> BTreeSet<ServiceName> {
    old.keys().chain(new.keys()).filter(|name| old.get(*name) != new.get(*name)).cloned().collect()
}

pub fn read_service(object: Value) -> (ServiceName, Service) {
    let (meta, spec) = (&object["metadata"], &object["spec"]);
    let service = if spec["type"] == "ExternalName" {
        Service::Alias(text(&spec["externalName"]).trim_end_matches('.').to_lowercase())
    } else if spec["clusterIP"] == "None" {
        Service::Headless
    } else {
        Service::Addressed { addresses: addresses(&spec["clusterIPs"]).collect(), ports: ports(&spec["ports"]) }
    };
    ((text(&meta["namespace"]).into(), text(&meta["name"]).into()), service)
}

pub fn read_slice(object: Value) -> NamedSlice {
    let meta = &object["metadata"];
    // An unknown readiness counts as ready. The controller applies `publishNotReadyAddresses` to this condition.
    let ready = items(&object["endpoints"]).filter(|it| it["conditions"]["ready"] != false);
    let endpoints = ready.flat_map(|it| {
        let hostname = it["hostname"].as_str().filter(|name| !name.is_empty());
        addresses(&it["addresses"]).map(move |address| Endpoint { address, hostname: hostname.map(Into::into) })
    });
    let mut endpoints: Vec<_> = endpoints.collect();
    // The controller shuffles them, which is no change.
    endpoints.sort();
    let service = (text(&meta["namespace"]).into(), text(&meta["labels"]["kubernetes.io/service-name"]).into());
    (service, text(&meta["name"]).into(), Slice { ports: ports(&object["ports"]), endpoints })
}

fn ports(list: &Value) -> Vec<Port> {
    let port = |it: &Value| {
        let (name, protocol) = (text(&it["name"]).into(), it["protocol"].as_str().unwrap_or("TCP").to_lowercase());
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
