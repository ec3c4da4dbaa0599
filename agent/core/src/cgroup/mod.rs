//! The cgroups above containers: their names, their bounds, and how the kernel and systemd are told of those.

mod bounds;
mod name;
mod protection;
mod spelling;

pub use self::bounds::{Bounds, Machine, node_tree, reserved};
pub use self::name::Name;
pub use self::protection::Protection;
pub use self::spelling::{Version, Write, properties, writes};
