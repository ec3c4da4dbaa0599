//! What standard Ingresses add to the table. Where two ask for the same, the older has its way.

use std::collections::{BTreeMap, BTreeSet};

use super::backends::Backends;
use super::build::{Built, Objects};
use super::owners::Owners;
use super::{Fit, Host, Link, Route, Target, Tls, arrange, covering};
use crate::objects::ingress::{Backend, Ingress};
use crate::path;

/// By the host that a `tls` entry names: the namespace that has the entry, and its Secret.
type Offers<'a> = BTreeMap<&'a str, Vec<(&'a str, String)>>;

/// A path with no Service is kept, as its requests must not fall to a shorter one.
fn route_to(backend: &Backend, ingress: &Ingress, backends: &mut Backends, notes: &mut BTreeSet<String>) -> Route {
    let service = format!("{}/{}", ingress.meta.namespace, backend.service);
    let added = backends
        .add(&service, &backend.port, Default::default(), |port| Link { protocol: port.protocol, ..Link::default() });
    let targets =
        added.map_err(|why| notes.insert(why.to_string())).into_iter().map(|backend| Target { weight: 1, backend });
    Route {
        prefix: "/".into(),
        fit: Fit::Text,
        targets: targets.collect(),
        permits_insecure: !ingress.redirects,
        takes_websockets: true,
        ..Route::default()
    }
}

/// Gives each host the routes that apply beside its own, and the best certificate of those whom it admits. A name that
/// only a `tls` entry has becomes a host too, with the routes that would serve it anyway.
fn link(hosts: &mut BTreeMap<String, Host>, offers: &Offers, owners: &Owners, roots: &BTreeMap<String, Host>) {
    let serving = |name: &str| covering(name).find(|it| owners.of(it).is_some()).map(String::from);
    let only_secured = offers.keys().filter(|it| !hosts.contains_key(**it) && !roots.contains_key(**it));
    let all = hosts.keys().map(String::as_str).chain(only_secured.copied());
    let all = Vec::from_iter(all.filter_map(|name| Some((name.to_owned(), serving(name)?))));
    for (name, served_by) in all {
        let admits = |namespace: &str| owners.admits(&served_by, namespace);
        let mut offered = covering(&name).filter_map(|it| offers.get(&*it)).flatten();
        let tls =
            offered.find(|it| admits(it.0)).map(|it| Tls::Terminated { secret: it.1.clone(), only_newest: false });
        if tls.is_some() || name == served_by {
            let wider =
                covering(&name).skip(1).filter(|it| owners.of(it).is_some_and(admits)).map(String::from).collect();
            let host = hosts.entry(name.clone()).or_default();
            (host.tls, host.wider) = (tls, wider);
            arrange(&mut host.routes);
        }
    }
}

impl Objects {
    pub(super) fn add_ingresses<'a>(&'a self, owners: &Owners, backends: &mut Backends<'a>, built: &mut Built) {
        let mut all = Vec::from_iter(self.own_ingresses());
        all.sort_by_key(|it| &it.1.meta.created);
        let mut hosts = BTreeMap::<String, Host>::new();
        let mut offers = Offers::new();
        for (title, ingress) in all {
            let namespace = &ingress.meta.namespace;
            let mut notes = BTreeSet::new();
            let mut open = BTreeSet::new();
            for host in &ingress.hosts {
                if !owners.admits(host, namespace) {
                    notes.insert(owners.refusal(host, namespace));
                } else if built.table.hosts.contains_key(host) {
                    notes.insert(format!("host {host} belongs to an IngressRoute"));
                } else {
                    let default =
                        ingress.default_backend.as_ref().map(|it| route_to(it, ingress, backends, &mut notes));
                    let entry = hosts.entry(host.clone()).or_default();
                    entry.default_route = entry.default_route.take().or(default.map(Box::new));
                    open.insert(host);
                }
            }
            for it in ingress.paths.iter().filter(|it| open.contains(&it.host)) {
                let Some(prefix) = path::normal(&it.path) else {
                    notes.insert(format!("{:?} is not a path", it.path));
                    continue;
                };
                let route = Route {
                    prefix: prefix.into(),
                    fit: it.fit,
                    ..route_to(&it.backend, ingress, backends, &mut notes)
                };
                hosts.entry(it.host.clone()).or_default().routes.push(route);
            }
            for (host, named) in &ingress.tls {
                match self.certificate(namespace, named) {
                    Ok(secret) => {
                        notes.extend(self.uncovered(&secret, host));
                        offers.entry(host).or_default().push((namespace, secret));
                    }
                    Err(why) => _ = notes.insert(why.to_string()),
                }
            }
            built.notes.extend(notes.into_iter().map(|it| (format!("Ingress {title}"), it)));
        }
        link(&mut hosts, &offers, owners, &built.table.hosts);
        built.table.hosts.append(&mut hosts);
    }
}
