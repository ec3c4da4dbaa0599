//! Real pods behind it, and itself as the shipped pod.

use holdfast_proto::health::HealthCheckRequest;
use holdfast_proto::health::health_client::HealthClient;
use holdfast_tests::doubles::HealthServer;

use super::*;
use crate::rig::{cloud, pods_of, workload};

suite!(; holdfast_only:
    weights_hold_and_no_request_is_lost_to_a_rolling_update_to_changes_or_to_a_restart,
    the_shipped_pod_serves_https_again_after_an_offline_power_cut,
);

/// Serves its name.
fn deploy(t: &Scope, node: &Node, name: &str, replicas: u32) -> Value {
    let main = json!({"readinessProbe": {"tcpSocket": {"port": 80}, "periodSeconds": 1, "timeoutSeconds": 20}, "lifecycle": {"preStop": {"sleep": {"seconds": 8}}}});
    let spec = workload(
        name,
        &serving(&format!("echo {name}")),
        main,
        json!({"nodeName": node.name, "terminationGracePeriodSeconds": 20}),
    );
    t.create(json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": name}, "spec": {"selector": {"app": name}, "ports": [{"port": 80}]}}));
    let made = t.create(json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": name}, "spec": merge(spec, json!({"replicas": replicas}))}));
    t.await_that(&made, "ready", |it| it["status"]["readyReplicas"] == replicas)
}

fn weights_hold_and_no_request_is_lost_to_a_rolling_update_to_changes_or_to_a_restart(t: &Scope) {
    let mut ingress = Ingress::start(t, &["--reuse-port"]);
    let node = t.boot(t.spec());
    let [_, main, _] =
        [("canary", 1), ("main", 2), ("dark", 1)].map(|(name, replicas)| deploy(t, &node, name, replicas));
    let services = [("canary", json!(20)), ("main", json!(60)), ("dark", json!(null))]
        .map(|(name, weight)| json!({"name": name, "port": 80, "weight": weight}));
    opt_in(t);
    t.create(tls_secret(t, "tls", "shop.example"));
    let weighed = json!({"match": "/", "services": services, "permitInsecure": true});
    let shop = root(t, "shop", json!({"virtualhost": {"tls": {"secretName": "tls"}}, "routes": [weighed]}));
    for name in ["main", "canary"] {
        until(name, || ingress.call("", "http://shop.example/").1 == name);
    }
    let pages = run(&format!(
        "curl -sZ --parallel-max 4 --no-progress-meter {}'?[1-10000]'",
        ingress.at("http://shop.example/")
    ))
    .stdout;
    let [canary, main_share] = ["canary", "main"].map(|it| pages.matches(it).count());
    assert!(canary + main_share == 10_000 && canary.abs_diff(2500) <= 50, "{canary} and {main_share}");

    let plain = ingress.at("http://shop.example/");
    let secure = ingress.at("https://shop.example/");
    under_load(&secure, || {
        let old = pods_of(t, "main");
        t.patch(&main, json!({"spec": {"template": {"metadata": {"annotations": {"round": "2"}}}}}));
        for round in 0..100 {
            let prefix = format!("/round-{round}.");
            t.patch(
                &shop,
                json!({"spec": {"routes": [weighed, merge(to(&prefix, "dark"), json!({"prefixRewrite": "/"}))]}}),
            );
            until("the change", || ingress.call("", &format!("https://shop.example{prefix}")).1 == "dark");
        }
        until("the old pods to go", || old.iter().all(|it| t.current(it).is_null()));
    });
    // In the run's own network. It moves a connection that comes just as a shared port closes.
    sh("echo 1 >/proc/sys/net/ipv4/tcp_migrate_req");
    let mut next = None;
    under_load(&plain, || {
        next = Some(Ingress::start_at(t, ingress.ports, &["--reuse-port"]));
        until("the next one to serve", || {
            next.as_ref().unwrap().replica.metric("holdfast_ingress_requests_total") > 0.0
        });
        ingress.replica.stop();
    });

    let grpc = HealthServer::start(&node, &pods_of(t, "dark")[0], 9000);
    grpc.set_serving(true);
    let port = json!({"port": 80, "targetPort": 9000, "appProtocol": "kubernetes.io/h2c"});
    t.create(json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": "grpc"}, "spec": {"selector": {"app": "dark"}, "ports": [port]}}));
    root(t, "grpc", json!({"routes": [to("/", "grpc")]}));
    let endpoint = tonic::transport::Endpoint::new(format!("http://{}", ingress.replica.address))
        .unwrap()
        .origin("http://grpc.example".parse().unwrap());
    let check = async || {
        Some(
            HealthClient::new(endpoint.connect().await.ok()?)
                .check(HealthCheckRequest::default())
                .await
                .ok()?
                .into_inner()
                .status,
        )
    };
    until("gRPC's answer, with its trailers", || holdfast_tests::block_on(check()) == Some(1));
}

fn the_shipped_pod_serves_https_again_after_an_offline_power_cut(t: &Scope) {
    let image = &cloud(t).ingress_image;
    let node = t.boot(t.spec());
    t.patch(
        &t.node_object(&node),
        json!({"metadata": {"labels": {"holdfast.node-restriction.kubernetes.io/ingress": "true"}}}),
    );
    // It stands in for kube-proxy, and does not outlast the cut.
    node.sh(&format!("iptables -t nat -A OUTPUT -d 10.203.0.1 -p tcp -j DNAT --to {CLOUD_IP}:6443"));
    assert_eq!(node.cli(&format!("images import {}", quote(image))).code, Some(0));
    deploy(t, &node, "till", 1);
    opt_in(t);
    t.create(tls_secret(t, "tls", "till.example"));
    let paths =
        json!([{"path": "/", "pathType": "Prefix", "backend": {"service": {"name": "till", "port": {"number": 80}}}}]);
    let spec = json!({"ingressClassName": "holdfast", "tls": [{"hosts": ["till.example"], "secretName": "tls"}], "rules": [{"host": "till.example", "http": {"paths": paths}}]});
    t.create(
        json!({"apiVersion": "networking.k8s.io/v1", "kind": "Ingress", "metadata": {"name": "till"}, "spec": spec}),
    );
    let fetch = format!(
        "curl -s --max-time 5 --cacert {} --resolve till.example:443:127.0.0.1 https://till.example",
        quote(cluster::authority())
    );
    until("the page", || node.run(&fetch).stdout == "till\n");
    let address = text(&pods_of(t, "till")[0]["status"]["podIP"]).to_owned();
    until("the routes to be on disk", || node.read("/var/lib/holdfast-ingress/accepted-v2.json").contains(&address));
    assert_eq!(node.sh("cd /var/lib/holdfast-ingress; flock . stat -c %a . *"), "700\n600");
    assert_eq!(node.run("grep -r PRIVATE /var/lib/holdfast-ingress").code, Some(1));

    node.set_uplink(false);
    node.cut_power();
    node.power_on();
    node.start_runtime();
    node.start_agent();
    until("the page, offline", || node.run(&fetch).stdout == "till\n");
}
