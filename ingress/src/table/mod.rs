//! The route table. It is a pure function of the objects, and what is kept on disk.

mod backends;
pub mod build;
mod check;
mod ingresses;
mod owners;
#[cfg(test)]
mod tests;

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use self::check::not_opted_in;
use crate::objects::Protocol;
use crate::objects::route::{HealthCheck, Strategy};
use crate::path::is_under;

#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Table {
    /// An Ingress may have `*.DOMAIN`, and the empty name for any host.
    pub hosts: BTreeMap<String, Host>,
    pub backends: Vec<Backend>,
    /// Each host with each namespace that asks for it, in the order in which they first asked.
    #[serde(default)]
    pub claims: Vec<(String, String)>,
}

#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Host {
    /// By prefix. Of those with one prefix, the last goes first.
    pub routes: Vec<Route>,
    pub tls: Option<Tls>,
    /// With any, TLS leads to these and not to the routes.
    pub tcp: Box<[Target]>,
    /// An Ingress's `defaultBackend`.
    #[serde(default)]
    pub default_route: Option<Box<Route>>,
    /// The wildcard and the catch-all, if their routes apply where none of this host's does.
    #[serde(default)]
    pub wider: Box<[String]>,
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
    /// If not, HTTP is answered with a redirect, also where the host has no certificate.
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
    /// These serve only on the word of the node's agent.
    #[serde(default)]
    pub unready: Box<[SocketAddr]>,
}

/// How an endpoint is spoken to.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Link {
    pub protocol: Protocol,
    /// The authorities in PEM, and the name that the certificate must have.
    pub validation: Option<(Arc<str>, String)>,
    pub health: Option<Box<HealthCheck>>,
}

/// The names under which a host may be found, the most exact first.
fn covering(host: &str) -> impl Iterator<Item = Cow<'_, str>> {
    let wildcard = std::iter::once_with(|| host.split_once('.').filter(|it| it.0 != "*")).flatten();
    let any = (!host.is_empty()).then_some("".into());
    std::iter::once(host.into()).chain(wildcard.map(|it| format!("*.{}", it.1).into())).chain(any)
}

impl Table {
    /// With the name that it has here.
    pub fn host(&self, name: &str) -> Option<(&String, &Host)> {
        covering(name).find_map(|it| self.hosts.get_key_value(&*it))
    }

    /// A default backend gets only what no rule takes.
    pub fn route<'a>(&'a self, host: &'a Host, path: &str) -> Option<&'a Route> {
        let all = || std::iter::once(host).chain(host.wider.iter().filter_map(|it| self.hosts.get(it)));
        all().find_map(|it| it.route(path)).or_else(|| all().find_map(|it| it.default_route.as_deref()))
    }

    fn targets(&mut self) -> impl Iterator<Item = &mut Target> {
        self.hosts.values_mut().flat_map(|it| {
            let routes = it.routes.iter_mut().chain(it.default_route.as_deref_mut());
            routes.flat_map(|it| &mut it.targets).chain(&mut it.tcp)
        })
    }
}

/// Of routes with one prefix, an exact one goes first, and then the one that came first.
fn arrange(routes: &mut Vec<Route>) {
    routes.reverse();
    routes.sort_by(|a, b| (&a.prefix, a.fit == Fit::Exact).cmp(&(&b.prefix, b.fit == Fit::Exact)));
    routes.shrink_to_fit();
}

impl Host {
    /// The longest that fits a normal path.
    fn route(&self, path: &str) -> Option<&Route> {
        let mut routes = &self.routes[..];
        let mut most = path.as_bytes();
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
