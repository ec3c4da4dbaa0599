//! host-local's lease folder, which ours and the reference one share, changed only under its own lock.
//!
//! A lease is a file named after its address that holds its owner. The reference never syncs one, and gives out
//! any address that has no file. A placeholder is a lease that names a pod, so no sandbox's DEL frees it.

use std::fs::{self, OpenOptions};
use std::io::{self, Write};
use std::net::IpAddr;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use holdfast_sys::file::{At, children, if_present, make_folder, read_bounded, remove_durably, write_durably};

use crate::config::Network;
use crate::lock::{self, Held};
use crate::record::Key;

pub const PROGRAM: &str = "host-local";
pub const DATA_DIR: &str = "/var/lib/cni/networks";
const PLACEHOLDER: &str = "reserved for pod ";
/// How long the lock's holders may change nothing. A queue of them can take any time, since each syncs.
const PATIENCE: Duration = Duration::from_secs(30);

/// Where a network's leases are, if host-local makes them. A plugin that names no IPAM may still call it, as
/// flannel's does.
pub fn folder_of(network: &Network) -> Option<PathBuf> {
    let plugin = network.plugins.get(network.addressing())?;
    let given = plugin.fields().get("ipam").and_then(|ipam| ipam["dataDir"].as_str()).filter(|it| !it.is_empty());
    let folder = Path::new(given.unwrap_or(DATA_DIR)).join(&network.name);
    (plugin.ipam().is_none_or(|kind| kind == PROGRAM) && folder.is_absolute()).then_some(folder)
}

#[derive(Debug, PartialEq)]
pub enum Owner {
    /// There is no lease.
    Free,
    /// The lease was made, and its content never reached the disk.
    Nobody,
    Pod(String),
    Sandbox(Key),
    Unknown,
}

impl Owner {
    fn of(lease: &[u8]) -> Owner {
        let text = String::from_utf8_lossy(lease);
        let text = text.trim_matches(|c: char| c == '\0' || c.is_whitespace());
        match (text.strip_prefix(PLACEHOLDER), text.split_once("\r\n")) {
            _ if text.is_empty() => Owner::Nobody,
            (Some(rest), _) => Owner::Pod(rest.lines().next().unwrap_or_default().into()),
            (None, Some((id, ifname))) => Key::new(id, ifname).map_or(Owner::Unknown, Owner::Sandbox),
            (None, None) => Owner::Unknown,
        }
    }
}

pub struct Leases<'a> {
    folder: &'a Path,
    _held: Held,
}

impl<'a> Leases<'a> {
    pub fn lock(folder: &'a Path) -> io::Result<Self> {
        make_folder(folder, 0o755)?;
        let attempt = || lock::on_file(&folder.join("lock"), lock::Mode::Alone, PATIENCE);
        Ok(Leases { folder, _held: lock::while_changing(|| folder.metadata().ok()?.modified().ok(), attempt)? })
    }

    pub fn addresses(&self) -> io::Result<Vec<IpAddr>> {
        Ok(children(self.folder)?.iter().filter_map(|path| path.file_name()?.to_str()?.parse().ok()).collect())
    }

    pub fn owner(&self, address: IpAddr) -> Owner {
        match if_present(read_bounded(&self.path(address), 4096)) {
            Ok(lease) => lease.map_or(Owner::Free, |lease| Owner::of(&lease)),
            Err(_) => Owner::Unknown,
        }
    }

    /// Writes over a lease in place, which needs no room on a full disk.
    pub fn hold(&self, address: IpAddr, pod: &str) -> io::Result<()> {
        overwrite(&self.path(address), &format!("{PLACEHOLDER}{pod}\n"))
    }

    pub fn free(&self, address: IpAddr) -> io::Result<()> {
        let path = self.path(address);
        if_present(fs::remove_file(&path)).at(&path).map(drop)
    }

    /// The addresses of an attachment, or failing those, the ones that an early host-local leased to its id alone.
    pub fn of(&self, key: &Key) -> io::Result<Vec<IpAddr>> {
        let mut own = Vec::new();
        let mut early = Vec::new();
        for address in self.addresses()? {
            let Ok(lease) = read_bounded(&self.path(address), 4096) else { continue };
            match Owner::of(&lease) {
                Owner::Sandbox(owner) if owner == *key => own.push(address),
                _ if lease.trim_ascii() == key.container_id.as_bytes() => early.push(address),
                _ => {}
            }
        }
        Ok(if own.is_empty() { early } else { own })
    }

    /// Leases an address of the set of ranges with this number. The lease appears with its owner or not at all.
    pub fn grant(&self, address: IpAddr, key: &Key, set: usize) -> io::Result<()> {
        write_durably(&self.path(address), format!("{}\r\n{}", key.container_id, key.ifname).as_bytes(), 0o600)?;
        // This only says where to look next, so it needs no sync. Emptying it first would make ext4 flush it.
        overwrite(&self.latest_path(set), &address.to_string())
    }

    /// Frees addresses so that no power cut brings their leases back.
    pub fn revoke(&self, addresses: impl IntoIterator<Item = IpAddr>) -> io::Result<()> {
        addresses.into_iter().try_for_each(|address| remove_durably(&self.path(address)))
    }

    /// The address that was last leased from a set of ranges.
    pub fn latest(&self, set: usize) -> Option<IpAddr> {
        String::from_utf8(read_bounded(&self.latest_path(set), 64).ok()?).ok()?.parse().ok()
    }

    fn latest_path(&self, set: usize) -> PathBuf {
        self.folder.join(format!("last_reserved_ip.{set}"))
    }

    fn path(&self, address: IpAddr) -> PathBuf {
        self.folder.join(address.to_string())
    }
}

fn overwrite(path: &Path, text: &str) -> io::Result<()> {
    let mut file = OpenOptions::new().write(true).create(true).truncate(false).mode(0o600).open(path).at(path)?;
    file.write_all(text.as_bytes()).and_then(|()| file.set_len(text.len() as u64)).at(path)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_lease_with_nothing_in_it_is_ownerless() {
        for (lease, owner) in [
            ("", Owner::Nobody),
            ("\0\0\0\0", Owner::Nobody),
            ("abc\r\neth0", Owner::Sandbox(Key::new("abc", "eth0").unwrap())),
            ("reserved for pod u1\n", Owner::Pod("u1".into())),
            // A placeholder that was cut short of its truncation.
            ("reserved for pod u1\nf00d\r\neth0", Owner::Pod("u1".into())),
            // Early releases of host-local wrote the id alone.
            ("abc", Owner::Unknown),
        ] {
            assert_eq!(Owner::of(lease.as_bytes()), owner, "{lease:?}");
        }
    }
}
