//! Joins a process's streams to containerd's named pipes.

use std::fs::{File, OpenOptions};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use holdfast_sys::file::At;
use holdfast_sys::passing;
use nix::libc::{ENXIO, O_NONBLOCK};
use rustix::termios::{Winsize, tcsetwinsize};
use tokio::sync::watch;
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep, timeout};

use crate::pump::Pump;
use crate::runtime::Scratch;

/// For containerd to open its end.
const PATIENCE: Duration = Duration::from_secs(30);
/// For containerd to take the last output of a process that has ended.
const LINGER: Duration = Duration::from_secs(10);
const LAST_WORD: Duration = Duration::from_secs(2);

/// The paths of the named pipes. Each may be empty.
#[derive(Clone)]
pub struct Names {
    pub stdin: String,
    pub stdout: String,
    pub stderr: String,
    pub is_terminal: bool,
}

/// Dropping it closes them all.
#[derive(Default)]
pub struct Streams {
    input: Option<JoinHandle<()>>,
    outputs: Vec<JoinHandle<()>>,
    is_over: watch::Sender<bool>,
    /// Never set: containerd drops a terminal's last output once it cannot write the input.
    is_input_over: watch::Sender<bool>,
    /// Until containerd closes the input, a caller that leaves does not end it.
    writer: Option<File>,
    terminal: Option<OwnedFd>,
    /// Until the runtime has handed the terminal over.
    console: Option<(UnixListener, Scratch, Option<File>, Option<Output>)>,
}

/// One of containerd's pipes. It is also held open for reading, so that writes wait while containerd restarts.
struct Output(File, File);

fn open(path: &str, is_written: bool) -> io::Result<File> {
    OpenOptions::new().read(!is_written).write(is_written).custom_flags(O_NONBLOCK).open(path)
}

/// It waits for containerd, which would else open a pipe that has been closed, and wait for ever.
async fn open_output(path: &str) -> io::Result<Option<Output>> {
    let end = Instant::now() + PATIENCE;
    while !path.is_empty() {
        match open(path, true) {
            Err(error) if error.raw_os_error() == Some(ENXIO) && Instant::now() < end => {
                sleep(Duration::from_millis(1)).await
            }
            opened => {
                return opened.and_then(|it| Ok(Some(Output(it, open(path, false)?)))).at(path.as_ref());
            }
        }
    }
    Ok(None)
}

impl Streams {
    /// Gives the runtime's command what the process is to have. `folder` has a short path, for a socket.
    pub async fn open(names: &Names, command: &mut Command, folder: &Path) -> io::Result<Self> {
        let mut own = Self::default();
        let mut input = None;
        if !names.stdin.is_empty() {
            input = Some(open(&names.stdin, false).at(names.stdin.as_ref())?);
            own.writer = Some(open(&names.stdin, true)?);
        }
        let output = open_output(&names.stdout).await?;
        if names.is_terminal {
            let socket = Scratch::new(folder, "console");
            let listener = UnixListener::bind(&socket.0).at(&socket.0)?;
            listener.set_nonblocking(true)?;
            command.arg("--console-socket").arg(&socket.0);
            own.console = Some((listener, socket, input, output));
            return Ok(own);
        }
        if let Some(fifo) = input {
            let (reader, writer) = io::pipe()?;
            own.feed(fifo, writer.into())?;
            command.stdin(reader);
        }
        for (fifo, is_errors) in [(output, false), (open_output(&names.stderr).await?, true)] {
            let Some(fifo) = fifo else { continue };
            let (reader, writer) = io::pipe()?;
            own.drain(reader.into(), fifo)?;
            _ = if is_errors { command.stderr(writer) } else { command.stdout(writer) };
        }
        Ok(own)
    }

    fn feed(&mut self, fifo: File, to: OwnedFd) -> io::Result<()> {
        self.input = Some(Pump::new(fifo, to, None)?.start(self.is_input_over.subscribe()));
        Ok(())
    }

    fn drain(&mut self, from: OwnedFd, Output(fifo, held): Output) -> io::Result<()> {
        self.outputs.push(Pump::new(from, fifo, Some(held))?.start(self.is_over.subscribe()));
        Ok(())
    }

    /// For when the runtime has ended.
    pub fn take_terminal(&mut self) -> io::Result<()> {
        let Some((listener, _socket, input, output)) = self.console.take() else { return Ok(()) };
        let (caller, _) = listener.accept()?;
        caller.set_nonblocking(true)?;
        let terminal = passing::receive(caller).pop().ok_or(io::Error::other("the runtime has given no terminal"))?;
        input.into_iter().try_for_each(|it| self.feed(it, terminal.try_clone()?))?;
        output.into_iter().try_for_each(|it| self.drain(terminal.try_clone()?, it))?;
        self.terminal = Some(terminal);
        Ok(())
    }

    /// A terminal's output ends with its process, though a child of that may keep it open.
    pub fn note_exit(&self) {
        self.terminal.iter().for_each(|_| _ = self.is_over.send_replace(true));
    }

    pub fn resize(&self, columns: u32, rows: u32) -> io::Result<()> {
        let [ws_col, ws_row] = [columns, rows].map(|it| u16::try_from(it).unwrap_or(u16::MAX));
        let size = Winsize { ws_col, ws_row, ws_xpixel: 0, ws_ypixel: 0 };
        Ok(self.terminal.iter().try_for_each(|it| tcsetwinsize(it, size))?)
    }

    /// A terminal has no end of its input, so it is hung up once all of that has been passed on.
    pub fn close_input(&mut self) {
        if self.writer.take().is_some() && self.terminal.is_some() {
            let mut rest = std::mem::take(self);
            self.outputs.push(tokio::spawn(async move {
                if let Some(input) = rest.input.take() {
                    let _ = timeout(LINGER, input).await;
                }
                // The process has a moment to answer the last of it.
                let _ = timeout(LAST_WORD, rest.drained()).await;
                rest.finish().await;
            }));
        }
    }

    async fn drained(&mut self) {
        while let Some(output) = self.outputs.last_mut() {
            let _ = output.await;
            self.outputs.pop();
        }
    }

    /// Passes on what the process has left in its pipes.
    pub async fn finish(mut self) {
        self.is_over.send_replace(true);
        let _ = timeout(LINGER, self.drained()).await;
    }
}
