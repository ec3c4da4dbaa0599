//! Runs a chain of CNI plugins, remembers how to undo it, and bundles the common plugins.
//!
//! The container runtime executes the `holdfast-cni` binary, which is [`serve`]. The agent calls the
//! rest. Every function blocks, and the two programs exclude each other with file locks.

mod address;
mod attach;
pub mod built_in;
mod bundled;
mod cache;
mod chain;
mod collect;
mod config;
mod error;
mod exec;
mod front;
mod invoke;
mod json;
pub mod kernel;
mod lease;
mod lock;
mod machine;
mod multus;
mod prepare;
mod record;
mod reservation;
mod result;
mod select;
mod serve;
mod version;

use std::path::PathBuf;

pub use attach::check;
pub use cache::{RESULT_CACHE, drop_damaged_results};
pub use collect::collect;
pub use config::judge;
pub use error::Error;
pub use front::FILES as OWN_LISTS;
pub use prepare::{Readiness, prepare, withdraw};
pub use reservation::{Kept, release, reserve, reserved_pods};
pub use serve::serve;

/// The name of the binary, which is also its plugin type.
pub const PROGRAM: &str = "holdfast-cni";

/// Where CNI lives on a node. Paths are absolute, since the runtime's child reads them too.
#[derive(Clone, Debug)]
pub struct Layout {
    /// The folder from which the runtime reads network configurations.
    pub conf_dir: PathBuf,
    /// Where plugins are looked for, in order. The runtime must search the first.
    pub bin_dirs: Vec<PathBuf>,
    /// Records, reservations and locks.
    pub state_dir: PathBuf,
    /// The network to wait for. Without one, the network that the runtime would choose.
    pub network: Option<String>,
}

impl Default for Layout {
    fn default() -> Self {
        Layout {
            conf_dir: "/etc/cni/net.d".into(),
            bin_dirs: vec!["/opt/cni/bin".into()],
            state_dir: "/var/lib/cni/holdfast".into(),
            network: None,
        }
    }
}
