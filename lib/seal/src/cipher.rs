//! ChaCha20-Poly1305 under a key that is derived from a secret. Released programs have written these bytes to disk, so
//! neither the derivation nor the layout may change.

use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use ring::hkdf::{HKDF_SHA256, Salt};
use ring::hmac;
use ring::rand::{SystemRandom, generate};

use crate::Error;

pub struct Cipher {
    key: LessSafeKey,
    nonces: hmac::Key,
}

/// A new secret for [`Cipher::new`].
pub fn random_key() -> Result<[u8; 32], Error> {
    Ok(generate::<[u8; 32]>(&SystemRandom::new()).map_err(|_| Error::NoRandomness)?.expose())
}

impl Cipher {
    pub fn new(secret: &[u8]) -> Result<Self, Error> {
        let root = Salt::new(HKDF_SHA256, b"holdfast store").extract(secret);
        let failed = |_| Error::Derivation;
        let key = UnboundKey::from(root.expand(&[b"cipher"], &CHACHA20_POLY1305).map_err(failed)?);
        let nonces = root.expand(&[b"nonces"], hmac::HMAC_SHA256).map_err(failed)?.into();
        Ok(Self { key: LessSafeKey::new(key), nonces })
    }

    /// The nonce is a keyed hash of all that is sealed, so it repeats only where the whole result does. The same name
    /// and content thus give the same bytes.
    pub fn seal(&self, name: &str, bytes: &[u8]) -> Vec<u8> {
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

    /// `None` for what is damaged, or was sealed under another name or key.
    pub fn unseal(&self, name: &str, bytes: &[u8]) -> Option<Vec<u8>> {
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

    /// The expected bytes were worked out apart from this code, with Python's `cryptography`.
    #[test]
    fn sealed_bytes_are_those_that_the_first_release_wrote() {
        let sealed = Cipher::new(b"secret").unwrap().seal("a", b"hunter2");
        let hex: String = sealed.iter().map(|it| format!("{it:02x}")).collect();
        assert_eq!(hex, "399693e67f5ed600ce9161f5a3459b67323c4172828ae57d16c3d2080aef6eeed4c0aa");
    }

    #[test]
    fn only_the_same_bytes_under_the_same_name_and_key_open() {
        let [cipher, other] = [(); 2].map(|()| Cipher::new(&random_key().unwrap()).unwrap());
        let sealed = cipher.seal("a", b"hunter2");
        assert_ne!(cipher.seal("a", b"hunter3")[..NONCE_LEN], sealed[..NONCE_LEN]);
        assert_eq!(cipher.unseal("a", &sealed).unwrap(), b"hunter2");
        assert_eq!((cipher.unseal("b", &sealed), other.unseal("a", &sealed)), (None, None));
        for index in 0..sealed.len() {
            let mut changed = sealed.clone();
            changed[index] ^= 1;
            assert_eq!((cipher.unseal("a", &changed), cipher.unseal("a", &sealed[..index])), (None, None));
        }
    }
}
