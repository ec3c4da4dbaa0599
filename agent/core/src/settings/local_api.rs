//! The settings of the node-local API.

use std::net::Ipv6Addr;
use std::num::NonZeroU16;

use holdfast_formats::names::is_subdomain;
use holdfast_formats::quantity::Quantity;
use serde::{Deserialize, Deserializer, de};

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase", expecting = "a map")]
pub struct LocalApi {
    pub enabled: bool,
    pub port: NonZeroU16,
    /// Where pods look for the control plane, besides the Service and the server in the agent's kubeconfig.
    #[serde(deserialize_with = "addresses")]
    pub addresses: Vec<(String, u16)>,
    #[serde(deserialize_with = "size")]
    pub cache_memory: usize,
    #[serde(deserialize_with = "size")]
    pub cache_disk: usize,
}

impl Default for LocalApi {
    fn default() -> Self {
        let port = const { NonZeroU16::new(10261).unwrap() };
        Self { enabled: false, port, addresses: Vec::new(), cache_memory: 16 << 20, cache_disk: 64 << 20 }
    }
}

fn size<'de, D: Deserializer<'de>>(deserializer: D) -> Result<usize, D::Error> {
    let bytes = usize::try_from(Quantity::deserialize(deserializer)?.value()).ok();
    bytes.filter(|it| (64 << 10..=1 << 30).contains(it)).ok_or_else(|| de::Error::custom("must be from 64Ki to 1Gi"))
}

pub(super) fn addresses<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<(String, u16)>, D::Error> {
    let parse = |text: &str| {
        let (host, port) = text.rsplit_once(':')?;
        let host = match host.strip_prefix('[') {
            Some(rest) => rest.strip_suffix(']')?.parse::<Ipv6Addr>().ok()?.to_string(),
            None => Some(host.to_lowercase()).filter(|it| is_subdomain(it))?,
        };
        Some((host, port.parse::<NonZeroU16>().ok()?.get()))
    };
    let texts = Option::<Vec<String>>::deserialize(deserializer)?.unwrap_or_default();
    texts.iter().map(|it| parse(it).ok_or_else(|| de::Error::custom(format!("{it:?} is not HOST:PORT")))).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn addresses_and_sizes_are_read_or_refused_with_the_cause() {
        let read = |value| LocalApi::deserialize(value).map_err(|error: serde_json::Error| error.to_string());
        let good = read(json!({"addresses": ["API.test:443", "[fd00:0::1]:6443"], "cacheDisk": "1Mi"})).unwrap();
        assert_eq!(good.addresses, [("api.test".into(), 443), ("fd00::1".into(), 6443)]);
        assert_eq!(good.cache_disk, 1 << 20);
        for bad in ["api.test", "https://api.test:443", "a:0", "fd00::1:443", "a\" accept:1"] {
            assert_eq!(read(json!({"addresses": [bad]})), Err(format!("{bad:?} is not HOST:PORT")));
        }
        for bad in [json!(16), json!("-1Mi"), json!("2Gi")] {
            assert_eq!(read(json!({"cacheMemory": bad})), Err("must be from 64Ki to 1Gi".into()));
        }
    }
}
