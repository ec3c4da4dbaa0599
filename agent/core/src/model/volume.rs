//! The volumes that a pod declares.

use holdfast_formats::quantity::Quantity;
use serde::Serialize;

use super::{FieldRef, LabelSelector, PullPolicy, Reference, ResourceRef, Strings, api_enum, api_struct};
pub use crate::pod::huge::Medium;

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
        /// The control plane makes the claim from this, so the node reads none of it.
        pub ephemeral: Option<Box<serde_json::Value>>,
        pub csi: Option<Box<InlineCsi>>,
        pub nfs: Option<Box<Nfs>>,
        pub iscsi: Option<Box<Iscsi>>,
        pub flex_volume: Option<Box<Flex>>,
        pub image: Option<Box<ImageSource>>,
    }

    pub struct EmptyDir { pub medium: Medium, pub size_limit: Option<Quantity>, pub mode: Option<u32> }

    #[derive(Serialize)]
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
        pub default_user: Option<u32>,
        pub optional: bool,
    }

    pub struct KeyFile { pub key: String, pub path: String, pub mode: Option<u32>, pub user: Option<u32> }

    pub struct Downward { pub items: Vec<DownwardFile>, pub default_mode: Option<u32>, pub default_user: Option<u32> }

    pub struct DownwardFile {
        pub path: String,
        pub field_ref: Option<FieldRef>,
        pub resource_field_ref: Option<ResourceRef>,
        pub mode: Option<u32>,
        pub user: Option<u32>,
    }

    pub struct Projected { pub sources: Vec<Projection>, pub default_mode: Option<u32>, pub default_user: Option<u32> }

    pub struct Projection {
        pub config_map: Option<Box<KeyFiles>>,
        pub secret: Option<Box<KeyFiles>>,
        #[serde(rename = "downwardAPI")]
        pub downward_api: Option<Downward>,
        pub service_account_token: Option<TokenFile>,
        pub cluster_trust_bundle: Option<Box<TrustFile>>,
        pub pod_certificate: Option<Box<CertificateFiles>>,
    }

    pub struct TokenFile { pub path: String, pub audience: String, pub expiration_seconds: Option<i64>, pub user: Option<u32> }

    /// It names one bundle, or a signer and a selector.
    pub struct TrustFile {
        pub path: String,
        pub name: Option<String>,
        pub signer_name: Option<String>,
        /// `None` matches nothing, and an empty one everything.
        pub label_selector: Option<LabelSelector>,
        pub optional: bool,
        pub user: Option<u32>,
    }

    pub struct CertificateFiles {
        pub signer_name: String,
        pub key_type: String,
        pub max_expiration_seconds: Option<i32>,
        pub user_annotations: Strings,
        /// The key and then the chain, in one file.
        pub credential_bundle_path: String,
        pub key_path: String,
        pub certificate_chain_path: String,
        pub user: Option<u32>,
    }

    pub struct ClaimRef { pub claim_name: String, pub read_only: bool }

    pub struct InlineCsi {
        pub driver: String,
        pub read_only: bool,
        pub fs_type: String,
        pub volume_attributes: Strings,
        pub node_publish_secret_ref: Option<Reference>,
    }

    #[derive(Serialize)]
    pub struct Nfs { pub server: String, pub path: String, pub read_only: bool }

    #[derive(Serialize)]
    pub struct Iscsi {
        pub target_portal: String,
        pub portals: Vec<String>,
        pub iqn: String,
        pub lun: u16,
        pub iscsi_interface: String,
        pub initiator_name: String,
        pub fs_type: String,
        pub read_only: bool,
        /// The target is named in full, so it is never discovered.
        pub chap_auth_discovery: bool,
        pub chap_auth_session: bool,
        pub secret_ref: Option<SecretRef>,
    }

    #[derive(Serialize)]
    pub struct Flex {
        pub driver: String,
        pub fs_type: String,
        pub read_only: bool,
        pub options: Strings,
        pub secret_ref: Option<SecretRef>,
    }

    /// Only a PersistentVolume may name a namespace. With none, it is the pod's.
    #[derive(Serialize)]
    pub struct SecretRef { pub name: String, pub namespace: String }

    pub struct ImageSource { pub reference: String, pub pull_policy: Option<PullPolicy> }
}

api_enum! {
    pub enum HostPathKind {
        #[serde(rename = "")] Unchecked, DirectoryOrCreate, Directory, FileOrCreate, File, Socket, CharDevice, BlockDevice
    }
}
