//! The two WebSocket protocols that the API server passes on from kubectl, and that runtimes do not speak.
//!
//! Toward the runtime both become SPDY: a command's channels are translated to its streams, and a port-forward's
//! messages already hold its frames.

use std::time::Duration;

use bytes::Bytes;
use futures_util::{SinkExt, Stream as Messages, StreamExt, future};
use holdfast_core::server::route::{Channels, Stream as Kind};
use holdfast_cri::spdy::{self, Frame, Stream};
use holdfast_formats::base64;
use http::header::{CONNECTION, SEC_WEBSOCKET_ACCEPT, SEC_WEBSOCKET_KEY, SEC_WEBSOCKET_PROTOCOL, UPGRADE};
use http::{HeaderMap, Response, StatusCode};
use hyper::upgrade::Upgraded;
use hyper_util::rt::TokioIo;
use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};
use serde_json::json;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::sync::Notify;
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::protocol::frame::coding::CloseCode;
use tokio_tungstenite::tungstenite::protocol::{CloseFrame, Role, WebSocketConfig};
use tokio_tungstenite::tungstenite::{Error, Message};

use super::reply::{Body, Refusal, Reply};
use super::streams::{BUFFER, both_ways, is_websocket, protocols};

/// RFC 6455 has it hashed with the caller's key.
const GUID: &str = "258EAFA5-E914-47DA-95CA-C5AB0DC85B11";
/// kubectl sends 32 KiB at a time. A message is held whole, and becomes one SPDY frame.
const LONGEST_MESSAGE: usize = 1 << 20;
/// By the number that is a message's first byte.
const CHANNELS: [Stream; 5] = [Stream::Stdin, Stream::Stdout, Stream::Stderr, Stream::Error, Stream::Resize];
/// A message on this channel closes the one that it names.
const CLOSE: u8 = 255;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Protocol {
    Command,
    Tunnel,
}

impl Protocol {
    /// The one that a request for this kind of stream offers, if any.
    pub fn offered(headers: &HeaderMap, kind: Kind<'_>) -> Option<Self> {
        let fitting = if kind == Kind::PortForward { Self::Tunnel } else { Self::Command };
        (is_websocket(headers) && protocols(headers).contains(&fitting.name())).then_some(fitting)
    }

    fn name(self) -> &'static str {
        match self {
            Self::Command => "v5.channel.k8s.io",
            Self::Tunnel => "SPDY/3.1+portforward.k8s.io",
        }
    }

    /// What the runtime is asked for.
    pub fn over_spdy(self) -> &'static str {
        match self {
            Self::Command => spdy::PROTOCOL,
            Self::Tunnel => "portforward.k8s.io",
        }
    }

    /// The server's half of the handshake.
    pub fn accept(self, headers: &HeaderMap) -> Result<Reply, Refusal> {
        let key = headers.get(SEC_WEBSOCKET_KEY).ok_or_else(|| Refusal::bad("Sec-WebSocket-Key is required"))?;
        let proof = digest(&SHA1_FOR_LEGACY_USE_ONLY, &[key.as_bytes(), GUID.as_bytes()].concat());
        Response::builder()
            .status(StatusCode::SWITCHING_PROTOCOLS)
            .header(CONNECTION, "Upgrade")
            .header(UPGRADE, "websocket")
            .header(SEC_WEBSOCKET_ACCEPT, base64::encode(proof.as_ref()))
            .header(SEC_WEBSOCKET_PROTOCOL, self.name())
            .body(Body::default())
            .map_err(Refusal::internal)
    }
}

/// `channels` are those of a command, and `None` for a tunnel.
pub async fn relay(caller: Upgraded, runtime: Upgraded, channels: Option<Channels>, idle: Duration) {
    let config = WebSocketConfig::default()
        .read_buffer_size(BUFFER)
        .write_buffer_size(0)
        .max_frame_size(Some(LONGEST_MESSAGE))
        .max_message_size(Some(LONGEST_MESSAGE));
    let socket = WebSocketStream::from_raw_socket(TokioIo::new(caller), Role::Server, Some(config)).await;
    let (mut to_caller, from_caller) = socket.split();
    let (mut from_runtime, mut to_runtime) = tokio::io::split(TokioIo::new(runtime));
    let streams = channels.map(Stream::all_for);
    if let Some(streams) = &streams
        && let Err(why) = spdy::open(&mut from_runtime, &mut to_runtime, streams).await
    {
        let _ = to_caller.send(failure(&format!("cannot open the command's streams: {why}"))).await;
        return drop(to_caller.send(farewell()).await);
    }
    let moved = Notify::new();
    let up = async {
        let mut messages = payloads(from_caller, &moved);
        // Pings must be answered also once the runtime takes no more.
        let mut is_open = true;
        while let Some(message) = messages.next().await {
            let bytes = streams.as_ref().map_or_else(|| message.clone(), |open| frame_of(&message, open).into());
            is_open = is_open && to_runtime.write_all(&bytes).await.is_ok() && to_runtime.flush().await.is_ok();
        }
        let _ = to_runtime.shutdown().await;
    };
    let down = async {
        // Some callers take an empty message as the sign that the command has begun.
        let mut next = streams.as_ref().map(|open| (message_of(first_output(open), &[]), false));
        loop {
            let (message, is_last) = match next.take() {
                Some(first) => first,
                None if streams.is_some() => next_output(&mut from_runtime).await,
                None => next_bytes(&mut from_runtime).await,
            };
            moved.notify_one();
            if to_caller.send(message).await.is_err() || is_last {
                break;
            }
        }
        let _ = to_caller.send(farewell()).await;
    };
    both_ways(up, down, &moved, idle).await;
}

/// Ends at the first error. The library answers pings as it reads.
fn payloads(
    messages: impl Messages<Item = Result<Message, Error>> + Unpin,
    moved: &Notify,
) -> impl Messages<Item = Bytes> + Unpin {
    let readable = messages.take_while(|it| future::ready(it.as_ref().is_ok_and(|it| !it.is_close())));
    readable.filter_map(|it| {
        moved.notify_one();
        future::ready(it.ok().filter(|it| it.is_binary() || it.is_text()).map(Message::into_data))
    })
}

/// Empty for a channel that the caller may not write to.
fn frame_of(message: &[u8], open: &[Stream]) -> Vec<u8> {
    let input = |channel: u8| {
        let stream = CHANNELS.get(usize::from(channel))?;
        (matches!(stream, Stream::Stdin | Stream::Resize) && open.contains(stream)).then_some(*stream)
    };
    let frame = match *message {
        [CLOSE, channel] => input(channel).map(Stream::close),
        [channel, _, ..] => input(channel).map(|it| it.data(&message[1..])),
        _ => None,
    };
    frame.unwrap_or_default()
}

fn first_output(open: &[Stream]) -> Stream {
    [Stream::Stdout, Stream::Stderr].into_iter().find(|it| open.contains(it)).unwrap_or(Stream::Error)
}

fn message_of(stream: Stream, bytes: &[u8]) -> Message {
    let channel = (0..).zip(CHANNELS).find(|(_, it)| *it == stream).map_or(CLOSE, |(number, _)| number);
    Message::binary([&[channel], bytes].concat())
}

/// kubectl takes any other code, or none, for a failure.
fn farewell() -> Message {
    Message::Close(Some(CloseFrame { code: CloseCode::Normal, reason: Default::default() }))
}

/// Without an outcome, kubectl would take a command that was cut short for one that succeeded.
fn failure(why: &str) -> Message {
    let status = json!({"status": "Failure", "reason": "InternalError", "code": 500, "message": why});
    message_of(Stream::Error, status.to_string().as_bytes())
}

/// With whether it is the last. The runtime writes the outcome last, in one piece.
async fn next_output(runtime: &mut (impl AsyncRead + Unpin)) -> (Message, bool) {
    loop {
        match spdy::read(runtime).await {
            Ok((Frame::Data(stream), bytes)) if !bytes.is_empty() => {
                return (message_of(stream, &bytes), stream == Stream::Error);
            }
            Ok(_) => {}
            Err(_) => return (failure("the runtime's connection ended before the command did"), true),
        }
    }
}

async fn next_bytes(runtime: &mut (impl AsyncRead + Unpin)) -> (Message, bool) {
    let mut bytes = Vec::with_capacity(BUFFER);
    match runtime.read_buf(&mut bytes).await {
        Ok(1..) => (Message::binary(bytes), false),
        _ => (farewell(), true),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_caller_writes_only_to_the_inputs_that_it_asked_for() {
        let open = Stream::all_for(Channels { stdin: true, stdout: true, stderr: false, tty: false });
        assert_eq!(frame_of(b"\0hi", &open), Stream::Stdin.data(b"hi"));
        assert_eq!(frame_of(&[CLOSE, 0], &open), Stream::Stdin.close());
        for dropped in
            [&b""[..], b"\0", b"\x01hi", b"\x03{}", b"\x04{}", b"\x09hi", &[CLOSE], &[CLOSE, 1], &[CLOSE, 0, 0]]
        {
            assert_eq!(frame_of(dropped, &open), [0; 0], "{dropped:?}");
        }
    }

    #[test]
    fn the_handshake_gives_the_answer_of_the_rfcs_example() {
        let headers = HeaderMap::from_iter([(SEC_WEBSOCKET_KEY, "dGhlIHNhbXBsZSBub25jZQ==".parse().unwrap())]);
        let reply = Protocol::Command.accept(&headers).ok().unwrap();
        assert_eq!(reply.headers()[SEC_WEBSOCKET_ACCEPT], "s3pPLMBiTxaQ9kYGzzhZRbK+xOo=");
        assert!(Protocol::Command.accept(&HeaderMap::new()).is_err());
    }
}
