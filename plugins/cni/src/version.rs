//! The released versions of the CNI specification.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::error::{BAD_ENVIRONMENT, Error, INCOMPATIBLE_VERSION};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "&'static str")]
pub enum Version {
    V0_1_0,
    V0_2_0,
    V0_3_0,
    V0_3_1,
    V0_4_0,
    V1_0_0,
    V1_1_0,
}
use Version::*;

impl Version {
    pub const ALL: [Version; 7] = [V0_1_0, V0_2_0, V0_3_0, V0_3_1, V0_4_0, V1_0_0, V1_1_0];
    pub const LATEST: Version = V1_1_0;

    /// CHECK came together with `prevResult` on DEL.
    pub fn has_check(self) -> bool {
        self >= V0_4_0
    }

    pub fn has_status_and_gc(self) -> bool {
        self >= V1_1_0
    }

    /// Fails unless this version has the verb. VERSION is asked before any is agreed.
    pub fn allows(self, verb: &str) -> Result<(), Error> {
        let available = match verb {
            "ADD" | "DEL" => true,
            "CHECK" => self.has_check(),
            "STATUS" | "GC" => self.has_status_and_gc(),
            _ => return Err(Error::new(BAD_ENVIRONMENT, format!("CNI_COMMAND: {verb:?} is not a CNI verb"))),
        };
        available.then_some(()).ok_or_else(|| Error::new(INCOMPATIBLE_VERSION, format!("version {self} has no {verb}")))
    }
}

impl From<Version> for &'static str {
    fn from(version: Version) -> Self {
        match version {
            V0_1_0 => "0.1.0",
            V0_2_0 => "0.2.0",
            V0_3_0 => "0.3.0",
            V0_3_1 => "0.3.1",
            V0_4_0 => "0.4.0",
            V1_0_0 => "1.0.0",
            V1_1_0 => "1.1.0",
        }
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str((*self).into())
    }
}

impl FromStr for Version {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        Version::ALL.into_iter().find(|&version| <&str>::from(version) == text).ok_or_else(|| {
            Error::new(INCOMPATIBLE_VERSION, format!("{text:?} is not one of the versions {}", listed(&Version::ALL)))
        })
    }
}

impl TryFrom<String> for Version {
    type Error = Error;

    fn try_from(text: String) -> Result<Self, Error> {
        text.parse()
    }
}

pub fn listed(versions: &[Version]) -> String {
    versions.iter().map(Version::to_string).collect::<Vec<_>>().join(", ")
}
