//! A standard Ingress, which the API server has checked.

use std::collections::BTreeSet;

use holdfast_kube::{annotation, items, text};
use k8s_openapi::api::networking::v1::{self, HTTPIngressPath, IngressBackend, IngressRule};

use super::{Meta, class_of};
use crate::table::Fit;

#[derive(PartialEq)]
pub struct Ingress {
    pub meta: Meta,
    pub class: String,
    /// Those that it has routes for. The empty name stands for any other host.
    pub hosts: BTreeSet<String>,
    pub paths: Vec<Path>,
    pub default_backend: Option<Backend>,
    /// Hosts, each with a Secret's name.
    pub tls: Vec<(String, String)>,
    pub redirects: bool,
}

#[derive(PartialEq)]
pub struct Path {
    pub host: String,
    pub path: String,
    pub fit: Fit,
    pub backend: Backend,
}

#[derive(PartialEq)]
pub struct Backend {
    pub service: String,
    /// A name or a number.
    pub port: String,
}

impl Backend {
    fn read(backend: &IngressBackend) -> Self {
        let service = backend.service.clone().unwrap_or_default();
        let port = service.port.unwrap_or_default();
        Self { service: service.name, port: port.name.or(port.number.map(|it| it.to_string())).unwrap_or_default() }
    }
}

impl Path {
    fn read(rule: &IngressRule, entry: &HTTPIngressPath) -> Self {
        let (path, fit) = match (entry.path_type.as_str(), text(&entry.path)) {
            ("Exact", path) => (path, Fit::Exact),
            ("Prefix", path) => (path.trim_end_matches('/'), Fit::Segments),
            (_, path) => (path, Fit::Text),
        };
        let path = if path.is_empty() { "/" } else { path }.into();
        Self { host: text(&rule.host).into(), path, fit, backend: Backend::read(&entry.backend) }
    }
}

impl Ingress {
    pub fn read(mut object: v1::Ingress) -> Self {
        let spec = object.spec.take().unwrap_or_default();
        let rules = items(&spec.rules);
        let paths =
            rules.iter().flat_map(|rule| rule.http.iter().flat_map(|it| &it.paths).map(|it| Path::read(rule, it)));
        let default_backend = spec.default_backend.as_ref().map(Backend::read);
        let mut hosts = BTreeSet::from_iter(rules.iter().map(|it| text(&it.host).to_owned()));
        if default_backend.is_some() {
            let secured = items(&spec.tls).iter().flat_map(|it| items(&it.hosts)).map(String::as_str);
            hosts.extend(secured.filter(|it| !it.starts_with('*')).chain([""]).map(String::from));
        }
        let mut tls = Vec::new();
        let mut unnamed = Vec::new();
        for entry in items(&spec.tls) {
            let with_secret = |host: &str| (host.to_owned(), text(&entry.secret_name).to_owned());
            match items(&entry.hosts) {
                // It is for all of the object's hosts.
                [] => unnamed.extend(hosts.iter().map(|it| with_secret(it))),
                named => tls.extend(named.iter().map(|it| with_secret(it))),
            }
        }
        tls.append(&mut unnamed);
        Self {
            meta: Meta::of(&object),
            class: spec.ingress_class_name.as_deref().unwrap_or(class_of(&object)).into(),
            paths: paths.collect(),
            redirects: annotation(&object, "ingress.kubernetes.io/force-ssl-redirect") == Some("true"),
            hosts,
            default_backend,
            tls,
        }
    }
}
