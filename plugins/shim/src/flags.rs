//! The command line that containerd gives a shim.

use std::ffi::OsString;
use std::path::PathBuf;

pub const SERVE: &str = "serve";

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Action {
    Start,
    Delete,
    /// Our own.
    Serve,
    Version,
    /// Such as `-info`.
    #[default]
    Other,
}

#[derive(Debug, Default, PartialEq)]
pub struct Flags {
    pub action: Action,
    pub namespace: String,
    pub id: String,
    /// containerd's own socket.
    pub address: String,
    pub bundle: Option<PathBuf>,
}

impl Flags {
    /// Each flag is a word of its own, and the action comes last. A later containerd may add flags.
    pub fn read(words: impl Iterator<Item = OsString>) -> Self {
        let words = Vec::from_iter(words);
        let after = |flag: &str| words.iter().skip_while(|it| *it != flag).nth(1);
        let text = |flag| after(flag).map(|it| it.to_string_lossy().into_owned()).unwrap_or_default();
        let action = match words.last().and_then(|it| it.to_str()) {
            Some("start") => Action::Start,
            Some("delete") => Action::Delete,
            Some(SERVE) => Action::Serve,
            Some("--version") => Action::Version,
            _ => Action::Other,
        };
        let bundle = after("-bundle").filter(|it| !it.is_empty()).map(PathBuf::from);
        Self { action, namespace: text("-namespace"), id: text("-id"), address: text("-address"), bundle }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_unknown_flag_is_passed_over() {
        let read = |line: &str| Flags::read(line.split(' ').map(Into::into));
        let expected = Flags { action: Action::Delete, id: "a".into(), bundle: Some("/b".into()), ..Flags::default() };
        assert_eq!(read("-novel 1 -id a -debug -bundle /b delete"), expected);
        assert_eq!(read("-info").action, Action::Other);
    }
}
