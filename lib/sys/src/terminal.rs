//! The terminal on the standard input.
#![allow(unsafe_code)]

use std::io;
use std::mem::MaybeUninit;

use nix::errno::Errno;
use nix::libc::{self, STDIN_FILENO};

/// While it lives, each key goes to the reader as it is, and output to the screen as it is.
pub struct Raw(libc::termios);

impl Raw {
    pub fn enter() -> io::Result<Self> {
        let mut before = MaybeUninit::uninit();
        // SAFETY: the pointer has room for a termios, which the call fills unless it fails.
        let before =
            unsafe { Errno::result(libc::tcgetattr(STDIN_FILENO, before.as_mut_ptr())).map(|_| before.assume_init())? };
        let mut raw = before;
        // SAFETY: it changes only the termios that it is lent.
        unsafe { libc::cfmakeraw(&mut raw) };
        set(&raw).map(|()| Self(before))
    }
}

impl Drop for Raw {
    fn drop(&mut self) {
        let _ = set(&self.0);
    }
}

fn set(modes: &libc::termios) -> io::Result<()> {
    // SAFETY: it only reads the termios that it is lent.
    Ok(Errno::result(unsafe { libc::tcsetattr(STDIN_FILENO, libc::TCSANOW, modes) }).map(drop)?)
}

/// Its columns and rows.
pub fn size() -> io::Result<(u16, u16)> {
    let mut size = libc::winsize { ws_row: 0, ws_col: 0, ws_xpixel: 0, ws_ypixel: 0 };
    // SAFETY: this request writes one winsize, and the pointer is to one.
    Errno::result(unsafe { libc::ioctl(STDIN_FILENO, libc::TIOCGWINSZ, &raw mut size) })?;
    Ok((size.ws_col, size.ws_row))
}
