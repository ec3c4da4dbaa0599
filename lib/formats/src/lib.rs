//! The formats that the agent and the programs that run as pods both read or write: Kubernetes' own, and those between
//! a node and the cloud. There is no I/O here.

pub mod access;
pub mod api_request;
pub mod base64;
pub mod document;
pub mod duration;
pub mod exposition;
mod invalid;
pub mod names;
pub mod novel;
pub mod peers;
pub mod plugin;
pub mod pool;
pub mod quantity;
pub mod readiness;
pub mod renewal;
pub mod shim;
pub mod site;
pub mod text;
pub mod tunnel;
pub mod x509;

use std::time::Duration;

pub use self::invalid::Invalid;

/// A wait that starts at `first` and has doubled `times` times, up to `most`.
pub fn doubled(first: Duration, times: u32, most: Duration) -> Duration {
    first.saturating_mul(2_u32.saturating_pow(times)).min(most)
}

/// The SHA-256 of some bytes, in hexadecimal.
pub fn sha256_hex(bytes: &[u8]) -> String {
    ring::digest::digest(&ring::digest::SHA256, bytes).as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}
