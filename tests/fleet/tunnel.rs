//! Reaching nodes through their tunnels.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use holdfast_tests::doubles::Proxy;
use holdfast_tests::fleet::{self, Replica};
use holdfast_tests::prelude::*;
use holdfast_tests::world::CLOUD_IP;
use holdfast_tests::{cluster, world};

use crate::rig::{self, await_output, cloud, kubectl, run};
use crate::stream::Stream;

suite!(; holdfast_only:
    kubectl_reaches_a_node_behind_nat_also_after_a_replica_is_killed,
    nodes_with_one_address_are_told_apart_and_one_dials_through_a_proxy,
    a_caller_reaches_only_what_both_its_rights_and_the_node_allow,
    a_tunnel_under_another_name_is_refused,
    the_clusters_certificate_is_renewed_again_and_again_and_another_authoritys_is_left,
);

const COUNTING: &str = "httpd -h /etc; while :; do echo tick; sleep 0.2; done";

fn replica(t: &Scope, flags: &[String]) -> Replica {
    let usual = ["--client-ca-file=ca.crt".into(), format!("--replica-address={CLOUD_IP}:{}", fleet::port())];
    Replica::tunnel(&rig::account_of(t, "tunnel"), &[&usual, flags].concat())
}

fn kubectl_reaches_a_node_behind_nat_also_after_a_replica_is_killed(t: &Scope) {
    let mut replicas = [replica(t, &[]), replica(t, &[])];
    let settings = json!({"tunnel": {"servers": replicas.each_ref().map(|it| &it.address)}});
    let router = t.standalone(t.spec());
    let node = rig::prepare(t, t.spec().flag("--node-ip=192.168.77.2"), &settings);
    router.plug(t.namespace(), "192.168.77.1");
    router.sh("echo 1 >/proc/sys/net/ipv4/ip_forward; iptables -t nat -A POSTROUTING -o eth0 -j MASQUERADE");
    node.plug(t.namespace(), "192.168.77.2");
    node.sh("ip link delete eth0; ip route add default via 192.168.77.1
             iptables -A INPUT -i lan -m conntrack --ctstate NEW -j DROP");
    rig::start(t, &node);
    t.start(&node, pod("till", COUNTING, json!({}), json!({})));
    assert_ne!(router.run("curl -sk --max-time 2 https://192.168.77.2:10250").code, Some(0));

    let kubectl = kubectl(t);
    let use_all = || {
        await_output(&format!("echo in | {kubectl} exec -i till -- sh -c 'cat; hostname'"), "in\ntill");
        Stream::start(&format!("{kubectl} attach till"), "tick");
        let port = fleet::port();
        let _forward =
            Stream::start(&format!("{kubectl} port-forward till --address 127.0.0.1 {port}:80"), "Forwarding");
        assert_eq!(sh(&format!("curl -sS 127.0.0.1:{port}/hostname")), "till");
        Stream::start(&format!("{kubectl} logs -f --tail=0 till"), "tick")
    };
    // The API server talks to a third replica, which passes each request on.
    let mut logs = use_all();
    replicas.sort_by_key(|it| it.metric("holdfast_tunnel_nodes") == 0.0);
    assert_eq!(replicas.each_ref().map(|it| it.metric("holdfast_tunnel_nodes")), [1.0, 0.0]);
    assert!(node.cli("status").stdout.contains(&replicas[0].address));
    replicas[0].kill();
    until("the open stream to end", || logs.0.try_wait().unwrap().is_some());
    use_all();
    assert_eq!(replicas[1].metric("holdfast_tunnel_nodes"), 1.0);

    replicas[1].kill();
    let failed = run(&format!("{kubectl} logs till")).stderr;
    assert!(failed.contains(&format!("node {} has no tunnel open", node.name)), "{failed}");
}

fn nodes_with_one_address_are_told_apart_and_one_dials_through_a_proxy(t: &Scope) {
    let cloud = cloud(t);
    let replica = replica(t, &[]);
    let port: u16 = replica.address.rsplit(':').next().unwrap().parse().unwrap();
    let proxy = Proxy::leading_to(move |head| if head.contains("tunnel.example") { port } else { 6443 });
    let spec = t.spec().flag("--node-ip=192.168.77.2");
    let proxied = spec.clone().env("HTTPS_PROXY", &proxy.url());
    for (spec, server) in [(spec, cloud.tunnel()), (proxied, "tunnel.example:443".into())] {
        let node = rig::prepare(t, spec, &json!({"tunnel": {"servers": [server]}}));
        node.sh("ip address add 192.168.77.2/32 dev eth0");
        rig::start(t, &node);
        assert_eq!(item(&t.node_object(&node)["status"]["addresses"], "type", "InternalIP")["address"], "192.168.77.2");
        t.start(&node, idle_pod(&node.name));
        await_output(&format!("{} exec {} -- hostname", kubectl(t), node.name), &node.name);
    }
    assert!(proxy.targets().contains(&"tunnel.example:443".into()));
    // The cloud's own node has no tunnel, and is in a direct range.
    let logs = sh(&format!("{} -n holdfast-tunnel logs daemonset/holdfast-tunnel", t.cluster().kubectl()));
    assert!(logs.contains("has opened its tunnel") && !logs.contains("WARN"), "{logs}");
}

fn a_caller_reaches_only_what_both_its_rights_and_the_node_allow(t: &Scope) {
    let settings =
        json!({"tunnel": {"servers": [cloud(t).tunnel()], "ports": [2222], "podNamespaces": [t.namespace()]}});
    let node = rig::prepare(t, t.spec(), &settings);
    let name = &node.name;
    let own = t.namespace();
    let [proxy, sni, mapped] = [(); 3].map(|()| fleet::port());
    let flags =
        [format!("--proxy-address=:{proxy}"), format!("--sni-address=:{sni}"), format!("--map=:{mapped}={name}")];
    let _replica = replica(t, &flags);
    rig::start(t, &node);
    let host = format!("nc -ll -p 2222 -e cat & nc -ll -p 2223 -e cat & {IDLE}");
    let host = t.start(&node, pod("host", &host, json!({}), json!({"hostNetwork": true})));
    let script = format!("nc -ll -p 7 -e cat & nc -ll -p 19 -e cat /dev/zero & {IDLE}");
    let till = t.start(&node, pod("till", &script, json!({}), json!({})));

    let user = quote(cluster::kubeconfig(own, &format!("/CN={own}")));
    let connect = format!(
        "echo echo | {} connect --kubeconfig {user} --server {CLOUD_IP}:{proxy}",
        quote(fleet::program("cloud"))
    );
    let assert_refused = |target: &str, cause: &str| {
        let done = run(&format!("{connect} {target}"));
        assert!(done.code == Some(1) && done.stderr.contains(cause), "{target}: {done:?}");
    };
    assert_refused(&format!("{name}:2222"), "may not create nodes/tunnel");
    assert_refused(&format!("till.{own}.pod:7"), "may not create pods/tunnel");
    let rules = json!([{"apiGroups": [""], "resources": ["nodes/tunnel", "pods/tunnel"], "verbs": ["create"]}]);
    t.api().create(&json!({"apiVersion": "rbac.authorization.k8s.io/v1", "kind": "ClusterRole", "metadata": {"name": own}, "rules": rules}));
    sh(&format!("{} create clusterrolebinding {own} --clusterrole {own} --user {own}", kubectl(t)));
    let pod_ip = text(&till["status"]["podIP"]);
    for target in
        [format!("{name}:2222"), format!("till.{own}.pod:7"), format!("{pod_ip}:7"), format!("host.{own}.pod:2222")]
    {
        await_output(&format!("{connect} {target}"), "echo");
    }
    assert_eq!(node.exec(&host, "echo echo | nc 127.0.0.1 2223"), "echo");
    assert_refused(&format!("{name}:2223"), "port 2223 is not in its tunnel.ports");
    assert_refused(&format!("host.{own}.pod:2223"), "port 2223 is not in its tunnel.ports");
    assert_refused(&format!("{CLOUD_IP}:6443"), "in no --direct range");
    let elsewhere = json!({"metadata": {"namespace": "default"}, "spec": {"nodeName": name}});
    t.await_ready(&t.api().create(&merge(idle_pod(own), elsewhere)));
    assert_refused(&format!("{own}.default.pod:7"), "namespace default is not in its tunnel.podNamespaces");

    // The node's own server judges those who come with no CONNECT.
    for way in
        [format!("--resolve {name}:{sni}:{CLOUD_IP} https://{name}:{sni}"), format!("https://{CLOUD_IP}:{mapped}")]
    {
        await_output(&format!("curl -sk --cert admin.crt --key admin.key {way}/healthz"), "ok");
        await_output(&format!("curl -sko /dev/null -w '%{{http_code}}' {way}/pods"), "401");
    }

    let sent = || node.exec(&till, "cat /sys/class/net/eth0/statistics/tx_bytes").parse::<u64>().unwrap();
    let _downloads = [(); 8].map(|()| {
        let mut stream = UnixStream::connect(world::folder().join("tunnel.sock")).unwrap();
        write!(stream, "CONNECT {pod_ip}:19 HTTP/1.1\r\nHost: {pod_ip}\r\n\r\n").unwrap();
        stream.read_exact(&mut [0; 4096]).unwrap();
        stream
    });
    until("the downloads to stall", || {
        let before = sent();
        std::thread::sleep(std::time::Duration::from_secs(1));
        sent() - before < 10_000
    });
    assert_eq!(sh(&format!("{} exec till -- head -c 4000000 /dev/zero | wc -c", kubectl(t))), "4000000");
}

fn a_tunnel_under_another_name_is_refused(t: &Scope) {
    let replica = replica(t, &[]);
    let own = t.namespace();
    let say = |certificate: &str, name: &str| {
        let client =
            format!("openssl s_client -quiet -alpn holdfast-tunnel/1 -cert {certificate}.crt -key {certificate}.key");
        run(&format!("echo {name} | timeout 5 {client} -connect {} | head -n 1", replica.address)).stdout
    };
    let [node, user, stranger] = ["node", "user", "stranger"].map(|it| format!("{own}-{it}"));
    cluster::kubeconfig(&node, "/O=system:nodes/CN=system:node:till-1");
    cluster::kubeconfig(&user, "/O=system:masters/CN=system:node:till-1");
    let made = format!("openssl req -x509 -noenc -newkey ed25519 -keyout {stranger}.key -out {stranger}.crt");
    run(&format!("{made} -subj /O=system:nodes/CN=system:node:till-1")).checked("openssl");
    assert_eq!(say(&node, "till-2"), "the certificate is that of node \"till-1\", and not of \"till-2\"\n");
    assert!(say(&user, "till-1").ends_with("which is no node\n"));
    assert_eq!(say(&stranger, "till-1"), "");
    assert_eq!(["nodes", "refused_nodes_total"].map(|it| replica.metric(&format!("holdfast_tunnel_{it}"))), [0.0, 2.0]);
    assert_eq!(say(&node, "till-1"), "ok\n");
}

fn the_clusters_certificate_is_renewed_again_and_again_and_another_authoritys_is_left(t: &Scope) {
    let own = t.namespace();
    let kubeconfig = rig::account_of(t, "tunnel");
    // Each has run out.
    let start = |name: &str, signer: &str| {
        run(&format!(
            "openssl req -new -noenc -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -subj /CN=tunnel -keyout {name}.key \
                 -addext subjectAltName=IP:{CLOUD_IP},DNS:tunnel.example |
             openssl x509 -req -copy_extensions copy -days 0 {signer} -out {name}.crt"
        ))
        .checked("openssl");
        let address = format!("{CLOUD_IP}:{}", fleet::port());
        let flags = format!(
            "tunnel --tls-cert-file={name}.crt --tls-private-key-file={name}.key --client-ca-file=ca.crt \
             --node-address={address} --monitor-address={CLOUD_IP}:{} --kubeconfig={}",
            fleet::port(),
            kubeconfig.display()
        );
        (Replica::of(&fleet::program("cloud"), &Vec::from_iter(flags.split_whitespace().map(String::from))), address)
    };
    let other = format!("{own}-other");
    let foreign = start(&other, &format!("-key {other}.key")).0;
    let (tunnel, address) = start(own, "-CA ca.crt -CAkey ca.key");
    let trusted = || {
        let check = format!(
            "-CAfile ca.crt -verify_hostname tunnel.example -verify_ip {CLOUD_IP} -cert admin.crt -key admin.key"
        );
        let said = run(&format!("openssl s_client -connect {address} {check} </dev/null")).stdout;
        said.contains("Verification: OK").then(|| said.split("-----").nth(2).unwrap().to_owned())
    };
    until("the first to be renewed", || tunnel.log().contains("the new certificate lasts"));
    let first = find("a certificate that nodes trust", trusted);
    until("the next", || trusted().is_some_and(|it| it != first));
    assert!(foreign.log().contains("taking tunnels") && !foreign.log().contains("certificate"), "{}", foreign.log());
}
