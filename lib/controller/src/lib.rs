//! What the programs that run as pods share: a client, watches, flags, health and metrics.

pub mod api;
pub mod collection;
pub mod flags;
pub mod leader;
pub mod listen;
pub mod mirror;
pub mod monitor;
pub mod part;
pub mod presence;
pub mod program;
pub mod schema;
pub mod spec;
pub mod status;
pub mod watch;
