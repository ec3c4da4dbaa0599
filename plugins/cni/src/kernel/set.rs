//! Sets and maps of nftables. The numbers are those of `linux/netfilter/nf_tables.h`.

use super::netlink::{Attributes, Body, CREATE, Message};
use super::nftables::{IPV4, NEW_TABLE, Table};
use super::rule::{Key, goto_data};

const NEW_SET: u16 = NEW_TABLE | 9;
pub(super) const GET_SET: u16 = NEW_TABLE | 10;
const DELETE_SET: u16 = NEW_TABLE | 11;
const NEW_ELEMENTS: u16 = NEW_TABLE | 12;
pub(super) const GET_ELEMENTS: u16 = NEW_TABLE | 13;
const DELETE_ELEMENTS: u16 = NEW_TABLE | 14;
pub(super) const NAME: u16 = 2;
const ELEMENTS: u16 = 3;
const IS_MAP: u32 = 0x8;
const HAS_TIMEOUTS: u32 = 0x10;
const IS_FILLED_BY_RULES: u32 = 0x20;
const VERDICT_TYPE: u32 = 0xffff_ff00;
/// A list's length has 16 bits, and none of our elements takes 160 bytes.
const PER_MESSAGE: usize = 400;

/// A part of a key or of a value, with the number by which `nft` knows how to show it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Field {
    Ipv4 = 7,
    Ipv6 = 8,
    Protocol = 12,
    Port = 13,
    /// 32 bits in the host's order.
    Number = 4,
}

/// What a set holds for each key.
#[derive(Clone, Copy)]
pub enum Holds {
    Nothing,
    Chains,
    /// Nothing, and rules add its keys. Each lasts this many seconds.
    Recent(u32),
}

pub enum Datum {
    Nothing,
    Goto(String),
    Value(Vec<u8>),
}

#[derive(Clone, Copy)]
pub struct Set<'a> {
    pub table: Table<'a>,
    pub name: &'a str,
}

/// A key or a value. Each part fills whole registers of four bytes.
pub fn joined(parts: &[&[u8]]) -> Vec<u8> {
    parts.iter().fold(Vec::new(), |mut all, part| {
        all.extend(*part);
        all.resize(all.len().next_multiple_of(4), 0);
        all
    })
}

/// The type and the length of such parts.
fn shape(fields: &[Field]) -> (u32, u32) {
    let length = fields.iter().map(|it| if *it == Field::Ipv6 { 16 } else { 4 }).sum();
    (fields.iter().fold(0, |kind, it| kind << 6 | *it as u32), length)
}

/// One entry of the notes that `nft` keeps with a set. The numbers in them are those of its `udata.h` and `expression.h`.
fn note(kind: u8, content: &[u8]) -> Vec<u8> {
    [&[kind, content.len() as u8], content].concat()
}

/// The field of a key's part, and the note from which `nft` learns the expression that loads it.
fn described(family: u8, part: Key) -> (Field, Vec<u8>) {
    const PAYLOAD: u32 = 7;
    const META: u32 = 9;
    const NUMGEN: u32 = 23;
    let (field, kind, numbers): (_, _, &[u32]) = match (part, family == IPV4) {
        (Key::Source, true) => (Field::Ipv4, PAYLOAD, &[12, 11]),
        (Key::Destination, true) => (Field::Ipv4, PAYLOAD, &[12, 12]),
        (Key::Source, false) => (Field::Ipv6, PAYLOAD, &[13, 8]),
        (Key::Destination, false) => (Field::Ipv6, PAYLOAD, &[13, 9]),
        (Key::Protocol, _) => (Field::Protocol, META, &[16]),
        (Key::Port, _) => (Field::Port, PAYLOAD, &[11, 2]),
        (Key::Random { .. }, _) => (Field::Number, NUMGEN, &[1, 1, 0]),
    };
    (field, expression(kind, numbers.iter().map(|it| it.to_ne_bytes().into())))
}

fn expression(kind: u32, parts: impl Iterator<Item = Vec<u8>>) -> Vec<u8> {
    let parts = Vec::from_iter((0..).zip(parts).flat_map(|(place, it)| note(place, &it)));
    [note(0, &kind.to_ne_bytes()), note(1, &parts)].concat()
}

/// How many elements one answer lists.
pub(super) fn count_elements(body: &[u8]) -> usize {
    Attributes::after(4, body).nested(ELEMENTS).count()
}

impl Set<'_> {
    pub(super) fn itself(&self) -> Body {
        self.table.itself().text(NAME, self.name)
    }

    /// Makes it, where it is missing.
    pub fn declare(&self, key: &[Field], holds: Holds) -> Message {
        let (kind, length) = shape(key);
        // The kernel wants an id, by which later messages could name it.
        let body = self.itself().big(4, kind).big(5, length).big(10, 0);
        let body = match holds {
            Holds::Nothing => body,
            Holds::Chains => body.big(3, IS_MAP).big(6, VERDICT_TYPE),
            Holds::Recent(seconds) => {
                body.big(3, HAS_TIMEOUTS | IS_FILLED_BY_RULES).bytes(11, &(u64::from(seconds) * 1000).to_be_bytes())
            }
        };
        Message { kind: NEW_SET, flags: CREATE, body }
    }

    /// Makes a map between such parts of packets. It has `nft`'s notes, since that program has no name for a random number's
    /// type, and could otherwise not load a ruleset that it has saved.
    pub fn declare_map(&self, key: &[Key], value: &[Key]) -> Message {
        const CONCATENATION: u32 = 13;
        let [(key, key_note), (value, value_note)] = [key, value].map(|parts| {
            let (fields, notes): (Vec<_>, Vec<_>) = parts.iter().map(|it| described(self.table.family, *it)).unzip();
            (fields, expression(CONCATENATION, notes.into_iter()))
        });
        let notes = [note(0, &[0; 4]), note(1, &[0; 4]), note(3, &key_note), note(4, &value_note)].concat();
        let (kind, length) = shape(&value);
        let set = self.declare(&key, Holds::Nothing);
        Message { body: set.body.big(3, IS_MAP).big(6, kind).big(7, length).bytes(13, &notes), ..set }
    }

    pub fn add(&self, elements: &[(Vec<u8>, Datum)]) -> Vec<Message> {
        self.listing(NEW_ELEMENTS, CREATE, elements, |element, datum| match datum {
            Datum::Nothing => element,
            Datum::Goto(chain) => element.nest(2, goto_data(chain)),
            Datum::Value(bytes) => element.nest(2, Body::default().bytes(1, bytes)),
        })
    }

    /// By their keys.
    pub fn delete(&self, elements: &[(Vec<u8>, Datum)]) -> Vec<Message> {
        self.listing(DELETE_ELEMENTS, 0, elements, |element, _| element)
    }

    fn listing(
        &self,
        kind: u16,
        flags: u16,
        elements: &[(Vec<u8>, Datum)],
        fill: fn(Body, &Datum) -> Body,
    ) -> Vec<Message> {
        let add = |list: Body, (key, datum): &(Vec<u8>, Datum)| {
            list.nest(1, fill(Body::default().nest(1, Body::default().bytes(1, key)), datum))
        };
        let body = |some: &[_]| self.itself().nest(ELEMENTS, some.iter().fold(Body::default(), add));
        elements.chunks(PER_MESSAGE).map(|some| Message { kind, flags, body: body(some) }).collect()
    }

    /// Until it is empty, older kernels take the chains that it names to be in use.
    pub fn flush(&self) -> Message {
        Message { kind: DELETE_ELEMENTS, flags: 0, body: self.itself() }
    }

    pub fn remove(&self) -> Message {
        Message { kind: DELETE_SET, flags: 0, body: self.itself() }
    }
}
