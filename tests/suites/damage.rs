//! Damaged records, and a disk that takes no more.

use holdfast_tests::prelude::*;

use crate::offline::{STORE, await_page, boot_offline, reconnect, with_secret};

suite!(; holdfast_only:
    damaged_records_stop_no_pod_and_are_set_aside_and_rebuilt,
    records_that_cannot_be_read_are_kept_and_their_pods_come_back_once_they_can,
    a_record_that_cannot_be_written_holds_up_no_other_pod,
    on_a_full_disk_the_agent_starts_and_adopts_and_holds_only_new_pods,
    on_a_read_only_disk_the_agent_starts_and_adopts_and_holds_only_new_pods,
    a_node_whose_root_is_read_only_runs_pods_and_brings_them_back,
);

const ROOT: &str = "/var/lib/kubelet";

fn damaged_records_stop_no_pod_and_are_set_aside_and_rebuilt(t: &Scope) {
    let node = t.boot(t.spec());
    let pod = t.start(&node, with_secret(t, "till"));
    let resident = node.add_manifest(&idle_pod("resident"));
    let containers = [&pod, &t.await_ready(&resident)].map(|pod| node.running(pod));
    let list = |name: &str| node.sh(&format!("cd {STORE}; find . -name '*.{name}' | sed 's/[.]{name}$//' | sort"));
    for harm in ["truncate -s 0", "truncate -s 90", "sed -i s/e/E/3"] {
        node.set_uplink(false);
        assert_eq!(node.with_agent(|agent| agent.stop(nix::sys::signal::Signal::SIGTERM)), Some(0));
        let whole = list("json");
        node.sh(&format!("find {STORE} -name '*.damaged' -delete; find {STORE} -name '*.json' -exec {harm} {{}} +"));
        node.start_agent();
        until("every record to be set aside", || list("damaged") == whole);
        throughout(3, "the pods run on", || [&pod, &resident].map(|pod| node.running(pod)) == containers);
        reconnect(t, &node, &pod);
        until("every record to be back", || list("json") == whole);
    }
    assert!(node.logged("setting the damaged record").len() >= 30);
    boot_offline(&node);
    await_page(&node, &pod, "beaver");
}

fn records_that_cannot_be_read_are_kept_and_their_pods_come_back_once_they_can(t: &Scope) {
    let node = t.boot(t.spec());
    let pod = t.start(&node, with_secret(t, "till"));
    crate::offline::black_out(&node);
    let list = || node.sh(&format!("cd {STORE}; ls objects secrets; cat node/key.json"));
    let before = list();
    node.fail_reads(&[format!("{STORE}/node/key.json"), format!("{STORE}/pods")]);
    node.start_runtime();
    node.start_agent();
    until("the fault in the status", || text(&node.cli_json("status")["faults"][0]["problem"]).contains("key.json"));
    throughout(3, "nothing is set aside", || node.sh(&format!("find {STORE} -name '*.damaged'")).is_empty());
    node.mend_reads();
    await_page(&node, &pod, "beaver");
    assert_eq!((list(), &node.cli_json("status")["faults"]), (before, &json!([])));
}

fn a_record_that_cannot_be_written_holds_up_no_other_pod(t: &Scope) {
    let node = t.boot(t.spec());
    let stuck = t.start(&node, idle_pod("stuck"));
    // A folder stands where each new version of the pod's record is first written.
    node.sh(&format!("cd {STORE}/pods; until mkdir .$(echo *.json).draft; do :; done"));
    t.patch(&stuck, json!({"metadata": {"labels": {"any": "change"}}}));
    until("the report", || !node.logged("cannot write the store").is_empty());
    let pod = t.start(&node, with_secret(t, "till"));
    boot_offline(&node);
    await_page(&node, &pod, "beaver");
}

fn on_a_full_disk_the_agent_starts_and_adopts_and_holds_only_new_pods(t: &Scope) {
    let fill =
        format!("! cat /dev/zero >{ROOT}/filler; cd {ROOT}; for n in $(seq 50); do echo >filler$n || break; done");
    lose_the_disk(t, &fill, &format!("rm {ROOT}/filler*"));
}

fn on_a_read_only_disk_the_agent_starts_and_adopts_and_holds_only_new_pods(t: &Scope) {
    lose_the_disk(t, &format!("mount -o remount,bind,ro {ROOT}"), &format!("mount -o remount,bind,rw {ROOT}"));
}

fn lose_the_disk(t: &Scope, harm: &str, mend: &str) {
    let node = t.prepare(t.spec().flag("--eviction-hard=memory.available<1Mi"));
    node.sh(&format!("mkdir -p {ROOT}; mount -t tmpfs -o size=4m tmpfs {ROOT}"));
    node.start_agent();
    let pod = t.start(&node, with_secret(t, "till"));
    let container = node.running(&pod);
    node.kill_agent();
    node.sh(harm);
    node.start_agent();
    let late = t.assign(&node, idle_pod("late"));
    t.await_that(&late, "held with a cause", |pod| waiting(pod, "message").contains(ROOT));
    until("the report", || !node.logged("cannot write the store").is_empty());
    t.patch(&t.current(&pod), json!({"metadata": {"labels": {"any": "change"}}}));
    throughout(3, "it runs on", || node.running(&pod) == container && is_ready(&t.current(&pod)));
    assert!(is_ready(&t.node_object(&node)) && node.running(&late).is_none());

    node.sh(mend);
    t.await_ready(&late);
    for socket in ["device-plugins", "pod-resources"].map(|it| node.path(&format!("{ROOT}/{it}/kubelet.sock"))) {
        until("the sockets to answer", || std::os::unix::net::UnixStream::connect(&socket).is_ok());
    }
    assert_eq!(node.running(&pod), container);
}

fn a_node_whose_root_is_read_only_runs_pods_and_brings_them_back(t: &Scope) {
    let node = t.prepare(t.spec());
    // These are the mounts of the node's own namespace, and the flag is each mount's, not its filesystem's.
    let seal = || {
        node.sh("mount --rbind /tmp /tmp; for tree in / /etc /opt; do mount -o remount,bind,ro $tree; done; ! test -w / && ! test -w /etc && ! test -w /opt")
    };
    seal();
    node.start_agent();
    let pod = t.start(&node, with_secret(t, "till"));
    crate::offline::black_out(&node);
    seal();
    node.start_runtime();
    node.start_agent();
    await_page(&node, &pod, "beaver");
}
