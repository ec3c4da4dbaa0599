//! Optional services that keep a site working offline.

pub mod dns;
mod error;
pub mod feed;
pub mod local_api;
pub mod peers;
pub mod services;
pub mod tunnel;
pub use self::error::Error;
