//! Frees what sandboxes that are gone still hold.

use std::io::{ErrorKind, Write};
use std::path::Path;
use std::time::Duration;

use holdfast_sys::file::make_folder;

use crate::chain::{Attachment, Chain, Subject};
use crate::error::{Error, TRY_LATER};
use crate::json::Object;
use crate::lock::{self, Turn};
use crate::machine::{self, Moment};
use crate::record::{Found, Key, POD_INTERFACE, Record, Records, keys_in};
use crate::reservation::Reservations;
use crate::{Layout, attach, front, lease};

/// A runtime may list a sandbox only once it has started, which is some time after ADD.
const GRACE_SECONDS: i64 = 600;
/// How long GC waits for a moment with no ADD or DEL. They do not queue behind it meanwhile.
const PATIENCE: Duration = Duration::from_secs(5);
/// How long to wait for a DEL that is under way.
const DEL_PATIENCE: Duration = Duration::from_secs(10);

/// DEL for records whose sandbox is gone, then GC where the network has it. `live` lists the ids of
/// all the runtime's sandboxes, ready or not; it may be called twice, and once with ADD and DEL
/// held up, so it needs a deadline. An error leaves work for the next call.
pub fn collect(layout: &Layout, live: &dyn Fn() -> std::io::Result<Vec<String>>) -> Result<(), Error> {
    let current = front::installed(&layout.conf_dir);
    let live = || {
        let ids = live().map_err(|cause| Error::new(TRY_LATER, cause.to_string()).within("listing sandboxes"))?;
        Ok(ids.into_iter().map(|container_id| Key { container_id, ifname: POD_INTERFACE.into() }).collect())
    };
    sweep(&layout.state_dir, current.as_ref().and_then(|front| front.chain.as_ref()), &live)
}

pub fn sweep(
    state_dir: &Path,
    current: Option<&Chain>,
    live: &dyn Fn() -> Result<Vec<Key>, Error>,
) -> Result<(), Error> {
    // A holder that was killed leaves its lock's file, with or without a record.
    let mut keys = [Records(state_dir).keys()?, keys_in(&state_dir.join("locks"))?].concat();
    keys.sort();
    keys.dedup();
    let mut released = Ok(());
    if !keys.is_empty() {
        // Ages count up to before the listing, however long that and each DEL take.
        let now = machine::now()?;
        let listed = live()?;
        keys.retain(|key| !listed.iter().any(|live| live.container_id == key.container_id));
        let is_due = |record: &Record| record.abandoned || !may_be_starting(&record.at, &now);
        released = Error::gather(keys.iter().map(|key| {
            release(state_dir, key, current, Duration::ZERO, is_due)
                .map_err(|error| error.within(format!("sandbox {}", key.container_id)))
        }));
    }
    let leases = current.and_then(|chain| lease::folder_of(&chain.network));
    let repaired = Reservations(state_dir).repair_if_present(leases.as_deref());
    Error::gather([
        released,
        repaired,
        current.filter(|chain| chain.has_gc()).map_or(Ok(()), |chain| gc(state_dir, chain, live)),
    ])
}

/// Runs the DELs that these records never got: a runtime that was killed during ADD may drop a sandbox without.
/// What fails is left for [`collect`].
pub fn release_ended(state_dir: &Path, current: Option<&Chain>, is_due: impl Fn(&Record) -> bool) {
    for record in Records(state_dir).whole().filter(|it| is_due(it)) {
        let key = &record.attachment.key;
        if let Err(error) = release(state_dir, key, current, DEL_PATIENCE, &is_due) {
            let _ = writeln!(std::io::stderr(), "holdfast-cni: cannot undo the ended sandbox {key}: {error}");
        }
    }
}

/// Runs a DEL that never came, if the record is due for it and nobody else is at work on it.
fn release(
    state_dir: &Path,
    key: &Key,
    current: Option<&Chain>,
    patience: Duration,
    is_due: impl Fn(&Record) -> bool,
) -> Result<(), Error> {
    let turn = match Turn::take(state_dir, key, patience) {
        Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(()),
        turn => turn?,
    };
    let records = Records(state_dir);
    let mut found = records.read(key);
    if let Found::Whole(record) = &mut found {
        // The runtime may have run DEL through another list, and the addresses may be in use again.
        record.result = None;
    }
    let netns = match &found {
        Found::Nothing => return Ok(()),
        Found::Whole(record) if !is_due(record) => return Ok(()),
        // A process id may be another's by now, and DEL would take the interface out of its namespace.
        Found::Whole(record) if !record.attachment.netns.starts_with("/proc/") => record.attachment.netns.clone(),
        _ => String::new(),
    };
    let attachment = Attachment { key: key.clone(), netns, args: String::new(), capability_args: Object::new() };
    attach::undo(&records, found, Subject { attachment: &attachment, turn: Some(&turn) }, current, None)
}

fn may_be_starting(added: &Moment, now: &Moment) -> bool {
    added.boot_id == now.boot_id && now.uptime_seconds.saturating_sub(added.uptime_seconds) < GRACE_SECONDS
}

/// Valid are all that have a record, listed or not, and all that are listed, recorded or not.
fn gc(state_dir: &Path, chain: &Chain, live: &dyn Fn() -> Result<Vec<Key>, Error>) -> Result<(), Error> {
    make_folder(state_dir, 0o700)?;
    let _alone = lock::exclusive(state_dir, PATIENCE).map_err(|error| Error::new(TRY_LATER, error).within("GC"))?;
    let mut valid = [Records(state_dir).keys()?, live()?].concat();
    valid.sort();
    valid.dedup();
    chain.gc(&valid)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sandbox_may_be_starting_for_ten_minutes_of_the_same_boot() {
        let at = |boot: &str, uptime_seconds| Moment { boot_id: boot.into(), uptime_seconds };
        for (now, starting) in [(at("a", 99), true), (at("a", 699), true), (at("a", 700), false), (at("b", 101), false)]
        {
            assert_eq!(may_be_starting(&at("a", 100), &now), starting, "{now:?}");
        }
    }
}
