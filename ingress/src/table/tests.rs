use std::sync::Arc;

use holdfast_formats::novel::novel_throughout;
use holdfast_kube::{Object, title};
use serde_json::{Value, json};

use super::Tls;
use super::build::{Built, Objects};
use crate::certificates::Secret;
use crate::objects::ingress::Ingress;
use crate::objects::route::IngressRoute;
use crate::objects::{All, Delegation, Service, Slice};
use crate::path;

const NAMESPACES: [&str; 5] = ["edge", "a", "b", "c", "d"];

/// Kubernetes' own kinds get unknown fields, as from a newer API server. That adds none to a custom resource's spec.
fn all<K: Object, T>(objects: impl IntoIterator<Item = Value>, read: fn(K) -> T) -> All<T> {
    let is_built_in = K::group(&()).is_empty() || K::group(&()).ends_with(".k8s.io");
    let objects = objects.into_iter().map(|it| if is_built_in { novel_throughout(it) } else { it });
    let typed = objects.map(|it| serde_json::from_value::<K>(it).unwrap());
    Arc::new(typed.map(|it| (title(&it), Arc::new(read(it)))).collect())
}

fn object(title: &str, spec: Value) -> Value {
    let (namespace, name) = title.split_once('/').unwrap();
    json!({"metadata": {"namespace": namespace, "name": name}, "spec": spec})
}

/// Each namespace has a Service `web`.
fn objects(routes: Vec<Value>) -> Objects {
    let services = NAMESPACES.map(|it| object(&format!("{it}/web"), json!({"ports": [{"name": "http", "port": 80}]})));
    Objects {
        routes: all(routes, IngressRoute::read),
        services: all(services, Service::read),
        class: "own".into(),
        ..Objects::default()
    }
}

fn serve(prefix: &str) -> Value {
    json!({"match": prefix, "services": [{"name": "web", "port": 80}]})
}

fn delegate(prefix: &str, namespace: &str) -> Value {
    json!({"match": prefix, "delegate": {"namespace": namespace, "name": "r"}})
}

fn root(routes: Value) -> Value {
    object("edge/r", json!({"virtualhost": {"fqdn": "www.example"}, "routes": routes}))
}

/// The namespace whose Service takes a request.
fn server<'a>(built: &'a Built, host: &str, path: &str) -> Option<&'a str> {
    let route = built.table.route(built.table.host(host)?.1, path)?;
    built.table.backends[route.targets.first()?.backend].service.split('/').next()
}

#[track_caller]
fn assert_status(built: &Built, title: &str, status: &str, words: &str) {
    let verdict = &built.verdicts[title];
    assert!(verdict.status == status && verdict.description.contains(words), "{words}: {verdict:?}");
}

#[test]
fn each_invalid_root_says_why_and_serves_nothing() {
    let made = rcgen::generate_simple_self_signed(["other.example".into()]).unwrap();
    let secrets = [
        ("edge/good", made.signing_key.serialize_pem()),
        ("a/lent", made.signing_key.serialize_pem()),
        ("edge/bad", "".into()),
    ];
    let secrets = secrets.map(|(title, key)| json!({"metadata": object(title, json!({}))["metadata"], "stringData": {"tls.crt": made.cert.pem(), "tls.key": key}}));
    let build = |change: Value, grantee: &str| {
        let mut own = root(json!([serve("/")]));
        own["spec"].as_object_mut().unwrap().extend(change.as_object().unwrap().clone());
        let secrets = all(secrets.clone(), Secret::read);
        let certificates =
            secrets.iter().filter_map(|(title, it)| Some((title.clone(), it.pair.clone().ok()?))).collect();
        let grant = object("a/d", json!({"delegations": [{"secretName": "lent", "targetNamespaces": [grantee]}]}));
        let other = object("b/r", json!({"virtualhost": {"fqdn": "Other.Example."}, "routes": [serve("/")]}));
        Objects { secrets, certificates, delegations: all([grant], Delegation::read), ..objects(vec![own, other]) }
            .build()
    };
    let host = |fqdn: &str| json!({"virtualhost": {"fqdn": fqdn}});
    let tls = |secret: &str| json!({"virtualhost": {"fqdn": "www.example", "tls": {"secretName": secret}}});
    let second = |route: Value| json!({"routes": [serve("/"), route]});
    let service = |fields: Value| second(json!({"match": "/x", "services": [fields]}));
    let tcp = |proxy: Value| json!({"virtualhost": tls("good")["virtualhost"], "tcpproxy": proxy});
    let web = json!({"name": "web", "port": 80});
    let child = json!({"name": "x"});
    for (change, words) in [
        (host("other.example"), "is also that of b/r"),
        (host(" "), "is blank"),
        (host("*.example"), "wildcard"),
        (tls("none"), "edge/none is missing"),
        (tls("bad"), "edge/bad is malformed"),
        (tls("a/lent"), "not delegated to namespace edge"),
        (second(json!({"match": "/x", "services": [web], "delegate": child})), "route \"/x\": it has both"),
        (tcp(json!({"services": [web], "delegate": child})), "tcpproxy: it has both"),
        (service(json!({"name": "none", "port": 80})), "Service edge/none is missing"),
        (service(json!({"name": "web", "port": 81})), "has no TCP port 81"),
        (tcp(json!({"services": [{"name": "none", "port": 80}]})), "tcpproxy: Service edge/none is missing"),
        (tcp(json!({"services": [{"name": "web", "port": 81}]})), "tcpproxy: Service edge/web has no TCP port"),
        (json!({"tcpproxy": {"services": [web]}}), "needs TLS"),
        (second(delegate("/x", "edge")), "cycle"),
        (tcp(json!({"delegate": {"name": "r"}})), "cycle"),
        (second(json!({"match": "/x", "services": [web, web], "enableWebsockets": true})), "several services"),
        (service(json!({"name": "web", "port": 0})), "port must be"),
        (service(json!({"name": "web", "port": 65536})), "port must be"),
        (service(json!({"name": "web", "port": 80, "weight": -1})), "weight must be"),
        (second(delegate("/x", "b")), "delegates to the root b/r"),
        (service(json!({"name": "web", "port": 80, "validation": {"caSecret": "good"}})), "validation needs"),
        (service(json!({"name": "web", "port": 80, "validation": {"subjectName": "a"}})), "validation needs"),
        (
            service(json!({"name": "web", "port": 80, "validation": {"caSecret": "good", "subjectName": "a"}})),
            "no certificate in ca.crt",
        ),
        (json!({"routes": []}), "no routes"),
        (service(json!({"name": "web", "port": 80, "strategy": "Random"})), "conflicting strategies"),
        (service(json!({"name": "web", "port": 80, "validaton": {}})), "spec.routes[1].services[0].validaton"),
        (second(serve("x")), "not a path"),
    ] {
        let built = build(change, "b");
        assert_status(&built, "edge/r", "invalid", words);
        assert!(built.table.backends.iter().all(|it| it.service != "edge/web"), "{words}");
    }
    assert_status(&build(host("other.example"), "b"), "b/r", "valid", "");
    assert_eq!(build(json!({}), "b").verdicts["edge/r"].description, "valid IngressRoute");
    for grantee in ["edge", "*"] {
        assert_status(&build(tls("a/lent"), grantee), "edge/r", "valid", "Secret a/lent does not cover www.example");
    }
}

#[test]
fn a_delegate_names_its_roots_and_spoils_nobody_else() {
    let child = |namespace: &str, routes: Value| object(&format!("{namespace}/r"), json!({"routes": routes}));
    let routes = vec![
        root(json!([
            serve("/"),
            delegate("/a", "a"),
            delegate("/c", "c"),
            delegate("/gone", "gone"),
            delegate("/x", "x")
        ])),
        child("a", json!([serve("/a"), delegate("/a/b", "b")])),
        child("b", json!([serve("/a/b"), delegate("/a/b", "a")])),
        child("c", json!([serve("/c"), delegate("/cart", "d")])),
        child("d", json!([serve("/cart")])),
        object("edge/second", json!({"virtualhost": {"fqdn": "second.example"}, "routes": [delegate("/z", "a")]})),
        object("x/r", json!({"virtualhost": {"fqdn": "www.example"}, "routes": [delegate("/", "d")]})),
    ];
    let built = Objects { root_namespaces: vec!["edge".into()], ..objects(routes) }.build();
    assert_status(&built, "edge/r", "valid", "");
    assert_status(&built, "a/r", "valid", "under root edge/r; one delegation is not served");
    assert_status(&built, "b/r", "invalid", "cycle: edge/r -> a/r -> b/r -> a/r");
    assert_status(
        &built,
        "c/r",
        "invalid",
        "\"/cart\" is outside the prefix \"/c\" that is delegated to it (from root edge/r)",
    );
    assert_status(&built, "d/r", "orphaned", "no valid root");
    assert_status(&built, "x/r", "invalid", "namespace x is not permitted");
    let servers =
        ["/a", "/ab", "/a/b", "/c", "/cart", "/gone", "/x"].map(|it| server(&built, "www.example", it).unwrap());
    assert_eq!(servers, ["a", "edge", "a", "edge", "edge", "edge", "edge"]);
}

#[test]
fn no_set_of_objects_lets_a_delegate_serve_outside_its_prefix() {
    let mut random = fastrand::Rng::with_seed(1);
    let mut delegated = 0;
    for _ in 0..2000 {
        let pieces = ["/a", "/a", "/a", "/b", "b", "/", "/..", "/%2e%2e", "%2F", "/%61"];
        let path = |random: &mut fastrand::Rng, most| {
            "/".to_owned()
                + &(0..random.usize(..most)).map(|_| pieces[random.usize(..pieces.len())]).collect::<String>()
        };
        let mut routes = || {
            let base = path(&mut random, 2);
            let count = random.usize(1..4);
            let route = |_| {
                let prefix = base.clone() + &path(&mut random, 2)[1..];
                if random.bool() { serve(&prefix) } else { delegate(&prefix, NAMESPACES[random.usize(..5)]) }
            };
            Value::from_iter((0..count).map(route))
        };
        let written = Vec::from_iter(NAMESPACES.map(|it| {
            if it == "edge" { root(routes()) } else { object(&format!("{it}/r"), json!({"routes": routes()})) }
        }));
        let built = objects(written.clone()).build();
        for asked in (0..30).filter_map(|_| Some(path::normal(&path(&mut random, 5))?.into_owned())) {
            // Those to whom a chain of delegations leads, each of a prefix whose segments begin the path.
            let mut entitled = vec!["edge"];
            for _ in NAMESPACES {
                for parent in
                    entitled.clone().iter().map(|it| &written[NAMESPACES.iter().position(|own| own == it).unwrap()])
                {
                    for route in parent["spec"]["routes"].as_array().unwrap() {
                        let prefix = path::normal(route["match"].as_str().unwrap());
                        let leads = prefix.is_some_and(|it| {
                            format!("{asked}/").starts_with(&format!("{}/", it.trim_end_matches('/')))
                        });
                        entitled.extend(
                            route["delegate"]["namespace"].as_str().filter(|it| leads && !entitled.contains(it)),
                        );
                    }
                }
            }
            let Some(server) = server(&built, "www.example", &asked) else { continue };
            assert!(entitled.contains(&server), "{server} serves {asked} of {}", json!(written));
            delegated += usize::from(server != "edge");
        }
    }
    assert!(delegated > 1000, "{delegated}");
}

#[test]
fn the_designs_spellings_and_defaults_are_taken() {
    let weighed = |weights: Value| {
        Value::from_iter(weights.as_array().unwrap().iter().map(|it| json!({"name": "web", "port": 80, "weight": it})))
    };
    let mut own = root(json!([
        {"match": "/a", "service": weighed(json!([20, 60, null])), "timeoutPolicy": {"request": "1m1.5s"}, "retryPolicy": {}},
        {"match": "/b", "services": weighed(json!([0, null])), "timeoutPolicy": {"request": "infinity"}},
        serve("/c"),
    ]));
    (own["spec"]["strategy"], own["spec"]["healthCheck"]) = ("Cookie".into(), json!({"path": "/up"}));
    let table = objects(vec![own]).build().table;
    let read = |it: &super::Route| {
        (Vec::from_iter(it.targets.iter().map(|it| it.weight)), it.timeout.map(|it| it.as_millis()), it.retries)
    };
    let expected = [(vec![20, 60], Some(61_500), 1), (vec![1, 1], None, 0), (vec![1], Some(15_000), 0)];
    assert_eq!(Vec::from_iter(table.hosts["www.example"].routes.iter().map(read)), expected);
    let [backend] = &table.backends[..] else { panic!() };
    assert_eq!(
        (backend.strategy, backend.link.health.as_ref().unwrap().interval_seconds),
        (super::Strategy::Cookie, 10)
    );
}

/// Made on a day of one month, with one rule that leads to its namespace's Service.
fn ingress(day: u8, namespace: &str, host: &str, path: &str) -> Value {
    let backend = json!({"service": {"name": "web", "port": {"name": "http"}}});
    let rules = json!([{"host": host, "http": {"paths": [{"path": path, "pathType": "Prefix", "backend": backend}]}}]);
    made_on(day, object(&format!("{namespace}/{day}"), json!({"ingressClassName": "own", "rules": rules})))
}

fn made_on(day: u8, object: Value) -> Value {
    with(object, "/metadata", "creationTimestamp", format!("2026-01-{day:02}T00:00:00Z").into())
}

fn with(mut object: Value, place: &str, field: &str, value: Value) -> Value {
    object.pointer_mut(place).unwrap()[field] = value;
    object
}

fn sharing(namespaces: &str, object: Value) -> Value {
    with(object, "/metadata", "annotations", json!({"holdfast.local/share-hosts": namespaces}))
}

fn with_ingresses(ingresses: impl IntoIterator<Item = Value>) -> Objects {
    Objects { ingresses: all(ingresses, Ingress::read), ..objects(Vec::new()) }
}

#[track_caller]
fn assert_servers(built: &Built, expected: &[(&str, Option<&str>)]) {
    for (url, expected) in expected {
        let (host, path) = url.split_at(url.find('/').unwrap());
        assert_eq!(server(built, host, path), *expected, "{url}");
    }
}

#[test]
fn a_host_is_its_oldest_claimants_unless_that_one_shares_it() {
    let exact = |it| with(it, "/spec/rules/0/http/paths/0", "pathType", "Exact".into());
    let built = with_ingresses([
        with(ingress(1, "c", "shop.example", "/"), "/spec", "ingressClassName", "other".into()),
        sharing(" b, edge", ingress(2, "a", "shop.example", "/cart/")),
        exact(ingress(3, "b", "shop.example", "/cart")),
        sharing("*", ingress(4, "c", "shop.example", "/cart/login")),
        sharing("b", ingress(5, "c", "*.example", "/")),
        ingress(6, "d", "taken.example", "/"),
        ingress(7, "b", "lent.example", "/"),
        ingress(8, "d", "", "/"),
    ])
    .build();
    let expected = [
        ("shop.example/cart", Some("b")),
        ("shop.example/cart/login", Some("a")),
        ("shop.example/carts", None),
        ("taken.example/", Some("c")),
        ("lent.example/", Some("b")),
        ("a.b.example/", Some("d")),
    ];
    assert_servers(&built, &expected);
    let notes = Vec::from_iter(built.notes.iter().map(|it| format!("{}: {}", it.0, it.1.split(',').next().unwrap())));
    assert_eq!(
        notes,
        ["Ingress c/4: host shop.example belongs to namespace a", "Ingress d/6: host *.example belongs to namespace c"]
    );
}

#[test]
fn neither_kind_takes_a_host_from_an_older_claimant_of_either() {
    let root_of = |day, title: &str, routes| {
        made_on(day, object(title, json!({"virtualhost": {"fqdn": "www.example"}, "routes": routes})))
    };
    let build = |routes, ingresses: &[Value]| {
        Objects { ingresses: all(ingresses.to_vec(), Ingress::read), ..objects(routes) }.build()
    };
    let owner = root_of(2, "b/r", json!([serve("/")]));
    let stranger = root_of(3, "a/r", json!([]));
    let built =
        build(vec![owner.clone(), stranger, root_of(4, "b/a", json!([]))], &[ingress(5, "a", "www.example", "/x")]);
    assert_servers(&built, &[("www.example/x", Some("b"))]);
    assert_status(&built, "a/r", "invalid", "is also that of b/r, which came first");
    assert_status(&built, "b/a", "invalid", "is also that of b/r, which came first");

    let built = build(vec![owner], &[sharing("*", ingress(1, "c", "www.example", "/"))]);
    assert_servers(&built, &[("www.example/", Some("c"))]);
    assert_status(&built, "b/r", "invalid", "host www.example belongs to namespace c");
}

#[test]
fn an_old_object_that_is_edited_takes_no_host() {
    let owner = ingress(2, "b", "shop.example", "/");
    let before = with_ingresses([ingress(1, "a", "own.test", "/"), owner.clone()]).build();
    for host in ["shop.example", "*.example"] {
        let edited = with_ingresses([ingress(1, "a", host, "/login"), owner.clone()]);
        let after = Objects { earlier_claims: before.table.claims.clone(), ..edited }.build();
        assert_servers(&after, &[("shop.example/login", Some("b"))]);
    }
}

#[test]
fn root_namespaces_bind_ingresses_too() {
    let all = [
        ingress(1, "a", "shop.example", "/a"),
        ingress(2, "a", "", "/"),
        sharing("b", ingress(3, "edge", "shop.example", "/")),
        ingress(4, "b", "shop.example", "/b"),
    ];
    let built = Objects { root_namespaces: vec!["edge".into()], ..with_ingresses(all) }.build();
    assert_servers(
        &built,
        &[("shop.example/a", Some("edge")), ("shop.example/b", Some("b")), ("other.example/", None)],
    );
}

#[test]
fn certificates_and_rules_for_any_host_are_matched_apart_from_a_hosts_routes() {
    let made = rcgen::generate_simple_self_signed(["*.site.test".into()]).unwrap();
    let data = json!({"tls.crt": made.cert.pem(), "tls.key": made.signing_key.serialize_pem()});
    let pair = Secret::read(serde_json::from_value(json!({"stringData": data})).unwrap()).pair.unwrap();
    let tls = |hosts: &[&str], it| with(it, "/spec", "tls", json!([{"hosts": hosts, "secretName": "tls"}]));
    let rest = json!({"service": {"name": "rest", "port": {"number": 80}}});
    let objects = with_ingresses([
        tls(&["*.site.test"], with(ingress(1, "a", "shop.site.test", "/shop"), "/spec", "defaultBackend", rest)),
        ingress(2, "a", "", "/health"),
        tls(&["*.site.test"], ingress(3, "b", "b.site.test", "/b")),
        ingress(4, "c", "c.site.test", "/"),
        tls(&["one.wide.test"], ingress(5, "d", "*.wide.test", "/")),
        tls(&["two.wide.test", "c.site.test"], ingress(6, "b", "b.test", "/")),
        tls(&[], ingress(7, "d", "unnamed.test", "/")),
    ]);
    let services = ["a/web", "a/rest", "b/web", "c/web", "d/web"]
        .map(|it| object(it, json!({"ports": [{"name": "http", "port": 80}]})));
    let certificates = ["a/tls", "b/tls", "d/tls"].map(|it| (it.into(), pair.clone())).into();
    let table = Objects { certificates, services: all(services, Service::read), ..objects }.build().table;
    for (name, path, service, secret) in [
        ("shop.site.test", "/shop", Some("a/web"), Some("a/tls")),
        ("shop.site.test", "/health", Some("a/web"), Some("a/tls")),
        ("shop.site.test", "/other", Some("a/rest"), Some("a/tls")),
        ("new.site.test", "/health", Some("a/web"), Some("a/tls")),
        ("elsewhere.test", "/", Some("a/rest"), None),
        ("b.site.test", "/b", Some("b/web"), Some("b/tls")),
        ("b.site.test", "/health", None, Some("b/tls")),
        ("c.site.test", "/", Some("c/web"), None),
        ("one.wide.test", "/", Some("d/web"), Some("d/tls")),
        ("two.wide.test", "/", Some("d/web"), None),
        ("unnamed.test", "/", Some("d/web"), Some("d/tls")),
    ] {
        let host = table.host(name).unwrap().1;
        let served = table.route(host, path).map(|it| &*table.backends[it.targets[0].backend].service);
        let expected = secret.map(|it| Tls::Terminated { secret: it.into(), only_newest: false });
        assert_eq!((served, &host.tls), (service, &expected), "{name}{path}");
    }
}

#[test]
fn endpoints_that_are_ending_serve_only_where_none_is_ready() {
    let endpoint = |last: u8, ready: bool, serving: bool| json!({"addresses": [format!("10.0.0.{last}")], "conditions": {"ready": ready, "serving": serving}});
    let used = |endpoints: &[Value]| {
        let metadata = json!({"namespace": "edge", "labels": {"kubernetes.io/service-name": "web"}});
        let slice = json!({"metadata": metadata, "ports": [{"name": "http", "port": 8080}], "endpoints": endpoints});
        let table =
            Objects { slices: all([slice], Slice::read), ..objects(vec![root(json!([serve("/")]))]) }.build().table;
        format!("{:?}", table.backends[0].endpoints)
    };
    let all = [endpoint(1, true, true), endpoint(2, false, true), endpoint(3, false, false)];
    assert_eq!([0, 1, 2].map(|it| used(&all[it..])), ["[10.0.0.1:8080]", "[10.0.0.2:8080]", "[]"]);
}
