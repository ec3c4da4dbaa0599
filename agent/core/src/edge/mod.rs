//! Decisions of the optional services that keep a site working offline.

pub mod dns;
pub mod local_api;
pub mod network_policy;
pub mod services;
pub mod tunnel;
pub mod zone;
