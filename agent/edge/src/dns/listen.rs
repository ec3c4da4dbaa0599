//! The server's address and its two sockets.

use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use holdfast_core::edge::dns::message::{MAX_DATAGRAM, Query, Transport};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream, UdpSocket};
use tokio::time::{sleep, timeout};

use super::Server;
use super::quota::Quota;
use crate::sockets::Duty;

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
    let (udp, tcp) = server.handles.sockets.listen_on_both((server.address, PORT).into())?;
    tokio::spawn(serve_udp(server.clone(), Arc::new(udp)));
    tokio::spawn(serve_tcp(server.clone(), tcp));
    let _ = server.handles.local_dns.set(server.address.into());
    Ok(())
}

async fn serve_udp(server: Arc<Server>, socket: Arc<UdpSocket>) {
    let mut buffer = vec![0; usize::from(MAX_DATAGRAM) + 1];
    let mut duty = server.drain.duty();
    while let Some(received) = duty.unless_ending(socket.recv_from(&mut buffer)).await {
        // A flood must leave the one thread to the pods' workers too.
        tokio::task::yield_now().await;
        let Ok((length, client)) = received else {
            sleep(BREATH).await;
            continue;
        };
        if !server.serves(client.ip()).await {
            continue;
        }
        match Query::read(&buffer[..length], Transport::Udp).map(|query| server.respond(client.ip(), query)) {
            Ok(Ok(reply)) | Err(Some(reply)) => drop(socket.send_to(&reply, client).await),
            Ok(Err(later)) => {
                let (socket, duty) = (socket.clone(), duty.clone());
                tokio::spawn(async move { (socket.send_to(&later.await, client).await, drop(duty)) });
            }
            Err(None) => {}
        }
    }
}

async fn serve_tcp(server: Arc<Server>, listener: TcpListener) {
    let connections = Quota::new("connections", MAX_CONNECTIONS);
    let mut duty = server.drain.duty();
    while let Some(accepted) = duty.unless_ending(listener.accept()).await {
        let Ok((stream, client)) = accepted else {
            sleep(BREATH).await;
            continue;
        };
        if let Some(place) = server.serves(client.ip()).await.then(|| connections.take(client.ip())).flatten() {
            let (server, duty) = (server.clone(), duty.clone());
            tokio::spawn(async move {
                let _ = converse(&server, stream, client.ip(), duty).await;
                drop(place);
            });
        }
    }
}

async fn converse(server: &Server, mut stream: TcpStream, client: IpAddr, mut duty: Duty) -> io::Result<()> {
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
        let mut first = [0];
        tokio::select! {
            biased;
            more = timeout(IDLE, stream.peek(&mut first)) => drop(more??),
            () = duty.ending() => return Ok(()),
        }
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
