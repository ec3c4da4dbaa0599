//! TLS 1.2 and 1.3, on both sides of a proxy.

use std::sync::Arc;

use holdfast_http::tls::{Identity, provider};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::server::{ResolvesServerCertUsingSni, WebPkiClientVerifier};
use rustls::{
    ClientConfig, DigitallySignedStruct, DistinguishedName, Error, RootCertStore, ServerConfig, SignatureScheme,
    SupportedProtocolVersion,
};

/// Sees that the other side holds its certificate's key, and no more.
#[derive(Debug)]
struct Unjudged(WebPkiSupportedAlgorithms);

fn unjudged() -> Arc<Unjudged> {
    Arc::new(Unjudged(provider().signature_verification_algorithms))
}

/// With no authorities, any server is taken.
pub fn client(
    authorities: Option<RootCertStore>,
    identity: Option<&Identity>,
) -> Result<Arc<ClientConfig>, rustls::Error> {
    let builder = ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions();
    let builder = builder?;
    let builder = match authorities {
        Some(all) => builder.with_root_certificates(all),
        None => builder.dangerous().with_custom_certificate_verifier(unjudged()),
    };
    Ok(Arc::new(match identity {
        Some(identity) => builder.with_client_cert_resolver(identity.0.clone()),
        None => builder.with_no_client_auth(),
    }))
}

/// It lacks a certificate, which [`showing`] adds. A client's certificate, where one is asked for, is not judged.
pub fn server(versions: &[&'static SupportedProtocolVersion], asks: bool) -> Result<ServerConfig, rustls::Error> {
    let builder = ServerConfig::builder_with_provider(provider()).with_protocol_versions(versions);
    let verifier = if asks { unjudged() } else { WebPkiClientVerifier::no_client_auth() };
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

/// The two traits ask the same three things.
macro_rules! signatures {
    () => {
        fn verify_tls12_signature(
            &self,
            message: &[u8],
            certificate: &CertificateDer<'_>,
            signed: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            verify_tls12_signature(message, certificate, signed, &self.0)
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            certificate: &CertificateDer<'_>,
            signed: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            verify_tls13_signature(message, certificate, signed, &self.0)
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            self.0.supported_schemes()
        }
    };
}

impl ServerCertVerifier for Unjudged {
    signatures!();

    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        Ok(ServerCertVerified::assertion())
    }
}

impl ClientCertVerifier for Unjudged {
    signatures!();

    fn client_auth_mandatory(&self) -> bool {
        false
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        Ok(ClientCertVerified::assertion())
    }
}
