//! Who is calling, and so whose answers may be given back.
//!
//! The node cannot check a token offline, and believes nothing that a stranger's token says of its holder. A token
//! that the node obtained stands for its service account. Any other credential stands only for itself.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use holdfast_formats::sha256_hex;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::model::TokenKey;

/// The one owner of all that was given for credentials that the node did not obtain.
pub const STRANGERS: &str = "strangers";

/// Names an answer and its file: `OWNER-CREDENTIAL-REQUEST`. Anyone may read a name, so each part is a digest.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key(String);

/// A service account, as seen through tokens for one audience.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Account {
    owner: String,
    credential: String,
}

/// The `Authorization` headers of a request.
pub struct Credential {
    pub digest: String,
    expiry: Option<i64>,
}

#[derive(Clone, Debug)]
pub struct Identity {
    account: Account,
    impersonation: String,
    /// Counts only for a stranger.
    expiry: Option<i64>,
}

fn digest(value: Value) -> String {
    sha256_hex(value.to_string().as_bytes()).chars().take(32).collect()
}

fn claims(token: &[u8]) -> Value {
    let payload = token.split(|byte| *byte == b'.').nth(1).and_then(|part| URL_SAFE_NO_PAD.decode(part).ok());
    payload.and_then(|it| serde_json::from_slice(&it).ok()).unwrap_or_default()
}

pub fn owner(namespace: &str, account: &str) -> String {
    digest(json!([namespace, account]))
}

impl Key {
    /// `None` for the name of a file that holds no answer.
    pub fn of_file(name: &str) -> Option<Self> {
        let is_part =
            |part: &str| part == STRANGERS || part.len() == 32 && part.bytes().all(|it| it.is_ascii_hexdigit());
        (name.split('-').count() == 3 && name.split('-').all(is_part)).then(|| Self(name.into()))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn owner(&self) -> &str {
        self.0.split('-').next().unwrap_or_default()
    }
}

impl Account {
    /// An account that is made again under the same name has another UID, and is another account.
    pub fn of(key: &TokenKey, token: &[u8]) -> Self {
        let credential = digest(json!([key.audience, claims(token)["kubernetes.io"]["serviceaccount"]["uid"]]));
        Self { owner: owner(&key.pod.namespace, &key.account), credential }
    }
}

impl Credential {
    pub fn of_token(token: &[u8]) -> Self {
        Self { digest: digest(json!({"bearer": token})), expiry: claims(token)["exp"].as_f64().map(|it| it as i64) }
    }

    /// Reads the first header as the API server does. Several make a credential of their own.
    pub fn of_headers(values: &[&[u8]]) -> Self {
        let mut words = values.first().copied().unwrap_or_default().trim_ascii().split(|byte| *byte == b' ');
        let token = words.next().filter(|scheme| scheme.eq_ignore_ascii_case(b"bearer")).and(words.next());
        match token.map(Self::of_token) {
            Some(one) if values.len() == 1 => one,
            first => Self { digest: digest(json!(values)), expiry: first.and_then(|it| it.expiry) },
        }
    }
}

impl Identity {
    /// `account` is given where the node obtained this credential for a pod that still runs.
    pub fn new(credential: Credential, account: Option<Account>, mut impersonation: Vec<(&str, &[u8])>) -> Self {
        impersonation.sort_by_key(|(name, _)| *name);
        let expiry = credential.expiry.filter(|_| account.is_none());
        let account = account.unwrap_or(Account { owner: STRANGERS.into(), credential: credential.digest });
        Self { account, impersonation: digest(json!(impersonation)), expiry }
    }

    pub fn has_expired(&self, now: Timestamp) -> bool {
        self.expiry.is_some_and(|expiry| expiry <= now.as_second())
    }

    pub fn is_stranger(&self) -> bool {
        self.account.owner == STRANGERS
    }

    /// Whether the answer was given for this credential, as whomever it acted.
    pub fn was_given(&self, key: &Key) -> bool {
        key.0.split('-').take(2).eq([&self.account.owner, &self.account.credential])
    }

    pub(super) fn key(&self, request: [&str; 3]) -> Key {
        let Account { owner, credential } = &self.account;
        Key(format!("{owner}-{credential}-{}", digest(json!([self.impersonation, request]))))
    }
}
