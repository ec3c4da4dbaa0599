//! The server's certificate. It is the one in the files until that is due. If the cluster's authority signed it, the
//! cluster then signs others for the same names. Those stay in memory, so each replica has its own.

use std::convert::Infallible;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context as _, anyhow};
use holdfast_controller::listen::within;
use holdfast_controller::part::{Complaints, lock};
use holdfast_formats::x509::Certificate;
use holdfast_formats::{base64, renewal};
use holdfast_http::pem::{certificates, roots};
use holdfast_http::tls::{Files, Identity, provider};
use holdfast_http::tunnel::PROTOCOL;
use holdfast_kube::{Api, Patch, name};
use jiff::Timestamp;
use k8s_openapi::ByteString;
use k8s_openapi::api::certificates::v1::CertificateSigningRequest;
use rcgen::{CertificateParams, DistinguishedName, DnType, KeyPair};
use rustls::RootCertStore;
use rustls::client::verify_server_cert_signed_by_trust_anchor;
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::ParsedCertificate;
use serde_json::json;
use tokio::time::{Instant, sleep};
use tokio_rustls::TlsAcceptor;

/// The only one that Kubernetes has for servers. It asks for a node's subject, and its certificates are no client's.
const SIGNER: &str = "kubernetes.io/kubelet-serving";
const REREAD: Duration = Duration::from_secs(5);
const SIGNING: Duration = Duration::from_secs(60);
/// Between two requests, so that one which keeps failing does not fill the cluster with them.
const FIRST_PAUSE: Duration = Duration::from_secs(10);
const LONGEST_PAUSE: Duration = Duration::from_secs(900);

#[derive(Clone)]
pub struct Acceptors {
    pub nodes: TlsAcceptor,
    pub callers: TlsAcceptor,
}

/// What the files hold.
pub struct Given {
    identity: Identity,
    chain: Vec<CertificateDer<'static>>,
    authorities: RootCertStore,
}

struct Renewed {
    identity: Identity,
    leaf: Certificate,
    /// The chain that it stands in for.
    of: Vec<CertificateDer<'static>>,
}

impl Given {
    /// Blocks.
    pub fn read(files: &Files) -> anyhow::Result<Self> {
        let (identity, chain) = files.identity()?;
        Ok(Self { identity, chain, authorities: roots(&files.authorities)? })
    }

    pub fn acceptors(&self, renewed: Option<&Identity>) -> anyhow::Result<Acceptors> {
        let callers = renewed.unwrap_or(&self.identity).server(Some(self.authorities.clone()))?;
        let mut nodes = callers.clone();
        nodes.alpn_protocols = vec![PROTOCOL.to_vec()];
        Ok(Acceptors { nodes: Arc::new(nodes).into(), callers: Arc::new(callers).into() })
    }

    /// `None` for another authority's, as nodes that trust only that one would refuse its successor.
    fn renewable(&self) -> Option<Certificate> {
        let (first, rest) = self.chain.split_first()?;
        let leaf = Certificate::parse(first).ok()?;
        let parsed = ParsedCertificate::try_from(first).ok()?;
        let then = UnixTime::since_unix_epoch(Duration::from_secs(leaf.not_before.as_second().try_into().ok()?));
        let algorithms = provider().signature_verification_algorithms.all;
        verify_server_cert_signed_by_trust_anchor(&parsed, &self.authorities, rest, then, algorithms)
            .ok()
            .map(|()| leaf)
    }
}

/// The request and its new key, in PEM.
fn signing_request(old: &Certificate) -> Result<(String, String), rcgen::Error> {
    let mut params = CertificateParams::new(Vec::from_iter(old.names.iter().cloned()))?;
    let key = KeyPair::generate()?;
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::OrganizationName, "system:nodes");
    params.distinguished_name.push(DnType::CommonName, "system:node:holdfast:tunnel");
    Ok((params.serialize_request(&key)?.pem()?, key.serialize_pem()))
}

async fn renew(api: &Api, old: &Certificate, given: &Given) -> anyhow::Result<Renewed> {
    let (request, key) = signing_request(old)?;
    let mut asked = CertificateSigningRequest::default();
    asked.metadata.generate_name = Some("holdfast-tunnel-".into());
    asked.spec.request = ByteString(request.into());
    asked.spec.signer_name = SIGNER.into();
    asked.spec.usages = Some(vec!["digital signature".into(), "server auth".into()]);
    let made = api.create(&asked).await?;
    let approval =
        json!({"status": {"conditions": [{"type": "Approved", "status": "True", "reason": "TunnelRenewal"}]}});
    // Where this is refused, the cluster's own approver may still act.
    let refusal = api.patch(&made, "/approval", Patch::Merge(approval)).await.err();
    let issued = async {
        loop {
            let request = api.reread(&made).await?.context("it was deleted")?;
            match renewal::outcome(&json!(request)) {
                Some(outcome) => return anyhow::Ok(outcome?),
                None => sleep(Duration::from_millis(500)).await,
            }
        }
    };
    let issued = within(SIGNING, issued).await;
    let issued = issued.map_err(|why| anyhow!("request {}: {}", name(&made), refusal.map_or(why, Into::into)))?;
    let pem = base64::decode(&issued)?;
    let identity = Identity::from_pem(&pem, key.as_bytes())?;
    let new = Given { identity, chain: certificates(&pem)?, authorities: given.authorities.clone() };
    let leaf =
        new.renewable().context("the cluster signs servers' certificates with another authority than this one's")?;
    tracing::info!("the new certificate lasts until {}", leaf.not_after);
    Ok(Renewed { identity: new.identity, leaf, of: given.chain.clone() })
}

/// Keeps the acceptors current.
pub async fn maintain(api: &Api, files: &Files, acceptors: &Mutex<Acceptors>) -> Infallible {
    let mut renewed = None::<Renewed>;
    let mut failure = None;
    let mut complaints = Complaints::default();
    let chance = fastrand::f64();
    let mut next_request = Instant::now();
    let mut pause = FIRST_PAUSE;
    loop {
        let files = files.clone();
        let mut pass = async |given: Given| {
            renewed.take_if(|it| it.of != given.chain);
            let is_due = |it: &Certificate| it.life().until_due(chance, Timestamp::now()).is_zero();
            let old = given.renewable().filter(|it| is_due(renewed.as_ref().map_or(it, |it| &it.leaf)));
            failure.take_if(|_| old.is_none());
            if let Some(old) = old.filter(|_| Instant::now() >= next_request) {
                match renew(api, &old, &given).await {
                    Ok(new) => (renewed, failure, pause) = (Some(new), None, FIRST_PAUSE),
                    Err(why) => (failure, pause) = (Some(why), LONGEST_PAUSE.min(pause * 2)),
                }
                next_request = Instant::now() + pause;
            }
            *lock(acceptors) = given.acceptors(renewed.as_ref().map(|it| &it.identity))?;
            Ok(())
        };
        let outcome = match tokio::task::spawn_blocking(move || Given::read(&files)).await {
            Ok(Ok(given)) => pass(given).await,
            Ok(Err(why)) => Err(why),
            Err(error) => Err(error.into()),
        };
        let unread = outcome.err().map(|why| format!("keeping the certificates that are in use: {why}"));
        complaints
            .set(unread.into_iter().chain(failure.iter().map(|why| format!("cannot renew the certificate: {why}"))));
        sleep(REREAD).await;
    }
}
