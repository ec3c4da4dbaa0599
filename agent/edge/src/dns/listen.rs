//! The server's address and its two sockets.

use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use holdfast_core::edge::dns::message::{MAX_DATAGRAM, Query, Transport};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpSocket, TcpStream, UdpSocket};
use tokio::time::{sleep, timeout};

use super::Server;
use super::quota::Quota;

pub const PORT: u16 = 53;
/// In all, and of one client.
const MAX_CONNECTIONS: (usize, usize) = (128, 32);
/// For a whole query to arrive, or a reply to be taken.
const IDLE: Duration = Duration::from_secs(10);
/// After a socket's error, such as running out of descriptors.
const BREATH: Duration = Duration::from_millis(100);

/// Makes the address, which a reboot loses, and serves on it.
pub fn open(server: &Arc<Server>) -> io::Result<()> {
    holdfast_sys::address::add_to_loopback(server.address)?;
    let udp = std::net::UdpSocket::bind((server.address, PORT))?;
    udp.set_nonblocking(true)?;
    let tcp = TcpSocket::new_v4()?;
    tcp.set_reuseaddr(true)?;
    tcp.bind((server.address, PORT).into())?;
    let udp = UdpSocket::from_std(udp)?;
    let tcp = tcp.listen(128)?;
    tokio::spawn(serve_udp(server.clone(), Arc::new(udp)));
    tokio::spawn(serve_tcp(server.clone(), tcp));
    let _ = server.handles.local_dns.set(server.address.into());
    Ok(())
}

async fn serve_udp(server: Arc<Server>, socket: Arc<UdpSocket>) {
    let mut buffer = vec![0; usize::from(MAX_DATAGRAM) + 1];
    loop {
        // A flood must leave the one thread to the pods' workers too.
        tokio::task::yield_now().await;
        let Ok((length, client)) = socket.recv_from(&mut buffer).await else {
            sleep(BREATH).await;
            continue;
        };
        if !server.serves(client.ip()) {
            continue;
        }
        match Query::read(&buffer[..length], Transport::Udp).map(|query| server.respond(client.ip(), query)) {
            Ok(Ok(reply)) | Err(Some(reply)) => drop(socket.send_to(&reply, client).await),
            Ok(Err(later)) => {
                let socket = socket.clone();
                tokio::spawn(async move { socket.send_to(&later.await, client).await });
            }
            Err(None) => {}
        }
    }
}

async fn serve_tcp(server: Arc<Server>, listener: TcpListener) {
    let connections = Quota::new("connections", MAX_CONNECTIONS);
    loop {
        let Ok((stream, client)) = listener.accept().await else {
            sleep(BREATH).await;
            continue;
        };
        if let Some(place) = server.serves(client.ip()).then(|| connections.take(client.ip())).flatten() {
            let server = server.clone();
            tokio::spawn(async move {
                let _ = converse(&server, stream, client.ip()).await;
                drop(place);
            });
        }
    }
}

async fn converse(server: &Server, mut stream: TcpStream, client: IpAddr) -> io::Result<()> {
    stream.set_nodelay(true)?;
    loop {
        let bytes = timeout(IDLE, read_framed(&mut stream, MAX_DATAGRAM)).await??;
        let reply = match Query::read(&bytes, Transport::Tcp).map(|query| server.respond(client, query)) {
            Ok(Ok(reply)) | Err(Some(reply)) => reply,
            Ok(Err(later)) => later.await,
            Err(None) => return Ok(()),
        };
        timeout(IDLE, write_framed(&mut stream, &reply)).await??;
        tokio::task::yield_now().await;
    }
}

pub async fn read_framed(stream: &mut TcpStream, most: u16) -> io::Result<Vec<u8>> {
    let length = Some(stream.read_u16().await?).filter(|length| *length <= most).ok_or(io::ErrorKind::InvalidData)?;
    let mut message = vec![0; length.into()];
    stream.read_exact(&mut message).await.map(|_| message)
}

pub async fn write_framed(stream: &mut TcpStream, message: &[u8]) -> io::Result<()> {
    let length = u16::try_from(message.len()).map_err(io::Error::other)?;
    stream.write_all(&[&length.to_be_bytes(), message].concat()).await
}
