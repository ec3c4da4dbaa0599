//! What the node-local API decides: whose traffic it takes, what it keeps, and what it answers offline.

mod budget;
pub mod confine;
pub mod encoding;
pub mod entry;
pub mod identity;
pub mod ledger;
pub mod list;
pub mod offline;
pub mod pod_status;
mod proto;
pub mod request;
pub mod steering;
pub mod tenant;
#[cfg(test)]
mod tests;

/// A part of an answer, shared between the cache and the callers that are reading it.
pub type Piece = std::sync::Arc<[u8]>;
