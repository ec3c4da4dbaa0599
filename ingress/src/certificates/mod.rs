//! The certificates in Secrets.

pub mod checksum;
pub mod publish;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use holdfast_formats::Invalid;
use holdfast_formats::x509::Certificate;
use holdfast_http::pem::{certificates, tidy};
use holdfast_http::tls::Identity;
use k8s_openapi::api::core::v1;
use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};
use serde::{Deserialize, Serialize};

/// Those that may be served, by their Secret's `NAMESPACE/NAME`.
pub type Certificates = BTreeMap<String, Arc<Pair>>;

#[derive(PartialEq)]
pub struct Secret {
    pub pair: Result<Arc<Pair>, Invalid>,
    /// `ca.crt`, or nothing.
    pub authorities: Arc<str>,
    /// The start of its ID, or why the checksum skips it.
    pub stem: Result<String, Invalid>,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(try_from = "Pem", into = "Pem")]
pub struct Pair {
    pem: Pem,
    pub identity: Identity,
    names: BTreeSet<String>,
    pub sha: String,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Pem {
    chain: String,
    key: String,
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|it| format!("{it:02x}")).collect()
}

impl TryFrom<Pem> for Pair {
    type Error = Invalid;

    fn try_from(pem: Pem) -> Result<Self, Invalid> {
        let identity = Identity::from_pem(pem.chain.as_bytes(), pem.key.as_bytes()).map_err(Invalid::of)?;
        let leaf = certificates(&tidy(pem.chain.as_bytes()))?.swap_remove(0);
        let names = Certificate::parse(&leaf)?.names.iter().map(|it| it.to_ascii_lowercase()).collect();
        Ok(Self { pem, identity, names, sha: hex(digest(&SHA1_FOR_LEGACY_USE_ONLY, &leaf).as_ref()) })
    }
}

impl From<Pair> for Pem {
    fn from(pair: Pair) -> Self {
        pair.pem
    }
}

impl PartialEq for Pair {
    fn eq(&self, other: &Self) -> bool {
        self.pem == other.pem
    }
}

impl Pair {
    pub fn covers(&self, host: &str) -> bool {
        self.names.contains(host)
            || host.split_once('.').is_some_and(|(_, rest)| self.names.contains(&format!("*.{rest}")))
    }
}

impl Secret {
    pub fn read(object: v1::Secret) -> Self {
        let file = |name: &str| -> String {
            let stored = || Some(String::from_utf8_lossy(&object.data.as_ref()?.get(name)?.0).into());
            object.string_data.as_ref().and_then(|it| it.get(name)).cloned().or_else(stored).unwrap_or_default()
        };
        let pair = Pair::try_from(Pem { chain: file("tls.crt"), key: file("tls.key") });
        Self { pair: pair.map(Arc::new), authorities: file("ca.crt").into(), stem: checksum::stem(&object) }
    }
}
