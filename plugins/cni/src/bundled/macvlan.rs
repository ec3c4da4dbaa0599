//! `macvlan`: gives a pod an Ethernet address of its own on one of the host's links.

use super::Program;
use super::interface::{self, Ends};
use super::ipam::{self, Ipam};
use super::outcome::{self, Interface, Outcome};
use super::request::Request;
use crate::error::{BAD_CONFIG, Context, Error, OTHER};
use crate::json::Object;
use crate::kernel::link::{Kind, Link, Mac, Settings, Stack};
use crate::kernel::route::MAIN_TABLE;
use crate::record::is_interface_name;

pub const PROGRAM: Program = Program {
    name: "macvlan",
    add,
    check,
    del,
    read: |it| Config::read(it).map(drop),
    calls_ipam: true,
    gc: |it, _| ipam::forward(it),
};

const MODES: [(&str, u32); 4] = [("private", 1), ("vepa", 2), ("bridge", 4), ("passthru", 8)];

struct Config {
    master: Option<String>,
    master_is_in_pod: bool,
    mode: u32,
    mtu: Option<u32>,
    mac: Option<Mac>,
    broadcast_queue: Option<u32>,
    dns: Option<Object>,
}

impl Config {
    fn read(request: &Request) -> Result<Config, Error> {
        let mut top = request.fields();
        let named: String = top.parsed("mode")?.unwrap_or("bridge".into());
        let unknown = || top.bad("mode", format!("{named:?} is not bridge, private, vepa or passthru"));
        let (_, mode) = MODES.into_iter().find(|(name, _)| *name == named).ok_or_else(unknown)?;
        let config = Config {
            master: top.parsed("master")?,
            master_is_in_pod: top.or_default("linkInContainer")?,
            mode,
            mtu: top.positive("mtu")?,
            mac: request.runtime_config()?.parsed("mac")?.or(request.mac_argument()?).or(top.parsed("mac")?),
            broadcast_queue: top.positive("bcqueuelen")?,
            dns: outcome::dns(&mut top)?,
        };
        if let Some(name) = config.master.as_ref().filter(|name| !is_interface_name(name)) {
            return Err(top.bad("master", format!("{name:?} is not an interface name")));
        }
        Ipam::named_in(request)?;
        top.skip(&["ipam"]);
        top.finish();
        Ok(config)
    }

    /// The named link, or that of the default route.
    fn master(&self, stack: &Stack) -> Result<Link, Error> {
        if let Some(name) = &self.master {
            return stack.link(name).map_err(|error| error.within("master"));
        }
        let routes = stack.routes()?.into_iter();
        let index = routes.filter(|(it, _)| it.dst.prefix_len() == 0 && it.table() == MAIN_TABLE).find_map(|it| it.1);
        let link = index.map_or(Ok(None), |index| stack.numbered(index))?;
        link.ok_or_else(|| Error::new(OTHER, "master: not given, and there is no default route to take it from"))
    }
}

fn add(request: &Request) -> Result<Outcome, Error> {
    let config = Config::read(request)?;
    let ends = Ends::vacant(request)?;
    let stack = if config.master_is_in_pod { &ends.pod } else { &ends.host };
    let master = config.master(stack)?;
    if let Some(mtu) = config.mtu.filter(|&mtu| mtu > master.mtu) {
        return Err(Error::new(BAD_CONFIG, format!("mtu: {mtu} is above the {} of {}", master.mtu, master.name)));
    }
    let kind = Kind::Macvlan { master: master.index, mode: config.mode, broadcast_queue: config.broadcast_queue };
    let settings =
        Settings { mtu: config.mtu, mac: config.mac, namespace: Some(&ends.namespace), ..Default::default() };
    // Older kernels look for the name among the host's links too, so the link gets it once it is in the pod.
    let draft = format!("mv{}", Mac::random().to_string().replace(':', ""));
    stack.create(&draft, kind, settings).context(format_args!("making a macvlan on {}", master.name))?;
    let renamed = ends.pod.link(&draft).and_then(|link| ends.pod.rename(&link, ends.ifname));
    renamed.map_err(|error| error.undone(ends.pod.remove(&draft, "macvlan")))?;

    ipam::with_addresses(request, detach, |mut outcome| {
        let link = ends.pod.link(ends.ifname)?;
        if !outcome.ips.is_empty() {
            ends.prefer(&[("ipv4", "arp_notify", "1"), ("ipv6", "ndisc_notify", "1")])?;
        }
        ends.address(&link, &outcome, 0)?;
        ends.route(&link, &outcome)?;
        outcome.attach(vec![Interface::of(&link, request.call.netns)]);
        Ok(Outcome { dns: config.dns.clone().or(outcome.dns), ..outcome })
    })
}

fn detach(request: &Request) -> Result<(), Error> {
    interface::remove(request, "macvlan")
}

fn check(request: &Request) -> Result<(), Error> {
    let config = Config::read(request)?;
    let previous = request.previous()?;
    let ends = Ends::open(request)?;
    ipam::forward(request)?;
    match ends.check("macvlan", &previous)?.macvlan_mode == Some(config.mode) {
        true => Ok(()),
        false => Err(Error::new(OTHER, format!("{} is in another mode", ends.ifname))),
    }
}

/// The IPAM plugin goes first, since `dhcp` gives its lease back through the interface.
fn del(request: &Request) -> Result<(), Error> {
    Error::gather([ipam::forward(request), detach(request)])
}
