//! A control plane whose etcd is restored from an earlier copy. It is one of its own, with no controllers.

use std::path::PathBuf;
use std::process::{Child, Command};

use holdfast_tests::node::KUBECONFIG;
use holdfast_tests::parts::tool;
use holdfast_tests::prelude::*;
use holdfast_tests::shell::Output;
use holdfast_tests::world::{self, CLOUD_IP};

suite!(; holdfast_only: a_node_follows_a_cluster_that_is_restored_with_its_link_up_or_down);

const ETCD: &str = "http://127.0.0.1:23790";

/// Dropping it kills both programs.
struct Plane([Child; 2]);

fn data() -> PathBuf {
    world::folder().join("restored-etcd")
}

fn kubectl(t: &Scope, arguments: &str) -> String {
    format!("{} --server=https://{CLOUD_IP}:16443 {arguments}", t.cluster().kubectl())
}

impl Plane {
    fn start(t: &Scope) -> Self {
        let spawn = |program: &str, flags: &[String]| {
            let mut command = Command::new(tool(program));
            command.args(flags).current_dir(world::folder());
            world::log_to(&mut command, &data().with_extension("log")).spawn().unwrap()
        };
        let etcd = [
            format!("--data-dir={}", data().display()),
            format!("--listen-client-urls={ETCD}"),
            format!("--advertise-client-urls={ETCD}"),
            "--listen-peer-urls=http://127.0.0.1:23800".into(),
        ];
        let mut server = t.cluster().server_flags.clone();
        server.retain(|it| !it.starts_with("--etcd-servers"));
        server.extend(
            ["--secure-port=16443", "--disable-admission-plugins=ServiceAccount", &format!("--etcd-servers={ETCD}")]
                .map(String::from),
        );
        let plane = Self([spawn("k8s/bin/kube-apiserver", &server), spawn("etcd/usr/bin/etcd", &etcd)]);
        let probe = kubectl(t, "get --raw /readyz && ") + &kubectl(t, "get --raw /api/v1/namespaces/default");
        until("the API server", || Output::of(Command::new("sh").args(["-c", &probe])).code == Some(0));
        plane
    }
}

impl Drop for Plane {
    fn drop(&mut self) {
        for child in &mut self.0 {
            let _ = (child.kill(), child.wait());
        }
    }
}

fn a_node_follows_a_cluster_that_is_restored_with_its_link_up_or_down(t: &Scope) {
    let mut plane = Plane::start(t);
    let node = t.prepare(t.spec());
    let data = quote(data());
    node.write(KUBECONFIG, node.read(KUBECONFIG).replace(":6443", ":16443"));
    node.start_agent();
    let run = |name: &str| {
        let pod = merge(idle_pod(name), json!({"metadata": {"namespace": "default"}, "spec": {"nodeName": node.name}}));
        sh(&format!("echo {} | {}", quote(pod.to_string()), kubectl(t, "create --validate=false -f -")));
        node.await_running(&pod);
        pod
    };
    let kept = run("kept");
    let container = node.running(&kept);
    let etcd = plane.0[1].id();
    sh(&format!("kill -STOP {etcd}; cp -a {data} {data}.copy; kill -CONT {etcd}"));
    let mut lost = run("first");
    for (is_linked, next) in [(true, "second"), (false, "third")] {
        drop(plane);
        node.set_uplink(is_linked);
        sh(&format!("rm -r {data}; cp -a {data}.copy {data}"));
        plane = Plane::start(t);
        if !is_linked {
            // The restored cluster passes the version that the node had, so that comparing the two would show nothing.
            let maps = Value::from_iter((0..200).map(|number| config_map(&format!("c{number}"), json!({}))));
            let list = json!({"apiVersion": "v1", "kind": "List", "items": maps}).to_string();
            sh(&format!("echo {} | {}", quote(list), kubectl(t, "create --validate=false -f -")));
            node.set_uplink(true);
        }
        until("the end of the pod that the cluster lost", || node.running(&lost).is_none());
        lost = run(next);
    }
    assert_eq!(node.running(&kept), container);
}
