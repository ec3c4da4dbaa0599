//! Tells systemd that the agent is up, and feeds its watchdog, for units with `Type=notify` or `WatchdogSec`.
//!
//! The watchdog is fed only after each loop that all pods depend on has answered. Those loops hand calls to the API
//! server, drivers and mounts on to other tasks, so none of these can starve it: a restart would not mend them.

use std::convert::Infallible;
use std::env;
use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use crate::task::{Complaint, is_disk_backed_up};

pub static SUPERVISOR: Pulse = Pulse::of("the pods' supervisor");
pub static VOLUMES: Pulse = Pulse::of("the volumes' reconciler");

/// How a loop shows that it is not stuck. With no watchdog nobody asks, and it costs nothing.
pub struct Pulse {
    name: &'static str,
    asked: Notify,
    answered: Notify,
}

impl Pulse {
    const fn of(name: &'static str) -> Self {
        Self { name, asked: Notify::const_new(), answered: Notify::const_new() }
    }

    /// A branch for the `select!` in which the loop waits for work. It never ends, so it causes no pass. Cancel-safe.
    pub async fn at_rest(&self) -> Infallible {
        loop {
            self.asked.notified().await;
            self.answered.notify_one();
        }
    }

    /// Answers while the loop waits for something that may rightly take until `limit`, and no longer.
    pub async fn during<T>(&self, limit: Duration, work: impl Future<Output = T>) -> T {
        let excuse = async {
            let _ = timeout(limit, self.at_rest()).await;
            std::future::pending().await
        };
        tokio::select! {
            outcome = work => outcome,
            never = excuse => never,
        }
    }

    /// Waits for an answer, however long that takes, unless the disk is the cause.
    async fn take(&self, patience: Duration) {
        self.asked.notify_one();
        let mut is_told = false;
        // A loop that waits its turn at a stalled disk is not stuck, and an agent that started now could not even begin.
        while timeout(patience, self.answered.notified()).await.is_err() && !is_disk_backed_up() {
            if !std::mem::replace(&mut is_told, true) {
                tracing::error!("{} is stuck, so systemd's watchdog is not fed", self.name);
            }
        }
    }
}

/// It runs on the event loop, so the watchdog also bites if that stops.
pub async fn run() {
    let Some(name) = env::var_os("NOTIFY_SOCKET") else { return };
    let send = |news: &str| -> io::Result<usize> {
        let hidden = name.as_bytes().strip_prefix(b"@");
        let address = hidden.map_or_else(|| SocketAddr::from_pathname(&name), SocketAddr::from_abstract_name)?;
        let socket = UnixDatagram::unbound()?;
        socket.set_nonblocking(true)?;
        socket.send_to_addr(news.as_bytes(), &address)
    };
    let number = |name| env::var(name).ok()?.parse::<u64>().ok();
    let is_ours = number("WATCHDOG_PID").is_none_or(|pid| pid == u64::from(std::process::id()));
    let period = number("WATCHDOG_USEC").filter(|it| *it > 0 && is_ours).map(|it| Duration::from_micros(it / 2));
    let mut news = "READY=1";
    let mut complaint = Complaint::default();
    loop {
        match send(news) {
            Ok(_) => news = "WATCHDOG=1",
            Err(error) => complaint.raise(format!("cannot notify systemd at {}: {error}", name.display())),
        }
        let Some(period) = period else { return };
        sleep(period).await;
        for pulse in [&SUPERVISOR, &VOLUMES] {
            // Soon enough for the line to be in the journal before the watchdog bites.
            pulse.take(period / 2).await;
        }
    }
}
