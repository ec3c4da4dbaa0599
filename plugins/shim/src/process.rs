//! A container's first process, or an exec.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};

use containerd_shim_protos::api::Status;
use tokio::sync::watch;

use crate::reaper::Exit;
use crate::streams::{Names, Streams};

pub struct Process {
    /// The container's own, or the exec's.
    pub id: String,
    pub names: Names,
    /// An exec's, in JSON, until it is started.
    pub spec: Mutex<Vec<u8>>,
    pub streams: Mutex<Streams>,
    /// Held from a start until its event, which the exit's must follow.
    pub turn: tokio::sync::Mutex<()>,
    pub exit: watch::Sender<Option<Exit>>,
    pub is_started: AtomicBool,
    /// Zero until the runtime has made it.
    pid: AtomicU32,
}

impl Process {
    pub fn new(id: String, names: Names, spec: Vec<u8>) -> Self {
        let (streams, turn, exit, is_started, pid) = Default::default();
        Self { id, names, spec: spec.into(), streams, turn, exit, is_started, pid }
    }

    pub fn pid(&self) -> u32 {
        self.pid.load(Relaxed)
    }

    pub fn set_pid(&self, pid: u32) {
        self.pid.store(pid, Relaxed);
    }

    pub fn ended(&self) -> Option<Exit> {
        *self.exit.borrow()
    }

    pub fn status(&self) -> Status {
        match (self.ended(), self.is_started.load(Relaxed)) {
            (Some(_), _) => Status::STOPPED,
            (None, true) => Status::RUNNING,
            (None, false) => Status::CREATED,
        }
    }

    pub async fn wait(&self) -> Exit {
        self.exit.subscribe().wait_for(Option::is_some).await.ok().and_then(|it| *it).unwrap_or_else(Exit::killed)
    }
}
