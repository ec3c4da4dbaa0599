//! Whose addresses count: the host's own, or those that a cloud controller writes on the Node.

use std::net::IpAddr;

use serde_json::{Value, json};

use crate::node::Node;
use crate::settings::Settings;

/// What the Node's addresses are to be, or `None` where they are the cloud controller's. Until that has written any,
/// the node offers an IP address only if `--node-ip` is given, since its own guess could be the wrong one.
pub fn to_report(settings: &Settings, name: &str, own: &[String], node: &Node) -> Option<Vec<Value>> {
    let external = settings.cloud_provider_external;
    let ips = own.iter().filter(|_| !external || !settings.node_ips.is_empty());
    let all = ips
        .map(|ip| json!({"type": "InternalIP", "address": ip}))
        .chain([json!({"type": "Hostname", "address": name})]);
    (!external || node.status.addresses.is_empty()).then(|| all.collect())
}

/// A pod's `hostIPs`: one of each family, internal ones first. While the Node is unheard, those that the pod had stand.
pub fn of_host(settings: &Settings, own: &[String], node: Option<&Node>, before: Vec<String>) -> Vec<String> {
    let listed = |node: &Node| {
        let of = |kind| node.status.addresses.iter().filter(move |it| it.kind == kind);
        let all: Vec<IpAddr> =
            of("InternalIP").chain(of("ExternalIP")).filter_map(|it| it.address.parse().ok()).collect();
        let other = all.iter().find(|it| Some(it.is_ipv4()) != all.first().map(IpAddr::is_ipv4));
        all.first().into_iter().chain(other).map(IpAddr::to_string).collect()
    };
    let theirs = settings.cloud_provider_external.then(|| node.map_or(before, listed));
    theirs.filter(|it| !it.is_empty()).unwrap_or_else(|| own.to_vec())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn node(addresses: &[(&str, &str)]) -> Node {
        let all: Value = addresses.iter().map(|(kind, address)| json!({"type": kind, "address": address})).collect();
        serde_json::from_value(json!({"status": {"addresses": all}})).unwrap()
    }

    fn settings(external: bool, node_ip: &str) -> Settings {
        Settings {
            cloud_provider_external: external,
            node_ips: node_ip.parse().into_iter().collect(),
            ..Settings::default()
        }
    }

    #[test]
    fn under_a_cloud_controller_the_node_only_fills_an_empty_list() {
        let count = |external, node_ip, held: &[_]| {
            to_report(&settings(external, node_ip), "n", &["10.0.0.1".into()], &node(held)).map(|it| it.len())
        };
        let held = [("InternalIP", "10.9.9.9")];
        assert_eq!(
            [count(true, "", &[]), count(true, "0.0.0.0", &[]), count(true, "10.0.0.1", &[])],
            [1, 2, 2].map(Some)
        );
        assert_eq!([count(true, "10.0.0.1", &held), count(false, "", &held)], [None, Some(2)]);
    }

    #[test]
    fn pods_get_the_cloud_controllers_addresses_and_keep_them_while_the_node_is_unheard() {
        let ips = |external, node| of_host(&settings(external, ""), &["own".into()], node, vec!["before".into()]);
        let full = node(&[
            ("ExternalIP", "1.1.1.1"),
            ("Hostname", "n"),
            ("ExternalIP", "fd00::1"),
            ("InternalIP", "10.9.9.9"),
        ]);
        let bare = node(&[("Hostname", "n")]);
        assert_eq!(ips(true, Some(&full)), ["10.9.9.9", "fd00::1"]);
        assert_eq!([ips(true, None), ips(true, Some(&bare)), ips(false, Some(&full))], [["before"], ["own"], ["own"]]);
    }
}
