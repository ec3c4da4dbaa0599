//! The certificates in a projected volume: the authorities that the cluster publishes, and the pod's own.

use std::collections::BTreeSet;

use holdfast_formats::{Invalid, invalid};
use serde_json::Value;

use crate::blocker::{Blocker, Flaw};
use crate::model::{Bytes, CertificateFiles, CertificateKey, Key, Name, Object, Objects, Pod, TrustFile, Volume};

pub const KEY_TYPES: [&str; 6] = ["ECDSAP256", "ECDSAP384", "ECDSAP521", "ED25519", "RSA3072", "RSA4096"];

const END: &str = "-----END CERTIFICATE-----";

pub fn bundles_of(file: &TrustFile) -> Key {
    let (field, value) = match &file.name {
        Some(name) => ("metadata.name", name.as_str()),
        None => ("spec.signerName", file.signer_name.as_deref().unwrap_or_default()),
    };
    Key::TrustBundles(format!("{field}={value}"))
}

pub fn key_of(pod: &Pod, volume: &Volume, source: usize, files: &CertificateFiles) -> Key {
    Key::PodCertificate(Box::new(CertificateKey {
        pod: Name::new(&pod.metadata.namespace, &pod.metadata.name),
        uid: pod.uid().clone(),
        account: pod.spec.service_account_name.clone(),
        volume: volume.name.clone(),
        source,
        signer: files.signer_name.clone(),
        key_type: files.key_type.clone(),
        seconds: files.max_expiration_seconds,
        annotations: files.user_annotations.clone(),
    }))
}

/// Every certificate of the chosen bundles, once.
pub(super) fn trusted(file: &TrustFile, objects: &Objects) -> Result<Bytes, Blocker> {
    let key = bundles_of(file);
    let all = match objects.optional(&key)? {
        Some(Object::TrustBundles(all)) => Some(all),
        Some(_) => return Err(Blocker::object(&key, Flaw::Damaged)),
        None => None,
    };
    let is_chosen = |labels| file.name.is_some() || file.label_selector.as_ref().is_some_and(|it| it.matches(labels));
    let chosen = all.into_iter().flatten().filter(|(_, it)| is_chosen(&it.labels));
    let blocks: BTreeSet<String> = chosen.flat_map(|(_, it)| blocks(&it.pem)).collect();
    if blocks.is_empty() && !file.optional {
        return Err(Blocker::object(&key, Flaw::Missing));
    }
    Ok(String::from_iter(blocks).as_str().into())
}

/// The API server has checked that all are certificates, and lets any text stand between them.
fn blocks(pem: &str) -> impl Iterator<Item = String> {
    pem.split_inclusive(END).filter_map(|part| {
        let block = &part[part.find("-----BEGIN CERTIFICATE-----")?..];
        Some(block.lines().flat_map(|line| [line.trim(), "\n"]).collect())
    })
}

/// The paths and contents of the files with the pod's key and chain.
pub(super) fn own<'a>(
    key: &Key,
    files: &'a CertificateFiles,
    objects: &Objects,
) -> Result<Vec<(&'a str, Bytes)>, Blocker> {
    let Object::PodCertificate(it) = objects.required(key)? else { return Err(Blocker::object(key, Flaw::Damaged)) };
    let all = [
        (files.credential_bundle_path.as_str(), Bytes([&*it.key.0, &*it.chain.0].concat().into())),
        (&files.key_path, it.key.clone()),
        (&files.certificate_chain_path, it.chain.clone()),
    ];
    Ok(all.into_iter().filter(|(path, _)| !path.is_empty()).collect())
}

/// What the signer has made of a PodCertificateRequest. `None` while it has not answered.
pub fn verdict(request: &Value) -> Option<Result<(), Invalid>> {
    let conditions = request["status"]["conditions"].as_array().into_iter().flatten();
    conditions.filter(|it| it["status"] == "True").find_map(|it| {
        let [kind, reason, message] = ["type", "reason", "message"].map(|field| it[field].as_str().unwrap_or_default());
        match kind {
            "Issued" => Some(Ok(())),
            "Denied" | "Failed" => Some(Err(invalid!("{}: {reason}: {message}", kind.to_lowercase()))),
            _ => None,
        }
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::model::Entry;

    fn block(body: &str) -> String {
        format!("-----BEGIN CERTIFICATE-----\n{body}\n{END}\n")
    }

    #[test]
    fn a_signers_bundles_are_chosen_by_their_labels_and_joined_without_repeats() {
        let file = |fields| serde_json::from_value::<TrustFile>(fields).unwrap();
        let key = bundles_of(&file(json!({"signerName": "shop.test/tills"})));
        let bundle = |name: &str, live: &str, pem: String| {
            let metadata = json!({"name": name, "labels": {"live": live}});
            Entry::decode(&key, &json!({"metadata": metadata, "spec": {"trustBundle": pem}}))
        };
        let all = [
            bundle("a", "yes", format!("a note\n{}{}", block("B"), block("A"))),
            bundle("b", "yes", block("A").replace('\n', "\r\n")),
            bundle("c", "no", block("C")),
        ];
        let objects = Objects([(key, all.into_iter().fold(Entry::Absent, |all, it| all.after(it, false)))].into());
        let content = |selector: Value, optional: bool| {
            let file = file(json!({"signerName": "shop.test/tills", "labelSelector": selector, "optional": optional}));
            trusted(&file, &objects).ok().map(|it| it.text().unwrap().to_owned())
        };
        assert_eq!(content(json!({"matchLabels": {"live": "yes"}}), false), Some(block("A") + &block("B")));
        assert_eq!(content(json!({}), false), Some(["A", "B", "C"].map(block).concat()));
        assert_eq!([content(Value::Null, false), content(Value::Null, true)], [None, Some(String::new())]);
    }
}
