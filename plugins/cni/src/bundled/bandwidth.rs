//! `bandwidth`: limits a pod's traffic at the host's end of its veth pair.
//!
//! Only what a link sends can be queued, so what the pod sends is passed through a device of its own.

use super::Program;
use super::fields::Fields;
use super::interface::Ends;
use super::outcome::{Interface, Outcome};
use super::request::Request;
use crate::error::{Context, Error, OTHER};
use crate::kernel::link::{Kind, Link, Mac, Settings, Stack};
use crate::kernel::namespace::Namespace;
use crate::kernel::traffic::Bucket;
use crate::record::Key;

pub const PROGRAM: Program =
    Program { name: "bandwidth", add, check, del, read: |it| Limits::of(it).map(drop), calls_ipam: false, gc };

/// Beyond its burst, a queue holds what it sends in 25 ms.
const QUEUES_A_SECOND: u64 = 40;
/// What containerd gives as the burst of every pod. Taken at its word, it would let 512 MiB pass at any speed.
const UNSTATED_BURST: u64 = u32::MAX as u64;
/// In bits: room for the largest packet.
const LEAST_BURST: u64 = 8 << 16;

#[derive(Default, PartialEq)]
struct Limits {
    ingress: Option<Bucket>,
    egress: Option<Bucket>,
}

impl Limits {
    /// Limits in the file come before the pod's own.
    fn of(request: &Request) -> Result<Limits, Error> {
        let fixed = Limits::read(request.fields())?;
        let limits =
            if fixed.is_some() { fixed } else { Limits::read(request.runtime_config()?.section("bandwidth")?)? };
        Ok(limits.unwrap_or_default())
    }

    /// None where no field is given, which is not the same as a zero for "no limit".
    fn read(mut fields: Fields) -> Result<Option<Limits>, Error> {
        let mut is_given = false;
        let mut direction = |rate_name, burst_name| {
            let rate = fields.optional::<u64>(rate_name)?;
            let burst = fields.optional::<u64>(burst_name)?;
            is_given |= rate.or(burst).is_some();
            let rate = rate.unwrap_or(0);
            let burst = burst.unwrap_or(0);
            let burst = if burst == UNSTATED_BURST { (rate / 10).clamp(LEAST_BURST, burst) } else { burst };
            match (rate / 8, u32::try_from(burst / 8)) {
                _ if rate == 0 && burst == 0 => Ok(None),
                (0, _) => Err(fields.bad(rate_name, format!("must be at least 8 where {burst_name} is set"))),
                (_, Ok(0)) => Err(fields.bad(burst_name, format!("must be at least 8 where {rate_name} is set"))),
                (_, Err(_)) => Err(fields.bad(burst_name, "must be below 4 GiB")),
                (rate, Ok(burst)) => {
                    let limit = u32::try_from(rate / QUEUES_A_SECOND + u64::from(burst)).unwrap_or(u32::MAX);
                    Ok(Some(Bucket { rate, burst, limit }))
                }
            }
        };
        let ingress = direction("ingressRate", "ingressBurst")?;
        let egress = direction("egressRate", "egressBurst")?;
        fields.finish();
        Ok(is_given.then_some(Limits { ingress, egress }))
    }
}

/// It names no interface, so a sandbox has one device in a network.
fn device_name(request: &Request, container_id: &str) -> String {
    request.reference_name(container_id, "bwp", 15)
}

fn add(request: &Request) -> Result<Outcome, Error> {
    let limits = Limits::of(request)?;
    let mut previous = request.previous()?;
    if limits == Limits::default() {
        return Ok(previous);
    }
    let ends = Ends::open(request)?;
    let host = &ends.host;
    let peer = ends.peer()?;
    if let Some(bucket) = limits.ingress {
        host.limit(&peer, bucket)?;
    }
    if let Some(bucket) = limits.egress {
        let name = device_name(request, request.call.container_id);
        let label = request.label()?;
        let settings = Settings { mtu: Some(peer.mtu), mac: Some(Mac::random()), ..Settings::up() };
        host.create(&name, Kind::Ifb, settings).context(format_args!("making the ifb device {name}"))?;
        let device = host.link(&name)?;
        host.set(&device, Settings { alias: Some(&label), ..Settings::default() })?;
        host.limit(&device, bucket)?;
        host.divert(&peer, &device)?;
        previous.interfaces.push(Interface::of(&device, ""));
    }
    Ok(previous)
}

fn check(request: &Request) -> Result<(), Error> {
    let limits = Limits::of(request)?;
    if limits == Limits::default() {
        return Ok(());
    }
    let ends = Ends::open(request)?;
    let host = &ends.host;
    let peer = ends.peer()?;
    let lost = |direction| Err(Error::new(OTHER, format!("{} lacks the pod's {direction} limit", peer.name)));
    if let Some(bucket) = limits.ingress
        && !host.is_limited(&peer, bucket)?
    {
        return lost("ingress");
    }
    if let Some(bucket) = limits.egress {
        let device = host.link(&device_name(request, request.call.container_id))?;
        if !host.is_limited(&device, bucket)? || !host.is_diverted(&peer, &device)? {
            return lost("egress");
        }
    }
    Ok(())
}

/// The queues of the veth go with it.
fn del(request: &Request) -> Result<(), Error> {
    let host = Stack::here()?;
    let Some(device) = host.find(&device_name(request, request.call.container_id))? else { return Ok(()) };
    let is_own = match &*device.alias {
        "" => !serves_another(request, &device)?,
        label => label == request.label()?,
    };
    if is_own { host.remove(&device.name, "ifb") } else { Ok(()) }
}

/// The reference's device has no label, so it is known by the link that is diverted through it.
fn serves_another(request: &Request, device: &Link) -> Result<bool, Error> {
    if Namespace::if_present(request.call.netns)?.is_none() {
        return Ok(false);
    }
    let ends = Ends::open(request)?;
    let others = ends.pod.links()?.into_iter().filter(|it| it.kind == "veth" && it.name != ends.ifname);
    for index in others.filter_map(|it| it.parent) {
        if ends.host.numbered(index)?.map_or(Ok(false), |peer| ends.host.is_diverted(&peer, device))? {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Removes the device of a sandbox that has left the network, whoever made it.
pub fn remove_device(request: &Request, container_id: &str) -> Result<(), Error> {
    Stack::here()?.remove(&device_name(request, container_id), "ifb")
}

fn gc(request: &Request, valid: &[Key]) -> Result<(), Error> {
    let host = Stack::here()?;
    let is_garbage = request.is_garbage(valid);
    Error::gather(host.links()?.iter().filter(|it| is_garbage(&it.alias)).map(|it| host.remove(&it.name, "ifb")))
}
