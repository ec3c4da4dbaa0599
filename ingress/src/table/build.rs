//! From all the objects to the table, and to each IngressRoute's status.

use std::collections::{BTreeMap, BTreeSet};

use holdfast_formats::names::is_subdomain;
use holdfast_formats::site::Mates;
use holdfast_formats::{Invalid, invalid};

use super::backends::Backends;
use super::check::{Checked, Checker, Step};
use super::owners::Owners;
use super::{Fit, Host, Route, Table, Target, Tls, arrange};
use crate::certificates::{Certificates, Secret};
use crate::objects::ingress::Ingress;
use crate::objects::route::IngressRoute;
use crate::objects::{All, Delegation, Service, Slice};
use crate::path;

const MAX_DEPTH: usize = 32;

#[derive(Default)]
pub struct Objects {
    pub routes: All<IngressRoute>,
    pub ingresses: All<Ingress>,
    pub services: All<Service>,
    pub slices: All<Slice>,
    pub secrets: All<Secret>,
    pub delegations: All<Delegation>,
    pub certificates: Certificates,
    pub mates: Mates,
    pub class: String,
    pub is_default_class: bool,
    /// Empty for all.
    pub root_namespaces: Vec<String>,
    /// Those whose Secrets may not be read.
    pub closed_namespaces: BTreeSet<String>,
    /// Those of the last table.
    pub earlier_claims: Vec<(String, String)>,
}

#[derive(Default)]
pub struct Built {
    pub table: Table,
    pub verdicts: BTreeMap<String, Verdict>,
    /// What is amiss with Ingresses, which have no status for it, and certificates that do not cover their hosts.
    pub notes: Vec<(String, String)>,
}

#[derive(Clone, Debug, PartialEq, Hash)]
pub struct Verdict {
    pub status: &'static str,
    pub description: String,
    pub is_root: bool,
    pub vhost: String,
}

/// The way down from one root.
struct Walk<'a> {
    checked: &'a BTreeMap<&'a str, Result<Checked, Invalid>>,
    stack: Vec<&'a str>,
    /// Each object under each prefix, or for TCP under none, with why it serves nothing there.
    visits: BTreeMap<(&'a str, Option<&'a str>), Option<Invalid>>,
    /// Each with its depth.
    routes: Vec<(usize, Route)>,
    tcp: Box<[Target]>,
}

impl<'a> Walk<'a> {
    /// An object is judged for each delegation by itself, so nobody can spoil it by delegating to it.
    fn admit(&self, title: &str, within: Option<&str>) -> Result<&'a Checked, Invalid> {
        let checked = self.checked[title].as_ref().map_err(Invalid::clone)?;
        if let Some(again) = checked.delegates().find(|it| *it == title || self.stack.contains(&it.as_str())) {
            return Err(invalid!("it closes a cycle: {} -> {title} -> {again}", self.stack.join(" -> ")));
        }
        match within.and_then(|within| Some((within, checked.routes.iter().find(|it| !path::is_under(&it.0, within))?)))
        {
            Some((within, (prefix, _))) => {
                Err(invalid!("route {prefix:?} is outside the prefix {within:?} that is delegated to it"))
            }
            None if self.stack.len() > MAX_DEPTH => Err(invalid!("it is past the limit of {MAX_DEPTH} delegations")),
            None => Ok(checked),
        }
    }

    fn visit(&mut self, title: &'a str, within: Option<&'a str>) {
        if !self.checked.contains_key(title) || self.visits.contains_key(&(title, within)) {
            return;
        }
        let admitted = self.admit(title, within);
        self.visits.insert((title, within), admitted.as_ref().err().cloned());
        let Ok(checked) = admitted else { return };
        self.stack.push(title);
        for (prefix, step) in checked.routes.iter().filter(|_| within.is_some()) {
            match step {
                // As mere text, `/shop` would also take `/shopping`.
                Step::Serve(route) => {
                    let fit = if Some(prefix.as_str()) == within { Fit::Segments } else { Fit::Text };
                    self.routes.push((self.stack.len(), Route { prefix: prefix.clone(), fit, ..route.clone() }));
                }
                Step::Delegate(child) => self.visit(child, Some(prefix)),
            }
        }
        match checked.tcp.as_ref().filter(|_| within.is_none()) {
            Some(Step::Serve(targets)) => self.tcp = targets.clone(),
            Some(Step::Delegate(child)) => self.visit(child, None),
            None => {}
        }
        self.stack.pop();
    }
}

fn some_of<'a>(all: impl IntoIterator<Item = &'a str>) -> String {
    let all = Vec::from_iter(all);
    all[..all.len().min(8)].join(", ") + if all.len() > 8 { " and more" } else { "" }
}

impl Objects {
    pub fn own_routes(&self) -> impl Iterator<Item = (&str, &IngressRoute)> {
        let all = self.routes.iter().map(|(title, it)| (title.as_str(), &**it));
        all.filter(|it| ["", "contour", &self.class].contains(&it.1.class.as_str()))
    }

    pub fn own_ingresses(&self) -> impl Iterator<Item = (&str, &Ingress)> {
        let all = self.ingresses.iter().map(|(title, it)| (title.as_str(), &**it));
        all.filter(|it| it.1.class == self.class || it.1.class.is_empty() && self.is_default_class)
    }

    fn may_be_root(&self, route: &IngressRoute) -> bool {
        route.fqdn.is_some()
            && (self.root_namespaces.is_empty() || self.root_namespaces.contains(&route.meta.namespace))
    }

    pub(super) fn uncovered(&self, secret: &str, host: &str) -> Option<String> {
        (!host.is_empty() && !self.certificates.get(secret)?.covers(host))
            .then(|| format!("the certificate in Secret {secret} does not cover {host}"))
    }

    /// `holder` is the root that has the name, if the namespace that owns it has any.
    fn root(
        &self,
        title: &str,
        root: &IngressRoute,
        holder: Option<&str>,
        owners: &Owners,
    ) -> Result<Option<Tls>, Invalid> {
        let namespace = &root.meta.namespace;
        let fqdn = root.fqdn.as_deref().unwrap_or_default();
        let fault = match holder {
            _ if !self.may_be_root(root) => format!("namespace {namespace} is not permitted to have roots"),
            _ if fqdn.is_empty() => "virtualhost.fqdn is blank".into(),
            _ if fqdn.contains('*') => format!("virtualhost.fqdn {fqdn:?} cannot have a wildcard"),
            _ if !is_subdomain(fqdn) => format!("virtualhost.fqdn {fqdn:?} is not a host's name"),
            None => owners.refusal(fqdn, namespace),
            Some(older) if older != title => format!("fqdn {fqdn} is also that of {older}, which came first"),
            Some(_) => {
                let spec = root.spec.as_ref().map_err(Invalid::clone)?;
                let tls = spec.virtualhost.tls.as_ref().map(|it| self.tls(namespace, it)).transpose()?;
                return if spec.tcpproxy.is_some() && tls.is_none() {
                    Err("tcpproxy needs TLS or passthrough".into())
                } else {
                    Ok(tls)
                };
            }
        };
        Err(fault.into())
    }

    fn add_routes<'a>(&'a self, owners: &Owners, backends: &mut Backends<'a>, built: &mut Built) {
        let all = BTreeMap::from_iter(self.own_routes());
        let mut check = |title: &str, route: &'a IngressRoute| {
            let spec = route.spec.as_ref().map_err(Invalid::clone)?;
            let namespace = &route.meta.namespace;
            let checked = Checker { objects: self, backends, namespace, spec, strategies: BTreeMap::new() }.check()?;
            let root = checked
                .delegates()
                .find(|it| *it != title && all.get(it.as_str()).is_some_and(|it| self.may_be_root(it)));
            root.map_or(Ok(()), |it| Err(invalid!("it delegates to the root {it}")))?;
            // A root that may not be one serves nothing as a delegate either.
            if route.fqdn.is_some() && !self.may_be_root(route) { Err("".into()) } else { Ok(checked) }
        };
        let checked = BTreeMap::from_iter(all.iter().map(|(title, it)| (*title, check(title, it))));
        let mut roots = Vec::from_iter(all.iter().filter_map(|(title, it)| Some((*title, *it, it.fqdn.as_deref()?))));
        roots.sort_by_key(|it| &it.1.meta.created);
        let mut holders = BTreeMap::new();
        for &(title, root, fqdn) in roots.iter().filter(|it| self.may_be_root(it.1) && is_subdomain(it.2)) {
            if owners.of(fqdn) == Some(&root.meta.namespace) {
                holders.entry(fqdn).or_insert(title);
                // An invalid root still holds its name against an Ingress.
                built.table.hosts.insert(fqdn.into(), Host::default());
            }
        }

        let mut reached = BTreeMap::<&str, Vec<(&str, &str, Option<Invalid>)>>::new();
        for (title, root, fqdn) in roots {
            let mut walk = Walk {
                checked: &checked,
                stack: Vec::new(),
                visits: BTreeMap::new(),
                routes: Vec::new(),
                tcp: Box::default(),
            };
            let (status, description) = match self
                .root(title, root, holders.get(fqdn).copied(), owners)
                .and_then(|tls| walk.admit(title, None).map(|_| tls))
            {
                Err(why) => ("invalid", why.to_string()),
                Ok(tls) => {
                    [Some("/"), None].into_iter().for_each(|it| walk.visit(title, it));
                    for ((child, _), fault) in walk.visits {
                        reached.entry(child).or_default().push((title, fqdn, fault));
                    }
                    walk.routes.sort_by_key(|it| it.0);
                    let mut routes = Vec::from_iter(walk.routes.into_iter().map(|it| it.1));
                    routes.iter_mut().for_each(|it| it.permits_insecure |= tls.is_none());
                    arrange(&mut routes);
                    let note = match &tls {
                        Some(Tls::Terminated { secret, .. }) => self.uncovered(secret, fqdn),
                        _ => None,
                    };
                    built.notes.extend(note.clone().map(|it| (format!("IngressRoute {title}"), it)));
                    built.table.hosts.insert(fqdn.into(), Host { routes, tls, tcp: walk.tcp, ..Host::default() });
                    ("valid", note.map_or("valid IngressRoute".into(), |it| format!("valid IngressRoute, but {it}")))
                }
            };
            built.verdicts.insert(title.into(), Verdict { status, description, is_root: true, vhost: fqdn.into() });
        }
        for title in all.iter().filter(|it| it.1.fqdn.is_none()).map(|it| *it.0) {
            let visits = reached.remove(title).unwrap_or_default();
            let roots = BTreeSet::from_iter(visits.iter().filter(|it| it.2.is_none()).map(|it| it.0));
            let fault = visits.iter().find_map(|(root, _, why)| Some(format!("{} (from root {root})", why.as_ref()?)));
            let (status, description) = match (roots.is_empty(), fault) {
                (true, None) => ("orphaned", "no valid root delegates to it".into()),
                (true, Some(why)) => ("invalid", why.to_string()),
                (false, fault) => {
                    let but = fault.map_or(String::new(), |why| format!("; one delegation is not served, as {why}"));
                    ("valid", format!("valid IngressRoute, under root {}{but}", some_of(roots)))
                }
            };
            let vhost = visits.iter().min_by_key(|it| it.2.is_some()).map_or("", |it| it.1).into();
            built.verdicts.insert(title.into(), Verdict { status, description, is_root: false, vhost });
        }
    }

    pub fn build(&self) -> Built {
        let roots = self.own_routes().filter(|it| self.may_be_root(it.1));
        let roots = roots.filter_map(|(_, it)| Some((it.fqdn.as_deref().filter(|it| is_subdomain(it))?, &it.meta)));
        let ingresses = self.own_ingresses().flat_map(|(_, it)| it.hosts.iter().map(|host| (host.as_str(), &it.meta)));
        let owners = Owners::new(roots.chain(ingresses).collect(), &self.earlier_claims, &self.root_namespaces);
        let mut backends = Backends::new(&self.services, &self.slices, &self.mates);
        let mut built = Built::default();
        self.add_routes(&owners, &mut backends, &mut built);
        self.add_ingresses(&owners, &mut backends, &mut built);
        backends.finish(&mut built.table);
        built.table.claims = owners.claims;
        built
    }
}
