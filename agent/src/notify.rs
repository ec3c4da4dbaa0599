//! Tells systemd that the agent is up, and feeds its watchdog, for units with `Type=notify` or `WatchdogSec`.

use std::env;
use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::time::Duration;

use crate::task::Complaint;

/// It runs on the event loop, so the watchdog bites if that stops.
pub async fn keep_told() {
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
    let (mut news, mut complaint) = ("READY=1", Complaint::default());
    loop {
        match send(news) {
            Ok(_) => news = "WATCHDOG=1",
            Err(error) => complaint.raise(format!("cannot notify systemd at {}: {error}", name.display())),
        }
        let Some(period) = period else { return };
        tokio::time::sleep(period).await;
    }
}
