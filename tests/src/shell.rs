//! Running commands, and waiting for things to become true.

use std::path::Path;
use std::process::{Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

/// How long anything may take. It is generous, since a test that passes never waits it out.
pub const PATIENCE: Duration = Duration::from_secs(90);

/// What a finished command left.
#[derive(Debug)]
pub struct Output {
    /// None where a signal ended it.
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Output {
    /// Runs the command to its end.
    pub fn of(command: &mut Command) -> Self {
        let done = command.stdin(Stdio::null()).output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        Self { code: done.status.code(), stdout: text(&done.stdout), stderr: text(&done.stderr) }
    }

    /// The trimmed output of a command that must have succeeded.
    #[track_caller]
    pub fn checked(self, what: &str) -> String {
        assert!(self.code == Some(0), "`{what}` ended with {:?}: {}{}", self.code, self.stdout, self.stderr);
        self.stdout.trim().to_owned()
    }
}

/// Runs a script on the harness's side of the uplinks; it must succeed.
#[track_caller]
pub fn sh(script: &str) -> String {
    Output::of(Command::new("sh").args(["-ec", script])).checked(script)
}

/// One word of a shell script.
pub fn quote(word: impl AsRef<Path>) -> String {
    format!("'{}'", word.as_ref().to_string_lossy().replace('\'', r"'\''"))
}

/// Polls until `look` finds something, and returns it.
#[track_caller]
pub fn find<T>(what: &str, look: impl FnMut() -> Option<T>) -> T {
    find_within(PATIENCE, what, look)
}

/// As [`find`], with a patience of its own.
#[track_caller]
pub fn find_within<T>(patience: Duration, what: &str, mut look: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(found) = look() {
            return found;
        }
        assert!(start.elapsed() < patience, "waited {patience:?} for {what}");
        sleep((start.elapsed() / 8).clamp(Duration::from_millis(10), Duration::from_millis(400)));
    }
}

/// Polls until `holds` is true.
#[track_caller]
pub fn until(what: &str, mut holds: impl FnMut() -> bool) {
    find(what, || holds().then_some(()));
}

/// Fails unless `holds` stays true for that many seconds.
#[track_caller]
pub fn throughout(seconds: u64, what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while start.elapsed() < Duration::from_secs(seconds) {
        assert!(holds(), "after {:?} it was not so that {what}", start.elapsed());
        sleep(Duration::from_millis(250));
    }
}

/// The last lines of a log, or nothing where there is none.
pub fn tail(log: &Path, lines: usize) -> String {
    let text = String::from_utf8_lossy(&std::fs::read(log).unwrap_or_default()).into_owned();
    let skipped = text.lines().count().saturating_sub(lines);
    text.lines().skip(skipped).map(|line| format!("{line:.400}\n")).collect()
}
