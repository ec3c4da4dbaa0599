//! Starts programs, and hears of the end of each child. Containers become its children when their runtime has ended.

use std::collections::BTreeMap;
use std::io;
use std::process::Command;
use std::sync::{Arc, Mutex, Weak};
use std::time::SystemTime;

use holdfast_sys::child::OpenFiles;
use holdfast_sys::sync::lock;
use nix::libc;
use rustix::process::{Pid, WaitOptions, wait};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::oneshot;

/// The ends of processes that nobody waited for, by their ids.
type Unclaimed = Mutex<BTreeMap<u32, Exit>>;

#[derive(Clone, Copy, Debug)]
pub struct Exit {
    /// As a shell gives it.
    pub status: u32,
    pub at: SystemTime,
}

pub struct Reaper {
    open_files: OpenFiles,
    awaited: Mutex<BTreeMap<u32, oneshot::Sender<Exit>>>,
    launches: Mutex<Vec<Weak<Unclaimed>>>,
}

/// It lasts from before a runtime starts a process until that one's id is known, as the process may end meanwhile.
pub struct Launch<'a>(&'a Reaper, Arc<Unclaimed>);

impl Exit {
    pub fn killed() -> Self {
        Self { status: 128 + libc::SIGKILL.unsigned_abs(), at: SystemTime::now() }
    }
}

impl Reaper {
    /// All of it runs on one thread, so no child is reaped between its start and the note of that.
    pub fn start(open_files: OpenFiles) -> io::Result<Arc<Self>> {
        nix::sys::prctl::set_child_subreaper(true)?;
        let mut news = signal(SignalKind::child())?;
        let reaper = Arc::new(Self { open_files, awaited: Mutex::default(), launches: Mutex::default() });
        let own = reaper.clone();
        tokio::spawn(async move {
            while news.recv().await.is_some() {
                own.reap();
            }
        });
        Ok(reaper)
    }

    fn reap(&self) {
        while let Ok(Some((pid, how))) = wait(WaitOptions::NOHANG) {
            let status = how.exit_status().or(how.terminating_signal().map(|it| 128 + it)).unwrap_or(255);
            let exit = Exit { status: status.unsigned_abs(), at: SystemTime::now() };
            let pid = Pid::as_raw(Some(pid)).unsigned_abs();
            match lock(&self.awaited).remove(&pid) {
                Some(waiter) => drop(waiter.send(exit)),
                None => lock(&self.launches)
                    .retain(|it| it.upgrade().inspect(|it| _ = lock(it).insert(pid, exit)).is_some()),
            }
        }
    }

    fn expect(&self, pid: u32) -> oneshot::Receiver<Exit> {
        let (waiter, exit) = oneshot::channel();
        lock(&self.awaited).insert(pid, waiter);
        exit
    }

    /// The command is dropped at once, and with it our ends of the streams that it was given.
    pub fn spawn(&self, mut command: Command) -> io::Result<oneshot::Receiver<Exit>> {
        self.open_files.restore_in(&mut command);
        Ok(self.expect(command.spawn()?.id()))
    }

    pub fn launch(&self) -> Launch<'_> {
        let unclaimed = Arc::default();
        let mut launches = lock(&self.launches);
        launches.retain(|it| it.strong_count() > 0);
        launches.push(Arc::downgrade(&unclaimed));
        Launch(self, unclaimed)
    }

    /// Signals a child unless it has been reaped, when its id may be another's. Returns whether it was there.
    pub fn signal(&self, pid: u32, number: u32) -> io::Result<bool> {
        if !lock(&self.awaited).contains_key(&pid) {
            return Ok(false);
        }
        holdfast_sys::child::signal(pid, number).map(|()| true)
    }
}

impl Launch<'_> {
    pub fn adopt(self, pid: u32) -> oneshot::Receiver<Exit> {
        let Some(exit) = lock(&self.1).remove(&pid) else { return self.0.expect(pid) };
        let (waiter, ended) = oneshot::channel();
        let _ = waiter.send(exit);
        ended
    }
}
