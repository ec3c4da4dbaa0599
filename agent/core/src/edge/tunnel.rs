//! Whether the node allows what a stream through the tunnel asks for.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use holdfast_formats::tunnel::Target;
use holdfast_formats::{Invalid, invalid};

use crate::settings::Tunnel;

/// Where the node connects to. `server` is where its own listens, and `pod` finds an address by namespace and name.
pub fn permit(
    target: &Target,
    settings: &Tunnel,
    server: Option<SocketAddr>,
    pod: impl FnOnce(&str, &str) -> Result<IpAddr, Invalid>,
) -> Result<SocketAddr, Invalid> {
    let loopback = |port| SocketAddr::from((Ipv4Addr::LOCALHOST, port));
    let server = server.map(|it| if it.ip().is_unspecified() { loopback(it.port()) } else { it });
    match (target, server) {
        (Target::Server, _) => server.ok_or_else(|| "its server is off".into()),
        (Target::Port(port), Some(server)) if server.port() == *port => Ok(server),
        (Target::Port(port), _) if settings.ports.iter().any(|it| it.get() == *port) => Ok(loopback(*port)),
        (Target::Port(port), _) => Err(invalid!("port {port} is not in its tunnel.ports")),
        (Target::Pod { namespace, name, port }, _) => {
            if !settings.pod_namespaces.iter().any(|it| it == "*" || it == namespace) {
                return Err(invalid!("namespace {namespace} is not in its tunnel.podNamespaces"));
            }
            Ok((pod(namespace, name)?, *port).into())
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_server_is_reached_until_the_settings_list_more() {
        let reach = |settings: &Tunnel, server: &str, target: &str| {
            let pod = |_: &str, _: &str| Ok([10, 1, 0, 7].into());
            permit(&Target::parse(target).unwrap(), settings, server.parse().ok(), pod).ok().map(|it| it.to_string())
        };
        let closed = Tunnel::default();
        let ports = vec![22.try_into().unwrap()];
        let listed = Tunnel { ports, pod_namespaces: vec!["shop".into()], ..closed.clone() };
        let any_pod = Tunnel { pod_namespaces: vec!["*".into()], ..closed.clone() };
        for (settings, server, target, expected) in [
            (&closed, "0.0.0.0:10250", "server:443", Some("127.0.0.1:10250")),
            (&closed, "10.0.0.2:10250", "host:10250", Some("10.0.0.2:10250")),
            (&closed, "off", "server:443", None),
            (&closed, "off", "host:10250", None),
            (&closed, "0.0.0.0:10250", "host:22", None),
            (&closed, "0.0.0.0:10250", "till.shop.pod:80", None),
            (&listed, "off", "host:22", Some("127.0.0.1:22")),
            (&listed, "off", "host:23", None),
            (&listed, "off", "till.shop.pod:80", Some("10.1.0.7:80")),
            (&listed, "off", "till.bank.pod:80", None),
            (&any_pod, "off", "till.bank.pod:80", Some("10.1.0.7:80")),
        ] {
            assert_eq!(reach(settings, server, target).as_deref(), expected, "{target} with {settings:?}");
        }
    }
}
