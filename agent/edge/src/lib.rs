//! Optional services that keep a site working offline.

pub mod dns;
pub mod feed;
pub mod local_api;
pub mod peers;
pub mod tunnel;
