//! NetworkPolicy on the built-in network.

use std::sync::Arc;

use holdfast_tests::node::KUBECONFIG;
use holdfast_tests::parts::kubernetes;
use holdfast_tests::prelude::*;

use crate::built_in_network::{clustered, give_ranges};
use crate::local_api::inside::Inside;
use crate::services::{ip, service};

suite!(; holdfast_only:
    policies_hold_on_one_node_across_two_and_through_a_service,
    a_pod_is_shut_from_its_first_packet_also_after_an_offline_power_cut_and_a_flush,
    a_reused_address_inherits_no_flow_and_ipv6_is_held_alike,
    a_pod_cannot_pass_for_another,
    a_policy_that_cannot_be_enforced_is_named_and_a_node_speaks_only_for_its_own_pods,
);

fn prepare(t: &Scope, own: Value) -> Arc<Node> {
    let node = clustered(t);
    let services = json!({"enabled": true, "scope": {"namespaces": [t.namespace()]}});
    let usual = json!({"cni": {"builtIn": true}, "networkPolicy": {"enabled": true}, "services": services});
    node.configure(|spec| spec.own = merge(usual, own));
    node.sh("sync");
    ["dns", "network"].into_iter().for_each(|role| t.grant(&node, role));
    t.define_pod_addresses();
    node
}

fn boot(t: &Scope, ranges: &[&str], own: Value) -> Arc<Node> {
    let node = prepare(t, own);
    t.grant(&node, "policy");
    node.start_agent();
    give_ranges(t, &node, ranges);
    node
}

/// It has the label `app`, and serves on the ports 80 and 81, of which the second is named. `first` is what it does first.
fn app_with(name: &str, first: &str) -> Value {
    let script = format!("{first} mkdir -p /tmp/www; httpd -p 81 -h /tmp/www; {}", serving("echo open"));
    let main = json!({"ports": [{"name": "admin", "containerPort": 81}], "readinessProbe": {"httpGet": {"port": 80}, "periodSeconds": 1}});
    merge(pod(name, &script, main, json!({})), json!({"metadata": {"labels": {"app": name}}}))
}

fn app(name: &str) -> Value {
    app_with(name, "")
}

fn of_app(name: &str) -> Value {
    json!({"matchLabels": {"app": name}})
}

fn policy(t: &Scope, name: &str, spec: Value) -> Value {
    let object = json!({"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": {"name": name}, "spec": spec});
    let path = format!("/apis/networking.k8s.io/v1/namespaces/{}/networkpolicies", t.namespace());
    let (code, made) = t.api().request("POST", &path, &object).unwrap();
    assert_eq!(code, 201, "{made}");
    json!(format!("{path}/{name}"))
}

/// For each address in turn, `+` if the pod gets its page and `-` if its call is dropped.
fn reach(node: &Node, pod: &Value, addresses: &[&str]) -> String {
    let call = |(n, it)| {
        format!(
            "(set +e; timeout 2 wget -qO/dev/null http://{it}; case $? in 0) echo +;; 143) echo -;; *) echo ?;; esac >/tmp/{n}) &"
        )
    };
    let calls = Vec::from_iter(addresses.iter().enumerate().map(call)).join("\n");
    node.exec(pod, &format!("rm -f /tmp/[0-9]\n{calls}\nwait; cat /tmp/[0-9]")).replace('\n', "")
}

#[track_caller]
fn await_reach(node: &Node, pod: &Value, addresses: &[&str], expected: &str) {
    until(&format!("{expected} from {} to {addresses:?}", pod["metadata"]["name"]), || {
        reach(node, pod, addresses) == expected
    });
}

fn verdict(node: &Node) -> String {
    let status = node.cli_json("status");
    let check = item(&status["checks"], "name", "network policy");
    format!("{} {}", text(&check["health"]), text(&check["summary"]))
}

fn policies_hold_on_one_node_across_two_and_through_a_service(t: &Scope) {
    let [one, two] = ["10.208.0.0/24", "10.208.1.0/24"].map(|it| boot(t, &[it], json!({"dns": {"enabled": true}})));
    let bank = format!("{}-bank", t.namespace());
    t.cluster().add_namespace(&bank);
    let teller =
        t.api().create(&merge(app("teller"), json!({"metadata": {"namespace": bank}, "spec": {"nodeName": two.name}})));
    let [till, near, far] =
        [(&one, "till"), (&one, "near"), (&two, "far")].map(|(node, name)| t.assign(node, app(name)));
    let [till, near, far, teller] = [till, near, far, teller].map(|it| t.await_ready(&it));
    let (_, cluster_ip) = service(t, "till", json!({"selector": {"app": "till"}}));
    let admin = format!("{}:81", ip(&till));
    let await_callers = |expected: [&str; 3]| {
        for ((node, pod), expected) in [(&one, &near), (&two, &far), (&two, &teller)].into_iter().zip(expected) {
            await_reach(node, pod, &[ip(&till), &admin, &cluster_ip], expected);
        }
    };
    await_callers(["+++"; 3]);

    let ingress = policy(t, "till", json!({"podSelector": of_app("till")}));
    let allow = |rules: Value| t.api().patch(text(&ingress), &json!({"spec": {"ingress": rules}}));
    await_callers(["---"; 3]);
    await_reach(&one, &till, &[ip(&near), ip(&far), &cluster_ip], "+++");
    assert!(is_ready(&t.current(&till)) && one.fetch(ip(&till)).is_some());
    assert_eq!(verdict(&one), "ok policies isolate 1 of 2 pods");
    let why = |to: &str| one.cli(&format!("why --from near --to {to}"));
    let denied = why("till:80");
    let named = format!("the policies that isolate it: {}/till", t.namespace());
    assert!(
        denied.code == Some(1) && denied.stdout.contains(&named) && denied.stdout.contains(ip(&till)),
        "{denied:?}"
    );
    assert!(
        why("till:82").stdout.contains("has no such port") && why("nowhere:80").stderr.contains("names no Service")
    );

    allow(json!([{"from": [{"podSelector": {}}], "ports": [{"port": 70, "endPort": 80}]}]));
    await_callers(["+-+", "+-+", "---"]);
    assert_eq!(why("till:80").code, Some(0));
    let team = json!({"matchLabels": {"team": bank}});
    allow(
        json!([{"from": [{"podSelector": of_app("far")}, {"namespaceSelector": team}], "ports": [{"port": "admin"}]}]),
    );
    await_callers(["---", "-+-", "---"]);
    t.api().patch(&format!("/api/v1/namespaces/{bank}"), &json!({"metadata": {"labels": {"team": bank}}}));
    t.patch(&far, json!({"metadata": {"labels": {"app": "retired"}}}));
    t.patch(&near, json!({"metadata": {"labels": {"app": "far"}}}));
    await_callers(["-+-", "---", "-+-"]);
    allow(json!([{"from": [{"ipBlock": {"cidr": "10.208.1.0/24", "except": [format!("{}/32", ip(&far))]}}]}]));
    await_callers(["---", "---", "+++"]);
    t.api().delete(text(&ingress));

    let to_admin = json!([{"to": [{"podSelector": of_app("till")}], "ports": [{"port": "admin"}]}]);
    policy(t, "quiet", json!({"podSelector": {}, "policyTypes": ["Egress"], "egress": to_admin}));
    await_callers(["-+-", "-+-", "+++"]);
    assert_eq!(reach(&one, &near, &[&format!("{}:10256", one.ip)]), "-");
    let found = one.exec(&near, &format!("nslookup -type=a till.{}.svc.cluster.local. 169.254.53.53", t.namespace()));
    assert!(found.contains(&cluster_ip), "{found}");

    let published =
        || items(&t.api().get(&format!("/apis/holdfast.local/v1/namespaces/{bank}/podaddresses"))["items"]).to_vec();
    let ports = json!([{"name": "admin", "protocol": "TCP", "port": 81}]);
    assert_eq!(published()[0]["spec"], json!({"nodeName": two.name, "addresses": [ip(&teller)], "ports": ports}));
    t.delete(&teller);
    until("its PodAddress to go", || published().is_empty());
}

fn a_pod_is_shut_from_its_first_packet_also_after_an_offline_power_cut_and_a_flush(t: &Scope) {
    let node = boot(t, &["10.208.2.0/24"], json!({}));
    let [friend, stranger] = ["friend", "stranger"].map(|it| t.start(&node, app(it)));
    let peers = json!([{"podSelector": of_app("friend")}]);
    policy(t, "till", json!({"podSelector": of_app("till"), "ingress": [{"from": peers}], "egress": [{"to": peers}]}));
    // A ping is one packet, which either gets its answer or not.
    let ping = |it: &Value| format!("ping -c1 -W2 {} >/dev/null && echo + || echo -", ip(it));
    let till = t.start(&node, app_with("till", &format!("({}; {}) >/tmp/first;", ping(&stranger), ping(&friend))));
    let holds = || {
        await_reach(&node, &friend, &[ip(&till), ip(&stranger)], "++");
        assert_eq!(reach(&node, &stranger, &[ip(&till), ip(&friend)]), "-+");
    };
    holds();
    assert_eq!(node.exec(&till, "cat /tmp/first"), "-\n+");

    node.kill_agent();
    holds();
    node.start_agent();
    until("the agent", || verdict(&node) == "ok policies isolate 1 of 3 pods");
    holds();
    let filtering = "/proc/sys/net/bridge/bridge-nf-call-iptables";
    node.sh(&format!("echo 0 >{filtering}"));
    until("the bridge to be filtered again", || node.sh(&format!("cat {filtering}")) == "1");
    node.sh("nft flush table inet holdfast-policy");
    t.await_event(&t.node_object(&node), "PolicyRulesLost");
    until("the rules", || node.sh("nft list table inet holdfast-policy").contains("drop"));
    holds();
    node.kill_agent();
    node.sh("nft list ruleset >/run/saved; nft flush ruleset; nft --file /run/saved");
    holds();

    node.set_uplink(false);
    node.cut_power();
    node.power_on();
    node.start_runtime();
    node.start_agent();
    holds();
    assert!(node.exec(&till, "cat /tmp/first").starts_with('-'));
}

fn a_reused_address_inherits_no_flow_and_ipv6_is_held_alike(t: &Scope) {
    // It has room for five pods.
    let node = boot(t, &["10.208.3.0/29", "fd00:208:3::/64"], json!({}));
    let [stranger, friend, old] = ["stranger", "friend", "old"].map(|it| t.start(&node, app(it)));
    let ingress = json!([{"from": [{"podSelector": of_app("friend")}]}]);
    policy(t, "till", json!({"podSelector": of_app("till"), "ingress": ingress}));
    for name in ["four", "five"] {
        t.start(&node, idle_pod(name));
    }
    node.exec(&stranger, &format!("ping -i 0.2 {} >/tmp/ping 2>&1 &", ip(&old)));
    let answers = || node.exec(&stranger, "grep -c 'bytes from' /tmp/ping || :");
    until("answers", || answers() != "0");
    t.delete(&old);
    let till = t.start(&node, app("till"));
    assert_eq!(ip(&till), ip(&old));
    let before = answers();
    throughout(3, "the ping gets no answer", || answers() == before);

    let v6 = format!("[{}]", text(&till["status"]["podIPs"][1]["ip"]));
    await_reach(&node, &friend, &[ip(&till), &v6], "++");
    assert_eq!(reach(&node, &stranger, &[ip(&till), &v6]), "--");
    let link_local = node.exec(&till, "ip -6 address show eth0 | grep -o 'fe80[^/]*'");
    assert_eq!(node.try_exec(&stranger, &format!("ping6 -c1 -W2 {link_local}%eth0")).code, Some(1));
}

fn a_policy_that_cannot_be_enforced_is_named_and_a_node_speaks_only_for_its_own_pods(t: &Scope) {
    let node = prepare(t, json!({}));
    let restart_with = |is_on: bool| {
        node.configure(|spec| spec.own["networkPolicy"]["enabled"] = is_on.into());
        node.kill_agent();
        node.start_agent();
    };
    node.start_agent();
    give_ranges(t, &node, &["10.208.4.0/24"]);
    let [till, other] = ["till", "other"].map(|it| t.start(&node, app(it)));
    t.await_complaint(&till, &["shut in", "kubectl apply -k deploy"]);
    assert!(verdict(&node).starts_with("failing ") && reach(&node, &other, &[ip(&till)]) == "-");
    t.grant(&node, "policy");
    await_reach(&node, &other, &[ip(&till)], "+");

    let published = || t.api().get(&format!("/apis/holdfast.local/v1/namespaces/{}/podaddresses", t.namespace()));
    until("both pods to be published", || items(&published()["items"]).len() == 2);
    restart_with(false);
    until("them to be withdrawn", || items(&published()["items"]).is_empty());
    policy(t, "till", json!({"podSelector": of_app("till")}));
    t.await_complaint(&till, &["is not enforced", "networkPolicy.enabled"]);
    assert!(verdict(&node).starts_with(&format!("failing {}/till: ", t.namespace())), "{}", verdict(&node));
    assert!(!node.sh("nft list tables").contains("holdfast-policy"));
    restart_with(true);
    await_reach(&node, &other, &[ip(&till)], "-");
    await_reach(&node, &till, &[ip(&other)], "+");

    let kubectl = format!("{} --kubeconfig {KUBECONFIG} --namespace {}", quote(kubernetes("kubectl")), t.namespace());
    let forged = json!({"apiVersion": "holdfast.local/v1", "kind": "PodAddress", "metadata": {"name": "forged"}, "spec": {"nodeName": "other"}});
    let forge = format!(
        "echo {} | {kubectl} --cache-dir /run/cache create --dry-run=server --validate=false -f -",
        quote(forged.to_string())
    );
    until("the refusal", || node.run(&forge).stderr.contains("only the PodAddresses that name it"));
    assert!(node.run(&format!("{kubectl} get --raw /api/v1/pods")).stderr.contains("Forbidden"));
}

fn a_pod_cannot_pass_for_another(t: &Scope) {
    let node = boot(t, &["10.208.9.0/24", "fd00:208:9::/64"], json!({}));
    policy(t, "till", json!({"podSelector": of_app("till"), "ingress": [{"from": [{"podSelector": of_app("near")}]}]}));
    let [till, near, thief] = ["till", "near", "thief"].map(|it| t.start(&node, app(it)));
    // A new sandbox has the same addresses, and another link.
    let first = node.sandboxes(&thief)[0].id.clone();
    node.kill(&first);
    t.await_restart(&thief);
    // What `NET_RAW` allows is done here with the host's own programs.
    let [inside, victim] = [&thief, &near].map(|it| Inside::of(&node, it).pid);
    let within = |pid: &str, script: &str| node.run(&format!("nsenter -t {pid} --net sh -ec {}", quote(script)));
    let [of_till, of_near] = [&till, &near].map(|pod| [0, 1].map(|it| text(&pod["status"]["podIPs"][it]["ip"])));
    let urls = [of_till[0].to_owned(), format!("[{}]", of_till[1])];
    let calls_as_near = |pid: &str| {
        let call = |it: usize| format!("curl -s --max-time 2 --interface {} http://{}", of_near[it], urls[it]);
        [0, 1].map(|it| within(pid, &call(it)).code == Some(0))
    };
    until("the true caller to get in", || calls_as_near(&victim) == [true; 2]);
    let mac = within(&victim, "ip -json link show eth0 | jq -r '.[0].address'").checked("the address");
    let pose = format!("ip address add {}/32 dev eth0; ip address add {}/128 dev eth0 nodad", of_near[0], of_near[1]);
    within(&inside, &pose).checked("the pose");
    assert_eq!([&inside, &victim].map(|it| calls_as_near(it)), [[false; 2], [true; 2]]);
    within(&inside, &format!("ip link set eth0 address {mac}")).checked("the pose");
    assert_eq!([&inside, &victim].map(|it| calls_as_near(it)), [[false; 2], [true; 2]]);

    node.kill_agent();
    node.sh("nft delete table bridge holdfast-policy");
    until("the pose to work with no such table", || calls_as_near(&inside) == [true; 2]);
}
