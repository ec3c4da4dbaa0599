//! Network interfaces. The numbers are those of `linux/if_link.h`.

use std::fmt;
use std::hash::{BuildHasher, RandomState};
use std::os::fd::AsRawFd;
use std::str::FromStr;

use nix::errno::Errno;
use nix::libc::{RTM_DELLINK, RTM_GETLINK, RTM_NEWLINK, RTM_SETLINK};
use nix::sys::socket::SockProtocol;

use super::namespace::Namespace;
use super::netlink::{Attributes, Body, CREATE, EXCLUSIVE, Socket, at, unless};
use crate::error::{Context, Error, OTHER};

pub const UP: u32 = 0x1;
pub const PROMISCUOUS: u32 = 0x100;
pub const ALL_MULTICAST: u32 = 0x200;

const ADDRESS: u16 = 1;
const NAME: u16 = 3;
const MTU: u16 = 4;
const PARENT: u16 = 5;
const MASTER: u16 = 10;
const QUEUE_LENGTH: u16 = 13;
const STATE: u16 = 16;
const INFO: u16 = 18;
const ALIAS: u16 = 20;
const NAMESPACE: u16 = 28;
const INFO_KIND: u16 = 1;
const INFO_DATA: u16 = 2;
const INFO_PORT_DATA: u16 = 5;
const VETH_PEER: u16 = 1;
const MACVLAN_MODE: u16 = 1;
const MACVLAN_BROADCAST_QUEUE: u16 = 7;
const BRIDGE_VLAN_FILTERING: u16 = 7;
const PORT_HAIRPIN: u16 = 4;
const PORT_ISOLATED: u16 = 33;
const STATE_UP: u8 = 6;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Mac(pub [u8; 6]);

impl Mac {
    /// Unicast, and locally administered.
    pub fn random() -> Mac {
        let [a, b, c, d, e, f, ..] = RandomState::new().hash_one(0).to_ne_bytes();
        Mac([a & 0xfc | 2, b, c, d, e, f])
    }
}

impl FromStr for Mac {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Mac, Self::Err> {
        let (groups, width) = if text.contains('.') { (3, 4) } else { (6, 2) };
        let parts: Vec<_> = text.split([':', '-', '.']).collect();
        let fits = |part: &&str| part.len() == width && part.bytes().all(|it| it.is_ascii_hexdigit());
        let number = u64::from_str_radix(&parts.concat(), 16).ok();
        let number = number.filter(|_| parts.len() == groups && parts.iter().all(fits));
        let [_, _, octets @ ..] = number.ok_or("not an Ethernet address")?.to_be_bytes();
        Ok(Mac(octets))
    }
}

impl fmt::Display for Mac {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.map(|octet| format!("{octet:02x}")).join(":"))
    }
}

#[derive(Clone, Debug)]
pub struct Link {
    pub index: u32,
    pub name: String,
    pub kind: String,
    pub alias: String,
    pub flags: u32,
    pub mac: Option<Mac>,
    pub mtu: u32,
    pub queue_length: u32,
    pub master: Option<u32>,
    /// A veth's peer, or a macvlan's master, by its index in its own namespace.
    pub parent: Option<u32>,
    pub macvlan_mode: Option<u32>,
    pub filters_vlans: bool,
    pub carries_traffic: bool,
}

impl Link {
    fn read(body: &[u8]) -> Option<Link> {
        let all = Attributes::after(16, body);
        let kind = all.nested(INFO).text(INFO_KIND).unwrap_or_default();
        Some(Link {
            index: u32::from_ne_bytes(at(body, 4)?),
            flags: u32::from_ne_bytes(at(body, 8)?),
            name: all.text(NAME)?,
            alias: all.text(ALIAS).unwrap_or_default(),
            mac: all.array(ADDRESS).map(Mac),
            mtu: all.number(MTU)?,
            queue_length: all.number(QUEUE_LENGTH)?,
            master: all.number(MASTER),
            parent: all.number(PARENT),
            macvlan_mode: all.nested(INFO).nested(INFO_DATA).number(MACVLAN_MODE).filter(|_| kind == "macvlan"),
            filters_vlans: kind == "bridge"
                && all.nested(INFO).nested(INFO_DATA).array(BRIDGE_VLAN_FILTERING) == Some([1]),
            carries_traffic: all.array(STATE) == Some([STATE_UP]),
            kind,
        })
    }
}

/// What to set on a link. The rest stays, or takes the kernel's default.
#[derive(Clone, Copy, Default)]
pub struct Settings<'a> {
    pub raise: u32,
    pub lower: u32,
    pub mac: Option<Mac>,
    pub mtu: Option<u32>,
    pub queue_length: Option<u32>,
    pub master: Option<u32>,
    pub alias: Option<&'a str>,
    pub namespace: Option<&'a Namespace>,
}

impl Settings<'_> {
    pub fn up() -> Self {
        Settings { raise: UP, ..Settings::default() }
    }

    fn body(&self, index: u32) -> Body {
        let changed = self.raise | self.lower;
        Body::after(&[&[0; 4], &index.to_ne_bytes(), &self.raise.to_ne_bytes(), &changed.to_ne_bytes()])
            .with(self.mac, |body, mac| body.bytes(ADDRESS, &mac.0))
            .with(self.mtu, |body, mtu| body.number(MTU, mtu))
            .with(self.queue_length, |body, length| body.number(QUEUE_LENGTH, length))
            .with(self.master, |body, master| body.number(MASTER, master))
            .with(self.alias, |body, alias| body.bytes(ALIAS, alias.as_bytes()))
            .with(self.namespace, |body, it| body.number(NAMESPACE, it.file().as_raw_fd() as u32))
    }
}

pub enum Kind<'a> {
    Bridge { filters_vlans: bool },
    Ifb,
    Veth { peer: &'a str, settings: Settings<'a> },
    Macvlan { master: u32, mode: u32, broadcast_queue: Option<u32> },
}

/// The links, addresses, routes and queues of one namespace.
pub struct Stack(pub(super) Socket);

impl Stack {
    /// That of the calling thread.
    pub fn here() -> Result<Stack, Error> {
        Socket::open(SockProtocol::NetlinkRoute).map(Stack).context("opening a routing socket")
    }

    pub fn find(&self, name: &str) -> Result<Option<Link>, Error> {
        self.look_up(Settings::default().body(0).text(NAME, name)).context(format_args!("interface {name}"))
    }

    pub fn link(&self, name: &str) -> Result<Link, Error> {
        self.find(name)?.ok_or_else(|| Error::new(OTHER, format!("there is no interface {name}")))
    }

    pub fn numbered(&self, index: u32) -> Result<Option<Link>, Error> {
        self.look_up(Settings::default().body(index)).context(format_args!("interface number {index}"))
    }

    fn look_up(&self, question: Body) -> nix::Result<Option<Link>> {
        match self.0.get(RTM_GETLINK, question) {
            Err(Errno::ENODEV) => Ok(None),
            answer => Link::read(&answer?).map(Some).ok_or(Errno::EBADMSG),
        }
    }

    pub fn links(&self) -> Result<Vec<Link>, Error> {
        self.0.dump(RTM_GETLINK, Settings::default().body(0), Link::read).context("listing interfaces")
    }

    pub fn create(&self, name: &str, kind: Kind, settings: Settings) -> nix::Result<()> {
        let body = settings.body(0).text(NAME, name);
        let none = Body::default();
        let (body, kind, data) = match kind {
            Kind::Bridge { filters_vlans } => {
                (body, "bridge", filters_vlans.then(|| none.bytes(BRIDGE_VLAN_FILTERING, &[1])))
            }
            Kind::Ifb => (body, "ifb", None),
            Kind::Veth { peer, settings } => {
                (body, "veth", Some(none.nest(VETH_PEER, settings.body(0).text(NAME, peer))))
            }
            Kind::Macvlan { master, mode, broadcast_queue } => {
                let data = none.number(MACVLAN_MODE, mode);
                let data = data.with(broadcast_queue, |data, length| data.number(MACVLAN_BROADCAST_QUEUE, length));
                (body.number(PARENT, master), "macvlan", Some(data))
            }
        };
        let info = Body::default().text(INFO_KIND, kind).with(data, |info, data| info.nest(INFO_DATA, data));
        self.0.change(RTM_NEWLINK, CREATE | EXCLUSIVE, body.nest(INFO, info))
    }

    pub fn set(&self, link: &Link, settings: Settings) -> Result<(), Error> {
        self.0.change(RTM_SETLINK, 0, settings.body(link.index)).context(format_args!("changing {}", link.name))
    }

    pub fn rename(&self, link: &Link, name: &str) -> Result<(), Error> {
        let body = Settings::default().body(link.index).text(NAME, name);
        self.0.change(RTM_SETLINK, 0, body).context(format_args!("naming the interface {name}"))
    }

    /// Turns on those that are true, and leaves the other as it is.
    pub fn set_bridge_port(&self, link: &Link, hairpin: bool, isolated: bool) -> Result<(), Error> {
        let on = |port: Body, option| port.bytes(option, &[1]);
        let port =
            Body::default().with(hairpin.then_some(PORT_HAIRPIN), on).with(isolated.then_some(PORT_ISOLATED), on);
        let body = Settings::default().body(link.index).nest(INFO, Body::default().nest(INFO_PORT_DATA, port));
        self.0.change(RTM_NEWLINK, 0, body).context(format_args!("changing bridge port {}", link.name))
    }

    /// Removes the link of this name, if there is one and it is of this kind.
    pub fn remove(&self, name: &str, kind: &str) -> Result<(), Error> {
        let Some(link) = self.find(name)?.filter(|link| link.kind == kind) else { return Ok(()) };
        let outcome = self.0.change(RTM_DELLINK, 0, Settings::default().body(link.index));
        unless(Errno::ENODEV, outcome).context(format_args!("removing {name}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_ethernet_address_is_read_in_each_of_its_notations() {
        for text in ["02:00:5e:10:00:0a", "02-00-5E-10-00-0A", "0200.5e10.000a"] {
            assert_eq!(text.parse::<Mac>().unwrap().to_string(), "02:00:5e:10:00:0a");
        }
        for text in ["", "02:00:5e:10:00", "2:0:5e:10:0:a", "+2:00:5e:10:00:0a", "02:00:5e:10:00:0a:00", "é:00"] {
            assert!(text.parse::<Mac>().is_err(), "{text}");
        }
    }
}
