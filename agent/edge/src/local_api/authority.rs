//! The node's own certificate authority, and the certificate that the node-local API serves.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;

use holdfast_node::certificate::pair::{Pair, read_pem};
use holdfast_sys::file::{make_folder, write_durably};
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair, KeyUsagePurpose,
};
use rustls::ServerConfig;
use rustls::server::NoServerSessionStorage;
use rustls::sign::SingleCertAndKey;

use crate::Error;

pub struct Authority {
    /// In PEM.
    pub certificate: String,
    /// No running container can have it in its bundle.
    pub is_new: bool,
    issuer: Issuer<'static, KeyPair>,
}

/// Valid whatever a pod's clock says. The key's own life is one boot.
fn timeless(name: &str, hosts: Vec<String>) -> Result<CertificateParams, rcgen::Error> {
    let mut params = CertificateParams::new(hosts)?;
    params.distinguished_name.push(DnType::CommonName, name);
    (params.not_before, params.not_after) = (rcgen::date_time_ymd(1970, 1, 1), rcgen::date_time_ymd(9999, 12, 31));
    params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
    Ok(params)
}

impl Authority {
    /// The one in this folder, or a new one where that is missing or damaged.
    pub fn open(folder: &Path) -> Result<Self, Error> {
        let chain_file = folder.join("ca.crt");
        let key_file = folder.join("ca.key");
        let text = |path| String::from_utf8(read_pem(path).ok()?).ok();
        let kept = Pair::read(&chain_file, &key_file).ok();
        let kept = kept.and_then(|_| Some((text(&chain_file)?, KeyPair::from_pem(&text(&key_file)?).ok()?)));
        let made = || {
            let mut params = timeless("holdfast node-local API authority", Vec::new())?;
            params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
            params.key_usages.push(KeyUsagePurpose::KeyCertSign);
            let is_new = kept.is_none();
            let (certificate, key) = match kept {
                Some(kept) => kept,
                None => KeyPair::generate().and_then(|key| Ok((params.self_signed(&key)?.pem(), key)))?,
            };
            Ok(Self { certificate, is_new, issuer: Issuer::new(params, key) })
        };
        let authority = made().map_err(|error: rcgen::Error| Error::Certificate("authority", error))?;
        if authority.is_new {
            let written = make_folder(folder, 0o700)
                .and_then(|()| write_durably(&key_file, authority.issuer.key().serialize_pem().as_bytes(), 0o600))
                .and_then(|()| write_durably(&chain_file, authority.certificate.as_bytes(), 0o600));
            if let Err(error) = written {
                tracing::warn!("the node-local API's authority lasts only until the agent stops: {error}");
            }
        }
        Ok(authority)
    }

    /// TLS for a server of these names and addresses. It asks no caller for a certificate, as it could pass none on.
    pub fn serve_as(&self, hosts: &BTreeSet<String>) -> Result<Arc<ServerConfig>, Error> {
        let sign = || {
            let mut params = timeless("holdfast node-local API", Vec::from_iter(hosts.clone()))?;
            let key = KeyPair::generate()?;
            params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
            params.use_authority_key_identifier_extension = true;
            Ok((params.signed_by(&key, &self.issuer)?.pem(), key.serialize_pem()))
        };
        let (chain, key) = sign().map_err(|error: rcgen::Error| Error::Certificate("certificate", error))?;
        let signer = SingleCertAndKey::from(Pair::parse(chain.as_bytes(), key.as_bytes())?.signer);
        #[expect(deprecated, reason = "the provider with post-quantum algorithms is far larger")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let builder = ServerConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
        let mut config = builder?.with_no_client_auth().with_cert_resolver(Arc::new(signer));
        (config.session_storage, config.send_tls13_tickets) = (Arc::new(NoServerSessionStorage {}), 0);
        config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
        Ok(Arc::new(config))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_authority_is_kept_while_it_is_whole() {
        let folder = tempfile::tempdir().unwrap();
        let open = || Authority::open(folder.path()).map(|it| (it.is_new, it.certificate)).unwrap();
        let (_, first) = open();
        assert_eq!(open(), (false, first.clone()));
        std::fs::write(folder.path().join("ca.key"), KeyPair::generate().unwrap().serialize_pem()).unwrap();
        let (is_new, second) = open();
        assert!(is_new && second != first);
    }
}
