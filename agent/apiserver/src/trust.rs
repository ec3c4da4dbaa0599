//! Checks the API server's certificate on a box whose clock may be wrong.

use std::sync::Arc;

use holdfast_store::clock;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{VerifierBuilderError, WebPkiServerVerifier};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::time_provider::TimeProvider;
use rustls::{CertificateError, ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme};

/// Has `tls` go by the cluster's time. `roots` are the kubeconfig's authorities, if it names any.
pub fn use_best_guess_of_time(tls: &mut ClientConfig, roots: Option<&[Vec<u8>]>) -> Result<(), VerifierBuilderError> {
    tls.time_provider = Arc::new(BestGuess);
    let Some(roots) = roots else { return Ok(()) };
    let mut store = RootCertStore::empty();
    store.add_parsable_certificates(roots.iter().map(|it| CertificateDer::from(it.as_slice())));
    let usual = WebPkiServerVerifier::builder_with_provider(store.into(), tls.crypto_provider().clone()).build();
    tls.dangerous().set_certificate_verifier(Arc::new(Verifier(usual?)));
    Ok(())
}

#[derive(Debug)]
struct BestGuess;

impl TimeProvider for BestGuess {
    fn current_time(&self) -> Option<UnixTime> {
        clock::certificate_times().next()
    }
}

/// Every check is the usual one, and only the time is ours.
#[derive(Debug)]
struct Verifier(Arc<WebPkiServerVerifier>);

/// Checks at each time until one passes. A certificate that was issued after it moves that time on: the box may have been
/// off for a month, and the authority's signature shows that the later time has come.
fn at_any<T>(times: impl Iterator<Item = UnixTime>, check: impl Fn(UnixTime) -> Result<T, Error>) -> Result<T, Error> {
    let from = |mut time: UnixTime| loop {
        match check(time) {
            Err(Error::InvalidCertificate(CertificateError::NotValidYetContext { not_before, .. }))
                if not_before > time =>
            {
                time = not_before
            }
            outcome => return outcome,
        }
    };
    times
        .map(from)
        .reduce(|first, next| first.or_else(|error| next.or(Err(error))))
        .unwrap_or(Err(Error::FailedToGetCurrentTime))
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        rest: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        at_any(clock::certificate_times(), |time| self.0.verify_server_cert(leaf, rest, name, ocsp, time))
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.0.verify_tls12_signature(message, leaf, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.0.verify_tls13_signature(message, leaf, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_verify_schemes()
    }
}

#[cfg(test)]
mod tests {
    use rcgen::{CertificateParams, Issuer, KeyPair, date_time_ymd};

    use super::*;

    #[test]
    fn a_certificate_passes_only_if_it_is_the_authoritys_and_had_not_run_out_by_the_earliest_time() {
        let authority = || {
            let mut params = CertificateParams::default();
            let key = KeyPair::generate().unwrap();
            params.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
            (params.self_signed(&key).unwrap(), Issuer::new(params, key))
        };
        let (root, issuer) = authority();
        let (_, stranger) = authority();
        let mut store = RootCertStore::empty();
        store.add(root.der().clone()).unwrap();
        #[expect(deprecated, reason = "the agent's own provider")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let usual = WebPkiServerVerifier::builder_with_provider(store.into(), provider).build().unwrap();
        let passes = |issuer: &Issuer<'_, KeyPair>, years: &[u64]| {
            let mut params = CertificateParams::new(["api".to_owned()]).unwrap();
            (params.not_before, params.not_after) = (date_time_ymd(2030, 1, 1), date_time_ymd(2032, 1, 1));
            let leaf = params.signed_by(&KeyPair::generate().unwrap(), issuer).unwrap();
            let time = |year: &u64| std::time::Duration::from_secs((year - 1970) * 365 * 86_400);
            let times = years.iter().map(time).map(UnixTime::since_unix_epoch);
            at_any(times, |time| usual.verify_server_cert(leaf.der(), &[], &"api".try_into().unwrap(), &[], time))
                .is_ok()
        };
        for (years, expected) in [(&[1970][..], true), (&[2031], true), (&[2040, 2031], true), (&[2040, 2033], false)] {
            assert_eq!((passes(&issuer, years), passes(&stranger, years)), (expected, false), "{years:?}");
        }
    }
}
