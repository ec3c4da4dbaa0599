//! Cgroups, and the CPU, memory and topology managers.

pub mod cgroup;
pub mod policy;
