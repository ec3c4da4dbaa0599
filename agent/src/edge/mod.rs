//! Optional services that keep a site working offline.

pub mod dns;
