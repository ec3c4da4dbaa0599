//! The ingress against the real API server, under the shipped role. Each test's has a class of its own.

mod certificates;
mod pods;
mod routes;

use holdfast_tests::doubles::echo::{Act, Echo};
use holdfast_tests::fleet::{self, Replica};
use holdfast_tests::prelude::*;
use holdfast_tests::world::CLOUD_IP;
use holdfast_tests::{cluster, world};

use crate::rig::{self, await_output, run, under_load};

pub fn tests() -> Vec<holdfast_tests::runner::Test> {
    [pods::tests(), routes::tests(), certificates::tests()].into_iter().flatten().collect()
}

struct Ingress {
    replica: Replica,
    ports: [u16; 2],
}

impl Ingress {
    fn start(t: &Scope, flags: &[&str]) -> Self {
        Self::start_at(t, [fleet::port(), fleet::port()], flags)
    }

    fn start_at(t: &Scope, ports: [u16; 2], flags: &[&str]) -> Self {
        let kubeconfig = rig::account_of(t, "ingress");
        let flags =
            Vec::from_iter(flags.iter().map(|it| it.to_string()).chain([format!("--ingress-class={}", t.namespace())]));
        Self { replica: Replica::ingress(&kubeconfig, ports, &flags), ports }
    }

    /// The arguments with which curl asks it for a URL.
    fn at(&self, url: &str) -> String {
        format!(
            "--cacert ca.crt --path-as-is --connect-to ::{CLOUD_IP}:{} {}",
            self.ports[usize::from(url.starts_with("https"))],
            quote(url)
        )
    }

    /// The status, which is 0 for no answer, and the body.
    fn call(&self, arguments: &str, url: &str) -> (u16, Value) {
        let said = run(&format!("curl -s -w '\\n%{{http_code}}' {arguments} {}", self.at(url))).stdout;
        let (body, status) = said.rsplit_once('\n').unwrap();
        (status.parse().unwrap(), serde_json::from_str(body).unwrap_or(body.trim().into()))
    }

    #[track_caller]
    fn await_status(&self, url: &str, status: u16) -> Value {
        find(&format!("{status} for {url}"), || Some(self.call("", url)).filter(|it| it.0 == status)).1
    }
}

/// Lets the shipped account read the namespace's Secrets.
fn opt_in(t: &Scope) {
    let role = "--clusterrole holdfast:ingress-secrets --serviceaccount holdfast-ingress:holdfast-ingress";
    sh(&format!("{} create rolebinding holdfast-ingress {role}", rig::kubectl(t)));
}

/// An Ingress of the class, with one path that leads to the Service `web`.
fn ingress_object(class: &str, host: &str, path: &str) -> Value {
    let paths =
        json!([{"path": path, "pathType": "Prefix", "backend": {"service": {"name": "web", "port": {"number": 80}}}}]);
    let spec = json!({"ingressClassName": class, "rules": [{"host": host, "http": {"paths": paths}}]});
    json!({"apiVersion": "networking.k8s.io/v1", "kind": "Ingress", "metadata": {"name": "site"}, "spec": spec})
}

fn route_object(class: &str, name: &str, spec: Value) -> Value {
    let metadata = json!({"name": name, "annotations": {"kubernetes.io/ingress.class": class}});
    json!({"apiVersion": "contour.heptio.com/v1beta1", "kind": "IngressRoute", "metadata": metadata, "spec": spec})
}

/// The root of `NAME.example`.
fn root(t: &Scope, name: &str, spec: Value) -> Value {
    t.create(route_object(
        t.namespace(),
        name,
        merge(json!({"virtualhost": {"fqdn": format!("{name}.example")}}), spec),
    ))
}

fn to(prefix: &str, service: &str) -> Value {
    json!({"match": prefix, "services": [{"name": service, "port": 80}]})
}

/// A Service whose endpoints are ports on the cloud's side, each said to be on a node.
fn backend(t: &Scope, name: &str, more: Value, endpoints: &[(u16, &str)]) -> Value {
    for (port, node) in endpoints {
        let metadata = json!({"name": format!("{name}-{port}"), "labels": {"kubernetes.io/service-name": name}});
        let endpoints = json!([{"addresses": [CLOUD_IP], "nodeName": node}]);
        t.create(json!({"apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice", "metadata": metadata, "addressType": "IPv4", "ports": [{"port": port}], "endpoints": endpoints}));
    }
    t.create(merge(
        json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": name}, "spec": {"ports": [{"port": 80}]}}),
        more,
    ))
}

/// A Secret with a new certificate for a host, which is also `NAMESPACE-NAME.crt`.
fn tls_secret(t: &Scope, name: &str, host: &str) -> Value {
    let file = format!("{}-{name}", t.namespace());
    cluster::certify(&file, "/CN=site", &format!("DNS:{host}"));
    let data =
        json!({"tls.crt": fleet::encoded(&format!("{file}.crt")), "tls.key": fleet::encoded(&format!("{file}.key"))});
    json!({"apiVersion": "v1", "kind": "Secret", "type": "kubernetes.io/tls", "metadata": {"name": name, "namespace": t.namespace()}, "data": data})
}

#[track_caller]
fn await_verdict(t: &Scope, route: &Value, status: &str, words: &str) {
    t.await_that(route, &format!("{status}: {words}"), |it| {
        it["status"]["currentStatus"] == status && text(&it["status"]["description"]).contains(words)
    });
}
