//! The HTTPS server: who gets in, and logs, streams and pods.

pub mod limits;

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use holdfast_proto::cri;
use holdfast_tests::prelude::*;
use holdfast_tests::shell::Output;
use holdfast_tests::{cluster, world};

suite!(
    every_route_refuses_an_unknown_caller_and_an_unauthorized_one,
    each_right_opens_its_own_routes_and_no_others,
    logs_follow_their_options,
    exec_attach_and_port_forward_work_over_spdy_and_websocket,
    the_pods_are_listed_whole_with_the_nodes_status,
    anonymous_callers_and_the_read_only_port_are_there_only_where_configured;
    holdfast_only:
    a_log_reads_as_one_across_rotations,
    a_review_is_remembered_for_its_time_and_an_outage_lets_nobody_new_in,
    the_tls_settings_hold_and_new_files_take_effect_with_no_restart,
);

/// Each with the subresource that grants it.
const ROUTES: &[(&str, &str, &str)] = &[
    ("GET", "/healthz", "healthz"),
    ("GET", "/healthz/ping", "healthz"),
    ("GET", "/pods", "pods"),
    ("GET", "/runningpods/", "pods"),
    ("GET", "/configz", "configz"),
    ("GET", "/stats/summary", "stats"),
    ("GET", "/metrics", "metrics"),
    ("GET", "/metrics/resource", "metrics"),
    ("GET", "/metrics/cadvisor", "metrics"),
    ("GET", "/metrics/probes", "metrics"),
    ("GET", "/containerLogs/a/b/c", "proxy"),
    ("GET", "/exec/a/b/c?output=1", "proxy"),
    ("POST", "/exec/a/b/u/c?output=1", "proxy"),
    ("GET", "/attach/a/b/u/c?output=1", "proxy"),
    ("POST", "/attach/a/b/c?output=1", "proxy"),
    ("GET", "/portForward/a/b", "proxy"),
    ("POST", "/portForward/a/b/u", "proxy"),
];

fn run(script: &str) -> Output {
    Output::of(Command::new("timeout").args(["80", "sh", "-ec", script]).current_dir(world::folder()))
}

/// The status and body. `how` holds further arguments of curl, and the status of no answer is 0.
fn curl(how: &str, url: &str) -> (u16, String) {
    let answer = run(&format!("curl --silent --insecure --write-out '%{{http_code}}' {how} {}", quote(url))).stdout;
    let (body, status) = answer.split_at(answer.len() - 3);
    (status.parse().unwrap(), body.into())
}

fn ask(node: &Node, how: &str, path: &str) -> (u16, String) {
    curl(how, &format!("https://{}:10250{path}", node.ip))
}

fn showing(name: &str) -> String {
    format!("--cert {name}.crt --key {name}.key")
}

fn admin(node: &Node, path: &str) -> String {
    let (status, body) = ask(node, &showing("admin"), path);
    assert_eq!(status, 200, "{path}: {body}");
    body
}

/// The arguments with which curl is a new user, or the holder of a new service account's token.
fn certified(name: &str, subject: &str) -> String {
    cluster::kubeconfig(name, subject);
    showing(name)
}

fn with_token(t: &Scope, account: &str) -> String {
    let account = t.create(json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": account}}));
    let (_, issued) = t.api().request("POST", &format!("{}/token", path_of(&account)), &json!({"spec": {}})).unwrap();
    format!("--oauth2-bearer {}", text(&issued["status"]["token"]))
}

/// Makes a certificate that no authority of the cluster signed, with the best of names.
fn forged(name: &str) -> String {
    let made = run(&format!(
        "openssl req -x509 -noenc -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /O=system:masters/CN={name} \
         -addext basicConstraints=CA:FALSE -keyout {name}.key -out {name}.crt"
    ));
    made.checked("openssl");
    showing(name)
}

/// Lets a group `get` one subresource of this node alone, and returns the binding once that has taken effect.
fn grant(t: &Scope, node: &Node, group: &str, subresource: &str) -> Value {
    let object = |kind: &str, fields| {
        let metadata = json!({"name": format!("{}-{subresource}", t.namespace())});
        t.api().create(&merge(
            json!({"apiVersion": "rbac.authorization.k8s.io/v1", "kind": kind, "metadata": metadata}),
            fields,
        ))
    };
    let resource = format!("nodes/{subresource}");
    let rule = json!({"apiGroups": [""], "resources": [resource], "resourceNames": [node.name], "verbs": ["get"]});
    let role =
        json!({"kind": "ClusterRole", "name": object("ClusterRole", json!({"rules": [rule]}))["metadata"]["name"]});
    let binding =
        object("ClusterRoleBinding", json!({"roleRef": role, "subjects": [{"kind": "Group", "name": group}]}));
    let wish = json!({"verb": "get", "resource": "nodes", "subresource": subresource, "name": node.name});
    let spec = json!({"groups": [group], "resourceAttributes": wish});
    let review = json!({"apiVersion": "authorization.k8s.io/v1", "kind": "SubjectAccessReview", "spec": spec});
    until("the right", || t.api().create(&review)["status"]["allowed"] == true);
    binding
}

fn kubectl(t: &Scope) -> String {
    format!("{} --namespace={}", t.cluster().kubectl(), t.namespace())
}

/// A command that runs beside the test, and for no longer.
struct Beside(Child);

impl Beside {
    fn start(command: &str) -> Self {
        let mut shell = Command::new("sh");
        shell.args(["-c", &format!("exec timeout 80 {command}")]).current_dir(world::folder());
        Self(shell.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap())
    }

    fn send(&mut self, bytes: &[u8]) {
        self.0.stdin.as_mut().unwrap().write_all(bytes).unwrap();
    }

    /// The output from where the last call stopped, up to the end of this text.
    #[track_caller]
    fn read_through(&mut self, text: &str) -> String {
        let mut seen = Vec::new();
        let mut byte = [0];
        while !seen.ends_with(text.as_bytes()) {
            let count = self.0.stdout.as_mut().unwrap().read(&mut byte).unwrap();
            assert!(count == 1, "no {text:?} in {:?}", String::from_utf8_lossy(&seen));
            seen.extend(byte);
        }
        String::from_utf8_lossy(&seen).into()
    }
}

impl Drop for Beside {
    fn drop(&mut self) {
        // `timeout` passes this on, which it could not do with a kill.
        if let Ok(None) = self.0.try_wait() {
            let _ = nix::sys::signal::kill(
                nix::unistd::Pid::from_raw(self.0.id().cast_signed()),
                nix::sys::signal::SIGTERM,
            );
        }
        let _ = self.0.wait();
    }
}

fn every_route_refuses_an_unknown_caller_and_an_unauthorized_one(t: &Scope) {
    let node = t.node();
    let unknown = [String::new(), "--oauth2-bearer guess".into(), forged("forger")];
    let unauthorized = [certified("nobody", "/CN=nobody"), with_token(t, "nobody")];
    for (method, path, _) in ROUTES {
        for (callers, status) in [(&unknown[..], 401), (&unauthorized, 403)] {
            for caller in callers {
                assert_eq!(ask(&node, &format!("-X {method} {caller}"), path).0, status, "{method} {path} {caller}");
            }
        }
    }
    assert_eq!(curl("", &format!("http://{}:10255/pods", node.ip)).0, 0);
    assert_eq!(node.fetch("127.0.0.1:10248/pods"), None);
}

fn each_right_opens_its_own_routes_and_no_others(t: &Scope) {
    let node = t.node();
    for right in ["healthz", "pods", "configz", "stats", "metrics", "proxy"] {
        let group = format!("may-{right}");
        grant(t, &node, &group, right);
        let caller = certified(&group, &format!("/O=other/O={group}/CN=reader"));
        for &(method, path, needed) in ROUTES {
            let is_granted = right == needed || (right == "proxy" && !matches!(needed, "stats" | "metrics"));
            let expected = match (is_granted && method == "GET", needed) {
                (false, _) => 403,
                (true, "proxy") => 404,
                (true, _) => 200,
            };
            let (status, body) = ask(&node, &format!("-X {method} {caller}"), path);
            assert_eq!(status, expected, "{right}: {method} {path}: {body:.200}");
        }
    }
}

fn a_review_is_remembered_for_its_time_and_an_outage_lets_nobody_new_in(t: &Scope) {
    let brief = json!({"authorization": {"webhook": {"cacheAuthorizedTTL": "1s", "cacheUnauthorizedTTL": "1s"}}});
    let node = t.boot(t.spec().config(brief));
    let group = format!("system:serviceaccounts:{}", t.namespace());
    let caller = with_token(t, "scraper");
    assert_eq!(ask(&node, &caller, "/healthz").0, 403);
    let binding = grant(t, &node, &group, "healthz");
    until("the refusal to be forgotten", || ask(&node, &caller, "/healthz").0 == 200);
    t.delete(&binding);
    until("the grant to be forgotten", || ask(&node, &caller, "/healthz").0 == 403);

    node.kill_agent();
    node.configure(|spec| spec.config["authorization"] = json!({}));
    grant(t, &node, &group, "pods");
    node.start_agent();
    let also_forged = format!("{caller} {}", forged("bystander"));
    until("a good token to outweigh a bad certificate", || ask(&node, &also_forged, "/pods").0 == 200);
    let newcomer = with_token(t, "newcomer");
    node.sh("iptables -A OUTPUT -p tcp --dport 6443 -j REJECT --reject-with tcp-reset");
    assert_eq!(ask(&node, &caller, "/pods").0, 200);
    assert_eq!(ask(&node, &newcomer, "/pods").0, 401);
    assert_eq!(ask(&node, &showing("admin"), "/pods").0, 500);
    node.sh("iptables -F OUTPUT");
    assert_eq!(ask(&node, &newcomer, "/pods").0, 200, "a failure to ask was remembered");
}

fn logs_follow_their_options(t: &Scope) {
    let node = t.node();
    let script = "test -e /kept/ran || { touch /kept/ran; echo before; exit 1; }
                  echo one; sleep 2; printf '%020000d\\n' 2; echo three
                  until test -e /tmp/go; do sleep 0.2; done; echo last >&2";
    let mount = json!({"volumeMounts": [{"name": "kept", "mountPath": "/kept"}]});
    let spec = json!({"restartPolicy": "OnFailure", "volumes": [{"name": "kept", "emptyDir": {}}]});
    let pod = t.await_restart(&t.assign(&node, pod("talk", script, mount, spec)));
    let log = |query: &str| text(&t.api().get(&format!("{}/log?{query}", path_of(&pod)))).to_owned();
    let long = format!("{:020000}\n", 2);
    until("the third line", || log("tailLines=1") == "three\n");
    assert!(log("") == format!("one\n{long}three\n"));
    assert_eq!(
        [log("previous=true"), log("limitBytes=6"), log("sinceTime=2999-01-01T00:00:00Z")],
        ["before\n", "one\n00", ""]
    );
    let stamped = log("timestamps=true");
    let stamps: Vec<_> = stamped.lines().map(|line| line.split_once(' ').unwrap().0).collect();
    assert_eq!(stamps.len(), 3);
    let second = &stamps[1][..19];
    let zone = stamps[1][29..].replace('+', "%2B");
    assert!(log(&format!("sinceTime={second}{zone}")) == format!("{long}three\n"));
    assert!(log("sinceSeconds=3600") == log(""));
    until("the lines to be older than a second", || log("sinceSeconds=1").is_empty());
    assert_eq!(ask(&node, &showing("admin"), &format!("/containerLogs/{}/talk/other", t.namespace())).0, 404);

    let mut follower = Beside::start(&format!("{} logs --follow --tail=1 talk", kubectl(t)));
    assert_eq!(follower.read_through("\n"), "three\n");
    node.try_exec(&pod, "touch /tmp/go");
    assert_eq!(follower.read_through("\n"), "last\n");
    assert!(follower.0.wait().unwrap().success(), "the log did not end with the container");
}

fn a_log_reads_as_one_across_rotations(t: &Scope) {
    let node = t.node();
    let pod = t.start(&node, idle_pod("long"));
    let live = format!("/var/log/pods/{}_long_{}/main/0.log", t.namespace(), text(&pod["metadata"]["uid"]));
    let mut follower = Beside::start(&format!("{} logs --follow long", kubectl(t)));
    for round in 1..=3 {
        node.exec(&pod, &format!("echo {round} >/proc/1/fd/1"));
        assert_eq!(follower.read_through("\n"), format!("{round}\n"));
        node.sh(&format!("mv {live} {live}.20250101-00000{round}"));
        let request = cri::ReopenContainerLogRequest { container_id: node.await_running(&pod) };
        node.cri(async |runtime| runtime.reopen_container_log(request).await).unwrap();
    }
    node.sh(&format!("gzip {live}.20250101-00000[12]"));
    let path = format!("/containerLogs/{}/long/main", t.namespace());
    assert_eq!([admin(&node, &path), admin(&node, &format!("{path}?tailLines=2"))], ["1\n2\n3\n", "2\n3\n"]);
}

/// Opens a WebSocket to the node itself, in an older protocol than kubectl's.
fn websocket(node: &Node, path: &str) -> Beside {
    websocket_in("v4.channel.k8s.io", node, path)
}

fn websocket_in(protocol: &str, node: &Node, path: &str) -> Beside {
    let mut socket =
        Beside::start(&format!("openssl s_client -quiet -cert admin.crt -key admin.key -connect {}:10250", node.ip));
    let head = format!(
        "GET {path} HTTP/1.1\r\nHost: node\r\nConnection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Version: 13\r\n\
         Sec-WebSocket-Key: MDEyMzQ1Njc4OWFiY2RlZg==\r\nSec-WebSocket-Protocol: {protocol}\r\n\r\n"
    );
    socket.send(head.as_bytes());
    assert!(socket.read_through("\r\n\r\n").starts_with("HTTP/1.1 101"));
    socket
}

/// A short binary frame for the first channel, under a mask of zeros.
fn frame(text: &str) -> Vec<u8> {
    [&[0x82, 0x81 + text.len() as u8, 0, 0, 0, 0, 0], text.as_bytes()].concat()
}

fn exec_attach_and_port_forward_work_over_spdy_and_websocket(t: &Scope) {
    let node = t.node();
    let kubectl = kubectl(t);
    let namespace = t.namespace();
    let script =
        "mkdir /tmp/www; echo page >/tmp/www/index.html; httpd -h /tmp/www; while read -r w; do echo \"<$w>\"; done";
    let pod = t.start(&node, pod("open", script, json!({"stdin": true}), json!({})));
    until("the page", || node.page_of(&pod).is_some());
    for (switch, upgrade) in [(true, "websocket"), (false, "SPDY/3.1")] {
        let kubectl = format!(
            "env KUBECTL_REMOTE_COMMAND_WEBSOCKETS={switch} KUBECTL_PORT_FORWARD_WEBSOCKETS={switch} {kubectl}"
        );
        let done = run(&format!(
            "printf quiet | {kubectl} exec -i open -- sh -c 'tr a-z A-Z; echo \"$0\" >&2; exit 3' 'a&b=c +%é'"
        ));
        assert_eq!((done.code, &*done.stdout, done.stderr.lines().next()), (Some(3), "QUIET", Some("a&b=c +%é")));
        let echoed = run(&format!("head -c 8000000 /dev/zero | {kubectl} exec -i open -- cat | wc -c"));
        assert_eq!(echoed.stdout, "8000000\n");
        // kubectl falls back to SPDY, with a POST, where a WebSocket is refused.
        let told = run(&format!("{kubectl} -v=7 exec open -- true")).stderr;
        assert_eq!(told.contains("verb=\"POST\""), !switch, "{upgrade}: {told}");

        let mut attached = Beside::start(&format!("{kubectl} attach --quiet -i open"));
        attached.send(format!("{upgrade}\n").as_bytes());
        attached.read_through(&format!("<{upgrade}>"));
        let mut forward = Beside::start(&format!("{kubectl} port-forward --address=127.0.0.1 open :80"));
        forward.read_through("127.0.0.1:");
        let port = forward.read_through(" ");
        assert_eq!(curl("", &format!("http://127.0.0.1:{}", port.trim())), (200, "page\n".into()));
    }
    websocket_in("SPDY/3.1+portforward.k8s.io", &node, &format!("/portForward/{namespace}/open"));

    let uid = text(&pod["metadata"]["uid"]);
    let terminal = "input=1&output=1&error=1&tty=1";
    websocket(
        &node,
        &format!("/exec/{namespace}/open/{uid}/main?command=sh&command=-c&command=tty%3Bread+w&{terminal}"),
    )
    .read_through("/dev/pts/");
    let mut attached = websocket(&node, &format!("/attach/{namespace}/open/main?input=1&output=1"));
    attached.send(&frame("socket\n"));
    attached.read_through("<socket>");
    let mut forward = websocket(&node, &format!("/portForward/{namespace}/open?port=80"));
    forward.send(&frame("GET / HTTP/1.0\r\n\r\n"));
    forward.read_through("page\n");
}

fn the_pods_are_listed_whole_with_the_nodes_status(t: &Scope) {
    let node = t.node();
    let pod = t.start(&node, idle_pod("listed"));
    let mirror = t.await_ready(&node.add_manifest(&idle_pod("listed-static")));
    let list: Value = serde_json::from_str(&admin(&node, "/pods")).unwrap();
    for known in [&pod, &mirror] {
        let named: Vec<_> =
            items(&list["items"]).iter().filter(|it| it["metadata"]["name"] == known["metadata"]["name"]).collect();
        let [listed] = named[..] else { panic!("{named:?}") };
        assert_eq!(
            [&listed["status"]["phase"], &listed["status"]["podIP"]],
            [&json!("Running"), &known["status"]["podIP"]]
        );
        assert_eq!(listed["spec"]["containers"][0]["command"], known["spec"]["containers"][0]["command"]);
    }
    assert!(items(&list["items"]).iter().any(|it| it["spec"] == pod["spec"]));
    assert!(admin(&node, "/runningpods/").contains(text(&pod["metadata"]["uid"])));
    let config: Value = serde_json::from_str(&admin(&node, "/configz")).unwrap();
    assert_eq!(config["kubeletconfig"]["staticPodPath"], MANIFESTS);
    assert!(admin(&node, "/flagz").contains(&format!("{MANIFESTS}\n")));
    let checkpoint = |method: &str, container: &str| {
        let url = format!("/checkpoint/{}/listed/{container}", t.namespace());
        ask(&node, &format!("{} -X {method}", showing("admin")), &url)
    };
    assert_eq!([checkpoint("GET", "main").0, checkpoint("POST", "other").0], [405, 404]);
    let (code, why) = checkpoint("POST", "main");
    assert!(code == 500 && why.to_lowercase().contains("criu"), "a node without CRIU said {code}: {why}");
    assert!(admin(&node, "/statusz").contains("/configz"));
    assert_eq!(t.node_object(&node)["status"]["daemonEndpoints"]["kubeletEndpoint"]["Port"], 10250);

    let [name, uid] = ["name", "uid"].map(|field| text(&mirror["metadata"][field]));
    websocket(&node, &format!("/exec/default/{name}/{uid}/main?command=hostname&output=1")).read_through(name);
    node.sh(&format!("rm {MANIFESTS}/listed-static.yaml"));
}

fn open_to_all() -> Value {
    json!({"authentication": {"anonymous": {"enabled": true}}, "authorization": {"mode": "AlwaysAllow"}})
}

fn anonymous_callers_and_the_read_only_port_are_there_only_where_configured(t: &Scope) {
    let narrow =
        json!({"address": "127.0.0.1", "port": 10260, "readOnlyPort": 10255, "enableDebuggingHandlers": false});
    let node = t.standalone(t.spec().config(open_to_all()).config(narrow));
    node.start_agent();
    let status = |url: &str| node.run(&format!("curl -sk -o /dev/null -w '%{{http_code}}' '{url}'")).stdout;
    for port in ["https://127.0.0.1:10260", "http://127.0.0.1:10255"] {
        until(port, || status(&format!("{port}/pods")) == "200");
        for (method, path, _) in ROUTES.iter().filter(|(.., right)| matches!(*right, "proxy" | "configz")) {
            assert!(matches!(&*status(&format!("{port}{path}")), "404" | "405"), "{method} {port}{path}");
        }
    }
    assert_eq!(status("https://127.0.0.1:10260/containerLogs/a/b/c"), "405");
    assert_eq!(status(&format!("https://{}:10260/pods", node.ip)), "000");
    let trusting = format!("--cacert /var/lib/kubelet/pki/kubelet.crt --resolve {}:10260:127.0.0.1", node.name);
    node.sh(&format!("curl --silent --fail {trusting} https://{}:10260/pods", node.name));

    node.kill_agent();
    node.configure(|spec| spec.config["enableServer"] = false.into());
    node.start_agent();
    until("the read-only port", || status("http://127.0.0.1:10255/pods") == "200");
    assert_eq!(status("https://127.0.0.1:10260/pods"), "000");
}

fn the_tls_settings_hold_and_new_files_take_effect_with_no_restart(t: &Scope) {
    let files = json!({
        "tlsCertFile": "/etc/tls/own.crt", "tlsPrivateKeyFile": "/etc/tls/own.key",
        "tlsCipherSuites": ["TLS_ECDHE_ECDSA_WITH_AES_256_GCM_SHA384", "TLS_RSA_WITH_RC4_128_SHA"],
        "authentication": {"x509": {"clientCAFile": "/etc/tls/ca.crt"}}, "authorization": {"mode": "AlwaysAllow"},
    });
    let node = t.standalone(t.spec().config(files));
    let install =
        |from: &str, to: &str| node.write(&format!("/etc/tls/{to}"), fs::read(world::folder().join(from)).unwrap());
    let subject = || run(&format!("openssl s_client -connect {}:10250 | openssl x509 -noout -subject", node.ip)).stdout;
    let _signs_the_admin = t.cluster();
    for name in ["first", "second"] {
        forged(name);
    }
    for (from, to) in [("first.crt", "own.crt"), ("second.key", "own.key"), ("ca.crt", "ca.crt")] {
        install(from, to);
    }
    node.start_agent();
    assert_eq!(node.with_agent(|agent| agent.wait()), Some(1));
    assert_eq!(node.logged("/etc/tls/own.key: the key is not that of").len(), 1);
    install("first.key", "own.key");
    node.start_agent();
    let status = |how: &str| ask(&node, &format!("{} {how}", showing("admin")), "/healthz").0;
    until("the server", || status("") == 200);
    let old_tls = |bits| status(&format!("--tls-max 1.2 --ciphers ECDHE-ECDSA-AES{bits}"));
    assert_eq!([old_tls("256-GCM-SHA384"), old_tls("128-GCM-SHA256")], [200, 0]);

    install("second.crt", "own.crt");
    until("half a change to be noticed", || subject().contains("first") && !node.logged("keeps the cert").is_empty());
    install("second.key", "own.key");
    until("the new certificate", || subject().contains("second"));
    install("first.crt", "ca.crt");
    until("the old authority to count no more", || status("") == 401);

    node.kill_agent();
    node.configure(|spec| {
        spec.config = merge(merge(spec.config.take(), open_to_all()), json!({"tlsMinVersion": "VersionTLS13"}))
    });
    node.start_agent();
    until("the server", || ask(&node, "", "/healthz").0 == 200);
    assert_eq!(ask(&node, "--tls-max 1.2", "/healthz").0, 0);
    assert_eq!(status(""), 401, "a certificate that fails passed for anonymous");
}
