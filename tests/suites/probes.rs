//! Readiness, liveness and startup probes of each kind.

use holdfast_tests::doubles::HealthServer;
use holdfast_tests::prelude::*;

suite!(
    readiness_follows_an_exec_probe,
    readiness_follows_an_http_probe_on_a_named_port,
    readiness_follows_a_tcp_probe,
    readiness_follows_a_grpc_probe,
    an_http_probe_sends_its_host_path_and_headers,
    a_probe_that_outlasts_its_timeout_fails,
    a_failed_liveness_probe_restarts_the_container,
    liveness_waits_for_the_startup_probe,
);

fn often(action: Value) -> Value {
    merge(json!({"periodSeconds": 1, "timeoutSeconds": 20, "failureThreshold": 1}), action)
}

/// Starts a pod whose readiness probe fails, and has `set` make it pass and then fail again.
fn assert_readiness_follows<Switch: Fn(bool)>(t: &Scope, action: Value, switch: impl FnOnce(Value) -> Switch) {
    let main = json!({"readinessProbe": often(action), "ports": [{"name": "web", "containerPort": 80}]});
    let pod = t.await_phase(&t.assign(&t.node(), pod("probed", IDLE, main, json!({}))), "Running");
    let set = switch(pod.clone());
    assert!(text(&t.await_event(&pod, "Unhealthy")["message"]).starts_with("Readiness probe"));
    assert!(!is_ready(&t.current(&pod)));
    set(true);
    t.await_ready(&pod);
    set(false);
    let pod = t.await_that(&pod, "not Ready", |pod| !is_ready(pod));
    assert_eq!(main_status(&pod)["restartCount"], 0);
}

fn assert_readiness_follows_scripts(t: &Scope, action: Value, pass: &str, fail: &str) {
    assert_readiness_follows(t, action, |pod| move |on| drop(t.node().exec(&pod, if on { pass } else { fail })));
}

fn readiness_follows_an_exec_probe(t: &Scope) {
    assert_readiness_follows_scripts(t, json!({"exec": {"command": ["cat", "/tmp/ok"]}}), ">/tmp/ok", "rm /tmp/ok");
}

fn readiness_follows_an_http_probe_on_a_named_port(t: &Scope) {
    let action = json!({"httpGet": {"port": "web", "path": "/ok"}});
    assert_readiness_follows_scripts(t, action, ">/tmp/ok; httpd -h /tmp >/dev/null 2>&1", "rm /tmp/ok");
}

fn readiness_follows_a_tcp_probe(t: &Scope) {
    assert_readiness_follows_scripts(
        t,
        json!({"tcpSocket": {"port": 80}}),
        "httpd >/dev/null 2>&1",
        "kill $(pidof httpd)",
    );
}

fn readiness_follows_a_grpc_probe(t: &Scope) {
    assert_readiness_follows(t, json!({"grpc": {"port": 9000, "service": "till"}}), |pod| {
        let server = HealthServer::start(&t.node(), &pod, 9000);
        assert_eq!(server.script.await_call("Check", 1)["service"], "till");
        move |serving| server.set_serving(serving)
    });
}

fn an_http_probe_sends_its_host_path_and_headers(t: &Scope) {
    let server = holdfast_tests::doubles::WebServer::start("fine");
    let action = json!({"httpGet": {
        "host": holdfast_tests::world::CLOUD_IP,
        "port": server.port(),
        "path": "/health?deep=1",
        "httpHeaders": [{"name": "X-Shop", "value": "north"}],
    }});
    t.start(&t.node(), pod("asker", IDLE, json!({"readinessProbe": often(action)}), json!({})));
    let request = &server.requests()[0];
    for part in ["get /health?deep=1 ", "x-shop: north", "user-agent: kube-probe/1.34"] {
        assert!(request.contains(part), "no {part:?} in {request:?}");
    }
}

fn a_probe_that_outlasts_its_timeout_fails(t: &Scope) {
    let probe = often(json!({"exec": {"command": ["sleep", "3"]}, "timeoutSeconds": 1}));
    let pod = t.assign(&t.node(), pod("slow", IDLE, json!({"readinessProbe": probe}), json!({})));
    t.await_event(&pod, "Unhealthy");
    throughout(4, "the pod is not Ready", || !is_ready(&t.current(&pod)));
}

fn a_failed_liveness_probe_restarts_the_container(t: &Scope) {
    let node = t.node();
    let probe = often(json!({"exec": {"command": ["test", "!", "-e", "/tmp/sick"]}, "failureThreshold": 2}));
    let pod = t.start(&node, pod("patient", IDLE, json!({"livenessProbe": probe}), json!({})));
    node.exec(&pod, ">/tmp/sick");
    t.await_restart(&pod);
    assert!(text(&t.await_event(&pod, "Unhealthy")["message"]).starts_with("Liveness probe"));
}

fn liveness_waits_for_the_startup_probe(t: &Scope) {
    let node = t.node();
    let up = json!({"exec": {"command": ["cat", "/tmp/up"]}});
    let main =
        json!({"livenessProbe": often(up.clone()), "startupProbe": often(merge(up, json!({"failureThreshold": 200})))});
    let pod = t.await_phase(&t.assign(&node, pod("waking", IDLE, main, json!({}))), "Running");
    throughout(4, "it has not started", || main_status(&t.current(&pod))["started"] == false);
    node.exec(&pod, ">/tmp/up");
    let pod = t.await_ready(&pod);
    assert_eq!(json!([main_status(&pod)["started"], main_status(&pod)["restartCount"]]), json!([true, 0]));
}
