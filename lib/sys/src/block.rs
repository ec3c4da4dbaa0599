//! Loop devices, and the calls on a mounted filesystem for which nix has no wrapper.
#![allow(unsafe_code)]

use std::ffi::CString;
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::libc;

use crate::file::{At, children, if_present};

const LOOP_CLR_FD: u32 = 0x4c01;
const LOOP_GET_STATUS64: u32 = 0x4c05;
const LOOP_SET_CAPACITY: u32 = 0x4c07;
const LOOP_CONFIGURE: u32 = 0x4c0a;
const LOOP_CTL_GET_FREE: u32 = 0x4c82;
const FIFREEZE: u32 = 0xc004_5877;
const FITHAW: u32 = 0xc004_5878;

const READ_ONLY: u32 = 1;
const AUTOCLEAR: u32 = 4;
/// The kernel drops this flag where the file's filesystem cannot do it.
const DIRECT_IO: u32 = 16;

/// The kernel's `loop_info64`.
#[repr(C)]
#[derive(Default)]
struct Info {
    device: u64,
    inode: u64,
    unused: [u32; 9],
    flags: u32,
    names: [u64; 22],
}

/// The kernel's `loop_config`.
#[repr(C)]
#[derive(Default)]
struct Config {
    fd: u32,
    block_size: u32,
    info: Info,
    reserved: [u64; 8],
}

const _: () = assert!(size_of::<Info>() == 232 && size_of::<Config>() == 304);

/// Only for this file's requests that take no argument.
fn command(file: &File, request: u32) -> nix::Result<i32> {
    // SAFETY: the descriptor is open, and the kernel touches none of our memory for these requests.
    Errno::result(unsafe { libc::ioctl(file.as_raw_fd(), request as _, 0) })
}

/// How long a loop device stays attached.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Lifetime {
    /// Until nothing has it open or mounted.
    WhileUsed,
    UntilDetached,
}

/// A loop device that is open, and so keeps its file.
#[derive(Debug)]
pub struct Loop {
    file: File,
    pub path: PathBuf,
    /// The `st_dev` of the files on it, and the `st_rdev` of its node.
    pub number: u64,
    pub read_only: bool,
    /// Detaching a device that is in use makes this `WhileUsed`.
    pub lifetime: Lifetime,
}

impl Loop {
    /// Puts a file on a free device, with sectors of 512 bytes. Needs Linux 5.8.
    pub fn attach(image: &Path, read_only: bool, lifetime: Lifetime) -> io::Result<Self> {
        let open = |path: &Path| File::options().read(true).write(!read_only).open(path).at(path);
        let control_path = Path::new("/dev/loop-control");
        let backing = open(image)?;
        let control = open(control_path)?;
        let flags = DIRECT_IO
            | if read_only { READ_ONLY } else { 0 }
            | if lifetime == Lifetime::WhileUsed { AUTOCLEAR } else { 0 };
        let info = Info { flags, ..Info::default() };
        let config = Config { fd: backing.as_raw_fd().cast_unsigned(), block_size: 512, info, reserved: [0; 8] };
        for _ in 0..100 {
            let path = PathBuf::from(format!("/dev/loop{}", command(&control, LOOP_CTL_GET_FREE).at(control_path)?));
            let file = open(&path)?;
            // SAFETY: the kernel reads one `loop_config`, which `Config` matches in layout and which outlives the call.
            match Errno::result(unsafe { libc::ioctl(file.as_raw_fd(), LOOP_CONFIGURE as _, &raw const config) }) {
                Ok(_) => return Ok(Self { number: file.metadata()?.rdev(), file, path, read_only, lifetime }),
                // Another program took it first.
                Err(Errno::EBUSY) => std::thread::sleep(std::time::Duration::from_millis(5)),
                Err(error) => return Err(error).at(&path),
            }
        }
        Err(Errno::EBUSY).at(control_path)
    }

    /// The devices that have this very file. Only those whose file has the same name in a folder of the same name
    /// are opened: the rest of the path depends on the mount namespace that attached it.
    pub fn all_of(image: &Path) -> io::Result<Vec<Self>> {
        let Some(wanted) = if_present(image.metadata()).at(image)? else { return Ok(Vec::new()) };
        let mut found = Vec::new();
        for folder in children(Path::new("/sys/block"))? {
            let Ok(backing) = fs::read(folder.join("loop/backing_file")) else { continue };
            let backing = Path::new(std::ffi::OsStr::from_bytes(backing.trim_ascii_end()));
            if !backing.iter().rev().take(2).eq(image.iter().rev().take(2)) {
                continue;
            }
            let path = Path::new("/dev").join(folder.file_name().unwrap_or_default());
            let mut info = Info::default();
            let opened = File::open(&path).and_then(|file| {
                // SAFETY: the kernel writes one `loop_info64`, which `Info` matches in layout; any bytes are valid.
                Errno::result(unsafe { libc::ioctl(file.as_raw_fd(), LOOP_GET_STATUS64 as _, &raw mut info) })?;
                Ok(file)
            });
            match opened {
                Ok(file) if (info.device, info.inode) == (wanted.dev(), wanted.ino()) => {
                    let read_only = info.flags & READ_ONLY != 0;
                    let lifetime =
                        if info.flags & AUTOCLEAR != 0 { Lifetime::WhileUsed } else { Lifetime::UntilDetached };
                    found.push(Self { number: file.metadata()?.rdev(), file, path, read_only, lifetime });
                }
                // A device that was detached meanwhile gives ENXIO.
                Err(error) if error.raw_os_error() != Some(libc::ENXIO) => return Err(error).at(&path),
                _ => {}
            }
        }
        Ok(found)
    }

    /// Makes the device as large as its file now is.
    pub fn follow_size(&self) -> io::Result<()> {
        command(&self.file, LOOP_SET_CAPACITY).map(drop).at(&self.path)
    }

    /// Writes out what is cached, and lets the device go once its last user has closed it.
    pub fn detach(self) -> io::Result<()> {
        if !self.read_only {
            self.file.sync_all().at(&self.path)?;
        }
        command(&self.file, LOOP_CLR_FD).map(drop).at(&self.path)
    }
}

/// Writes out the filesystem that holds this open folder, and makes its writers wait. That outlasts this process.
pub fn freeze(folder: &File) -> io::Result<()> {
    Ok(command(folder, FIFREEZE).map(drop)?)
}

/// Undoes [`freeze`]. A filesystem that is not frozen is no error.
pub fn thaw(folder: &File) -> io::Result<()> {
    match command(folder, FITHAW) {
        Ok(_) | Err(Errno::EINVAL) => Ok(()),
        Err(error) => Err(error.into()),
    }
}

/// A bind mount that is read-only from its first moment, and so in every namespace that it reaches; a remount
/// would change only ours. Needs Linux 5.12.
pub fn bind_read_only(source: &Path, target: &Path) -> io::Result<()> {
    const OPEN_TREE_CLONE: libc::c_int = 1;
    const MOVE_MOUNT_F_EMPTY_PATH: libc::c_int = 4;
    let from = CString::new(source.as_os_str().as_bytes())?;
    let to = CString::new(target.as_os_str().as_bytes())?;
    let here = libc::AT_FDCWD;
    let empty = c"".as_ptr();
    // SAFETY: the path ends in a NUL and outlives the call.
    let tree = unsafe { libc::syscall(libc::SYS_open_tree, here, from.as_ptr(), OPEN_TREE_CLONE | libc::O_CLOEXEC) };
    let tree = Errno::result(tree).at(source)?;
    // SAFETY: the kernel has just made this descriptor, and nothing else owns it.
    let tree = unsafe { OwnedFd::from_raw_fd(tree as libc::c_int) };
    // The kernel's `mount_attr`, whose first word holds the attributes to set; 1 is read-only.
    let attributes: [u64; 4] = [1, 0, 0, 0];
    let fd = tree.as_raw_fd();
    let size = size_of_val(&attributes);
    // SAFETY: the kernel reads an empty string and `size` bytes of `attributes`, which outlive the call.
    let set = unsafe { libc::syscall(libc::SYS_mount_setattr, fd, empty, libc::AT_EMPTY_PATH, &attributes, size) };
    Errno::result(set).at(source)?;
    // SAFETY: both paths end in a NUL and outlive the call.
    let moved = unsafe { libc::syscall(libc::SYS_move_mount, fd, empty, here, to.as_ptr(), MOVE_MOUNT_F_EMPTY_PATH) };
    Errno::result(moved).map(drop).at(target)
}
