//! The other replicas. Each has a Lease of its own, with its address and a certificate that it made at its start.
//!
//! So they share no file and no key, and trust whoever may write Leases in their namespace.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use holdfast_controller::leader::holder_of;
use holdfast_controller::listen::{self, within};
use holdfast_controller::part::{Part, random_name};
use holdfast_controller::presence::Presence;
use holdfast_formats::tunnel::Target;
use holdfast_http::tls::Identity;
use holdfast_kube::{annotation, strings};
use http::{Request, StatusCode};
use k8s_openapi::api::coordination::v1::Lease;
use rustls::RootCertStore;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use tokio::net::TcpStream;
use tokio_rustls::{TlsAcceptor, TlsConnector};

use super::client::connect;
use super::route::{Answer, OPENING};

pub const NODE_HEADER: &str = "holdfast-node";
/// The answer of a replica that does not hold the node's tunnel.
pub const ELSEWHERE: StatusCode = StatusCode::MISDIRECTED_REQUEST;
const CERTIFICATE: &str = "holdfast/certificate";
const SERVER_NAME: &str = "replica";
const DIALLING: Duration = Duration::from_secs(3);

pub struct Replicas {
    identity: Identity,
    pub presence: Presence,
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
    pub fn start(part: &Part, address: SocketAddr) -> anyhow::Result<Self> {
        let name = random_name()?;
        // Its dates are from 1975 to 4096, so no clock matters.
        let make = || {
            let mut params = rcgen::CertificateParams::new([SERVER_NAME.into()])?;
            let key = rcgen::KeyPair::generate()?;
            params.distinguished_name.push(rcgen::DnType::CommonName, &name);
            Ok::<_, rcgen::Error>((params.self_signed(&key)?.der().clone(), key.serialize_der()))
        };
        let (certificate, key) = make()?;
        let annotations = strings([(CERTIFICATE, &*BASE64_STANDARD.encode(&certificate))]);
        Ok(Self {
            identity: Identity::new(vec![certificate], PrivateKeyDer::Pkcs8(key.into()))?,
            presence: Presence::start(part, "tunnel", &address.to_string(), annotations)?,
        })
    }

    pub fn others(&self) -> Vec<Other> {
        let read = |lease: &Lease| {
            let certificate = BASE64_STANDARD.decode(annotation(lease, CERTIFICATE)?).ok()?.into();
            Some(Other { address: holder_of(lease).parse().ok()?, certificate })
        };
        self.presence.others().iter().filter_map(|it| read(it)).collect()
    }

    pub fn acceptor(&self) -> Option<TlsAcceptor> {
        Some(Arc::new(self.identity.server(Some(roots(self.others()))).ok()?).into())
    }

    /// Each stream has a connection of its own, so none can hold up another.
    pub async fn ask(&self, other: Other, node: &str, target: &Target) -> Answer {
        let address = other.address;
        let reach = async {
            let stream = TcpStream::connect(address).await.inspect(listen::tune)?;
            let tls = TlsConnector::from(Arc::new(self.identity.client(roots([other]))?));
            let name = ServerName::try_from(SERVER_NAME)?;
            tls.connect(name, stream).await.map_err(anyhow::Error::from)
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
}
