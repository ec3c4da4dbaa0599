//! The sockets of DNS and the local API. They outlive the agent, so what arrives during a restart waits for the next one.

mod drain;
pub mod keeper;

use std::io;
use std::net::{Shutdown, SocketAddr};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Mutex;

use holdfast_core::edge::local_api::steering::OWN;
use holdfast_core::settings::Own;
use holdfast_host::task::lock;
use holdfast_sys::passing;
use rustix::net::{SocketType, getsockname, sockopt};
use tokio::net::{TcpListener, TcpSocket, UdpSocket};

pub use self::drain::{Drain, Duty};

/// Connections that may wait for an agent.
const BACKLOG: u32 = 1024;
/// The kernel doubles it, and a query takes some 800 bytes of that. It costs nothing while none waits.
const QUEUE_BYTES: usize = 2 << 20;

#[derive(Default)]
pub struct Sockets {
    /// From the agent before, until a part asks for them.
    inherited: Mutex<Vec<OwnedFd>>,
    keeper: Option<UnixStream>,
}

fn address_of(socket: &OwnedFd) -> Option<SocketAddr> {
    getsockname(socket).ok()?.try_into().ok()
}

impl Sockets {
    /// Takes over what the settings still want, and starts a keeper if they want any. It blocks.
    pub fn open(own: &Own, is_clustered: bool) -> Self {
        let dns = SocketAddr::from((own.dns.address, crate::dns::PORT));
        let api = OWN.map(|it| SocketAddr::new(it, own.local_api.port.get()));
        let mut wanted = Vec::from_iter(own.dns.enabled.then_some(dns));
        wanted.extend(api.into_iter().filter(|_| own.local_api.enabled && is_clustered));
        let mut inherited = keeper::relieve();
        inherited.retain(|it| address_of(it).is_some_and(|it| wanted.contains(&it)));
        let warn = |why: &io::Error| tracing::warn!("a restart will drop queries, as no keeper can be started: {why}");
        let keeper = (!wanted.is_empty()).then(|| keeper::start().inspect_err(warn).ok()).flatten();
        let sockets = Self { keeper, ..Self::default() };
        inherited.iter().for_each(|it| sockets.entrust(it));
        Self { inherited: inherited.into(), ..sockets }
    }

    /// Whether the sockets would outlive this process.
    pub fn are_kept(&self) -> bool {
        self.keeper.as_ref().is_some_and(|it| passing::send(it, None).is_ok())
    }

    /// For an agent that cannot start. Else each of its attempts would keep callers waiting for ten seconds more. It blocks.
    pub fn give_up(&self) {
        if self.keeper.as_ref().is_some_and(|it| it.shutdown(Shutdown::Both).is_ok()) {
            keeper::dismiss().unwrap_or_else(|why| tracing::warn!("{why}"));
        }
    }

    fn entrust(&self, socket: impl AsFd) {
        self.keeper.iter().for_each(|it| drop(passing::send(it, Some(socket.as_fd()))));
    }

    fn inherit(&self, address: SocketAddr, kind: SocketType) -> Option<OwnedFd> {
        let fits = |it: &mut OwnedFd| address_of(it) == Some(address) && sockopt::socket_type(it) == Ok(kind);
        lock(&self.inherited).extract_if(.., fits).next()
    }

    /// Each address may be asked for once, as the keeper holds it from then on.
    pub fn listen(&self, address: SocketAddr) -> io::Result<TcpListener> {
        if let Some(socket) = self.inherit(address, SocketType::STREAM) {
            return TcpListener::from_std(socket.into());
        }
        let listener = bind_stream(address)?;
        self.entrust(&listener);
        Ok(listener)
    }

    /// The same over both transports, or neither.
    pub fn listen_on_both(&self, address: SocketAddr) -> io::Result<(UdpSocket, TcpListener)> {
        if let Some(socket) = self.inherit(address, SocketType::DGRAM) {
            return Ok((UdpSocket::from_std(socket.into())?, self.listen(address)?));
        }
        let socket = std::net::UdpSocket::bind(address)?;
        socket.set_nonblocking(true)?;
        // A container's root may not pass the host's limit, and then gets the usual size.
        let _ = sockopt::set_socket_recv_buffer_size_force(&socket, QUEUE_BYTES);
        let listener = self.listen(address)?;
        self.entrust(&socket);
        Ok((UdpSocket::from_std(socket)?, listener))
    }
}

fn bind_stream(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}
