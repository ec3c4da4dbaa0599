//! Errors, with the codes that the CNI specification gives them.

use std::fmt::Display;
use std::io::ErrorKind;

pub const INCOMPATIBLE_VERSION: u32 = 1;
pub const UNSUPPORTED_FIELD: u32 = 2;
pub const UNKNOWN_CONTAINER: u32 = 3;
pub const BAD_ENVIRONMENT: u32 = 4;
pub const IO: u32 = 5;
pub const UNDECODABLE: u32 = 6;
pub const BAD_CONFIG: u32 = 7;
pub const BAD_NAMESPACE: u32 = 8;
pub const TRY_LATER: u32 = 11;
pub const UNAVAILABLE: u32 = 50;
/// Codes from 100 are each plugin's own; the reference plugins use this one for "anything else".
pub const OTHER: u32 = 999;

/// What went wrong, naming the file, field or plugin.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    code: u32,
    message: String,
    unwritable: bool,
}

impl Error {
    pub(crate) fn new(code: u32, message: impl Display) -> Self {
        Error { code, message: message.to_string(), unwritable: false }
    }

    /// The CNI error code; a failed plugin's own is passed on.
    pub fn code(&self) -> u32 {
        self.code
    }

    /// Whether the cause is a full or read-only disk.
    pub(crate) fn is_unwritable(&self) -> bool {
        self.unwritable
    }

    pub(crate) fn within(self, context: impl Display) -> Self {
        Error { message: format!("{context}: {self}"), ..self }
    }

    pub(crate) fn and(self, later: impl Display) -> Self {
        Error::new(self.code, format!("{self}; {later}"))
    }

    /// This failure, and that of the attempt to undo what led to it.
    pub(crate) fn undone(self, undoing: Result<(), Error>) -> Self {
        match undoing {
            Ok(()) => self,
            Err(later) => self.and(format!("undoing it failed too: {later}")),
        }
    }

    /// Runs every step, whichever fail, and reports each failure.
    pub(crate) fn gather(steps: impl IntoIterator<Item = Result<(), Error>>) -> Result<(), Error> {
        steps.into_iter().filter_map(Result::err).reduce(Error::and).map_or(Ok(()), Err)
    }
}

/// Says what was being done when the kernel refused.
pub trait Context<T> {
    fn context(self, doing: impl Display) -> Result<T, Error>;
}

impl<T> Context<T> for nix::Result<T> {
    fn context(self, doing: impl Display) -> Result<T, Error> {
        self.map_err(|errno| Error::new(OTHER, format!("{doing}: {}", errno.desc())))
    }
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        Error { unwritable: is_unwritable(&error), ..Error::new(IO, error) }
    }
}

pub fn is_unwritable(error: &std::io::Error) -> bool {
    matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded | ErrorKind::ReadOnlyFilesystem)
}

/// Whether a read failed for what the file is, so that no second try could succeed.
pub fn is_damage(error: &std::io::Error) -> bool {
    matches!(error.kind(), ErrorKind::FileTooLarge | ErrorKind::IsADirectory)
}

impl From<serde_json::Error> for Error {
    fn from(error: serde_json::Error) -> Self {
        Error::new(UNDECODABLE, error)
    }
}
