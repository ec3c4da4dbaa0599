//! A D-Bus client for the few calls to systemd and logind. It has no task of its own.

use std::collections::VecDeque;
pub mod wire;

use std::io::{self, IoSliceMut};
use std::os::fd::{AsRawFd, RawFd};
use std::time::Duration;

use nix::sys::socket::{ControlMessageOwned, MsgFlags, recvmsg};
use tokio::io::{AsyncWriteExt, Interest};
use tokio::net::UnixStream;
use tokio::time::timeout;

use self::wire::{Argument, Message, Target};

/// D-Bus's customary wait for an answer.
pub const PATIENCE: Duration = Duration::from_secs(25);
const MOST_SIGNALS: usize = 256;

/// A file descriptor that a peer sent. Dropping it closes it.
pub struct Descriptor(RawFd);

impl Drop for Descriptor {
    fn drop(&mut self) {
        let _ = nix::unistd::close(self.0);
    }
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{text} ({name})")]
    Refused { name: String, text: String },
    #[error("{0}")]
    Broken(#[from] io::Error),
}

impl Error {
    pub fn is(&self, error: &str) -> bool {
        matches!(self, Self::Refused { name, .. } if name == error)
    }
}

pub struct Bus {
    stream: UnixStream,
    arrived: Vec<u8>,
    serial: u32,
    /// The one signal that is kept.
    heeds: &'static str,
    signals: VecDeque<Message>,
    /// The last one that arrived during the last call.
    pub descriptor: Option<Descriptor>,
}

pub async fn patiently<T>(work: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
    timeout(PATIENCE, work).await.map_err(|_| io::Error::other(format!("no answer in {PATIENCE:?}")))?
}

impl Bus {
    pub async fn connect(socket: &str, heeds: &'static str) -> Result<Self, Error> {
        let named = |error: io::Error| io::Error::new(error.kind(), format!("{socket}: {error}"));
        patiently(async {
            let stream = UnixStream::connect(socket).await.map_err(named)?;
            let mut bus =
                Self { stream, arrived: Vec::new(), serial: 0, heeds, signals: VecDeque::new(), descriptor: None };
            bus.introduce().await.map_err(named)?;
            Ok(bus)
        })
        .await
    }

    /// BEGIN goes with the rest: some versions of systemd overlook a call that they read together with it.
    async fn introduce(&mut self) -> io::Result<()> {
        const AGREED: &[u8] = b"AGREE_UNIX_FD\r\n";
        let user: String = nix::unistd::geteuid().to_string().bytes().map(|it| format!("{it:02x}")).collect();
        self.stream.write_all(format!("\0AUTH EXTERNAL {user}\r\nNEGOTIATE_UNIX_FD\r\nBEGIN\r\n").as_bytes()).await?;
        loop {
            self.receive().await?;
            if let Some(at) = self.arrived.windows(AGREED.len()).position(|it| it == AGREED) {
                self.arrived.drain(..at + AGREED.len());
                return Ok(());
            }
            if self.arrived.len() > 512 || self.arrived.iter().filter(|it| **it == b'\n').count() > 1 {
                return Err(io::Error::other("it does not let the agent in"));
            }
        }
    }

    async fn receive(&mut self) -> io::Result<()> {
        let read = || {
            let mut bytes = [0; 4096];
            let mut space = nix::cmsg_space!([RawFd; 16]);
            let mut parts = [IoSliceMut::new(&mut bytes)];
            let got = recvmsg::<()>(self.stream.as_raw_fd(), &mut parts, Some(&mut space), MsgFlags::MSG_CMSG_CLOEXEC)?;
            for control in got.cmsgs()? {
                if let ControlMessageOwned::ScmRights(all) = control {
                    all.into_iter().for_each(|it| self.descriptor = Some(Descriptor(it)));
                }
            }
            let count = got.bytes;
            self.arrived.extend(&bytes[..count]);
            Ok(count)
        };
        match self.stream.async_io(Interest::READABLE, read).await? {
            0 => Err(io::Error::other("the connection was closed")),
            _ => Ok(()),
        }
    }

    /// Reads one message, and returns it unless it is the signal to keep.
    async fn next(&mut self) -> io::Result<Option<Message>> {
        let message = loop {
            match Message::take(&mut self.arrived).map_err(io::Error::other)? {
                Some(message) => break message,
                None => self.receive().await?,
            }
        };
        if message.signal.as_deref() != Some(self.heeds) {
            return Ok(Some(message));
        }
        if self.signals.len() == MOST_SIGNALS {
            self.signals.pop_front();
        }
        self.signals.push_back(message);
        Ok(None)
    }

    pub async fn call(&mut self, target: Target, member: &str, arguments: &[Argument<'_>]) -> Result<Message, Error> {
        (self.serial, self.descriptor) = (self.serial % u32::MAX + 1, None);
        let answer = patiently(async {
            self.stream.write_all(&wire::call(self.serial, target, member, arguments)).await?;
            loop {
                if let Some(answer) = self.next().await?.filter(|it| it.answers == Some(self.serial)) {
                    return Ok(answer);
                }
            }
        });
        match answer.await? {
            ref answer @ Message { error: Some(ref name), .. } => {
                Err(Error::Refused { name: name.clone(), text: answer.body().text().unwrap_or(member).into() })
            }
            answer => Ok(answer),
        }
    }

    /// Waits for the signal that was named on connecting.
    pub async fn signal(&mut self) -> Result<Message, Error> {
        loop {
            match self.signals.pop_front() {
                Some(signal) => return Ok(signal),
                None => drop(self.next().await?),
            }
        }
    }
}
