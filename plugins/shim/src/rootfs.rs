//! Mounts a container's root, as containerd's snapshotter describes it. All of it blocks.

use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use containerd_shim_protos::api::Mount;
use holdfast_sys::file::{At, make_folder};
use nix::errno::Errno;
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::sched::{CloneFlags, unshare};

const NONE: Option<&str> = None;
/// The kernel takes a page of options, and cuts off the rest with no word.
const MAX_OPTIONS: usize = 4095;
/// Each with its opposite, where it has one.
const FLAGS: [(&str, &str, MsFlags); 13] = [
    ("bind", "", MsFlags::MS_BIND),
    ("rbind", "", MsFlags::MS_BIND.union(MsFlags::MS_REC)),
    ("ro", "rw", MsFlags::MS_RDONLY),
    ("nosuid", "suid", MsFlags::MS_NOSUID),
    ("nodev", "dev", MsFlags::MS_NODEV),
    ("noexec", "exec", MsFlags::MS_NOEXEC),
    ("sync", "async", MsFlags::MS_SYNCHRONOUS),
    ("dirsync", "", MsFlags::MS_DIRSYNC),
    ("noatime", "atime", MsFlags::MS_NOATIME),
    ("nodiratime", "diratime", MsFlags::MS_NODIRATIME),
    ("relatime", "norelatime", MsFlags::MS_RELATIME),
    ("strictatime", "nostrictatime", MsFlags::MS_STRICTATIME),
    ("defaults", "", MsFlags::empty()),
];

#[derive(Debug, PartialEq)]
struct Order {
    flags: MsFlags,
    data: String,
    /// The folder from which an overlay's layers are named, where their whole names would not fit.
    base: Option<PathBuf>,
}

fn order(options: &[String]) -> Order {
    let mut flags = MsFlags::empty();
    let mut data = Vec::new();
    for option in options.iter().filter(|it| !it.is_empty()) {
        match FLAGS.iter().find(|it| it.0 == option || it.1 == option) {
            Some((name, _, flag)) => flags.set(*flag, name == option),
            None => data.push(option.clone()),
        }
    }
    let is_long = data.join(",").len() > MAX_OPTIONS;
    let base = data.iter_mut().filter(|_| is_long).find_map(|option| {
        let layers = Vec::from_iter(option.strip_prefix("lowerdir=")?.split(':').map(PathBuf::from));
        let base = layers.first()?.ancestors().skip(1).find(|base| layers.iter().all(|it| it.starts_with(base)))?;
        let short = layers.iter().filter_map(|it| it.strip_prefix(base).ok()?.to_str());
        *option = format!("lowerdir={}", Vec::from_iter(short).join(":"));
        Some(base.to_owned())
    });
    Order { flags, data: data.join(","), base }
}

fn mount_one(it: &Mount, rootfs: &Path) -> io::Result<()> {
    let Order { flags, data, base } = order(&it.options);
    let target = rootfs.join(it.target.trim_start_matches('/'));
    if data.len() > MAX_OPTIONS {
        return Err(io::Error::other("the image has more layers than the kernel can mount")).at(&target);
    }
    let attach =
        || mount(Some(&*it.source), &target, Some(&*it.type_), flags, Some(&*data).filter(|it| !it.is_empty()));
    match base {
        // A thread of its own can have a working folder of its own.
        Some(base) => std::thread::scope(|scope| {
            let within =
                || unshare(CloneFlags::CLONE_FS).and_then(|()| nix::unistd::chdir(&base)).and_then(|()| attach());
            std::thread::Builder::new().spawn_scoped(scope, within)?.join().unwrap_or(Err(Errno::EIO)).at(&target)
        })?,
        None => attach().at(&target)?,
    }
    // A new bind mount takes no flag.
    if flags.contains(MsFlags::MS_BIND | MsFlags::MS_RDONLY) {
        mount(NONE, &target, NONE, flags | MsFlags::MS_REMOUNT, NONE).at(&target)?;
    }
    Ok(())
}

pub fn mount_all(mounts: &[Mount], rootfs: &Path) -> io::Result<()> {
    make_folder(rootfs, 0o711)?;
    mounts.iter().try_for_each(|it| mount_one(it, rootfs))
}

/// It is not detached while it is in use, as the snapshot under it is removed next.
pub fn unmount(rootfs: &Path) -> io::Result<()> {
    for _ in 0..50 {
        match umount2(rootfs, MntFlags::UMOUNT_NOFOLLOW) {
            Ok(()) => {}
            Err(Errno::EINVAL | Errno::ENOENT) => return Ok(()),
            Err(Errno::EBUSY) => {
                let table = holdfast_sys::mount::Table::read()?;
                let below = table.under(rootfs).into_iter().filter(|it| *it != rootfs);
                below.for_each(|it| _ = umount2(it, MntFlags::UMOUNT_NOFOLLOW));
                std::thread::sleep(Duration::from_millis(50));
            }
            Err(errno) => return Err(errno).at(rootfs),
        }
    }
    Err(Errno::EBUSY).at(rootfs)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn flags_are_parted_from_the_rest_and_many_layers_get_short_names() {
        let read = |options: &[&str]| order(&Vec::from_iter(options.iter().map(|it| it.to_string())));
        let flags = MsFlags::MS_BIND | MsFlags::MS_REC | MsFlags::MS_NODEV;
        assert_eq!(
            read(&["ro", "rbind", "index=off", "", "nodev", "rw"]),
            Order { flags, data: "index=off".into(), base: None }
        );
        let folder = format!("/{}", "a".repeat(60));
        let layers = Vec::from_iter((0..100).map(|it| format!("{folder}/{it}/fs")));
        let long = read(&["index=off", &format!("lowerdir={}", layers.join(":"))]);
        assert_eq!(long.base, Some(folder.into()));
        assert!(long.data.starts_with("index=off,lowerdir=0/fs:1/fs:") && long.data.ends_with(":99/fs"), "{long:?}");
    }
}
