//! One verb on one plugin: in this process if the plugin is ours, and as a child if not.

use std::ffi::OsStr;
use std::path::PathBuf;
use std::time::Duration;

use crate::bundled::Program;
use crate::error::{BAD_CONFIG, Error};
use crate::exec::{Call, find};
use crate::json::Object;
use crate::lock::Turn;

/// What the specification passes in the environment, and the bounds on a child.
#[derive(Clone, Copy)]
pub struct Invocation<'a> {
    pub verb: &'a str,
    pub container_id: &'a str,
    pub netns: &'a str,
    pub ifname: &'a str,
    pub args: &'a str,
    pub bin_dirs: &'a [PathBuf],
    pub timeout: Duration,
    pub turn: Option<&'a Turn>,
}

impl Invocation<'_> {
    /// Has `read` make sense of the plugin's answer.
    pub fn run<T>(
        &self,
        program: &str,
        input: &Object,
        read: impl FnOnce(&[u8]) -> Result<T, Error>,
    ) -> Result<T, Error> {
        if let Some(ours) = Program::behind(program, self.bin_dirs) {
            return read(&serde_json::to_vec(&ours.answer(*self, input)?)?);
        }
        let file = find(program, self.bin_dirs)?;
        let path = std::env::join_paths(self.bin_dirs).map_err(|error| Error::new(BAD_CONFIG, error))?;
        let environment = [
            ("CNI_COMMAND", OsStr::new(self.verb)),
            ("CNI_CONTAINERID", OsStr::new(self.container_id)),
            ("CNI_NETNS", OsStr::new(self.netns)),
            ("CNI_IFNAME", OsStr::new(self.ifname)),
            ("CNI_ARGS", OsStr::new(self.args)),
            ("CNI_PATH", &path),
        ];
        let input = &serde_json::to_vec(input)?;
        Call { program: &file, environment: &environment, input, timeout: self.timeout, turn: self.turn }.run(read)
    }
}
