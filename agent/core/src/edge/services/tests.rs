use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use super::route::{Action, Place, Route, Source, health_check, routes};
use super::settings::{Services, Share};
use super::sighting::{Heard, Sighting, Sightings};
use super::table::{Edit, Item, Table};
use crate::edge::zone::{ServiceName, Zone, read_service, read_slice};

const POD: &str = "10.1.0.200";
const HOST: &str = "192.0.2.1";
const STRANGER: &str = "198.51.100.9";

fn place() -> Place {
    let node_port_addresses = [HOST.parse().unwrap()].into();
    Place {
        node: "here".into(),
        zone: "east".into(),
        node_port_addresses,
        pod_ranges: vec!["10.1.0.0/16".parse().unwrap()],
        lacks_ipv6: false,
    }
}

fn name(name: &str) -> ServiceName {
    ("shop".into(), name.into())
}

/// Each endpoint is a word: the last part of its address, and letters. It is `h`ere, `u`nready, `t`erminating, or
/// hinted for this `n`ode, this `z`one or an`o`ther.
fn put(zone: &mut Zone, service: &str, fields: &Value, endpoints: &str) {
    let mut spec = json!({"clusterIPs": ["10.0.0.1"], "ports": [{"port": 80, "nodePort": 30080}]});
    spec.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    let ingress = json!([{"ip": "203.0.113.1"}, {"ip": "203.0.113.2", "ipMode": "Proxy"}, {"hostname": "shop.test"}]);
    let metadata = json!({"namespace": "shop", "name": service, "labels": {"kubernetes.io/service-name": service}});
    let endpoint = |word: &str| {
        let has = |letter| word.contains(letter);
        let hint = |letter, name| json!(Vec::from_iter(has(letter).then(|| json!({"name": name}))));
        let zones = if has('o') { hint('o', "west") } else { hint('z', "east") };
        json!({
            "addresses": [format!("10.1.0.{}", word.trim_end_matches(char::is_alphabetic))],
            "nodeName": if has('h') { "here" } else { "there" },
            "conditions": {"ready": !has('u') && !has('t'), "serving": !has('u'), "terminating": has('t')},
            "hints": {"forNodes": if has('o') { hint('o', "there") } else { hint('n', "here") }, "forZones": zones},
        })
    };
    let ports = json!([{"port": 8080, "protocol": spec["ports"][0]["protocol"]}, {"name": "other", "port": 9}]);
    let endpoints = Vec::from_iter(endpoints.split_whitespace().map(endpoint));
    let (owner, slice_name, slice) = read_slice(json!({"metadata": metadata, "ports": ports, "endpoints": endpoints}));
    zone.put_slice(owner, slice_name, Some(slice));
    let (name, service) =
        read_service(json!({"metadata": metadata, "spec": spec, "status": {"loadBalancer": {"ingress": ingress}}}));
    zone.put_service(name, Some(service));
}

/// What the kernel would do with a connection from this address.
fn follow(route: &Route, action: &Action, from: IpAddr) -> String {
    let last_parts = |all: Vec<&SocketAddr>| {
        Vec::from_iter(all.iter().map(|it| it.to_string().replace("10.1.0.", "").replace(":8080", ""))).join(" ")
    };
    let fits = |source: &Source| match source {
        Source::Range(range) => range.contains(&from),
        Source::Host => from.to_string() == HOST,
    };
    match action {
        Action::Refuse => "refused".into(),
        Action::Drop => "dropped".into(),
        Action::Spread(pool, count) => last_parts(route.pools[*pool as usize][..*count].iter().collect()),
        Action::Stick(_, all) => {
            format!("{} for {}", last_parts(all.iter().map(|it| &it.0).collect()), all[0].1.seconds)
        }
        Action::Masquerade(next) => format!("{} masqueraded", follow(route, next, from)),
        Action::BySource(cases, otherwise) => {
            follow(route, cases.iter().find(|it| fits(&it.0)).map_or(otherwise, |it| &it.1), from)
        }
    }
}

#[test]
fn a_connection_goes_where_kube_proxy_would_send_it_before_and_after_a_restart() {
    let (cluster_ip, node_port, balancer) = ("10.0.0.1:80", "192.0.2.1:30080", "203.0.113.1:80");
    let plain = json!({});
    let inside = json!({"internalTrafficPolicy": "Local"});
    let outside = json!({"externalTrafficPolicy": "Local"});
    let ranges = |ranges: &[&str]| json!({"loadBalancerSourceRanges": ranges});
    for (spec, endpoints, from, to, expected) in [
        (&plain, "1h 2 3u 4t", POD, cluster_ip, "1 2"),
        (&plain, "1 1t", POD, cluster_ip, "1"),
        (&plain, "1", HOST, cluster_ip, "1 masqueraded"),
        (&plain, "1", STRANGER, cluster_ip, "1 masqueraded"),
        (&plain, "1u 2t 3ut", POD, cluster_ip, "2"),
        (&plain, "1u", POD, cluster_ip, "refused"),
        (&plain, "", STRANGER, node_port, "refused"),
        (&plain, "1h 2", STRANGER, node_port, "1 2 masqueraded"),
        (&plain, "1", STRANGER, "203.0.113.2:80", "no frontend"),
        (&plain, "1nz 2z 3o", POD, cluster_ip, "1 2"),
        (&plain, "1nz 2o", POD, cluster_ip, "1"),
        (&plain, "1z 2o 3", POD, cluster_ip, "1 2 3"),
        (&plain, "1o 2o 3zt", POD, cluster_ip, "1 2"),
        (&inside, "1h 2", POD, cluster_ip, "1"),
        (&inside, "1ht 2", POD, cluster_ip, "1"),
        (&inside, "2", POD, cluster_ip, "dropped"),
        (&inside, "", POD, cluster_ip, "refused"),
        (&inside, "1h 2", POD, node_port, "1 2 masqueraded"),
        (&outside, "1h 2", STRANGER, balancer, "1"),
        (&outside, "2", STRANGER, node_port, "dropped"),
        (&outside, "1h 2", POD, balancer, "1 2"),
        (&outside, "1h 2", HOST, node_port, "1 2 masqueraded"),
        (&ranges(&[" 198.51.100.7/24 "]), "1", STRANGER, balancer, "1 masqueraded"),
        (&ranges(&["10.9.0.0/16"]), "1", STRANGER, balancer, "dropped"),
        (&ranges(&["10.9.0.0/16"]), "1", STRANGER, node_port, "1 masqueraded"),
        (&ranges(&["fd00::/64", "010.9.0.0/16"]), "1", STRANGER, balancer, "dropped"),
        (&ranges(&["192.0.2.0/24"]), "1", "203.0.113.1", balancer, "1 masqueraded"),
        (&json!({"externalIPs": ["203.0.113.3"]}), "1", STRANGER, "203.0.113.3:80", "1 masqueraded"),
        (&json!({"sessionAffinity": "ClientIP"}), "1 2", POD, cluster_ip, "1 2 for 10800"),
        (&json!({"clusterIPs": ["10.0.0.1", "fd00::1"]}), "1", "fd01::1", "[fd00::1]:80", "refused"),
        (&json!({"clusterIP": "None"}), "1", POD, cluster_ip, "no frontend"),
        (&json!({"ports": [{"port": 80, "protocol": "QUIC"}]}), "1", POD, cluster_ip, "no frontend"),
        (&json!({"internalTrafficPolicy": "Newer"}), "1h 2", POD, cluster_ip, "1 2"),
    ] {
        let mut live = Zone::default();
        put(&mut live, "till", spec, endpoints);
        let record = serde_json::to_string(&live.stored(&name("till"))).unwrap();
        for zone in [Zone::restore([serde_json::from_str(&record).unwrap()]), live] {
            let all = routes(&zone, &name("till"), &place());
            let found = all.iter().find(|(at, _)| SocketAddr::new(at.ip, at.port).to_string() == to);
            let outcome = found.map_or("no frontend".into(), |(_, it)| follow(it, &it.action, from.parse().unwrap()));
            assert_eq!(outcome, expected, "{spec} with {endpoints}, from {from} to {to}");
        }
    }
}

#[test]
fn a_balancer_hears_only_of_ready_endpoints_here_and_another_proxys_service_has_no_route() {
    let mut zone = Zone::default();
    put(&mut zone, "till", &json!({"healthCheckNodePort": 30099}), "1h 2h 3ht 4");
    assert_eq!(health_check(&zone, &name("till"), "here"), Some((30099, 2)));
    let metadata = json!({"labels": {"service.kubernetes.io/service-proxy-name": "other"}});
    assert_eq!(read_service(json!({"metadata": metadata, "spec": {"clusterIPs": ["10.0.0.1"]}})).1.routing, None);
}

#[test]
fn a_slice_that_is_labelled_headless_gets_no_connection() {
    let mut zone = Zone::default();
    put(&mut zone, "till", &json!({}), "1");
    let labels = json!({"kubernetes.io/service-name": "till", "service.kubernetes.io/headless": ""});
    let metadata = json!({"namespace": "shop", "name": "other", "labels": labels});
    let object = json!({"metadata": metadata, "ports": [{"port": 8080}], "endpoints": [{"addresses": ["10.1.0.2"]}]});
    let (service, title, slice) = read_slice(object);
    zone.put_slice(service, title, Some(slice));
    let route = routes(&zone, &name("till"), &place()).remove(0).1;
    assert_eq!(follow(&route, &route.action, POD.parse().unwrap()), "1");
}

#[test]
fn offline_a_sighting_outweighs_the_clusters_last_word() {
    // Each letter is one question to the other node: its `p`ods, its `h`ost alone, or `s`ilence.
    for (spec, endpoints, answers, expected) in [
        (json!({}), "1 2u 3 4h", "", "1 3 4"),
        (json!({}), "1 2u 3 4h", "p", "2 3 4"),
        (json!({}), "1 2u 3 4h", "pshs", "2 3 4"),
        (json!({}), "1 2u 3 4h", "pss", "4"),
        (json!({}), "1 2u 3 4h", "ssh", "4"),
        (json!({}), "1 2u 3 4h", "sssp", "2 3 4"),
        (json!({}), "2 9", "p", "2"),
        (json!({}), "2t 4h", "p", "4"),
        (json!({}), "1t 2t", "p", "2"),
        (json!({}), "1 2t", "ss", "refused"),
        (json!({"publishNotReadyAddresses": true}), "1 2", "p", "1 2"),
    ] {
        let mut zone = Zone::default();
        put(&mut zone, "till", &spec, endpoints);
        let mut sighting = Sighting::default();
        for answer in answers.chars() {
            sighting.note(match answer {
                'p' => Heard::Pods(
                    serde_json::from_value(json!({"pods": {"10.1.0.1": false, "10.1.0.2": true, "10.1.0.4": false}, "ranges": ["10.1.0.8/30"]})).unwrap(),
                ),
                'h' => Heard::Host,
                _ => Heard::Silence,
            });
        }
        let record = zone.stored(&name("till"));
        assert_eq!(zone.sight(Sightings([("there".into(), sighting)].into())).is_empty(), answers.is_empty());
        let route = routes(&zone, &name("till"), &place()).remove(0).1;
        assert_eq!(follow(&route, &route.action, POD.parse().unwrap()), expected, "{endpoints} after {answers}");
        assert_eq!(zone.stored(&name("till")), record);
    }
}

#[test]
fn a_kernel_with_no_ipv6_gets_the_other_half_of_a_service() {
    let mut zone = Zone::default();
    put(&mut zone, "till", &json!({"clusterIPs": ["fd00::1", "10.0.0.1"]}), "1");
    let all = routes(&zone, &name("till"), &Place { lacks_ipv6: true, ..place() });
    assert!(!all.is_empty() && all.iter().all(|it| it.0.ip.is_ipv4()));
}

fn update(table: &mut Table, zone: &Zone, services: &[&str]) -> Edit {
    table.update(services.iter().map(|it| (name(it), routes(zone, &name(it), &place()))))
}

#[test]
fn one_endpoint_that_is_replaced_changes_one_element_of_each_frontend() {
    let (mut zone, mut table) = Default::default();
    let udp = json!({"ports": [{"port": 53, "protocol": "UDP"}]});
    put(&mut zone, "till", &udp, "1 2 3");
    update(&mut table, &zone, &["till"]);
    assert_eq!(update(&mut table, &zone, &["till"]), Edit::default());
    put(&mut zone, "till", &udp, "2 3 4");
    let Edit { removed, added, flows } = update(&mut table, &zone, &["till"]);
    for (items, expected) in [(removed, "10.1.0.1:8080"), (added, "10.1.0.4:8080")] {
        let is_expected = |it: &Item| matches!(it, Item::Endpoint(_, _, 0, to) if to.to_string() == expected);
        assert!(items.len() == 2 && items.iter().all(is_expected), "{items:?}");
    }
    assert_eq!(Vec::from_iter(flows.values().map(|it| it.as_ref().map(Vec::len))), [Some(3); 2]);
}

#[test]
fn a_service_cannot_take_anothers_cluster_ip() {
    let (mut zone, mut table) = Default::default();
    put(&mut zone, "till", &json!({}), "1");
    put(&mut zone, "a-thief", &json!({"clusterIPs": ["10.0.0.2"], "externalIPs": ["10.0.0.1"]}), "2");
    let targets = |edit: Edit| {
        let target = |it: Item| match it {
            Item::Endpoint(at, _, _, to) if at.ip.to_string() == "10.0.0.1" => Some(to.to_string()),
            _ => None,
        };
        Vec::from_iter(edit.added.into_iter().filter_map(target))
    };
    assert_eq!(targets(update(&mut table, &zone, &["a-thief", "till"])), ["10.1.0.1:8080"]);
    zone.put_service(name("till"), None);
    assert_eq!(targets(update(&mut table, &zone, &["till"])), ["10.1.0.2:8080"]);
}

/// With the endpoints of each pool in order, as their numbers depend on history.
fn settled(items: impl IntoIterator<Item = Item>) -> BTreeSet<Item> {
    let mut pools = BTreeMap::<_, (Vec<_>, BTreeSet<_>)>::new();
    let mut all = BTreeSet::new();
    for item in items {
        if let Item::Endpoint(at, pool, number, to) = item {
            let (numbers, endpoints) = pools.entry((at, pool)).or_default();
            numbers.push(number);
            endpoints.insert(to);
        } else {
            all.insert(item);
        }
    }
    for ((at, pool), (mut numbers, endpoints)) in pools {
        numbers.sort_unstable();
        all.extend(numbers.into_iter().zip(endpoints).map(|(number, to)| Item::Endpoint(at, pool, number, to)));
    }
    all
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn any_edits_leave_what_a_fresh_start_would(
        steps in prop::collection::vec((0..3_usize, 0..6_usize, "([1-4](h|t|ht|u|z|) ){0,4}"), 1..20),
    ) {
        let names = ["a", "b", "c"];
        let (mut zone, mut table): (Zone, Table) = Default::default();
        let mut kernel = BTreeSet::new();
        for (which, shape, endpoints) in steps {
            let mut spec = match shape {
                0 => json!({"sessionAffinity": "ClientIP"}),
                1 => json!({"externalTrafficPolicy": "Local"}),
                2 => json!({"internalTrafficPolicy": "Local", "externalIPs": ["10.0.0.0", "10.0.0.1"]}),
                3 => json!({"loadBalancerSourceRanges": ["10.1.0.0/16"]}),
                _ => json!({}),
            };
            spec["clusterIPs"] = json!([format!("10.0.0.{which}")]);
            put(&mut zone, names[which], &spec, &endpoints);
            (shape == 5).then(|| zone.put_service(name(names[which]), None));
            let edit = update(&mut table, &zone, &[names[which]]);
            prop_assert!(edit.removed.iter().all(|it| kernel.remove(it)));
            prop_assert!(edit.added.into_iter().all(|it| kernel.insert(it)));
            prop_assert_eq!(settled(kernel.clone()), settled(update(&mut Table::default(), &zone, &names).added));
        }
    }
}

#[test]
fn a_scope_keeps_the_api_servers_service_and_its_text_stays_text() {
    let read = |scope: Value| serde_json::from_value::<Services>(json!({"scope": scope})).map(|it| it.scope.shares());
    assert_eq!(read(Value::Null).unwrap(), [Share::Whole]);
    let shares = read(json!({"namespaces": ["default", "shop"], "labelSelector": "a=b&watch=1"})).unwrap();
    assert_eq!(
        shares[2].path("/api/v1", "services"),
        "/api/v1/namespaces/shop/services?labelSelector=a%3Db%26watch%3D1"
    );
    for (namespace, service, covered) in [("default", "kubernetes", 1), ("default", "till", 1), ("other", "till", 0)] {
        assert_eq!(shares.iter().filter(|it| it.covers(&(namespace.into(), service.into()))).count(), covered);
    }
    assert!(read(json!({"namespaces": ["../nodes"]})).unwrap_err().to_string().contains("not the name of a namespace"));
}
