//! TLS 1.2 and 1.3, on both sides of a proxy.

use std::sync::Arc;

use holdfast_http::tls::{Identity, provider};
use holdfast_http::unjudged::Unjudged;
use rustls::server::{ResolvesServerCertUsingSni, WebPkiClientVerifier};
use rustls::{ClientConfig, RootCertStore, ServerConfig, SupportedProtocolVersion};

/// With no authorities, any server is taken.
pub fn client(
    authorities: Option<RootCertStore>,
    identity: Option<&Identity>,
) -> Result<Arc<ClientConfig>, rustls::Error> {
    let builder = ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions()?;
    let builder = match authorities {
        Some(all) => builder.with_root_certificates(all),
        None => builder.dangerous().with_custom_certificate_verifier(Unjudged::new(&[])),
    };
    Ok(Arc::new(match identity {
        Some(identity) => builder.with_client_cert_resolver(identity.0.clone()),
        None => builder.with_no_client_auth(),
    }))
}

/// It lacks a certificate, which [`showing`] adds. A client's certificate, where one is asked for, is not judged.
pub fn server(versions: &[&'static SupportedProtocolVersion], asks: bool) -> Result<ServerConfig, rustls::Error> {
    let builder = ServerConfig::builder_with_provider(provider()).with_protocol_versions(versions);
    let verifier = if asks { Unjudged::new(&[]) } else { WebPkiClientVerifier::no_client_auth() };
    let builder = builder?.with_client_cert_verifier(verifier);
    let mut config = builder.with_cert_resolver(Arc::new(ResolvesServerCertUsingSni::new()));
    config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
    Ok(config)
}

pub fn showing(config: &ServerConfig, identity: &Identity) -> ServerConfig {
    let mut config = config.clone();
    config.cert_resolver = identity.0.clone();
    config
}
