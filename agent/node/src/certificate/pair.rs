//! A certificate with its key, and the files in the certificate folder, under the kubelet's names.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use holdfast_formats::x509::Certificate;
use holdfast_formats::{Invalid, invalid};
pub use holdfast_http::pem::{certificates, read_pem};
use holdfast_sys::file::{make_folder, write_durably};
use jiff::Timestamp;
use rcgen::{CertificateParams, DnType, ExtendedKeyUsagePurpose, Issuer, KeyPair, KeyUsagePurpose};
use rustls::pki_types::PrivateKeyDer;
use rustls::pki_types::pem::PemObject;
use rustls::sign::CertifiedKey;

const YEAR: Duration = Duration::from_secs(365 * 24 * 3600);

/// A chain, and the key that its first certificate is for.
#[derive(Clone, Debug)]
pub struct Pair {
    pub leaf: Certificate,
    pub signer: Arc<CertifiedKey>,
}

impl Pair {
    pub fn parse(chain: &[u8], key: &[u8]) -> Result<Self, Invalid> {
        let chain = certificates(chain)?;
        let leaf = Certificate::parse(chain.first().map_or(&[], |it| it))?;
        let key = PrivateKeyDer::from_pem_slice(key).map_err(|_| "expected an unencrypted private key in PEM")?;
        let key = rustls::crypto::ring::sign::any_supported_type(&key)
            .map_err(|_| "the key is not RSA of 2048 to 4096 bits, ECDSA on P-256 or P-384, or Ed25519")?;
        if key.public_key().is_some_and(|public| *public != *leaf.public_key) {
            return Err("the key is not that of the first certificate".into());
        }
        Ok(Self { leaf, signer: Arc::new(CertifiedKey::new(chain, key)) })
    }

    pub fn read(chain: &Path, key: &Path) -> Result<Self, Invalid> {
        let place = if chain == key { String::new() } else { format!(" and {}", key.display()) };
        Self::parse(&read_pem(chain).map_err(Invalid::of)?, &read_pem(key).map_err(Invalid::of)?)
            .map_err(|why| invalid!("{}{place}: {why}", chain.display()))
    }
}

/// What a certificate from the cluster is for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Purpose {
    Client,
    Server,
}

impl Purpose {
    pub fn word(self) -> &'static str {
        match self {
            Self::Client => "client",
            Self::Server => "server",
        }
    }

    /// The link to the file that holds the newest certificate and its key.
    pub fn current(self, folder: &Path) -> PathBuf {
        folder.join(format!("kubelet-{}-current.pem", self.word()))
    }
}

/// The paths of the self-signed certificate and its key.
pub fn self_signed_files(folder: &Path) -> (PathBuf, PathBuf) {
    (folder.join("kubelet.crt"), folder.join("kubelet.key"))
}

/// The self-signed pair. One that is missing, damaged or not valid now is made anew.
pub fn self_signed(folder: &Path, host: &str, now: Timestamp) -> Result<Pair, Invalid> {
    let (chain_file, key_file) = self_signed_files(folder);
    let leaf = read_pem(&chain_file)
        .map_err(Invalid::of)
        .and_then(|pem| Certificate::parse(certificates(&pem)?.first().map_or(&[], |it| it)));
    let is_ours = |leaf: Certificate| {
        leaf.subject(holdfast_formats::x509::COMMON_NAME).iter().any(|it| it.starts_with(&format!("{host}@")))
    };
    // An operator may have put a certificate of their own under these names, and that is never replaced.
    let is_operators = leaf.is_ok_and(|leaf| !is_ours(leaf));
    let found = Pair::read(&chain_file, &key_file);
    if is_operators || found.as_ref().is_ok_and(|it| (it.leaf.not_before..it.leaf.not_after).contains(&now)) {
        return found;
    }
    let (chain, key) = sign(host, now).map_err(|error| invalid!("cannot make a certificate for {host}: {error}"))?;
    let written = make_folder(folder, 0o755).and_then(|()| {
        for path in [&chain_file, &key_file].into_iter().filter(|path| path.exists()) {
            tracing::warn!("setting {} aside as .old: it is not of a pair that can be used now", path.display());
            fs::rename(path, path.with_added_extension("old"))?;
        }
        write_durably(&key_file, key.as_bytes(), 0o600)?;
        write_durably(&chain_file, chain.as_bytes(), 0o644)
    });
    // A full disk must not keep the agent from adopting its pods.
    if let Err(error) = written {
        tracing::warn!("the self-signed certificate lasts only until the agent stops: {error}");
    }
    Pair::parse(chain.as_bytes(), key.as_bytes())
}

/// The chain ends in an authority made for the occasion, so that a client can trust the file as it is.
fn sign(host: &str, now: Timestamp) -> Result<(String, String), rcgen::Error> {
    let start =
        rcgen::date_time_ymd(1970, 1, 1) + Duration::from_secs(now.as_second().saturating_sub(3600).max(0) as u64);
    let params = |names: Vec<String>, suffix: &str| {
        let mut params = CertificateParams::new(names)?;
        params.distinguished_name.push(DnType::CommonName, format!("{host}{suffix}@{}", now.as_second()));
        (params.not_before, params.not_after) = (start, start + YEAR);
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        Ok::<_, rcgen::Error>(params)
    };
    let mut authority = params(Vec::new(), "-ca")?;
    let mut leaf = params(vec![host.into()], "")?;
    authority.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
    authority.key_usages.push(KeyUsagePurpose::KeyCertSign);
    leaf.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
    leaf.use_authority_key_identifier_extension = true;
    let authority_key = KeyPair::generate()?;
    let key = KeyPair::generate()?;
    let root = authority.self_signed(&authority_key)?;
    let leaf = leaf.signed_by(&key, &Issuer::new(authority, authority_key))?;
    Ok((leaf.pem() + &root.pem(), key.serialize_pem()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_self_signed_pair_is_kept_while_it_is_whole_and_valid() {
        let folder = tempfile::tempdir().unwrap();
        let now = Timestamp::now();
        let key_at = |now| self_signed(folder.path(), "edge-1", now).unwrap().leaf.public_key;
        let first = key_at(now + YEAR);
        assert_eq!(key_at(now + YEAR + YEAR / 2), first);
        let after_the_clock_was_corrected = key_at(now);
        assert_ne!(after_the_clock_was_corrected, first);
        fs::write(folder.path().join("kubelet.key"), "").unwrap();
        assert_ne!(key_at(now), after_the_clock_was_corrected);
    }

    #[test]
    fn a_file_from_any_editor_is_read_and_a_strange_key_is_refused() {
        let folder = tempfile::tempdir().unwrap();
        let now = Timestamp::now();
        let (chain, key) = sign("a", now).unwrap();
        let (_, strange) = sign("a", now).unwrap();
        let file = folder.path().join("both.pem");
        fs::write(&file, format!("\u{feff}{chain}a note\n{}", key.trim()).replace('\n', " \r\n  ")).unwrap();
        assert_eq!(Pair::read(&file, &file).unwrap().signer.cert.len(), 2);
        assert!(Pair::parse(chain.as_bytes(), strange.as_bytes()).unwrap_err().to_string().contains("not that of"));
    }
}
