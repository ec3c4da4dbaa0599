//! What a release stored opens whole. `tests/released` has the files, and says how they were made.

use holdfast_tests::parts::checkout;
use holdfast_tests::prelude::*;

use crate::csi_driver::rig::{Rig, order};
use crate::local_api::inside::Inside;
use crate::offline::{STORE, await_page};

suite!(; holdfast_only:
    the_first_releases_store_boots_its_pods_with_no_uplink,
    the_first_releases_node_keeps_its_volume_its_address_and_its_cached_answers,
);

fn named(namespace: &str, name: &str) -> Value {
    json!({"metadata": {"namespace": namespace, "name": name}})
}

fn the_first_releases_store_boots_its_pods_with_no_uplink(t: &Scope) {
    let node = t.prepare(t.spec().flag("--hostname-override=node-1"));
    let store = quote(checkout("tests/released/c5cfd9a/store"));
    node.sh(&format!("mkdir -p /var/lib/kubelet/holdfast /var/ledger; touch /var/ledger/sale; cp -r {store} /var/lib/kubelet/holdfast"));
    node.set_uplink(false);
    node.start_agent();
    await_page(&node, &named("test-1", "till"), "beaver 2 sale ca.crt namespace token");
    await_page(&node, &named("default.local", "kiosk"), "1234");

    let pods = node.cli_json("pods");
    let [till, job] = ["till", "job"].map(|it| item(&pods["items"], "name", it));
    assert_eq!(json!([till["restarts"], job["actual"]]), json!([2, "Succeeded"]), "{pods}");
    assert!(node.containers(&named("test-1", "job")).is_empty());
    assert!(node.cli("hold").stdout.contains("stocktaking"));
    assert_eq!(node.sh(&format!("find {STORE} -name '*.damaged'")), "");
}

fn the_first_releases_node_keeps_its_volume_its_address_and_its_cached_answers(t: &Scope) {
    let own = json!({"cni": {"builtIn": true}, "localApi": {"enabled": true}});
    let node = t.prepare(t.spec().flag("--hostname-override=node-1").own(own));
    node.remove_network();
    node.sh(&format!("tar -C / -xf {}", quote(checkout("tests/released/c5cfd9a/node.tar.xz"))));
    let record = node.path(&node.sh("echo /var/lib/cni/holdfast/records/*"));
    assert!(record.exists());
    node.set_uplink(false);
    let rig = Rig::on(&node, "local.example", &[]);
    let _registrar = rig.registrar(&[]);
    node.start_agent();

    let till = named("test-1", "till");
    node.await_running(&till);
    assert_eq!(node.exec(&till, "cat /data/entry; hostname -i"), "sold\n10.205.77.3");
    let (status, prices) = Inside::of(&node, &till).get("/api/v1/namespaces/test-1/configmaps/prices");
    assert_eq!((status, &prices["data"]), (200, &json!({"tea": "3"})));
    rig.restore("evening", order("copy", "ext4", 16)).unwrap();
    until("the old sandbox's record to be undone", || !record.exists());
    assert_eq!(node.sh("find /var/lib -name '*damaged*'"), "");
}
