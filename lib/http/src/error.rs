//! Why a certificate, a handshake or a tunnel cannot be used.

use std::io;

use holdfast_formats::Invalid;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Invalid(#[from] Invalid),
    #[error(transparent)]
    Tls(#[from] rustls::Error),
    #[error(transparent)]
    Verifier(#[from] rustls::server::VerifierBuilderError),
    #[error(transparent)]
    Http2(#[from] h2::Error),
    #[error(transparent)]
    Request(#[from] http::Error),
    #[error("{0}: {1}")]
    InFile(String, #[source] Box<Error>),
    #[error("not TLS: {0}")]
    NotTls(#[source] rustls::Error),
    /// With the other end's words.
    #[error("refused: {0}")]
    Refused(String),
}

impl Error {
    pub fn in_file(self, name: impl std::fmt::Display) -> Self {
        Self::InFile(name.to_string(), Box::new(self))
    }
}
