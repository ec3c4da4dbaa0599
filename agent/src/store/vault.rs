//! Encrypts what must not lie on the disk in the clear.
//!
//! One random key seals every record. Where systemd supplies a credential, that key is itself stored sealed under it,
//! so taking up or changing to a credential rewrites one file.

use std::path::Path;

use holdfast_core::model::Bytes;
use holdfast_sys::file::{if_present, read_bounded};
use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use ring::hkdf::{HKDF_SHA256, Salt};
use ring::hmac;
use ring::rand::{SystemRandom, generate};
use serde::{Deserialize, Serialize};

use super::disk::{Disk, Shelf};

/// The name of the systemd credential.
const CREDENTIAL: &str = "holdfast-store-key";
const CREDENTIAL_BYTES: std::ops::RangeInclusive<usize> = 32..=4096;
pub(super) const RECORD: &str = "key";

pub struct Vault {
    cipher: Cipher,
    /// Why the stored key is not in use. What it sealed must then be left as it is, and what is sealed now cannot be
    /// opened by the next process.
    pub lock: Option<Lock>,
    pub is_locked: bool,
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

struct Cipher {
    key: LessSafeKey,
    nonces: hmac::Key,
}

/// The credential in systemd's folder of them, without the white space that an editor may have put round it.
pub fn credential(folder: &Path) -> Result<Option<Vec<u8>>, String> {
    let path = folder.join(CREDENTIAL);
    let read = if_present(read_bounded(&path, *CREDENTIAL_BYTES.end())).map_err(|error| error.to_string())?;
    let Some(bytes) = read else { return Ok(None) };
    match bytes.len() >= *CREDENTIAL_BYTES.start() {
        true => Ok(Some(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).trim_ascii().to_vec())),
        false => Err(format!("{}: holds {} bytes, and a key needs at least 32", path.display(), bytes.len())),
    }
}

impl Vault {
    /// `has_sealed` tells whether any record may be sealed under an earlier key. While one is, no key takes its place.
    pub fn open(disk: &Disk, credential: Option<&[u8]>, has_sealed: impl FnOnce() -> bool) -> Result<Self, String> {
        let outer = credential.map(Cipher::new).transpose()?;
        let fresh = generate::<[u8; 32]>(&SystemRandom::new()).map_err(|_| "the kernel gives no random bytes")?;
        let fresh = fresh.expose().to_vec();
        let stored = match (disk.load_one(Shelf::Node, RECORD), &outer) {
            (Some(StoredKey::Bare(key)), _) => Ok(key.0.to_vec()),
            (Some(StoredKey::UnderCredential(sealed)), Some(outer)) => {
                outer.unseal(RECORD, &sealed.0).ok_or(Lock::WrongCredential)
            }
            (Some(StoredKey::UnderCredential(_)), None) => Err(Lock::NoCredential),
            (None, _) if disk.check_loaded(Shelf::Node, RECORD).is_err() => Err(Lock::Unread),
            (None, _) => Err(Lock::Lost),
        };
        let key = match stored {
            Ok(key) => key,
            Err(lock) if lock.gives_way() && !has_sealed() => {
                if lock == Lock::WrongCredential {
                    disk.set_aside(Shelf::Node, RECORD, &lock.to_string());
                }
                fresh
            }
            Err(lock) => return Ok(Self { cipher: Cipher::new(&fresh)?, lock: Some(lock), is_locked: true }),
        };
        let stored = match outer {
            Some(outer) => StoredKey::UnderCredential(Bytes(outer.seal(RECORD, &key).into())),
            None => StoredKey::Bare(Bytes(key.as_slice().into())),
        };
        disk.set(Shelf::Node, RECORD, Some(&stored));
        Ok(Self { cipher: Cipher::new(&key)?, lock: None, is_locked: false })
    }

    /// For another process than the agent. `None` where the key is missing, or is under a credential.
    pub fn peek(own: &Path) -> Option<Self> {
        let StoredKey::Bare(key) = serde_json::from_value(super::disk::peek_one(own, RECORD)?).ok()? else {
            return None;
        };
        Some(Self { cipher: Cipher::new(&key.0).ok()?, lock: None, is_locked: false })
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

impl Cipher {
    fn new(secret: &[u8]) -> Result<Self, String> {
        let (root, failed) = (Salt::new(HKDF_SHA256, b"holdfast store").extract(secret), |_| "cannot derive a key");
        let key = UnboundKey::from(root.expand(&[b"cipher"], &CHACHA20_POLY1305).map_err(failed)?);
        let nonces = root.expand(&[b"nonces"], hmac::HMAC_SHA256).map_err(failed)?.into();
        Ok(Self { key: LessSafeKey::new(key), nonces })
    }

    /// The nonce is a keyed hash of all that is sealed, so it repeats only where the whole result does.
    fn seal(&self, name: &str, bytes: &[u8]) -> Vec<u8> {
        let mut hash = hmac::Context::with_key(&self.nonces);
        [&(name.len() as u64).to_be_bytes(), name.as_bytes(), bytes].into_iter().for_each(|part| hash.update(part));
        let nonce: [u8; NONCE_LEN] = hash.sign().as_ref().first_chunk().copied().unwrap_or_default();
        let mut body = bytes.to_vec();
        // It fails only past 256 GiB.
        match self.key.seal_in_place_append_tag(Nonce::assume_unique_for_key(nonce), Aad::from(name), &mut body) {
            Ok(()) => [&nonce, body.as_slice()].concat(),
            Err(_) => Vec::new(),
        }
    }

    fn unseal(&self, name: &str, bytes: &[u8]) -> Option<Vec<u8>> {
        let (nonce, body) = bytes.split_first_chunk()?;
        let mut body = body.to_vec();
        let length =
            self.key.open_in_place(Nonce::assume_unique_for_key(*nonce), Aad::from(name), &mut body).ok()?.len();
        body.truncate(length);
        Some(body)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn opened(folder: &Path, credential: Option<&str>, has_sealed: bool) -> Vault {
        let disk = Disk::open(folder);
        let vault = Vault::open(&disk, credential.map(str::as_bytes), || has_sealed).unwrap();
        disk.flush().await.unwrap();
        vault
    }

    #[tokio::test]
    async fn only_the_same_bytes_under_the_same_name_open() {
        let folder = tempfile::tempdir().unwrap();
        let vault = opened(folder.path(), None, false).await;
        let sealed = vault.seal("a", b"hunter2");
        assert!(!sealed.windows(7).any(|it| it == b"hunter2"));
        assert_eq!(vault.seal("a", b"hunter2"), sealed);
        assert_ne!(vault.seal("a", b"hunter3")[..NONCE_LEN], sealed[..NONCE_LEN]);
        assert_eq!((vault.unseal("a", &sealed).unwrap(), vault.unseal("b", &sealed)), (b"hunter2".to_vec(), None));
        for index in 0..sealed.len() {
            let mut changed = sealed.clone();
            changed[index] ^= 1;
            assert_eq!((vault.unseal("a", &changed), vault.unseal("a", &sealed[..index])), (None, None));
        }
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
            (Some("two"), false, false, None),
        ] {
            let vault = opened(folder.path(), credential, has_sealed).await;
            assert_eq!((vault.unseal("a", &sealed).is_some(), vault.lock), (opens, lock), "{credential:?}");
        }
        assert!(folder.path().join("store/v1/node/key.damaged").exists());
    }

    #[test]
    fn a_credential_reads_the_same_from_any_editor_and_a_short_one_is_refused() {
        let (folder, key) = (tempfile::tempdir().unwrap(), "k".repeat(32));
        assert_eq!(credential(folder.path()), Ok(None));
        for text in [key.clone(), format!("{key}\n"), format!("\u{feff}{key}\r\n")] {
            std::fs::write(folder.path().join(CREDENTIAL), text).unwrap();
            assert_eq!(credential(folder.path()), Ok(Some(key.clone().into_bytes())));
        }
        std::fs::write(folder.path().join(CREDENTIAL), "short").unwrap();
        assert!(credential(folder.path()).unwrap_err().ends_with("holds 5 bytes, and a key needs at least 32"));
    }
}
