//! The agent's model and decisions: no I/O, and time is an argument.

pub mod addresses;
pub mod archive;
pub mod blocker;
pub mod cgroup;
pub mod clock;
pub mod device;
pub mod dra;
pub mod edge;
pub mod hashed;
pub mod hold;
pub mod host;
pub mod housekeeping;
pub mod local;
pub mod model;
pub mod node;
pub mod pod;
pub mod policy;
pub mod ranges;
pub mod release;
pub mod repeats;
pub mod report;
pub mod server;
pub mod settings;
pub mod shutdown;
mod spew;
pub mod stats;
pub mod url;
pub mod volume;

use std::hash::{DefaultHasher, Hash, Hasher};

/// Stands for a value within this process, and takes none of the heap. What outlives a burst is remembered so, since each
/// small block would keep a page that the burst needed.
pub fn digest(of: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    of.hash(&mut hasher);
    hasher.finish()
}
