//! The real kube-proxy, CoreDNS and metrics-server, as pods.

use holdfast_tests::addons::{Addon, CLUSTER_DNS, PATIENCE, with_cluster_dns};
use holdfast_tests::prelude::*;

use crate::certificates::settle;

suite!(
    kube_proxy_leads_a_service_to_its_ready_pods,
    a_service_name_resolves_through_coredns_and_answers,
    metrics_server_serves_the_figures_of_the_node_and_of_a_pod,
);

/// A pod that serves its name, and is ready while `/tmp/closed` is missing.
fn till(name: &str) -> Value {
    let probe =
        json!({"exec": {"command": ["sh", "-c", "! test -e /tmp/closed"]}, "periodSeconds": 1, "timeoutSeconds": 20});
    let main = json!({"readinessProbe": probe, "ports": [{"name": "web", "containerPort": 80}]});
    merge(pod(name, &serving("hostname"), main, json!({})), json!({"metadata": {"labels": {"app": "till"}}}))
}

fn tills_service(t: &Scope) -> Value {
    let spec = json!({"type": "NodePort", "selector": {"app": "till"}, "ports": [{"port": 8000, "targetPort": "web"}]});
    t.create(json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": "tills"}, "spec": spec}))
}

fn page(node: &Node, client: &Value, address: &str) -> String {
    node.try_exec(client, &format!("timeout 5 wget -qO- http://{address}")).stdout.trim().into()
}

fn kube_proxy_leads_a_service_to_its_ready_pods(t: &Scope) {
    let kernel_wide =
        || sh("cat /proc/sys/net/netfilter/nf_conntrack_max /proc/sys/net/netfilter/nf_conntrack_buckets");
    let before = kernel_wide();
    let node = t.boot(t.spec());
    Addon::KubeProxy.start(t, &node);
    let first = t.start(&node, till("first"));
    let client = t.start(&node, idle_pod("client"));
    let spec = &tills_service(t)["spec"];
    let address = format!("{}:8000", text(&spec["clusterIP"]));
    until("the Service to answer a pod", || page(&node, &client, &address) == "first");
    assert_eq!(
        sh(&format!("curl --silent --max-time 60 http://{}:{}", node.ip, spec["ports"][0]["nodePort"])),
        "first"
    );

    t.start(&node, till("second"));
    node.exec(&first, "touch /tmp/closed");
    until("the unready pod to leave the rules", || {
        !node.sh("iptables-save").contains(&format!("--to-destination {}:80", text(&first["status"]["podIP"])))
    });
    until("the other pod to answer", || page(&node, &client, &address) == "second");
    assert_eq!(kernel_wide(), before);
}

fn a_service_name_resolves_through_coredns_and_answers(t: &Scope) {
    let node = t.boot(with_cluster_dns(t.spec()));
    let namespace = t.namespace();
    Addon::KubeProxy.start(t, &node);
    Addon::CoreDns.start(t, &node);
    t.start(&node, till("till"));
    tills_service(t);
    let on_host = json!({"hostNetwork": true, "dnsPolicy": "ClusterFirstWithHostNet"});
    for client in [idle_pod("client"), pod("on-host", IDLE, json!({}), on_host)] {
        let client = t.start(&node, client);
        assert_eq!(node.exec(&client, "grep nameserver /etc/resolv.conf"), format!("nameserver {CLUSTER_DNS}"));
        for name in ["tills".into(), format!("tills.{namespace}"), format!("tills.{namespace}.svc.cluster.local")] {
            until(&format!("{name} to answer"), || page(&node, &client, &format!("{name}:8000")) == "till");
        }
    }
}

fn metrics_server_serves_the_figures_of_the_node_and_of_a_pod(t: &Scope) {
    let node = t.boot(t.spec().config(json!({"serverTLSBootstrap": true})));
    Addon::KubeProxy.start(t, &node);
    Addon::MetricsServer.assign(t, &node);
    let script = "head -c 30m /dev/zero >/dev/shm/held; while :; do :; done";
    let busy = t.start(&node, pod("busy", script, json!({"resources": {"limits": {"cpu": "50m"}}}), json!({})));

    let reader = t.create(json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "reader"}}));
    t.api().create(&json!({
        "apiVersion": "rbac.authorization.k8s.io/v1", "kind": "ClusterRoleBinding", "metadata": {"name": t.namespace()},
        "roleRef": {"kind": "ClusterRole", "name": "system:aggregated-metrics-reader"},
        "subjects": [{"kind": "ServiceAccount", "name": "reader", "namespace": t.namespace()}],
    }));
    let (_, issued) = t.api().request("POST", &format!("{}/token", path_of(&reader)), &json!({"spec": {}})).unwrap();
    let service = t.api().get("/api/v1/namespaces/kube-system/services/metrics-server");
    let token = text(&issued["status"]["token"]);
    let address = text(&service["spec"]["clusterIP"]);
    let figures = |path: &str| {
        find_within(PATIENCE, &format!("the figures of {path}"), || {
            // The cluster signs for only a minute at a time.
            settle(t, &node, "Approved");
            let url = format!("https://{address}/apis/metrics.k8s.io/v1beta1/{path}");
            let answer =
                node.run(&format!("curl --silent --fail --insecure --max-time 5 --oauth2-bearer {token} {url}"));
            serde_json::from_str::<Value>(&answer.stdout).ok()
        })
    };
    let own = figures(&format!("namespaces/{}/pods/{}", t.namespace(), text(&busy["metadata"]["name"])));
    let (cores, mebibytes) = usage(&item(&own["containers"], "name", "main")["usage"]);
    assert!(cores > 0.0 && cores < 0.1 && (30.0..60.0).contains(&mebibytes), "{own}");
    let whole = figures(&format!("nodes/{}", node.name));
    let (node_cores, node_mebibytes) = usage(&whole["usage"]);
    assert!(node_cores > 0.0 && node_mebibytes > mebibytes, "{whole}");
}

/// Cores and mebibytes.
fn usage(figures: &Value) -> (f64, f64) {
    let units = [("n", 1e-9), ("u", 1e-6), ("m", 1e-3), ("Ki", 1.0 / 1024.0), ("Mi", 1.0), ("Gi", 1024.0), ("", 1.0)];
    let read = |name: &str| {
        let in_unit =
            |(unit, size): &(&str, f64)| Some(text(&figures[name]).strip_suffix(unit)?.parse::<f64>().ok()? * size);
        units.iter().find_map(in_unit).unwrap_or_else(|| panic!("no {name} in {figures}"))
    };
    (read("cpu"), read("memory"))
}
