//! The section `peerHealth` of holdfast's own settings.

use std::num::NonZeroU16;

use serde::{Deserialize, Deserializer, de};

use crate::names::{is_label_key, is_word};

const MAX_CHECKS: usize = 8;

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase", expecting = "a map")]
pub struct Settings {
    pub enabled: bool,
    #[serde(deserialize_with = "label")]
    pub site_label: String,
    pub port: NonZeroU16,
    #[serde(deserialize_with = "checks")]
    pub checks: Vec<Check>,
    /// The share of the checks' weight, in percent, that a live peer passes.
    #[serde(deserialize_with = "percent")]
    pub pass_mark: u32,
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "Written")]
pub struct Check {
    pub kind: Kind,
    pub weight: u32,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Kind {
    /// The peer's agent answers, and signs with its key.
    Agent,
    Tcp(u16),
    Http(u16, String),
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a map")]
struct Written {
    kind: String,
    port: Option<NonZeroU16>,
    path: Option<String>,
    weight: Option<NonZeroU16>,
}

impl Default for Settings {
    fn default() -> Self {
        let port = const { NonZeroU16::new(10262).unwrap() };
        let checks = vec![Check { kind: Kind::Agent, weight: 1 }];
        Self { enabled: false, site_label: super::SITE_LABEL.into(), port, checks, pass_mark: 100 }
    }
}

impl Settings {
    /// `outcomes` has one for each check.
    pub fn passes(&self, outcomes: &[bool]) -> bool {
        let earned: u32 = self.checks.iter().zip(outcomes).filter(|(_, passed)| **passed).map(|it| it.0.weight).sum();
        earned * 100 >= self.pass_mark * self.checks.iter().map(|it| it.weight).sum::<u32>()
    }
}

impl TryFrom<Written> for Check {
    type Error = &'static str;

    fn try_from(it: Written) -> Result<Self, Self::Error> {
        let kind = match (it.kind.as_str(), it.port.map(NonZeroU16::get), it.path) {
            ("agent", None, None) => Kind::Agent,
            ("tcp", Some(port), None) => Kind::Tcp(port),
            ("http", Some(port), None) => Kind::Http(port, "/".into()),
            ("http", Some(port), Some(path)) if path.starts_with('/') && is_word(&path) => Kind::Http(port, path),
            ("agent", ..) => return Err("an agent check takes no port and no path"),
            ("tcp", ..) => return Err("a tcp check takes a port and no path"),
            ("http", ..) => return Err("an http check takes a port, and a path that starts with / and has no space"),
            _ => return Err("kind must be agent, tcp or http"),
        };
        Ok(Self { kind, weight: it.weight.map_or(1, |it| it.get().into()) })
    }
}

fn checks<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<Check>, D::Error> {
    let all = Some(Vec::deserialize(deserializer)?).filter(|it| (1..=MAX_CHECKS).contains(&it.len()));
    all.ok_or_else(|| de::Error::custom(format!("must hold from 1 to {MAX_CHECKS} checks")))
}

fn percent<'de, D: Deserializer<'de>>(deserializer: D) -> Result<u32, D::Error> {
    let mark = Some(u32::deserialize(deserializer)?).filter(|it| (1..=100).contains(it));
    mark.ok_or_else(|| de::Error::custom("must be from 1 to 100"))
}

fn label<'de, D: Deserializer<'de>>(deserializer: D) -> Result<String, D::Error> {
    let key = String::deserialize(deserializer)?;
    if is_label_key(&key) { Ok(key) } else { Err(de::Error::custom(format!("{key:?} is not a label's key"))) }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_peer_passes_with_enough_of_the_weight() {
        let checks = json!([{"kind": "agent", "weight": 3}, {"kind": "tcp", "port": 22}, {"kind": "http", "port": 80}]);
        let settings = Settings::deserialize(json!({"checks": checks, "passMark": 80})).unwrap();
        let outcomes = [[true, true, true], [true, false, true], [true, false, false], [false, true, true]];
        assert_eq!(outcomes.map(|it| settings.passes(&it)), [true, true, false, false]);
    }

    #[test]
    fn a_bad_setting_is_refused_with_its_cause() {
        for (settings, cause) in [
            (json!({"checks": []}), "from 1 to 8 checks"),
            (json!({"checks": [{"kind": "ping"}]}), "kind must be"),
            (json!({"checks": [{"kind": "tcp"}]}), "takes a port"),
            (json!({"checks": [{"kind": "http", "port": 80, "path": "/a\r\nb"}]}), "has no space"),
            (json!({"checks": [{"kind": "agent", "weight": 0}]}), "nonzero"),
            (json!({"passMark": 0}), "from 1 to 100"),
            (json!({"siteLabel": "a,b"}), "not a label's key"),
        ] {
            let refusal = Settings::deserialize(settings).unwrap_err().to_string();
            assert!(refusal.contains(cause), "{refusal}");
        }
    }
}
