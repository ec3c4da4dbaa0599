//! The gateway before real API servers, under the shipped role.

mod clients;
mod identity;
mod routing;

use holdfast_tests::parts::kubernetes;
use std::fs;
use std::path::PathBuf;

use holdfast_tests::doubles::echo::{Act, Echo};
use holdfast_tests::fleet::{self, Replica};
use holdfast_tests::prelude::*;
use holdfast_tests::world::CLOUD_IP;
use holdfast_tests::{cluster, world};

use crate::rig::{self, await_output, cloud, run, under_load};

pub fn tests() -> Vec<holdfast_tests::runner::Test> {
    [clients::tests(), identity::tests(), routing::tests()].into_iter().flatten().collect()
}

const ADMIN: &str = "--cert admin.crt --key admin.key";

fn everything() -> Value {
    json!([{"verbs": ["*"], "apiGroups": ["*"], "resources": ["*"], "nonResourceURLs": ["*"]}])
}

/// The shipped configuration, as `NAMESPACE.example`.
fn shipped(t: &Scope, ports: &[u16]) -> Value {
    cloud(t);
    fleet::upstream_cluster(t.cluster(), &format!("{}.example", t.namespace()), ports)
}

fn endpoint(echo: &Echo) -> String {
    format!("http://{CLOUD_IP}:{}", echo.port)
}

struct Gateway {
    replica: Replica,
    /// That of its first cluster.
    name: String,
    file: PathBuf,
}

impl Gateway {
    fn start(clusters: &[Value], flags: &[String]) -> Self {
        let file = world::folder().join(format!("gateway-{}.yaml", fleet::port()));
        fs::write(&file, json!({"apiVersion": "v1", "kind": "List", "items": clusters}).to_string()).unwrap();
        let replica = Replica::gateway(&[&[format!("--config={}", file.display())], flags].concat());
        Self { replica, name: text(&clusters[0]["metadata"]["name"]).into(), file }
    }

    /// Returns once it is in force.
    fn change(&self, cluster: &Value) {
        let loads = || self.replica.log().matches("is in force").count();
        let before = loads();
        fs::write(&self.file, cluster.to_string()).unwrap();
        until("the change", || loads() > before);
    }

    /// The arguments with which curl asks for a path of a cluster.
    fn at(&self, name: &str, path: &str) -> String {
        format!("--cacert ca.crt --connect-to ::{} {}", self.replica.address, quote(format!("https://{name}{path}")))
    }

    /// The status and the body.
    fn call(&self, arguments: &str, path: &str) -> (u16, Value) {
        let said =
            run(&format!("curl -gsS --path-as-is -w '\\n%{{http_code}}' {arguments} {}", self.at(&self.name, path)))
                .stdout;
        let (body, status) = said.rsplit_once('\n').unwrap();
        (status.parse().unwrap(), serde_json::from_str(body).unwrap_or(body.into()))
    }

    fn kubeconfig(&self, t: &Scope, user: Value) -> PathBuf {
        let cluster = json!({"server": format!("https://{}", self.replica.address), "tls-server-name": self.name});
        rig::kubeconfig(t, cluster, user, t.namespace())
    }
}

/// A kubeconfig's user with a new certificate, which is also `NAME.crt`.
fn certified(name: &str, subject: &str) -> Value {
    cluster::certify(name, subject, "DNS:none");
    let [certificate, key] = ["crt", "key"].map(|it| world::folder().join(format!("{name}.{it}")));
    json!({"client-certificate": certificate, "client-key": key})
}

fn kubectl_with(kubeconfig: &std::path::Path) -> String {
    format!("{} --cache-dir kubectl-cache --kubeconfig {}", quote(kubernetes("kubectl")), quote(kubeconfig))
}
