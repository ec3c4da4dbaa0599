//! Runs one plugin, within limits of time and output.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use serde_json::Value;

use crate::error::{BAD_CONFIG, Error, OTHER, TRY_LATER};
use crate::lock::Turn;

const MAX_STDOUT: usize = 1 << 20;
/// How much of a plugin's words an error repeats.
const MAX_QUOTED: usize = 2048;

pub struct Call<'a> {
    pub program: &'a Path,
    pub environment: &'a [(&'a str, &'a OsStr)],
    pub input: &'a [u8],
    pub timeout: Duration,
    pub turn: Option<&'a Turn>,
}

#[derive(Default)]
struct Output {
    stdout: Vec<u8>,
    stderr: Vec<u8>,
}

pub fn find(name: &str, folders: &[PathBuf]) -> Result<PathBuf, Error> {
    let runs = |path: &PathBuf| path.metadata().is_ok_and(|m| m.is_file() && m.permissions().mode() & 0o111 != 0);
    // containerd takes a failed DEL for a success if its message holds the words "not found".
    let missing = || Error::new(BAD_CONFIG, format!("no executable of that name in {folders:?}"));
    folders.iter().map(|folder| folder.join(name)).find(runs).ok_or_else(missing)
}

impl Call<'_> {
    /// Runs the plugin and has `read` make sense of what it printed. Every error carries its stderr.
    pub fn run<T>(&self, read: impl FnOnce(&[u8]) -> Result<T, Error>) -> Result<T, Error> {
        let mut child = self.spawn().map_err(|error| Error::from(error).within(self.program.display()))?;
        if let Some(turn) = self.turn {
            // A plugin does nothing before it has its input, so this is never too late.
            turn.note_plugin(child.id());
        }
        let mut output = Output::default();
        let outcome = match self.converse(&mut child, &mut output) {
            Ok(status) if status.success() => read(&output.stdout)
                .map_err(|error| Error::new(error.code(), format!("printed {:?}: {error}", quote(&output.stdout)))),
            Ok(status) => Err(failure(status, &output.stdout)),
            Err(error) => {
                end(child);
                Err(error)
            }
        };
        match String::from_utf8_lossy(&output.stderr).trim() {
            "" => outcome,
            stderr => outcome.map_err(|error| error.and(format!("stderr: {stderr:?}"))),
        }
    }

    fn spawn(&self) -> io::Result<Child> {
        let mut command = Command::new(self.program);
        command.envs(self.environment.iter().copied()).process_group(0);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        // An installer may still have the program open for writing.
        for _ in 0..50 {
            match command.spawn() {
                Err(error) if error.kind() == ErrorKind::ExecutableFileBusy => {
                    thread::sleep(Duration::from_millis(100))
                }
                other => return other,
            }
        }
        command.spawn()
    }

    /// Ends when the plugin does, even if a daemon that it started keeps the pipes open.
    fn converse(&self, child: &mut Child, output: &mut Output) -> Result<ExitStatus, Error> {
        let deadline = Instant::now() + self.timeout;
        let mut stdin = nonblocking(child.stdin.take())?;
        let mut stdout = nonblocking(child.stdout.take())?;
        let mut stderr = nonblocking(child.stderr.take())?;
        let mut unsent = self.input;
        let mut pause = Duration::from_micros(100);
        loop {
            let status = child.try_wait()?;
            feed(&mut stdin, &mut unsent);
            drain(&mut stdout, &mut output.stdout)?;
            drain(&mut stderr, &mut output.stderr)?;
            output.stderr.drain(..output.stderr.len().saturating_sub(MAX_QUOTED));
            if output.stdout.len() > MAX_STDOUT {
                return Err(Error::new(OTHER, format!("printed more than the limit of {MAX_STDOUT} bytes")));
            }
            if let Some(status) = status {
                return Ok(status);
            }
            if Instant::now() >= deadline {
                return Err(Error::new(TRY_LATER, format!("killed after {} s with no answer", self.timeout.as_secs())));
            }
            let mut open: Vec<_> =
                [(&stdin, PollFlags::POLLOUT), (&stdout, PollFlags::POLLIN), (&stderr, PollFlags::POLLIN)]
                    .into_iter()
                    .filter_map(|(pipe, event)| Some(PollFd::new(pipe.as_ref()?.as_fd(), event)))
                    .collect();
            if open.is_empty() {
                // The pipes close a moment before the exit can be seen.
                thread::sleep(pause);
                pause = (pause * 2).min(Duration::from_millis(50));
            } else if let Some(errno) = poll(&mut open, 50u8).err().filter(|&errno| errno != Errno::EINTR) {
                return Err(io::Error::from(errno).into());
            }
        }
    }
}

fn nonblocking(pipe: Option<impl Into<OwnedFd>>) -> io::Result<Option<File>> {
    let Some(pipe) = pipe.map(Into::into) else { return Ok(None) };
    fcntl(&pipe, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
    Ok(Some(pipe.into()))
}

fn feed(pipe: &mut Option<File>, unsent: &mut &[u8]) {
    match pipe.as_mut().map(|pipe| pipe.write(unsent)) {
        Some(Ok(sent)) if sent < unsent.len() => *unsent = &unsent[sent..],
        Some(Err(error)) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {}
        // All is sent, or the plugin stopped reading and its exit will say why.
        _ => *pipe = None,
    }
}

fn drain(pipe: &mut Option<File>, into: &mut Vec<u8>) -> io::Result<()> {
    match pipe.as_mut().map(|pipe| pipe.take(MAX_STDOUT as u64 + 1).read_to_end(into)) {
        Some(Ok(read)) if read <= MAX_STDOUT => *pipe = None,
        Some(Err(error)) if error.kind() != ErrorKind::WouldBlock => return Err(error),
        _ => {}
    }
    Ok(())
}

/// Kills the plugin with all that it started. One that is stuck in the kernel is reaped later.
fn end(mut child: Child) {
    if let Ok(pid) = child.id().try_into() {
        let _ = killpg(Pid::from_raw(pid), Signal::SIGKILL);
    }
    for _ in 0..200 {
        if !matches!(child.try_wait(), Ok(None)) {
            return;
        }
        thread::sleep(Duration::from_millis(5));
    }
    let _ = thread::Builder::new().spawn(move || child.wait());
}

fn failure(status: ExitStatus, stdout: &[u8]) -> Error {
    let stated: Value = serde_json::from_slice(stdout).unwrap_or_default();
    let Some(message) = stated["msg"].as_str() else {
        let printed = if stdout.is_empty() { String::new() } else { format!(", and printed {:?}", quote(stdout)) };
        return Error::new(OTHER, format!("ended with {status}{printed}"));
    };
    let code = stated["code"].as_u64().and_then(|code| u32::try_from(code).ok()).filter(|&code| code != 0);
    let error = Error::new(code.unwrap_or(OTHER), quote(message.as_bytes()));
    match stated["details"].as_str() {
        None | Some("") => error,
        Some(details) => error.and(quote(details.as_bytes())),
    }
}

fn quote(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes.get(..MAX_QUOTED).unwrap_or(bytes)).trim().to_owned()
}
