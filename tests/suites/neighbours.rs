//! Programs that look for signs of a kubelet, or share the CNI folder.

use holdfast_tests::cluster;
use holdfast_tests::parts::tool;
use holdfast_tests::prelude::*;
use holdfast_tests::world::CLOUD_IP;
use nix::sys::signal::Signal;

suite!(
    the_hosts_kind_of_iptables_has_the_hint_chain;
    holdfast_only:
    a_pod_that_looks_for_the_kubelet_finds_the_agents_root_folder,
    pods_get_their_network_through_multus_after_each_start_of_its_daemon,
);

/// Calico's rule, and that of the wrappers in kube-proxy's image.
fn the_hosts_kind_of_iptables_has_the_hint_chain(t: &Scope) {
    let node = t.node();
    until("the chain", || node.sh("iptables-save -t mangle").contains(":KUBE-IPTABLES-HINT"));
}

/// Longhorn's rule: the first word of the command line is `kubelet`, whatever folder comes before it.
fn a_pod_that_looks_for_the_kubelet_finds_the_agents_root_folder(t: &Scope) {
    let node = t.boot(NodeSpec { subcommand: true, ..t.spec() }.flag("--root-dir=/var/lib/edge"));
    let pod = t.start(&node, pod("seeker", IDLE, json!({}), json!({"hostPID": true})));
    let lines = node.exec(&pod, r"for file in /proc/[0-9]*/cmdline; do tr '\0' ' ' <$file || :; echo; done");
    let is_kubelet = |line: &&str| line.split(' ').next().and_then(|it| it.rsplit('/').next()) == Some("kubelet");
    let found = Vec::from_iter(lines.lines().filter(is_kubelet));
    assert!(matches!(found[..], [line] if line.contains(" --root-dir=/var/lib/edge")), "{lines}");
    assert_eq!(node.sh("pgrep --count --exact holdfast"), "1");
}

fn pods_get_their_network_through_multus_after_each_start_of_its_daemon(t: &Scope) {
    let node = t.boot(t.spec());
    let kubectl = t.cluster().kubectl();
    let namespace = t.namespace();
    let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    t.api().create(&json!({
        "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition",
        "metadata": {"name": "network-attachment-definitions.k8s.cni.cncf.io"},
        "spec": {
            "group": "k8s.cni.cncf.io", "scope": "Namespaced",
            "names": {"plural": "network-attachment-definitions", "kind": "NetworkAttachmentDefinition"},
            "versions": [{"name": "v1", "served": true, "storage": true, "schema": schema}],
        },
    }));
    sh(&format!(
        "{kubectl} create clusterrolebinding {namespace} --clusterrole=cluster-admin --serviceaccount={namespace}:default"
    ));
    let account = "/run/secrets/kubernetes.io/serviceaccount";
    node.write(&format!("{account}/token"), sh(&format!("{kubectl} -n {namespace} create token default")));
    node.write(&format!("{account}/ca.crt"), std::fs::read(cluster::authority()).unwrap());
    let folder = "/etc/cni/net.d";
    let settings = json!({"cniVersion": "1.0.0", "logToStderr": true, "cniConfigDir": folder, "multusAutoconfigDir": folder,
        "multusConfigFile": "auto", "socketDir": "/run/multus/"});
    node.write("/run/multus.json", settings.to_string());
    node.sh(&format!("ln -s {} /opt/cni/bin", quote(tool("bin/multus-shim"))));
    let daemon = format!(
        "KUBERNETES_SERVICE_HOST={CLOUD_IP} KUBERNETES_SERVICE_PORT=6443 MULTUS_NODE_NAME={} exec {} -config /run/multus.json",
        node.name,
        quote(tool("bin/multus-daemon"))
    );
    let lists = || node.sh(&format!("cd {folder}; echo *"));
    for name in ["first", "second"] {
        until("our list", || lists() == "00-holdfast.conflist 10-pods.conflist");
        let mut daemon = node.spawn("multus", &["sh", "-c", &daemon]);
        until("its list", || lists() == "00-multus.conf 10-pods.conflist");
        let pod = t.start(&node, idle_pod(name));
        let status = &pod["metadata"]["annotations"]["k8s.v1.cni.cncf.io/network-status"];
        assert!(text(status).contains(text(&pod["status"]["podIP"])), "{pod:#}");
        t.delete(&pod);
        daemon.stop(Signal::SIGTERM);
    }
}
