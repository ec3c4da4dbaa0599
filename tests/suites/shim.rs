//! Pods under holdfast's shim. `HOLDFAST_SHIM` puts the other suites on it too.

use std::sync::Arc;

use holdfast_tests::prelude::*;

use crate::whole::{boot_with_crun, live_a_whole_life};

suite!(
    a_pod_lives_a_whole_life_on_containerd_1_7,
    a_pod_lives_a_whole_life_on_containerd_2_4,
    a_pod_lives_a_whole_life_under_crun,
    pods_share_a_shim_whose_kill_spares_critical_ones_and_leaves_nothing,
    a_restart_of_containerd_loses_no_container_line_or_exit,
    exits_input_terminals_and_a_lack_of_memory_are_reported,
    a_pod_of_the_stock_shim_stays_with_it,
    a_busy_root_only_puts_off_the_end,
);

const BUNDLES: &str = "/run/containerd/io.containerd.runtime.v2.task/k8s.io";
const PROGRAM: &str = "containerd-shim-holdfast-v2";

fn spec(t: &Scope) -> NodeSpec {
    NodeSpec { has_own_shim: true, ..t.spec() }
}

fn boot(t: &Scope, runtime: Runtime) -> Arc<Node> {
    t.boot(NodeSpec { runtime, ..spec(t) })
}

/// The process id of the parent of the pod's container, which must be our shim.
fn shim_of(node: &Node, pod: &Value) -> String {
    let bundle = format!("{BUNDLES}/{}", node.await_running(pod));
    let parent = node.sh(&format!("ps -o ppid= $(cat {bundle}/init.pid)"));
    let program = node.sh(&format!("readlink /proc/{parent}/exe"));
    assert!(program.ends_with(PROGRAM), "{program}");
    parent
}

fn live(t: &Scope, node: &Arc<Node>) {
    shim_of(node, &t.start(node, idle_pod("first")));
    live_a_whole_life(t, node);
}

fn a_pod_lives_a_whole_life_on_containerd_1_7(t: &Scope) {
    live(t, &boot(t, Runtime::V1_7));
}

fn a_pod_lives_a_whole_life_on_containerd_2_4(t: &Scope) {
    live(t, &boot(t, Runtime::V2_4));
}

fn a_pod_lives_a_whole_life_under_crun(t: &Scope) {
    live(t, &boot_with_crun(t, spec(t)));
}

fn pods_share_a_shim_whose_kill_spares_critical_ones_and_leaves_nothing(t: &Scope) {
    let node = boot(t, Runtime::V2);
    let pretender =
        merge(idle_pod("pretender"), json!({"metadata": {"annotations": {"holdfast.sandbox.apart": "true"}}}));
    let critical = merge(idle_pod("critical"), json!({"spec": {"priorityClassName": "system-node-critical"}}));
    let pods = [idle_pod("plain"), pretender, critical].map(|it| t.start(&node, it));
    let [shared, pretenders, apart] = pods.each_ref().map(|it| shim_of(&node, it));
    assert_eq!(shared, pretenders);
    assert_ne!(shared, apart);

    let spared = node.await_running(&pods[2]);
    node.sh(&format!("kill -KILL {shared}"));
    for pod in &pods[..2] {
        t.await_restart(pod);
    }
    assert_eq!(node.await_running(&pods[2]), spared);
    until("each pod to have one pause process", || node.sh("pgrep -cxf '/bin/sleep 3650d'") == "3");

    for pod in &pods {
        t.delete(pod);
        node.await_no_remains(pod);
    }
    until("the shims to end", || node.run("pgrep ^containerd-shim").code == Some(1));
    assert_eq!(node.sh("ls /run/holdfast-shim"), "");
    assert_eq!(node.mounts("/rootfs"), [""; 0]);
}

fn a_restart_of_containerd_loses_no_container_line_or_exit(t: &Scope) {
    let node = boot(t, Runtime::V2);
    let volumes = json!([{"name": "signs", "hostPath": {"path": "/run/signs", "type": "DirectoryOrCreate"}}]);
    let start = |name: &str, script: &str| {
        let script = format!("until [ -e /signs/go ]; do sleep 0.1; done; {script}");
        let main = json!({"volumeMounts": [{"name": "signs", "mountPath": "/signs"}]});
        t.start(&node, pod(name, &script, main, json!({"restartPolicy": "Never", "volumes": volumes})))
    };
    let talker = start("talker", "echo unheard; touch /signs/said; exec sleep 9999");
    let quitter = start("quitter", "touch /signs/left; exit 7");
    let container = node.await_running(&talker);

    node.kill_runtime();
    node.write("/run/signs/go", "");
    until("both to act", || node.sh("ls /run/signs").lines().count() == 3);
    node.start_runtime();

    assert_eq!(main_status(&t.await_phase(&quitter, "Failed"))["state"]["terminated"]["exitCode"], 7);
    until("the line", || node.output(&talker, "main", 0) == ["unheard"]);
    assert_eq!(node.await_running(&talker), container);
    assert_eq!(node.exec(&talker, "echo still"), "still");
    assert_eq!(shim_of(&node, &t.start(&node, idle_pod("later"))), shim_of(&node, &talker));
}

fn exits_input_terminals_and_a_lack_of_memory_are_reported(t: &Scope) {
    let node = boot(t, Runtime::V2);
    let once = || json!({"restartPolicy": "Never"});
    let limit = json!({"resources": {"limits": {"memory": "24Mi"}}});
    let glutton = t.assign(&node, pod("glutton", "exec dd if=/dev/zero of=/dev/null bs=200M", limit, once()));
    let missing = t.assign(&node, pod("missing", "", json!({"command": ["/absent"]}), once()));
    let typist = t.start(&node, pod("typist", "tty; exec sleep 9999", json!({"stdin": true, "tty": true}), once()));

    let end_of = |pod| main_status(&t.await_phase(pod, "Failed"))["state"]["terminated"].clone();
    assert_eq!(end_of(&glutton)["reason"], "OOMKilled");
    let refusal = end_of(&missing);
    assert!(text(&refusal["message"]).contains("/absent"), "{refusal}");
    until("the terminal's name", || node.output(&typist, "main", 0).concat().starts_with("/dev/pts/"));

    let done = node.try_exec(&typist, "head -c 3000000 /dev/zero | tr '\\0' a; echo why >&2; exit 3");
    assert_eq!((done.code, done.stdout.len(), &*done.stderr), (Some(3), 3_000_000, "why\n"));
    let exec = format!("ctr -n k8s.io task exec --exec-id input {} wc -c", node.await_running(&typist));
    assert_eq!(node.sh(&format!("head -c 100000 /dev/zero | {exec}")), "100000");

    // With input that nobody reads, and with a child that keeps the terminal open.
    for (input, script) in [("yes", "sleep 1"), ("true", "trap '' HUP; sleep 600 & echo last")] {
        let line = format!("{} exec -it -n {} typist -- sh -c {}", t.cluster().kubectl(), t.namespace(), quote(script));
        let said = sh(&format!("{input} | timeout 60 script -qec {} /dev/null", quote(line)));
        assert!(input == "yes" || said.contains("last"), "{said}");
        assert_eq!(node.exec(&typist, "echo still"), "still");
    }
}

fn a_pod_of_the_stock_shim_stays_with_it(t: &Scope) {
    let node = t.prepare(NodeSpec { runtime: Runtime::V1_7, ..spec(t) });
    let file = "/etc/containerd/config.toml";
    let ours = node.read(file);
    let restart_with = |config: &str| {
        node.write(file, config);
        node.kill_runtime();
        node.start_runtime();
    };
    restart_with(&ours.replace("runtime_path", "# runtime_path"));
    node.start_agent();
    let older = t.start(&node, idle_pod("older"));
    restart_with(&ours);

    node.kill(&node.await_running(&older));
    t.await_restart(&older);
    assert_eq!(node.sh("pgrep -cf '^[^ ]*containerd-shim-runc-v2 '"), "1");
    shim_of(&node, &t.start(&node, idle_pod("newer")));
}

fn a_busy_root_only_puts_off_the_end(t: &Scope) {
    let node = boot(t, Runtime::V2);
    let pod = t.start(&node, idle_pod("held"));
    let container = node.await_running(&pod);
    let held = format!("{BUNDLES}/{container}/rootfs");
    let mut holder = node.spawn("holder", &["sh", "-c", &format!("cd {held}; touch /run/held; exec sleep 600")]);
    until("the hold", || node.path("/run/held").exists());
    node.kill(&container);
    until("a failed deletion", || {
        std::fs::read_to_string(node.log_path("containerd")).unwrap().contains("resource busy")
    });
    holder.stop(nix::sys::signal::Signal::SIGKILL);
    t.await_restart(&pod);
}
