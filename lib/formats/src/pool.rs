//! The names in the bundled driver's pool, which `holdfast reset` knows too.

pub const USUAL_ROOT: &str = "/var/lib/holdfast-csi";

/// Each shelf holds a folder for each of its entries.
pub const VOLUMES: &str = "volumes";
pub const INLINE: &str = "inline";
pub const SNAPSHOTS: &str = "snapshots";
/// A driver holds a lock on this one for as long as it runs.
pub const DRAFTS: &str = "drafts";
pub const SHELVES: [&str; 4] = [DRAFTS, VOLUMES, INLINE, SNAPSHOTS];

/// An entry's data.
pub const IMAGE: &str = "image";
/// The driver's name, unless it is given another.
pub const DRIVER: &str = "csi.holdfast.local";
/// The percentage of the disk that it leaves free, likewise.
pub const USUAL_RESERVE: u8 = 20;
