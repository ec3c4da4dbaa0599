//! A failure, with the code that CSI gives its kind.

use std::fmt;
use std::io::{self, ErrorKind};

use tonic::{Code, Status};

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Clone, Debug, PartialEq)]
pub struct Error {
    pub code: Code,
    pub message: String,
}

pub fn fail<T>(code: Code, message: impl Into<String>) -> Result<T> {
    Err(Error { code, message: message.into() })
}

/// A field that CSI requires.
pub fn required<'a>(field: &str, value: &'a str) -> Result<&'a str> {
    if value.is_empty() { fail(Code::InvalidArgument, format!("{field} is missing")) } else { Ok(value) }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

/// tonic's own conversion would turn any missing file into `NotFound`, which tells the caller that the volume is gone.
impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            ErrorKind::StorageFull | ErrorKind::QuotaExceeded => {
                Self { code: Code::ResourceExhausted, message: format!("the pool is full: {error}") }
            }
            ErrorKind::FileTooLarge => Self { code: Code::OutOfRange, message: error.to_string() },
            _ => Self { code: Code::Internal, message: error.to_string() },
        }
    }
}

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        Self::new(error.code, error.message)
    }
}
