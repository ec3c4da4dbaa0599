//! The files that a ConfigMap, Secret, downward or projected volume holds.

use std::collections::BTreeMap;

use holdfast_formats::invalid;
use holdfast_formats::names::is_inside;

use super::certificates;
use crate::blocker::{Blocker, Flaw};
use crate::model::{Bytes, Downward, Key, KeyFiles, Name, Object, Objects, Pod, TokenFile, Volume};
use crate::pod::field::{self, Place};
use crate::pod::needs;

const DEFAULT_MODE: u32 = 0o644;

/// By path within the volume, with no `.` parts or doubled slashes.
pub type Files = BTreeMap<String, File>;

#[derive(Clone, Debug, PartialEq, Hash)]
pub struct File {
    pub content: Bytes,
    pub mode: u32,
    pub owner: Option<u32>,
}

struct Gathering<'a> {
    pod: &'a Pod,
    objects: &'a Objects,
    mode: u32,
    /// The volume's `defaultUser`.
    user: Option<u32>,
    files: Files,
}

pub fn of(pod: &Pod, volume: &Volume, place: &Place, objects: &Objects) -> Result<Files, Blocker> {
    let keyed = volume.config_map.as_ref().or(volume.secret.as_ref());
    let mode = (keyed.and_then(|it| it.default_mode))
        .or(volume.downward_api.as_ref().and_then(|it| it.default_mode))
        .or(volume.projected.as_ref().and_then(|it| it.default_mode));
    let user = (keyed.and_then(|it| it.default_user))
        .or(volume.downward_api.as_ref().and_then(|it| it.default_user))
        .or(volume.projected.as_ref().and_then(|it| it.default_user));
    let mut all = Gathering { pod, objects, user, mode: mode.unwrap_or(DEFAULT_MODE), files: Files::new() };
    all.keyed(Key::ConfigMap, volume.config_map.as_deref())?;
    all.keyed(Key::Secret, volume.secret.as_deref())?;
    all.downward(volume.downward_api.as_ref(), place)?;
    for (index, source) in volume.projected.iter().flat_map(|it| &it.sources).enumerate() {
        all.keyed(Key::ConfigMap, source.config_map.as_deref())?;
        all.keyed(Key::Secret, source.secret.as_deref())?;
        all.downward(source.downward_api.as_ref(), place)?;
        source.service_account_token.iter().try_for_each(|file| all.token(file))?;
        if let Some(file) = &source.cluster_trust_bundle {
            all.credential(&file.path, certificates::trusted(file, objects)?, file.user)?;
        }
        if let Some(files) = &source.pod_certificate {
            let key = certificates::key_of(pod, volume, index, files);
            for (path, content) in certificates::own(&key, files, objects)? {
                all.credential(path, content, files.user)?;
            }
        }
    }
    Ok(all.files)
}

impl Gathering<'_> {
    fn add(&mut self, path: &str, content: Bytes, mode: Option<u32>, owner: Option<u32>) -> Result<(), Blocker> {
        let clean = path.split('/').filter(|part| !matches!(*part, "" | ".")).collect::<Vec<_>>().join("/");
        // Names that begin with two dots are the writer's own.
        if clean.is_empty() || clean.starts_with("..") || !is_inside(path) {
            return Err(invalid!("{path:?} cannot be a file in a volume").into());
        }
        let mode = mode.unwrap_or(self.mode) & 0o777;
        let group_read = if self.pod.spec.security_context.fs_group.is_some() { 0o440 } else { 0 };
        self.files.insert(clean, File { content, mode: mode | group_read, owner: owner.or(self.user) });
        Ok(())
    }

    fn keyed(&mut self, kind: fn(Name) -> Key, source: Option<&KeyFiles>) -> Result<(), Blocker> {
        let Some(source) = source else { return Ok(()) };
        let key = kind(Name::new(&self.pod.metadata.namespace, &source.name));
        let Some(data) = self.objects.data(&key, source.optional)? else { return Ok(()) };
        for (name, content) in data.values.iter().chain(&data.binary).filter(|_| source.items.is_empty()) {
            self.add(name, content.clone(), None, None)?;
        }
        for item in &source.items {
            match data.values.get(&item.key).or(data.binary.get(&item.key)) {
                Some(content) => self.add(&item.path, content.clone(), item.mode, item.user)?,
                None if source.optional => {}
                None => return Err(Blocker::object(&key, Flaw::NoKeyForFile(item.key.clone()))),
            }
        }
        Ok(())
    }

    fn downward(&mut self, source: Option<&Downward>, place: &Place) -> Result<(), Blocker> {
        for item in source.iter().flat_map(|it| &it.items) {
            self.add(&item.path, field::of_file(self.pod, place, item)?.as_str().into(), item.mode, item.user)?;
        }
        Ok(())
    }

    fn token(&mut self, file: &TokenFile) -> Result<(), Blocker> {
        let key = needs::token_key(self.pod, file);
        let Object::Token(token) = self.objects.required(&key)? else {
            return Err(Blocker::object(&key, Flaw::Damaged));
        };
        self.credential(&file.path, token.clone(), file.user)
    }

    /// Where one user or a group is known to read it, nobody else can.
    fn credential(&mut self, path: &str, content: Bytes, user: Option<u32>) -> Result<(), Blocker> {
        let security = &self.pod.spec.security_context;
        let containers = self.pod.spec.init_containers.iter().chain(&self.pod.spec.containers);
        let mut users =
            containers.map(|it| it.security_context.as_ref().and_then(|it| it.run_as_user).or(security.run_as_user));
        let common = users.next().flatten().filter(|first| users.all(|user| user == Some(*first)));
        let owner = user.or(self.user).or(common);
        self.add(path, content, owner.or(security.fs_group).map(|_| 0o600), owner)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::pod::fixture::{name, objects, pod};

    fn listing(security: Value, sources: Value) -> Result<Vec<String>, Blocker> {
        let volume = json!({"name": "v", "projected": {"defaultMode": 0o444, "sources": sources}});
        let pod = pod(json!({"securityContext": security, "volumes": [volume]}));
        let objects = objects([
            (Key::ConfigMap(name("settings")), json!({"data": {"a": "1"}, "binaryData": {"b": "Mg=="}})),
            (Key::Secret(name("gone")), Value::Null),
            (needs::token_key(&pod, &TokenFile::default()), json!({"status": {"token": "t"}})),
        ]);
        let files = of(&pod, &pod.spec.volumes[0], &Place::default(), &objects)?;
        Ok(files
            .iter()
            .map(|(path, it)| format!("{path} {} {:o} {:?}", it.content.text().unwrap(), it.mode, it.owner))
            .collect())
    }

    #[test]
    fn every_source_adds_its_files() {
        let sources = json!([
            {"configMap": {"name": "settings"}},
            {"configMap": {"name": "settings", "items": [{"key": "b", "path": "./deep//b", "mode": 0o400}]}},
            {"secret": {"name": "gone", "optional": true}},
            {"downwardAPI": {"items": [{"path": "ns", "fieldRef": {"fieldPath": "metadata.namespace"}}]}},
        ]);
        let expected = ["a 1 444 None", "b 2 444 None", "deep/b 2 400 None", "ns shop 444 None"];
        assert_eq!(listing(json!({}), sources).unwrap(), expected);
    }

    #[test]
    fn a_token_is_private_where_its_reader_is_known() {
        let token = |security| listing(security, json!([{"serviceAccountToken": {"path": "token"}}])).unwrap();
        assert_eq!(token(json!({})), ["token t 444 None"]);
        assert_eq!(token(json!({"runAsUser": 5})), ["token t 600 Some(5)"]);
        assert_eq!(token(json!({"fsGroup": 7})), ["token t 640 None"]);
    }

    #[test]
    fn a_missing_key_is_named() {
        let sources = json!([{"configMap": {"name": "settings", "items": [{"key": "c", "path": "c"}]}}]);
        assert_eq!(listing(json!({}), sources).unwrap_err().to_string(), "configmap \"settings\" has no key \"c\"");
    }
}
