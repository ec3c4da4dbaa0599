//! The API client of the programs that run as pods, over typed objects.

mod api;
mod object;

pub use self::api::{Api, Error, Patch, Selection, config};
pub use self::object::*;
