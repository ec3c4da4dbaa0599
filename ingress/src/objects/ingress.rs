//! A standard Ingress, which the API server has checked.

use std::collections::BTreeSet;

use holdfast_controller::api::{items, text};
use serde_json::Value;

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
    fn read(backend: &Value) -> Self {
        let port = &backend["service"]["port"];
        let service = text(&backend["service"]["name"]).into();
        Self { service, port: port["name"].as_str().map_or_else(|| port["number"].to_string(), String::from) }
    }
}

impl Path {
    fn read(rule: &Value, entry: &Value) -> Self {
        let (path, fit) = match (text(&entry["pathType"]), text(&entry["path"])) {
            ("Exact", path) => (path, Fit::Exact),
            ("Prefix", path) => (path.trim_end_matches('/'), Fit::Segments),
            (_, path) => (path, Fit::Text),
        };
        let path = if path.is_empty() { "/" } else { path }.into();
        Self { host: text(&rule["host"]).into(), path, fit, backend: Backend::read(&entry["backend"]) }
    }
}

impl Ingress {
    pub fn read(object: Value) -> Self {
        let rules = items(&object["spec"]["rules"]);
        let spec = &object["spec"];
        let paths = rules.iter().flat_map(|rule| items(&rule["http"]["paths"]).iter().map(|it| Path::read(rule, it)));
        let default_backend = spec.get("defaultBackend").map(Backend::read);
        let mut hosts = BTreeSet::from_iter(rules.iter().map(|it| text(&it["host"]).to_owned()));
        if default_backend.is_some() {
            let secured = items(&spec["tls"]).iter().flat_map(|it| items(&it["hosts"])).map(text);
            hosts.extend(secured.filter(|it| !it.starts_with('*')).chain([""]).map(String::from));
        }
        let mut tls = Vec::new();
        let mut unnamed = Vec::new();
        for entry in items(&spec["tls"]) {
            let with_secret = |host: &str| (host.to_owned(), text(&entry["secretName"]).to_owned());
            match items(&entry["hosts"]) {
                // It is for all of the object's hosts.
                [] => unnamed.extend(hosts.iter().map(|it| with_secret(it))),
                named => tls.extend(named.iter().map(|it| with_secret(text(it)))),
            }
        }
        tls.append(&mut unnamed);
        Self {
            meta: Meta::of(&object),
            class: spec["ingressClassName"].as_str().unwrap_or(class_of(&object)).into(),
            paths: paths.collect(),
            redirects: object["metadata"]["annotations"]["ingress.kubernetes.io/force-ssl-redirect"] == "true",
            hosts,
            default_backend,
            tls,
        }
    }
}
