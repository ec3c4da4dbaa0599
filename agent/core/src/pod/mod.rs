//! Every decision about one pod, from reading its manifest to writing its status.

pub mod admission;
pub mod cgroup;
pub mod choice;
pub mod decode;
pub mod dns;
pub mod entitlement;
pub mod env;
pub mod env_file;
pub mod field;
pub mod goal;
pub mod huge;
pub mod image;
pub mod lookup;
pub mod manifest;
pub mod needs;
pub mod observed;
pub mod pause;
pub mod plan;
pub mod probe;
pub mod provider;
pub mod resize;
pub mod roster;
pub mod round;
pub mod seccomp;
pub mod seed;
pub mod status;
pub mod support;
mod unknown;
pub mod users;
mod validate;

#[cfg(test)]
pub(crate) mod fixture;
#[cfg(test)]
pub(crate) mod simulation;
