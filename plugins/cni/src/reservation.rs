//! The addresses that each pod keeps from one sandbox to the next.
//!
//! Only the agent makes and ends a reservation, since only it knows when a pod is gone: the sandboxes of any other
//! client of the runtime reserve nothing. The binary reads them.

use std::fs;
use std::io;
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use holdfast_sys::file::{children, if_present, make_folder, read_bounded, remove_durably, write_durably};
use serde::{Deserialize, Serialize};

use crate::config::{Network, is_identifier};
use crate::error::{BAD_ENVIRONMENT, Error, IO, TRY_LATER, UNDECODABLE, is_damage};
use crate::lease::{self, Leases, Owner};
use crate::record::{Found, Key, POD_INTERFACE, Records};
use crate::select::{Choice, Folder};
use crate::{Layout, built_in, front};

const FORMAT: u32 = 1;
const MAX_BYTES: usize = 64 << 10;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Reservation {
    format: u32,
    pub pod: String,
    /// The last that had the addresses.
    pub sandbox: Key,
    pub network: String,
    /// host-local's folder, where it gave them out.
    pub leases: Option<PathBuf>,
    pub addresses: Vec<Address>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Address {
    pub ip: IpAddr,
    /// Unknown for a sandbox that was adopted.
    pub prefix: Option<u8>,
}

impl Reservation {
    pub fn ips(&self) -> impl Iterator<Item = IpAddr> {
        self.addresses.iter().map(|address| address.ip)
    }
}

/// What [`keep`] found that an operator should hear of.
#[derive(Clone, Debug, PartialEq)]
pub enum Kept {
    /// The pod has every address that it had, if it had any.
    Quietly,
    /// host-local no longer gives these out, or the network is another.
    Lost(Vec<IpAddr>),
    /// The IPAM plugin of this network gave other addresses, and holdfast has no hold on it.
    NotHonoured { network: String },
    /// The earlier reservation could not be read, for this reason.
    Rebuilt(String),
}

/// The reservations under one state folder.
#[derive(Clone, Copy)]
pub struct Reservations<'a>(pub &'a Path);

impl Reservations<'_> {
    pub fn read(&self, pod: &str) -> Result<Option<Reservation>, Error> {
        let path = self.path(pod)?;
        let found = if_present(read_bounded(&path, MAX_BYTES));
        let typed = |error| if is_damage(&error) { Error::new(UNDECODABLE, error) } else { error.into() };
        let Some(bytes) = found.map_err(typed)? else { return Ok(None) };
        let read = serde_json::from_slice(&bytes).map_err(Error::from).and_then(|it: Reservation| {
            let is_sound = it.format == FORMAT && it.pod == pod;
            is_sound.then_some(it).ok_or_else(|| Error::new(UNDECODABLE, "is in another format, or another pod's"))
        });
        read.map(Some).map_err(|error| error.within(path.display()))
    }

    /// Those whose addresses came from this folder of leases. A damaged one holds nothing.
    pub fn within(&self, folder: &Path) -> io::Result<Vec<Reservation>> {
        let mut all = Vec::new();
        for pod in reserved_pods(self.0)? {
            match self.read(&pod) {
                // Its address must not go to another pod meanwhile.
                Err(error) if error.code() == IO => return Err(io::Error::other(error)),
                found => all.extend(found.ok().flatten().filter(|it| it.leases.as_deref() == Some(folder))),
            }
        }
        Ok(all)
    }

    /// Frees ownerless leases and the placeholders of pods that are gone. Returns the reservations of the folder.
    pub fn repair(&self, folder: &Path, leases: &Leases) -> io::Result<Vec<Reservation>> {
        let reservations = self.within(folder)?;
        for address in leases.addresses()? {
            let mut holders = reservations.iter().filter(|it| it.ips().any(|ip| ip == address)).map(|it| &it.pod);
            match leases.owner(address) {
                Owner::Pod(pod) if holders.clone().any(|holder| *holder == pod) => {}
                Owner::Nobody | Owner::Pod(_) => match holders.next() {
                    Some(pod) => leases.hold(address, pod)?,
                    None => leases.free(address)?,
                },
                _ => {}
            }
        }
        Ok(reservations)
    }

    pub fn repair_if_present(&self, folder: Option<&Path>) -> Result<(), Error> {
        if let Some(folder) = folder.filter(|folder| folder.is_dir()) {
            self.repair(folder, &Leases::lock(folder)?)?;
        }
        Ok(())
    }

    fn path(&self, pod: &str) -> Result<PathBuf, Error> {
        let bad = || Error::new(BAD_ENVIRONMENT, format!("{pod:?} is not a pod's UID"));
        is_identifier(pod).then(|| self.0.join("addresses").join(pod)).ok_or_else(bad)
    }
}

/// The UIDs of the pods that have a reservation.
pub fn reserved_pods(state_dir: &Path) -> io::Result<Vec<String>> {
    let name = |path: &PathBuf| Some(path.file_name()?.to_str().filter(|name| is_identifier(name))?.to_owned());
    Ok(children(&state_dir.join("addresses"))?.iter().filter_map(name).collect())
}

/// Reserves a running sandbox's addresses for its pod, and syncs that. Writes nothing where it is so already.
pub fn reserve(layout: &Layout, pod: &str, sandbox_id: &str, ips: &[IpAddr]) -> Result<Kept, Error> {
    let reservations = Reservations(&layout.state_dir);
    let sandbox = Key::new(sandbox_id, POD_INTERFACE)?;
    let path = reservations.path(pod)?;
    let earlier = reservations.read(pod);
    if let Some(error) = earlier.as_ref().err().filter(|it| it.code() == IO) {
        return Err(error.clone());
    }
    if matches!(&earlier, Ok(Some(it)) if it.sandbox == sandbox && it.ips().eq(ips.iter().copied())) {
        return Ok(Kept::Quietly);
    }
    let (network, given) = match Records(&layout.state_dir).read(&sandbox) {
        Found::Whole(record) => (record.chain.network, record.result.unwrap_or_default().addresses()),
        _ => match selected(layout)? {
            Some(network) => (network, Vec::new()),
            None => return release(&layout.state_dir, pod).map(|()| Kept::Quietly),
        },
    };
    let is_named = network.plugins.iter().any(|plugin| plugin.ipam() == Some(lease::PROGRAM));
    let leases =
        lease::folder_of(&network).filter(|it| is_named || ips.iter().any(|ip| it.join(ip.to_string()).exists()));
    let address = |&ip| given.iter().find(|it| it.ip == ip).copied().unwrap_or(Address { ip, prefix: None });
    let addresses = ips.iter().map(address).collect();
    let now = Reservation { format: FORMAT, pod: pod.into(), sandbox, network: network.name, leases, addresses };

    make_folder(&layout.state_dir.join("addresses"), 0o700)?;
    if earlier.is_err() {
        let _ = fs::rename(&path, layout.state_dir.join("damaged-reservation"));
    }
    write_durably(&path, &serde_json::to_vec(&now)?, 0o600)?;
    let earlier = match earlier {
        Ok(Some(earlier)) => earlier,
        Ok(None) => return Ok(Kept::Quietly),
        Err(damage) => return Ok(Kept::Rebuilt(damage.to_string())),
    };
    let lost: Vec<_> = earlier.ips().filter(|ip| !ips.contains(ip)).collect();
    if !lost.is_empty() || earlier.leases != now.leases {
        // The next ADD repairs what this cannot.
        let _ = reservations.repair_if_present(earlier.leases.as_deref());
    }
    Ok(match now.leases {
        _ if lost.is_empty() => Kept::Quietly,
        Some(_) => Kept::Lost(lost),
        None => Kept::NotHonoured { network: now.network },
    })
}

/// The network of a sandbox that has no record. `None` where the runtime runs it without us.
fn selected(layout: &Layout) -> Result<Option<Network>, Error> {
    let installed = front::installed(&layout.conf_dir).and_then(|it| it.chain).map(|it| it.network);
    if let Some(network) = installed.filter(|it| it.name == built_in::NAME) {
        return Ok(Some(network));
    }
    match Folder::read(&layout.conf_dir)?.choose(layout.network.as_deref()) {
        Choice::Run(config) => Ok(Some(config.network.clone())),
        Choice::Await(reason) => Err(Error::new(TRY_LATER, reason)),
        Choice::StepAside(_) | Choice::Conflict(_) => Ok(None),
    }
}

/// Ends a pod's reservation, if it has one.
pub fn release(state_dir: &Path, pod: &str) -> Result<(), Error> {
    crate::collect::release_ended(state_dir, None, |it| {
        it.attachment.pod() == Some(pod) && (it.has_ended() || it.is_left_by(Some(pod)))
    });
    let reservations = Reservations(state_dir);
    // A read-only folder refuses even to remove what it does not hold.
    let Some(path) = reservations.path(pod).ok().filter(|path| path.symlink_metadata().is_ok()) else { return Ok(()) };
    let folder = reservations.read(pod).ok().flatten().and_then(|it| it.leases);
    remove_durably(&path)?;
    reservations.repair_if_present(folder.as_deref())
}
