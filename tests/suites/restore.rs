//! A control plane whose etcd is restored from an earlier copy. It is one of its own, with no controllers.

use holdfast_tests::parts::Kubernetes;
use holdfast_tests::plane::Plane;
use holdfast_tests::prelude::*;

suite!(; holdfast_only: a_node_follows_a_cluster_that_is_restored_with_its_link_up_or_down);

const PORT: u16 = 16443;

fn a_node_follows_a_cluster_that_is_restored_with_its_link_up_or_down(t: &Scope) {
    let start = || Plane::start(t, PORT, Kubernetes::chosen(), &[]);
    let mut plane = start();
    let node = t.prepare(t.spec());
    let data = quote(Plane::data(PORT));
    plane.adopt(&node);
    node.start_agent();
    let kept = plane.run(&node, idle_pod("kept"));
    let container = node.running(&kept);
    let etcd = plane.etcd_pid();
    sh(&format!("kill -STOP {etcd}; cp -a {data} {data}.copy; kill -CONT {etcd}"));
    let mut lost = plane.run(&node, idle_pod("first"));
    for (is_linked, next) in [(true, "second"), (false, "third")] {
        drop(plane);
        node.set_uplink(is_linked);
        sh(&format!("rm -r {data}; cp -a {data}.copy {data}"));
        plane = start();
        if !is_linked {
            // The restored cluster passes the version that the node had, so that comparing the two would show nothing.
            let maps = Value::from_iter((0..200).map(|number| config_map(&format!("c{number}"), json!({}))));
            plane.create(&json!({"apiVersion": "v1", "kind": "List", "items": maps}));
            node.set_uplink(true);
        }
        until("the end of the pod that the cluster lost", || node.running(&lost).is_none());
        lost = plane.run(&node, idle_pod(next));
    }
    assert_eq!(node.running(&kept), container);
}
