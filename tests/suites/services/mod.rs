//! The node's own rules for Services, with no kube-proxy.

pub mod neighbours;

use std::collections::BTreeSet;
use std::process::Command;
use std::sync::Arc;

use holdfast_tests::node::Process;
use holdfast_tests::parts::{Kubernetes, checkout};
use holdfast_tests::plane::Plane;
use holdfast_tests::prelude::*;
use holdfast_tests::shell::Output;
use holdfast_tests::world::CLOUD_IP;

use crate::built_in_network::{await_seen, clustered, give_ranges, mirror};

suite!(; holdfast_only:
    a_service_answers_from_everywhere_and_before_any_pod_after_an_offline_power_cut,
    the_local_policies_keep_the_clients_address_and_tell_the_balancer,
    a_client_keeps_its_endpoint_through_other_changes_and_a_restart,
    a_udp_flow_leaves_an_endpoint_that_is_gone_and_sctp_is_translated,
    a_dual_stack_service_answers_in_both_families,
    a_confined_service_stays_in_its_site,
    with_no_cloud_a_dead_peers_pods_and_unready_ones_are_left_out_and_taken_back,
);

const REFUSED: i32 = 7;
const TIMED_OUT: i32 = 28;

/// Other tests' Services stay out of it.
fn settings(t: &Scope) -> Value {
    json!({"services": {"enabled": true, "scope": {"namespaces": [t.namespace()]}}})
}

fn boot(t: &Scope) -> Arc<Node> {
    let node = t.prepare(t.spec().own(settings(t)));
    t.grant(&node, "dns");
    node.start_agent();
    t.await_node(&node, "Ready", is_ready);
    node
}

/// Two nodes of the built-in network, with ranges in `10.207.THIRD.0/23`.
fn pair(t: &Scope, third: u8) -> [Arc<Node>; 2] {
    [third, third + 1].map(|number| {
        let node = clustered(t);
        node.configure(|spec| {
            spec.own = merge(settings(t), json!({"cni": {"builtIn": true}, "dns": {"enabled": true}}))
        });
        ["dns", "network"].into_iter().for_each(|role| t.grant(&node, role));
        node.start_agent();
        give_ranges(t, &node, &[&format!("10.207.{number}.0/24")]);
        node
    })
}

fn service_object(name: &str, spec: Value) -> Value {
    let spec = merge(json!({"ports": [{"port": 80}]}), spec);
    json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": name}, "spec": spec})
}

/// Returns it and its cluster IP.
pub fn service(t: &Scope, name: &str, spec: Value) -> (Value, String) {
    let made = t.create(service_object(name, spec));
    let ip = text(&made["spec"]["clusterIP"]).to_owned();
    (made, ip)
}

fn slice_object(name: &str, service: &str, port: Value, endpoints: Value) -> Value {
    let metadata = json!({"name": name, "labels": {"kubernetes.io/service-name": service}});
    json!({"apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice", "metadata": metadata, "addressType": "IPv4",
        "ports": [port], "endpoints": endpoints})
}

/// For a Service with no selector.
fn slice(t: &Scope, service: &str, endpoints: Value) -> Value {
    t.create(slice_object(service, service, json!({"name": "", "port": 80}), endpoints))
}

fn endpoint(pod: &Value) -> Value {
    json!({"addresses": [ip(pod)], "nodeName": pod["spec"]["nodeName"]})
}

pub fn ip(pod: &Value) -> &str {
    text(&pod["status"]["podIP"])
}

/// Its page is its name.
fn named(name: &str) -> Value {
    pod(name, &serving(&format!("echo {name}")), json!({}), json!({}))
}

/// Who answers among forty calls from the node itself.
fn answers(node: &Node, address: &str) -> Vec<String> {
    let calls =
        format!("for call in $(seq 40); do curl -sf --max-time 2 http://{address} || {{ echo none; break; }}; done");
    BTreeSet::from_iter(node.sh(&calls).lines().map(String::from)).into_iter().collect()
}

#[track_caller]
fn await_answers(node: &Node, address: &str, expected: &[&str]) {
    until(&format!("{expected:?} at {address}"), || answers(node, address) == expected);
}

/// A call from the cloud's host, which is no node.
fn from_outside(url: &str) -> Output {
    Output::of(Command::new("curl").args(["--silent", "--max-time", "2", "--write-out", " %{http_code}", url]))
}

#[track_caller]
fn await_seen_from_outside(address: &str, source: &str) {
    let is_seen = || from_outside(&format!("http://{address}/cgi-bin/caller")).stdout.contains(&format!(":{source}]"));
    until(&format!("{address} to be called by {source}"), is_seen);
}

fn exit_code(node: &Node, address: &str) -> Option<i32> {
    node.run(&format!("curl --silent --max-time 2 http://{address}")).code
}

fn rules(node: &Node) -> String {
    node.run("nft list table ip holdfast-services").stdout
}

fn is_stored(node: &Node, text: &str) -> bool {
    node.run(&format!("grep -rF {} /var/lib/kubelet/holdfast/store/v1/dns", quote(text))).code == Some(0)
}

/// The health and the summary of its line in `status`.
fn verdict(node: &Node) -> String {
    let status = node.cli_json("status");
    let check = item(&status["checks"], "name", "services");
    format!("{} {}", text(&check["health"]), text(&check["summary"]))
}

fn a_service_answers_from_everywhere_and_before_any_pod_after_an_offline_power_cut(t: &Scope) {
    let [one, two] = pair(t, 0);
    let till = t.start(&one, merge(mirror("till"), json!({"metadata": {"labels": {"app": "till"}}})));
    let [near, far] = [(&one, "near"), (&two, "far")].map(|(node, name)| t.start(node, idle_pod(name)));
    let (object, address) = service(t, "till", json!({"type": "NodePort", "selector": {"app": "till"}}));
    let (_, empty) = service(t, "empty", json!({}));
    let node_port = &object["spec"]["ports"][0]["nodePort"];
    let gateway = "10.207.0.1";
    let answers_on_one = || {
        await_seen(&one, &near, &address, ip(&near));
        await_seen(&one, &till, &address, gateway);
        for target in [empty.clone(), format!("{address}:81")] {
            until("a refusal", || {
                one.try_exec(&near, &format!("timeout 3 wget -O- http://{target}")).stderr.contains("refused")
            });
        }
    };
    answers_on_one();
    await_seen(&two, &far, &address, ip(&far));
    for node in [&one, &two] {
        await_answers(node, &address, &["open"]);
        assert_eq!(exit_code(node, &empty), Some(REFUSED));
    }
    await_seen_from_outside(&format!("{}:{node_port}", one.ip), gateway);
    await_seen_from_outside(&format!("{}:{node_port}", two.ip), &two.ip);
    assert_eq!(verdict(&one), "ok rules for 3 Services");

    one.kill_agent();
    answers_on_one();
    one.start_agent();
    until("the endpoint on disk", || is_stored(&one, &format!("\"{}\"", ip(&till))));
    one.sh("sync -f /var");
    one.set_uplink(false);
    one.cut_power();
    one.power_on();
    one.start_agent();
    until("the rules, with no runtime", || rules(&one).contains(ip(&till)));
    one.start_runtime();
    answers_on_one();
}

fn the_local_policies_keep_the_clients_address_and_tell_the_balancer(t: &Scope) {
    let [one, two] = pair(t, 2);
    let till = t.start(&one, mirror("till"));
    let far = t.start(&two, idle_pod("far"));
    let [balancer, external] = ["10.207.250.1", "10.207.250.2"];
    let spec = json!({"type": "LoadBalancer", "externalTrafficPolicy": "Local", "internalTrafficPolicy": "Local", "externalIPs": [external]});
    let (object, address) = service(t, "till", spec);
    t.api().patch(
        &format!("{}/status", path_of(&object)),
        &json!({"status": {"loadBalancer": {"ingress": [{"ip": balancer}]}}}),
    );
    let slice = slice(t, "till", json!([endpoint(&till)]));
    sh(&format!("ip route add 10.207.250.0/24 via {}", one.ip));
    let node_port = |node: &Node| format!("{}:{}", node.ip, object["spec"]["ports"][0]["nodePort"]);
    let health = |node: &Node| {
        from_outside(&format!("http://{}:{}/healthz", node.ip, object["spec"]["healthCheckNodePort"])).stdout
    };

    for target in [&node_port(&one), balancer, external] {
        await_seen_from_outside(target, CLOUD_IP);
    }
    // A node's own clients are not held to the external policy.
    await_seen(&two, &far, balancer, ip(&far));
    await_answers(&two, &node_port(&two), &["open"]);
    assert_eq!(from_outside(&format!("http://{}", node_port(&two))).code, Some(TIMED_OUT));
    assert_eq!(exit_code(&two, &address), Some(TIMED_OUT));
    await_answers(&one, &address, &["open"]);
    until("the health check", || health(&one).contains("\"localEndpoints\":1") && health(&one).ends_with(" 200"));
    until("the other's", || health(&two).contains("\"localEndpoints\":0") && health(&two).ends_with(" 503"));
    assert!(from_outside(&format!("http://{}:10256/healthz", two.ip)).stdout.ends_with(" 200"));

    t.patch(&object, json!({"spec": {"loadBalancerSourceRanges": [" 192.0.2.0/24"]}}));
    until("the balancer's address to be shut", || from_outside(&format!("http://{balancer}")).code == Some(TIMED_OUT));
    await_seen_from_outside(external, CLOUD_IP);
    t.patch(&object, json!({"spec": {"loadBalancerSourceRanges": ["192.0.2.0/24", format!("{CLOUD_IP}/32")]}}));
    await_seen_from_outside(balancer, CLOUD_IP);

    // It serves to its end, while the balancer is told to look elsewhere.
    let conditions = json!({"conditions": {"ready": false, "serving": true, "terminating": true}});
    t.patch(&slice, json!({"endpoints": [merge(endpoint(&till), conditions)]}));
    until("the health check to fail", || health(&one).ends_with(" 503"));
    await_seen_from_outside(&node_port(&one), CLOUD_IP);
    t.delete(&object);
    until("its end", || health(&one) == " 000" && !rules(&one).contains(&format!("{address} ")));
    assert_eq!(from_outside(&format!("http://{}", node_port(&one))).code, Some(REFUSED));
}

fn a_client_keeps_its_endpoint_through_other_changes_and_a_restart(t: &Scope) {
    let node = boot(t);
    let names = ["a", "b", "c"];
    let pods = names.map(|name| t.assign(&node, named(name))).map(|it| t.await_ready(&it));
    let (object, address) = service(t, "till", json!({}));
    let slice = slice(t, "till", pods.iter().map(endpoint).collect());
    await_answers(&node, &address, &names);

    t.patch(&object, json!({"spec": {"sessionAffinity": "ClientIP"}}));
    let kept = find("one endpoint", || Some(answers(&node, &address)).filter(|it| it.len() == 1)).remove(0);
    until("the record", || is_stored(&node, "10800"));
    for _ in 0..4 {
        node.kill_agent();
        node.start_agent();
        until("new rules", || verdict(&node).starts_with("ok"));
        assert_eq!(answers(&node, &address), [&*kept]);
    }
    let (own, others): (Vec<_>, Vec<_>) = pods.iter().partition(|it| it["metadata"]["name"] == kept);
    t.patch(&slice, json!({"endpoints": [endpoint(others[0]), endpoint(own[0])]}));
    until("the change", || !rules(&node).contains(&format!("{}:80", ip(others[1]))));
    assert_eq!(answers(&node, &address), [&*kept]);
    t.patch(&slice, json!({"endpoints": [endpoint(others[1])]}));
    await_answers(&node, &address, &[text(&others[1]["metadata"]["name"])]);

    let brief = json!({"spec": {"sessionAffinityConfig": {"clientIP": {"timeoutSeconds": 1}}}});
    t.patch(&object, brief);
    t.patch(&slice, json!({"endpoints": pods.iter().map(endpoint).collect::<Value>()}));
    until("all three", || pods.iter().all(|it| rules(&node).contains(&format!("{}:80", ip(it)))));
    let first = node.fetch(&address);
    until("another endpoint after a pause", || (node.sh("sleep 1.2"), node.fetch(&address)).1 != first);
}

/// It answers every name with `192.0.2.NUMBER`.
fn resolver(node: &Node, number: u8) -> Process {
    let flags =
        format!("--no-daemon --conf-file=/dev/null --no-resolv --port=530{number} --address=/#/192.0.2.{number}");
    node.spawn("dnsmasq", &Vec::from_iter(["dnsmasq"].into_iter().chain(flags.split(' '))))
}

fn a_udp_flow_leaves_an_endpoint_that_is_gone_and_sctp_is_translated(t: &Scope) {
    let node = boot(t);
    let _resolvers = [1, 2].map(|number| resolver(&node, number));
    let address = "10.203.0.77";
    // With one source port, every query is of one flow. Its first packet leaves before the Service exists.
    let ask = || node.run(&format!("dig -b {}#4053 @{address} +short +tries=1 +time=1 shop.test", node.ip)).stdout;
    let await_answer = |expected: &str| {
        let flow = || node.run("conntrack -L -p udp --sport 4053").stdout;
        until(expected, || ask().contains(expected) && (expected == "refused" || !flow().is_empty()));
    };
    assert!(!ask().contains("192.0.2."));
    service(t, "names", json!({"clusterIP": address, "ports": [{"port": 53, "protocol": "UDP"}]}));
    let port = |number: u16| json!({"name": "", "port": number, "protocol": "UDP"});
    let here = json!([{"addresses": [node.ip]}]);
    let slice = t.create(slice_object("names", "names", port(5301), here.clone()));
    await_answer("192.0.2.1");
    t.patch(&slice, json!({"ports": [port(5302)]}));
    await_answer("192.0.2.2");
    t.patch(&slice, json!({"endpoints": []}));
    until("no answer", || !ask().contains("192.0.2."));
    t.patch(&slice, json!({"endpoints": here}));
    await_answer("192.0.2.2");

    // The kernel may have no sockets for it, and tracks it all the same.
    let (_, address) = service(t, "signals", json!({"ports": [{"port": 99, "protocol": "SCTP"}]}));
    t.create(slice_object(
        "signals",
        "signals",
        json!({"name": "", "port": 9999, "protocol": "SCTP"}),
        json!([{"addresses": [CLOUD_IP]}]),
    ));
    until("the rule", || rules(&node).contains(" . 9999"));
    let init = "struct.pack('!HHII BBH IIHHI', 4099, 99, 0, 0, 1, 0, 20, 7, 1500, 1, 1, 1)";
    let send = format!("import socket, struct; socket.socket(2, 3, 132).sendto({init}, ('{address}', 0))");
    node.sh(&format!("/usr/bin/python3 -c {}", quote(send)));
    let tracked = node.sh("conntrack -L -p sctp");
    assert!(tracked.contains(&format!("src={CLOUD_IP} dst={} sport=9999", node.ip)), "{tracked}");
}

fn a_dual_stack_service_answers_in_both_families(t: &Scope) {
    let plane =
        Plane::start(t, 7470, Kubernetes::chosen(), &["--service-cluster-ip-range=10.203.0.0/16,fd00:203::/112"]);
    let own = json!({"services": {"enabled": true, "nodePortAddresses": ["fd00:207::/64"]}, "cni": {"builtIn": true}});
    let node = t.prepare(t.spec().own(own));
    node.remove_network();
    node.sh("ip address add fd00:207::1/64 dev eth0 nodad; ip -6 route add default dev eth0");
    plane.adopt(&node);
    t.cluster().objects_in(&checkout("deploy/dns-role.yaml")).iter().for_each(|it| plane.create(it));
    let ranges = json!({"podCIDR": "10.207.4.0/24", "podCIDRs": ["10.207.4.0/24", "fd00:207:4::/64"]});
    plane.create(&json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": node.name}, "spec": ranges}));
    node.start_agent();
    let [till, client] = [mirror("till"), idle_pod("client")].map(|it| plane.run(&node, it));
    let ips = |name: &str| {
        let read = || plane.get(&format!("/api/v1/namespaces/default/pods/{name}"))["status"]["podIPs"].clone();
        let all = find("its addresses", || Some(read()).filter(Value::is_array));
        [0, 1].map(|it| text(&all[it]["ip"]).to_owned())
    };
    let ports = json!([{"port": 80, "nodePort": 30080}]);
    let spec = json!({"type": "NodePort", "ipFamilyPolicy": "RequireDualStack", "ports": ports,
        "clusterIP": "10.203.0.80", "clusterIPs": ["10.203.0.80", "fd00:203::80"]});
    plane.create(&service_object("till", spec));
    for (family, address) in ["IPv4", "IPv6"].into_iter().zip(ips("till")) {
        let slice =
            slice_object(&family.to_lowercase(), "till", json!({"port": 80}), json!([{"addresses": [address]}]));
        plane.create(&merge(slice, json!({"addressType": family})));
    }
    let [v4, v6] = ips("client");
    await_seen(&node, &client, "10.203.0.80", &v4);
    await_seen(&node, &client, "[fd00:203::80]", &v6);
    await_seen(&node, &till, "[fd00:203::80]", "fd00:207:4::1");
    await_answers(&node, "[fd00:207::1]:30080", &["open"]);
    assert!(node.try_exec(&client, "timeout 3 wget -O- http://[fd00:203::80]:81").stderr.contains("refused"));
    assert_eq!(exit_code(&node, &format!("{}:30080", node.ip)), Some(REFUSED));
    // An address that comes late, as one from a router's advertisement does.
    node.sh("ip address add fd00:207::2/64 dev eth0 nodad");
    await_answers(&node, "[fd00:207::2]:30080", &["open"]);
}

fn a_confined_service_stays_in_its_site(t: &Scope) {
    let label = format!("{}.test/shop", t.namespace());
    let own = merge(settings(t), json!({"sites": {"enabled": true}}));
    let node = t.prepare(t.spec().own(own).flag(&format!("--node-labels={label}=east")));
    ["dns", "network"].into_iter().for_each(|role| t.grant(&node, role));
    node.start_agent();
    let other = json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": t.namespace(), "labels": {&label: "west"}},
        "spec": {"unschedulable": true}});
    let other = t.api().create(&other);
    let [own, foreign] = ["own", "foreign"].map(|name| t.start(&node, named(name)));
    let (object, address) = service(t, "till", json!({}));
    slice(t, "till", json!([endpoint(&own), merge(endpoint(&foreign), json!({"nodeName": t.namespace()}))]));
    await_answers(&node, &address, &["foreign", "own"]);
    t.patch(&object, json!({"metadata": {"annotations": {"topologyKeys": json!([label]).to_string()}}}));
    await_answers(&node, &address, &["own"]);
    t.patch(&other, json!({"metadata": {"labels": {&label: "east"}}}));
    await_answers(&node, &address, &["foreign", "own"]);
    t.delete(&other);
}

/// It sends all that comes to the node's port 8080 to this Service.
fn start_ingress(t: &Scope, node: &Node, service: &str) -> Process {
    let program = quote(holdfast_tests::fleet::program("ingress"));
    sh(&format!("{program} crds | {} apply -f -", t.cluster().kubectl()));
    let backend = json!({"service": {"name": service, "port": {"number": 80}}});
    let spec = json!({"ingressClassName": t.namespace(), "defaultBackend": backend});
    t.create(
        json!({"apiVersion": "networking.k8s.io/v1", "kind": "Ingress", "metadata": {"name": service}, "spec": spec}),
    );
    let flags = format!("--http :8080 --ingress-class {} --kubeconfig {}", t.namespace(), quote(&t.cluster().admin));
    node.spawn("ingress", &["sh", "-c", &format!("exec {program} run {flags}")])
}

fn with_no_cloud_a_dead_peers_pods_and_unready_ones_are_left_out_and_taken_back(t: &Scope) {
    let [one, two] = pair(t, 6);
    let probe = json!({"exec": {"command": ["test", "!", "-e", "/tmp/sick"]}, "periodSeconds": 1, "timeoutSeconds": 10, "failureThreshold": 1});
    let [a, b] = [(&one, "a"), (&two, "b")].map(|(node, name)| {
        let pod = pod(name, &serving(&format!("echo {name}")), json!({"readinessProbe": probe}), json!({}));
        t.start(node, merge(pod, json!({"metadata": {"labels": {"app": "till"}}})))
    });
    let (_, address) = service(t, "till", json!({"selector": {"app": "till"}}));
    service(t, "each", json!({"selector": {"app": "till"}, "clusterIP": "None"}));
    let _ingress = start_ingress(t, &one, "till");
    let await_serving = |pods: &[&Value]| {
        let names = Vec::from_iter(pods.iter().map(|it| text(&it["metadata"]["name"])));
        [address.as_str(), "127.0.0.1:8080"].into_iter().for_each(|it| await_answers(&one, it, &names));
        let ask = format!("dig @169.254.53.53 +short each.{}.svc.cluster.local | sort", t.namespace());
        until("the same in DNS", || one.sh(&ask) == Vec::from_iter(pods.iter().map(|it| ip(it))).join("\n"));
    };
    let peers = || item(&one.cli_json("status")["checks"], "name", "peers").clone();
    await_serving(&[&a, &b]);
    until("the nodes to have met", || peers()["health"] == "ok");
    // The cluster's last word on it is that it is not ready.
    two.exec(&b, "touch /tmp/sick");
    await_serving(&[&a]);

    let cut_off = |node: &Node| node.sh(&format!("ip route add unreachable {CLOUD_IP}"));
    for node in [&one, &two] {
        cut_off(node);
    }
    two.exec(&b, "rm /tmp/sick");
    await_serving(&[&a, &b]);
    one.exec(&a, "touch /tmp/sick");
    await_serving(&[&b]);
    one.exec(&a, "rm /tmp/sick");
    await_serving(&[&a, &b]);
    // Its pods outlast its agent.
    two.kill_agent();
    throughout(6, "both answer", || answers(&one, &address) == ["a", "b"]);

    two.sh("sync");
    two.cut_power();
    await_serving(&[&a]);
    assert!(text(&peers()["summary"]).starts_with(&format!("{} cannot be reached", two.name)), "{}", peers());
    two.power_on();
    cut_off(&two);
    two.start_agent();
    until("its agent to answer", || one.run(&format!("curl --silent http://{}:10256/livez", two.ip)).code == Some(0));
    throughout(4, "it stays out while it has no runtime", || answers(&one, &address) == ["a"]);
    two.start_runtime();
    await_serving(&[&a, &b]);
}
