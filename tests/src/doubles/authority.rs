//! The kubelet's plugin watcher sends a socket's path as `:authority`, and the h2 crate refuses that.

use std::io;

use loona_hpack::{Decoder, Encoder};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, DuplexStream};
use tokio::net::UnixStream;

const PREFACE_BYTES: usize = 24;
const HEADERS: u8 = 1;

/// The same connection, with `localhost` as the authority of every request.
pub(super) fn tolerate(connection: UnixStream) -> DuplexStream {
    let (server_end, relay_end) = tokio::io::duplex(1 << 16);
    tokio::spawn(async move {
        let (from_client, mut to_client) = connection.into_split();
        let (mut from_server, to_server) = tokio::io::split(relay_end);
        tokio::select! {
            _ = rewrite(from_client, to_server) => {}
            _ = tokio::io::copy(&mut from_server, &mut to_client) => {}
        }
    });
    server_end
}

/// gRPC clients neither pad their small header blocks nor split them, so a HEADERS frame is one whole block.
async fn rewrite(mut from: impl AsyncRead + Unpin, mut to: impl AsyncWrite + Unpin) -> io::Result<()> {
    let mut decoder = Decoder::new();
    let mut encoder = Encoder::new();
    let mut preface = [0; PREFACE_BYTES];
    from.read_exact(&mut preface).await?;
    to.write_all(&preface).await?;
    loop {
        let mut head = [0; 9];
        from.read_exact(&mut head).await?;
        let mut payload = vec![0; u32::from_be_bytes([0, head[0], head[1], head[2]]) as usize];
        from.read_exact(&mut payload).await?;
        if head[3] == HEADERS {
            let fields = decoder.decode(&payload).map_err(|error| io::Error::other(format!("{error:?}")))?;
            payload = encoder.encode(
                fields
                    .iter()
                    .map(|(name, value)| (&name[..], if name == b":authority" { b"localhost" } else { &value[..] })),
            );
            head[..3].copy_from_slice(&(payload.len() as u32).to_be_bytes()[1..]);
        }
        to.write_all(&[&head[..], &payload].concat()).await?;
    }
}
