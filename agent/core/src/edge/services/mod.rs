//! The decisions behind the node's own rules for Services. See `docs/tasks/services.md`.
//!
//! [`routing`] reads a Service, [`route`] says what becomes of a connection to each of its addresses, and [`table`] says
//! what must change in the kernel for that. With no uplink, [`sighting`] stands in for the cluster's word on readiness.

pub mod route;
pub mod routing;
pub mod settings;
pub mod sighting;
pub mod table;
#[cfg(test)]
mod tests;
