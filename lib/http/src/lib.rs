//! Byte streams between programs: TLS from files, splicing, and both ends of the tunnel.

mod error;
mod hop;
pub mod pem;
pub mod pool;
mod splice;
pub mod tls;
pub mod tunnel;
pub mod unjudged;

use tokio::io::{AsyncRead, AsyncWrite};

pub use self::error::Error;
pub use self::hop::drop_hop_headers;
pub use self::splice::{Traffic, splice};

pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

/// One type for every stream, so that what is generic over it is compiled once.
pub type Io = Box<dyn Stream>;

/// An error with its causes, which the HTTP crates leave out of their messages.
pub fn explain(error: &(dyn std::error::Error + 'static)) -> String {
    let mut parts: Vec<String> =
        std::iter::successors(Some(error), |&it| it.source()).map(|it| it.to_string()).collect();
    parts.dedup_by(|later, earlier| earlier.contains(later.as_str()));
    parts.join(": ")
}
