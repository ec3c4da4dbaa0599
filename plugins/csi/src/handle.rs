//! The id of a volume or snapshot, which is also the name of its folder.

use std::fmt;

use holdfast_formats::{Invalid, invalid};
use ring::digest::{SHA256, digest};
use serde::{Deserialize, Serialize};

/// Always one plain path component, so it cannot lead out of the pool.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Handle(String);

/// CSI's limit on a string.
const LONGEST: usize = 128;

impl Handle {
    /// None where no volume can have this id.
    pub fn parse(text: &str) -> Option<Self> {
        let plain = text.strip_prefix('_').unwrap_or(text);
        let is_plain = plain.starts_with(|it: char| it.is_ascii_alphanumeric())
            && plain.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte));
        (is_plain && text.len() <= LONGEST).then(|| Self(text.into()))
    }

    /// A plain name is its own handle. Any other gets its hash, after an underscore that no plain name starts with.
    pub fn of_name(name: &str) -> Self {
        Self::parse(name).filter(|_| !name.starts_with('_')).unwrap_or_else(|| {
            let hash = digest(&SHA256, name.as_bytes());
            Self(hash.as_ref().iter().fold("_".into(), |text, byte| format!("{text}{byte:02x}")))
        })
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl TryFrom<String> for Handle {
    type Error = Invalid;

    fn try_from(text: String) -> Result<Self, Invalid> {
        Self::parse(&text).ok_or_else(|| invalid!("{text:?} is not a handle"))
    }
}

impl fmt::Display for Handle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_handle_is_never_a_path_and_every_name_gets_its_own() {
        for text in ["", ".", "..", "../a", "a/b", "/etc", "_", "_..", "-a", "a\0", "a b", "é", &"a".repeat(129)] {
            assert_eq!(Handle::parse(text), None, "{text:?}");
            let hashed = Handle::of_name(text);
            assert_eq!(Handle::parse(hashed.as_str()).as_ref(), Some(&hashed));
            assert_ne!(Handle::of_name(hashed.as_str()), hashed);
        }
        assert_eq!(Handle::of_name("pvc-1.a_b").as_str(), "pvc-1.a_b");
    }
}
