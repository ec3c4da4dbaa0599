//! The decisions behind the node's own rules for Services. See `docs/tasks/services.md`.
//!
//! [`routing`] reads a Service, [`route`] says what becomes of a connection to each of its addresses, and [`table`] says
//! what must change in the kernel for that.

pub mod route;
pub mod routing;
pub mod settings;
pub mod table;
#[cfg(test)]
mod tests;
