//! Why a connection or a request to a server failed.

use std::io;
use std::time::Duration;

use holdfast_formats::Invalid;
use tower::BoxError;

use super::explain;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Invalid(#[from] Invalid),
    #[error(transparent)]
    Tunnel(#[from] holdfast_http::Error),
    #[error("dial {address}: {source}")]
    Dial { address: String, source: io::Error },
    #[error("through proxy {}: {}", .0, explain(&**.1))]
    Proxy(String, #[source] BoxError),
    #[error("TLS: {0}")]
    Tls(#[source] io::Error),
    #[error("TLS: the server offers no cipher that holdfast has: ECDHE with AES-GCM or ChaCha20, in TLS 1.2 or 1.3")]
    NoCommonCipher,
    #[error("TLS: the server's answer is not TLS")]
    NotTls,
    #[error("{}", explain(.0))]
    Http(#[from] hyper::Error),
    /// A request or the TLS for it could not be put together.
    #[error("{}", explain(&**.0))]
    Setup(#[source] BoxError),
    #[error("no connection within {0:?}")]
    NoConnection(Duration),
    #[error("no answer within {0:?}")]
    NoAnswer(Duration),
}

impl Error {
    pub fn setup(error: impl Into<BoxError>) -> Self {
        Self::Setup(error.into())
    }

    /// What went wrong in a handshake, if that is where it failed.
    pub fn tls(&self) -> Option<&rustls::Error> {
        if let Self::Tls(error) = self { error.get_ref()?.downcast_ref() } else { None }
    }
}
