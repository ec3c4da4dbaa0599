//! Reads of the agent's own state, and the list of what could not be read.
//!
//! An I/O error says nothing about a file's content. So such a file stays where it is, what it would have told counts as
//! unknown, and [`super::recovery`] tries it again. The list is the process's, as the checkpoints outside the store use it too.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::Duration;

use holdfast_host::task::lock;
use holdfast_sys::file::{cause, children, if_present, read_bounded};
use tokio::sync::Notify;

const MAX_FILE: usize = 16 << 20;
const ATTEMPTS: u32 = 4;
const PAUSE: Duration = Duration::from_millis(2);

static UNREAD: Mutex<BTreeMap<PathBuf, Unread>> = Mutex::new(BTreeMap::new());
/// Told of each change to the list.
pub(super) static CHANGED: Notify = Notify::const_new();

#[derive(Clone)]
pub struct Unread {
    pub cause: String,
    is_folder: bool,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// It was read, and is not what we wrote.
    #[error("{0}")]
    Damaged(String),
    /// It may well be whole.
    #[error(transparent)]
    Io(io::Error),
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            ErrorKind::FileTooLarge | ErrorKind::IsADirectory | ErrorKind::NotADirectory => {
                Self::Damaged(cause(&error).to_string())
            }
            _ => Self::Io(error),
        }
    }
}

/// Blocks. A bus that was reset often answers the next attempt.
fn patiently<T>(attempt: impl Fn() -> io::Result<T>) -> Result<T, Error> {
    let mut outcome = attempt().map_err(Error::from);
    for _ in 1..ATTEMPTS {
        if !matches!(outcome, Err(Error::Io(_))) {
            break;
        }
        std::thread::sleep(PAUSE);
        outcome = attempt().map_err(Error::from);
    }
    outcome
}

/// Blocks. For a file that is read again at each use, or can be rebuilt. A missing one is `None`.
pub fn read(path: &Path) -> Result<Option<Vec<u8>>, Error> {
    patiently(|| if_present(read_bounded(path, MAX_FILE)))
}

/// Blocks. For a file that is read once. If it cannot be, it goes on the list.
pub fn load(path: &Path) -> Result<Option<Vec<u8>>, Error> {
    read(path).inspect_err(|error| note(path, error, false))
}

/// The same for what a folder holds.
pub fn list(folder: &Path) -> Result<Vec<PathBuf>, Error> {
    patiently(|| children(folder)).inspect_err(|error| note(folder, error, true))
}

fn note(path: &Path, error: &Error, is_folder: bool) {
    if let Error::Io(error) = error {
        lock(&UNREAD).insert(path.into(), Unread { cause: cause(error).to_string(), is_folder });
        CHANGED.notify_one();
    }
}

/// For a file that newer data has replaced, or that has been removed.
pub fn forget(path: &Path) {
    if lock(&UNREAD).remove(path).is_some() {
        CHANGED.notify_one();
    }
}

/// What was not read of this file or folder, of what it holds, or of a folder that holds it.
pub fn concerning(path: &Path) -> BTreeMap<PathBuf, Unread> {
    let mut all = lock(&UNREAD).clone();
    all.retain(|other, _| other.starts_with(path) || path.starts_with(other));
    all
}

/// Fails for a file that must not be written, as its only copy was not read.
pub fn guard(path: &Path) -> io::Result<()> {
    match concerning(path).pop_first() {
        Some((path, it)) => Err(io::Error::other(format!("{} could not be read: {}", path.display(), it.cause))),
        None => Ok(()),
    }
}

impl Unread {
    /// Blocks. A file that has been deleted counts as read.
    pub fn is_readable_now(&self, path: &Path) -> bool {
        let outcome = if self.is_folder { patiently(|| children(path)).map(drop) } else { read(path).map(drop) };
        !matches!(outcome, Err(Error::Io(_)))
    }
}
