//! The pods and objects that were applied on this node. The store is their only home, so a change is on the disk
//! before anything acts on it.

use std::path::Path;

use holdfast_core::blocker::Blocker;
use holdfast_core::local::check::declarations;
use holdfast_core::local::item::{Content, Id, Item, Kind};
use holdfast_core::model::{Bytes, Entry, Object, Origin};
use holdfast_core::pod::roster::Trust;
use holdfast_core::volume::declared::Declaration;
use holdfast_formats::sha256_hex;
use holdfast_host::task::blocking;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_json::value::RawValue;
use tokio::sync::Mutex;

use crate::disk::{Shelf, peek};
use crate::vault::Vault;
use crate::{Error, Store, unread};

/// The senior first. The lock is held from a change's check until it is published.
pub struct Applied(pub Mutex<Vec<Item>>);

#[derive(Serialize, Deserialize)]
pub struct Record {
    id: Id,
    /// A pod's. An edited pod gets a new one.
    uid: String,
    seniority: u64,
    manifest: Manifest,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
enum Manifest {
    Plain(Value),
    Sealed(Bytes),
}

fn place(id: &Id) -> (Shelf, String) {
    (if id.kind == Kind::Pod { Shelf::LocalPods } else { Shelf::LocalObjects }, id.to_string())
}

impl Record {
    /// `manifest` is from [`Id::tidy`].
    pub fn new(store: &Store, id: Id, manifest: Value, seniority: u64) -> Result<Self, Error> {
        let manifest = match (id.kind, store.vault.lock) {
            (Kind::Secret, Some(lock)) => return Err(Error::Locked(lock)),
            (Kind::Secret, None) => {
                Manifest::Sealed(Bytes(store.vault.seal(&place(&id).1, manifest.to_string().as_bytes()).into()))
            }
            _ => Manifest::Plain(manifest),
        };
        Ok(Self { id, uid: format!("{:032x}", fastrand::u128(..)), seniority, manifest })
    }

    pub fn read(&self, store: &Store, node: &str) -> Result<Item, Error> {
        let id = self.id.clone();
        let seniority = self.seniority;
        let manifest = match (&self.manifest, store.vault.lock) {
            (Manifest::Plain(manifest), _) => manifest.clone(),
            (Manifest::Sealed(_), Some(lock)) => {
                let entry = Entry::Unknown(Blocker::failed(lock));
                let content = Content::Declared(Declaration::Object(id.data_key(), entry));
                return Ok(Item { id, hash: String::new(), is_immutable: false, seniority, content });
            }
            (Manifest::Sealed(sealed), None) => (store.vault.unseal(&place(&id).1, &sealed.0))
                .and_then(|bytes| serde_json::from_slice(&bytes).ok())
                .ok_or(Error::WrongKey)?,
        };
        let hash = sha256_hex(manifest.to_string().as_bytes());
        let is_immutable = manifest["immutable"] == true;
        Ok(Item { content: Content::read(&id, manifest, &self.uid, node)?, id, hash, is_immutable, seniority })
    }
}

impl Applied {
    pub fn open(store: &Store, node: &str) -> Self {
        let read = |record: Record| {
            let (shelf, key) = place(&record.id);
            record.read(store, node).inspect_err(|why| store.disk.set_aside(shelf, &key, &why.to_string())).ok()
        };
        let records = [Shelf::LocalPods, Shelf::LocalObjects].into_iter().flat_map(|shelf| store.disk.load(shelf));
        let mut items: Vec<Item> = records.filter_map(read).collect();
        items.sort_by_key(|it| it.seniority);
        publish(store, &items, store.disk.has_damage(Shelf::LocalPods));
        Self(Mutex::new(items))
    }
}

/// The values of the local Secrets, for another process than the agent. `None` where they cannot be opened.
pub fn secrets_in(own: &Path) -> Option<Vec<Bytes>> {
    let vault = Vault::peek(own);
    let mut all = Vec::new();
    for Record { id, manifest, .. } in peek(own, Shelf::LocalObjects).into_iter().flat_map(serde_json::from_value) {
        let Manifest::Sealed(sealed) = manifest else { continue };
        let manifest = vault.as_ref()?.unseal(&place(&id).1, &sealed.0).unwrap_or_default();
        if let Ok(Content::Declared(Declaration::Object(_, Entry::Found(Object::Data(data))))) =
            Content::read(&id, serde_json::from_slice(&manifest).unwrap_or_default(), "", "")
        {
            all.extend(data.values.into_values());
        }
    }
    Some(all)
}

/// Whether this object's record was set aside, or could not be read. Applying or deleting the object settles that.
pub fn is_damaged(store: &Store, id: &Id) -> bool {
    let (shelf, key) = place(id);
    store.disk.aside(shelf, &key).exists() || store.disk.check_loaded(shelf, &key).is_err()
}

/// Writes or removes records, and then has the node follow `after`. If the disk refuses, all stays as it was.
pub async fn commit(store: &Store, changes: &[(Id, Option<Record>)], after: &[Item]) -> Result<(), Error> {
    let disk = &store.disk;
    let mut earlier = Vec::new();
    for (id, _) in changes {
        let (shelf, key) = place(id);
        let old = match disk.get(shelf, &key).await {
            Ok(old) => old.and_then(|it| RawValue::from_string(String::from_utf8(it).ok()?).ok()),
            // The change is the remedy for a record that is damaged, or that the agent has never read.
            Err(unread::Error::Damaged(_)) => None,
            Err(_) if disk.check_loaded(shelf, &key).is_err() => None,
            Err(error) => return Err(error.into()),
        };
        earlier.push(old);
    }
    let mut paths = vec![store.key_record()];
    let mut asides = Vec::new();
    for (id, record) in changes {
        let (shelf, key) = place(id);
        disk.set(shelf, &key, record.as_ref());
        paths.push(disk.path(shelf, &key));
        asides.push(disk.aside(shelf, &key));
    }
    if let Err(why) = disk.flush_only(&paths).await {
        for ((id, _), old) in changes.iter().zip(earlier) {
            let (shelf, key) = place(id);
            disk.set(shelf, &key, old.as_ref());
        }
        return Err(why);
    }
    let disk = disk.clone();
    let has_damage = blocking(move || {
        asides.iter().for_each(|it| drop(std::fs::remove_file(it)));
        disk.has_damage(Shelf::LocalPods)
    });
    publish(store, after, has_damage.await);
    Ok(())
}

fn publish(store: &Store, items: &[Item], has_damage: bool) {
    store.declared.send_modify(|all| drop(all.insert(Origin::Local, declarations(items))));
    let pods = items.iter().filter_map(|it| if let Content::Pod(it) = &it.content { Some(it.clone()) } else { None });
    store.roster.send_modify(|roster| {
        roster.statics.insert(Origin::Local, pods.collect());
        // The pod of a damaged record may still run, and nobody has asked for it to go.
        roster.trust.insert(Origin::Local, if has_damage { Trust::Partial } else { Trust::Synced });
    });
}
