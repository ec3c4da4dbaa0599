//! The volumes that the node makes by itself.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::Path;

use holdfast_core::volume::want::Local;
use holdfast_host::confirmed;
use holdfast_host::layout::file_name;
use holdfast_sys::file::{At, make_folder};
use holdfast_sys::mount;

use super::files;

/// Makes the volume or brings it up to date. One that is right is not written to, and what a
/// container has done to an `emptyDir` stays.
pub fn fill(folder: &Path, volume: &Local) -> io::Result<()> {
    let mode = volume.mode.unwrap_or(0o777) | if volume.group.is_some() { 0o2770 } else { 0 };
    if !folder.exists() {
        // It gets its name last, so that one which exists is known to have its mode and group.
        let parent = folder.parent().unwrap_or(folder);
        let draft = parent.with_file_name(format!(".{}", file_name(folder)));
        make_folder(parent, 0o750)?;
        make_folder(&draft, 0o700)?;
        chown(&draft, None, volume.group).at(&draft)?;
        fs::set_permissions(&draft, Permissions::from_mode(mode)).at(&draft)?;
        fs::rename(&draft, folder).at(folder)?;
    }
    // A folder on the same device as its parent has no memory filesystem on it.
    let device = |path: &Path| path.metadata().map(|it| std::os::unix::fs::MetadataExt::dev(&it)).at(path);
    let sticky = if volume.mode.is_none() { 0o1000 } else { 0 };
    let owner = format!("mode={:o},gid={}", mode | sticky, volume.group.unwrap_or(0));
    if let Some(bytes) = volume.memory
        && device(folder)? == device(&folder.join(".."))?
    {
        let size = if bytes > 0 { format!(",size={bytes}") } else { String::new() };
        let options = format!("{owner}{size}");
        // Secrets must not reach the disk by way of swap. Kernels before 6.4 cannot promise that.
        if holdfast_host::machine::swap() == 0 || mount::tmpfs(folder, &format!("{options},noswap")).is_err() {
            mount::tmpfs(folder, &options)?;
        }
    }
    if let Some(size) = volume.huge_pages
        && device(folder)? == device(&folder.join(".."))?
    {
        mount::hugetlbfs(folder, &format!("{owner},pagesize={size}"))?;
    }
    if let Some(wanted) = &volume.files {
        files::write(folder, wanted)?;
        confirmed::set(folder);
    }
    Ok(())
}
