//! What the workers and the node's reporter publish, for every part that looks across pods or at the node.

pub mod node;
pub mod pods;
pub mod worklogs;
