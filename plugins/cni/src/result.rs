//! The result of ADD, and its three shapes.
//!
//! Up to 0.2.0 it holds `ip4` and `ip6`, each with its routes. From 0.3.0 it holds lists of
//! interfaces, addresses and routes, and until 1.0.0 each address states its family.

use std::net::IpAddr;

use holdfast_formats::{Invalid, invalid};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::error::{Error, INCOMPATIBLE_VERSION, UNDECODABLE};
use crate::json::Object;
use crate::reservation;
use crate::version::Version;

/// A result in the newest shape. Fields that conversion does not touch ride along in `rest`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Attached {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    interfaces: Option<Vec<Object>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    ips: Option<Vec<Address>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    routes: Option<Vec<Route>>,
    #[serde(flatten)]
    rest: Object,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Address {
    address: Cidr,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    interface: Option<i64>,
    #[serde(flatten)]
    rest: Object,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Route {
    dst: Cidr,
    #[serde(flatten)]
    rest: Object,
}

/// `ip4` or `ip6`.
#[derive(Deserialize)]
struct Family {
    ip: Cidr,
    routes: Option<Vec<Route>>,
    #[serde(flatten)]
    rest: Object,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String")]
struct Cidr(String);

impl TryFrom<String> for Cidr {
    type Error = Invalid;

    fn try_from(text: String) -> Result<Self, Invalid> {
        let parts = text.split_once('/').and_then(|(ip, bits)| Some((ip.parse().ok()?, bits.parse::<u8>().ok()?)));
        match parts {
            Some((IpAddr::V4(_), ..=32) | (IpAddr::V6(_), ..=128)) => Ok(Cidr(text)),
            _ => Err(invalid!("{text:?} is not an address with a prefix length")),
        }
    }
}

impl Cidr {
    fn family(&self) -> &'static str {
        if self.0.contains(':') { "6" } else { "4" }
    }
}

impl Attached {
    /// Reads a result of any version. One that states none is taken to be of version `asked`.
    pub fn read(value: Value, asked: Version) -> Result<Self, Error> {
        let mut attached: Attached = serde_json::from_value::<Option<_>>(value)?.unwrap_or_default();
        let version = match attached.rest.remove("cniVersion") {
            Some(stated) if !stated.is_null() && stated != "" => serde_json::from_value(stated)?,
            _ => asked,
        };
        for key in ["ip4", "ip6"] {
            let family = attached.rest.remove(key).filter(|family| !family.is_null() && version < Version::V0_3_0);
            if let Some(family) = family {
                let Family { ip, routes, rest } = serde_json::from_value(family)?;
                attached.ips.get_or_insert_default().push(Address { address: ip, interface: None, rest });
                for route in routes.into_iter().flatten() {
                    attached.routes.get_or_insert_default().push(route);
                }
            }
        }
        let interfaces = attached.interfaces.as_ref().map_or(0, Vec::len);
        for ip in attached.ips.iter_mut().flatten() {
            ip.rest.remove("version");
            // Older plugins write -1 for "no interface", which containerd refuses as an index.
            ip.interface = ip.interface.filter(|&index| index >= 0);
            if let Some(index) = ip.interface.filter(|&index| index >= interfaces as i64) {
                let cause = format!("address {} is on interface {index}, of {interfaces} listed", ip.address.0);
                return Err(Error::new(UNDECODABLE, cause));
            }
        }
        Ok(attached)
    }

    pub fn addresses(&self) -> Vec<reservation::Address> {
        let read = |it: &Address| {
            let (ip, prefix) = it.address.0.split_once('/')?;
            Some(reservation::Address { ip: ip.parse().ok()?, prefix: prefix.parse().ok() })
        };
        self.ips.iter().flatten().filter_map(read).collect()
    }

    pub fn at(&self, version: Version) -> Result<Value, Error> {
        let mut shaped = self.clone();
        if version < Version::V0_3_0 {
            shaped = Attached { rest: self.by_family(version)?, ..Attached::default() };
        } else if version < Version::V1_0_0 {
            for ip in shaped.ips.iter_mut().flatten() {
                ip.rest.insert("version".into(), ip.address.family().into());
            }
        }
        shaped.rest.insert("cniVersion".into(), json!(version));
        Ok(serde_json::to_value(shaped)?)
    }

    /// The oldest shape has room for one address of each family.
    fn by_family(&self, version: Version) -> Result<Object, Error> {
        let mut fields = Object::new();
        for family in ["4", "6"] {
            let Some(ip) = self.ips.iter().flatten().find(|ip| ip.address.family() == family) else { continue };
            let mut entry = ip.rest.clone();
            entry.insert("ip".into(), json!(ip.address));
            let routes: Vec<_> = self.routes.iter().flatten().filter(|route| route.dst.family() == family).collect();
            if !routes.is_empty() {
                entry.insert("routes".into(), json!(routes));
            }
            fields.insert(format!("ip{family}"), entry.into());
        }
        if fields.is_empty() {
            return Err(Error::new(INCOMPATIBLE_VERSION, format!("a result at version {version} needs an address")));
        }
        fields.extend(self.rest.get("dns").map(|dns| ("dns".to_owned(), dns.clone())));
        Ok(fields)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shape(version: Version) -> Value {
        let dns = json!({"nameservers": ["10.0.0.1"]});
        let v4 = json!({"dst": "0.0.0.0/0"});
        let v6 = json!({"dst": "::/0"});
        if version < Version::V0_3_0 {
            return json!({"cniVersion": version, "dns": dns,
                "ip4": {"ip": "10.0.0.2/24", "gateway": "10.0.0.1", "routes": [v4]},
                "ip6": {"ip": "fd00::2/64", "routes": [v6]}});
        }
        let mut ips = json!([{"address": "10.0.0.2/24", "gateway": "10.0.0.1"}, {"address": "fd00::2/64"}]);
        if version < Version::V1_0_0 {
            (ips[0]["version"], ips[1]["version"]) = (json!("4"), json!("6"));
        }
        json!({"cniVersion": version, "dns": dns, "ips": ips, "routes": [v4, v6]})
    }

    #[test]
    fn a_result_converts_between_every_pair_of_versions() {
        for from in Version::ALL {
            for to in Version::ALL {
                assert_eq!(Attached::read(shape(from), to).unwrap().at(to).unwrap(), shape(to), "{from} to {to}");
            }
        }
    }

    #[test]
    fn interfaces_and_newer_fields_survive_and_a_missing_version_is_the_one_asked_for() {
        let mut given = json!({"interfaces": [{"name": "eth0", "mtu": 1400, "pciID": "0:1"}],
            "ips": [{"address": "10.0.0.2/24", "interface": 0}], "routes": [{"dst": "0.0.0.0/0", "table": 7}]});
        let read = Attached::read(given.clone(), Version::V1_1_0).unwrap();
        given["cniVersion"] = json!("1.0.0");
        assert_eq!(read.at(Version::V1_0_0).unwrap(), given);
    }

    #[test]
    fn a_result_that_a_runtime_would_choke_on_is_refused() {
        for (value, cause) in [
            (json!({"ips": [{"address": "10.0.0.2"}]}), "prefix length"),
            (json!({"ips": [{"address": "10.0.0.2/33"}]}), "prefix length"),
            (json!({"ips": [{"address": "10.0.0.2/8", "interface": 0}]}), "of 0 listed"),
            (json!({"cniVersion": "9.0.0"}), "9.0.0"),
            (json!([1]), "invalid type"),
        ] {
            let error = Attached::read(value, Version::V1_0_0).unwrap_err().to_string();
            assert!(error.contains(cause), "{error:?} lacks {cause:?}");
        }
    }
}
