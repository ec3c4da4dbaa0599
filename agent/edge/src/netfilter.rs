//! What the rules for Services, NetworkPolicy and the local API all need: tables that are watched for other programs' changes.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use holdfast_cni::kernel::namespace::set_sysctl;
use holdfast_cni::kernel::netlink::Message;
use holdfast_cni::kernel::nftables::{Nftables, Table};
use holdfast_host::layout::RUN;
use holdfast_host::program::{self, Command};
use holdfast_host::task::{lock, urgent};
use holdfast_sys::file::{if_present, make_folder};

use crate::Error;

/// How often the kernel is asked whether anyone has changed a table, and what failed is tried again.
pub const CHECK: Duration = Duration::from_secs(2);

/// The tables of one name.
#[derive(Clone, Copy)]
pub struct Owned {
    pub name: &'static str,
    pub families: &'static [u8],
    /// Whether a set's elements are ours to add, and not the rules' own.
    pub is_counted: fn(&str) -> bool,
}

/// Every call blocks.
pub struct Kernel {
    /// It stays open, as closing it after a change waits for every CPU.
    pub nftables: Nftables,
    owned: Owned,
    /// As of which transaction the tables are known to be whole.
    generation: Option<u32>,
    /// How many rules and elements they should have.
    pub size: usize,
}

/// A [`Kernel`] that is opened at its first use, and used off the event loop.
pub struct Handle {
    owned: Owned,
    kernel: Option<Arc<Mutex<Kernel>>>,
}

impl Owned {
    fn tables(self) -> impl Iterator<Item = Table<'static>> {
        self.families.iter().map(move |&family| Table { family, name: self.name })
    }

    /// Says that this boot has had the tables. Without it, the kernel is not asked, which would load its modules.
    fn mark(self) -> PathBuf {
        Path::new(RUN).join(self.name)
    }

    pub fn is_marked(self) -> bool {
        self.mark().exists()
    }

    /// Removes the tables, if this boot has had them. It blocks.
    pub fn remove(self) -> Result<(), Error> {
        if self.is_marked() { self.clear() } else { Ok(()) }
    }

    /// The same, for a caller that knows better than the mark.
    pub fn clear(self) -> Result<(), Error> {
        Kernel::open(self).and_then(|mut it| it.clear()).map_err(|errno| Error::Table(self.name, errno))?;
        Ok(if_present(std::fs::remove_file(self.mark())).map(drop)?)
    }
}

impl Kernel {
    fn open(owned: Owned) -> nix::Result<Self> {
        Ok(Self { nftables: Nftables::open()?, owned, generation: None, size: 0 })
    }

    /// Whether another program has changed any table since ours were last checked. It costs one message.
    fn has_news(&self) -> bool {
        self.generation.is_none_or(|known| self.nftables.generation() != Ok(known))
    }

    pub fn is_whole(&mut self) -> nix::Result<bool> {
        if !self.has_news() {
            return Ok(true);
        }
        let generation = self.nftables.generation()?;
        let mut size = 0;
        for table in self.owned.tables() {
            size += self.nftables.count_rules(table)?;
            for set in self.nftables.set_names(table)?.iter().filter(|it| (self.owned.is_counted)(it)) {
                size += self.nftables.count_elements(table.set(set))?;
            }
        }
        self.generation = Some(generation);
        Ok(size == self.size)
    }

    /// `size` is that of the tables afterwards.
    pub fn change(&mut self, changes: Vec<Message>, size: usize) -> nix::Result<()> {
        let transactions = u32::from(!changes.is_empty());
        self.nftables.apply(changes)?;
        // If another program's came between, the numbers differ from now on.
        self.generation = self.generation.map(|it| it.wrapping_add(transactions));
        self.size = size;
        Ok(())
    }

    /// The same for changes that leave nothing of what was there.
    pub fn replace(&mut self, changes: Vec<Message>, size: usize) -> nix::Result<()> {
        let generation = self.nftables.generation()?;
        let earlier = self.generation.replace(generation);
        self.change(changes, size).inspect_err(|_| self.generation = earlier)
    }

    /// The messages that remove a table. A kernel with no IPv6 could not make one of that family in order to remove it.
    pub fn removal(&self, table: Table) -> nix::Result<Vec<Message>> {
        let is_there = !self.nftables.chain_names(table)?.is_empty() || !self.nftables.set_names(table)?.is_empty();
        Ok(if is_there { table.remove().into() } else { Vec::new() })
    }

    pub fn clear(&mut self) -> nix::Result<()> {
        let removals: Vec<_> = self.owned.tables().map(|it| self.removal(it)).collect::<nix::Result<_>>()?;
        self.replace(removals.into_iter().flatten().collect(), 0)
    }
}

impl Handle {
    pub fn new(owned: Owned) -> Self {
        Self { owned, kernel: None }
    }

    /// Whether another program has changed any table since ours were last checked.
    pub fn has_news(&self) -> bool {
        self.kernel.as_ref().is_none_or(|it| lock(it).has_news())
    }

    pub async fn run<T: Send + 'static>(
        &mut self,
        work: impl FnOnce(&mut Kernel) -> nix::Result<T> + Send + 'static,
    ) -> Result<T, Error> {
        let owned = self.owned;
        let failed = |errno| Error::Table(owned.name, errno);
        let kernel = match &self.kernel {
            Some(kernel) => kernel.clone(),
            None => {
                make_folder(Path::new(RUN), 0o755).and_then(|()| std::fs::write(owned.mark(), ""))?;
                self.kernel.insert(Arc::new(Mutex::new(Kernel::open(owned).map_err(failed)?))).clone()
            }
        };
        urgent(move || work(&mut lock(&kernel))).await.map_err(failed)
    }
}

/// Packets between the pods of one bridge are not routed, and meet rules only by this.
pub async fn filter_bridges() -> Result<(), Error> {
    if !Path::new("/proc/sys/net/bridge").exists() {
        let mut command = Command::new("modprobe");
        program::check(command.arg("br_netfilter"), Duration::from_secs(5), &[]).await.map_err(Error::Bridges)?;
    }
    let families = [("ipv4", "iptables"), ("ipv6", "ip6tables")].into_iter();
    let mut present = families.filter(|it| Path::new("/proc/sys/net").join(it.0).exists());
    Ok(present.try_for_each(|it| set_sysctl(&format!("bridge/bridge-nf-call-{}", it.1), "1"))?)
}
