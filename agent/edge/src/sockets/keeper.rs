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
use rustix::net::sockopt::{Timeout, set_socket_timeout};

use super::{address_of, passing};

/// The first word of its command line.
pub const NAME: &str = "holdfast-keeper";
/// With no agent for this long, a kubelet may have come, or nothing. Pods then reach the API server directly.
const LINGER: Duration = Duration::from_secs(10);
/// For a keeper whose own agent is still ending.
const PATIENCE: Duration = Duration::from_secs(5);

/// In a folder for root alone.
fn door() -> PathBuf {
    Path::new(RUN).join("keeper/socket")
}

/// Takes the sockets from a keeper, if there is one, which then ends. It blocks.
pub fn relieve() -> Vec<OwnedFd> {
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

/// The keeper's whole life.
pub fn run() -> io::Result<()> {
    nix::sys::prctl::set_name(&std::ffi::CString::new(NAME)?)?;
    let held = passing::receive(io::stdin());
    let (door, sockets) = held.split_first().ok_or(io::ErrorKind::UnexpectedEof)?;
    set_socket_timeout(door, Timeout::Recv, Some(LINGER))?;
    match rustix::io::retry_on_intr(|| rustix::net::accept(door)) {
        Ok(agent) => sockets.iter().try_for_each(|it| passing::send(&agent, Some(it.as_fd()))),
        // An agent that comes now waits at the door, so the rules that go are never its own.
        Err(_) if sockets.iter().filter_map(address_of).any(|it| OWN.contains(&it.ip())) => {
            crate::local_api::unsteer().map_err(io::Error::other)
        }
        Err(_) => Ok(()),
    }
}
