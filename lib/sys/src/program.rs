//! Running another program from blocking code, within a time limit.

use std::io::{self, ErrorKind, Read};
use std::os::unix::process::CommandExt;
use std::process::{Command, Output, Stdio};
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;

/// Blocks. Past the limit the program is killed, with all that it started. One that is given input may print only errors.
pub fn run(command: &mut Command, input: Option<&mut dyn Read>, limit: Duration) -> io::Result<Output> {
    let name = command.get_program().to_string_lossy().into_owned();
    let stdout = if input.is_some() { Stdio::null() } else { Stdio::piped() };
    let child = command.stdin(Stdio::piped()).stdout(stdout).stderr(Stdio::piped()).process_group(0).spawn();
    let mut child = child.map_err(|error| io::Error::new(error.kind(), format!("cannot run {name}: {error}")))?;
    let group = Pid::from_raw(child.id().cast_signed());
    let (running, ended) = channel::<()>();
    let timer = std::thread::Builder::new().spawn(move || {
        ended.recv_timeout(limit) == Err(RecvTimeoutError::Timeout) && killpg(group, Signal::SIGKILL).is_ok()
    });
    let fed = child.stdin.take().zip(input).map_or(Ok(0), |(mut stdin, input)| io::copy(input, &mut stdin));
    let output = child.wait_with_output();
    drop(running);
    if timer?.join().unwrap_or(false) {
        return Err(io::Error::new(ErrorKind::TimedOut, format!("{name} gave no answer within {limit:?}")));
    }
    match fed {
        // A program need not read all of its input.
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error),
        _ => output,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sh(script: &str, input: Option<&mut dyn Read>, seconds: f64) -> io::Result<Output> {
        run(Command::new("sh").args(["-c", script]), input, Duration::from_secs_f64(seconds))
    }

    #[test]
    fn a_program_that_hangs_is_killed_with_its_children_though_it_reads_nothing() {
        assert_eq!(sh("cat >&2", Some(&mut &b"a"[..]), 60.0).unwrap().stderr, b"a");
        assert_eq!(sh("echo a", None, 60.0).unwrap().stdout, b"a\n");
        let error = sh("sleep 600 & sleep 600", Some(&mut io::repeat(0)), 0.1).unwrap_err();
        assert_eq!(error.to_string(), "sh gave no answer within 100ms");
    }
}
