//! Security contexts.

use super::{api_enum, api_struct};

api_struct! {
    pub struct PodSecurity {
        pub run_as_user: Option<u32>,
        pub run_as_group: Option<u32>,
        pub run_as_non_root: Option<bool>,
        pub supplemental_groups: Vec<u32>,
        pub supplemental_groups_policy: GroupsPolicy,
        pub fs_group: Option<u32>,
        pub fs_group_change_policy: ChangePolicy,
        pub sysctls: Vec<Sysctl>,
        pub seccomp_profile: Option<Profile>,
        pub app_armor_profile: Option<Profile>,
        pub se_linux_options: Option<SeLinux>,
        /// Files get the same label either way, so the runtime labels them one by one under both.
        pub se_linux_change_policy: LabelPolicy,
    }

    pub struct ContainerSecurity {
        pub run_as_user: Option<u32>,
        pub run_as_group: Option<u32>,
        pub run_as_non_root: Option<bool>,
        pub privileged: bool,
        pub read_only_root_filesystem: bool,
        pub allow_privilege_escalation: Option<bool>,
        pub capabilities: Option<Capabilities>,
        pub proc_mount: ProcMount,
        pub seccomp_profile: Option<Profile>,
        pub app_armor_profile: Option<Profile>,
        pub se_linux_options: Option<SeLinux>,
    }

    pub struct Capabilities { pub add: Vec<String>, pub drop: Vec<String> }

    pub struct SeLinux {
        pub user: String,
        pub role: String,
        #[serde(rename = "type")]
        pub kind: String,
        pub level: String,
    }

    pub struct Sysctl { pub name: String, pub value: String }

    pub struct Profile {
        #[serde(rename = "type")]
        pub kind: ProfileKind,
        pub localhost_profile: String,
    }
}

api_enum! {
    pub enum GroupsPolicy { Merge, Strict }
    pub enum ChangePolicy { Always, OnRootMismatch }
    pub enum LabelPolicy { MountOption, Recursive }
    pub enum ProcMount { Default, Unmasked }
    pub enum ProfileKind { RuntimeDefault, Unconfined, Localhost }
}

impl Profile {
    pub fn from_annotation(text: &str) -> Option<Self> {
        let (kind, name) = match text {
            "runtime/default" => (ProfileKind::RuntimeDefault, ""),
            "unconfined" => (ProfileKind::Unconfined, ""),
            _ => (ProfileKind::Localhost, text.strip_prefix("localhost/")?),
        };
        Some(Self { kind, localhost_profile: name.into() })
    }
}
