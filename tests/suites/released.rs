//! What a release stored opens whole. `tests/released` has the files, and says how they were made.

use holdfast_tests::parts::checkout;
use holdfast_tests::prelude::*;

use crate::offline::{STORE, await_page};

suite!(; holdfast_only: the_first_releases_store_boots_its_pods_with_no_uplink);

fn the_first_releases_store_boots_its_pods_with_no_uplink(t: &Scope) {
    let node = t.prepare(t.spec().flag("--hostname-override=node-1"));
    let store = quote(checkout("tests/released/c5cfd9a/store"));
    node.sh(&format!("mkdir -p /var/lib/kubelet/holdfast /var/ledger; touch /var/ledger/sale; cp -r {store} /var/lib/kubelet/holdfast"));
    node.set_uplink(false);
    node.start_agent();
    let named = |namespace: &str, name: &str| json!({"metadata": {"namespace": namespace, "name": name}});
    await_page(&node, &named("test-1", "till"), "beaver 2 sale ca.crt namespace token");
    await_page(&node, &named("default.local", "kiosk"), "1234");

    let pods = node.cli_json("pods");
    let [till, job] = ["till", "job"].map(|it| item(&pods["items"], "name", it));
    assert_eq!(json!([till["restarts"], job["actual"]]), json!([2, "Succeeded"]), "{pods}");
    assert!(node.containers(&named("test-1", "job")).is_empty());
    assert!(node.cli("hold").stdout.contains("stocktaking"));
    assert_eq!(node.sh(&format!("find {STORE} -name '*.damaged'")), "");
}
