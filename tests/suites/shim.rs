//! Pods under holdfast's shim. `HOLDFAST_SHIM` puts the other suites on it too.

use std::sync::Arc;

use holdfast_tests::prelude::*;

use crate::whole::{assert_made_by_crun, live_a_whole_life};

suite!(
    a_pod_lives_a_whole_life_on_containerd_1_7,
    a_pod_lives_a_whole_life_on_containerd_2_4,
    a_pod_lives_a_whole_life_under_crun,
    pods_share_a_shim_whose_kill_spares_critical_ones_and_leaves_nothing,
    a_restart_of_containerd_loses_no_container_line_or_exit,
    exits_input_terminals_and_a_lack_of_memory_are_reported,
    a_pod_of_the_stock_shim_stays_with_it,
    a_busy_root_only_puts_off_the_end,
    a_sandbox_needs_a_pause_container_only_for_shared_processes_or_other_sysctls,
    under_the_kubelet_pods_run_on_and_a_forged_annotation_gains_nothing,
    a_flood_a_locked_pipe_a_hung_start_and_many_execs_hold_up_no_other_pod,
);

const BUNDLES: &str = "/run/containerd/io.containerd.runtime.v2.task/k8s.io";
const PROGRAM: &str = "containerd-shim-holdfast-v2";

fn spec(t: &Scope) -> NodeSpec {
    NodeSpec { shim: Shim::Runc, ..t.spec() }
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

/// How many are threads of a shim, and how many have a pause container.
fn sandboxes(node: &Node) -> [usize; 2] {
    let all = node.sh("ps -eLo comm=,args=");
    ["sandbox ", "/bin/sleep 3650d"].map(|it| all.lines().filter(|line| line.contains(it)).count())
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
    let node = t.boot(NodeSpec { shim: Shim::Crun, ..t.spec().recent() });
    assert_made_by_crun(&node, &t.start(&node, idle_pod("probe")));
    let mounts = json!([{"name": "host", "mountPath": "/host", "readOnly": true, "recursiveReadOnly": "Enabled"}]);
    let volumes = json!({"volumes": [{"name": "host", "hostPath": {"path": "/dev"}}]});
    let strict = t.start(&node, pod("strict", IDLE, json!({"volumeMounts": mounts}), volumes));
    assert!(node.try_exec(&strict, "touch /host/shm/any").stderr.contains("Read-only"));
    live(t, &node);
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
    until("each pod to have one sandbox", || sandboxes(&node) == [3, 0]);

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

    let kubectl = |script: &str| {
        format!("{} exec -it -n {} typist -- sh -c {}", t.cluster().kubectl(), t.namespace(), quote(script))
    };
    // With input that nobody reads. `script` itself never ends while its own terminal is full.
    let flooded = format!("{} && touch $mark; kill -KILL $PPID", kubectl("sleep 1"));
    sh(&format!(
        "export mark={}; yes | timeout 60 script -qc {} /dev/null || :; rm $mark",
        quote(node.log_path("ended")),
        quote(flooded)
    ));
    // With a child that keeps the terminal open.
    let said = sh(&format!(
        "true | timeout 60 script -qec {} /dev/null",
        quote(kubectl("trap '' HUP; sleep 600 & echo last"))
    ));
    assert!(said.contains("last"), "{said}");
    assert_eq!(node.exec(&typist, "echo still"), "still");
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

fn a_sandbox_needs_a_pause_container_only_for_shared_processes_or_other_sysctls(t: &Scope) {
    let node = boot(t, Runtime::V2);
    let host = || node.sh("hostname; cat /proc/sys/net/ipv4/tcp_keepalive_time /proc/sys/kernel/shm_rmid_forced");
    let before = host();
    let with = |name: &str, spec: Value| merge(idle_pod(name), json!({"spec": spec}));
    let sysctl = |name: &str, value: &str| json!({"securityContext": {"sysctls": [{"name": name, "value": value}]}});
    let tuned = t.start(&node, with("tuned", sysctl("net.ipv4.tcp_keepalive_time", "77")));
    let open = t.start(&node, with("open", json!({"hostNetwork": true, "hostPID": true, "hostIPC": true})));
    assert_eq!(sandboxes(&node), [2, 0]);
    assert_eq!(node.exec(&tuned, "hostname; cat /proc/sys/net/ipv4/tcp_keepalive_time"), "tuned\n77");
    let namespaces = "for it in net ipc uts pid; do readlink /proc/self/ns/$it; done";
    let [hosts, own] = [node.sh(namespaces), node.exec(&tuned, namespaces)];
    assert!(own.lines().all(|it| !hosts.contains(it)), "{own}");
    assert_eq!(node.exec(&open, namespaces), hosts);

    // They outlast the pod's only container.
    node.kill(&node.await_running(&tuned));
    t.await_restart(&tuned);
    assert!(node.exec(&tuned, namespaces).lines().take(3).eq(own.lines().take(3)));

    let shared = t.start(&node, with("shared", json!({"shareProcessNamespace": true})));
    let forced = t.start(&node, with("forced", sysctl("kernel.shm_rmid_forced", "1")));
    assert_eq!(sandboxes(&node), [2, 2]);
    assert_eq!(node.exec(&shared, "tr '\\0' ' ' </proc/1/cmdline"), "/bin/sleep 3650d");
    assert_eq!(node.exec(&forced, "cat /proc/sys/kernel/shm_rmid_forced"), "1");
    let refused = t.assign(&node, with("refused", sysctl("net.ipv4.tcp_keepalive_time", "soon")));
    t.await_complaint(&refused, &["tcp_keepalive_time", "nvalid argument"]);
    t.delete(&refused);
    until("its thread to end", || sandboxes(&node) == [2, 2]);
    assert_eq!(host(), before);

    let resting = t.assign(&node, pod("resting", "exit 1", json!({}), json!({})));
    t.await_that(&resting, "backing off", |it| main_status(it)["state"]["waiting"]["reason"] == "CrashLoopBackOff");
    until("the network's figures of a pod with no process", || {
        let summary = t.api().get(&format!("/api/v1/nodes/{}/proxy/stats/summary", node.name));
        let is_it = |it: &&Value| it["podRef"]["name"] == "resting" && it["process_stats"].is_null();
        items(&summary["pods"]).iter().find(is_it).is_some_and(|it| it["network"]["name"] == "eth0")
    });
}

fn under_the_kubelet_pods_run_on_and_a_forged_annotation_gains_nothing(t: &Scope) {
    let node = boot(t, Runtime::V2);
    let forged = json!({"metadata": {"annotations": {"holdfast.sandbox.bare": "true"}}, "spec": {"shareProcessNamespace": true}});
    let older = t.start(&node, idle_pod("older"));
    let harmless = t.start(&node, merge(idle_pod("harmless"), forged.clone()));
    assert_eq!(sandboxes(&node), [1, 1]);
    let containers = [&older, &harmless].map(|it| node.await_running(it));

    node.swap_agent(Agent::Kubelet);
    shim_of(&node, &t.start(&node, idle_pod("newer")));
    assert_eq!([&older, &harmless].map(|it| node.await_running(it)), containers);
    node.kill(&containers[0]);
    t.await_restart(&older);
    shim_of(&node, &older);
    let forger = t.assign(&node, merge(idle_pod("forger"), forged));
    until("the refusal", || t.events(&forger).iter().any(|it| text(&it["message"]).contains("holdfast.sandbox.bare")));
    assert_eq!(node.running(&forger), None);
}

fn a_flood_a_locked_pipe_a_hung_start_and_many_execs_hold_up_no_other_pod(t: &Scope) {
    let node = t.prepare(spec(t).recent());
    // It hangs for a pod of that name, as on a dead mount.
    let hang = "case $* in *create*) while grep -qs hung-pod $(echo \"$*\" | sed 's/.*--bundle //; s/ .*//')/config.json && \
                [ ! -e /run/go ]; do touch /run/hung; sleep 0.2; done ;; esac";
    node.write("/opt/slow/runc", format!("#!/bin/sh\n{hang}\nexec /usr/sbin/runc \"$@\""));
    let file = "/etc/containerd/config.toml";
    node.write(file, node.read(file) + "options.BinaryName = '/opt/slow/runc'\n");
    node.kill_runtime();
    node.start_runtime();
    node.start_agent();
    let hung = t.assign(&node, idle_pod("hung-pod"));
    until("the start to hang", || node.path("/run/hung").exists());
    let loud = t.start(&node, idle_pod("loud"));
    let exec = format!("ctr -n k8s.io task exec --exec-id $id {}", node.await_running(&loud));
    let crowd = format!("id=flood; {exec} yes | sleep 600 & for id in $(seq 20); do {exec} sleep 600 & done; wait");
    let _crowd = node.spawn("crowd", &["sh", "-c", &crowd]);
    until("the execs", || node.run("pgrep -cxf 'yes|sleep 600'").stdout.trim() == "22");

    // As the container could itself: it keeps its pipe's lock, with a byte in it that the shim has yet to read.
    let jam =
        "import os, socket, sys; ends = socket.socketpair(); os.write(1, b'.'); os.splice(ends[0].fileno(), 1, 1)";
    let (shim, id) = (shim_of(&node, &loud), node.await_running(&loud));
    node.sh(&format!("kill -STOP {shim}"));
    let jam = format!("exec /usr/bin/python3 -c {} >/proc/$(cat {BUNDLES}/{id}/init.pid)/fd/1", quote(jam));
    let _jam = node.spawn("jam", &["sh", "-c", &jam]);
    until("the jam", || node.run("cat /proc/$(pgrep -x python3)/wchan").stdout.starts_with("unix_stream"));
    node.sh(&format!("kill -CONT {shim}"));

    let quiet = t.start(&node, idle_pod("quiet"));
    assert_eq!(shim_of(&node, &quiet), shim);
    assert_eq!(node.exec(&quiet, "echo heard"), "heard");
    t.delete(&quiet);
    node.await_no_remains(&quiet);

    // containerd gives the start up, and the runtime then goes on with it.
    node.kill_runtime();
    node.start_runtime();
    node.write("/run/go", "");
    let hung = t.await_ready(&hung);
    t.delete(&hung);
    node.await_no_remains(&hung);
    until("only the last pod's container to be left", || node.sh("ls /run/containerd/runc/k8s.io | wc -l") == "1");
}
