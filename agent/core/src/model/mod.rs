//! The compact form of the API objects that a node reads. Field names are the API's own.

mod budget;
mod container;
mod id;
mod object;
mod placement;
mod pod;
mod security;
mod status;
mod storage;
mod volume;

use std::collections::BTreeMap;

pub use budget::*;
pub use container::*;
use holdfast_formats::quantity::Quantity;
pub use id::*;
pub use object::*;
pub use placement::*;
pub use pod::*;
pub use security::*;
pub use status::*;
pub use storage::*;
pub use volume::*;

/// Labels, annotations and the like.
pub type Strings = BTreeMap<String, String>;

/// Amounts by resource name.
pub type Amounts = BTreeMap<String, Quantity>;

/// Declares API structs: camel-case names, and a default for every absent field.
macro_rules! api_struct {
    ($($(#[$meta:meta])* pub struct $name:ident { $($body:tt)* })*) => {$(
        #[derive(Clone, Debug, Default, PartialEq, serde::Deserialize)]
        $(#[$meta])*
        #[serde(default, rename_all = "camelCase")]
        pub struct $name { $($body)* }
    )*};
}

/// Declares API enums. The first value is the API's default.
macro_rules! api_enum {
    ($($(#[$meta:meta])* pub enum $name:ident { $($body:tt)* })*) => {$(
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Deserialize, serde::Serialize)]
        $(#[$meta])*
        pub enum $name { #[default] $($body)* }
    )*};
}

pub(crate) use {api_enum, api_struct};
