//! What a route does to a request, and what is refused.

use std::collections::BTreeSet;
use std::io::{Read, Write};
use std::net::TcpStream;

use super::*;

suite!(; holdfast_only:
    statuses_and_gauges_follow_delegation_and_paths_cannot_leave_it,
    a_stranger_adds_no_path_to_a_host_until_its_owner_shares_it,
    timeouts_retries_and_websockets_are_the_routes_own,
    endpoints_are_chosen_by_strategy_health_and_site,
    bad_framing_large_heads_and_slow_clients_are_refused_and_forwarding_headers_replaced,
);

/// Sends the bytes, and returns all that comes until the connection ends.
fn exchange(ingress: &Ingress, sent: &str) -> String {
    let mut stream = TcpStream::connect(&ingress.replica.address).unwrap();
    let mut answer = Vec::new();
    stream.set_read_timeout(Some(holdfast_tests::shell::PATIENCE)).unwrap();
    let _ = stream.write_all(sent.as_bytes());
    let end = stream.read_to_end(&mut answer);
    assert!(!end.is_err_and(|it| it.kind() == std::io::ErrorKind::WouldBlock), "the connection stays open");
    String::from_utf8(answer).unwrap()
}

fn statuses_and_gauges_follow_delegation_and_paths_cannot_leave_it(t: &Scope) {
    rig::cloud(t);
    let own = t.namespace();
    let team = Scope::default();
    let [home, shop] = [(); 2].map(|()| Echo::start());
    let ingress = Ingress::start(t, &[&format!("--root-namespaces={own}"), "--no-ingress"]);
    backend(t, "web", json!({}), &[(home.port, "a")]);
    backend(&team, "web", json!({}), &[(shop.port, "a")]);
    let child = team.create(route_object(
        own,
        "shop",
        json!({"routes": [merge(to("/shop", "web"), json!({"prefixRewrite": "/"}))]}),
    ));
    await_verdict(t, &child, "orphaned", "no valid root");
    let www = root(
        t,
        "www",
        json!({"routes": [to("/", "web"), {"match": "/shop", "delegate": {"name": "shop", "namespace": team.namespace()}}]}),
    );
    await_verdict(t, &child, "valid", &format!("under root {own}/www"));
    let usurper = team.create(route_object(
        own,
        "usurper",
        json!({"virtualhost": {"fqdn": "www.example"}, "routes": [to("/", "web")]}),
    ));
    await_verdict(t, &usurper, "invalid", "is not permitted");
    for (path, echo, seen) in [
        ("/shop/cart?a=/../b", &shop, "/cart?a=/../b"),
        ("/shopping", &home, "/shopping"),
        ("/a//b/%7Ec", &home, "/a//b/%7Ec"),
        ("/shop/a//b", &shop, "/a//b"),
        ("//shop/cart", &shop, "/cart"),
        ("/shop/%2e%2e//admin", &home, "/admin"),
    ] {
        let answer = ingress.await_status(&format!("http://WWW.example.:81{path}"), 200);
        assert_eq!((&answer["port"], text(&answer["line"])), (&json!(echo.port), &*format!("GET {seen} HTTP/1.1")));
    }
    assert_eq!(
        ["www.example/shop/..%2fadmin", "other.example"].map(|it| ingress.call("", &format!("http://{it}")).0),
        [400, 404]
    );
    let gauge = |name: &str, labels: &str| {
        ingress.replica.metric(&format!("contour_ingressroute_{name}{{namespace=\"{}\"{labels}", team.namespace()))
    };
    let vhost = ",vhost=\"www.example\"";
    assert_eq!(
        [
            gauge("total", ""),
            gauge("root_total", ""),
            gauge("valid_total", vhost),
            gauge("invalid_total", vhost),
            gauge("orphaned_total", "")
        ],
        [2.0, 1.0, 1.0, 1.0, 0.0]
    );
    assert_eq!(ingress.replica.metric("holdfast_ingress_requests_total{code=\"2xx\",host=\"www.example\"}"), 6.0);

    team.patch(&child, json!({"spec": {"routes": [to("/shop", "web"), to("/admin", "web")]}}));
    await_verdict(t, &child, "invalid", "outside the prefix");
    until("the root to take its paths", || ingress.call("", "http://www.example/shop").1["port"] == home.port);
    let twin = root(t, "www-twin", json!({"virtualhost": {"fqdn": "www.example"}, "routes": [to("/", "web")]}));
    await_verdict(t, &twin, "invalid", &format!("also that of {own}/www,"));
    await_verdict(t, &www, "valid", "valid IngressRoute");

    let spec = json!({"ingressClassName": own, "defaultBackend": {"service": {"name": "web", "port": {"number": 80}}}});
    t.create(
        json!({"apiVersion": "networking.k8s.io/v1", "kind": "Ingress", "metadata": {"name": "any"}, "spec": spec}),
    );
    Ingress::start(t, &[&format!("--root-namespaces={own}")]).await_status("http://other.example/", 200);
    assert_eq!(ingress.call("", "http://other.example/").0, 404);
}

fn a_stranger_adds_no_path_to_a_host_until_its_owner_shares_it(t: &Scope) {
    let mut ingress = Ingress::start(t, &[]);
    let team = Scope::default();
    let [home, login] = [(); 2].map(|()| Echo::start());
    backend(t, "web", json!({}), &[(home.port, "a")]);
    backend(&team, "web", json!({}), &[(login.port, "a")]);
    let older = team.create(ingress_object(t.namespace(), "team.example", "/login"));
    let owner = t.create(ingress_object(t.namespace(), "shop.example", "/"));
    ingress.await_status("http://shop.example/", 200);

    ingress.replica.stop();
    team.patch(&older, ingress_object(t.namespace(), "shop.example", "/login"));
    let root = team.create(route_object(t.namespace(), "root", json!({"virtualhost": {"fqdn": "shop.example"}})));
    ingress.replica.revive();
    await_verdict(t, &root, "invalid", &format!("belongs to namespace {}", t.namespace()));
    assert_eq!(ingress.call("", "http://shop.example/login").1["port"], home.port);

    t.patch(&owner, json!({"metadata": {"annotations": {"holdfast.local/share-hosts": team.namespace()}}}));
    until("the shared path", || ingress.call("", "http://shop.example/login").1["port"] == login.port);
}

fn timeouts_retries_and_websockets_are_the_routes_own(t: &Scope) {
    let mut ingress = Ingress::start(t, &[]);
    let echo = Echo::start();
    backend(t, "web", json!({}), &[(echo.port, "a")]);
    backend(t, "half", json!({}), &[(echo.port, "a"), (fleet::port(), "a")]);
    let with = |prefix, fields| merge(to(prefix, "web"), fields);
    let routes = [
        to("/", "web"),
        to("/half", "half"),
        with("/quick", json!({"timeoutPolicy": {"request": "1s"}})),
        with("/again", json!({"retryPolicy": {"count": 2, "perTryTimeout": "4s"}})),
        with("/socket", json!({"enableWebsockets": true})),
    ];
    root(t, "www", json!({"routes": routes}));
    ingress.await_status("http://www.example/half", 200);
    for (path, arguments, acts, status, tries) in [
        ("/", "", &[Act::Answer(503)][..], 503, 1),
        ("/", "", &[Act::HangUp], 200, 2),
        ("/", "-d sale", &[Act::HangUp], 502, 1),
        ("/half", "-d sale", &[], 200, 1),
        ("/half", "-d sale", &[], 200, 1),
        ("/quick", "", &[Act::Wait(60)], 504, 1),
        ("/again", "-d sale", &[Act::Answer(500), Act::Wait(60)], 200, 3),
        ("/again", "", &[Act::Answer(500); 4], 500, 3),
    ] {
        echo.take();
        echo.script(acts);
        let answered = ingress.call(arguments, &format!("http://www.example{path}")).0;
        let sent = echo.take();
        assert_eq!((answered, sent.len()), (status, tries), "{path} {arguments}");
        assert!(sent.iter().all(|it| it["body"] == arguments.trim_start_matches("-d ")));
    }
    let upgrade = "-H 'Connection: Upgrade' -H 'Upgrade: websocket'";
    assert_eq!(ingress.call(upgrade, "http://www.example/").0, 403);
    let mut socket = TcpStream::connect(&ingress.replica.address).unwrap();
    socket
        .write_all(
            b"GET /socket HTTP/1.1\r\nHost: www.example\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\nping",
        )
        .unwrap();
    let mut heard = Vec::new();
    while !heard.ends_with(b"\r\n\r\nping") {
        heard.push(0);
        socket.read_exact(heard.last_chunk_mut::<1>().unwrap()).unwrap();
    }
    assert!(heard.starts_with(b"HTTP/1.1 101"));
    drop(socket);

    // A shutdown waits for what is under way.
    echo.take();
    echo.script(&[Act::Wait(4)]);
    let script = format!("curl -sf {}", ingress.at("http://www.example/"));
    let slow = std::thread::spawn(move || run(&script).code);
    until("the slow request", || !echo.take().is_empty());
    ingress.replica.stop();
    assert_eq!(slow.join().unwrap(), Some(0));
}

fn endpoints_are_chosen_by_strategy_health_and_site(t: &Scope) {
    rig::cloud(t);
    let own = t.namespace();
    let echoes = [(); 3].map(|()| Echo::start());
    let nodes = [("0", "a"), ("1", "a"), ("2", "b")].map(|(name, site)| rig::imagined(t, name, json!({own: site})));
    let endpoints = [0, 1, 2].map(|it| (echoes[it].port, text(&nodes[it]["metadata"]["name"])));
    let ingress = Ingress::start(t, &[&format!("--node-name={own}-0")]);
    for name in ["RoundRobin", "Random", "Cookie", "WeightedLeastRequest"] {
        backend(t, &name.to_lowercase(), json!({}), &endpoints);
        let service = json!({"name": name.to_lowercase(), "port": 80, "strategy": name});
        root(
            t,
            &name.to_lowercase(),
            json!({"routes": [{"match": "/", "services": [service], "timeoutPolicy": {"request": "infinity"}}]}),
        );
    }
    backend(t, "near", json!({"metadata": {"annotations": {"topologyKeys": json!([own]).to_string()}}}), &endpoints);
    let check = json!({"path": "/healthz", "intervalSeconds": 1, "timeoutSeconds": 30});
    root(t, "near", json!({"routes": [to("/", "near")], "healthCheck": check}));
    let shares = |host: &str, arguments: &str| {
        echoes.iter().for_each(|it| drop(it.take()));
        run(&format!("curl -s {arguments} {}'?[1-90]'", ingress.at(&format!("http://{host}.example/"))));
        echoes.each_ref().map(|it| it.take().len())
    };
    until("only the site's endpoints", || shares("near", "") == [45, 45, 0]);
    until("every endpoint in turn", || shares("roundrobin", "") == [30; 3]);
    assert!(shares("random", "").iter().all(|it| *it > 0));
    let sessions = BTreeSet::from_iter((0..30).map(|_| shares("cookie", "-b ''")));
    assert!(sessions.len() > 1 && sessions.iter().all(|it| it.contains(&90)), "{sessions:?}");

    echoes[0].script(&[Act::Wait(600)]);
    let busy = format!(
        "env -C {} curl -sv {}'?[1-999]' -o /dev/null 2>&1",
        quote(world::folder()),
        ingress.at("http://weightedleastrequest.example/")
    );
    let _busy = crate::stream::Stream::start(&busy, "> GET");
    until("a request that hangs", || !echoes[0].take().is_empty());
    assert_eq!(shares("weightedleastrequest", "")[0], 0);

    echoes[1].set_health(503);
    until("an unhealthy endpoint to be left out", || shares("near", "") == [90, 0, 0]);
    t.patch(&nodes[2], json!({"metadata": {"labels": {own: "a"}}}));
    echoes[1].set_health(200);
    until("a node that joins the site", || shares("near", "") == [30; 3]);
}

fn bad_framing_large_heads_and_slow_clients_are_refused_and_forwarding_headers_replaced(t: &Scope) {
    let ingress = Ingress::start(t, &["--trusted-proxies=127.0.0.0/8"]);
    let echo = Echo::start();
    backend(t, "web", json!({}), &[(echo.port, "a")]);
    root(t, "www", json!({"routes": [to("/", "web")]}));
    ingress.await_status("http://www.example/", 200);
    echo.take();
    let length = "Content-Length: 5";
    let chunked = "Transfer-Encoding: chunked";
    for (fields, status) in [
        (format!("{length}\r\n{chunked}"), 400),
        (format!("{chunked}\r\n{length}"), 400),
        (format!("{length}\r\nContent-Length: 6"), 400),
        ("Content-Length: +5".into(), 400),
        ("Transfer-Encoding: gzip, chunked".into(), 400),
        ("Transfer-Encoding : chunked".into(), 400),
        ("Host: other.example".into(), 400),
        (format!("X-Large: {}", "x".repeat(33 << 10)), 431),
        (["X-Many: x"; 101].join("\r\n"), 431),
    ] {
        let answer = exchange(&ingress, &format!("POST / HTTP/1.1\r\nHost: www.example\r\n{fields}\r\n\r\n0\r\n\r\n"));
        assert!(answer.starts_with(&format!("HTTP/1.1 {status}")), "{fields:.80}: {answer}");
    }
    assert_eq!(
        (exchange(&ingress, "GET / HTTP/1.1\r\nHost: www.example\r\nX-Slow"), echo.take()),
        (String::new(), vec![])
    );

    let claims = [
        "X-Forwarded-For: 192.0.2.1",
        "X-Forwarded-Proto: https",
        "X-Forwarded-Host: a",
        "Forwarded: for=a",
        "X_Real_IP: a",
        "Cookie: a=1",
        "Cookie: b=2",
    ];
    let sent = |more: &str| {
        let mut headers =
            ingress.call(&(claims.map(|it| format!("-H '{it}' ")).concat() + more), "http://www.example/").1["headers"]
                .take();
        headers.as_object_mut().unwrap().retain(|name, _| name != "accept" && name != "user-agent");
        headers
    };
    let replaced =
        json!({"host": "www.example", "cookie": "a=1; b=2", "x-forwarded-for": CLOUD_IP, "x-forwarded-proto": "http"});
    assert_eq!([sent(""), sent("--http2-prior-knowledge")], [replaced.clone(), replaced]);
    let trusted = sent("--interface 127.0.0.1");
    assert_eq!([&trusted["x-forwarded-for"], &trusted["x-forwarded-proto"]], ["192.0.2.1, 127.0.0.1", "https"]);
}
