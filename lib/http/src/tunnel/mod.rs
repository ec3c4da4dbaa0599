//! The tunnel's protocol, inside TLS that the node has dialled.
//!
//! The node sends a line with its name. The server answers with a line: `ok`, or why not. HTTP/2 follows with the
//! roles reversed, and each stream is a CONNECT from the server that the node may refuse.

pub mod cloud;
pub mod node;
#[cfg(test)]
mod tests;

use std::time::Duration;

use holdfast_formats::invalid;
use http::{HeaderValue, Response, StatusCode};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::{Error, Io};

/// The name for ALPN.
pub const PROTOCOL: &[u8] = b"holdfast-tunnel/1";
/// The streams that a node has open at once.
pub const MAX_STREAMS: u32 = 256;
/// HTTP/2's own limit would make a request wait. It is higher than ours, so that one too many is refused instead.
const HTTP2_STREAMS: u32 = 2 * MAX_STREAMS;
/// What may wait for a slow reader. The connection has room for that of every stream, so none can stall another.
const WINDOW: u32 = 256 << 10;
const MAX_HEAD: u32 = 4 << 10;
const MAX_LINE: usize = 1024;
const WELCOME: &str = "ok";
const CAUSE: &str = "holdfast-cause";

/// The wait before a node dials again. `chance`, from 0 to 1, spreads a fleet that has lost its server all at once.
pub fn pause(failures: u32, chance: f64) -> Duration {
    let most = Duration::from_secs(2).saturating_mul(2_u32.saturating_pow(failures)).min(Duration::from_secs(30));
    most.mul_f64(0.1 + 0.9 * chance.clamp(0.0, 1.0))
}

/// Why a stream was not opened.
#[derive(Clone, Debug, PartialEq)]
pub struct Refusal {
    pub status: StatusCode,
    /// Short and printable, as it goes into headers, logs and terminals.
    pub why: String,
}

impl Refusal {
    pub fn new(status: StatusCode, why: impl AsRef<str>) -> Self {
        Self { status, why: printable(why.as_ref()) }
    }

    pub fn of_response<B>(response: &Response<B>) -> Self {
        let why = response.headers().get(CAUSE).and_then(|it| it.to_str().ok());
        Self::new(response.status(), why.unwrap_or(response.status().as_str()))
    }

    pub fn response<B>(&self, body: B) -> Response<B> {
        let mut response = Response::new(body);
        *response.status_mut() = self.status;
        if let Ok(why) = HeaderValue::from_str(&self.why) {
            response.headers_mut().insert(CAUSE, why);
        }
        response
    }
}

fn printable(text: &str) -> String {
    text.trim().chars().take(MAX_LINE - 1).map(|it| if it.is_ascii_graphic() { it } else { ' ' }).collect()
}

async fn say(io: &mut Io, line: &str) -> Result<(), Error> {
    io.write_all((printable(line) + "\n").as_bytes()).await?;
    io.flush().await.map_err(Error::from)
}

/// Reads a byte at a time, as what follows the line is HTTP/2's.
async fn hear(io: &mut Io) -> Result<String, Error> {
    let mut line = String::new();
    for _ in 0..MAX_LINE {
        match io.read_u8().await? {
            b'\n' => return Ok(printable(&line)),
            byte => line.push(byte.into()),
        }
    }
    Err(invalid!("the greeting is longer than the limit of {MAX_LINE} bytes").into())
}
