//! Why the tunnel, the node-local API, the host's rules or peer health cannot do its work.

use std::io;

use holdfast_formats::Invalid;
use holdfast_host::http_client;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Invalid(#[from] Invalid),
    #[error(transparent)]
    Transport(#[from] http_client::Error),
    #[error(transparent)]
    Link(#[from] holdfast_apiserver::LinkError),
    #[error(transparent)]
    Tunnel(#[from] holdfast_http::Error),
    #[error(transparent)]
    Network(#[from] holdfast_cni::Error),
    #[error(transparent)]
    Tls(#[from] rustls::Error),
    #[error("cannot change the nftables table {0}: {1}; it needs Linux 5.13 or later, with nftables")]
    Table(&'static str, #[source] nix::Error),
    #[error(transparent)]
    Unheard(crate::feed::Unheard),
    #[error("cannot answer load balancers' health checks on {0}: {1}")]
    HealthPort(std::net::SocketAddr, #[source] io::Error),
    #[error("no rule applies between the pods of one bridge until br_netfilter is loaded: {0}")]
    Bridges(#[source] holdfast_host::program::Error),
    #[error("cannot make its {0}: {1}")]
    Certificate(&'static str, #[source] rcgen::Error),
    #[error("the link is down")]
    LinkDown,
    #[error("{0}")]
    Unavailable(http::StatusCode),
    #[error("the node has no client certificate")]
    NoClientCertificate,
    /// With why each server of the tunnel could not be reached.
    #[error("{}", .0.join("; "))]
    NoServer(Vec<String>),
    #[error("cannot listen on {0}: {1}; see localApi.port")]
    Listen(std::net::SocketAddr, #[source] io::Error),
    #[error("cannot make a key for peer health")]
    NoKey,
}

impl Error {
    /// For a request that cannot be put together.
    pub(crate) fn setup(error: impl std::error::Error + Send + Sync + 'static) -> Self {
        http_client::Error::setup(error).into()
    }
}

impl From<hyper::Error> for Error {
    fn from(error: hyper::Error) -> Self {
        Self::Transport(error.into())
    }
}
