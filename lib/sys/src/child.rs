//! What a parent of containers needs beyond the standard library.
#![allow(unsafe_code)]

use std::io;
use std::os::unix::process::CommandExt;
use std::process::Command;

use nix::errno::Errno;
use nix::libc;
use nix::sys::resource::{Resource, getrlimit, rlim_t, setrlimit};

/// Any signal by its number, real-time ones too.
pub fn signal(pid: u32, number: u32) -> io::Result<()> {
    let pid = i32::try_from(pid).ok().filter(|it| *it > 0).ok_or(io::ErrorKind::InvalidInput)?;
    // SAFETY: it takes two numbers.
    Ok(Errno::result(unsafe { libc::kill(pid, number.cast_signed()) }).map(drop)?)
}

/// Lets tokio wait for a descriptor. It needs a runtime.
#[cfg(feature = "tokio")]
pub fn watch(
    descriptor: std::os::fd::OwnedFd,
    interest: tokio::io::Interest,
) -> io::Result<std::sync::Arc<tokio::io::unix::AsyncFd<std::os::fd::OwnedFd>>> {
    // SAFETY: it is owned, and nobody can replace it through the shared reference that an `Arc` gives.
    Ok(unsafe { tokio::io::unix::AsyncFd::register_with_interest(descriptor, interest) }?.into())
}

/// The soft and the hard limit on open files, as this process got them and as its children should.
#[derive(Clone, Copy)]
pub struct OpenFiles(rlim_t, rlim_t);

impl OpenFiles {
    /// Lets this process open as many as its hard limit allows.
    pub fn raise() -> io::Result<Self> {
        let (soft, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
        setrlimit(Resource::RLIMIT_NOFILE, hard, hard)?;
        Ok(Self(soft, hard))
    }

    pub fn restore_in(self, command: &mut Command) {
        // SAFETY: between the fork and the exec it makes one system call, and allocates nothing.
        unsafe { command.pre_exec(move || Ok(setrlimit(Resource::RLIMIT_NOFILE, self.0, self.1)?)) };
    }
}
