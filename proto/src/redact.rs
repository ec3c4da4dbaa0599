//! `Debug` for messages that can hold a secret. Only the fields named here are printed.

use std::fmt;

use crate::{cri, csi};

macro_rules! debug_only {
    ($message:ty: $($field:ident),+) => {
        impl fmt::Debug for $message {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.debug_struct(stringify!($message))$(.field(stringify!($field), &self.$field))+.finish_non_exhaustive()
            }
        }
    };
}

// A volume's context carries service account tokens, and mount flags can carry passwords.
debug_only!(csi::ControllerPublishVolumeRequest: volume_id, node_id, volume_capability);
debug_only!(csi::NodeStageVolumeRequest: volume_id, staging_target_path, volume_capability);
debug_only!(csi::NodePublishVolumeRequest: volume_id, staging_target_path, target_path, volume_capability, readonly);
debug_only!(csi::NodeExpandVolumeRequest: volume_id, volume_path, capacity_range, staging_target_path);
debug_only!(csi::volume_capability::MountVolume: fs_type, volume_mount_group);
debug_only!(cri::AuthConfig: username, server_address);
debug_only!(cri::KeyValue: key);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_printed_request_names_its_subject_and_holds_no_secret() {
        let secret = || String::from("hunter2");
        let map = || [("key".to_owned(), secret())].into();
        let subject = || String::from("subject");
        let printed: [&dyn fmt::Debug; 6] = [
            &csi::NodeStageVolumeRequest { volume_id: subject(), secrets: map(), ..Default::default() },
            &csi::NodePublishVolumeRequest {
                volume_id: subject(),
                secrets: map(),
                volume_context: map(),
                ..Default::default()
            },
            &csi::NodeExpandVolumeRequest { volume_id: subject(), secrets: map(), ..Default::default() },
            &csi::volume_capability::MountVolume {
                fs_type: subject(),
                mount_flags: vec![secret()],
                ..Default::default()
            },
            &cri::AuthConfig { username: subject(), password: secret(), auth: secret(), ..Default::default() },
            &cri::KeyValue { key: subject(), value: secret() },
        ];
        for text in printed.map(|message| format!("{message:?}")) {
            assert!(text.contains("subject") && !text.contains("hunter2"), "{text}");
        }
    }
}
