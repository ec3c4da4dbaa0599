//! Opening ports, and taking their connections.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use anyhow::anyhow;
use holdfast_formats::Invalid;
use nix::sys::socket::{setsockopt, sockopt};
use tokio::net::{TcpListener, TcpSocket, TcpStream};

/// A whole fleet may dial at one moment. The kernel lowers this to `net.core.somaxconn`.
const BACKLOG: u32 = 8192;

/// Reads `IP:PORT`, or `:PORT` for every address. An IPv6 address may lack its brackets, as a pod's variable does.
pub fn address(text: &str) -> Result<SocketAddr, Invalid> {
    let read = || {
        let (host, port) = text.rsplit_once(':')?;
        let ip =
            if host.is_empty() { Ipv6Addr::UNSPECIFIED.into() } else { host.trim_matches(['[', ']']).parse().ok()? };
        Some(SocketAddr::new(ip, port.parse().ok()?))
    };
    read().ok_or_else(|| "expected IP:PORT or :PORT".into())
}

pub fn bind(address: SocketAddr, purpose: &str) -> anyhow::Result<TcpListener> {
    bind_shared(address, purpose, false)
}

/// A port that is shared can be opened by the process that is to take this one's place.
pub fn bind_shared(address: SocketAddr, purpose: &str, is_shared: bool) -> anyhow::Result<TcpListener> {
    let open = |socket: TcpSocket, address| -> io::Result<TcpListener> {
        socket.set_reuseaddr(true)?;
        socket.set_reuseport(is_shared)?;
        socket.bind(address)?;
        socket.listen(BACKLOG)
    };
    let listener = match if address.is_ipv6() { TcpSocket::new_v6() } else { TcpSocket::new_v4() } {
        // This kernel has no IPv6.
        Err(_) if address.ip() == Ipv6Addr::UNSPECIFIED => {
            TcpSocket::new_v4().and_then(|it| open(it, (Ipv4Addr::UNSPECIFIED, address.port()).into()))
        }
        socket => socket.and_then(|it| open(it, address)),
    };
    listener.map_err(|error| anyhow!("cannot listen at {address} for {purpose}: {error}"))
}

/// Gives each connection a task, for ever.
pub async fn serve<F: Future<Output: Send> + Send + 'static>(
    listener: TcpListener,
    talk: impl Fn(TcpStream, SocketAddr) -> F,
) {
    loop {
        match listener.accept().await {
            Ok((stream, from)) => {
                tune(&stream);
                tokio::spawn(talk(stream, SocketAddr::new(from.ip().to_canonical(), from.port())));
                continue;
            }
            Err(error) => tracing::warn!("cannot accept a connection: {error}"),
        }
        // Running out of descriptors passes, and trying again at once would spin.
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}

/// A host that loses power never closes. This finds that out in two minutes.
pub fn tune(stream: &TcpStream) {
    let _ = stream.set_nodelay(true);
    let _ = setsockopt(stream, sockopt::KeepAlive, &true)
        .and_then(|()| setsockopt(stream, sockopt::TcpKeepIdle, &90))
        .and_then(|()| setsockopt(stream, sockopt::TcpKeepInterval, &10))
        .and_then(|()| setsockopt(stream, sockopt::TcpKeepCount, &3));
}

/// Waits for at most this long.
pub async fn within<T, E: Into<anyhow::Error>>(
    limit: Duration,
    work: impl Future<Output = Result<T, E>>,
) -> anyhow::Result<T> {
    tokio::time::timeout(limit, work).await.map_err(|_| anyhow!("no answer within {limit:?}"))?.map_err(Into::into)
}
