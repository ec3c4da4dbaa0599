//! An API server and an etcd of a test's own, for one that stops, restores or upgrades them. There are no controllers.

use std::path::PathBuf;
use std::process::{Child, Command};

use serde_json::{Value, json};

use crate::node::{KUBECONFIG, Node};
use crate::objects::merge;
use crate::parts::{Kubernetes, tool};
use crate::scope::Scope;
use crate::shell::{Output, quote, sh, until};
use crate::world::{self, CLOUD_IP};

/// Dropping it kills both programs, and leaves the data.
pub struct Plane {
    /// The API server's. etcd has the next two.
    port: u16,
    kubectl: String,
    server: Child,
    etcd: Child,
}

impl Plane {
    /// Where the one on this port has etcd's data.
    pub fn data(port: u16) -> PathBuf {
        world::folder().join(format!("plane-{port}"))
    }

    /// `flags` come after the usual ones.
    pub fn start(t: &Scope, port: u16, release: Kubernetes, flags: &[&str]) -> Self {
        let data = Self::data(port);
        let spawn = |program: PathBuf, flags: &[String]| {
            let mut command = Command::new(program);
            command.args(flags).current_dir(world::folder());
            world::log_to(&mut command, &data.with_extension("log")).spawn().unwrap()
        };
        let url = format!("http://127.0.0.1:{}", port + 1);
        let etcd = [
            format!("--data-dir={}", data.display()),
            format!("--listen-client-urls={url}"),
            format!("--advertise-client-urls={url}"),
            format!("--listen-peer-urls=http://127.0.0.1:{}", port + 2),
        ];
        let mut server = t.cluster().server_flags.clone();
        server.retain(|it| !it.starts_with("--etcd-servers") && !it.starts_with("--feature-gates"));
        server.extend([format!("--secure-port={port}"), format!("--etcd-servers={url}")]);
        let own = ["--disable-admission-plugins=ServiceAccount", release.feature_gates()];
        server.extend(own.iter().chain(flags).map(|it| it.to_string()));
        let plane = Self {
            port,
            kubectl: format!("{} --server=https://{CLOUD_IP}:{port}", t.cluster().kubectl()),
            server: spawn(release.program("kube-apiserver"), &server),
            etcd: spawn(tool("etcd/usr/bin/etcd"), &etcd),
        };
        let probe = format!("{0} get --raw /readyz && {0} get --raw /api/v1/namespaces/default", plane.kubectl);
        until("the API server", || Output::of(Command::new("sh").args(["-c", &probe])).code == Some(0));
        plane
    }

    pub fn etcd_pid(&self) -> u32 {
        self.etcd.id()
    }

    /// Makes a node whose agent has not started this control plane's.
    pub fn adopt(&self, node: &Node) {
        node.write(KUBECONFIG, node.read(KUBECONFIG).replace(":6443", &format!(":{}", self.port)));
    }

    pub fn create(&self, object: &Value) {
        sh(&format!("printf %s {} | {} create --validate=false -f -", quote(object.to_string()), self.kubectl));
    }

    /// Creates a pod on a node, in the namespace `default`, and waits until it runs.
    pub fn run(&self, node: &Node, pod: Value) -> Value {
        let pod = merge(pod, json!({"metadata": {"namespace": "default"}, "spec": {"nodeName": node.name}}));
        self.create(&pod);
        node.await_running(&pod);
        pod
    }

    pub fn get(&self, path: &str) -> Value {
        serde_json::from_str(&self.kubectl(&format!("get --raw {}", quote(path)))).unwrap()
    }

    #[track_caller]
    pub fn kubectl(&self, arguments: &str) -> String {
        sh(&format!("{} {arguments}", self.kubectl))
    }
}

impl Drop for Plane {
    fn drop(&mut self) {
        for child in [&mut self.server, &mut self.etcd] {
            let _ = (child.kill(), child.wait());
        }
    }
}
