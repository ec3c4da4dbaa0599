//! The VLANs of a bridge's port. The numbers are those of `linux/if_bridge.h`.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;

use nix::libc::{RTM_DELLINK, RTM_GETLINK, RTM_SETLINK};

use super::link::{Link, Stack};
use super::netlink::{Attributes, Body, at};
use crate::error::{Context, Error};

pub const IDS: RangeInclusive<u16> = 1..=4094;

const FAMILY: u8 = 7;
const OF_FAMILY: u16 = 26;
const EXTRAS: u16 = 29;
const WITH_RUNS_OF_VLANS: u32 = 4;
const VLAN: u16 = 2;
const NATIVE: u16 = 2;
const UNTAGGED: u16 = 4;
const RUN_BEGINS: u16 = 8;
const RUN_ENDS: u16 = 16;

#[derive(Debug, Default, PartialEq)]
pub struct Membership {
    /// The VLAN of frames that have no tag, in both directions.
    pub native: Option<u16>,
    /// With the native one.
    pub all: BTreeSet<u16>,
}

fn header(index: u32) -> Body {
    Body::after(&[&[FAMILY, 0, 0, 0], &index.to_ne_bytes(), &[0; 8]])
}

/// Flags and ids, with each run of ids as its two ends.
fn entries(ids: impl Iterator<Item = u16>) -> Vec<[u16; 2]> {
    let ids = Vec::from_iter(ids);
    let ends = |run: &[u16]| match *run {
        [first, .., last] => vec![[RUN_BEGINS, first], [RUN_ENDS, last]],
        _ => run.iter().map(|&id| [0, id]).collect(),
    };
    ids.chunk_by(|&id, &next| id + 1 == next).flat_map(ends).collect()
}

fn membership(entries: impl Iterator<Item = [u16; 2]>) -> Membership {
    let mut found = Membership::default();
    let mut previous = 0;
    for [flags, id] in entries {
        found.all.extend(if flags & RUN_ENDS == 0 { id..=id } else { previous..=id });
        found.native = found.native.or((flags & NATIVE != 0).then_some(id));
        previous = id;
    }
    found
}

impl Stack {
    pub fn join_vlans(&self, port: &Link, wanted: &Membership) -> Result<(), Error> {
        let mut all = entries(wanted.all.iter().copied().filter(|&id| Some(id) != wanted.native));
        all.extend(wanted.native.map(|id| [NATIVE | UNTAGGED, id]));
        self.change_vlans(RTM_SETLINK, port, &all)
    }

    pub fn leave_vlans_but(&self, port: &Link, kept: &BTreeSet<u16>) -> Result<(), Error> {
        self.change_vlans(RTM_DELLINK, port, &entries(IDS.filter(|id| !kept.contains(id))))
    }

    fn change_vlans(&self, kind: u16, port: &Link, entries: &[[u16; 2]]) -> Result<(), Error> {
        if entries.is_empty() {
            return Ok(());
        }
        let add = |list: Body, entry: &[u16; 2]| list.bytes(VLAN, entry.map(u16::to_ne_bytes).as_flattened());
        let body = header(port.index).nest(OF_FAMILY, entries.iter().fold(Body::default(), add));
        self.0.change(kind, 0, body).context(format_args!("changing the VLANs of {}", port.name))
    }

    pub fn vlans_of(&self, port: &Link) -> Result<Membership, Error> {
        let read = |body: &[u8]| {
            let listed = Attributes::after(16, body).nested(OF_FAMILY).filter(|(kind, _)| *kind == VLAN);
            let listed = listed.filter_map(|(_, it)| Some([at(it, 0)?, at(it, 2)?].map(u16::from_ne_bytes)));
            (u32::from_ne_bytes(at(body, 4)?) == port.index).then(|| membership(listed))
        };
        let found = self.0.dump(RTM_GETLINK, header(0).number(EXTRAS, WITH_RUNS_OF_VLANS), read);
        Ok(found.context("listing VLANs")?.into_iter().next().unwrap_or_default())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn neighbouring_ids_are_sent_as_a_run() {
        let sent = [[0, 1], [RUN_BEGINS, 3], [RUN_ENDS, 4], [RUN_BEGINS, 4092], [RUN_ENDS, 4094]];
        assert_eq!(entries([1, 3, 4, 4092, 4093, 4094].into_iter()), sent);
        assert_eq!(membership(sent.into_iter()).all, [1, 3, 4, 4092, 4093, 4094].into());
    }
}
