//! Real clients, two real API servers, and the gateway's pods.

use std::io::Read;

use holdfast_tests::node::KUBECONFIG;
use holdfast_tests::parts::kubernetes;

use super::*;
use crate::rig::await_refusal;
use crate::stream::Stream;

suite!(; holdfast_only:
    kubectl_a_controller_manager_and_a_node_work_through_it_and_a_killed_server_fails_no_read,
    the_shipped_pods_follow_objects_and_keep_the_last_good_one_across_a_restart,
    a_stalled_watch_holds_up_no_other_and_a_shutdown_ends_watches_cleanly,
);

fn kubectl_a_controller_manager_and_a_node_work_through_it_and_a_killed_server_fails_no_read(t: &Scope) {
    let tunnel = cloud(t).tunnel();
    let port = fleet::port();
    let own = [format!("--secure-port={port}"), "--endpoint-reconciler-type=none".into()];
    let mut second = Replica::of(&kubernetes("kube-apiserver"), &[&t.cluster().server_flags[..], &own].concat());
    let gateway =
        Gateway::start(&[merge(shipped(t, &[6443, port]), json!({"spec": {"logging": {"mode": "on"}}}))], &[]);
    until("two healthy servers", || gateway.replica.metric("holdfast_gateway_server_healthy") == 2.0);

    let manager = gateway.kubeconfig(t, certified("manager", "/CN=system:kube-controller-manager"));
    let flags = [
        "--controllers=job-controller",
        "--use-service-account-credentials",
        "--secure-port=0",
        &format!("--kubeconfig={}", manager.display()),
    ];
    let _manager = Replica::of(&kubernetes("kube-controller-manager"), &flags.map(String::from));
    let node = rig::prepare(t, t.spec(), &json!({"tunnel": {"servers": [tunnel]}}));
    let identity = certified(&node.name, &format!("/O=system:nodes/CN=system:node:{}", node.name));
    node.write(KUBECONFIG, fs::read(gateway.kubeconfig(t, identity)).unwrap());
    node.sh("iptables -A OUTPUT -p tcp --dport 6443 -j REJECT");
    rig::start(t, &node);

    let kubectl = kubectl_with(&gateway.kubeconfig(t, certified("operator", "/O=system:masters/CN=operator")));
    let run_job = |name: &str| {
        let spec =
            pod(name, "echo done", json!({}), json!({"nodeName": node.name, "restartPolicy": "Never"}))["spec"].take();
        let job = json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": name}, "spec": {"template": {"spec": spec}}});
        let script = format!(
            "echo {} | {kubectl} create -f - >&2; {kubectl} wait --for condition=Complete --timeout 110s job/{name} >&2",
            quote(job.to_string())
        );
        run(&script).checked("a Job");
        await_output(&format!("{kubectl} logs job/{name}"), "done");
    };
    run_job("before");
    t.start(&node, pod("till", "httpd -h /etc; while :; do echo tick; sleep 0.2; done", json!({}), json!({})));
    for websockets in [true, false] {
        let kubectl = format!(
            "env KUBECTL_REMOTE_COMMAND_WEBSOCKETS={websockets} KUBECTL_PORT_FORWARD_WEBSOCKETS={websockets} {kubectl}"
        );
        let kubectl = kubectl.replace("kubectl-cache", &quote(world::folder().join("kubectl-cache")));
        let port = fleet::port();
        assert_eq!(sh(&format!("echo in | {kubectl} exec -i till -- cat")), "in");
        Stream::start(&format!("{kubectl} attach till"), "tick");
        let _forward =
            Stream::start(&format!("{kubectl} port-forward till --address 127.0.0.1 {port}:80"), "Forwarding");
        assert_eq!(sh(&format!("curl -sS 127.0.0.1:{port}/hostname")), "till");
    }
    let log = gateway.replica.log();
    for (user, server) in
        [("system:node:", 6443), ("system:node:", port), ("system:serviceaccount:kube-system:job-controller", port)]
    {
        assert!(
            log.lines().any(
                |it| it.contains(&format!("user=\"{user}")) && it.contains(&format!("server={CLOUD_IP}:{server} "))
            ),
            "{user} {server}"
        );
    }

    under_load(&format!("{ADMIN} {}", gateway.at(&gateway.name, "/api/v1/namespaces/default")), || second.kill());
    assert_eq!(gateway.replica.metric("holdfast_gateway_server_healthy"), 1.0);
    run_job("after");
}

fn the_shipped_pods_follow_objects_and_keep_the_last_good_one_across_a_restart(t: &Scope) {
    let filled = shipped(t, &[6443]);
    let name = format!("{}.example", t.namespace());
    let mut object =
        t.cluster().objects_in(&holdfast_tests::parts::checkout("deploy/gateway/upstream-cluster.yaml")).remove(0);
    (object["metadata"], object["spec"]["servers"]) = (json!({"name": name}), filled["spec"]["servers"].clone());
    object["spec"]["secureServing"]["clientCAData"] = fleet::encoded("ca.crt").into();
    let object = t.api().create(&object);
    await_refusal(t, &object, "Invalid", "Secret holdfast-gateway/holdfast-gateway-serving is missing");
    let files = format!("--cert {name}.crt --key {name}.key");
    run(&format!("{} -n holdfast-gateway create secret tls holdfast-gateway-serving {files}", t.cluster().kubectl()))
        .checked("kubectl");
    let ask = |address: &str| {
        format!(
            "curl -s -o /dev/null -w '%{{http_code}}' {ADMIN} --cacert ca.crt --connect-to ::{address} https://{name}/version"
        )
    };
    let pods =
        Vec::from_iter(rig::pods(t, "gateway").iter().map(|it| format!("{}:9443", text(&it["status"]["podIP"]))));
    pods.iter().for_each(|it| await_output(&ask(it), "200"));
    let shown = t.await_that(&object, "accepted", |it| condition(it, "Accepted")["status"] == "True").to_string();
    assert!(!shown.contains("bearerToken") && !shown.contains("keyData"), "{shown}");

    t.patch(&object, json!({"spec": {"servers": [{"endpoint": "nowhere"}]}}));
    await_refusal(t, &object, "Invalid", "spec.servers[0].endpoint");
    let twin = merge(
        shipped(t, &[6443]),
        json!({"metadata": {"name": t.namespace()}, "spec": {"secureServing": {"serverNames": [name.to_uppercase()]}}}),
    );
    let twin = t.api().create(&twin);
    await_refusal(t, &twin, "Invalid", &format!("is a name of UpstreamCluster {name}"));
    t.delete(&twin);
    let later = Replica::gateway(&[format!("--kubeconfig={}", rig::account_of(t, "gateway").display())]);
    assert_eq!([&pods[0], &later.address].map(|it| run(&ask(it)).stdout), ["200", "200"]);
    t.delete(&object);
    await_output(&format!("{} -k", ask(&pods[0])), "503");
}

fn a_stalled_watch_holds_up_no_other_and_a_shutdown_ends_watches_cleanly(t: &Scope) {
    let mut gateway = Gateway::start(&[shipped(t, &[6443])], &[]);
    let map = t.create(config_map("large", json!({})));
    let watch = gateway.at(&gateway.name, &format!("/api/v1/namespaces/{}/configmaps?watch=1", t.namespace()));
    let start =
        |more: &str| Stream::start(&format!("env -C {} curl -sN {more} {ADMIN} {watch}", quote(world::folder())), "{");
    let stalled = ["--http2", "--http1.1"].map(start);
    let mut lively = start("");
    let mut output = lively.0.stdout.take().unwrap();
    let reader = std::thread::spawn(move || {
        let mut all = String::new();
        output.read_to_string(&mut all).map(|_| all).unwrap()
    });
    (0..30).for_each(|round| t.patch(&map, json!({"data": {"key": format!("{}round-{round}.", "x".repeat(900_000))}})));
    assert_eq!(gateway.call(ADMIN, &path_of(&map)).0, 200);
    assert_eq!(gateway.replica.metric("holdfast_gateway_server_connections"), 1.0);
    drop(stalled);
    gateway.replica.stop();
    assert!(reader.join().unwrap().contains("round-29.") && lively.0.wait().unwrap().success());
}
