//! Every decision about volumes: what a pod wants, and the steps towards it.

pub mod claim;
pub mod files;
pub mod plan;
pub mod want;
