//! Between two nodes: a line of JSON that asks, and one with the vote.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use holdfast_formats::peers::vote::{Ask, Vote};
use holdfast_host::task::{lock, publish};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};

use super::Peers;

/// A question about a whole site whose nodes have the longest names.
const MAX_ASK: u64 = 68 << 10;
const MAX_VOTE: u64 = 16 << 10;
const PATIENCE: Duration = Duration::from_secs(2);
/// Connections at once, from members' addresses and from any other. Strangers cannot crowd the members out.
const PLACES: [usize; 2] = [256, 16];

pub async fn bind(port: u16) -> std::io::Result<TcpListener> {
    holdfast_server::listen::bind((Ipv4Addr::UNSPECIFIED, port).into(), "peer health").await
}

pub async fn serve(peers: &Arc<Peers>, listener: TcpListener) {
    let [members, strangers] = PLACES.map(|it| Arc::new(Semaphore::new(it)));
    loop {
        let Ok((mut stream, from)) = listener.accept().await else {
            sleep(Duration::from_millis(100)).await;
            continue;
        };
        let is_member = lock(&peers.roster).values().any(|it| it.address.ip() == from.ip().to_canonical());
        let Ok(place) = if is_member { &members } else { &strangers }.clone().try_acquire_owned() else { continue };
        let peers = peers.clone();
        tokio::spawn(timeout(PATIENCE, async move {
            let _place = place;
            let ask = hear::<Ask>(&mut stream, MAX_ASK).await.filter(Ask::is_sound)?;
            let vote = peers.vote(&ask.question, &ask.challenge);
            publish(&peers.overheard, Some(ask.question));
            say(&mut stream, &vote).await
        }));
    }
}

/// The caller sets the time limit, and judges the vote.
pub async fn ask(address: SocketAddr, ask: &Ask) -> Option<Vote> {
    let mut stream = TcpStream::connect(address).await.ok()?;
    say(&mut stream, ask).await?;
    hear(&mut stream, MAX_VOTE).await
}

async fn say(stream: &mut TcpStream, message: &impl Serialize) -> Option<()> {
    stream.write_all((serde_json::to_string(message).ok()? + "\n").as_bytes()).await.ok()
}

async fn hear<T: DeserializeOwned>(stream: &mut TcpStream, limit: u64) -> Option<T> {
    let mut line = Vec::new();
    BufReader::with_capacity(1024, stream.take(limit)).read_until(b'\n', &mut line).await.ok()?;
    serde_json::from_slice(&line).ok()
}
