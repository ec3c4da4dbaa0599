//! A result as a plugin builds it, with the parts that it acts on parsed.

use std::net::IpAddr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::fields::Fields;
use crate::error::Error;
use crate::json::Object;
use crate::kernel::link::Link;
use crate::kernel::route::Route;
use crate::result::Attached;
use crate::version::Version;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Outcome {
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub interfaces: Vec<Interface>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub ips: Vec<Ip>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub routes: Vec<Route>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dns: Option<Object>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Interface {
    pub name: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub mac: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub sandbox: String,
    #[serde(flatten)]
    pub rest: Object,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ip {
    pub address: IpNet,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gateway: Option<IpAddr>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub interface: Option<usize>,
}

impl Interface {
    /// `sandbox` is empty for a link of the host.
    pub fn of(link: &Link, sandbox: &str) -> Interface {
        let mac = link.mac.map(|mac| mac.to_string()).unwrap_or_default();
        Interface { name: link.name.clone(), mac, sandbox: sandbox.into(), rest: Object::new() }
    }

    pub fn is_in_pod(&self, ifname: &str) -> bool {
        self.name == ifname && !self.sandbox.is_empty()
    }
}

impl Outcome {
    pub fn read(value: Value, version: Version) -> Result<Outcome, Error> {
        Ok(serde_json::from_value(Attached::read(value, version)?.at(Version::LATEST)?)?)
    }

    pub fn at(&self, version: Version) -> Result<Value, Error> {
        Attached::read(serde_json::to_value(self)?, Version::LATEST)?.at(version)
    }

    /// The addresses of the pod's interface, and those that name no interface.
    pub fn ips_of(&self, ifname: &str) -> impl Iterator<Item = &Ip> {
        let on = |ip: &Ip| ip.interface.and_then(|index| self.interfaces.get(index));
        self.ips.iter().filter(move |ip| on(ip).is_none_or(|it| it.is_in_pod(ifname)))
    }

    /// Puts the addresses on the last of `interfaces`.
    pub fn attach(&mut self, interfaces: Vec<Interface>) {
        self.ips.iter_mut().for_each(|ip| ip.interface = interfaces.len().checked_sub(1));
        self.interfaces = interfaces;
    }
}

/// The field `routes`.
pub fn routes(parent: &mut Fields) -> Result<Vec<Route>, Error> {
    let read = |mut it: Fields| {
        let route = Route {
            dst: it.required("dst")?,
            gw: it.parsed("gw")?,
            mtu: it.positive("mtu")?,
            advmss: it.positive("advmss")?,
            priority: it.positive("priority")?,
            table: it.optional("table")?,
            scope: it.optional("scope")?,
        };
        it.finish();
        Ok(route)
    };
    parent.sections("routes")?.into_iter().map(read).collect()
}

/// The field `dns`, if it says anything.
pub fn dns(parent: &mut Fields) -> Result<Option<Object>, Error> {
    let mut given = parent.section("dns")?;
    let mut dns = Object::new();
    dns.extend(given.parsed::<String>("domain")?.map(|domain| ("domain".into(), domain.into())));
    for name in ["nameservers", "search", "options"] {
        let list = given.optional::<Vec<String>>(name)?.filter(|list| !list.is_empty());
        dns.extend(list.map(|list| (name.into(), list.into())));
    }
    given.finish();
    Ok(Some(dns).filter(|dns| !dns.is_empty()))
}
