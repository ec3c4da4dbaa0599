//! Decisions of the optional services that keep a site working offline.

pub mod api;
pub mod dns;
pub mod site;
pub mod tunnel;
