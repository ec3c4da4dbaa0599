//! The two ports: from a connection to HTTP, or to a stream that is passed on whole.

mod endpoint;
mod forward;
mod metrics;
mod request;
mod routing;

use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Mutex};

use anyhow::anyhow;
use holdfast_controller::part::lock;
use holdfast_formats::readiness::Verdicts;
use holdfast_http::tls::server_name;
use holdfast_http::{Io, Stream, Traffic, splice};
use holdfast_proxy::front::{Front, GREETING, Seat, host_name};
use holdfast_proxy::{Lanes, tls};
use http::HeaderValue;
use ipnet::IpNet;
use rustls::ServerConfig;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

pub use self::routing::Routing;
use crate::control::store::Accepted;
use crate::table::{Target, Tls};

const MAX_HEAD: usize = 32 << 10;
/// How many endpoints are tried that turn out not to be there.
const DIALS: usize = 3;

pub struct Proxy {
    pub front: Arc<Front>,
    routing: Mutex<Option<Arc<Routing>>>,
    trusted: Vec<IpNet>,
    /// With TLS 1.2, and without.
    tls: [ServerConfig; 2],
}

/// One connection.
struct Caller {
    proxy: Arc<Proxy>,
    address: HeaderValue,
    is_trusted: bool,
    /// Only over TLS.
    server_name: Option<String>,
    seat: Seat,
}

impl Proxy {
    pub fn new(threads: usize, connections: u32, trusted: Vec<IpNet>) -> anyhow::Result<Arc<Self>> {
        let tls = [tls::server(rustls::ALL_VERSIONS, false)?, tls::server(&[&rustls::version::TLS13], false)?];
        let lanes = Lanes::own(threads).map_err(|error| anyhow!("cannot start {threads} threads: {error}"))?;
        Ok(Arc::new(Self { front: Front::new(lanes, connections, MAX_HEAD), routing: Mutex::default(), trusted, tls }))
    }

    pub fn routing(&self) -> Option<Arc<Routing>> {
        lock(&self.routing).clone()
    }

    /// Requests that are under way go on with what they have.
    pub fn apply(&self, accepted: Arc<Accepted>) {
        let old = self.routing().unwrap_or_default();
        self.replace(old.after(accepted, old.verdicts.clone()));
    }

    /// The same for news from the node's agent. Both are called from one thread.
    pub fn heed(&self, verdicts: Verdicts) {
        if let Some(old) = self.routing().filter(|it| *it.verdicts != verdicts) {
            self.replace(old.after(old.accepted.clone(), verdicts.into()));
        }
    }

    fn replace(&self, new: Routing) {
        let _old = lock(&self.routing).replace(new.into());
    }

    async fn serve(
        self: &Arc<Self>,
        io: impl Stream + 'static,
        is_http2: bool,
        from: IpAddr,
        server_name: Option<String>,
        seat: Seat,
    ) -> Option<()> {
        let address = from.to_string().try_into().ok()?;
        let is_trusted = self.trusted.iter().any(|it| it.contains(&from));
        let caller = Arc::new(Caller { proxy: self.clone(), address, is_trusted, server_name, seat });
        self.front.serve(io, is_http2, move |request| request::answer(caller.clone(), request)).await;
        Some(())
    }

    pub async fn talk_plain(self: Arc<Self>, stream: TcpStream, from: SocketAddr, seat: Seat) -> Option<()> {
        let mut start = [0; 4];
        timeout(GREETING, stream.peek(&mut start)).await.ok()?.ok()?;
        self.serve(stream, start == *b"PRI ", from.ip(), None, seat).await
    }

    pub async fn talk_secure(self: Arc<Self>, mut stream: TcpStream, from: SocketAddr, seat: Seat) -> Option<()> {
        let (name, hello) = Box::pin(timeout(GREETING, server_name(&mut stream))).await.ok()?.ok()?;
        let name = host_name(&name);
        let routing = self.routing()?;
        let host = routing.accepted.table.host(&name)?.1;
        let (tcp, Tls::Terminated { secret, only_newest }) = (host.tcp.clone(), host.tls.as_ref()?) else {
            let tcp = host.tcp.clone();
            return join(Box::new(stream), routing, &tcp, &hello).await;
        };
        let mut config =
            tls::showing(&self.tls[usize::from(*only_newest)], &routing.accepted.certificates.get(secret)?.identity);
        config.alpn_protocols.retain(|_| tcp.is_empty());
        // The first message has been read already. An error in it comes up again in the handshake.
        let accept = TlsAcceptor::from(Arc::new(config)).accept_with(stream, |session| {
            let mut rest = &hello[..];
            while !rest.is_empty()
                && session.read_tls(&mut rest).is_ok_and(|it| it > 0)
                && session.process_new_packets().is_ok()
            {}
        });
        let stream = Box::new(Box::pin(timeout(GREETING, accept)).await.ok()?.ok()?);
        if !tcp.is_empty() {
            return join(stream, routing, &tcp, &[]).await;
        }
        drop((routing, hello));
        let is_http2 = stream.get_ref().1.alpn_protocol() == Some(b"h2");
        self.serve(stream, is_http2, from.ip(), Some(name), seat).await
    }
}

/// `first` has been read from the caller already.
async fn join(caller: Io, routing: Arc<Routing>, targets: &[Target], first: &[u8]) -> Option<()> {
    let mut failed = Vec::new();
    let session = fastrand::u64(..).to_string();
    let session = routing.is_sticky(targets).then_some(session.as_str());
    let mut server = loop {
        let endpoint = routing.choose(targets, session, &failed).filter(|_| failed.len() < DIALS)?;
        match Box::pin(endpoint.pool.dial(false)).await {
            Ok(server) => break server,
            Err(_) => failed.push(endpoint.address),
        }
    };
    // A stream may outlast many tables.
    drop(routing);
    server.write_all(first).await.ok()?;
    Box::pin(splice(caller, server, &Traffic::default())).await;
    Some(())
}
