//! The records of the objects that pods need. Those of Secrets, tokens and pods' keys are sealed.

use std::path::Path;

use holdfast_core::blocker::Blocker;
use holdfast_core::model::{Bytes, Entry, Key, Object, Objects};

use super::disk::{Disk, Shelf, peek};
use super::vault::{Lock, Vault};

pub(super) fn place(key: &Key) -> (Shelf, String) {
    let shelf = if key.is_secret() { Shelf::Secrets } else { Shelf::Objects };
    (shelf, serde_json::to_string(key).unwrap_or_default())
}

pub fn load(disk: &Disk, vault: &Vault) -> Objects {
    let entry = |object: Option<Object>| object.map_or(Entry::Absent, Entry::Found);
    let unseal = |(key, sealed): (Key, Bytes)| {
        let (shelf, name) = place(&key);
        match vault.unseal(&name, &sealed.0).and_then(|bytes| serde_json::from_slice(&bytes).ok()) {
            Some(object) => Some((key, entry(object))),
            None => match vault.lock {
                // It has an entry so that it is dropped, like any other, once no pod needs it.
                Some(lock) => Some((key, Entry::Unknown(Blocker::failed(lock)))),
                None => {
                    disk.set_aside(shelf, &name, "the store's key does not open it");
                    None
                }
            },
        }
    };
    let plain = disk.load::<(Key, _)>(Shelf::Objects).map(|(key, mut object)| {
        if let Some(Object::Attachment(it)) = &mut object {
            it.is_in_doubt = !it.is_up_to_node;
        }
        (key, entry(object))
    });
    Objects(plain.chain(disk.load(Shelf::Secrets).filter_map(unseal)).collect())
}

/// The value of every stored Secret and token, for another process than the agent. `None` where they cannot be opened.
pub fn secrets_in(own: &Path) -> Option<Vec<Bytes>> {
    let records = peek(own, Shelf::Secrets);
    let vault = Vault::peek(own);
    let mut all = Vec::new();
    for (key, sealed) in records.into_iter().flat_map(serde_json::from_value::<(Key, Bytes)>) {
        match serde_json::from_slice(&vault.as_ref()?.unseal(&place(&key).1, &sealed.0).unwrap_or_default()) {
            Ok(Some(Object::Data(data))) => all.extend(data.values.into_values()),
            Ok(Some(Object::Token(token))) => all.push(token),
            Ok(Some(Object::PodCertificate(it))) => all.push(it.key),
            _ => {}
        }
    }
    Some(all)
}

pub fn save(disk: &Disk, vault: &Vault, key: &Key, entry: &Entry) {
    let object = match entry {
        // What was applied has a record already.
        _ if key.is_local() => return,
        Entry::Found(object) => Some(object),
        Entry::Absent => None,
        Entry::Unknown(_) => return,
    };
    match place(key) {
        // The cluster has the original, and the old copy is all that keeps a new key from being made.
        (shelf @ Shelf::Secrets, name) if vault.lock.is_some_and(Lock::gives_way) => disk.remove(shelf, &name),
        (Shelf::Secrets, _) if vault.lock.is_some() => {}
        (shelf @ Shelf::Secrets, name) => {
            let sealed = vault.seal(&name, &serde_json::to_vec(&object).unwrap_or_default());
            disk.set(shelf, &name, Some(&(key, Bytes(sealed.into()))));
        }
        (shelf, name) => disk.set(shelf, &name, Some(&(key, object))),
    }
}

pub fn remove(disk: &Disk, key: &Key) {
    let (shelf, name) = place(key);
    disk.remove(shelf, &name);
}
