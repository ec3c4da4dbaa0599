//! Encrypts what must not lie on the disk in the clear.
//!
//! One random key seals every record. Where systemd or the TPM supplies a credential, that key is itself stored sealed
//! under it, so taking up or changing to a credential rewrites one file.

use std::path::Path;
use std::sync::Arc;

use holdfast_core::model::Bytes;
use holdfast_host::layout::{FOR_INGRESS, RUN};
use holdfast_host::task::blocking;
use holdfast_seal::{CREDENTIAL, Cipher, Error, random_key};
use holdfast_sys::file::{make_folder, write_durably};
use serde::{Deserialize, Serialize};

use super::disk::{Disk, Shelf};
use super::tpm;

pub(super) const RECORD: &str = "key";

pub struct Vault {
    cipher: Cipher,
    /// Why the stored key is not in use. What it sealed must then be left as it is, and what is sealed now cannot be
    /// opened by the next process.
    pub lock: Option<Lock>,
    /// The credentials, while the key is unread.
    outers: Arc<[Cipher]>,
}

#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub enum Lock {
    #[error("the store's key could not be read")]
    Unread,
    #[error("the store's key needs the systemd credential {CREDENTIAL}")]
    NoCredential,
    #[error("the systemd credential {CREDENTIAL} does not open the store's key")]
    WrongCredential,
    #[error("the store's key is missing or damaged")]
    Lost,
}

impl Lock {
    /// Whether a new key is made once nothing that the old one sealed is left.
    pub fn gives_way(self) -> bool {
        matches!(self, Self::WrongCredential | Self::Lost)
    }
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
enum StoredKey {
    Bare(Bytes),
    UnderCredential(Bytes),
}

/// Blocks. The operator's own goes before the one that `join` made. A TPM that fails leaves the store locked, and the
/// node runs what needs no Secret.
pub fn credentials(own: &Path) -> Result<Vec<Vec<u8>>, Error> {
    let supplied = holdfast_seal::credential()?;
    let sealed = tpm::secret(own).inspect_err(|error| tracing::warn!("the TPM does not open its secret: {error}"));
    Ok(supplied.into_iter().chain(sealed.ok().flatten()).collect())
}

fn stored_key(disk: &Disk, outers: &[Cipher]) -> Result<Vec<u8>, Lock> {
    match disk.load_one(Shelf::Node, RECORD) {
        Some(StoredKey::Bare(key)) => Ok(key.0.to_vec()),
        Some(StoredKey::UnderCredential(_)) if outers.is_empty() => Err(Lock::NoCredential),
        Some(StoredKey::UnderCredential(sealed)) => {
            outers.iter().find_map(|it| it.unseal(RECORD, &sealed.0)).ok_or(Lock::WrongCredential)
        }
        None if disk.check_loaded(Shelf::Node, RECORD).is_err() => Err(Lock::Unread),
        None => Err(Lock::Lost),
    }
}

impl Vault {
    /// Any of the credentials may open the key, and it is then kept under the first. `has_sealed` tells whether any
    /// record may be sealed under an earlier key. While one is, no key takes its place.
    pub fn open(disk: &Disk, credentials: &[Vec<u8>], has_sealed: impl FnOnce() -> bool) -> Result<Self, Error> {
        let outers = credentials.iter().map(|it| Cipher::new(it)).collect::<Result<Vec<_>, _>>()?;
        let outer = outers.first();
        let fresh = random_key()?.to_vec();
        let key = match stored_key(disk, &outers) {
            Ok(key) => key,
            Err(lock) if lock.gives_way() && !has_sealed() => {
                if lock == Lock::WrongCredential {
                    disk.set_aside(Shelf::Node, RECORD, &lock.to_string());
                }
                fresh
            }
            Err(lock) => return Ok(Self { cipher: Cipher::new(&fresh)?, lock: Some(lock), outers: outers.into() }),
        };
        let stored = match outer {
            Some(outer) => StoredKey::UnderCredential(Bytes(outer.seal(RECORD, &key).into())),
            None => StoredKey::Bare(Bytes(key.as_slice().into())),
        };
        disk.set(Shelf::Node, RECORD, Some(&stored));
        Self::under(&key)
    }

    fn under(key: &[u8]) -> Result<Self, Error> {
        Ok(Self { cipher: Cipher::new(key)?, lock: None, outers: Arc::new([]) })
    }

    /// The vault under the stored key, if that was unread at the start and can be read now.
    pub(super) async fn mended(&self, disk: &Disk) -> Option<Self> {
        self.lock.filter(|it| *it == Lock::Unread)?;
        let disk = disk.clone();
        let outers = self.outers.clone();
        Self::under(&blocking(move || stored_key(&disk, &outers)).await.ok()?).ok()
    }

    /// Blocks. For another process than the agent. `None` where the key is missing, or is under systemd's credential.
    pub fn peek(own: &Path) -> Option<Self> {
        let key = match serde_json::from_value(super::disk::peek_one(own, RECORD)?).ok()? {
            StoredKey::Bare(key) => key.0.to_vec(),
            StoredKey::UnderCredential(sealed) => {
                Cipher::new(&tpm::secret(own).ok()??).ok()?.unseal(RECORD, &sealed.0)?
            }
        };
        Self::under(&key).ok()
    }

    /// Puts a secret in memory for the ingress's pod, whose keys on disk are then as safe as the store's. It follows from
    /// the store's key, and does not give that away.
    pub fn lend_to_ingress(&self) -> std::io::Result<()> {
        if self.lock.is_some() {
            return Ok(());
        }
        let folder = Path::new(FOR_INGRESS);
        make_folder(Path::new(RUN), 0o755)?;
        make_folder(folder, 0o700)?;
        let secret = holdfast_formats::base64::encode(&self.seal("the ingress's credential", &[0; 32]));
        write_durably(&folder.join(CREDENTIAL), secret.as_bytes(), 0o600)
    }

    /// The same name and content give the same bytes, so a record that has not changed is not written again.
    pub fn seal(&self, name: &str, bytes: &[u8]) -> Vec<u8> {
        self.cipher.seal(name, bytes)
    }

    /// `None` for what is damaged, or was sealed under another name or key.
    pub fn unseal(&self, name: &str, bytes: &[u8]) -> Option<Vec<u8>> {
        self.cipher.unseal(name, bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn opened(folder: &Path, credential: Option<&str>, has_sealed: bool) -> Vault {
        let disk = Disk::open(folder);
        let vault =
            Vault::open(&disk, &Vec::from_iter(credential.iter().flat_map(|it| it.split(',')).map(Vec::from)), || {
                has_sealed
            })
            .unwrap();
        disk.flush().await.unwrap();
        vault
    }

    #[tokio::test]
    async fn a_credential_takes_the_key_over_and_a_start_without_it_loses_nothing() {
        let folder = tempfile::tempdir().unwrap();
        let sealed = opened(folder.path(), None, false).await.seal("a", b"x");
        for (credential, has_sealed, opens, lock) in [
            (Some("one"), true, true, None),
            (None, true, false, Some(Lock::NoCredential)),
            (Some("two"), true, false, Some(Lock::WrongCredential)),
            (Some("one"), true, true, None),
            (Some("three,one"), true, true, None),
            (Some("three"), true, true, None),
            (Some("two"), false, false, None),
        ] {
            let vault = opened(folder.path(), credential, has_sealed).await;
            assert_eq!((vault.unseal("a", &sealed).is_some(), vault.lock), (opens, lock), "{credential:?}");
        }
        assert!(folder.path().join("store/v1/node/key.damaged").exists());
    }
}
