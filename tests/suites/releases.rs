//! Control planes that are older or newer than the agent, and one that is upgraded under it.

use holdfast_tests::parts::{Kubernetes, checkout};
use holdfast_tests::plane::Plane;
use holdfast_tests::prelude::*;

use crate::offline::boot_offline;

suite!(; holdfast_only:
    pods_run_on_while_the_control_plane_goes_from_1_34_to_1_37,
    a_pod_runs_without_a_field_that_the_agent_does_not_know_and_that_is_said_once,
    a_pod_that_gains_a_security_field_is_still_probed_restarted_and_booted_offline,
    a_control_plane_outside_the_supported_range_is_named,
);

fn web(name: &str) -> Value {
    let probe = json!({"httpGet": {"port": 80}, "periodSeconds": 1, "timeoutSeconds": 20, "failureThreshold": 1});
    pod(name, &serving("echo open"), json!({"readinessProbe": probe}), json!({}))
}

/// Returns once the container has been seen to fail its probe, and then to be replaced.
fn assert_probed_and_restarted(plane: &Plane, node: &Node, pod: &Value) {
    let current = || plane.get(&path_of(pod));
    until("Ready", || is_ready(&current()));
    node.exec(pod, "rm /tmp/www/index.html");
    until("the probe to fail", || !is_ready(&current()));
    node.kill(&node.await_running(pod));
    until("a restart", || main_status(&current())["restartCount"] == 1 && is_ready(&current()));
}

fn reported(plane: &Plane, node: &Node) -> String {
    text(&plane.get(&format!("/api/v1/nodes/{}", node.name))["status"]["nodeInfo"]["kubeletVersion"]).into()
}

fn pods_run_on_while_the_control_plane_goes_from_1_34_to_1_37(t: &Scope) {
    let plane = Plane::start(t, 17443, Kubernetes::V1_34, &[]);
    let node = t.prepare(t.spec());
    plane.adopt(&node);
    let apply_base = format!("apply -k {}", quote(checkout("deploy")));
    plane.kubectl(&apply_base);
    node.start_agent();
    let [steady, tried] = ["steady", "tried"].map(|name| plane.run(&node, web(name)));
    let container = node.running(&steady);
    until("the old release", || reported(&plane, &node).starts_with("v1.34."));
    let probe = |plane: &Plane| plane.get(&path_of(&steady))["spec"]["containers"][0]["readinessProbe"].clone();
    assert!(probe(&plane)["httpGet"]["protocol"].is_null());

    drop(plane);
    let plane = Plane::start(t, 17443, Kubernetes::V1_37, &[]);
    plane.kubectl(&apply_base);
    until("the new release", || reported(&plane, &node).starts_with("v1.37."));
    assert_eq!(probe(&plane)["httpGet"]["protocol"], "HTTP1");
    assert_probed_and_restarted(&plane, &node, &tried);
    assert_eq!(node.running(&steady), container);
    assert!(is_ready(&plane.get(&path_of(&steady))));
    boot_offline(&node);
    until("both pods to serve", || [&steady, &tried].iter().all(|it| node.page_of(it).as_deref() == Some("open")));
}

fn a_pod_runs_without_a_field_that_the_agent_does_not_know_and_that_is_said_once(t: &Scope) {
    let node = t.node();
    let main = json!({"volumeMounts": [{"name": "v", "mountPath": "/v", "bindMountOptions": ["nosuid"]}]});
    let pod = t.start(&node, pod("novel", IDLE, main, json!({"volumes": [{"name": "v", "emptyDir": {}}]})));
    let field = "spec.containers[0].volumeMounts[0].bindMountOptions";
    assert!(text(&t.await_event(&pod, "UnknownFields")["message"]).contains(field));
    node.kill(&node.await_running(&pod));
    t.await_restart(&pod);
    let events = t.events(&pod);
    let told = Vec::from_iter(events.iter().filter(|it| it["reason"] == "UnknownFields").map(|it| &it["count"]));
    assert_eq!(told, [1]);
    let why = node.cli(&format!("why novel -n {}", t.namespace())).checked("why");
    assert!(why.contains("is running") && why.contains(field), "{why}");
}

/// No release has such a field yet, so a program between the agent and the API server adds it.
const NEWER_SERVER: &str = r#"
import http.client, http.server, os
class Relay(http.server.BaseHTTPRequestHandler):
    def relay(self):
        upstream = http.client.HTTPConnection("127.0.0.1", 8001)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        upstream.request(self.command, self.path, body, {key: self.headers.get(key, "application/json") for key in ("Accept", "Content-Type")})
        answer = upstream.getresponse()
        self.send_response(answer.status)
        self.end_headers()
        for line in answer:
            if os.path.exists("/run/newer"):
                line = line.replace(b'"securityContext":{}', b'"securityContext":{"novel":"Default"}')
            self.wfile.write(line)
    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = relay
http.server.ThreadingHTTPServer(("127.0.0.1", 8002), Relay).serve_forever()
"#;

fn a_pod_that_gains_a_security_field_is_still_probed_restarted_and_booted_offline(t: &Scope) {
    let node = t.prepare(t.spec());
    let credentials = format!("--kubeconfig={}", holdfast_tests::node::KUBECONFIG);
    let kubectl = holdfast_tests::parts::kubernetes("kubectl").display().to_string();
    let mut config: Value = serde_json::from_str(&node.read(holdfast_tests::node::KUBECONFIG)).unwrap();
    config["clusters"][0]["cluster"] = json!({"server": "http://127.0.0.1:8002"});
    node.write("/etc/kubernetes/relayed.conf", config.to_string());
    node.configure(|spec| spec.flags.push("--kubeconfig=/etc/kubernetes/relayed.conf".into()));
    let relays = [
        node.spawn("proxy", &[&kubectl, "proxy", &credentials]),
        node.spawn("relay", &["/usr/bin/python3", "-c", NEWER_SERVER]),
    ];
    until("the relays", || node.fetch("127.0.0.1:8002/version").is_some());
    node.start_agent();
    let old = t.start(&node, web("old"));

    node.sh("touch /run/newer");
    t.patch(&old, json!({"metadata": {"labels": {"read": "again"}}}));
    t.await_complaint(&old, &["leaves out", "spec.securityContext.novel"]);
    let new = t.assign(&node, web("new"));
    let refused = t.await_that(&new, "refused", |pod| pod["status"]["reason"] == "Unsupported");
    assert!(text(&refused["status"]["message"]).contains("spec.securityContext.novel"));
    node.exec(&old, "rm /tmp/www/index.html");
    t.await_that(&old, "not Ready", |pod| !is_ready(pod));
    node.kill(&node.await_running(&old));
    t.await_restart(&old);
    node.sh("sync -f /etc /var");
    drop(relays);
    boot_offline(&node);
    until("the pod to serve", || node.page_of(&old).as_deref() == Some("open"));
    assert!(node.sandboxes(&new).is_empty());
}

fn a_control_plane_outside_the_supported_range_is_named(t: &Scope) {
    let flags = ["--emulated-version=1.33", "--feature-gates=MutatingAdmissionPolicy=false"];
    let plane = Plane::start(t, 18443, Kubernetes::V1_34, &flags);
    let node = t.prepare(t.spec());
    plane.adopt(&node);
    node.start_agent();
    plane.run(&node, idle_pod("till"));
    until("the server's release", || reported(&plane, &node).starts_with("v1.33."));
    for command in ["status", "doctor"] {
        let said = node.cli(command).stdout.split_whitespace().collect::<Vec<_>>().join(" ");
        assert!(said.contains("Kubernetes 1.33, and this holdfast supports 1.34 to 1.37"), "{said}");
    }
    assert!(node.cli("--version").stdout.contains("Kubernetes 1.34 to 1.37"));
}
