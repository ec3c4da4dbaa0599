//! Flags and `KubeletConfiguration`.

use holdfast_tests::node::CONFIG_FILE;
use holdfast_tests::prelude::*;

use crate::offline::{await_page, boot_offline};

suite!(
    flags_win_over_drop_ins_and_drop_ins_over_the_file,
    unset_settings_have_the_kubelets_defaults,
    under_the_name_kubelet_the_version_is_the_line_that_kubeadm_reads,
    an_unknown_flag_stops_the_start_and_is_named;
    holdfast_only:
    the_agent_subcommand_runs_pods_and_ends_cleanly_without_them_ending,
    a_setting_that_is_not_honoured_gets_one_warning,
    a_bad_settings_file_is_reported_at_once_and_the_next_boot_uses_the_last_good_one,
    an_agent_that_has_lost_its_kubeconfig_leaves_the_clusters_pods_alone,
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

fn fault(node: &Node, name: &str) -> String {
    let status = node.cli_json("status");
    items(&status["faults"]).iter().find(|it| it["name"] == name).map_or("", |it| text(&it["problem"])).into()
}

fn a_bad_settings_file_is_reported_at_once_and_the_next_boot_uses_the_last_good_one(t: &Scope) {
    const OWN: &str = "/etc/holdfast/holdfast.yaml";
    let node = t.boot(t.spec().config(json!({"readOnlyPort": 10255, "maxPods": 33})));
    let pod = t.start(&node, pod("till", &serving("echo ok"), json!({}), json!({})));
    let is_counted =
        || node.fetch("127.0.0.1:10255/metrics").unwrap().contains(r#"holdfast_node_fault{fault="settings"} 1"#);
    assert!(!is_counted());
    node.write(OWN, "localAPI: {enabled: true}");
    until("the fault", || fault(&node, "settings").contains("localAPI"));
    assert!(is_counted() && node.cli("status").code == Some(1));
    assert!(text(&t.await_event(&t.node_object(&node), "InvalidSettings")["message"]).contains(OWN));

    let good = node.read(CONFIG_FILE);
    node.write(CONFIG_FILE, good.replace(r#""maxPods":33"#, r#""maxPods":"many""#));
    node.sh("sync -f /var");
    boot_offline(&node);
    await_page(&node, &pod, "ok");
    until("the fault", || fault(&node, "settings").contains("maxPods") && is_counted());

    // This one reads well, and only a start finds the fault. The mended file beside it is taken up.
    node.write(OWN, "");
    node.write(CONFIG_FILE, good.replace("ca.crt", "ca.cert"));
    node.kill_agent();
    node.start_agent();
    until("the fault", || fault(&node, "settings").contains("ca.cert"));
    node.write(CONFIG_FILE, good);
    until("its end", || fault(&node, "settings").is_empty() && !is_counted());
}

fn an_agent_that_has_lost_its_kubeconfig_leaves_the_clusters_pods_alone(t: &Scope) {
    let node = t.boot(t.spec());
    let main = json!({"volumeMounts": [{"name": "v", "mountPath": "/v"}]});
    let pod = t.start(&node, pod("till", IDLE, main, json!({"volumes": [{"name": "v", "emptyDir": {}}]})));
    node.exec(&pod, "echo sales >/v/day; sync");
    let day = format!("/var/lib/kubelet/pods/{}/volumes/kubernetes.io~empty-dir/v/day", text(&pod["metadata"]["uid"]));
    let container = node.running(&pod);
    let holds = |container: &Option<String>| {
        until("the advice", || fault(&node, "kubeconfig").contains("HOLDFAST_FLAGS"));
        throughout(3, "the pod stands", || node.running(&pod) == *container && node.read(&day).trim() == "sales");
    };
    node.kill_agent();
    node.configure(|spec| spec.flags.push("--kubeconfig=".into()));
    node.start_agent();
    holds(&container);
    node.await_running(&node.add_manifest(&idle_pod("resident")));

    // With the runtime's records lost too, only a folder is left of it.
    crate::offline::black_out(&node);
    node.sh("rm -r /var/lib/containerd");
    node.start_runtime();
    node.import_preloaded();
    node.start_agent();
    holds(&None);

    node.kill_agent();
    node.configure(|spec| spec.flags.clear());
    node.start_agent();
    node.await_running(&pod);
    assert_eq!((node.exec(&pod, "cat /v/day"), fault(&node, "kubeconfig")), ("sales".into(), String::new()));
}
