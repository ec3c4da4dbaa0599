//! The agent's model and decisions: no I/O, and time is an argument.

pub mod addresses;
pub mod archive;
pub mod base64;
pub mod cgroup;
pub mod clock;
pub mod dbus;
pub mod device;
pub mod document;
pub mod dra;
pub mod edge;
pub mod hashed;
pub mod hold;
pub mod host;
pub mod housekeeping;
pub mod local;
pub mod model;
pub mod names;
pub mod node;
pub mod peers;
pub mod plugin;
pub mod pod;
pub mod policy;
pub mod quantity;
pub mod ranges;
pub mod renewal;
pub mod repeats;
pub mod report;
pub mod server;
pub mod settings;
pub mod shutdown;
mod spew;
pub mod stats;
pub mod url;
pub mod volume;
pub mod x509;

use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;

/// A wait that starts at `first` and has doubled `times` times, up to `most`.
pub fn doubled(first: Duration, times: u32, most: Duration) -> Duration {
    first.saturating_mul(2_u32.saturating_pow(times)).min(most)
}

/// Stands for a value within this process, and takes none of the heap. What outlives a burst is remembered so, since each
/// small block would keep a page that the burst needed.
pub fn digest(of: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    of.hash(&mut hasher);
    hasher.finish()
}
