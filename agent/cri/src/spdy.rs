//! The client's side of `v4.channel.k8s.io` over SPDY/3.1, as far as running one command takes.
//!
//! Runtimes speak WebSocket too, but only in a version that cannot close the standard input alone.

use std::io;

use holdfast_core::server::route::Channels;
use holdfast_formats::Invalid;
use serde_json::Value;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

pub const UPGRADE: &str = "SPDY/3.1";
pub const PROTOCOL: &str = "v4.channel.k8s.io";
/// The length of a frame's head.
pub const HEAD: usize = 8;

const CONTROL: u32 = 0x8003_0000;
const SYN_STREAM: u32 = 1;
const SYN_REPLY: u32 = 2;
const FIN: u32 = 1 << 24;

/// By its id. A client's are odd, and must be opened in rising order.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stream {
    /// Carries the outcome. It is opened first.
    Error = 1,
    Stdin = 3,
    Stdout = 5,
    Stderr = 7,
    Resize = 9,
}

#[derive(Debug, PartialEq)]
pub enum Frame {
    /// A stream was accepted.
    Reply,
    Data(Stream),
    Other,
}

fn frame(first: u32, flags: u32, payload: &[u8]) -> Vec<u8> {
    [&first.to_be_bytes(), &(flags | payload.len() as u32).to_be_bytes(), payload].concat()
}

impl Stream {
    /// Those of a command with these channels, in the order in which they are opened.
    pub fn all_for(Channels { stdin, stdout, stderr, tty }: Channels) -> Vec<Self> {
        let all = [(Self::Stdin, stdin), (Self::Stdout, stdout), (Self::Stderr, stderr), (Self::Resize, tty)];
        [Self::Error].into_iter().chain(all.into_iter().filter_map(|(it, is_wanted)| is_wanted.then_some(it))).collect()
    }

    pub fn open(self) -> Vec<u8> {
        let mut headers = 1_u32.to_be_bytes().to_vec();
        for text in ["streamtype".into(), format!("{self:?}").to_lowercase()] {
            headers.extend((text.len() as u32).to_be_bytes().into_iter().chain(text.bytes()));
        }
        // All headers are one zlib stream. Stored blocks need no dictionary, and an empty one flushes.
        let start: &[u8] = if self == Self::Error { &[0x78, 0x01] } else { &[] };
        let stored = |bytes: &[u8]| {
            let length = bytes.len() as u16;
            [&[0][..], &length.to_le_bytes(), &(!length).to_le_bytes(), bytes].concat()
        };
        let payload = [&(self as u32).to_be_bytes()[..], &[0; 6], start, &stored(&headers), &stored(&[])].concat();
        frame(CONTROL | SYN_STREAM, 0, &payload)
    }

    /// For less than 16 MiB.
    pub fn data(self, bytes: &[u8]) -> Vec<u8> {
        frame(self as u32, 0, bytes)
    }

    pub fn close(self) -> Vec<u8> {
        frame(self as u32, FIN, &[])
    }
}

/// What a frame is, and the length of what follows its head.
pub fn read_head([a, b, c, d, _flags, e, f, g]: [u8; HEAD]) -> (Frame, usize) {
    let first = u32::from_be_bytes([a, b, c, d]);
    let stream = [Stream::Error, Stream::Stdout, Stream::Stderr].into_iter().find(|it| *it as u32 == first);
    let frame = if first == CONTROL | SYN_REPLY { Frame::Reply } else { stream.map_or(Frame::Other, Frame::Data) };
    (frame, u32::from_be_bytes([0, e, f, g]) as usize)
}

pub async fn read(from: &mut (impl AsyncRead + Unpin)) -> io::Result<(Frame, Vec<u8>)> {
    let mut head = [0; HEAD];
    from.read_exact(&mut head).await?;
    let (frame, length) = read_head(head);
    let mut payload = vec![0; length];
    from.read_exact(&mut payload).await?;
    Ok((frame, payload))
}

/// The runtime starts the command once it has them all.
pub async fn open(
    from: &mut (impl AsyncRead + Unpin),
    to: &mut (impl AsyncWrite + Unpin),
    streams: &[Stream],
) -> io::Result<()> {
    for stream in streams {
        to.write_all(&stream.open()).await?;
        to.flush().await?;
        if read(from).await?.0 != Frame::Reply {
            return Err(io::Error::other("the runtime refused one"));
        }
    }
    Ok(())
}

/// The command's exit code, from all that came on [`Stream::Error`].
pub fn exit_code(outcome: &[u8]) -> Result<u8, Invalid> {
    let status: Value = serde_json::from_slice(outcome).map_err(|_| "the connection ended before the command did")?;
    let mut causes = status["details"]["causes"].as_array().into_iter().flatten();
    let code = causes.find(|it| it["reason"] == "ExitCode").and_then(|it| it["message"].as_str()?.parse::<i64>().ok());
    match code {
        _ if status["status"] == "Success" => Ok(0),
        Some(code) => Ok(code.try_into().unwrap_or(u8::MAX)),
        None => Err(status["message"].as_str().unwrap_or("the runtime gave no cause").into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_whole_status_gives_an_exit_code() {
        let failed = br#"{"status":"Failure","details":{"causes":[{"reason":"ExitCode","message":"7"}]}}"#;
        assert_eq!([exit_code(br#"{"status":"Success"}"#), exit_code(failed)], [Ok(0), Ok(7)]);
        assert_eq!(exit_code(br#"{"status":"Failure","message":"no such file"}"#), Err("no such file".into()));
        assert!((0..failed.len()).all(|length| exit_code(&failed[..length]).is_err()));
    }
}
