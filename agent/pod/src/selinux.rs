//! What the machine says of SELinux.

use std::fs;
use std::path::Path;

use holdfast_core::volume::selinux;

pub fn is_on() -> bool {
    Path::new("/sys/fs/selinux/enforce").exists()
}

/// The label of containers' files, from where runtimes read it.
pub fn file_context() -> Option<String> {
    let config = is_on().then(|| fs::read_to_string("/etc/selinux/config"))?.ok()?;
    let policy = config.lines().find_map(|line| line.trim().strip_prefix("SELINUXTYPE="))?.trim_matches('"');
    let contexts = fs::read_to_string(format!("/etc/selinux/{policy}/contexts/lxc_contexts")).ok()?;
    selinux::file_context(&contexts).map(String::from)
}
