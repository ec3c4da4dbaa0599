//! Passes queries on to other resolvers, and gives up soon where they have gone silent.

use std::hash::{BuildHasher, RandomState};
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use holdfast_core::edge::dns::message::{MAX_DATAGRAM, Query, Transport};
use holdfast_core::pod::dns::Resolver;
use holdfast_host::task::{blocking, lock};
use holdfast_sys::file::read_bounded;
use tokio::net::{TcpStream, UdpSocket};
use tokio::time::{Instant, timeout};

use super::listen::{PORT, read_framed, write_framed};
use super::quota::Place;

/// As many as the C library uses.
const MAX_RESOLVERS: usize = 3;
/// The wait for one resolver.
const ATTEMPT: Duration = Duration::from_secs(2);
/// A client's wait in all, which is within the C library's five seconds.
const PATIENCE: Duration = Duration::from_secs(4);
/// Its wait while every resolver is silent. The attempt goes on behind it, so a slow link is found again.
const OFFLINE_PATIENCE: Duration = Duration::from_millis(200);
/// DHCP rewrites the file.
const REREAD: Duration = Duration::from_secs(2);

pub struct Resolvers {
    file: Option<PathBuf>,
    own: Ipv4Addr,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    read: Option<Instant>,
    peers: Vec<Peer>,
}

#[derive(Clone, Copy)]
struct Peer {
    address: SocketAddr,
    heard: Option<Instant>,
    silent: bool,
}

impl Resolvers {
    pub fn in_file(file: PathBuf, own: Ipv4Addr) -> Arc<Self> {
        Arc::new(Self { file: Some(file), own, state: Mutex::default() })
    }

    pub fn fixed(addresses: &[IpAddr], own: Ipv4Addr) -> Arc<Self> {
        let resolvers = Self { file: None, own, state: Mutex::default() };
        resolvers.set(addresses.iter().map(|ip| (*ip, PORT).into()));
        Arc::new(resolvers)
    }

    fn set(&self, addresses: impl Iterator<Item = SocketAddr>) {
        let peers = &mut lock(&self.state).peers;
        let known = |address| peers.iter().find(|it| it.address == address).copied();
        let peer = |address| known(address).unwrap_or(Peer { address, heard: None, silent: false });
        *peers = addresses.filter(|it| it.ip().to_canonical() != self.own).take(MAX_RESOLVERS).map(peer).collect();
    }

    /// Those that have answered come first.
    async fn peers(&self) -> Vec<Peer> {
        let is_stale = lock(&self.state).read.is_none_or(|read| read.elapsed() > REREAD);
        if let Some(file) = self.file.clone().filter(|_| is_stale) {
            if let Ok(bytes) = blocking(move || read_bounded(&file, 1 << 20)).await {
                self.set(Resolver::parse(&String::from_utf8_lossy(&bytes)).servers.iter().filter_map(|it| address(it)));
            }
            lock(&self.state).read = Some(Instant::now());
        }
        let mut peers = lock(&self.state).peers.clone();
        peers.sort_by_key(|it| it.silent);
        peers
    }

    /// The first reply. Only silence moves on to the next resolver, so a loop never fans out.
    pub async fn ask(self: Arc<Self>, query: Query, place: Place) -> Option<Vec<u8>> {
        let peers = self.peers().await;
        let patience = if peers.iter().all(|it| it.silent) { OFFLINE_PATIENCE } else { PATIENCE };
        let attempts = tokio::spawn(async move {
            let _place = place;
            for Peer { address, .. } in peers {
                let began = Instant::now();
                let reply = timeout(ATTEMPT, exchange(address, &query)).await.ok().and_then(Result::ok);
                for peer in lock(&self.state).peers.iter_mut().filter(|it| it.address == address) {
                    peer.heard = reply.as_ref().map(|_| Instant::now()).or(peer.heard);
                    // One slow name is not a dead resolver.
                    peer.silent = peer.heard.is_none_or(|heard| heard < began);
                }
                if reply.is_some() {
                    return reply;
                }
            }
            None
        });
        timeout(patience, attempts).await.ok()?.ok()?
    }
}

/// A `nameserver` of a resolv.conf, which may name its link.
fn address(text: &str) -> Option<SocketAddr> {
    let Some((ip, link)) = text.split_once('%') else { return Some(SocketAddr::new(text.parse().ok()?, PORT)) };
    let scope = link.parse().or_else(|_| nix::net::if_::if_nametoindex(link)).ok()?;
    Some(SocketAddrV6::new(ip.parse().ok()?, PORT, 0, scope).into())
}

/// Each query has a port and an id of its own, which is what makes a reply hard to forge.
async fn exchange(resolver: SocketAddr, query: &Query) -> io::Result<Vec<u8>> {
    // The keys come from the kernel.
    let id = RandomState::new().hash_one(resolver) as u16;
    if query.transport == Transport::Tcp {
        let mut stream = TcpStream::connect(resolver).await?;
        write_framed(&mut stream, &query.onward(id)).await?;
        return query.relayed(id, &read_framed(&mut stream, u16::MAX).await?).ok_or(io::ErrorKind::InvalidData.into());
    }
    let any: IpAddr = if resolver.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0)).await?;
    socket.connect(resolver).await?;
    socket.send(&query.onward(id)).await?;
    let mut reply = vec![0; usize::from(MAX_DATAGRAM) + 1];
    loop {
        let length = socket.recv(&mut reply).await?;
        if let Some(reply) = query.relayed(id, &reply[..length]) {
            return Ok(reply);
        }
    }
}
