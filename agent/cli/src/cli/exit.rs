//! How a command ends.

use std::io::Write;
use std::process::ExitCode;

use holdfast_host::text::safe;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Exit {
    Well,
    /// The thing asked about is not well, or the action failed.
    Unwell,
    Usage,
    Unreachable,
    /// No such name, or an ambiguous one.
    Unknown,
    /// The code of a program that the command ran.
    Passed(u8),
}

/// An exit code, and its cause for the standard error.
#[derive(Debug)]
pub struct Failure(pub Exit, pub String);

pub type Outcome = Result<Exit, Failure>;

impl Exit {
    pub fn well_if(is_well: bool) -> Self {
        if is_well { Self::Well } else { Self::Unwell }
    }
}

impl From<anyhow::Error> for Failure {
    fn from(error: anyhow::Error) -> Self {
        error.to_string().into()
    }
}

impl From<String> for Failure {
    fn from(why: String) -> Self {
        Self(Exit::Unwell, why)
    }
}

pub fn conclude(outcome: Outcome) -> ExitCode {
    let exit = outcome.unwrap_or_else(|Failure(exit, why)| {
        why.lines().for_each(|line| drop(writeln!(std::io::stderr(), "holdfast: {}", safe(line))));
        exit
    });
    ExitCode::from(match exit {
        Exit::Well => 0,
        Exit::Unwell => 1,
        Exit::Usage => 2,
        Exit::Unreachable => 3,
        Exit::Unknown => 4,
        Exit::Passed(code) => code,
    })
}
