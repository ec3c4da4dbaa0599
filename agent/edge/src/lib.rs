//! Optional services that keep a site working offline.

pub mod connection;
pub mod dns;
mod error;
pub mod feed;
pub mod local_api;
mod netfilter;
pub mod network_policy;
pub mod peers;
pub mod services;
pub mod sockets;
pub mod storage;
pub mod tunnel;
pub use self::error::Error;
