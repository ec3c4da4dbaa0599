//! Mutual TLS 1.3 for servers, and the name that a client asks for.

use std::path::PathBuf;
use std::sync::Arc;

use holdfast_formats::{Invalid, invalid};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::{Acceptor, NoServerSessionStorage, WebPkiClientVerifier};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::version::TLS13;
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio::io::{AsyncRead, AsyncReadExt};

use crate::Error;
use crate::pem::{certificates, read_pem, tidy};

const NO_KEY: &str = "expected an unencrypted private key in PEM";

const MAX_HELLO: usize = 32 << 10;

/// A chain with its key, for either role.
#[derive(Clone)]
pub struct Identity(pub Arc<SingleCertAndKey>);

#[derive(Clone)]
pub struct Files {
    pub chain: PathBuf,
    pub key: PathBuf,
    /// Whose certificates a client may show.
    pub authorities: PathBuf,
}

pub fn provider() -> Arc<CryptoProvider> {
    #[expect(deprecated, reason = "it is the agent's provider, and a second one would be built into both")]
    Arc::new(rustls::crypto::ring::default_provider())
}

impl Identity {
    pub fn new(chain: Vec<CertificateDer<'static>>, key: PrivateKeyDer<'static>) -> Result<Self, Error> {
        let pair = CertifiedKey::from_der(chain, key, &provider())?;
        Ok(Self(Arc::new(pair.into())))
    }

    /// The error quotes neither.
    pub fn from_pem(chain: &[u8], key: &[u8]) -> Result<Self, Error> {
        let key = PrivateKeyDer::from_pem_slice(&tidy(key)).map_err(|_| Invalid::from(NO_KEY));
        Self::new(certificates(&tidy(chain))?, key?)
    }

    /// With authorities, each client must show a certificate from one of them.
    pub fn server(&self, authorities: Option<RootCertStore>) -> Result<ServerConfig, Error> {
        let builder = ServerConfig::builder_with_provider(provider()).with_protocol_versions(&[&TLS13]);
        let verifier = match authorities {
            Some(all) => WebPkiClientVerifier::builder_with_provider(all.into(), provider()).build(),
            None => Ok(WebPkiClientVerifier::no_client_auth()),
        };
        let mut config = (builder?).with_client_cert_verifier(verifier?).with_cert_resolver(self.0.clone());
        // A resumed session would not have its certificate judged again.
        (config.session_storage, config.send_tls13_tickets) = (Arc::new(NoServerSessionStorage {}), 0);
        Ok(config)
    }

    pub fn client(&self, authorities: RootCertStore) -> Result<ClientConfig, Error> {
        let builder = ClientConfig::builder_with_provider(provider()).with_protocol_versions(&[&TLS13]);
        let builder = builder?.with_root_certificates(authorities);
        Ok(builder.with_client_cert_resolver(self.0.clone()))
    }
}

impl Files {
    /// Blocks. Also returns the chain.
    pub fn identity(&self) -> Result<(Identity, Vec<CertificateDer<'static>>), Error> {
        let chain_file = self.chain.display();
        let key_file = self.key.display();
        let chain = certificates(&read_pem(&self.chain)?).map_err(|why| why.at(&chain_file))?;
        let key =
            PrivateKeyDer::from_pem_slice(&read_pem(&self.key)?).map_err(|_| Invalid::from(NO_KEY).at(&key_file))?;
        let identity =
            Identity::new(chain.clone(), key).map_err(|why| why.in_file(format!("{chain_file} and {key_file}")))?;
        Ok((identity, chain))
    }
}

/// The name in a client's first message, and the bytes that were read to find it.
pub async fn server_name(client: &mut (impl AsyncRead + Unpin)) -> Result<(String, Vec<u8>), Error> {
    let mut acceptor = Acceptor::default();
    let mut seen = Vec::with_capacity(2048);
    let mut fed = 0;
    while seen.len() < MAX_HELLO {
        if fed == seen.len() && client.read_buf(&mut seen).await? == 0 {
            return Err(invalid!("it closed before it had named a server").into());
        }
        fed += acceptor.read_tls(&mut &seen[fed..])?;
        if let Some(accepted) = acceptor.accept().map_err(|(error, _)| Error::NotTls(error))? {
            let name = accepted.client_hello().server_name().ok_or_else(|| invalid!("it named no server"))?.to_owned();
            return Ok((name, seen));
        }
    }
    Err(invalid!("its first message is longer than the limit of {MAX_HELLO} bytes").into())
}
