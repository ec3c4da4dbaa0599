//! A standard Ingress, which the API server has checked.

use holdfast_controller::api::{items, text};
use serde_json::Value;

use super::{Meta, class_of};
use crate::table::Fit;

#[derive(PartialEq)]
pub struct Ingress {
    pub meta: Meta,
    pub class: String,
    /// The default backend comes last, as `/` of each of its hosts, or of any host if it names none.
    pub paths: Vec<Path>,
    /// Hosts, each with a Secret's name.
    pub tls: Vec<(String, String)>,
    pub redirects: bool,
}

#[derive(PartialEq)]
pub struct Path {
    pub host: String,
    pub path: String,
    pub fit: Fit,
    pub service: String,
    /// A name or a number.
    pub port: Value,
}

impl Ingress {
    pub fn read(object: Value) -> Self {
        let (spec, mut paths) = (&object["spec"], Vec::new());
        let mut add = |host: &Value, path: &str, fit, backend: &Value| {
            let (service, port) = (text(&backend["service"]["name"]).into(), &backend["service"]["port"]);
            let port = port.get("name").unwrap_or(&port["number"]).clone();
            paths.push(Path {
                host: text(host).into(),
                path: if path.is_empty() { "/" } else { path }.into(),
                fit,
                service,
                port,
            });
        };
        let rules = items(&spec["rules"]);
        for (rule, it) in rules.iter().flat_map(|rule| items(&rule["http"]["paths"]).iter().map(move |it| (rule, it))) {
            match (text(&it["pathType"]), text(&it["path"])) {
                ("Exact", path) => add(&rule["host"], path, Fit::Exact, &it["backend"]),
                ("Prefix", path) => add(&rule["host"], path.trim_end_matches('/'), Fit::Segments, &it["backend"]),
                (_, path) => add(&rule["host"], path, Fit::Text, &it["backend"]),
            }
        }
        let secured = items(&spec["tls"])
            .iter()
            .flat_map(|it| items(&it["hosts"]).iter().map(move |host| (host, &it["secretName"])));
        if let Some(backend) = spec.get("defaultBackend") {
            let hosts = rules.iter().map(|it| &it["host"]).chain(secured.clone().map(|it| it.0));
            hosts.chain(rules.is_empty().then_some(&Value::Null)).for_each(|host| add(host, "/", Fit::Text, backend));
        }
        Self {
            meta: Meta::of(&object),
            class: spec["ingressClassName"].as_str().unwrap_or(class_of(&object)).into(),
            paths,
            tls: secured.map(|(host, secret)| (text(host).into(), text(secret).into())).collect(),
            redirects: object["metadata"]["annotations"]["ingress.kubernetes.io/force-ssl-redirect"] == "true",
        }
    }
}
