//! One file of the store: JSON with a checksum, replaced whole. All of it blocks.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use holdfast_formats::sha256_hex;
use holdfast_sys::file::{Draft, cause, if_present, make_folder_durably, sync_parent};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;

use super::unread::{self, Error};

/// The extension of a record that is set aside.
pub const DAMAGED: &str = "damaged";

/// What a file is to hold; `None` is gone.
pub type Content = Option<Arc<[u8]>>;

/// A changed digit leaves JSON readable, and only the checksum shows it.
#[derive(Deserialize)]
struct Envelope<'a> {
    sha256: &'a str,
    #[serde(borrow)]
    record: &'a RawValue,
}

fn unwrap(bytes: &[u8]) -> Result<&[u8], Error> {
    let Envelope { sha256, record } = serde_json::from_slice(bytes).map_err(not_json)?;
    match sha256 == sha256_hex(record.get().as_bytes()) {
        true => Ok(record.get().as_bytes()),
        false => Err(Error::Damaged("its checksum is wrong".into())),
    }
}

/// Says where the fault is, and not what stands there.
fn not_json(error: serde_json::Error) -> Error {
    Error::Damaged(format!("it is not the JSON expected, at column {}", error.column()))
}

/// The record's JSON. It sets nothing aside.
pub fn read(path: &Path) -> Result<Option<Vec<u8>>, Error> {
    unread::read(path)?.map(|bytes| unwrap(&bytes).map(Vec::from)).transpose()
}

/// A record that is damaged is set aside, and one that cannot be read is left, and goes on the list of the [`unread`].
pub fn load<T: DeserializeOwned>(path: &Path) -> Option<T> {
    let parse = |bytes: Vec<u8>| serde_json::from_slice(unwrap(&bytes)?).map_err(not_json);
    match unread::load(path).and_then(|it| it.map(parse).transpose()) {
        Ok(record) => record,
        Err(Error::Damaged(why)) => {
            set_aside(path, &why);
            None
        }
        Err(Error::Io(_)) => None,
    }
}

pub fn set_aside(path: &Path, why: &impl Display) {
    tracing::warn!("setting the damaged record {} aside: {why}", path.display());
    let _ = std::fs::rename(path, path.with_extension(DAMAGED));
}

/// Whether the file is as it should be already. On a read-only disk, even removing what is not there fails.
pub fn stands(path: &Path, content: &Content) -> bool {
    match content {
        Some(record) => read(path).is_ok_and(|old| old.as_deref() == Some(record)),
        None => if_present(path.symlink_metadata()).is_ok_and(|it| it.is_none()),
    }
}

/// Takes the records through each step together, so that each folder is synced once. Returns each one's outcome.
pub fn write(group: &[(PathBuf, Content)]) -> Vec<io::Result<()>> {
    let draft = |path: &Path, record: &[u8]| {
        let head = format!(r#"{{"sha256":"{}","record":"#, sha256_hex(record));
        make_folder_durably(path.parent().unwrap_or(path), 0o700)?;
        Draft::write(path, &[head.as_bytes(), record, b"}\n"].concat(), 0o600)
    };
    let drafts = Vec::from_iter(group.iter().map(|(path, it)| it.as_ref().map(|it| draft(path, it))));
    let synced = Vec::from_iter(drafts.into_iter().map(|it| it.map(|draft| draft?.synced())));
    let placed = Vec::from_iter(group.iter().zip(synced).map(|((path, _), it)| match it {
        Some(synced) => synced?.replace(),
        None => if_present(std::fs::remove_file(path)).map(drop),
    }));
    let mut folders = BTreeMap::new();
    let each = group.iter().zip(placed).map(|((path, _), placed)| {
        placed.map_err(|error| cause(&error))?;
        folders.entry(path.parent()).or_insert_with(|| sync_parent(path)).as_ref().copied().map_err(cause)
    });
    each.collect()
}
