use serde_json::{Value, json};

use super::guard::guard;
use super::known::{Facts, Known, Member, PodAddress, Query};
use super::spec::Direction::{self, Egress, Ingress};
use crate::edge::services::route::Protocol;

/// Its address is `10.1.0.NUMBER`, and its port `web` is 8000 and that number.
fn member(namespace: &str, app: &str, number: u16) -> Member {
    let ports = json!([{"name": "web", "protocol": "TCP", "port": 8000 + number}]);
    let address: PodAddress =
        serde_json::from_value(json!({"addresses": [format!("10.1.0.{number}")], "ports": ports})).unwrap();
    Member {
        namespace: namespace.into(),
        name: app.into(),
        labels: [("app".into(), app.into())].into(),
        address,
        sandbox: None,
    }
}

/// Answers what a node with these pods asks, until it asks nothing new. Only the namespace `bank` has a label.
fn heard(own: &[&Member], policy: &Value) -> Known {
    let remote = [member("shop", "scale", 3), member("bank", "teller", 4), member("bank", "vault", 5)];
    let mut known = Known::default();
    while let Some(query) = known.wanted(own.iter().copied()).into_iter().find(|it| !known.0.contains_key(it)) {
        let objects = match &query {
            Query::Policies(namespace) if namespace == "shop" => {
                vec![json!({"metadata": {"name": "p"}, "spec": policy})]
            }
            Query::Namespaces(labels) if labels == "team=bank" => vec![json!({"metadata": {"name": "bank"}})],
            Query::Pods { namespace, labels } => {
                let fits = |it: &&Member| {
                    namespace.as_ref().is_none_or(|own| *own == it.namespace)
                        && (labels.is_empty() || labels.contains(&it.name))
                };
                remote.iter().filter(fits).map(|it| it.object(&it.name, &Value::Null)).collect()
            }
            _ => Vec::new(),
        };
        let facts: Facts = objects.iter().map(|it| query.read(it)).collect();
        let stored = serde_json::to_string(&(query, facts)).unwrap();
        known.0.extend([serde_json::from_str::<(_, _)>(&stored).unwrap()]);
    }
    known
}

fn policy(direction: Direction, rule: Value) -> Value {
    let (kind, field) = if direction == Ingress { ("Ingress", "ingress") } else { ("Egress", "egress") };
    let rules = Vec::from_iter(rule.is_object().then_some(rule));
    json!({"podSelector": {"matchLabels": {"app": "till"}}, "policyTypes": [kind], field: rules})
}

#[test]
fn a_rule_allows_what_the_api_says_and_nothing_that_cannot_be_read() {
    let own = [member("shop", "till", 1), member("shop", "printer", 2), member("shop.local", "printer", 6)];
    let own = Vec::from_iter(&own);
    let app = |name| json!({"matchLabels": {"app": name}});
    let bank = json!({"matchLabels": {"team": "bank"}});
    let among = json!({"matchExpressions": [{"key": "app", "operator": "In", "values": ["printer", "scale"]}]});
    let block = json!({"ipBlock": {"cidr": "10.1.0.1/29", "except": ["10.1.0.4/31"]}});
    let web = json!([{"port": "web"}]);
    // The peers that pass, by the last part of their addresses. 1 is the pod itself, and 9 is no pod.
    for (direction, rule, port, expected) in [
        (Ingress, Value::Null, 80, "1"),
        (Ingress, json!({}), 80, "1234569"),
        (Ingress, json!({"from": [], "ports": []}), 80, "1234569"),
        (Ingress, json!({"from": [{"podSelector": {}}]}), 80, "123"),
        (Ingress, json!({"from": [{"podSelector": among}]}), 80, "123"),
        (Ingress, json!({"from": [{"namespaceSelector": {}}]}), 80, "12345"),
        (Ingress, json!({"from": [{"namespaceSelector": bank}]}), 80, "145"),
        (Ingress, json!({"from": [{"namespaceSelector": bank, "podSelector": app("vault")}]}), 80, "15"),
        (Ingress, json!({"from": [{"namespaceSelector": bank}, {"podSelector": app("scale")}]}), 80, "1345"),
        (Ingress, json!({"from": [{"namespaceSelector": app("none")}]}), 80, "1"),
        (Ingress, json!({"from": [block]}), 80, "1236"),
        (Ingress, json!({"ports": [{"port": 70, "endPort": 80}]}), 80, "1234569"),
        (Ingress, json!({"ports": [{"port": 70, "endPort": 80}]}), 81, "1"),
        (Ingress, json!({"ports": [{"protocol": "UDP"}]}), 80, "1"),
        (Ingress, json!({"ports": [{"protocol": "TCP"}]}), 80, "1234569"),
        (Ingress, json!({"ports": web}), 8001, "1234569"),
        (Ingress, json!({"ports": web}), 8002, "1"),
        (Ingress, json!({"ports": [{"port": "web", "protocol": "UDP"}, {"port": "other"}]}), 8001, "1"),
        (Egress, Value::Null, 80, "1"),
        (Egress, json!({"to": [{"podSelector": {}}], "ports": web}), 8003, "13"),
        (Egress, json!({"to": [{"podSelector": {}}], "ports": web}), 8004, "1"),
        (Egress, json!({"ports": web}), 8004, "14"),
        (Egress, json!({"to": [block], "ports": web}), 8003, "13"),
        (Egress, json!({"to": [block], "ports": web}), 8004, "1"),
        (Ingress, json!({"from": [{"serviceAccount": "newer"}]}), 80, "1"),
        (Ingress, json!({"from": [{"podSelector": {}, "narrowedBy": "newer"}]}), 80, "1"),
        (
            Ingress,
            json!({"from": [{"podSelector": {"matchExpressions": [{"key": "a", "operator": "Newer"}]}}]}),
            80,
            "1",
        ),
        (Ingress, json!({"from": [{"ipBlock": {"cidr": "10.0.0.0/8", "except": ["010.1.0.0/16"]}}]}), 80, "1"),
        (Ingress, json!({"ports": [{"protocol": "QUIC"}]}), 80, "1"),
    ] {
        let known = heard(&own, &policy(direction, rule.clone()));
        let till = guard(&known, &own, own[0]);
        let passing = |direction| {
            let passes =
                |it: &char| till.judge(direction, Protocol::Tcp, format!("10.1.0.{it}:{port}").parse().unwrap()).0;
            String::from_iter("1234569".chars().filter(passes))
        };
        assert_eq!(passing(direction), expected, "{direction:?} {rule} at {port}");
        assert_eq!(passing(if direction == Ingress { Egress } else { Ingress }), "1234569");
        assert!(own[1..].iter().all(|it| guard(&known, &own, it).is_open()));
    }
}

#[test]
fn a_node_asks_only_for_what_its_own_pods_policies_name() {
    let selector = json!({"matchLabels": {"a": "b"}, "matchExpressions": [
        {"key": "c", "operator": "NotIn", "values": ["d", "e"]}, {"key": "f", "operator": "Exists"}, {"key": "g", "operator": "DoesNotExist"}]});
    let policy = policy(
        Ingress,
        json!({"from": [{"namespaceSelector": {"matchLabels": {"team": "bank"}}, "podSelector": selector}]}),
    );
    let asked = |app| Vec::from_iter(heard(&[&member("shop", app, 1)], &policy).0.into_keys());
    let policies = || Query::Policies("shop".into());
    assert_eq!(asked("printer"), [policies()]);
    let pods = Query::Pods { namespace: Some("bank".into()), labels: "a=b,c notin (d,e),f,!g".into() };
    assert_eq!(asked("till"), [policies(), Query::Namespaces("team=bank".into()), pods]);
}

#[test]
fn a_pod_is_shut_until_its_namespaces_policies_are_heard() {
    let till = member("shop", "till", 1);
    let guard = guard(&Known::default(), &[&till], &till);
    assert!([Ingress, Egress].iter().all(|it| !guard.judge(*it, Protocol::Tcp, "10.1.0.2:80".parse().unwrap()).0));
}

#[test]
fn a_blocks_ranges_hold_its_addresses_and_no_others() {
    for except in
        [&[][..], &["10.0.0.0/24"], &["10.0.0.7/32"], &["10.0.0.128/25", "10.0.0.130/31", "10.0.0.0/30", "11.0.0.0/8"]]
    {
        let block: super::spec::Block =
            serde_json::from_value(json!({"range": "10.0.0.0/24", "except": except})).unwrap();
        for ip in (0..512).map(|it| std::net::Ipv4Addr::from(0x0a00_0000 + it).into()) {
            assert_eq!(
                block.ranges().iter().filter(|it| it.contains(&ip)).count(),
                usize::from(block.contains(&ip)),
                "{except:?} {ip}"
            );
        }
    }
}
