//! Flags and `KubeletConfiguration`.

use holdfast_tests::prelude::*;

suite!(
    flags_win_over_drop_ins_and_drop_ins_over_the_file,
    unset_settings_have_the_kubelets_defaults,
    under_the_name_kubelet_the_version_is_the_line_that_kubeadm_reads,
    an_unknown_flag_stops_the_start_and_is_named;
    holdfast_only:
    the_agent_subcommand_runs_pods_and_ends_cleanly_without_them_ending,
    a_setting_that_is_not_honoured_gets_one_warning,
    a_setting_whose_neglect_would_weaken_security_stops_the_start,
);

fn flags_win_over_drop_ins_and_drop_ins_over_the_file(t: &Scope) {
    let file = json!({"maxPods": 50, "clusterDomain": "file.test", "clusterDNS": ["10.203.0.10"]});
    let node = t.prepare(t.spec().config(file).flag("--config-dir=/etc/kubernetes/drop-ins").flag("--max-pods=70"));
    let head = "apiVersion: kubelet.config.k8s.io/v1beta1\nkind: KubeletConfiguration\n";
    node.write("/etc/kubernetes/drop-ins/10-early.conf", format!("{head}maxPods: 60\nclusterDomain: early.test\n"));
    node.write("/etc/kubernetes/drop-ins/20-late.conf", format!("{head}clusterDomain: late.test\n"));
    node.start_agent();
    assert_eq!(t.await_node(&node, "Ready", is_ready)["status"]["capacity"]["pods"], "70");

    let resolver = node.exec(&t.start(&node, idle_pod("resolver")), "cat /etc/resolv.conf");
    let search = format!("search {}.svc.late.test svc.late.test late.test site.test", t.namespace());
    for line in [search.as_str(), "nameserver 10.203.0.10", "options ndots:5"] {
        assert!(resolver.lines().any(|found| found == line), "no {line:?} in {resolver:?}");
    }
}

fn unset_settings_have_the_kubelets_defaults(t: &Scope) {
    let node = t.node();
    assert_eq!(t.node_object(&node)["status"]["capacity"]["pods"], "110");
    assert_eq!(node.fetch("127.0.0.1:10248/healthz").as_deref(), Some("ok"));
    for folder in ["pods", "plugins", "plugins_registry", "device-plugins/kubelet.sock"] {
        assert!(node.path(&format!("/var/lib/kubelet/{folder}")).exists(), "no {folder}");
    }
}

fn under_the_name_kubelet_the_version_is_the_line_that_kubeadm_reads(_: &Scope) {
    let folder = tempfile::tempdir_in(holdfast_tests::world::folder()).unwrap();
    let link = folder.path().join("kubelet");
    std::os::unix::fs::symlink(Agent::chosen().program(), &link).unwrap();
    let version = sh(&format!("{} --version", quote(link)));
    assert!(version.starts_with("Kubernetes v1.34.") && version.lines().count() == 1, "{version:?}");
}

fn assert_refuses_to_start(t: &Scope, spec: NodeSpec, named: &str) {
    let node = t.standalone(spec);
    node.start_agent();
    assert!(matches!(node.with_agent(|agent| agent.wait()), Some(1 | 2)));
    assert!(node.agent_log().contains(named));
}

fn an_unknown_flag_stops_the_start_and_is_named(t: &Scope) {
    assert_refuses_to_start(t, t.spec().flag("--max-pots=3"), "max-pots");
}

fn the_agent_subcommand_runs_pods_and_ends_cleanly_without_them_ending(t: &Scope) {
    let node = t.standalone(NodeSpec { subcommand: true, ..t.spec() });
    node.start_agent();
    let pod = node.add_manifest(&idle_pod("steady"));
    let container = node.await_running(&pod);
    assert_eq!(node.with_agent(|agent| agent.stop(nix::sys::signal::Signal::SIGTERM)), Some(0));
    assert_eq!(node.running(&pod), Some(container));
}

fn a_setting_that_is_not_honoured_gets_one_warning(t: &Scope) {
    let node = t.standalone(t.spec().config(json!({"enableContentionProfiling": true, "maxPods": 20})));
    node.start_agent();
    node.await_running(&node.add_manifest(&idle_pod("undeterred")));
    assert_eq!(node.logged("enableContentionProfiling").len(), 1);
    assert_eq!(node.logged("maxPods"), [""; 0]);
}

fn a_setting_whose_neglect_would_weaken_security_stops_the_start(t: &Scope) {
    let gate = "KubeletEnsureSecretPulledImages";
    assert_refuses_to_start(t, t.spec().config(json!({"featureGates": {gate: true}})), gate);
}
