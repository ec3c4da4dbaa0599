//! The node's own addresses.

use std::net::IpAddr;
use std::time::Duration;

use holdfast_core::settings::Settings;

fn given(node_ips: &[IpAddr]) -> Vec<IpAddr> {
    node_ips.iter().copied().filter(|ip| !ip.is_unspecified()).collect()
}

/// What the node's name resolves to, where no address is given. A dead resolver delays the start only briefly.
pub async fn of_name(name: &str, settings: &Settings) -> Vec<IpAddr> {
    if !given(&settings.node_ips).is_empty() {
        return Vec::new();
    }
    let found = tokio::time::timeout(Duration::from_secs(1), tokio::net::lookup_host((name, 0))).await;
    found.into_iter().flatten().flatten().map(|it| it.ip()).collect()
}

/// The addresses that were given; else one of this host's, by the kubelet's order of preference.
/// A node that `has_had_one` takes no mere bridge's or tunnel's, which may be all that is left with the uplink gone.
pub fn choose(node_ips: &[IpAddr], named: &[IpAddr], has_had_one: bool) -> Vec<IpAddr> {
    let given = given(node_ips);
    if !given.is_empty() {
        return given;
    }
    let own = nix::ifaddrs::getifaddrs().into_iter().flatten().filter_map(|it| {
        let address = it.address?;
        let ip =
            address.as_sockaddr_in().map(|it| it.ip().into()).or(address.as_sockaddr_in6().map(|it| it.ip().into()));
        Some((it.interface_name, ip?))
    });
    let read = |path| std::fs::read_to_string(path).unwrap_or_default();
    let uplinks = default_links(&read("/proc/net/route"), &read("/proc/net/ipv6_route"));
    let is_hardware = |link: &str| std::path::Path::new("/sys/class/net").join(link).join("device").exists();
    let own =
        own.filter(|(link, ip)| !has_had_one || named.contains(ip) || uplinks.contains(link) || is_hardware(link));
    best(own.collect(), named, &uplinks, node_ips.first().is_some_and(IpAddr::is_ipv6)).into_iter().collect()
}

fn best(own: Vec<(String, IpAddr)>, named: &[IpAddr], uplinks: &[String], prefer_v6: bool) -> Option<IpAddr> {
    let usable = |ip: &IpAddr| match ip {
        IpAddr::V4(ip) => !ip.is_loopback() && !ip.is_link_local(),
        IpAddr::V6(ip) => !ip.is_loopback() && !ip.is_unicast_link_local(),
    };
    let rank = |(link, ip): &(String, IpAddr)| {
        let route = uplinks.iter().position(|it| it == link);
        (!named.contains(ip), route.is_none(), ip.is_ipv6() != prefer_v6, route)
    };
    own.into_iter().filter(|(_, ip)| usable(ip)).min_by_key(rank).map(|(_, ip)| ip)
}

/// The links that have a default route, from the kernel's two tables, which list the best first.
fn default_links(v4: &str, v6: &str) -> Vec<String> {
    let rows = v4.lines().chain(v6.lines()).map(|line| line.split_whitespace().collect::<Vec<_>>());
    let link = |row: Vec<&str>| match row[..] {
        [link, "00000000", _, _, _, _, _, "00000000", ..] | [_, "00", _, _, _, _, _, _, _, link] => {
            Some(link.to_owned())
        }
        _ => None,
    };
    rows.filter_map(link).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_named_address_comes_first_and_then_the_default_routes() {
        let own = [
            ("lo", "127.0.1.1"),
            ("cni0", "10.244.0.1"),
            ("eth0", "fd00::5"),
            ("eth0", "10.0.0.5"),
            ("eth1", "10.1.0.5"),
        ];
        let uplinks = default_links(
            "cni0 0000F40A 00000000 0001 0 0 0 00FFFFFF 0 0 0\neth0 00000000 0100000A 0003 0 0 0 00000000 0 0 0",
            "",
        );
        let pick = |named: &str, v6| {
            let own = own.iter().map(|(link, ip)| (link.to_string(), ip.parse().unwrap())).collect();
            best(own, &[named.parse().unwrap()], &uplinks, v6).unwrap().to_string()
        };
        assert_eq!(
            [pick("127.0.1.1", false), pick("127.0.1.1", true), pick("10.1.0.5", false)],
            ["10.0.0.5", "fd00::5", "10.1.0.5"]
        );
    }
}
