//! What a stream through the tunnel may ask a node for.

use std::fmt;
use std::num::NonZeroU16;

use crate::names::{is_label, is_subdomain};

/// Spelt as the authority of a CONNECT request. It holds no address, so nothing beyond the node can be named.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Target {
    /// The agent's HTTPS server, whatever its port.
    Server,
    Port(u16),
    Pod {
        namespace: String,
        name: String,
        port: u16,
    },
}

impl Target {
    pub fn parse(text: &str) -> Option<Self> {
        if text == "server:443" {
            return Some(Self::Server);
        }
        let (host, port) = text.rsplit_once(':')?;
        let port = port.parse::<NonZeroU16>().ok()?.get();
        if host == "host" {
            return Some(Self::Port(port));
        }
        let (name, namespace) = host.strip_suffix(".pod")?.rsplit_once('.')?;
        let pod = || Self::Pod { namespace: namespace.into(), name: name.into(), port };
        (is_subdomain(name) && is_label(namespace)).then(pod)
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Server => f.write_str("server:443"),
            Self::Port(port) => write!(f, "host:{port}"),
            Self::Pod { namespace, name, port } => write!(f, "{name}.{namespace}.pod:{port}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_target_reads_as_it_is_spelt_and_no_address_is_one() {
        for text in ["server:443", "host:22", "till.v2.shop.pod:80"] {
            assert_eq!(Target::parse(text).unwrap().to_string(), text);
        }
        for text in ["", "host", "host:0", "host:65536", "10.0.0.1:22", "localhost:22", "shop.pod:80", "a/b.c.pod:80"] {
            assert_eq!(Target::parse(text), None, "{text}");
        }
    }
}
