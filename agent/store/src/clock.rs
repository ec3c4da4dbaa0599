//! The process's one idea of the time: the host's clock where that is right, and else the cluster's.

use std::sync::{LazyLock, Mutex};
use std::time::Duration;

use holdfast_core::clock::{Clock, Reading};
use holdfast_host::task::lock;
use jiff::Timestamp;
use nix::time::ClockId;
use rustls::pki_types::UnixTime;
use tokio::sync::watch;

use crate::disk::{Disk, Shelf};

const RECORD: &str = "clock";
/// A host's clock that is further out than this gets a warning.
const WRONG: Duration = Duration::from_secs(60);

static CLOCK: LazyLock<watch::Sender<Clock>> = LazyLock::new(|| watch::Sender::new(Clock::new(host(), None)));
static DISK: Mutex<Option<Disk>> = Mutex::new(None);

fn host() -> Reading {
    Reading { wall: Timestamp::now(), uptime: uptime() }
}

/// Since the boot, with suspends.
pub fn uptime() -> Duration {
    ClockId::CLOCK_BOOTTIME.now().map(Duration::from).unwrap_or_default()
}

/// Takes up the last time that the API server confirmed, and keeps later ones.
pub fn resume(disk: &Disk) {
    CLOCK.send_replace(Clock::new(host(), disk.load_one(Shelf::Node, RECORD)));
    *lock(&DISK) = Some(disk.clone());
}

/// The time that the API server had last confirmed when the store was last written. Blocks.
pub fn stored(own: &std::path::Path) -> Option<Timestamp> {
    crate::disk::peek_one(own, RECORD)?.as_str()?.parse().ok()
}

/// See [`Clock::now`].
pub fn now() -> Timestamp {
    CLOCK.borrow().now(host())
}

/// See [`Clock::surely`].
pub fn surely() -> Timestamp {
    CLOCK.borrow().surely(host())
}

/// See [`Clock::certificate_times`].
pub fn certificate_times() -> impl Iterator<Item = UnixTime> {
    CLOCK.borrow().certificate_times(host()).map(for_tls)
}

pub fn for_tls(time: Timestamp) -> UnixTime {
    UnixTime::since_unix_epoch(Duration::from_secs(time.as_second().try_into().unwrap_or(0)))
}

/// Changes when the cluster's time is first heard, or turns out to be other than was thought.
pub fn corrections() -> watch::Receiver<Clock> {
    CLOCK.subscribe()
}

/// Takes in the `Date` header of an answer from the API server.
pub fn hear(date: &[u8], round_trip: Duration, accepted: bool) {
    let Ok(date) = jiff::fmt::rfc2822::DateTimeParser::new().parse_timestamp(date) else { return };
    let host = host();
    let is_news = CLOCK.send_if_modified(|clock| clock.hear(host, date, round_trip, accepted));
    if is_news && host.wall.duration_since(now()).unsigned_abs() > WRONG {
        tracing::warn!(
            "this host's clock says {:.0} and the API server's {date}; going by the API server's",
            host.wall
        );
    }
    lock(&DISK).as_ref().filter(|_| accepted).inspect(|disk| disk.set_rider(Shelf::Node, RECORD, &date));
}
