//! The settings of the node's tunnel.

use std::num::NonZeroU16;
use std::path::PathBuf;

use holdfast_formats::names::is_label;
use serde::{Deserialize, Deserializer, de};

use super::local_api::addresses;
use super::own::section;

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase", expecting = "a map")]
pub struct Tunnel {
    /// One is dialled at a time. With none, the tunnel is off.
    #[serde(deserialize_with = "addresses")]
    pub servers: Vec<(String, u16)>,
    pub server_name: Option<String>,
    pub ca_file: Option<PathBuf>,
    #[serde(deserialize_with = "section")]
    pub ports: Vec<NonZeroU16>,
    #[serde(deserialize_with = "namespaces")]
    pub pod_namespaces: Vec<String>,
}

fn namespaces<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<String>, D::Error> {
    let names: Vec<String> = section(deserializer)?;
    match names.iter().find(|it| *it != "*" && !is_label(it)) {
        Some(name) => Err(de::Error::custom(format!("{name:?} is neither a namespace's name nor \"*\""))),
        None => Ok(names),
    }
}

#[cfg(test)]
mod tests {
    use super::super::{File, own};

    #[test]
    fn a_bad_setting_is_refused_by_name() {
        for (text, expected) in [
            ("servers: ['https://a:1']", r#"tunnel.servers: "https://a:1" is not HOST:PORT"#),
            ("ports: [0]", "tunnel.ports[0]: invalid value"),
            ("podNamespaces: ['shop-*']", r#"tunnel.podNamespaces: "shop-*" is neither"#),
            ("}\nsites: {enabled: true", "sites.enabled: has no effect"),
            ("caFile: ca.crt", r#"tunnel.caFile: "ca.crt" is not an absolute path"#),
        ] {
            let file = File { path: "/own".into(), bytes: format!("tunnel: {{{text}}}").into() };
            let refusal = own::read(Some(&file), None).unwrap_err().to_string();
            assert!(refusal.contains(expected), "{refusal}");
        }
    }
}
