//! What keeps a node from running out of memory, disk and process ids.

pub mod images;
pub mod limits;
pub mod logs;
pub mod pressure;
pub mod ranking;
