//! Balancing, limits and changes, with backends that fail on request.

use super::*;
use crate::stream::Stream;

suite!(; holdfast_only:
    requests_take_turns_among_healthy_servers_and_only_a_read_is_sent_again,
    changes_drop_no_request_and_a_bad_one_leaves_the_last_good,
    lists_are_throttled_while_leases_pass_and_replicas_share_a_limit,
);

fn before(t: &Scope, echoes: &[Echo], policies: Value) -> Value {
    let servers = Vec::from_iter(echoes.iter().map(|it| json!({"endpoint": endpoint(it)})));
    merge(shipped(t, &[]), json!({"spec": {"servers": servers, "dispatchPolicies": policies}}))
}

fn requests_take_turns_among_healthy_servers_and_only_a_read_is_sent_again(t: &Scope) {
    let echoes = [(); 2].map(|()| Echo::start());
    let nodes = json!({"upsteamSubset": [endpoint(&echoes[1])], "rules": [{"verbs": ["list"], "apiGroups": [""], "resources": ["nodes"]}]});
    let mut cluster =
        before(t, &echoes, json!([nodes, {"rules": [{"verbs": ["*"], "apiGroups": ["*"], "resources": ["*"]}]}]));
    let gateway = Gateway::start(std::slice::from_ref(&cluster), &[]);
    let await_healthy =
        |count| until("the servers' health", || gateway.replica.metric("holdfast_gateway_server_healthy") == count);
    let shares = |path: &str| {
        run(&format!("curl -s {}'?[1-10]'", gateway.at(&gateway.name, path)));
        echoes.each_ref().map(|it| it.take().len())
    };
    await_healthy(2.0);
    assert_eq!([shares("/api/v1/pods"), shares("/api/v1/nodes")], [[5, 5], [0, 10]]);
    assert_eq!(gateway.call("", "/version").0, 500);

    for (arguments, statuses, sent) in [("", [200, 200], 3), ("-d x", [200, 502], 2)] {
        echoes[0].script(&[Act::HangUp]);
        let mut answers = [(); 2].map(|()| gateway.call(arguments, "/api/v1/pods").0);
        answers.sort();
        assert_eq!((answers, echoes.iter().map(|it| it.take().len()).sum()), (statuses, sent));
    }

    echoes[1].set_health(500);
    await_healthy(1.0);
    assert_eq!(shares("/api/v1/pods"), [10, 0]);
    let (status, refusal) = gateway.call("", "/api/v1/nodes");
    assert_eq!((status, &refusal["details"]["retryAfterSeconds"]), (503, &json!(60)));
    echoes[1].set_health(200);
    await_healthy(2.0);

    // A server that is disabled finishes what it has.
    echoes[1].script(&[Act::Wait(4)]);
    std::thread::scope(|threads| {
        let slow = threads.spawn(|| gateway.call("", "/api/v1/nodes").0);
        until("the slow request", || !echoes[1].take().is_empty());
        cluster["spec"]["servers"][1]["disabled"] = true.into();
        gateway.change(&cluster);
        assert_eq!((shares("/api/v1/pods"), slow.join().unwrap()), ([10, 0], 200));
    });
}

fn changes_drop_no_request_and_a_bad_one_leaves_the_last_good(t: &Scope) {
    let renewed = || merge(shipped(t, &[6443]), json!({"spec": {"dispatchPolicies": [{"rules": everything()}]}}));
    let gateway = Gateway::start(&[renewed()], &[]);
    let shown = || {
        run(&format!(
            "openssl s_client -connect {} -servername {} | openssl x509",
            gateway.replica.address, gateway.name
        ))
        .stdout
    };
    under_load(&format!("{ADMIN} {}", gateway.at(&gateway.name, "/api/v1/namespaces/default")), || {
        for round in 1..=3 {
            // A change of the client's settings makes all connections anew.
            gateway.change(&merge(renewed(), json!({"spec": {"clientConfig": {"burst": round}}})));
            assert_eq!(shown(), fs::read_to_string(world::folder().join(format!("{}.crt", gateway.name))).unwrap());
        }
        let bad = merge(
            renewed(),
            json!({"spec": {"dispatchPolicies": [{"rules": everything(), "flowControlSchemaName": "none"}]}}),
        );
        for (content, cause) in
            [(bad.to_string(), "spec.dispatchPolicies[0].flowControlSchemaName"), ("a: [".into(), "line 1")]
        {
            fs::write(&gateway.file, content).unwrap();
            until(cause, || gateway.replica.log().contains(cause));
        }
    });
    assert_eq!(gateway.replica.metric("holdfast_gateway_refused_configurations"), 1.0);
    let start = run(&format!(
        "{} gateway --config {} --listen 127.0.0.1:0",
        quote(fleet::program("cloud")),
        quote(&gateway.file)
    ));
    assert!(start.code == Some(1) && start.stderr.contains("line 1"), "{start:?}");

    // A change of the callers' authority holds for connections that are open.
    let path = "/api/v1/namespaces/default";
    let script = format!(
        "env -C {} curl -sN --rate 5/s -o /dev/null -w '%{{stderr}}%{{http_code}} %{{num_connects}}\\n' {ADMIN} {}'?[1-999]' 2>&1",
        quote(world::folder()),
        gateway.at(&gateway.name, path)
    );
    let mut open = Stream::start(&script, "200 1");
    gateway.change(&merge(renewed(), json!({"spec": {"secureServing": {"clientCAData": null}}})));
    assert!(
        std::io::BufRead::lines(std::io::BufReader::new(open.0.stdout.as_mut().unwrap()))
            .any(|it| it.unwrap() == "401 0")
    );
    gateway.change(&merge(
        renewed(),
        json!({"metadata": {"annotations": {"proxy.kubegateway.io/feature-gates": "DenyAllRequests=true"}}}),
    ));
    assert_eq!(gateway.call(ADMIN, path).0, 429);
}

fn lists_are_throttled_while_leases_pass_and_replicas_share_a_limit(t: &Scope) {
    let echo = Echo::start();
    let mut cluster = merge(shipped(t, &[]), json!({"spec": {"servers": [{"endpoint": endpoint(&echo)}]}}));
    let gateway = Gateway::start(std::slice::from_ref(&cluster), &[]);
    let head = |path: &str| {
        run(&format!(
            "curl -so /dev/null -w '%{{http_code}} %header{{retry-after}}' {}",
            gateway.at(&gateway.name, path)
        ))
        .stdout
    };
    echo.script(&[Act::Wait(600); 4]);
    let list = format!("env -C {} curl -sv {} 2>&1", quote(world::folder()), gateway.at(&gateway.name, "/api/v1/pods"));
    let lists = [(); 4].map(|()| Stream::start(&list, "> GET"));
    let mut seen = 0;
    until("four lists", || {
        seen += echo.take().len();
        seen == 4
    });
    assert_eq!([head("/api/v1/pods"), head("/api/v1/events")], ["429 1", "429 "]);
    assert_eq!(gateway.call("-X PUT -d x", "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases/a").0, 200);
    drop(lists);
    until("their places to be free", || head("/api/v1/pods") == "200 ");

    // The shipped role, in a namespace where no other replica has a Lease.
    let kubectl = rig::kubectl(t);
    let own = t.namespace();
    let rules =
        t.api().get("/apis/rbac.authorization.k8s.io/v1/namespaces/holdfast-gateway/roles/holdfast-gateway")["rules"]
            .take();
    t.create(json!({"apiVersion": "rbac.authorization.k8s.io/v1", "kind": "Role", "metadata": {"name": "own"}, "rules": rules}));
    let token = sh(&format!(
        "{kubectl} create rolebinding own --role own --serviceaccount {own}:default >&2; {kubectl} create token default"
    ));
    let flags = [format!("--kubeconfig={}", rig::kubeconfig(t, json!({}), json!({"token": token}), own).display())];
    let bucket = |burst: u32| json!({"qps": 0.000_01, "burst": burst});
    cluster["spec"]["flowControl"]["flowControlSchemas"][1] = json!({"name": "lists", "strategy": "globalAllocate", "tokenBucket": bucket(3), "globalTokenBucket": bucket(10)});
    let [mut first, second, alone] =
        [&flags[..], &flags, &[]].map(|it| Gateway::start(std::slice::from_ref(&cluster), it));
    let admitted = |gateway: &Gateway, replicas: f64| {
        until("the replicas' count", || gateway.replica.metric("holdfast_gateway_replicas") == replicas);
        (0..12).filter(|_| gateway.call("", "/api/v1/pods").0 == 200).count()
    };
    assert_eq!([admitted(&first, 2.0), admitted(&alone, 0.0)], [5, 3]);
    first.replica.kill();
    assert_eq!(admitted(&second, 1.0), 10);
}
