//! The error of every reader and check.

use std::fmt::Display;

/// What is wrong with some input, in words for whoever wrote it. Trying again with the same input cannot help.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Invalid(String);

/// Makes an [`Invalid`] as `format!` makes a string.
#[macro_export]
macro_rules! invalid {
    ($($words:tt)*) => { $crate::Invalid::from(format!($($words)*)) };
}

impl Invalid {
    /// The complaint of another crate's parser.
    pub fn of(error: impl Display) -> Self {
        Self(error.to_string())
    }

    /// Puts the file or field in front.
    pub fn at(self, place: impl Display) -> Self {
        Self(format!("{place}: {}", self.0))
    }
}

impl From<&str> for Invalid {
    fn from(words: &str) -> Self {
        Self(words.into())
    }
}

impl From<String> for Invalid {
    fn from(words: String) -> Self {
        Self(words)
    }
}
