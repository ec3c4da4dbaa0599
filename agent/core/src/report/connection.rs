//! The answer to `holdfast why --from --to`.

use std::fmt;
use std::str::FromStr;

use holdfast_formats::Invalid;

use crate::edge::services::route::Protocol;

super::report! {
    pub struct Connection {
        pub from: String,
        pub to: String,
        /// What a Service does with it, if it meets one.
        pub service: Option<String>,
        /// Where it may end up.
        pub hops: Vec<Hop>,
    }

    pub struct Hop { pub address: String, pub passes: bool, pub because: Vec<String> }
}

/// `HOST:PORT`, with `/udp` or `/sctp` after it for those.
#[derive(Clone, Debug, PartialEq)]
pub struct Target {
    pub host: String,
    pub port: u16,
    pub protocol: Protocol,
}

impl FromStr for Target {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let read = || {
            let (host, rest) = text.rsplit_once(':')?;
            let (port, protocol) = rest.split_once('/').unwrap_or((rest, "tcp"));
            let host =
                host.strip_prefix('[').and_then(|it| it.strip_suffix(']')).or((!host.contains(':')).then_some(host))?;
            Some(Self { host: host.into(), port: port.parse().ok()?, protocol: Protocol::named(protocol)? })
        };
        read().ok_or_else(|| format!("{text:?} is not like till:80, 10.0.0.1:53/udp or [fd00::1]:80").into())
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} port {}/{}", self.host, self.port, format!("{:?}", self.protocol).to_lowercase())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_target_has_a_port_and_may_have_a_protocol() {
        let read = |text: &str| text.parse::<Target>().ok().map(|it| it.to_string());
        assert_eq!(read("shop/till:80").unwrap(), "shop/till port 80/tcp");
        assert_eq!(read("[fd00::1]:53/UDP").unwrap(), "fd00::1 port 53/udp");
        assert_eq!(["till", "till:web", "till:65536", "till:80/quic", "fd00::1"].map(read), [const { None }; 5]);
    }
}
