//! Carries one stream. A silent one holds no thread and no buffer.
//!
//! A container can keep its pipe's lock for ever, with a `splice` from a silent socket, and then even a call that is not
//! to block waits. So the shim's own thread never reads, writes or closes one.

use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsFd, OwnedFd};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, poll};
use tokio::io::Interest;
use tokio::sync::watch;
use tokio::task::JoinHandle;

use crate::aside::aside;

const CHUNK: usize = 32 << 10;
/// The milliseconds for which a thread waits before it ends, or looks whether it is still wanted.
const LULL: u16 = 250;

/// Once it is true, only what is there already is carried. Once its sender has gone, nothing is.
pub type IsOver = watch::Receiver<bool>;

pub struct Pump {
    from: File,
    to: File,
    _held: Option<File>,
}

/// What the descriptor is ready for, if anything.
fn wait(file: &File, wish: PollFlags, patience: u16) -> io::Result<PollFlags> {
    loop {
        let mut all = [PollFd::new(file.as_fd(), wish)];
        match poll(&mut all, patience) {
            Err(Errno::EINTR) => {}
            outcome => return Ok(outcome.map(|_| all[0].revents().unwrap_or(wish))?),
        }
    }
}

impl Pump {
    /// `held` stays open for as long as the stream lasts.
    pub fn new(from: impl Into<OwnedFd>, to: impl Into<OwnedFd>, held: Option<File>) -> io::Result<Self> {
        let [from, to] = [from.into(), to.into()].map(File::from);
        [&from, &to].into_iter().try_for_each(|it| rustix::io::ioctl_fionbio(it, true))?;
        Ok(Self { from, to, _held: held })
    }

    /// The task ends at the end of the source, or when either side fails. It must not be aborted.
    pub fn start(mut self, mut is_over: IsOver) -> JoinHandle<()> {
        tokio::spawn(async move {
            loop {
                tokio::select! {
                    _ = self.readable() => {}
                    _ = is_over.wait_for(|it| *it) => {}
                }
                let is_over = is_over.clone();
                let Ok(rested) = aside(move || self.carry(&is_over).map(|()| self)).await else { return };
                self = rested;
            }
        })
    }

    async fn readable(&self) -> io::Result<()> {
        holdfast_sys::child::watch(self.from.try_clone()?.into(), Interest::READABLE)?.readable().await.map(drop)
    }

    /// Returns at a lull. The stream's end is an error.
    fn carry(&self, is_over: &IsOver) -> io::Result<()> {
        let mut chunk = vec![0; CHUNK];
        while is_over.has_changed().is_ok() {
            let is_last = *is_over.borrow();
            match (&self.from).read(&mut chunk) {
                Ok(0) => break,
                Ok(length) => self.deliver(&chunk[..length], is_over)?,
                Err(why) if why.kind() != ErrorKind::WouldBlock || is_last => return Err(why),
                Err(_) if wait(&self.from, PollFlags::POLLIN, LULL)?.is_empty() => return Ok(()),
                Err(_) => {}
            }
        }
        Err(ErrorKind::UnexpectedEof.into())
    }

    fn deliver(&self, mut rest: &[u8], is_over: &IsOver) -> io::Result<()> {
        while !rest.is_empty() {
            match (&self.to).write(rest) {
                Ok(length) => rest = &rest[length..],
                Err(why) if why.kind() != ErrorKind::WouldBlock || is_over.has_changed().is_err() => return Err(why),
                // A full terminal that has been hung up takes nothing, and gives no error.
                Err(why) if wait(&self.to, PollFlags::POLLOUT, LULL)?.contains(PollFlags::POLLHUP) => return Err(why),
                Err(_) => {}
            }
        }
        Ok(())
    }
}
