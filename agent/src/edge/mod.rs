//! Optional services that keep a site working offline.

pub mod api;
pub mod dns;
pub mod feed;
pub mod peers;
pub mod tunnel;
