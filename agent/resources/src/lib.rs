//! Cgroups, and the CPU, memory and topology managers.

pub mod cgroup;
mod error;
pub mod policy;
pub use self::error::Error;
