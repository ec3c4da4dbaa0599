//! Images on a node whose link and power may go.

use holdfast_tests::image::{private_registry, start_registry};
use holdfast_tests::prelude::*;

use crate::offline::{STORE, await_page, boot_offline};

suite!(; holdfast_only:
    always_falls_back_for_the_same_pod_only_and_not_when_the_registry_refuses,
    an_image_that_a_power_cut_caught_before_its_sync_is_reported_and_fetched_again,
    a_pinned_image_is_pulled_ahead_and_never_collected,
);

const BLOCK: &str = "OUTPUT -p tcp --dport 5000 -j";

fn showing(name: &str, image: &str, policy: &str) -> Value {
    pod(name, &serving("cat /edition"), json!({"image": image, "imagePullPolicy": policy}), json!({}))
}

fn has_image(node: &Node, image: &str) -> bool {
    node.sh("ctr -n k8s.io images list --quiet").contains(image)
}

fn always_falls_back_for_the_same_pod_only_and_not_when_the_registry_refuses(t: &Scope) {
    let node = t.boot(t.spec());
    let image = "registry.test/fallback:1";
    Image::with_file(image, "edition", "one").push();
    let owner = t.start(&node, showing("owner", image, "Always"));
    node.sh(&format!("iptables -A {BLOCK} REJECT"));
    let stranger = t.assign(&node, showing("stranger", image, "Always"));
    node.kill(&node.await_running(&owner));
    t.await_restart(&owner);
    t.await_event(&owner, "PulledBefore");
    t.await_that(&stranger, "held", |pod| waiting(pod, "reason") == "ImagePullBackOff");

    let hosts = format!("server = \"{0}\"\n[host.\"{0}\"]\n", private_registry());
    node.write("/etc/containerd/certs.d/registry.test/hosts.toml", hosts);
    node.kill(&node.await_running(&owner));
    t.await_that(&owner, "held", |pod| waiting(pod, "reason") == "ImagePullBackOff");
}

fn an_image_that_a_power_cut_caught_before_its_sync_is_reported_and_fetched_again(t: &Scope) {
    let node = t.boot(t.spec());
    let image = "registry.test/caught:1";
    Image::with_file(image, "edition", "whole").push();
    node.sh(&format!("iptables -A {BLOCK} DROP"));
    let pod = t.assign(&node, showing("caught", image, "IfNotPresent"));
    until("the pull to begin", || !node.sh("ss --no-header --tcp state syn-sent dport = :5000").is_empty());
    let frozen = node.with_agent(|agent| agent.freeze());
    node.sh(&format!("iptables -D {BLOCK} DROP"));
    until("the runtime to have it", || has_image(&node, &format!("{}@sha256", image.trim_end_matches(":1"))));

    node.set_uplink(false);
    node.cut_power_and(|| drop(frozen));
    node.power_on();
    node.start_runtime();
    node.start_agent();
    until("the report", || !node.logged("ImageDamaged").is_empty());
    throughout(3, "it is not used", || node.containers(&pod).is_empty());
    node.set_uplink(true);
    await_page(&node, &pod, "whole");
    assert_eq!(node.sh(&format!("ls {STORE}/pulls")), "");
}

fn a_pinned_image_is_pulled_ahead_and_never_collected(t: &Scope) {
    start_registry();
    let [pinned, spare] = ["pinned", "spare"].map(|name| format!("registry.test/ahead-{name}:1"));
    let node = t.prepare(t.spec().config(json!({"imageMinimumGCAge": "1s", "imageMaximumGCAge": "4s"})));
    node.write("/etc/holdfast/holdfast.yaml", format!("images:\n  pinned: [{pinned}]\n"));
    node.start_agent();
    until("a first failure", || !node.logged("FailedPinnedImage").is_empty());
    [&pinned, &spare].into_iter().for_each(|image| Image::with_file(image, "edition", image).push());
    until("the pull", || !node.logged(&format!("Successfully pulled image {pinned:?}")).is_empty());
    t.delete(&t.start(&node, showing("passing", &spare, "IfNotPresent")));
    until("the other to be collected", || !has_image(&node, &spare));

    boot_offline(&node);
    await_page(&node, &node.add_manifest(&showing("rescue", &pinned, "IfNotPresent")), &pinned);
}
