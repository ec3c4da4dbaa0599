//! `loopback`: brings up a pod's `lo`, whatever interface the runtime names.

use super::Program;
use super::outcome::{Interface, Ip, Outcome};
use super::request::Request;
use crate::error::{Error, OTHER};
use crate::kernel::link::{Settings, UP};
use crate::kernel::namespace::Namespace;

pub const PROGRAM: Program = Program { name: "loopback", add, check, del, read, calls_ipam: false, gc: |_, _| Ok(()) };

fn read(request: &Request) -> Result<(), Error> {
    request.fields().finish();
    Ok(())
}

fn add(request: &Request) -> Result<Outcome, Error> {
    let previous = request.previous_if_any()?;
    let pod = request.namespace()?.stack()?;
    let link = pod.link("lo")?;
    pod.set(&link, Settings::up())?;
    let own = pod.addresses_of(&link)?.into_iter().filter(|it| it.net.addr().is_loopback());
    let ips = own.map(|it| Ip { address: it.net, gateway: None, interface: Some(0) }).collect();
    let interfaces = vec![Interface::of(&link, request.call.netns)];
    Ok(previous.unwrap_or(Outcome { interfaces, ips, ..Outcome::default() }))
}

fn check(request: &Request) -> Result<(), Error> {
    match request.namespace()?.stack()?.link("lo")?.flags & UP {
        0 => Err(Error::new(OTHER, "lo is down")),
        _ => Ok(()),
    }
}

fn del(request: &Request) -> Result<(), Error> {
    let Some(namespace) = Namespace::if_present(request.call.netns)? else { return Ok(()) };
    let pod = namespace.stack()?;
    pod.set(&pod.link("lo")?, Settings { lower: UP, ..Settings::default() })
}
