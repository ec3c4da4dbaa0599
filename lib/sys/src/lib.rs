//! Files, mounts and namespaces, for more than one program.

pub mod address;
pub mod beneath;
pub mod block;
pub mod child;
pub mod file;
pub mod memory;
pub mod mount;
pub mod passing;
pub mod program;
pub mod sync;
pub mod terminal;
pub mod tree;
pub mod writer;
