//! The node-local DNS server's decisions: what it knows, what it answers, and how that looks on the wire.

pub mod lookup;
pub mod message;
#[cfg(test)]
mod tests;

use std::net::Ipv4Addr;

use serde::{Deserialize, Deserializer, de};

/// The section `dns` of holdfast's own settings.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase", expecting = "a map")]
pub struct Dns {
    pub enabled: bool,
    /// Where it answers, on port 53.
    #[serde(deserialize_with = "address")]
    pub address: Ipv4Addr,
}

impl Default for Dns {
    fn default() -> Self {
        Self { enabled: false, address: Ipv4Addr::new(169, 254, 53, 53) }
    }
}

fn address<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Ipv4Addr, D::Error> {
    let address: Ipv4Addr = String::deserialize(deserializer)?.parse().map_err(de::Error::custom)?;
    match address.octets() {
        // The first and last blocks are reserved, and the node would hide a cloud's services in the other two.
        [169, 254, block @ (0 | 169 | 170 | 255), _] => {
            Err(de::Error::custom(format!("169.254.{block}.0/24 is reserved, or holds cloud metadata services")))
        }
        [169, 254, ..] => Ok(address),
        _ => Err(de::Error::custom("must be link-local, within 169.254.0.0/16")),
    }
}
