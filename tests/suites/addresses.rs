//! Pods keep their addresses across new sandboxes and power cuts.

use std::net::Ipv4Addr;

use holdfast_tests::node::NETWORK_FILE;
use holdfast_tests::prelude::*;

suite!(; holdfast_only:
    addresses_outlast_an_offline_power_cut_on_containerd_1_6,
    addresses_outlast_an_offline_power_cut_on_containerd_1_7,
    addresses_outlast_an_offline_power_cut_on_containerd_2,
    an_adopted_pod_keeps_its_address_until_the_range_changes,
    an_ipam_plugin_that_cannot_keep_addresses_is_named_once,
    damaged_records_and_a_full_or_read_only_disk_stop_no_running_pod,
);

const LEASES: &str = "/var/lib/cni/networks/pods";
const STATE: &str = "/var/lib/cni/holdfast";

fn site(name: &str) -> Value {
    pod(name, &serving(&format!("echo {name}")), json!({}), json!({"automountServiceAccountToken": false}))
}

/// Ends the pod's sandbox, and returns the address at which the pod serves next.
fn renew_sandbox(node: &Node, pod: &Value) -> String {
    let old = node.await_running(pod);
    node.kill(&node.containers(pod).into_iter().find(|it| it.id == old).unwrap().pod_sandbox_id);
    until("a new container", || node.running(pod).is_some_and(|id| id != old));
    until("its page", || node.page_of(pod).is_some());
    node.pod_ip(pod).unwrap()
}

fn addresses_outlast_an_offline_power_cut_on_containerd_1_6(t: &Scope) {
    outlast_a_power_cut(t, Runtime::System);
}

fn addresses_outlast_an_offline_power_cut_on_containerd_1_7(t: &Scope) {
    outlast_a_power_cut(t, Runtime::V1_7);
}

fn addresses_outlast_an_offline_power_cut_on_containerd_2(t: &Scope) {
    outlast_a_power_cut(t, Runtime::V2);
}

fn outlast_a_power_cut(t: &Scope, runtime: Runtime) {
    let node = t.boot(NodeSpec { runtime, ..t.spec() });
    let [gone, till, safe] = ["gone", "till", "safe"].map(|name| t.start(&node, site(name)));
    t.delete(&gone);
    node.await_no_remains(&gone);
    until("the store to hold two pods", || node.sh("ls /var/lib/kubelet/holdfast/store/*/pods | wc -l") == "2");
    node.set_uplink(false);
    node.cut_power();
    node.power_on();
    // The worst that a cut can leave: no lease for one pod, an empty one for nobody, and every cached result empty.
    let [first, second] = [&till, &safe].map(|pod| text(&pod["status"]["podIP"]));
    let freed = text(&gone["status"]["podIP"]);
    node.sh(&format!("cd {LEASES}; rm -f {first} last*; : >{freed}; truncate -s 0 /var/lib/cni/results/*"));
    let newcomers = ["new-1", "new-2"].map(|name| node.add_manifest(&site(name)));
    node.start_runtime();
    node.start_agent();

    for (address, page) in [(first, "till"), (second, "safe")] {
        until(&format!("{page} at {address}"), || node.fetch(address).as_deref() == Some(page));
    }
    let taken = newcomers.map(|pod| find("a new pod's address", || node.pod_ip(&pod)));
    assert_eq!(node.sh(&format!("ls {LEASES} | grep -c ^10")), "4", "new pods have {taken:?}");
    assert_eq!(node.logged("PodAddressChanged"), [""; 0]);

    node.set_uplink(true);
    t.delete(&till);
    node.await_no_remains(&till);
}

fn an_adopted_pod_keeps_its_address_until_the_range_changes(t: &Scope) {
    let node = t.boot(NodeSpec { agent: Agent::Kubelet, ..t.spec() });
    let till = t.start(&node, site("till"));
    node.swap_agent(Agent::chosen());
    let job = t.assign(&node, pod("job", "true", json!({}), json!({"restartPolicy": "Never"})));
    t.await_phase(&job, "Succeeded");
    until("only the running pod to hold an address", || {
        node.sh(&format!("ls {STATE}/addresses")) == till["metadata"]["uid"]
            && node.sh(&format!("ls {LEASES} | grep ^10")) == till["status"]["podIP"]
    });
    assert_eq!(renew_sandbox(&node, &till), till["status"]["podIP"]);

    let mut network = node.network();
    let range = &mut network["plugins"][0]["ipam"]["ranges"][0][0];
    let start = text(&range["subnet"]).replace(".0/24", ".100");
    range["rangeStart"] = start.as_str().into();
    node.write(NETWORK_FILE, network.to_string());
    until("the new range", || node.read("/etc/cni/net.d/00-holdfast.conflist").contains(&start));
    node.kill_runtime();
    node.start_runtime();
    until("the agent to find the runtime again", || node.logged("using containerd").len() == 2);
    let moved = renew_sandbox(&node, &till);
    assert!(moved.parse::<Ipv4Addr>().unwrap() >= start.parse::<Ipv4Addr>().unwrap(), "{moved}");
    assert_eq!(renew_sandbox(&node, &till), moved);
    t.await_complaint(&till, &[text(&till["status"]["podIP"]), &moved]);
    assert_eq!(node.logged("PodAddressChanged").len(), 1);
    assert_eq!(node.sh(&format!("ls {LEASES} | grep ^10")), moved);
}

fn an_ipam_plugin_that_cannot_keep_addresses_is_named_once(t: &Scope) {
    let node = t.standalone(t.spec());
    node.sh("cd /opt/cni/bin; ln -s host-local other-ipam");
    let mut network = node.network();
    network["plugins"][0]["ipam"]["type"] = "other-ipam".into();
    node.write(NETWORK_FILE, network.to_string());
    node.start_agent();
    for pod in ["till", "safe"].map(|name| node.add_manifest(&site(name))) {
        let before = find("an address", || node.pod_ip(&pod));
        assert_ne!(renew_sandbox(&node, &pod), before);
    }
    assert_eq!(node.logged("pods do not keep their addresses").len(), 1);
}

fn damaged_records_and_a_full_or_read_only_disk_stop_no_running_pod(t: &Scope) {
    let node = t.standalone(t.spec());
    let till = node.add_manifest(&site("till"));
    node.start_agent();
    node.await_running(&till);
    let address = node.pod_ip(&till).unwrap();
    let damage = format!("truncate -s 9 {STATE}/records/* {STATE}/addresses/*");
    let read_only = "for it in /var/lib/cni /etc/cni /opt/cni; do mount -o bind,ro $it $it; done";
    let full = format!("mount -t tmpfs -o size=4k tmpfs {STATE}; head -c 4096 /dev/zero >{STATE}/fill");
    for (fault, cause, cure) in [
        (format!("{damage}; {read_only}"), "Read-only file system", "umount /var/lib/cni /etc/cni /opt/cni".into()),
        (full, "No space left", format!("umount {STATE}")),
    ] {
        let container = node.await_running(&till);
        node.kill_agent();
        node.sh(&fault);
        node.start_agent();
        until(cause, || node.logged("cannot reserve its addresses").iter().any(|line| line.contains(cause)));
        assert_eq!(node.running(&till), Some(container.clone()));
        node.kill(&container);
        until("the container to start again", || node.running(&till).is_some_and(|id| id != container));
        node.kill_agent();
        node.sh(&cure);
        node.start_agent();
        until("the reservation", || node.sh(&format!("cat {STATE}/addresses/* || true")).contains(&address));
        // The line comes after the file, and the next kill must not cut it off.
        until("the damage to be told", || !node.logged("damaged reservation").is_empty());
    }
    assert_eq!(node.logged("damaged reservation").len(), 1);
    assert_eq!(renew_sandbox(&node, &till), address);
}
