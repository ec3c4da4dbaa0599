//! Netlink's framing, as netlink(7) lays it out, and a blocking conversation with the kernel.

use std::cell::Cell;
use std::net::IpAddr;
use std::os::fd::{AsRawFd, OwnedFd};
use std::time::Duration;

use nix::errno::Errno;
use nix::sys::socket::{
    AddressFamily, MsgFlags, SockFlag, SockProtocol, SockType, recv, send, setsockopt, socket, sockopt,
};

const REQUEST: u16 = 0x1;
const ACK: u16 = 0x4;
const DUMP_INTERRUPTED: u16 = 0x10;
const DUMP: u16 = 0x300;
pub const REPLACE: u16 = 0x100;
pub const EXCLUSIVE: u16 = 0x200;
pub const CREATE: u16 = 0x400;
pub const APPEND: u16 = 0x800;
const ERROR: u16 = 2;
const DONE: u16 = 3;
const NESTED: u16 = 0x8000;
const HEADER: usize = 16;
/// The kernel fills no datagram of a dump beyond 32 KiB.
const DATAGRAM: usize = 64 << 10;
const DUMP_ATTEMPTS: u64 = 100;

/// A fixed header, if any, and the attributes after it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Body(Vec<u8>);

impl Body {
    pub fn after(header: &[&[u8]]) -> Body {
        Body(header.concat())
    }

    /// Callers bound what they take from outside, so a value always fits the 16 bits of its length.
    pub fn bytes(mut self, kind: u16, value: &[u8]) -> Body {
        self.0.extend(((value.len() + 4) as u16).to_ne_bytes());
        self.0.extend(kind.to_ne_bytes());
        self.0.extend(value);
        self.0.resize(self.0.len().next_multiple_of(4), 0);
        self
    }

    pub fn text(self, kind: u16, value: &str) -> Body {
        self.bytes(kind, &[value.as_bytes(), &[0]].concat())
    }

    pub fn number(self, kind: u16, value: u32) -> Body {
        self.bytes(kind, &value.to_ne_bytes())
    }

    /// Netfilter's numbers are in network order.
    pub fn big(self, kind: u16, value: u32) -> Body {
        self.bytes(kind, &value.to_be_bytes())
    }

    pub fn ip(self, kind: u16, value: IpAddr) -> Body {
        self.bytes(kind, &octets(value))
    }

    pub fn nest(self, kind: u16, inner: Body) -> Body {
        self.bytes(kind | NESTED, &inner.0)
    }

    pub fn with<T>(self, value: Option<T>, add: impl FnOnce(Body, T) -> Body) -> Body {
        match value {
            Some(value) => add(self, value),
            None => self,
        }
    }
}

pub fn octets(ip: IpAddr) -> Vec<u8> {
    match ip {
        IpAddr::V4(ip) => ip.octets().into(),
        IpAddr::V6(ip) => ip.octets().into(),
    }
}

/// `AF_INET` or `AF_INET6`, which netfilter numbers alike.
pub fn family(ip: IpAddr) -> u8 {
    if ip.is_ipv4() { 2 } else { 10 }
}

/// The `N` bytes at an offset.
pub fn at<const N: usize>(bytes: &[u8], offset: usize) -> Option<[u8; N]> {
    bytes.get(offset..)?.first_chunk().copied()
}

/// Attributes that the kernel sent. What is cut short reads as absent.
#[derive(Clone, Copy, Default)]
pub struct Attributes<'a>(&'a [u8]);

impl<'a> Iterator for Attributes<'a> {
    type Item = (u16, &'a [u8]);

    fn next(&mut self) -> Option<Self::Item> {
        let length = usize::from(u16::from_ne_bytes(at(self.0, 0)?));
        let item = (u16::from_ne_bytes(at(self.0, 2)?) & 0x3fff, self.0.get(4..length)?);
        self.0 = self.0.get(length.next_multiple_of(4)..).unwrap_or_default();
        Some(item)
    }
}

impl<'a> Attributes<'a> {
    pub fn after(header: usize, body: &'a [u8]) -> Self {
        Attributes(body.get(header..).unwrap_or_default())
    }

    pub fn bytes(mut self, kind: u16) -> Option<&'a [u8]> {
        self.find_map(|(found, value)| (found == kind).then_some(value))
    }

    pub fn nested(self, kind: u16) -> Self {
        Attributes(self.bytes(kind).unwrap_or_default())
    }

    pub fn text(self, kind: u16) -> Option<String> {
        Some(String::from_utf8_lossy(self.bytes(kind)?).trim_end_matches('\0').into())
    }

    pub fn array<const N: usize>(self, kind: u16) -> Option<[u8; N]> {
        self.bytes(kind)?.try_into().ok()
    }

    pub fn number(self, kind: u16) -> Option<u32> {
        self.array(kind).map(u32::from_ne_bytes)
    }

    pub fn ip(self, kind: u16) -> Option<IpAddr> {
        self.array::<4>(kind).map(IpAddr::from).or_else(|| self.array::<16>(kind).map(IpAddr::from))
    }
}

pub struct Message {
    pub kind: u16,
    pub flags: u16,
    pub body: Body,
}

impl Message {
    fn frame(&self, more_flags: u16, sequence: u32) -> Vec<u8> {
        let length = (HEADER + self.body.0.len()) as u32;
        let flags = self.flags | more_flags | REQUEST;
        let kind = self.kind.to_ne_bytes();
        let sequence = sequence.to_ne_bytes();
        [&length.to_ne_bytes()[..], &kind, &flags.to_ne_bytes(), &sequence, &[0; 4], &self.body.0].concat()
    }
}

/// A socket stays in the network namespace that it was made in.
pub struct Socket {
    fd: OwnedFd,
    sequence: Cell<u32>,
}

impl Socket {
    pub fn open(protocol: SockProtocol) -> nix::Result<Socket> {
        let fd = socket(AddressFamily::Netlink, SockType::Raw, SockFlag::SOCK_CLOEXEC, protocol)?;
        Ok(Socket { fd, sequence: Cell::new(0) })
    }

    pub fn change(&self, kind: u16, flags: u16, body: Body) -> nix::Result<()> {
        self.send(&[Message { kind, flags, body }], ACK)?;
        self.receive(MsgFlags::empty(), &mut |_| ()).map(drop)
    }

    /// The body of the one answer to a question.
    pub fn get(&self, kind: u16, body: Body) -> nix::Result<Vec<u8>> {
        let mut answer = None;
        self.send(&[Message { kind, flags: 0, body }], ACK)?;
        self.receive(MsgFlags::empty(), &mut |body| answer = Some(body.to_vec()))?;
        answer.ok_or(Errno::EBADMSG)
    }

    /// What `read` makes of each object. A list that changed while it was read is read again.
    pub fn dump<T>(&self, kind: u16, body: Body, read: impl Fn(&[u8]) -> Option<T>) -> nix::Result<Vec<T>> {
        let request = [Message { kind, flags: DUMP, body }];
        for attempt in 0..DUMP_ATTEMPTS {
            let mut all = Vec::new();
            self.send(&request, 0)?;
            if self.receive(MsgFlags::empty(), &mut |body| all.extend(read(body)))? {
                return Ok(all);
            }
            std::thread::sleep(Duration::from_millis(attempt));
        }
        Err(Errno::EAGAIN)
    }

    /// Sends messages in one datagram. The kernel has dealt with them when that returns, and answers only faults.
    pub fn batch(&self, messages: &[Message]) -> nix::Result<()> {
        self.send(messages, 0)?;
        let mut buffer = vec![0; DATAGRAM];
        match recv(self.fd.as_raw_fd(), &mut buffer, MsgFlags::MSG_PEEK | MsgFlags::MSG_DONTWAIT) {
            Err(Errno::EAGAIN) => Ok(()),
            // More faults than the socket has room for; the first are still there.
            Ok(_) | Err(Errno::ENOBUFS) => {
                let first = self.receive(MsgFlags::MSG_DONTWAIT, &mut |_| ()).map(drop);
                while recv(self.fd.as_raw_fd(), &mut buffer, MsgFlags::MSG_DONTWAIT).is_ok() {}
                first
            }
            Err(errno) => Err(errno),
        }
    }

    fn send(&self, messages: &[Message], flags: u16) -> nix::Result<()> {
        self.sequence.set(self.sequence.get().wrapping_add(1));
        let bytes: Vec<u8> = messages.iter().flat_map(|it| it.frame(flags, self.sequence.get())).collect();
        if bytes.len() > DATAGRAM {
            // Where this is not allowed, the send says whether it was needed.
            let _ = setsockopt(&self.fd, sockopt::SndBufForce, &(bytes.len() * 2));
        }
        send(self.fd.as_raw_fd(), &bytes, MsgFlags::empty()).map(drop)
    }

    /// Reads to the end of the answer. False where the kernel marks it as inconsistent.
    fn receive(&self, how: MsgFlags, each: &mut dyn FnMut(&[u8])) -> nix::Result<bool> {
        let mut buffer = vec![0; DATAGRAM];
        let mut consistent = true;
        loop {
            let length = match recv(self.fd.as_raw_fd(), &mut buffer, how | MsgFlags::MSG_TRUNC) {
                Err(Errno::EINTR) => continue,
                other => other?,
            };
            let datagram = buffer.get(..length).ok_or(Errno::EMSGSIZE)?;
            let progress = read_answer(datagram, self.sequence.get(), each)?;
            consistent &= progress.is_consistent;
            if progress.is_complete {
                return Ok(consistent);
            }
        }
    }
}

/// What one datagram has shown of an answer.
pub struct Progress {
    pub is_complete: bool,
    pub is_consistent: bool,
}

/// Hands over the body of each message that answers the request of this number. The kernel's refusal is the error.
pub fn read_answer(mut rest: &[u8], sequence: u32, each: &mut dyn FnMut(&[u8])) -> nix::Result<Progress> {
    let mut is_consistent = true;
    while let Some([l0, l1, l2, l3, k0, k1, f0, f1, s0, s1, s2, s3]) = at(rest, 0) {
        let length = u32::from_ne_bytes([l0, l1, l2, l3]) as usize;
        let body = rest.get(HEADER..length).ok_or(Errno::EBADMSG)?;
        rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
        if u32::from_ne_bytes([s0, s1, s2, s3]) != sequence {
            continue;
        }
        is_consistent &= u16::from_ne_bytes([f0, f1]) & DUMP_INTERRUPTED == 0;
        match (u16::from_ne_bytes([k0, k1]), at(body, 0).map_or(0, i32::from_ne_bytes)) {
            (ERROR | DONE, 0..) => return Ok(Progress { is_complete: true, is_consistent }),
            (ERROR | DONE, code) => return Err(Errno::from_raw(code.saturating_neg())),
            _ => each(body),
        }
    }
    Ok(Progress { is_complete: false, is_consistent })
}

/// Takes one error to mean that the kernel is already as wanted.
pub fn unless(harmless: Errno, outcome: nix::Result<()>) -> nix::Result<()> {
    outcome.or_else(|errno| if errno == harmless { Ok(()) } else { Err(errno) })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn attributes_read_back_and_one_that_is_cut_short_is_absent() {
        let Body(bytes) = Body::default().text(3, "eth0").nest(18, Body::default().number(1, 7));
        let read = |length: usize| {
            let all = Attributes::after(0, &bytes[..length]);
            (all.text(3), all.nested(18).number(1))
        };
        assert_eq!(read(bytes.len()), (Some("eth0".into()), Some(7)));
        for length in 0..bytes.len() {
            assert_eq!(read(length), ((length >= 9).then(|| "eth0".into()), None), "{length}");
        }
        assert_eq!(Attributes::after(0, &[0; 8]).count(), 0);
    }
}
