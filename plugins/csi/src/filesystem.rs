//! Making, growing and mounting ext4 and XFS.

use std::io;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use holdfast_sys::file::At;
use nix::mount::MsFlags;

use crate::terms::Format;

/// These tools work on a draft or through the journal, so one that is cut short does no harm.
const LIMIT: Duration = Duration::from_secs(3600);

/// `path` is absolute, so no tool takes it for an option. Exit codes up to `worst` are success.
fn run(program: &str, options: &[&str], path: &Path, worst: i32) -> io::Result<()> {
    let done = holdfast_sys::program::run(Command::new(program).args(options).arg(path), None, LIMIT)?;
    if done.status.code().is_some_and(|code| code <= worst) {
        return Ok(());
    }
    let said = String::from_utf8_lossy(if done.stderr.is_empty() { &done.stdout } else { &done.stderr });
    Err(io::Error::other(format!("{program} failed ({}): {}", done.status, said.trim())))
}

/// Nothing is discarded or left for the kernel to zero later, as either would give the image's blocks away.
pub fn make(format: Format, image: &Path) -> io::Result<()> {
    match format {
        Format::Block => Ok(()),
        Format::Ext4 => {
            run("mkfs.ext4", &["-q", "-F", "-b", "4096", "-m", "0", "-E", "nodiscard,lazy_itable_init=0"], image, 0)
        }
        Format::Xfs => run("mkfs.xfs", &["-q", "-K"], image, 0),
    }
}

/// A power cut meanwhile can ruin the filesystem, so this is only for a draft.
pub fn grow_unmounted_ext4(image: &Path) -> io::Result<()> {
    let size = image.metadata().at(image)?.len();
    run("e2fsck", &["-f", "-p", "-E", "nodiscard"], image, 1)?;
    run("resize2fs", &[], image, 0)?;
    // resize2fs cuts off a tail that is too short to be a group of blocks.
    crate::image::open(image)?.set_len(size).at(image)
}

/// The kernel lets only a process with `CAP_SYS_RESOURCE` grow a mounted ext4.
pub fn grows_mounted(format: Format) -> bool {
    const CAP_SYS_RESOURCE: u64 = 1 << 24;
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let held = status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("CapEff:")?.trim(), 16).ok());
    format != Format::Ext4 || held.is_none_or(|held| held & CAP_SYS_RESOURCE != 0)
}

/// Grows a filesystem to the end of its device, through its journal.
pub fn grow_mounted(format: Format, device: &Path, point: &Path) -> io::Result<()> {
    match format {
        Format::Block => return Ok(()),
        Format::Ext4 => run("resize2fs", &[], device, 0)?,
        Format::Xfs => run("xfs_growfs", &["-d"], point, 0)?,
    }
    nix::unistd::syncfs(std::fs::File::open(point).at(point)?).at(point)
}

/// Parts mount options into the kernel's flags and the filesystem's own text.
pub fn options(words: &[String]) -> (MsFlags, Vec<&str>) {
    const FLAGS: [(&str, &str, MsFlags); 11] = [
        ("ro", "rw", MsFlags::MS_RDONLY),
        ("nosuid", "suid", MsFlags::MS_NOSUID),
        ("nodev", "dev", MsFlags::MS_NODEV),
        ("noexec", "exec", MsFlags::MS_NOEXEC),
        ("sync", "async", MsFlags::MS_SYNCHRONOUS),
        ("dirsync", "nodirsync", MsFlags::MS_DIRSYNC),
        ("noatime", "atime", MsFlags::MS_NOATIME),
        ("nodiratime", "diratime", MsFlags::MS_NODIRATIME),
        ("relatime", "norelatime", MsFlags::MS_RELATIME),
        ("strictatime", "nostrictatime", MsFlags::MS_STRICTATIME),
        ("lazytime", "nolazytime", MsFlags::MS_LAZYTIME),
    ];
    let mut flags = MsFlags::empty();
    let mut rest = Vec::new();
    for word in words.iter().flat_map(|it| it.split(',')).filter(|it| !matches!(*it, "" | "defaults")) {
        match FLAGS.iter().find(|(on, off, _)| word == *on || word == *off) {
            Some((on, _, flag)) => flags.set(*flag, word == *on),
            None => rest.push(word),
        }
    }
    (flags, rest)
}

pub fn mount(format: Format, device: &Path, point: &Path, words: &[String], read_only: bool) -> io::Result<()> {
    let (mut flags, mut rest) = options(words);
    if read_only {
        flags |= MsFlags::MS_RDONLY;
    }
    // A copy has its source's UUID, and XFS would refuse the second of them.
    rest.extend((format == Format::Xfs).then_some("nouuid"));
    nix::mount::mount(Some(device), point, Some(format.name()), flags, Some(rest.join(",").as_str())).map_err(|error| {
        let hint = "check the mount options and the kernel's log";
        io::Error::other(format!("cannot mount {format} at {}: {error}; {hint}", point.display()))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_word_on_a_flag_wins_and_the_rest_is_the_filesystems() {
        let words = ["ro,noatime", "defaults", "commit=1", "rw", "context=\"a:b:c:s0:c1,c2\""].map(String::from);
        let (flags, rest) = options(&words);
        assert_eq!((flags, rest.join(",").as_str()), (MsFlags::MS_NOATIME, "commit=1,context=\"a:b:c:s0:c1,c2\""));
    }
}
