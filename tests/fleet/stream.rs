//! A command that goes on printing.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

/// Dropping it ends it.
pub struct Stream(pub Child);

impl Stream {
    /// Returns once it has printed a line that starts so.
    #[track_caller]
    pub fn start(command: &str, line: &str) -> Self {
        let mut shell = Command::new("sh");
        shell.args(["-c", &format!("exec {command}")]).stdout(Stdio::piped()).stderr(Stdio::null());
        let mut stream = Self(shell.spawn().unwrap());
        let mut lines = BufReader::new(stream.0.stdout.as_mut().unwrap()).lines();
        assert!(lines.any(|it| it.unwrap().starts_with(line)), "{command} has ended");
        stream
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}
