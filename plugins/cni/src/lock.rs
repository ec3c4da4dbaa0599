//! The locks that the binary and the agent share. The kernel frees them when their holder dies.
//!
//! Work on one attachment holds the state folder shared, then that attachment's own lock.
//! GC holds the state folder alone.

use std::fs::{self, File, OpenOptions, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::thread::sleep;
use std::time::{Duration, Instant};

use holdfast_sys::file::{At, make_folder, read_bounded};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;

use crate::machine::process_identity;
use crate::record::{Key, Records};

pub struct Held(File);

impl Drop for Held {
    fn drop(&mut self) {
        // Closing is not enough while another thread's child is between fork and exec.
        let _ = self.0.unlock();
    }
}

/// Locks a folder itself, which takes no write, against all others.
pub fn exclusive(folder: &Path, patience: Duration) -> io::Result<Held> {
    acquire(File::open(folder).at(folder)?, File::try_lock, patience).at(folder)
}

pub enum Mode {
    Shared,
    Alone,
}

/// Locks a file that is never removed, and makes it if need be.
pub fn on_file(path: &Path, mode: Mode, patience: Duration) -> io::Result<Held> {
    let create = || OpenOptions::new().append(true).create(true).mode(0o600).open(path);
    let attempt = match mode {
        Mode::Shared => File::try_lock_shared,
        Mode::Alone => File::try_lock,
    };
    acquire(File::open(path).or_else(|_| create()).at(path)?, attempt, patience).at(path)
}

/// Tries for a lock again for as long as `sign` shows that others got work done during the last attempt.
pub fn while_changing<T, S: PartialEq>(sign: impl Fn() -> S, attempt: impl Fn() -> io::Result<T>) -> io::Result<T> {
    loop {
        let before = sign();
        match attempt() {
            Err(error) if error.kind() == ErrorKind::WouldBlock && sign() != before => {}
            outcome => return outcome,
        }
    }
}

fn acquire(file: File, attempt: fn(&File) -> Result<(), TryLockError>, patience: Duration) -> io::Result<Held> {
    let deadline = Instant::now() + patience;
    loop {
        match attempt(&file) {
            Ok(()) => return Ok(Held(file)),
            Err(TryLockError::Error(error)) => return Err(error),
            Err(TryLockError::WouldBlock) if Instant::now() < deadline => sleep(Duration::from_millis(10)),
            Err(TryLockError::WouldBlock) => {
                return Err(io::Error::new(ErrorKind::WouldBlock, "locked by another network operation"));
            }
        }
    }
}

/// The right to run plugins on one attachment.
///
/// Its file stays for as long as the attachment's record does, so that a turn which notes no plugin writes nothing.
pub struct Turn {
    path: PathBuf,
    record: PathBuf,
    own: Held,
    _state: Held,
}

impl Turn {
    pub fn take(state_dir: &Path, key: &Key, patience: Duration) -> io::Result<Turn> {
        let folder = state_dir.join("locks");
        make_folder(&folder, 0o700)?;
        let state = acquire(File::open(state_dir).at(state_dir)?, File::try_lock_shared, patience).at(state_dir)?;
        let path = folder.join(key.to_string());
        loop {
            let file = OpenOptions::new().write(true).create(true).truncate(false).mode(0o600).open(&path).at(&path)?;
            let own = acquire(file, File::try_lock, patience).at(&path)?;
            // The last holder removes the file, and a lock on a removed file excludes nobody.
            if own.0.metadata().at(&path)?.nlink() > 0 {
                end_orphan(&path);
                return Ok(Turn { path, record: Records(state_dir).path(key), own, _state: state });
            }
        }
    }

    /// Notes the running plugin for the next holder. A runtime that tires of waiting kills only
    /// its own child, and an ADD that lived on could take an address after the DEL that follows.
    pub fn note_plugin(&self, pid: u32) {
        if let Some(identity) = process_identity(pid) {
            // A full disk loses this safeguard, and must not stop a DEL.
            let _ = self.own.0.write_all_at(format!("{identity:<80}").as_bytes(), 0);
        }
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        if !self.record.exists() {
            let _ = fs::remove_file(&self.path);
        } else if self.own.0.metadata().is_ok_and(|it| it.len() > 0) {
            let _ = self.own.0.set_len(0);
        }
    }
}

fn end_orphan(lock: &Path) -> Option<()> {
    let noted = String::from_utf8(read_bounded(lock, 256).ok()?).ok()?;
    let pid: u32 = noted.split(' ').next()?.parse().ok()?;
    if process_identity(pid)? != noted.trim_end() {
        return None;
    }
    killpg(Pid::from_raw(pid.try_into().ok()?), Signal::SIGKILL).ok()
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    #[test]
    fn a_queue_is_waited_out_and_a_holder_that_is_stuck_is_not() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("lock");
        let take = || on_file(&path, Mode::Alone, Duration::ZERO);
        for (moves, attempts, is_taken) in [(9, 6, true), (2, 3, false)] {
            let holder = Cell::new(Some(take().unwrap()));
            let made = Cell::new(0);
            let attempt = || {
                if made.replace(made.get() + 1) == 5 {
                    holder.take();
                }
                take()
            };
            let outcome = while_changing(|| made.get().min(moves), attempt);
            assert_eq!((made.get(), outcome.is_ok()), (attempts, is_taken));
        }
    }
}
