//! Carries a process's streams to and from containerd's named pipes. One that nobody reads holds up only its own writer.

use std::fs::{File, OpenOptions};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use holdfast_sys::file::At;
use holdfast_sys::passing;
use nix::libc::{ENXIO, O_NONBLOCK};
use rustix::termios::{Winsize, tcsetwinsize};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};

use crate::runtime::Scratch;

/// Of one read. Nothing is held for a stream that is silent.
const CHUNK: usize = 32 << 10;
/// For containerd to open its end.
const PATIENCE: Duration = Duration::from_secs(30);
/// For the last output of a process that has ended. A child that it has left may keep the stream open for ever.
const LINGER: Duration = Duration::from_secs(2);

type End = Arc<AsyncFd<OwnedFd>>;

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
    inputs: JoinSet<()>,
    outputs: JoinSet<()>,
    /// Until containerd closes the input, a caller that leaves does not end it.
    writer: Option<File>,
    terminal: Option<End>,
    /// A terminal's output ends with its process, though a child of that may keep it open.
    life: Option<watch::Sender<()>>,
    /// Until the runtime has handed the terminal over.
    console: Option<(UnixListener, Scratch, [Option<Fifo>; 2])>,
}

/// One of containerd's. An output is also held open for reading, so that writes wait while containerd restarts.
struct Fifo(End, #[expect(dead_code, reason = "it is only held")] Option<File>);

fn watched(descriptor: impl Into<OwnedFd>) -> io::Result<End> {
    let descriptor = descriptor.into();
    rustix::io::ioctl_fionbio(&descriptor, true)?;
    holdfast_sys::child::watch(descriptor, Interest::READABLE | Interest::WRITABLE)
}

fn open(path: &str, is_written: bool) -> io::Result<File> {
    OpenOptions::new().read(!is_written).write(is_written).custom_flags(O_NONBLOCK).open(path)
}

/// It waits for containerd, which would else open a pipe that has been closed, and wait for ever.
async fn open_output(path: &str) -> io::Result<Option<Fifo>> {
    let end = Instant::now() + PATIENCE;
    while !path.is_empty() {
        match open(path, true) {
            Err(error) if error.raw_os_error() == Some(ENXIO) && Instant::now() < end => {
                sleep(Duration::from_millis(1)).await
            }
            opened => {
                return opened.and_then(|it| Ok(Some(Fifo(watched(it)?, Some(open(path, false)?))))).at(path.as_ref());
            }
        }
    }
    Ok(None)
}

/// tokio never forgets that an end was hung up, so its own `async_io` would spin on a full terminal that has been.
async fn when_ready<T>(end: &End, interest: Interest, act: impl Fn(&OwnedFd) -> io::Result<T>) -> io::Result<T> {
    loop {
        let mut guard = end.ready(interest).await?;
        let is_closed = guard.ready().is_read_closed() || guard.ready().is_write_closed();
        match guard.try_io(|it| act(it.get_ref())) {
            Ok(outcome) => return outcome,
            Err(_) if is_closed => return Err(io::ErrorKind::BrokenPipe.into()),
            Err(_) => {}
        }
    }
}

/// Ends at the end of the source, or when either side fails. A terminal's end is an error. Once the sender of `life` has
/// gone, it takes only what is there.
async fn pump(from: &End, to: &End, mut life: Option<watch::Receiver<()>>) -> io::Result<()> {
    loop {
        let read = |it: &OwnedFd| {
            let mut chunk = Vec::with_capacity(CHUNK);
            rustix::io::read(it, rustix::buffer::spare_capacity(&mut chunk))?;
            Ok(chunk)
        };
        let chunk = tokio::select! {
            chunk = when_ready(from, Interest::READABLE, read) => chunk?,
            Some(_) = async { Some(life.as_mut()?.changed().await) } => read(from.get_ref())?,
        };
        let mut rest = &chunk[..];
        if rest.is_empty() {
            return Ok(());
        }
        while !rest.is_empty() {
            rest = &rest[when_ready(to, Interest::WRITABLE, |it| Ok(rustix::io::write(it, rest)?)).await?..];
        }
        // A flood must leave the one thread to the other pods too.
        tokio::task::yield_now().await;
    }
}

impl Streams {
    /// Gives the runtime's command what the process is to have. `folder` has a short path, for a socket.
    pub async fn open(names: &Names, command: &mut Command, folder: &Path) -> io::Result<Self> {
        let mut own = Self::default();
        let mut input = None;
        if !names.stdin.is_empty() {
            input = Some(Fifo(open(&names.stdin, false).and_then(watched).at(names.stdin.as_ref())?, None));
            own.writer = Some(open(&names.stdin, true)?);
        }
        let output = open_output(&names.stdout).await?;
        if names.is_terminal {
            let socket = Scratch::new(folder, "console");
            let listener = UnixListener::bind(&socket.0).at(&socket.0)?;
            listener.set_nonblocking(true)?;
            command.arg("--console-socket").arg(&socket.0);
            own.console = Some((listener, socket, [input, output]));
            return Ok(own);
        }
        if let Some(fifo) = input {
            let (reader, writer) = io::pipe()?;
            own.feed(fifo, watched(writer)?);
            command.stdin(reader);
        }
        for (fifo, is_errors) in [(output, false), (open_output(&names.stderr).await?, true)] {
            let Some(fifo) = fifo else { continue };
            let (reader, writer) = io::pipe()?;
            own.drain(watched(reader)?, fifo);
            _ = if is_errors { command.stderr(writer) } else { command.stdout(writer) };
        }
        Ok(own)
    }

    fn feed(&mut self, fifo: Fifo, to: End) {
        self.inputs.spawn(async move { drop((pump(&fifo.0, &to, None).await, fifo)) });
    }

    fn drain(&mut self, from: End, fifo: Fifo) {
        let life = self.life.as_ref().map(watch::Sender::subscribe);
        self.outputs.spawn(async move { drop((pump(&from, &fifo.0, life).await, fifo)) });
    }

    /// For when the runtime has ended.
    pub fn take_terminal(&mut self) -> io::Result<()> {
        let Some((listener, _socket, [input, output])) = self.console.take() else { return Ok(()) };
        let (caller, _) = listener.accept()?;
        caller.set_nonblocking(true)?;
        let terminal = passing::receive(caller).pop().ok_or(io::Error::other("the runtime has given no terminal"))?;
        let terminal = watched(terminal)?;
        self.life = Some(watch::Sender::default());
        input.into_iter().for_each(|it| self.feed(it, terminal.clone()));
        output.into_iter().for_each(|it| self.drain(terminal.clone(), it));
        self.terminal = Some(terminal);
        Ok(())
    }

    pub fn note_exit(&mut self) {
        self.life = None;
    }

    pub fn resize(&self, columns: u32, rows: u32) -> io::Result<()> {
        let [ws_col, ws_row] = [columns, rows].map(|it| u16::try_from(it).unwrap_or(u16::MAX));
        let size = Winsize { ws_col, ws_row, ws_xpixel: 0, ws_ypixel: 0 };
        Ok(self.terminal.iter().try_for_each(|it| tcsetwinsize(it.get_ref(), size))?)
    }

    /// A terminal has no end of its input, so it is hung up once all of that has been passed on.
    pub fn close_input(&mut self) {
        if self.writer.take().is_some()
            && let Some(terminal) = self.terminal.take()
        {
            let mut rest = std::mem::take(self);
            self.outputs.spawn(async move {
                while rest.inputs.join_next().await.is_some() {}
                drop((rest.finish().await, terminal));
            });
        }
    }

    pub async fn finish(mut self) {
        let _ = timeout(LINGER, async { while self.outputs.join_next().await.is_some() {} }).await;
    }
}
