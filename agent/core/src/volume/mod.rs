//! Every decision about volumes: what a pod wants, and the steps towards it.

pub mod backing;
pub mod certificates;
mod claim;
pub mod csi;
pub mod custody;
pub mod declared;
pub mod driven;
pub mod files;
pub mod flex;
pub mod growth;
pub mod id;
pub mod plan;
pub mod selinux;
pub mod slot;
pub mod want;
