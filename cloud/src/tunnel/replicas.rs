//! The other replicas. Each has a Lease of its own, with its address and a certificate that it made at its start.
//!
//! So they share no file and no key, and trust whoever may write Leases in their namespace.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use base64::prelude::{BASE64_STANDARD, Engine};
use holdfast_core::edge::tunnel::Target;
use holdfast_http::tls::Identity;
use http::{Request, StatusCode};
use rustls::RootCertStore;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use serde_json::{Value, json};
use tokio::net::TcpStream;
use tokio_rustls::{TlsAcceptor, TlsConnector};

use super::client::connect;
use super::route::{Answer, OPENING};
use crate::api::{Error, LEASE, name, text};
use crate::listen::{self, within};
use crate::mirror::{EVERYTHING, Mirror, Scope, values};
use crate::part::{Complaints, Part, random_name};

pub const NODE_HEADER: &str = "holdfast-node";
/// The answer of a replica that does not hold the node's tunnel.
pub const ELSEWHERE: StatusCode = StatusCode::MISDIRECTED_REQUEST;
const LABEL: &str = "holdfast.local/tunnel-replica";
const CERTIFICATE: &str = "holdfast/certificate";
const SERVER_NAME: &str = "replica";
const RENEWAL: Duration = Duration::from_secs(10);
/// A Lease that has not changed for this long is deleted. Its replica, if it lives, makes it again.
const ABANDONED: Duration = Duration::from_secs(40);
const DIALLING: Duration = Duration::from_secs(3);

pub struct Replicas {
    name: String,
    address: SocketAddr,
    certificate: String,
    identity: Identity,
    leases: Mirror,
}

pub struct Other {
    address: SocketAddr,
    certificate: CertificateDer<'static>,
}

fn roots(others: impl IntoIterator<Item = Other>) -> RootCertStore {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(others.into_iter().map(|it| it.certificate));
    roots
}

impl Replicas {
    pub fn start(part: &Part, address: SocketAddr) -> Result<Self, String> {
        let name = format!("tunnel-{}", random_name()?);
        // Its dates are from 1975 to 4096, so no clock matters.
        let make = || {
            let (mut params, key) = (rcgen::CertificateParams::new([SERVER_NAME.into()])?, rcgen::KeyPair::generate()?);
            params.distinguished_name.push(rcgen::DnType::CommonName, &name);
            Ok::<_, rcgen::Error>((params.self_signed(&key)?.der().clone(), key.serialize_der()))
        };
        let (certificate, key) = make().map_err(|error| error.to_string())?;
        let scope = Scope { namespace: &part.namespace, labels: LABEL, ..EVERYTHING };
        Ok(Self {
            certificate: BASE64_STANDARD.encode(&certificate),
            identity: Identity::new(vec![certificate], PrivateKeyDer::Pkcs8(key.into()))?,
            leases: Mirror::follow(&part.api, LEASE, &scope, &Arc::default()),
            name,
            address,
        })
    }

    pub fn ready(&self) -> Result<(), String> {
        let is_known = values(&self.leases.objects()?).any(|it| name(it) == self.name);
        if is_known { Ok(()) } else { Err("the other replicas do not know this one yet".into()) }
    }

    pub fn others(&self) -> Vec<Other> {
        let read = |lease: &Value| {
            let certificate = BASE64_STANDARD.decode(text(&lease["metadata"]["annotations"][CERTIFICATE])).ok()?.into();
            Some(Other { address: text(&lease["spec"]["holderIdentity"]).parse().ok()?, certificate })
        };
        values(&self.leases.objects().unwrap_or_default()).filter(|it| name(it) != self.name).filter_map(read).collect()
    }

    pub fn acceptor(&self) -> Option<TlsAcceptor> {
        Some(Arc::new(self.identity.server(Some(roots(self.others()))).ok()?).into())
    }

    /// Each stream has a connection of its own, so none can hold up another.
    pub async fn ask(&self, other: Other, node: &str, target: &Target) -> Answer {
        let address = other.address;
        let reach = async {
            let stream = TcpStream::connect(address).await.inspect(listen::tune).map_err(|error| error.to_string())?;
            let tls = TlsConnector::from(Arc::new(self.identity.client(roots([other]))?));
            let name = ServerName::try_from(SERVER_NAME).map_err(|error| error.to_string())?;
            tls.connect(name, stream).await.map_err(|error| error.to_string())
        };
        let exchange = async {
            let request = Request::connect(target.to_string()).header(NODE_HEADER, node);
            connect(Box::new(within(DIALLING, reach).await?), request).await
        };
        let answer = within(DIALLING + OPENING, exchange).await;
        let answer =
            answer.inspect_err(|why| tracing::debug!("the replica at {address} did not answer: {why}")).ok()?;
        Some(answer).filter(|it| !it.as_ref().is_err_and(|it| it.status == ELSEWHERE))
    }

    /// Keeps the Lease until the part is asked to stop, and then deletes it.
    pub async fn keep(&self, part: &Part) {
        let (mut complaints, mut heard_since) = (Complaints::default(), Instant::now());
        let renew = async {
            loop {
                let outcome = self.renew(part).await;
                complaints.set(outcome.as_ref().err().map(|it| format!("cannot write this replica's Lease: {it}")));
                // While the API server is away, nobody can renew.
                heard_since = if outcome.is_ok() { heard_since } else { Instant::now() };
                for lease in self.leases.objects().unwrap_or_default().values() {
                    if lease.since.max(heard_since).elapsed() > ABANDONED {
                        let _ = part.api.delete(LEASE, &lease.object).await;
                    }
                }
                tokio::time::sleep(if outcome.is_ok() { RENEWAL } else { RENEWAL / 10 }).await;
            }
        };
        tokio::select! {
            () = renew => {}
            () = part.stop.asked() => {}
        }
        let leave = async { part.api.delete(LEASE, &self.own(part).await.ok()??).await.ok() };
        let _ = tokio::time::timeout(DIALLING, leave).await;
    }

    async fn own(&self, part: &Part) -> Result<Option<Value>, Error> {
        part.api.get(&LEASE.path(&part.namespace, &self.name)).await
    }

    async fn renew(&self, part: &Part) -> Result<Value, Error> {
        let (labels, annotations) = (json!({LABEL: ""}), json!({CERTIFICATE: self.certificate}));
        let lease = json!({
            "metadata": {"name": self.name, "namespace": part.namespace, "labels": labels, "annotations": annotations},
            "spec": {"holderIdentity": self.address.to_string(), "renewTime": format!("{:.6}", jiff::Timestamp::now())},
        });
        match self.own(part).await? {
            Some(seen) => part.api.patch(LEASE, &seen, "", lease).await,
            None => part.api.create(LEASE, lease).await,
        }
    }
}
