//! What the commands that set a host up, or look it over, decide.

pub mod containerd;
pub mod defaults;
pub mod findings;
pub mod redact;
pub mod setup;
pub mod token;
