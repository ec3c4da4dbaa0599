//! Why the node cannot start, or cannot begin a hold.

use std::io;

use holdfast_formats::Invalid;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Invalid(#[from] Invalid),
    #[error("cannot read the host name: {0}")]
    NoHostName(#[source] nix::Error),
    #[error("{0:?} cannot be a node's name; give another with --hostname-override")]
    BadName(String),
    #[error("the agent must run as root")]
    NotRoot,
    /// With what to do about it.
    #[error("{0}: {1}")]
    UnfitHost(String, String),
    #[error("this node has no cluster, so there is nothing to hold")]
    NothingToHold,
    #[error("the hold is in force, but may not outlast the agent: {0}")]
    HoldNotStored(#[source] holdfast_store::Error),
}
