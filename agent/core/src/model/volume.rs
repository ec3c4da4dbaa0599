//! The volumes that a pod declares.

use super::{FieldRef, ResourceRef, api_enum, api_struct};
pub use crate::pod::huge::Medium;
use crate::quantity::Quantity;

api_struct! {
    /// With no kind set, a volume is an `emptyDir`.
    pub struct Volume {
        pub name: String,
        pub empty_dir: Option<EmptyDir>,
        pub host_path: Option<HostPath>,
        pub config_map: Option<Box<KeyFiles>>,
        pub secret: Option<Box<KeyFiles>>,
        #[serde(rename = "downwardAPI")]
        pub downward_api: Option<Downward>,
        pub projected: Option<Projected>,
        pub persistent_volume_claim: Option<ClaimRef>,
    }

    pub struct EmptyDir { pub medium: Medium, pub size_limit: Option<Quantity> }

    pub struct HostPath {
        pub path: String,
        #[serde(rename = "type")]
        pub kind: HostPathKind,
    }

    /// The keys of a ConfigMap or a Secret, as files.
    pub struct KeyFiles {
        #[serde(alias = "secretName")]
        pub name: String,
        pub items: Vec<KeyFile>,
        pub default_mode: Option<u32>,
        pub optional: bool,
    }

    pub struct KeyFile { pub key: String, pub path: String, pub mode: Option<u32> }

    pub struct Downward { pub items: Vec<DownwardFile>, pub default_mode: Option<u32> }

    pub struct DownwardFile {
        pub path: String,
        pub field_ref: Option<FieldRef>,
        pub resource_field_ref: Option<ResourceRef>,
        pub mode: Option<u32>,
    }

    pub struct Projected { pub sources: Vec<Projection>, pub default_mode: Option<u32> }

    pub struct Projection {
        pub config_map: Option<Box<KeyFiles>>,
        pub secret: Option<Box<KeyFiles>>,
        #[serde(rename = "downwardAPI")]
        pub downward_api: Option<Downward>,
        pub service_account_token: Option<TokenFile>,
    }

    pub struct TokenFile { pub path: String, pub audience: String, pub expiration_seconds: Option<i64> }

    pub struct ClaimRef { pub claim_name: String, pub read_only: bool }
}

api_enum! {
    pub enum HostPathKind {
        #[serde(rename = "")] Unchecked, DirectoryOrCreate, Directory, FileOrCreate, File, Socket, CharDevice, BlockDevice
    }
}
