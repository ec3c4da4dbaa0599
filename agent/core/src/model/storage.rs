//! Claims, PersistentVolumes, attachments and drivers.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Amounts, Flex, HostPath, Iscsi, Name, Nfs, Strings, api_enum, api_struct};

/// Where the publish context of an attachment that is not CSI's has the device's path.
pub const DEVICE_PATH: &str = "devicePath";

api_struct! {
    #[derive(Serialize)]
    pub struct Claim { pub metadata: Identity, pub spec: ClaimSpec, pub status: ClaimStatus }

    #[derive(Serialize)]
    pub struct Identity {
        pub uid: String,
        pub deletion_timestamp: Option<Timestamp>,
        pub owner_references: Vec<Owner>,
        pub annotations: Notes,
    }

    #[derive(Serialize)]
    pub struct Owner { pub uid: String, pub controller: bool }

    /// The annotations that a node reads.
    #[derive(Serialize)]
    pub struct Notes {
        #[serde(rename = "pv.beta.kubernetes.io/gid")]
        pub group: Option<Box<str>>,
        /// The older form of `mountOptions`, which wins over it.
        #[serde(rename = "volume.beta.kubernetes.io/mount-options")]
        pub mount_options: Option<String>,
        #[serde(rename = "volume.kubernetes.io/node-expansion-not-required")]
        pub grows_without_node: Option<Box<str>>,
        #[serde(rename = "holdfast.local/mount-offline", skip_serializing_if = "Option::is_none")]
        pub mount_offline: Option<Box<str>>,
    }

    #[derive(Serialize)]
    pub struct ClaimSpec { pub volume_name: String, pub resources: ClaimResources }

    #[derive(Serialize)]
    pub struct ClaimResources { pub requests: Amounts }

    #[derive(Serialize)]
    pub struct ClaimStatus {
        pub phase: String,
        pub capacity: Amounts,
        pub allocated_resources: Amounts,
        pub allocated_resource_statuses: Strings,
        pub conditions: Vec<ClaimCondition>,
    }

    #[derive(Serialize)]
    pub struct ClaimCondition {
        #[serde(rename = "type")]
        pub kind: String,
        pub message: String,
    }

    #[derive(Serialize)]
    pub struct PersistentVolume { pub metadata: Identity, pub spec: PersistentVolumeSpec }

    #[derive(Serialize)]
    pub struct PersistentVolumeSpec {
        pub csi: Option<CsiSource>,
        pub local: Option<LocalSource>,
        pub host_path: Option<HostPath>,
        pub nfs: Option<Nfs>,
        pub iscsi: Option<Box<Iscsi>>,
        pub flex_volume: Option<Flex>,
        pub capacity: Amounts,
        pub access_modes: Vec<AccessMode>,
        pub mount_options: Vec<String>,
        pub volume_mode: VolumeMode,
        pub claim_ref: Identity,
        /// Holds the node affinity, and the source of a volume of any other kind.
        #[serde(flatten)]
        pub rest: BTreeMap<String, Value>,
    }

    #[derive(Serialize)]
    pub struct CsiSource {
        pub driver: String,
        pub volume_handle: String,
        pub read_only: bool,
        pub fs_type: String,
        pub volume_attributes: Strings,
        pub controller_publish_secret_ref: Option<Name>,
        pub node_stage_secret_ref: Option<Name>,
        pub node_publish_secret_ref: Option<Name>,
        pub node_expand_secret_ref: Option<Name>,
    }

    #[derive(Serialize)]
    pub struct LocalSource { pub path: String, pub fs_type: String }

    #[derive(Serialize)]
    pub struct Attachment {
        pub metadata: Identity,
        pub status: AttachmentStatus,
        /// No controller attaches for this node, so there is nothing to wait for.
        pub is_up_to_node: bool,
        /// It was read from the disk, and the control plane may yet say that another node has taken the volume over.
        #[serde(skip)]
        pub is_in_doubt: bool,
    }

    #[derive(Serialize)]
    pub struct AttachmentStatus { pub attached: bool, pub attachment_metadata: Strings, pub attach_error: AttachError }

    #[derive(Serialize)]
    pub struct AttachError {
        pub message: String,
        /// gRPC's.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub error_code: Option<i32>,
    }

    #[derive(Serialize)]
    pub struct CsiDriver { pub metadata: Box<Identity>, pub spec: CsiDriverSpec }

    #[derive(Serialize)]
    pub struct CsiDriverSpec {
        pub attach_required: Option<bool>,
        pub pod_info_on_mount: bool,
        pub fs_group_policy: FsGroupPolicy,
        pub requires_republish: bool,
        pub se_linux_mount: bool,
        pub token_requests: Vec<TokenRequest>,
        pub service_account_token_in_secrets: bool,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub node_allocatable_update_period_seconds: Option<i64>,
        /// Empty stands for `Persistent` alone.
        pub volume_lifecycle_modes: Vec<String>,
    }

    #[derive(Serialize)]
    pub struct TokenRequest { pub audience: String, pub expiration_seconds: Option<i64> }
}

/// The capabilities in a driver's answer to `init`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct FlexDriver {
    pub attach: bool,
    #[serde(alias = "FSGroup")]
    pub fs_group: bool,
    #[serde(alias = "SELinuxRelabel")]
    pub selinux_relabel: bool,
}

impl Default for FlexDriver {
    fn default() -> Self {
        Self { attach: true, fs_group: true, selinux_relabel: true }
    }
}

api_enum! {
    pub enum AccessMode { ReadWriteOnce, ReadOnlyMany, ReadWriteMany, ReadWriteOncePod }
    pub enum VolumeMode { Filesystem, Block }
    pub enum FsGroupPolicy { ReadWriteOnceWithFSType, File, None }
}

impl Attachment {
    /// One that the controller has made, of this device.
    pub fn at(device: String) -> Self {
        let attachment_metadata = [(DEVICE_PATH.into(), device)].into();
        Self {
            status: AttachmentStatus { attached: true, attachment_metadata, ..Default::default() },
            ..Self::default()
        }
    }

    pub fn up_to_node() -> Self {
        Self { is_up_to_node: true, ..Self::default() }
    }
}
