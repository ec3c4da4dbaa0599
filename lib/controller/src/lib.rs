//! What the programs that run as pods share: watches, custom objects, flags, health and metrics.

pub mod collection;
pub mod custom;
pub mod event;
pub mod flags;
pub mod leader;
pub mod listen;
pub mod mirror;
pub mod monitor;
pub mod part;
pub mod presence;
pub mod program;
pub mod status;
mod watch;
