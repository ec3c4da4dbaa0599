//! Hears when the kernel kills in a container for lack of memory.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::Duration;

use holdfast_sys::child::watch;
use nix::sys::eventfd::{EfdFlags, EventFd};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use crate::cgroup::{Cgroup, pairs};

/// cgroup v1 tells of the lack before it counts the kill.
const SETTLE: Duration = Duration::from_millis(20);

pub struct Watch {
    /// It has the count. systemd removes a cgroup as soon as it is empty, so that is not read only at the end.
    file: File,
    news: Arc<AsyncFd<OwnedFd>>,
    is_v1: bool,
    kills: u64,
}

impl Watch {
    pub fn start(cgroup: &Cgroup) -> io::Result<Self> {
        let is_v1 = matches!(cgroup, Cgroup::V1(_));
        let path = cgroup.file(if is_v1 { "memory.oom_control" } else { "memory.events" });
        let file = File::open(&path)?;
        let news = if is_v1 {
            let news = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?;
            std::fs::write(
                path.with_file_name("cgroup.event_control"),
                format!("{} {}", news.as_raw_fd(), file.as_raw_fd()),
            )?;
            watch(news.into(), Interest::READABLE)?
        } else {
            watch(file.try_clone()?.into(), Interest::PRIORITY)?
        };
        Ok(Self { file, news, is_v1, kills: 0 })
    }

    pub fn has_new_kill(&mut self) -> bool {
        let mut bytes = [0; 256];
        let length = self.file.read_at(&mut bytes, 0).unwrap_or_default();
        let text = String::from_utf8_lossy(&bytes[..length]);
        let kills = pairs(&text).find(|it| it.0 == "oom_kill").map_or(self.kills, |it| it.1);
        std::mem::replace(&mut self.kills, kills) < kills
    }

    /// Cancel-safe. `None` where it can hear no more.
    pub async fn next_kill(&mut self) -> Option<()> {
        while !self.has_new_kill() {
            self.news.ready(if self.is_v1 { Interest::READABLE } else { Interest::PRIORITY }).await.ok()?.clear_ready();
            if self.is_v1 {
                tokio::time::sleep(SETTLE).await;
            }
        }
        Some(())
    }
}
