//! A running agent among broken files and missing neighbours.

use holdfast_tests::prelude::*;

suite!(
    a_broken_manifest_stops_no_other_pod,
    a_missing_api_server_is_waited_for_while_static_pods_run;
    holdfast_only:
    manifests_as_people_save_them_read_like_clean_ones,
    a_broken_or_half_written_manifest_leaves_its_last_good_pod_running,
    manifests_past_the_limits_are_refused_by_name,
    a_missing_runtime_is_waited_for_with_one_line,
);

fn yaml(name: &str) -> String {
    format!(
        "# the {name} pod\napiVersion: v1\nkind: Pod\nmetadata:\n  name: {name} # short\nspec:\n  containers:\n  \
         - name: main\n    image: {BUSYBOX}\n    command: [sleep, 1d]\n    resources:\n      limits: {{cpu: 0.5, memory: 67108864}}\n"
    )
}

fn a_broken_manifest_stops_no_other_pod(t: &Scope) {
    let node = t.standalone(t.spec());
    node.write(&format!("{MANIFESTS}/a-broken.yaml"), "kind: [Pod\n");
    node.write(&format!("{MANIFESTS}/b-binary.yaml"), [0xff, 0, 0xfe, 0x80]);
    node.write(&format!("{MANIFESTS}/c-good.yaml"), yaml("good"));
    node.start_agent();
    node.await_running(&node.static_pod("good"));
    for file in ["a-broken.yaml", "b-binary.yaml"] {
        assert!(node.agent_log().contains(file), "{file} is not reported");
    }
}

fn a_missing_api_server_is_waited_for_while_static_pods_run(t: &Scope) {
    let node = t.prepare(t.spec());
    node.sh("iptables -A OUTPUT -p tcp --dport 6443 -j REJECT --reject-with tcp-reset");
    node.start_agent();
    let early = node.add_manifest(&idle_pod("early"));
    let container = node.await_running(&early);
    throughout(3, "the agent waits", || node.with_agent(|agent| agent.is_running()));
    node.sh("iptables -F OUTPUT");
    t.await_ready(&early);
    assert_eq!(node.running(&early), Some(container));
    if t.spec().agent != Agent::Kubelet {
        assert_eq!(node.logged("waiting for the API server").len(), 1);
    }
}

fn manifests_as_people_save_them_read_like_clean_ones(t: &Scope) {
    let node = t.standalone(t.spec());
    let list = json!({"apiVersion": "v1", "kind": "List", "items": [idle_pod("listed")]});
    node.write(&format!("{MANIFESTS}/windows.yaml"), format!("\u{feff}{}", yaml("windows").replace('\n', "\r\n")));
    node.write(&format!("{MANIFESTS}/several.yaml"), format!("---\n{}---\n# none\n---\n{}", yaml("one"), yaml("two")));
    node.write(&format!("{MANIFESTS}/list.json"), format!("\u{feff}{list:#}"));
    node.start_agent();
    for name in ["windows", "one", "two", "listed"] {
        node.await_running(&node.static_pod(name));
    }
    let limit = "cd /sys/fs/cgroup; cat memory.max 2>/dev/null || cat memory/memory.limit_in_bytes";
    assert_eq!(node.exec(&node.static_pod("windows"), limit), "67108864");
}

fn a_broken_or_half_written_manifest_leaves_its_last_good_pod_running(t: &Scope) {
    let node = t.standalone(t.spec());
    let file = format!("{MANIFESTS}/till.yaml");
    let good = yaml("till");
    let till = node.static_pod("till");
    node.write(&file, &good);
    node.start_agent();
    let container = Some(node.await_running(&till));
    for broken in ["", &good[..good.find("image").unwrap()], &good[..good.find("1d]").unwrap()]] {
        std::fs::write(node.path(&file), broken).unwrap();
        throughout(2, "the pod runs on", || node.running(&till) == container);
    }
    assert!(node.agent_log().contains("till.yaml"));

    node.kill_agent();
    node.start_agent();
    node.await_running(&node.add_manifest(&idle_pod("witness")));
    throughout(3, "the pod outlasts a restart too", || node.running(&till) == container);
    node.write(&file, &good);
    throughout(2, "the repair restarts nothing", || node.running(&till) == container);
}

fn manifests_past_the_limits_are_refused_by_name(t: &Scope) {
    let node = t.standalone(t.spec());
    node.sh(&format!("cd {MANIFESTS}; truncate --size 4G huge.yaml; mkfifo pipe.yaml"));
    node.write(&format!("{MANIFESTS}/deep.yaml"), "[".repeat(100_000));
    node.start_agent();
    node.await_running(&node.add_manifest(&idle_pod("modest")));
    for file in ["huge.yaml", "deep.yaml"] {
        assert_eq!(node.logged(file).len(), 1, "{file}");
    }
}

fn a_missing_runtime_is_waited_for_with_one_line(t: &Scope) {
    let node = t.standalone(t.spec());
    node.kill_runtime();
    let early = node.add_manifest(&idle_pod("early"));
    node.start_agent();
    let lines = || node.logged("waiting for the container runtime").len();
    until("the line", || lines() > 0);
    throughout(4, "there is one line", || lines() == 1);
    node.start_runtime();
    node.await_running(&early);
    assert_eq!(lines(), 1);
}
