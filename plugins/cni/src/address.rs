//! Honours reservations around ADD and DEL.
//!
//! host-local gives a pod the address that it asks for only if that has no lease, so for a moment the address is
//! free. Pods that ask for theirs and pods that take any therefore pass through host-local at different times.

use std::net::IpAddr;
use std::path::Path;
use std::time::Duration;

use holdfast_sys::file::make_folder;

use crate::chain::{Attachment, Chain, Halted};
use crate::error::{Error, TRY_LATER};
use crate::lease::{self, Leases, Owner};
use crate::lock::{self, Held, Mode};
use crate::record::{Found, Key, Records};
use crate::reservation::{Address, Reservation, Reservations};
use crate::result::Attached;

/// The capability through which addresses are asked for.
const IPS: &str = "ips";
const PATIENCE: Duration = Duration::from_secs(120);

/// What one ADD asks for.
pub struct Wish<'a> {
    state_dir: &'a Path,
    chain: &'a Chain,
    attachment: &'a Attachment,
    own: Option<Reservation>,
    /// Those of its own that have not been refused.
    addresses: Vec<Address>,
}

impl<'a> Wish<'a> {
    pub fn new(state_dir: &'a Path, chain: &'a Chain, attachment: &'a Attachment) -> Self {
        let network = &chain.network;
        let own = attachment.pod().and_then(|pod| Reservations(state_dir).read(pod).ok()?);
        let own = own.filter(|it| it.network == network.name && it.sandbox.ifname == attachment.key.ifname);
        // Other IPAM plugins have other uses for `ips`, so they must declare it.
        let can_ask = |it: &&Reservation| {
            (it.leases.is_some() && it.leases == lease::folder_of(network))
                || network.plugins.iter().any(|plugin| plugin.capabilities().any(|name| name == IPS))
        };
        let asked = own.as_ref().filter(can_ask).filter(|_| !attachment.capability_args.contains_key(IPS));
        let addresses = asked.map(|it| it.addresses.clone()).unwrap_or_default();
        Wish { state_dir, chain, attachment, own, addresses }
    }

    /// The chain and the attachment with which ADD asks.
    pub fn request(&self) -> (Chain, Attachment) {
        let mut chain = self.chain.clone();
        let mut attachment = self.attachment.clone();
        if !self.addresses.is_empty() {
            let text = |it: &Address| it.prefix.map_or(it.ip.to_string(), |prefix| format!("{}/{prefix}", it.ip));
            attachment.capability_args.insert(IPS.into(), self.addresses.iter().map(text).collect());
            let index = chain.network.addressing();
            if let Some(plugin) = chain.network.plugins.get_mut(index).filter(|_| self.is_host_local()) {
                plugin.declare(IPS);
            }
        }
        (chain, attachment)
    }

    fn is_host_local(&self) -> bool {
        self.own.as_ref().is_some_and(|it| it.leases.is_some() && it.leases == lease::folder_of(&self.chain.network))
    }

    /// Readies host-local's folder, where there is one. What it returns is held until host-local has run.
    pub fn clear_the_way(&self) -> Result<Option<Held>, Error> {
        let Some(folder) = lease::folder_of(&self.chain.network) else { return Ok(None) };
        let reservations = Reservations(self.state_dir);
        if !folder.is_dir() && reservations.within(&folder)?.is_empty() {
            return Ok(None);
        }
        let own = self.own.as_ref().filter(|_| !self.addresses.is_empty());
        let passage = self.pass(if own.is_some() { ["asking", "taking"] } else { ["taking", "asking"] })?;
        let leases = Leases::lock(&folder)?;
        let all = reservations.repair(&folder, &leases)?;
        if let Some(own) = own {
            let left = self.addresses.iter().filter(|it| self.may_take(own, leases.owner(it.ip)));
            left.into_iter().try_for_each(|it| leases.free(it.ip))?;
        } else {
            let reserved = all.iter().flat_map(|it| it.ips().map(|ip| (ip, &it.pod)));
            reserved
                .filter(|(ip, _)| leases.owner(*ip) == Owner::Free)
                .try_for_each(|(ip, pod)| leases.hold(ip, pod))?;
        }
        Ok(Some(passage))
    }

    /// Joins the ADDs of one kind, once those of the other have passed. Later ones queue at the door.
    fn pass(&self, [own, other]: [&str; 2]) -> Result<Held, Error> {
        let folder = self.state_dir.join("gate");
        make_folder(&folder, 0o700)?;
        let _door = lock::on_file(&folder.join("door"), Mode::Alone, PATIENCE)?;
        drop(lock::on_file(&folder.join(other), Mode::Alone, PATIENCE)?);
        Ok(lock::on_file(&folder.join(own), Mode::Shared, PATIENCE)?)
    }

    /// A lease is taken over only from the pod itself, or from a sandbox that is known to have ended.
    fn may_take(&self, own: &Reservation, owner: Owner) -> bool {
        match owner {
            Owner::Pod(pod) => pod == own.pod,
            Owner::Sandbox(key) => match Records(self.state_dir).read(&key) {
                Found::Whole(record) => record.has_ended(),
                _ => key == own.sandbox,
            },
            _ => false,
        }
    }

    /// Stops asking for what this failure refuses. False where it is no refusal: a fault that passes must not
    /// cost a pod its address.
    pub fn give_up(&mut self, halted: &Halted) -> bool {
        let message = halted.error.to_string();
        let is_refusal = match self.is_host_local() {
            // It has no code for this, and each of its three refusals has the word.
            true => halted.started == self.chain.network.addressing() + 1 && message.contains("requested"),
            false => {
                let failed = self.chain.network.plugins.iter().take(halted.started).next_back();
                halted.error.code() != TRY_LATER && failed.is_some_and(|it| it.capabilities().any(|name| name == IPS))
            }
        };
        if !is_refusal || self.addresses.is_empty() {
            return false;
        }
        // One family's range can change without the other's.
        let named: Vec<IpAddr> = message.split([' ', ';', ',', '/', '"']).flat_map(str::parse).collect();
        let any_named = self.addresses.iter().any(|it| named.contains(&it.ip));
        self.addresses.retain(|it| any_named && !named.contains(&it.ip));
        true
    }

    /// Refuses another pod's address, which host-local can give from a range that this pod did not ask in.
    pub fn judge(&self, result: &Attached) -> Result<(), Error> {
        let Some(folder) = lease::folder_of(&self.chain.network) else { return Ok(()) };
        let all = Reservations(self.state_dir).within(&folder)?;
        let mut fresh = result.addresses();
        fresh.retain(|it| !self.own.iter().flat_map(Reservation::ips).any(|ip| ip == it.ip));
        let mut reserved = all.iter().flat_map(|it| it.ips().map(|ip| (ip, &it.pod)));
        match reserved.find(|(ip, _)| fresh.iter().any(|it| it.ip == *ip)) {
            Some((ip, pod)) => Err(Error::new(TRY_LATER, format!("address {ip} is reserved for pod {pod}"))),
            None => Ok(()),
        }
    }
}

/// Turns a sandbox's leases of reserved addresses into placeholders, so that its DEL leaves them taken.
pub fn shield(state_dir: &Path, chain: &Chain, key: &Key) -> std::io::Result<()> {
    let Some(folder) = lease::folder_of(&chain.network).filter(|it| it.is_dir()) else { return Ok(()) };
    let leases = Leases::lock(&folder)?;
    let owner = Owner::Sandbox(key.clone());
    for reservation in Reservations(state_dir).within(&folder)? {
        reservation
            .ips()
            .filter(|ip| leases.owner(*ip) == owner)
            .try_for_each(|ip| leases.hold(ip, &reservation.pod))?;
    }
    Ok(())
}
