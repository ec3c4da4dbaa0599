//! What a FlexVolume driver is told of a volume, and what it answers.

use holdfast_formats::{Invalid, invalid, sha256_hex};
use serde_json::{Value, json};

use super::driven::{Attach, Detail, Driven, Use};
use super::id::VolumeId;
use crate::blocker::{Blocker, Flaw};
use crate::model::{self, Bytes, FlexDriver, Key, Object, Strings};

#[derive(Clone, Debug, PartialEq)]
pub struct Flex {
    /// The JSON argument of the calls about the device.
    pub options: String,
    /// That of `mount`, which adds the pod and its Secret.
    pub mount_options: Bytes,
    /// A hash of what says which device is meant.
    pub identity: String,
    pub relabel: bool,
}

fn driver<'a>(it: &Use<'a>, source: &model::Flex) -> Result<&'a FlexDriver, Blocker> {
    let key = Key::FlexDriver(source.driver.clone());
    match it.objects.required(&key)? {
        Object::FlexDriver(driver) => Ok(driver),
        _ => Err(Blocker::object(&key, Flaw::Damaged)),
    }
}

/// A static pod must start with no control plane, so its volumes never wait for one.
fn entry(it: &Use<'_>, source: &model::Flex) -> Option<String> {
    let waits = driver(it, source).is_ok_and(|it| it.attach) && !it.pod.is_static();
    waits.then(|| format!("{}/{}", source.driver, it.name()))
}

pub(super) fn keys(it: &Use<'_>, source: &model::Flex) -> Vec<Key> {
    let others = [it.secret_key(source.secret_ref.as_ref()), entry(it, source).map(Key::Attached)];
    others.into_iter().flatten().chain([Key::FlexDriver(source.driver.clone())]).collect()
}

pub(super) fn resolve(it: &Use<'_>, source: &model::Flex) -> Result<Driven, Blocker> {
    let driver = driver(it, source)?;
    let pod = it.pod;
    let own = |(key, value): (&str, &str)| (format!("kubernetes.io/{key}"), value.to_owned());
    let access = if it.is_read_only() { "ro" } else { "rw" };
    let mut options: Strings = source.options.clone();
    options
        .extend([("fsType", source.fs_type.as_str()), ("readwrite", access), ("pvOrVolumeName", it.name())].map(own));
    let mut for_mount = options.clone();
    let identity = [
        ("pod.name", pod.metadata.name.as_str()),
        ("pod.namespace", &pod.metadata.namespace),
        ("pod.uid", pod.uid().as_str()),
        ("serviceAccount.name", &pod.spec.service_account_name),
    ];
    for_mount.extend(identity.map(own));
    for_mount.extend(pod.spec.security_context.fs_group.map(|group| own(("mounterArgs.FsGroup", &group.to_string()))));
    for (key, value) in it.secrets(it.secret_key(source.secret_ref.as_ref()))? {
        for_mount.extend([own((&format!("secret/{key}"), &holdfast_formats::base64::encode(&value.0)))]);
    }
    let options = json!(options).to_string();
    let mount_options = json!(for_mount).to_string().as_str().into();
    let identity = sha256_hex(json!([source.fs_type, source.options]).to_string().as_bytes());
    let detail = Detail::Flex(Flex { options, mount_options, identity, relabel: driver.selinux_relabel });
    let attach = match entry(it, source) {
        Some(entry) => it.attach(entry.clone(), &Key::Attached(entry), "the control plane"),
        None if driver.attach => Attach::ByNode,
        None => Attach::Never,
    };
    let id = VolumeId::Flex { driver: source.driver.clone(), name: it.name().into() };
    let driven = it.driven(id, &source.fs_type, detail);
    Ok(Driven { attach, ownership: driven.ownership.filter(|_| driver.fs_group), ..driven })
}

/// Reads what a call printed. `None` is a call that the driver does not have. Drivers are written against a reader
/// that takes both streams, and ignores the case of names.
pub fn answer(succeeded: bool, stdout: &[u8], stderr: &[u8]) -> Result<Option<Value>, Invalid> {
    let read = |bytes| serde_json::from_slice::<serde_json::Map<_, _>>(bytes).ok();
    let Some(fields) = read(stdout).or_else(|| read(stderr)) else {
        let said = String::from_utf8_lossy(&[stdout, stderr].concat()).trim().chars().take(300).collect::<String>();
        return Err(invalid!("its answer is not a JSON object: {said:?}"));
    };
    let answer: Value = fields.into_iter().map(|(key, value)| (key.to_ascii_lowercase(), value)).collect();
    match answer["status"].as_str() {
        Some("Not supported") => Ok(None),
        Some("Success") if succeeded => Ok(Some(answer)),
        Some("Success") => Err("it answered Success, and exited with an error".into()),
        _ => Err(answer["message"]
            .as_str()
            .map_or_else(|| format!("its status is {}", answer["status"]), String::from)
            .into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_answer_is_read_from_either_stream_and_only_success_succeeds() {
        let device = |it: Option<Value>| it.map(|it| it["device"].clone());
        let read = |succeeded, out: &str, err: &str| answer(succeeded, out.as_bytes(), err.as_bytes()).map(device);
        assert_eq!(read(true, r#"{"Status": "Success", "device": "/d"}"#, "noise"), Ok(Some(json!("/d"))));
        assert_eq!(read(false, "", r#"{"status": "Not supported"}"#), Ok(None));
        assert_eq!(read(false, r#"{"status": "Failure", "message": "no disk"}"#, ""), Err("no disk".into()));
        assert!(read(false, r#"{"status": "Success"}"#, "").is_err() && read(true, "{}", "").is_err());
        assert_eq!(
            read(true, "", "sh: jq: not found\n"),
            Err("its answer is not a JSON object: \"sh: jq: not found\"".into())
        );
    }
}
