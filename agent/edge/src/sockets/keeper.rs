//! The process that holds the sockets open between two agents. Each agent relieves the last keeper, and starts its own.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use holdfast_core::edge::local_api::steering::OWN;
use holdfast_host::layout::RUN;
use holdfast_host::program::Command;
use holdfast_sys::file::{At, if_present, make_folder};
use holdfast_sys::passing;
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::SignalFd;

use super::address_of;
use crate::Error;

/// The first word of its command line.
pub const NAME: &str = "holdfast-keeper";
/// With no agent for this long, a kubelet may have come, or nothing. Pods then reach the API server directly.
const LINGER_MS: u16 = 10_000;
/// For a keeper whose own agent is still ending.
const PATIENCE: Duration = Duration::from_secs(5);

/// In a folder for root alone.
fn door() -> PathBuf {
    Path::new(RUN).join("keeper/socket")
}

/// Takes the sockets from a keeper, if there is one, which then ends. It blocks.
pub(super) fn relieve() -> Vec<OwnedFd> {
    let keeper = UnixStream::connect(door()).and_then(|it| it.set_read_timeout(Some(PATIENCE)).map(|()| it));
    keeper.map(passing::receive).unwrap_or_default()
}

/// Returns the stream that takes the sockets. Its end tells the keeper that the agent has gone.
pub(super) fn start() -> io::Result<UnixStream> {
    let path = door();
    make_folder(Path::new(RUN), 0o755)?;
    make_folder(path.parent().unwrap_or(&path), 0o700)?;
    if_present(std::fs::remove_file(&path)).at(&path)?;
    let (ours, theirs) = UnixStream::pair()?;
    // It is open before the keeper runs, so the next agent cannot come too soon.
    passing::send(&ours, Some(UnixListener::bind(&path).at(&path)?.as_fd()))?;
    let mut keeper = Command::new("/proc/self/exe");
    keeper.arg0(NAME).current_dir("/").process_group(0).stdout(Stdio::null()).stderr(Stdio::null());
    keeper.stdin(OwnedFd::from(theirs)).spawn()?;
    Ok(ours)
}

/// Ends a keeper whose sockets no agent is to have. It blocks.
pub fn dismiss() -> Result<(), Error> {
    abandon(&relieve())
}

fn abandon(sockets: &[OwnedFd]) -> Result<(), Error> {
    let has_local_api = sockets.iter().filter_map(address_of).any(|it| OWN.contains(&it.ip()));
    if has_local_api { crate::local_api::unsteer() } else { Ok(()) }
}

/// The keeper's whole life. Told to stop, as by a unit that ends all of its processes, it still cleans up after its agent.
pub fn run() -> Result<(), Error> {
    let (held, is_relieved) = hold()?;
    // An agent that comes now waits at the door, so the rules that go are never its own.
    if is_relieved { Ok(()) } else { abandon(&held) }
}

/// Returns the door and the sockets, and whether an agent has taken those.
fn hold() -> io::Result<(Vec<OwnedFd>, bool)> {
    let stop = SigSet::from(Signal::SIGTERM);
    stop.thread_block()?;
    let stop = SignalFd::new(&stop)?;
    nix::sys::prctl::set_name(&std::ffi::CString::new(NAME)?)?;
    let held = passing::receive(io::stdin());
    let (door, sockets) = held.split_first().ok_or(io::ErrorKind::UnexpectedEof)?;
    let mut news = [door.as_fd(), stop.as_fd()].map(|it| PollFd::new(it, PollFlags::POLLIN));
    poll(&mut news, LINGER_MS)?;
    let is_relieved = news[0].any() == Some(true)
        && rustix::net::accept(door)
            .is_ok_and(|agent| sockets.iter().all(|it| passing::send(&agent, Some(it.as_fd())).is_ok()));
    Ok((held, is_relieved))
}
