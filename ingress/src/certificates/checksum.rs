//! Tengine's SecretCheckSum: the algorithm, and which certificates it lets through.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;

use holdfast_controller::custom::{Checked, Custom};
use holdfast_formats::Invalid;
use holdfast_kube::{annotation, name};
use k8s_openapi::api::core::v1::{self, ObjectReference};
use kube::Resource;
use md5::{Digest, Md5};

use super::{Certificates, Pair, Secret, hex};
use crate::objects::Meta;
use crate::objects::crds::ChecksumSpec;

const VERSIONS: [&str; 2] = ["nginx.ingress.kubernetes.io/version", "fs.ingress.alibaba/version"];

#[derive(PartialEq)]
pub struct Checksum {
    pub reference: ObjectReference,
    meta: Meta,
    checksum: String,
    ids: Vec<String>,
}

/// The Secrets that count, each with its ID.
#[derive(Default)]
pub struct Gate(BTreeMap<String, (String, Arc<Pair>)>);

#[derive(PartialEq)]
pub enum Judgement {
    Accepted(Certificates),
    NoSecrets,
    NoChecksum,
    /// Against the newest checksum: the IDs that only it has, and those that only the Secrets have.
    Withheld {
        newest: Arc<Checksum>,
        missing: Vec<String>,
        unlisted: Vec<String>,
    },
}

/// `NUMBER-VERSION`
pub fn stem(secret: &v1::Secret) -> Result<String, Invalid> {
    let number = name(secret)
        .rsplit('-')
        .next()
        .and_then(|it| it.parse::<i64>().ok())
        .ok_or("its name does not end in a number")?;
    let version = VERSIONS.iter().find_map(|it| annotation(secret, it));
    let version = version.and_then(|it| it.parse::<i64>().ok()).filter(|it| *it != 0);
    Ok(format!("{number}-{}", version.ok_or("its version annotation is missing, 0 or no number")?))
}

pub fn digest(mut ids: Vec<&str>) -> String {
    ids.sort_unstable();
    hex(&Md5::digest(ids.join(",")))
}

impl Secret {
    pub fn id(&self) -> Result<(String, Arc<Pair>), Invalid> {
        let stem = self.stem.clone()?;
        let pair = self.pair.clone()?;
        Ok((format!("{stem}-{}", pair.sha), pair))
    }
}

impl Checksum {
    pub fn read<K: Custom<Spec: Into<ChecksumSpec>>>(object: Checked<K>) -> Self {
        let reference = object.object_ref(&());
        let meta = Meta::of(&object);
        let ChecksumSpec { checksum, ids, .. } = object.spec.map(Into::into).unwrap_or_default();
        Self { reference, meta, checksum: checksum.unwrap_or_default(), ids: ids.unwrap_or_default() }
    }
}

/// An ID that is there twice must be there twice on the other side.
fn lacking(all: &[&str], mut other: Vec<&str>) -> Vec<String> {
    all.iter()
        .filter(|id| other.iter().position(|it| it == *id).map(|at| other.swap_remove(at)).is_none())
        .map(|it| it.to_string())
        .collect()
}

impl Gate {
    pub fn judge<'a>(
        &mut self,
        secrets: impl Iterator<Item = (&'a String, &'a Arc<Secret>)>,
        sums: &[&Arc<Checksum>],
    ) -> Judgement {
        // One that no longer loads keeps the ID and the certificate that it had.
        let counted = secrets.filter_map(|(title, it)| {
            Some((title.clone(), it.id().ok().or_else(|| self.0.remove(title).filter(|_| it.pair.is_err()))?))
        });
        self.0 = counted.collect();
        let ids = Vec::from_iter(self.0.values().map(|it| it.0.as_str()));
        let newest =
            sums.iter().max_by_key(|it| (&it.meta.created, Reverse(format!("{}/{}", it.meta.namespace, it.meta.name))));
        let own = digest(ids.clone());
        match newest {
            _ if ids.is_empty() => Judgement::NoSecrets,
            None => Judgement::NoChecksum,
            _ if sums.iter().any(|it| it.checksum == own) => {
                Judgement::Accepted(self.0.iter().map(|(title, it)| (title.clone(), it.1.clone())).collect())
            }
            Some(&newest) => {
                let listed = Vec::from_iter(newest.ids.iter().map(String::as_str));
                Judgement::Withheld {
                    newest: newest.clone(),
                    missing: lacking(&listed, ids.clone()),
                    unlisted: lacking(&ids, listed),
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;
    use crate::objects::crds::SecretCheckSum;

    /// The IDs are those of Tengine-Ingress's published example.
    #[test]
    fn the_published_example_reproduces() {
        assert_eq!(
            digest(include_str!("published-ids.txt").lines().rev().collect()),
            "50d00d896e16a82a5fe3e9b741abf04e"
        );
    }

    #[test]
    fn an_id_starts_with_the_names_number_and_the_version() {
        for (name, nginx, alibaba, expected) in [
            ("shop-a-007", Some("12"), Some("3"), Some("7-12")),
            ("68", None, Some("3"), Some("68-3")),
            ("shop-7", Some("0"), Some("3"), None),
            ("shop-7", Some("v1"), None, None),
            ("shop-7", None, None, None),
            ("shop-7a", Some("1"), None, None),
        ] {
            let annotations = Value::from_iter(VERSIONS.into_iter().zip([nginx, alibaba]).filter(|it| it.1.is_some()));
            assert_eq!(
                stem(&from_value(json!({"metadata": {"name": name, "annotations": annotations}})).unwrap())
                    .ok()
                    .as_deref(),
                expected
            );
        }
    }

    #[test]
    fn a_secret_that_stops_loading_keeps_its_id_and_a_twin_must_be_listed_twice() {
        let made = rcgen::generate_simple_self_signed(["a".into()]).unwrap();
        let secret = |key: &str| {
            let metadata = json!({"name": "a-1", "annotations": {VERSIONS[0]: "1"}});
            Arc::new(Secret::read(
                from_value(json!({"metadata": metadata, "stringData": {"tls.crt": made.cert.pem(), "tls.key": key}}))
                    .unwrap(),
            ))
        };
        let good = secret(&made.signing_key.serialize_pem());
        let titles = ["x/a-1", "y/a-1"].map(String::from);
        let bad = secret(&rcgen::KeyPair::generate().unwrap().serialize_pem());
        let id = good.id().unwrap().0;
        let sum = from_value(json!({"spec": {"checksum": digest(vec![&id]), "ids": [id]}})).unwrap();
        let sum = Arc::new(Checksum::read::<SecretCheckSum>(sum));
        let mut gate = Gate::default();
        let mut judge = |all: &[&Arc<Secret>], sums: &[_]| gate.judge(titles.iter().zip(all.iter().copied()), sums);
        let accepted = Judgement::Accepted([(titles[0].clone(), good.pair.clone().unwrap())].into());
        assert!(judge(&[&bad], &[&sum]) == Judgement::NoSecrets && judge(&[&good], &[]) == Judgement::NoChecksum);
        assert!(judge(&[&good], &[&sum]) == accepted && judge(&[&bad], &[&sum]) == accepted);
        assert!(
            judge(&[&good, &good], &[&sum])
                == Judgement::Withheld { newest: sum.clone(), missing: vec![], unlisted: vec![id] }
        );
    }
}
