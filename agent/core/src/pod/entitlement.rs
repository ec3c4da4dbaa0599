//! A pod's right to an image that is on the node. One that was pulled with a pod's credentials is not every pod's to run.
//!
//! The records are the kubelet's own, in its format, so that each agent honours what the other pulled.

use std::collections::BTreeMap;

use holdfast_formats::sha256_hex;
use jiff::Timestamp;
use serde::Serialize;
use serde_json::{Value, json};

use super::image;
use crate::model::{api_struct, whole_seconds};

const API_VERSION: &str = "kubelet.config.k8s.io/v1beta1";
/// The most holders of each kind that a record lists for one name. The oldest gives way, and pulls again if it is still here.
const MAX_HOLDERS: usize = 100;

/// `imagePullCredentialsVerificationPolicy`: which images any pod may run.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Exempt {
    All,
    /// Those that no agent pulled.
    #[default]
    Preloaded,
    /// Those with one of these names, or below one that ends in `/*`.
    Listed(Vec<String>),
}

/// Whose credentials a login is.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Source {
    /// The node's own, or none at all.
    #[default]
    Node,
    Secret(Holder),
    Account(Holder),
}

api_struct! {
    /// A Secret or a service account.
    #[derive(Serialize)]
    pub struct Holder {
        pub uid: String,
        pub namespace: String,
        pub name: String,
        /// Of a Secret's login.
        #[serde(skip_serializing_if = "String::is_empty")]
        pub credential_hash: String,
    }

    /// With which credentials one image was pulled, by each name that was used.
    pub struct Record { pub credential_mapping: BTreeMap<String, Holders> }

    #[derive(Serialize)]
    pub struct Holders {
        #[serde(skip_serializing_if = "Vec::is_empty")]
        kubernetes_secrets: Vec<Holder>,
        #[serde(skip_serializing_if = "Vec::is_empty")]
        kubernetes_service_accounts: Vec<Holder>,
        #[serde(skip_serializing_if = "std::ops::Not::not")]
        node_pods_accessible: bool,
    }
}

/// The name of the file about an image's id, or about the pull of a name.
pub fn file_name(image: &str) -> String {
    format!("sha256-{}", sha256_hex(image.as_bytes()))
}

/// The note that a pull of this name has begun.
pub fn intent(image: &str) -> Value {
    json!({"apiVersion": API_VERSION, "kind": "ImagePullIntent", "image": image})
}

/// The kubelet's hash of a login: of the JSON that Go makes of it.
pub fn credential_hash(username: &str, password: &str, email: &str) -> String {
    let fields = [("username", username), ("password", password), ("email", email)];
    let members = fields.iter().filter(|it| !it.1.is_empty()).map(|(name, text)| format!("\"{name}\":{}", json!(text)));
    let escaped = |it: char| match it {
        '<' | '>' | '&' | '\u{2028}' | '\u{2029}' => format!("\\u{:04x}", u32::from(it)),
        _ => it.into(),
    };
    let members: String = Vec::from_iter(members).join(",").chars().map(escaped).collect();
    sha256_hex(format!("{{{members}}}").as_bytes())
}

impl Exempt {
    /// Whether a pod with these credentials may run the image that it calls `name`. With no record it was preloaded.
    pub fn allows(&self, name: &str, record: Option<&Record>, sources: &[&Source]) -> bool {
        let covers = |pattern: &String| match pattern.strip_suffix('*') {
            Some(prefix) => image::untagged(name).starts_with(prefix),
            None => image::untagged(name) == pattern,
        };
        let is_exempt = match self {
            Self::All => true,
            Self::Preloaded => record.is_none(),
            Self::Listed(patterns) => patterns.iter().any(covers),
        };
        let all = record.iter().flat_map(|it| &it.credential_mapping);
        let mut all = all.filter(|(pulled_as, _)| image::repository(pulled_as) == image::repository(name));
        is_exempt || all.any(|(_, it)| it.node_pods_accessible || sources.iter().any(|source| it.has(source)))
    }
}

impl Holder {
    fn is(&self, other: &Self) -> bool {
        (&self.uid, &self.namespace, &self.name) == (&other.uid, &other.namespace, &other.name)
    }
}

impl Holders {
    /// A Secret keeps its right when its password changes, and a copy of it has the same right.
    fn has(&self, source: &Source) -> bool {
        match source {
            Source::Node => false,
            Source::Secret(own) => {
                self.kubernetes_secrets.iter().any(|it| it.is(own) || it.credential_hash == own.credential_hash)
            }
            Source::Account(own) => self.kubernetes_service_accounts.iter().any(|it| it.is(own)),
        }
    }
}

impl Record {
    /// Notes that `source` has pulled the image as `name`.
    pub fn add(&mut self, name: &str, source: &Source) {
        let holders = self.credential_mapping.entry(image::untagged(name).into()).or_default();
        let (list, holder) = match source {
            Source::Secret(it) if !holders.node_pods_accessible => (&mut holders.kubernetes_secrets, it),
            Source::Account(it) if !holders.node_pods_accessible => (&mut holders.kubernetes_service_accounts, it),
            _ => return *holders = Holders { node_pods_accessible: true, ..Holders::default() },
        };
        if !list.contains(holder) {
            list.retain(|it| !it.is(holder));
            list.drain(..list.len().saturating_sub(MAX_HOLDERS - 1));
            list.push(holder.clone());
        }
    }

    pub fn to_file(&self, id: &str, now: Timestamp) -> Value {
        json!({
            "apiVersion": API_VERSION,
            "kind": "ImagePulledRecord",
            "lastUpdatedTime": whole_seconds(now),
            "imageRef": id,
            "credentialMapping": self.credential_mapping,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn secret(uid: &str, password: &str) -> Source {
        let credential_hash = credential_hash("till", password, "");
        Source::Secret(Holder { uid: uid.into(), namespace: "shop".into(), name: "login".into(), credential_hash })
    }

    #[test]
    fn a_private_image_is_for_the_secret_that_pulled_it_and_for_its_copies() {
        let mut record = Record::default();
        record.add("app:1", &secret("u1", "otter"));
        let allows = |record: &Record, name, source: Source| Exempt::Preloaded.allows(name, Some(record), &[&source]);
        assert!(allows(&record, "docker.io/library/app:2", secret("u1", "changed")));
        assert!(allows(&record, "app", secret("u2", "otter")));
        assert!(!allows(&record, "app", secret("u2", "guess")));
        assert!(!allows(&record, "app", Source::Node));
        assert!(!allows(&record, "other.test/app", secret("u1", "otter")));
        record.add("app:1", &Source::Node);
        record.add("app:1", &secret("u1", "otter"));
        assert!(Exempt::Preloaded.allows("app:1", Some(&record), &[]));
    }

    #[test]
    fn the_policy_says_which_images_need_no_right() {
        let listed = Exempt::Listed(vec!["r.test/base/*".into(), "r.test/app".into()]);
        let cases = [
            (Exempt::All, "r.test/x", true, true),
            (Exempt::Preloaded, "r.test/x", false, true),
            (Exempt::Preloaded, "r.test/x", true, false),
            (Exempt::Listed(Vec::new()), "r.test/x", false, false),
            (listed.clone(), "r.test/base/os:1", true, true),
            (listed.clone(), "r.test/app:1", true, true),
            (listed, "r.test/apple:1", false, false),
        ];
        for (policy, name, was_pulled, expected) in cases {
            let record = was_pulled.then(Record::default);
            assert_eq!(policy.allows(name, record.as_ref(), &[]), expected, "{policy:?} {name}");
        }
    }

    #[test]
    fn a_login_is_hashed_in_the_form_that_go_gives_it() {
        let go = br#"{"username":"a\u0026b","password":"\u003c\"\u003e"}"#;
        assert_eq!(credential_hash("a&b", "<\">", ""), sha256_hex(go));
    }
}
