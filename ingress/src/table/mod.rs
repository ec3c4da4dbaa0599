//! The route table. It is a pure function of the objects, and what is kept on disk.

mod backends;
pub mod build;
mod check;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::objects::Protocol;
use crate::objects::route::{HealthCheck, Strategy};
use crate::path::is_under;

#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Table {
    /// An Ingress may have `*.DOMAIN`, and the empty name for any host.
    pub hosts: BTreeMap<String, Host>,
    pub backends: Vec<Backend>,
}

#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Host {
    /// By prefix. Of those with one prefix, the last goes first.
    pub routes: Vec<Route>,
    pub tls: Option<Tls>,
    /// With any, TLS leads to these and not to the routes.
    pub tcp: Box<[Target]>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Tls {
    Terminated { secret: String, only_newest: bool },
    Passthrough,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Route {
    pub prefix: String,
    pub fit: Fit,
    pub targets: Box<[Target]>,
    pub permits_insecure: bool,
    pub takes_websockets: bool,
    pub rewrite: Option<Box<str>>,
    pub timeout: Option<Duration>,
    pub retries: u32,
    pub try_timeout: Option<Duration>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Fit {
    #[default]
    Text,
    Segments,
    Exact,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Target {
    /// Above 0.
    pub weight: u32,
    /// An index into the table's.
    pub backend: usize,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Backend {
    /// `NAMESPACE/NAME`
    pub service: String,
    pub strategy: Strategy,
    pub link: Link,
    pub endpoints: Box<[SocketAddr]>,
}

/// How an endpoint is spoken to.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Link {
    pub protocol: Protocol,
    /// The authorities in PEM, and the name that the certificate must have.
    pub validation: Option<(Arc<str>, String)>,
    pub health: Option<Box<HealthCheck>>,
}

impl Table {
    /// With the name that it has here.
    pub fn host(&self, name: &str) -> Option<(&String, &Host)> {
        let wildcard = || self.hosts.get_key_value(&format!("*.{}", name.split_once('.')?.1));
        self.hosts.get_key_value(name).or_else(wildcard).or_else(|| self.hosts.get_key_value(""))
    }

    fn targets(&mut self) -> impl Iterator<Item = &mut Target> {
        self.hosts.values_mut().flat_map(|it| it.routes.iter_mut().flat_map(|it| &mut it.targets).chain(&mut it.tcp))
    }
}

impl Host {
    /// The longest that fits a normal path.
    pub fn route(&self, path: &str) -> Option<&Route> {
        let (mut routes, mut most) = (&self.routes[..], path.as_bytes());
        loop {
            let route;
            (route, routes) = routes[..routes.partition_point(|it| it.prefix.as_bytes() <= most)].split_last()?;
            let fits = match route.fit {
                Fit::Text => path.starts_with(&route.prefix),
                Fit::Segments => is_under(path, &route.prefix),
                Fit::Exact => path == route.prefix,
            };
            if fits {
                return Some(route);
            }
            most = &most[..most.iter().zip(route.prefix.bytes()).take_while(|(a, b)| *a == b).count()];
        }
    }
}
