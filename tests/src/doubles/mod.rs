//! Plugins and servers that record their calls and fail on request. Each runs in the test's own process,
//! reaches its node through `/proc`, and stops when dropped.

mod authority;
mod csi;
mod csi_controller;
mod device;
pub mod echo;
mod health;
mod registration;
mod script;
mod server;
mod web;

pub use self::csi::{CsiDriver, Staging};
pub use self::device::{DevicePlugin, Offer};
pub use self::health::HealthServer;
pub use self::registration::Registrar;
pub use self::script::{Fault, Script};
pub use self::web::{Proxy, SlowRegistry, WebServer};

pub(crate) const THREAD: &str = "double";
