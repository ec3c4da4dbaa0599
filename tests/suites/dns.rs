//! The node-local DNS server, asked by dig and by pods, with dnsmasq as the resolver behind it.

use std::sync::Arc;

use holdfast_tests::node::Process;
use holdfast_tests::prelude::*;

suite!(; holdfast_only:
    records_follow_the_cluster_and_outlast_an_offline_power_cut,
    without_the_role_cluster_names_go_to_the_clusters_dns,
    other_names_are_forwarded_with_no_loop_and_other_hosts_get_no_answer,
    pods_get_the_clusters_dns_while_the_server_is_off_or_its_port_is_taken,
);

const ADDRESS: &str = "169.254.53.53";
const SETTINGS: &str = "/etc/holdfast/holdfast.yaml";
const ENABLED: &str = "dns: {enabled: true}";

fn spec(t: &Scope, cluster_dns: &str) -> NodeSpec {
    t.spec().config(json!({"clusterDomain": "cluster.local", "clusterDNS": [cluster_dns]}))
}

/// A dnsmasq on one address of a node, which knows only what these options say.
fn resolver(node: &Node, address: &str, options: &[&str]) -> Process {
    let listen = format!("--listen-address={address}");
    let base =
        ["dnsmasq", "--no-daemon", "--conf-file=/dev/null", "--no-resolv", "--no-hosts", "--bind-interfaces", &listen];
    let process = node.spawn("dnsmasq", &[&base[..], options].concat());
    until("dnsmasq", || node.sh("ss -Hlnt").contains(&format!("{address}:53 ")));
    process
}

/// A node whose resolver is on its own loopback.
fn prepared(node: Arc<Node>) -> Arc<Node> {
    node.write(SETTINGS, ENABLED);
    node.write("/etc/resolv.conf", "nameserver 127.0.0.2\nsearch site.test\n");
    node.sh("sync -f /var");
    node
}

fn dig(node: &Node, arguments: &str) -> String {
    node.run(&format!("dig @{ADDRESS} +tries=1 +time=10 {arguments}")).stdout
}

/// The data of the answer's records, sorted, or else its status.
fn ask(node: &Node, arguments: &str) -> String {
    let printed = dig(node, &format!("+noall +comments +answer {arguments}"));
    let records = printed.lines().filter(|line| !line.is_empty() && !line.starts_with(';'));
    let mut data: Vec<_> = records.map(|line| line.split_whitespace().skip(4).collect::<Vec<_>>().join(" ")).collect();
    data.sort();
    let status = printed.split("status: ").nth(1).and_then(|rest| rest.split(',').next());
    if data.is_empty() { status.unwrap_or("silence").into() } else { data.join(", ") }
}

#[track_caller]
fn await_answer(node: &Node, arguments: &str, expected: &str) {
    until(&format!("{expected} for {arguments}"), || ask(node, arguments) == expected);
}

fn service(t: &Scope, name: &str, spec: Value) -> Value {
    t.create(json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": name}, "spec": spec}))
}

fn slice(t: &Scope, service: &str, family: &str, addresses: &[String]) {
    let metadata =
        json!({"generateName": service, "namespace": t.namespace(), "labels": {"kubernetes.io/service-name": service}});
    let endpoints: Vec<_> = addresses.iter().map(|it| json!({"addresses": [it]})).collect();
    let slice = json!({"metadata": metadata, "addressType": family, "endpoints": endpoints});
    let path = format!("/apis/discovery.k8s.io/v1/namespaces/{}/endpointslices", t.namespace());
    assert_eq!(t.api().request("POST", &path, &slice).unwrap().0, 201);
}

fn records_follow_the_cluster_and_outlast_an_offline_power_cut(t: &Scope) {
    let node = prepared(t.prepare(spec(t, "127.0.0.3")));
    let upstream = resolver(&node, "127.0.0.2", &["--host-record=bank.example,192.0.2.7"]);
    t.grant(&node, "dns");
    node.start_agent();
    let zone = format!("{}.svc.cluster.local", t.namespace());
    let ports = json!([{"name": "web", "port": 80}]);
    let till = service(t, "till", json!({"ports": ports, "selector": {"app": "db"}}));
    let gone = service(t, "gone", json!({"ports": ports}));
    service(t, "bank", json!({"type": "ExternalName", "externalName": "bank.example"}));
    service(t, "db", json!({"clusterIP": "None", "ports": ports, "selector": {"app": "db"}}));
    service(t, "many", json!({"clusterIP": "None"}));
    slice(t, "many", "IPv4", &(1..=100).map(|n| format!("192.0.2.{n}")).collect::<Vec<_>>());
    slice(t, "many", "IPv6", &["2001:db8::1".into()]);
    let identity = json!({"hostname": "db-0", "subdomain": "db", "automountServiceAccountToken": false});
    let labelled = json!({"metadata": {"labels": {"app": "db"}}});
    let db = t.start(&node, merge(pod("db", &serving("echo rows"), json!({}), identity), labelled));
    // Its first lookup must work.
    let first = format!("nslookup -type=a till.{zone}. >/tmp/first; {IDLE}");
    await_answer(&node, &format!("gone.{zone}"), text(&gone["spec"]["clusterIP"]));
    let client = t.start(&node, pod("client", &first, json!({}), json!({"automountServiceAccountToken": false})));
    assert!(node.exec(&client, "cat /etc/resolv.conf").contains(&format!("nameserver {ADDRESS}\n")));
    await_answer(&node, &format!("bank.{zone}"), "192.0.2.7, bank.example.");
    t.delete(&gone);

    let till_ip = text(&till["spec"]["clusterIP"]);
    let db_ip = text(&db["status"]["podIP"]);
    let records = [
        (format!("TILL.{zone}"), till_ip.into()),
        (format!("till.{zone} AAAA"), "NOERROR".into()),
        (format!("_web._tcp.till.{zone} SRV"), format!("0 100 80 till.{zone}.")),
        (format!("-x {till_ip}"), format!("till.{zone}.")),
        (format!("db.{zone}"), db_ip.into()),
        (format!("db-0.db.{zone}"), db_ip.into()),
        (format!("_web._tcp.db.{zone} SRV"), format!("0 100 80 db-0.db.{zone}.")),
        (format!("-x {db_ip}"), format!("db-0.db.{zone}.")),
        (format!("many.{zone} AAAA"), "2001:db8::1".into()),
        ("-x 2001:db8::1".into(), format!("2001-db8--1.many.{zone}.")),
        (format!("bank.{zone} CNAME"), "bank.example.".into()),
        (format!("gone.{zone}"), "NXDOMAIN".into()),
        ("10-1-2-3.default.pod.cluster.local".into(), "10.1.2.3".into()),
        ("dns-version.cluster.local TXT".into(), "\"1.1.0\"".into()),
    ];
    let assert_all = || {
        for (question, expected) in &records {
            assert_eq!(ask(&node, question), *expected, "{question}");
            assert_eq!(ask(&node, &format!("+tcp {question}")), *expected, "{question} over TCP");
        }
        for (options, truncated) in [("+noedns +ignore", true), ("+bufsize=4096 +ignore", false), ("+noedns", false)] {
            let printed = dig(&node, &format!("{options} many.{zone}"));
            assert_eq!(
                (printed.contains(" tc "), printed.contains("ANSWER: 100,")),
                (truncated, !truncated),
                "{printed}"
            );
        }
        until("the first lookup", || node.exec(&client, "cat /tmp/first").contains(till_ip));
        until("a page by its Service's name", || node.try_exec(&client, "wget -qO- db").stdout.trim() == "rows");
    };
    records.iter().for_each(|(question, expected)| await_answer(&node, question, expected));
    assert_all();

    let shelf = "/var/lib/kubelet/holdfast/store/*/dns";
    let stored = || node.sh(&format!("ls -i $(grep -l '\"{}\"' {shelf}/*.json)", t.namespace()));
    let holds =
        |word| node.run(&format!("grep -h '\"{}\"' {shelf}/*.json | grep -q {word}", t.namespace())).code == Some(0);
    until("the store to catch up", || holds("db-0") && !holds("gone"));
    let before = stored();
    node.kill_agent();
    node.start_agent();
    let late = service(t, "late", json!({"ports": ports}));
    until("a later Service in the store", || holds("late"));
    t.delete(&late);
    until("it to go", || !holds("late"));
    assert_eq!(stored(), before, "a relist wrote records that had not changed");

    // A record is synced before its name is, and that follows at once.
    node.sh(&format!("sync {shelf}"));
    node.set_uplink(false);
    drop(upstream);
    node.cut_power();
    node.power_on();
    node.start_runtime();
    node.start_agent();
    node.await_running(&client);
    assert_all();
    assert_eq!(ask(&node, "bank.example"), "SERVFAIL");
}

fn without_the_role_cluster_names_go_to_the_clusters_dns(t: &Scope) {
    let node = prepared(t.prepare(spec(t, "127.0.0.3")));
    let _cluster = resolver(&node, "127.0.0.3", &["--host-record=kubernetes.default.svc.cluster.local,192.0.2.9"]);
    node.start_agent();
    let name = "kubernetes.default.svc.cluster.local";
    await_answer(&node, name, "192.0.2.9");
    until("the advice", || !node.logged("deploy/dns-role.yaml").is_empty());
    throughout(2, "it is given once", || node.logged("deploy/dns-role.yaml").len() == 1);
    t.grant(&node, "dns");
    await_answer(&node, name, "10.203.0.1");
    assert_eq!(node.logged("deploy/dns-role.yaml").len(), 1);
}

fn other_names_are_forwarded_with_no_loop_and_other_hosts_get_no_answer(t: &Scope) {
    let node = prepared(t.standalone(t.spec()));
    let neighbour = t.standalone(t.spec());
    let long = format!("--txt-record=long.example{}", format!(",{}", "x".repeat(250)).repeat(3));
    let _upstream =
        resolver(&neighbour, &neighbour.ip, &["--host-record=bank.example,192.0.2.7", "--local=/example/", &long]);
    // The server's own address is passed over, and nothing listens on the next.
    node.write(
        "/etc/resolv.conf",
        format!("nameserver {ADDRESS}\nnameserver 127.0.0.2\nnameserver {}\n", neighbour.ip),
    );
    node.start_agent();
    await_answer(&node, "bank.example", "192.0.2.7");
    assert_eq!([ask(&node, "+tcp bank.example"), ask(&node, "other.example")], ["192.0.2.7", "NXDOMAIN"]);
    assert!(dig(&node, "+noedns +ignore long.example TXT").contains(" tc "));
    assert_eq!(ask(&node, "+noedns long.example TXT").matches('x').count(), 750);
    assert_eq!(node.logged("past the limit"), [""; 0]);

    assert!(node.sh("ip address show dev lo").contains(&format!("{ADDRESS}/32 scope host")));
    neighbour.sh(&format!("ip route add {ADDRESS} via {}", node.ip));
    let own = "+time=1 dns-version.cluster.local TXT";
    assert_eq!([ask(&neighbour, own), ask(&neighbour, &format!("+tcp {own}"))], ["silence"; 2]);
    assert!(dig(&neighbour, &format!("+tcp {own}")).contains("communications error"), "the query never arrived");

    // Once the resolvers are known to be silent, a failure comes before a one-second client gives up.
    neighbour.sh("iptables -A INPUT -p udp --dport 53 -j DROP");
    assert_eq!(ask(&node, "bank.example"), "SERVFAIL");
    await_answer(&node, "+time=1 bank.example", "SERVFAIL");
    neighbour.sh("iptables -F INPUT");
    await_answer(&node, "bank.example", "192.0.2.7");

    // A relay that sends each query back, as a resolver that forwards to the node would.
    let relay = format!(
        "import socket, threading
s = socket.socket(type=socket.SOCK_DGRAM); s.bind(('127.0.0.2', 53))
def relay(query, client):
    out = socket.socket(type=socket.SOCK_DGRAM); out.sendto(query, ('{ADDRESS}', 53)); s.sendto(out.recv(4096), client)
while True: threading.Thread(target=relay, args=s.recvfrom(4096)).start()"
    );
    let _relay = node.spawn("relay", &["python3", "-c", &relay]);
    node.write("/etc/resolv.conf", "nameserver 127.0.0.2\n");
    until("the loop to be cut", || {
        ask(&node, "bank.example") == "SERVFAIL" && node.logged("past the limit").len() == 1
    });
    assert_eq!(ask(&node, "dns-version.cluster.local TXT"), "\"1.1.0\"");
}

fn pods_get_the_clusters_dns_while_the_server_is_off_or_its_port_is_taken(t: &Scope) {
    let node = t.standalone(spec(t, "127.0.0.3"));
    let nameserver =
        |name| node.exec(&node.add_manifest(&idle_pod(name)), "sed -n 's/nameserver //p' /etc/resolv.conf");
    node.start_agent();
    assert_eq!(nameserver("off"), "127.0.0.3");
    assert!(!node.sh("ip address; ss -lntu").contains(ADDRESS));

    node.kill_agent();
    node.write(SETTINGS, ENABLED);
    node.sh(&format!("ip address add {ADDRESS}/32 dev lo scope host"));
    let squatter = resolver(&node, ADDRESS, &[]);
    node.start_agent();
    assert_eq!(nameserver("taken"), "127.0.0.3");
    assert_eq!(node.logged("Address already in use").len(), 1);
    drop(squatter);
    until("the server", || !node.logged("dns: answering").is_empty());
    assert_eq!(nameserver("on"), ADDRESS);
}
