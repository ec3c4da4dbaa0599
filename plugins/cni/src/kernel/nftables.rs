//! Tables, chains and transactions of nftables. The numbers are those of `linux/netfilter/nf_tables.h`.

use std::net::IpAddr;

use nix::errno::Errno;
use nix::sys::socket::SockProtocol;

use super::netlink::{APPEND, Attributes, Body, CREATE, Message, Socket, octets};
use super::rule::Rule;
use super::set::{self, Set};

pub const INET: u8 = 1;
pub const IPV4: u8 = 2;
pub const BRIDGE: u8 = 7;
pub const IPV6: u8 = 10;

const SUBSYSTEM: u16 = 10;
const BATCH_BEGIN: u16 = 16;
const BATCH_END: u16 = 17;
pub(super) const NEW_TABLE: u16 = SUBSYSTEM << 8;
const DELETE_TABLE: u16 = NEW_TABLE | 2;
const NEW_CHAIN: u16 = NEW_TABLE | 3;
const GET_CHAIN: u16 = NEW_TABLE | 4;
const DELETE_CHAIN: u16 = NEW_TABLE | 5;
const NEW_RULE: u16 = NEW_TABLE | 6;
const GET_RULE: u16 = NEW_TABLE | 7;
const DELETE_RULE: u16 = NEW_TABLE | 8;
const GET_GENERATION: u16 = NEW_TABLE | 16;
const TABLE: u16 = 1;
const CHAIN_NAME: u16 = 3;
const CHAIN_HOOK: u16 = 4;
const CHAIN_TYPE: u16 = 7;
const RULE_CHAIN: u16 = 2;
const RULE_HANDLE: u16 = 3;
const RULE_EXPRESSIONS: u16 = 4;
const RULE_USER_DATA: u16 = 7;
/// The longest comment that `nft` reads back from its own listing.
const MAX_COMMENT: usize = 127;

/// Where in a packet's path a chain runs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Hook {
    pub kind: &'static str,
    pub number: u32,
    pub priority: i32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Table<'a> {
    pub family: u8,
    pub name: &'a str,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Chain<'a> {
    pub family: u8,
    pub table: &'a str,
    pub name: &'a str,
}

/// A rule that the kernel holds.
pub struct Listed {
    handle: [u8; 8],
    pub comment: String,
    pub jumps_to: Option<String>,
    /// What it compares with and loads, and the settings of its iptables target.
    operands: Vec<Vec<u8>>,
}

impl Listed {
    fn read(body: &[u8]) -> Option<Listed> {
        let all = Attributes::after(4, body);
        let comment = match all.bytes(RULE_USER_DATA) {
            Some([0, length, rest @ ..]) => rest.get(..usize::from(*length)).unwrap_or_default(),
            _ => &[],
        };
        let expressions = all.nested(RULE_EXPRESSIONS).map(|(_, it)| Attributes::after(0, it));
        let operand = |it: Attributes| match &*it.text(1)? {
            "cmp" => it.nested(2).nested(3).bytes(1).map(Vec::from),
            "immediate" => it.nested(2).nested(2).bytes(1).map(Vec::from),
            "target" => it.nested(2).bytes(3).map(Vec::from),
            _ => None,
        };
        let operands = expressions.clone().filter_map(operand).collect();
        let mut immediates = expressions.filter(|it| it.text(1).is_some_and(|name| name == "immediate"));
        Some(Listed {
            handle: all.array(RULE_HANDLE)?,
            comment: String::from_utf8_lossy(comment).trim_end_matches('\0').into(),
            // The expression's data, its value, that value's verdict, and the verdict's chain.
            jumps_to: immediates.find_map(|it| it.nested(2).nested(2).nested(2).text(2)),
            operands,
        })
    }

    /// Whether it matches this address or translates to it. A target's settings have addresses on 32-bit boundaries.
    pub fn names(&self, ip: IpAddr) -> bool {
        let wanted = octets(ip);
        self.operands.iter().any(|operand| operand.windows(wanted.len()).step_by(4).any(|it| it == wanted))
    }
}

impl<'a> Table<'a> {
    pub(super) fn itself(&self) -> Body {
        Body::after(&[&[self.family, 0, 0, 0]]).text(TABLE, self.name)
    }

    pub fn chain(self, name: &'a str) -> Chain<'a> {
        Chain { family: self.family, table: self.name, name }
    }

    pub fn set(self, name: &'a str) -> Set<'a> {
        Set { table: self, name }
    }

    /// Deletes the rules of all its chains.
    pub fn flush(&self) -> Message {
        Message { kind: DELETE_RULE, flags: 0, body: self.itself() }
    }

    /// It is made first, so that it is no error if it is missing.
    pub fn remove(&self) -> [Message; 2] {
        [(NEW_TABLE, CREATE), (DELETE_TABLE, 0)].map(|(kind, flags)| Message { kind, flags, body: self.itself() })
    }
}

impl<'a> Chain<'a> {
    pub fn table(&self) -> Table<'a> {
        Table { family: self.family, name: self.table }
    }

    fn in_table(&self) -> Body {
        self.table().itself()
    }

    fn itself(&self) -> Body {
        self.in_table().text(CHAIN_NAME, self.name)
    }

    fn its_rules(&self) -> Body {
        self.in_table().text(RULE_CHAIN, self.name)
    }

    /// Makes the table and the chain, where they are missing.
    pub fn declare(&self, hook: Hook) -> [Message; 2] {
        let place = Body::default().big(1, hook.number).big(2, hook.priority as u32);
        let chain = self.itself().nest(CHAIN_HOOK, place).text(CHAIN_TYPE, hook.kind);
        [(NEW_TABLE, self.in_table()), (NEW_CHAIN, chain)].map(|(kind, body)| Message { kind, flags: CREATE, body })
    }

    /// Makes a chain that is only jumped to, in a table that exists.
    pub fn declare_target(&self) -> Message {
        Message { kind: NEW_CHAIN, flags: CREATE, body: self.itself() }
    }

    /// Puts a rule before all others.
    pub fn insert(&self, rule: &Rule, comment: &str) -> Message {
        let comment = comment.as_bytes().get(..MAX_COMMENT).unwrap_or(comment.as_bytes());
        let data = [&[0, comment.len() as u8 + 1], comment, &[0]].concat();
        let body = self
            .its_rules()
            .nest(RULE_EXPRESSIONS, rule.0.clone())
            .with((!comment.is_empty()).then_some(&data), |body, data| body.bytes(RULE_USER_DATA, data));
        Message { kind: NEW_RULE, flags: CREATE, body }
    }

    /// Puts a rule after all others.
    pub fn append(&self, rule: &Rule, comment: &str) -> Message {
        Message { flags: CREATE | APPEND, ..self.insert(rule, comment) }
    }

    pub fn delete(&self, rule: &Listed) -> Message {
        Message { kind: DELETE_RULE, flags: 0, body: self.its_rules().bytes(RULE_HANDLE, &rule.handle) }
    }

    pub fn flush(&self) -> Message {
        Message { kind: DELETE_RULE, flags: 0, body: self.its_rules() }
    }

    pub fn remove(&self) -> Message {
        Message { kind: DELETE_CHAIN, flags: 0, body: self.itself() }
    }
}

pub struct Nftables(Socket);

impl Nftables {
    pub fn open() -> nix::Result<Nftables> {
        Socket::open(SockProtocol::NetlinkNetFilter).map(Nftables)
    }

    pub fn has(&self, chain: Chain) -> nix::Result<bool> {
        match self.0.get(GET_CHAIN, chain.itself()) {
            // The last two are the answers of a kernel without the family, or without nftables.
            Err(Errno::ENOENT | Errno::EAFNOSUPPORT | Errno::EINVAL) => Ok(false),
            answer => answer.map(|_| true),
        }
    }

    /// A missing chain has none.
    pub fn rules(&self, chain: Chain) -> nix::Result<Vec<Listed>> {
        if self.has(chain)? { self.0.dump(GET_RULE, chain.its_rules(), Listed::read) } else { Ok(Vec::new()) }
    }

    /// Grows by one with each transaction of any program.
    pub fn generation(&self) -> nix::Result<u32> {
        let answer = self.0.get(GET_GENERATION, Body::after(&[&[0; 4]]))?;
        Attributes::after(4, &answer).array(1).map(u32::from_be_bytes).ok_or(Errno::EBADMSG)
    }

    pub fn chain_names(&self, table: Table) -> nix::Result<Vec<String>> {
        self.names(GET_CHAIN, table, CHAIN_NAME)
    }

    pub fn set_names(&self, table: Table) -> nix::Result<Vec<String>> {
        self.names(set::GET_SET, table, set::NAME)
    }

    fn names(&self, kind: u16, table: Table, field: u16) -> nix::Result<Vec<String>> {
        // Older kernels list the chains of every table.
        let read = |body: &[u8]| {
            let all = Attributes::after(4, body);
            all.text(field).filter(|_| all.text(TABLE).is_some_and(|it| it == table.name))
        };
        none_if_missing(self.0.dump(kind, table.itself(), read))
    }

    pub fn count_rules(&self, table: Table) -> nix::Result<usize> {
        Ok(none_if_missing(self.0.dump(GET_RULE, table.itself(), |_| Some(())))?.len())
    }

    pub fn count_elements(&self, set: Set) -> nix::Result<usize> {
        let counts = self.0.dump(set::GET_ELEMENTS, set.itself(), |body| Some(set::count_elements(body)));
        Ok(none_if_missing(counts)?.iter().sum())
    }

    /// Makes all of these changes, or none.
    pub fn apply(&self, changes: Vec<Message>) -> nix::Result<()> {
        if changes.is_empty() {
            return Ok(());
        }
        let edge = |kind| Message { kind, flags: 0, body: Body::after(&[&[0, 0], &SUBSYSTEM.to_be_bytes()]) };
        self.0.batch(&Vec::from_iter([edge(BATCH_BEGIN)].into_iter().chain(changes).chain([edge(BATCH_END)])))
    }

    /// Makes all the changes that `plan` gives, or none. It plans again where another program removed what they name.
    pub fn commit(&self, plan: impl Fn() -> nix::Result<Vec<Message>>) -> nix::Result<()> {
        let attempt = || self.apply(plan()?);
        (0..3).map(|_| attempt()).find(|outcome| *outcome != Err(Errno::ENOENT)).unwrap_or(Err(Errno::ENOENT))
    }
}

fn none_if_missing<T>(listed: nix::Result<Vec<T>>) -> nix::Result<Vec<T>> {
    listed.or_else(|errno| if errno == Errno::ENOENT { Ok(Vec::new()) } else { Err(errno) })
}
