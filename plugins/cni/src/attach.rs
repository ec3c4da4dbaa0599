//! ADD, DEL and CHECK of one attachment, around its record.

use std::io::Write;
use std::path::Path;
use std::time::Duration;

use crate::address::{self, Wish};
use crate::chain::{Attachment, Chain, Halted, Subject};
use crate::error::{BAD_ENVIRONMENT, Error, TRY_LATER, is_unwritable};
use crate::lock::Turn;
use crate::record::{Event, Found, Key, Records};
use crate::result::Attached;
use crate::{Layout, collect, machine};

/// How long to wait for GC, or for other work on the same attachment.
const PATIENCE: Duration = Duration::from_secs(120);

pub fn add(
    state_dir: &Path,
    chain: &Chain,
    mut attachment: Attachment,
    previous: Option<Attached>,
) -> Result<Attached, Error> {
    // A plugin that is missing could not be asked to undo anything either.
    chain.installed().map_err(|error| error.within(format!("network {}", chain.network.name)))?;
    let declared = |name: &str| chain.network.plugins.iter().any(|plugin| plugin.capabilities().any(|c| c == name));
    attachment.capability_args.retain(|name, _| declared(name));

    let records = Records(state_dir);
    let key = &attachment.key;
    let turn = Turn::take(state_dir, key, PATIENCE)?;
    let subject = Subject { attachment: &attachment, turn: Some(&turn) };
    match records.read(key) {
        Found::Nothing => {}
        Found::Whole(record) if record.result.is_some() && !record.abandoned => {
            return Err(Error::new(BAD_ENVIRONMENT, format!("CNI_CONTAINERID: {key} is attached already")));
        }
        unfinished => undo(&records, unfinished, subject, Some(chain), None)?,
    }

    // A rival whose DEL was lost has rules that would stand in front of ours.
    collect::release_ended(state_dir, Some(chain), |it| {
        let other = &it.attachment;
        let is_replaced = || other.key.container_id != key.container_id && it.is_left_by(attachment.pod());
        other.key != *key && other.is_rival_of(&attachment) && (it.has_ended() || is_replaced())
    });

    records.begin(chain, &attachment)?;
    let mut wish = Wish::new(state_dir, chain, &attachment);
    loop {
        let halted = match attempt(&records, &wish, &turn, previous.clone()) {
            Ok(result) => return Ok(result),
            Err(halted) => halted,
        };
        let _ = address::shield(state_dir, chain, key);
        // A plugin that fails ADD often fails DEL too. Those before it must still give back what they
        // took, or each retry would cost an address.
        let undone = Error::gather(chain.del(subject, halted.result.as_ref(), halted.started));
        if undone.is_ok() && wish.give_up(&halted) {
            continue;
        }
        let Err(undoing) = undone.and_then(|()| records.remove(key)) else { return Err(halted.error) };
        let _ = records.append(key, &Event::Abandoned);
        return Err(halted.error.and(format!("undoing it failed too: {undoing}")));
    }
}

fn attempt(records: &Records, wish: &Wish, turn: &Turn, previous: Option<Attached>) -> Result<Attached, Box<Halted>> {
    let passage = wish.clear_the_way().map_err(|error| Halted { error, started: 0, result: None })?;
    let (chain, attachment) = wish.request();
    let result = chain.add(Subject { attachment: &attachment, turn: Some(turn) }, previous, passage)?;
    let added = |at| records.append(&attachment.key, &Event::Added { at, result: result.clone() });
    match wish.judge(&result).and_then(|()| machine::now()).and_then(added) {
        Ok(()) => Ok(result),
        Err(error) => Err(Box::new(Halted { error, started: usize::MAX, result: Some(result) })),
    }
}

/// `current` and the runtime's `cached` result stand in for what the record lacks.
pub fn del(
    state_dir: &Path,
    current: Option<&Chain>,
    attachment: &Attachment,
    cached: Option<Attached>,
) -> Result<(), Error> {
    let turn = turn_if_writable(state_dir, &attachment.key)?;
    let records = Records(state_dir);
    let found = records.read(&attachment.key);
    let boot = machine::now()?.boot_id;
    // A pod gets no new sandbox until this succeeds. The record stays for the agent's own DEL, which names no address.
    let may_leave = matches!(&found, Found::Whole(record) if record.abandoned && record.at.boot_id != boot);
    undo(&records, found, Subject { attachment, turn: turn.as_ref() }, current, cached).or_else(|error| match may_leave
    {
        true => writeln!(std::io::stderr(), "holdfast-cni: leaving this for later: {error}").or(Ok(())),
        false => Err(error),
    })
}

/// A full or read-only disk has no room for a lock. That says nothing about a pod's network, and
/// deleting pods is how a disk gets emptied.
fn turn_if_writable(state_dir: &Path, key: &Key) -> Result<Option<Turn>, Error> {
    match Turn::take(state_dir, key, PATIENCE) {
        Err(error) if is_unwritable(&error) => Ok(None),
        turn => Ok(Some(turn?)),
    }
}

/// Runs DEL, and drops the record once every plugin has confirmed it.
pub fn undo(
    records: &Records,
    found: Found,
    asked: Subject,
    current: Option<&Chain>,
    cached: Option<Attached>,
) -> Result<(), Error> {
    let key = &asked.attachment.key;
    let netns = Some(&asked.attachment.netns).filter(|path| machine::is_namespace(path)).cloned().unwrap_or_default();
    let run = |chain: &Chain, attachment: &Attachment, result: Option<&Attached>| {
        let attachment = Attachment { netns: netns.clone(), ..attachment.clone() };
        let result = result.filter(|result| !is_in_use_again(records, key, result));
        // Where this fails, the next ADD puts the lease back.
        let _ = address::shield(records.0, chain, key);
        let mut steps = chain.del(Subject { attachment: &attachment, ..asked }, result, usize::MAX);
        // A retry hands the result to the failed plugin again, so its addresses must stay ours
        // until then. With no result, a retry names no address and all can go now.
        if result.is_some() { steps.try_for_each(|step| step) } else { Error::gather(steps) }
    };
    let unrecorded = || {
        let unknown = || Error::new(TRY_LATER, format!("{key} has no usable record, and no network is selected"));
        // The runtime's copy can be of an earlier boot, which only the namespace shows.
        run(current.ok_or_else(unknown)?, asked.attachment, cached.as_ref().filter(|_| !netns.is_empty()))
    };
    match found {
        Found::Nothing => unrecorded(),
        Found::Unread(error) => Err(error),
        Found::Damaged(damage) => {
            let _ =
                writeln!(std::io::stderr(), "holdfast-cni: using the current network for a damaged record: {damage}");
            unrecorded()?;
            records.set_aside(key)
        }
        Found::Whole(record) => {
            // What a result describes ended with its boot, and a power cut may have lost the lease,
            // so that its addresses are another pod's now.
            let this_boot = record.at.boot_id == machine::now()?.boot_id;
            let result = record.result.as_ref().or(cached.as_ref()).filter(|_| this_boot);
            let outcome = run(&record.chain, &record.attachment, result);
            if outcome.is_err() && !record.abandoned {
                let _ = records.append(key, &Event::Abandoned);
            }
            outcome.and_then(|()| records.remove(key))
        }
    }
}

/// Whether another sandbox, which has not ended, has an address of this result.
fn is_in_use_again(records: &Records, key: &Key, result: &Attached) -> bool {
    let own = result.addresses();
    let shares = |it: &Attached| it.addresses().iter().any(|theirs| own.iter().any(|ours| ours.ip == theirs.ip));
    let mut others = records.whole().filter(|it| it.attachment.key != *key);
    others.any(|other| other.result.as_ref().is_some_and(shares) && !other.has_ended())
}

/// CHECK of one sandbox from its record. `Ok(false)` where there is no record of a finished ADD in
/// this boot, or the chain has no CHECK.
pub fn check(layout: &Layout, sandbox_id: &str) -> Result<bool, Error> {
    let mut checked = false;
    for key in Records(&layout.state_dir).keys()?.iter().filter(|key| key.container_id == sandbox_id) {
        checked |= check_recorded(&layout.state_dir, key)?.unwrap_or(false);
    }
    Ok(checked)
}

/// `None` where the record holds nothing to check against.
pub fn check_recorded(state_dir: &Path, key: &Key) -> Result<Option<bool>, Error> {
    let _turn = turn_if_writable(state_dir, key)?;
    let Found::Whole(record) = Records(state_dir).read(key) else { return Ok(None) };
    // A CHECK that outlives its caller changes nothing, and noting each would wear an idle disk.
    let subject = Subject { attachment: &record.attachment, turn: None };
    let standing = !record.abandoned && record.at.boot_id == machine::now()?.boot_id;
    record.result.as_ref().filter(|_| standing).map(|result| record.chain.check(subject, result)).transpose()
}
