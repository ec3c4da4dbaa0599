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
    an_https_probe_passes_though_the_server_closes_with_no_word,
    an_https_hook_reaches_a_server_that_speaks_http;
    holdfast_only:
    a_server_with_none_of_our_ciphers_is_not_killed_and_why_says_so,
    a_stalled_runtime_or_a_lack_of_descriptors_fails_no_probe,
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

/// Answers each request with a body that ends with the connection, and sends no `close_notify`.
const HTTPS_SERVER: &str = r#"
import http.server, ssl, sys
class Page(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200); self.end_headers(); self.wfile.write(b"ok")
tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
tls.load_cert_chain(sys.argv[1]); tls.maximum_version = ssl.TLSVersion.TLSv1_2; tls.set_ciphers(sys.argv[3])
server = http.server.HTTPServer(("", int(sys.argv[2])), Page)
server.socket = tls.wrap_socket(server.socket, server_side=True)
server.serve_forever()
"#;

fn serve_https(node: &Node, port: u16, ciphers: &str) -> holdfast_tests::node::Process {
    let pem = format!("/run/{port}.pem");
    node.sh(&format!(
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=a -keyout - >{pem}"
    ));
    let server = node.spawn("https", &["python3", "-c", HTTPS_SERVER, &pem, &port.to_string(), ciphers]);
    until("the server", || !node.sh(&format!("ss -Hltn sport = :{port}")).is_empty());
    server
}

fn https_pod(probe: &str, port: u16) -> Value {
    let main = json!({probe: often(json!({"httpGet": {"port": port, "scheme": "HTTPS"}}))});
    pod("secure", IDLE, main, json!({"hostNetwork": true}))
}

fn an_https_probe_passes_though_the_server_closes_with_no_word(t: &Scope) {
    let node = t.node();
    let _server = serve_https(&node, 18443, "ECDHE+AESGCM");
    t.start(&node, https_pod("readinessProbe", 18443));
}

fn a_server_with_none_of_our_ciphers_is_not_killed_and_why_says_so(t: &Scope) {
    let node = t.node();
    let _server = serve_https(&node, 18444, "ECDHE-ECDSA-AES128-SHA");
    let pod = t.start(&node, https_pod("livenessProbe", 18444));
    t.await_complaint(&pod, &["Liveness probe errored", "no cipher"]);
    assert_eq!(node.cli_json(&format!("why {}/secure", t.namespace()))["findings"][0]["cause"], "ProbeCipher");
    throughout(3, "it runs on", || main_status(&t.current(&pod))["restartCount"] == 0);
}

fn an_https_hook_reaches_a_server_that_speaks_http(t: &Scope) {
    let node = t.node();
    let _server = node.spawn("http", &["python3", "-u", "-m", "http.server", "--directory=/var/empty", "18445"]);
    until("the server", || !node.sh("ss -Hltn sport = :18445").is_empty());
    let hook = json!({"lifecycle": {"postStart": {"httpGet": {"port": 18445, "scheme": "HTTPS", "path": "/warm"}}}});
    t.start(&node, pod("hooked", IDLE, hook, json!({"hostNetwork": true})));
    assert!(holdfast_tests::shell::tail(&node.log_path("http"), 20).contains("GET /warm "));
}

fn a_stalled_runtime_or_a_lack_of_descriptors_fails_no_probe(t: &Scope) {
    let node = t.boot(t.spec());
    let strict =
        |action| json!({"livenessProbe": often(merge(action, json!({"timeoutSeconds": 5, "initialDelaySeconds": 2})))});
    let by_exec = t.start(
        &node,
        pod("exec", IDLE, strict(json!({"exec": {"command": ["sh", "-c", "touch /tmp/asked; sleep 1"]}})), json!({})),
    );
    let by_tcp = t.start(&node, pod("tcp", &serving("echo"), strict(json!({"tcpSocket": {"port": 80}})), json!({})));
    until("a probe", || node.try_exec(&by_exec, "test -e /tmp/asked").code == Some(0));
    let frozen = node.freeze_runtime();
    throughout(9, "the agent lives", || is_ready(&t.current(&by_tcp)));
    drop(frozen);

    let agent = node.with_agent(|it| it.pid());
    let limit = sh(&format!("prlimit --pid {agent} --nofile --noheadings --output SOFT"));
    sh(&format!("prlimit --pid {agent} --nofile=3:"));
    t.await_complaint(&by_tcp, &["Liveness probe errored", "Too many open files"]);
    sh(&format!("prlimit --pid {agent} --nofile={limit}:"));
    for pod in [by_exec, by_tcp] {
        assert!(t.events(&pod).iter().all(|it| it["reason"] != "Killing"), "{:?}", t.events(&pod));
    }
}
