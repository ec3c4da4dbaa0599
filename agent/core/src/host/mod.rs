//! What the commands that set a host up decide.

pub mod defaults;
pub mod token;
