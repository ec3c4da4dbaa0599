//! The VLANs that `bridge` puts a pod in, and the host's way into one of them.

use std::collections::BTreeSet;

use nix::errno::Errno;

use super::fields::Fields;
use super::interface::wait;
use super::request::digest;
use crate::error::{Context, Error, OTHER};
use crate::kernel::link::{Kind, Link, Mac, Settings, Stack, UP};
use crate::kernel::namespace::set_sysctl;
use crate::kernel::netlink::unless;
use crate::kernel::vlan::{IDS, Membership};

/// The native VLAN of a trunk that names none.
const DEFAULT: u16 = 1;

pub struct Vlans {
    own: Option<u16>,
    trunk: BTreeSet<u16>,
    keeps_default: bool,
}

fn id(fields: &mut Fields, name: &str, lowest: u16) -> Result<Option<u16>, Error> {
    match fields.optional(name)? {
        Some(id) if !(lowest..=*IDS.end()).contains(&id) => {
            Err(fields.bad(name, format!("{id} is not from {lowest} to {}", IDS.end())))
        }
        given => Ok(given),
    }
}

impl Vlans {
    pub fn read(top: &mut Fields) -> Result<Vlans, Error> {
        let mut trunk = BTreeSet::new();
        for mut entry in top.sections("vlanTrunk")? {
            trunk.extend(id(&mut entry, "id", 1)?);
            match (id(&mut entry, "minID", 1)?, id(&mut entry, "maxID", 1)?) {
                (Some(least), Some(most)) if least <= most => trunk.extend(least..=most),
                (None, None) => {}
                _ => return Err(entry.bad("minID", "must come with a maxID that is no lower")),
            }
            entry.finish();
        }
        let own = id(top, "vlan", 0)?.filter(|&id| id != 0);
        Ok(Vlans { own, trunk, keeps_default: top.or_default("preserveDefaultVlan")? })
    }

    pub fn are_used(&self) -> bool {
        self.own.is_some() || !self.trunk.is_empty()
    }

    pub fn gateway_name(&self, bridge: &str) -> Option<String> {
        self.own.map(|id| format!("{bridge}.{id}"))
    }

    fn membership(&self) -> Membership {
        let native = self.own.unwrap_or(DEFAULT);
        Membership { native: Some(native), all: self.trunk.iter().copied().chain([native]).collect() }
    }

    /// Never takes a port out of a VLAN that it is to be in, so two can do this to a gateway at once.
    pub fn admit(&self, host: &Stack, port: &Link) -> Result<(), Error> {
        if !self.are_used() {
            return Ok(());
        }
        let wanted = self.membership();
        host.join_vlans(port, &wanted)?;
        if self.keeps_default { Ok(()) } else { host.leave_vlans_but(port, &wanted.all) }
    }

    pub fn check(&self, host: &Stack, bridge: &Link, port: &Link) -> Result<(), Error> {
        if !self.are_used() {
            return Ok(());
        }
        let wanted = self.membership();
        let found = host.vlans_of(port)?;
        match bridge.filters_vlans && found.native == wanted.native && found.all.is_superset(&wanted.all) {
            true => Ok(()),
            false => Err(Error::new(OTHER, format!("{} is not in the pod's VLANs", port.name))),
        }
    }
}

/// The host's end of a veth pair whose other end is a port in the pod's own VLAN, if it has one. The pair outlives the
/// pod. It comes up last, so the next ADD finishes one that was left half made.
pub fn ensure_gateway(host: &Stack, bridge: &Link, vlans: &Vlans) -> Result<Option<Link>, Error> {
    let Some(name) = vlans.gateway_name(&bridge.name) else { return Ok(None) };
    let port_name = format!("veth{}", digest(&name, 11));
    let end = || Settings { mtu: Some(bridge.mtu), mac: Some(Mac::random()), ..Settings::default() };
    if host.find(&name)?.is_none() {
        let made = host.create(&name, Kind::Veth { peer: &port_name, settings: end() }, end());
        unless(Errno::EEXIST, made).context(format_args!("making the gateway {name}"))?;
    }
    let gateway = host.link(&name)?;
    // One that someone else made is theirs to connect.
    let Some(port) = host.find(&port_name)? else { return Ok(Some(gateway)) };
    if gateway.flags & UP == 0 || port.master != Some(bridge.index) {
        // A pod must not become the host's router. The setting is missing where there is no IPv6.
        for link in [&name, &port_name] {
            let _ = set_sysctl(&format!("ipv6/conf/{link}/accept_ra"), "0");
        }
        host.set(&port, Settings { master: Some(bridge.index), ..Settings::default() })?;
        Vlans { trunk: BTreeSet::new(), ..*vlans }.admit(host, &port)?;
        [&port, &gateway].into_iter().try_for_each(|link| host.set(link, Settings::up()))?;
    }
    let carries = |name| host.link(name).map(|it| it.carries_traffic);
    wait(&format!("{name} has no carrier"), || Ok(carries(&name)? && carries(&port_name)?))?;
    Ok(Some(gateway))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_trunks_native_vlan_is_the_pods_own_or_the_default() {
        let trunk = json!([{"id": 9}, {"minID": 20, "maxID": 22, "id": 7}]);
        for (own, native, all) in [(0, 1, [1, 7, 9, 20, 21, 22]), (5, 5, [5, 7, 9, 20, 21, 22])] {
            let input = json!({"vlan": own, "vlanTrunk": trunk});
            let vlans = Vlans::read(&mut Fields::top(input.as_object().unwrap())).unwrap();
            assert_eq!(vlans.membership(), Membership { native: Some(native), all: all.into() });
        }
    }
}
