//! Sandboxes and containers that a deadline, a crash or a clock catches at a bad moment. See `docs/internals/faults.md`.

use holdfast_proto::cri;
use holdfast_tests::parts::tool;
use holdfast_tests::prelude::*;

use crate::offline::{await_page, black_out, boot_offline};

suite!(; holdfast_only:
    a_sandbox_that_outlasts_its_deadline_leaves_no_second_one_and_no_address,
    a_power_cut_between_create_and_start_runs_every_init_container_again,
    a_pod_whose_probe_fails_stays_unready_through_a_restart_of_the_agent,
    a_boot_offline_after_the_token_ran_out_starts_the_pod_with_that_token,
    the_highest_attempt_runs_on_though_a_lower_one_has_later_times,
    the_next_attempt_follows_the_highest_though_a_lower_one_has_later_times,
);

/// Creates attempt 0 of the container `main` as an agent would, in the pod's one sandbox. It ends as soon as it starts.
fn create_main(node: &Node, pod: &Value) -> String {
    let sandbox = node.sandboxes(pod).remove(0);
    let mut labels = node.containers(pod).remove(0).labels;
    labels.insert("io.kubernetes.container.name".into(), "main".into());
    let config = cri::ContainerConfig {
        metadata: Some(cri::ContainerMetadata { name: "main".into(), attempt: 0 }),
        image: Some(cri::ImageSpec { image: BUSYBOX.into(), ..Default::default() }),
        command: ["sh", "-c", "exit 1"].map(String::from).into(),
        labels,
        linux: Some(Default::default()),
        ..Default::default()
    };
    let linux = Some(cri::LinuxPodSandboxConfig { cgroup_parent: "/bare".into(), ..Default::default() });
    let request = cri::CreateContainerRequest {
        pod_sandbox_id: sandbox.id,
        config: Some(config),
        sandbox_config: Some(cri::PodSandboxConfig { metadata: sandbox.metadata, linux, ..Default::default() }),
    };
    node.cri(async |runtime| runtime.create_container(request).await).unwrap().container_id
}

fn has_exited(container: &cri::Container) -> bool {
    container.state() == cri::ContainerState::ContainerExited
}

/// The attempt numbers of the pod's containers, lowest first.
fn attempts(node: &Node, pod: &Value) -> Vec<u32> {
    let mut all: Vec<u32> = node.containers(pod).into_iter().map(|it| it.metadata.unwrap().attempt).collect();
    all.sort();
    all
}

fn await_attempt(t: &Scope, pod: &Value, attempt: u32) {
    t.await_that(pod, "the next attempt", |pod| main_status(pod)["restartCount"] == attempt && is_ready(pod));
}

fn a_sandbox_that_outlasts_its_deadline_leaves_no_second_one_and_no_address(t: &Scope) {
    let node = t.prepare(t.spec().config(json!({"runtimeRequestTimeout": "6s"})));
    // The first ADD stalls in the last plugin, when it has its link and its address.
    let script = format!(
        "#!/bin/sh\nif [ $CNI_COMMAND = ADD ] && mkdir /run/stalled 2>/dev/null; then exec sleep 1d; fi\nexec {}\n",
        quote(t.spec().runtime.prefix().join("lib/cni/portmap"))
    );
    node.write("/opt/cni/bin/portmap", script);
    node.start_agent();
    t.await_node(&node, "Ready", is_ready);
    let leases = || node.sh("ls /var/lib/cni/networks/pods | grep ^10 || true");
    let links = || node.sh("ls /sys/class/net/pods0/brif").lines().count();

    let pod = t.assign(&node, idle_pod("slow"));
    t.await_complaint(&pod, &["RunPodSandbox"]);
    let pod = t.await_ready(&pod);
    assert!(node.path("/run/stalled").exists());
    until("one sandbox, one link and one address", || {
        node.sandboxes(&pod).len() == 1 && links() == 1 && leases() == text(&pod["status"]["podIP"])
    });
    t.delete(&pod);
    node.await_no_remains(&pod);
    until("no link and no address", || links() == 0 && leases().is_empty());
}

fn a_power_cut_between_create_and_start_runs_every_init_container_again(t: &Scope) {
    let node = t.boot(t.spec());
    let mount = json!({"volumeMounts": [{"name": "runs", "mountPath": "/runs"}]});
    let spec = json!({
        "volumes": [{"name": "runs", "hostPath": {"path": "/var/runs", "type": "DirectoryOrCreate"}}],
        "initContainers": [
            container("first", "printf a >>/runs/order", mount.clone()),
            container("second", "printf b >>/runs/order; until [ -e /runs/go ]; do sleep 0.1; done", mount.clone()),
        ],
    });
    let pod = t.assign(&node, pod("caught", &serving("cat /runs/order"), mount, spec));
    until("the second init container to run", || {
        item(&t.current(&pod)["status"]["initContainerStatuses"], "name", "second")["state"]["running"].is_object()
    });
    node.kill_agent();
    node.sh("touch /var/runs/go");
    until("both init containers to end", || node.containers(&pod).iter().all(has_exited));
    let created = create_main(&node, &pod);
    node.sh("sync -f /var");

    boot_offline(&node);
    await_page(&node, &pod, "abab");
    assert_ne!(node.await_running(&pod), created);
}

fn a_pod_whose_probe_fails_stays_unready_through_a_restart_of_the_agent(t: &Scope) {
    let node = t.boot(t.spec());
    // It is slow, so that a new agent is left without a verdict for a while.
    let command = ["sh", "-c", "printf + >>/tmp/asked; sleep 2; test -e /tmp/ok"];
    let probe = json!({"exec": {"command": command}, "periodSeconds": 1, "timeoutSeconds": 20});
    let pod = t.assign(&node, pod("ailing", IDLE, json!({"readinessProbe": probe}), json!({})));
    t.await_event(&pod, "Unhealthy");
    let before = t.await_phase(&pod, "Running");
    assert!(!is_ready(&before));

    node.kill_agent();
    let asked = || node.exec(&pod, "cat /tmp/asked").len();
    let earlier = asked();
    node.start_agent();
    until("three more probes", || {
        assert_eq!(condition(&t.current(&pod), "Ready"), condition(&before, "Ready"));
        asked() >= earlier + 3
    });
    node.exec(&pod, ": >/tmp/ok");
    assert_eq!(main_status(&t.await_ready(&pod))["restartCount"], 0);
}

fn a_boot_offline_after_the_token_ran_out_starts_the_pod_with_that_token(t: &Scope) {
    let node = t.boot(t.spec());
    // The token that every pod gets is good for a year, whatever it asks for.
    let token = json!({"serviceAccountToken": {"path": "token", "expirationSeconds": 7200}});
    let main = json!({"volumeMounts": [{"name": "login", "mountPath": "/login"}]});
    let spec = json!({"volumes": [{"name": "login", "projected": {"sources": [token]}}]});
    let pod = t.start(&node, pod("till", &serving("md5sum </login/token"), main, spec));
    let digest = node.exec(&pod, "test -s /login/token; md5sum </login/token");

    black_out(&node);
    let library = tool(&format!("faketime/usr/lib/{}-linux-gnu/faketime/libfaketimeMT.so.1", std::env::consts::ARCH));
    node.configure(|spec| {
        let later = spec.clone().env("LD_PRELOAD", &library.to_string_lossy()).env("FAKETIME", "+2d");
        *spec = later.env("FAKETIME_DONT_FAKE_MONOTONIC", "1").env("FAKETIME_DISABLE_SHM", "1");
    });
    node.start_runtime();
    node.start_agent();
    await_page(&node, &pod, &digest);
}

/// Starts a pod, brings it to attempt 2, and kills the agent.
fn twice_restarted(t: &Scope, node: &Node) -> Value {
    let pod = t.start(node, idle_pod("till"));
    for attempt in [1, 2] {
        node.kill(&node.await_running(&pod));
        await_attempt(t, &pod, attempt);
    }
    until("attempt 0 to be removed", || attempts(node, &pod) == [1, 2]);
    node.kill_agent();
    pod
}

/// Leaves the runtime's records as a clock that stepped back would: attempt 0 is the last created, started and ended.
/// The runtime's own clock cannot be shifted, since it is the kernel's.
fn run_attempt_0_last(node: &Node, pod: &Value) {
    let id = create_main(node, pod);
    let request = cri::StartContainerRequest { container_id: id.clone() };
    node.cri(async |runtime| runtime.start_container(request).await).unwrap();
    until("attempt 0 to end", || node.containers(pod).iter().any(|it| it.id == id && has_exited(it)));
}

fn the_highest_attempt_runs_on_though_a_lower_one_has_later_times(t: &Scope) {
    let node = t.boot(t.spec());
    let pod = twice_restarted(t, &node);
    let container = node.await_running(&pod);
    run_attempt_0_last(&node, &pod);
    node.start_agent();
    until("attempt 0 to be removed as the oldest", || attempts(&node, &pod) == [1, 2]);
    throughout(3, "attempt 2 runs and is reported", || {
        let told = t.current(&pod);
        node.running(&pod).as_ref() == Some(&container) && is_ready(&told) && main_status(&told)["restartCount"] == 2
    });
}

fn the_next_attempt_follows_the_highest_though_a_lower_one_has_later_times(t: &Scope) {
    let node = t.boot(t.spec());
    let pod = twice_restarted(t, &node);
    node.kill(&node.await_running(&pod));
    until("attempt 2 to end", || node.running(&pod).is_none());
    run_attempt_0_last(&node, &pod);
    node.start_agent();
    await_attempt(t, &pod, 3);
    until("the two highest attempts to be all that is left", || attempts(&node, &pod) == [2, 3]);
}
