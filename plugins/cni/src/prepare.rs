//! Puts the binary and its list in place, and says whether pods can get a network.

use std::io;
use std::path::Path;
use std::time::Duration;

use holdfast_sys::file::{copy_program, make_folder};

use crate::built_in::{Offer, Standing};
use crate::bundled::stubs;
use crate::chain::Chain;
use crate::config::Config;
use crate::error::{BAD_CONFIG, Error, INCOMPATIBLE_VERSION, is_unwritable};
use crate::front::{self, Front};
use crate::select::{Choice, Folder};
use crate::version::listed;
use crate::{Layout, PROGRAM, built_in, exec, lock, multus};

/// How long to wait for another caller that is changing the same folder.
const PATIENCE: Duration = Duration::from_secs(30);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Readiness {
    Ready {
        network: String,
    },
    /// Cilium or Multus owns the folder, or it cannot be written. We have no list, and the runtime's own NetworkReady decides.
    SteppedAside {
        reason: String,
    },
    NotReady {
        reason: String,
    },
}

/// Installs `companion` into the first plugin folder, selects the real chain, adds the bundled plugins that it
/// lacks, checks them all, and installs, updates or removes the list that sorts first.
/// Writes nothing when all is in place.
pub fn prepare(layout: &Layout, companion: &Path, offer: Option<&Offer>) -> Readiness {
    settle(layout, companion, offer).unwrap_or_else(|error| {
        // On a read-only root the runtime can still run the first list itself, which may not be the wanted one.
        let has_list = front::FILES.iter().any(|file| layout.conf_dir.join(file).exists());
        match error.is_unwritable() && !has_list && !insists(layout, offer) {
            true => Readiness::SteppedAside { reason: error.to_string() },
            false => Readiness::NotReady { reason: error.to_string() },
        }
    })
}

/// Removes our list, which leaves CNI to the runtime. Records stay for [`collect`](crate::collect).
pub fn withdraw(layout: &Layout) -> Result<(), Error> {
    front::remove_all_but(&layout.conf_dir, None)
}

/// Whether one network is wanted, whichever file sorts first.
fn insists(layout: &Layout, offer: Option<&Offer>) -> bool {
    layout.network.is_some() || offer.is_some_and(|it| it.standing == Standing::Always)
}

fn settle(layout: &Layout, companion: &Path, offer: Option<&Offer>) -> Result<Readiness, Error> {
    make_folder(&layout.conf_dir, 0o755)?;
    let _alone = lock::exclusive(&layout.conf_dir, PATIENCE)?;
    let folder = Folder::read(&layout.conf_dir)?;
    let config = match folder.choose_unless(layout.network.as_deref(), offer.map(|it| it.standing)) {
        Some(Choice::StepAside(reason)) => {
            multus::redirect(&folder)?;
            withdraw(layout)?;
            return supply(layout, companion, &folder).map(|()| Readiness::SteppedAside { reason });
        }
        Some(Choice::Conflict(reason)) => return withdraw(layout).map(|()| Readiness::NotReady { reason }),
        Some(Choice::Await(reason)) => Some(Err(Error::new(BAD_CONFIG, reason))),
        Some(Choice::Run(config)) => Some(Ok(config)),
        None => None,
    };
    install_binary(layout, companion)?;
    let plugins = config.iter().flatten().next().map_or(&[][..], |config| &config.network.plugins);
    stubs::install(plugins, &layout.bin_dirs)?;
    let selected = match config {
        Some(config) => config.and_then(|config| negotiate(config, layout)),
        None => built_in::chain(offer.map_or(&[], |it| &it.ranges)),
    };
    let file = folder.front_file().map_err(|reason| Error::new(BAD_CONFIG, reason))?;
    let state_dir = std::path::absolute(&layout.state_dir)?;
    match selected {
        Ok(chain) => {
            front::install(&layout.conf_dir, file, &Front { state_dir, chain: Some(chain.clone()), awaiting: None })?;
            chain.status()?;
            Ok(Readiness::Ready { network: chain.network.name })
        }
        Err(error) => {
            // A list that is there stays, since the runtime reaches the records through it. A new
            // one goes in only to keep the runtime from a network other than the wanted one: in an
            // empty folder, Multus would take it for the cluster's network.
            let before = front::installed(&layout.conf_dir);
            if before.is_some() || (insists(layout, offer) && !folder.is_empty()) {
                let chain = before.and_then(|front| front.chain);
                front::install(&layout.conf_dir, file, &Front { state_dir, chain, awaiting: Some(error.to_string()) })?;
            } else {
                withdraw(layout)?;
            }
            Err(error)
        }
    }
}

/// The runtime's network may still call bundled plugins, and Multus may delegate to any file in the folder.
fn supply(layout: &Layout, companion: &Path, folder: &Folder) -> Result<(), Error> {
    let plugins = folder.usable().flat_map(|(_, config)| &config.network.plugins);
    match install_binary(layout, companion) {
        Err(error) if error.is_unwritable() => Ok(()),
        outcome => outcome.and_then(|()| stubs::install(plugins, &layout.bin_dirs)),
    }
}

/// The chain at the highest version that the file allows and every plugin speaks.
fn negotiate(config: &Config, layout: &Layout) -> Result<Chain, Error> {
    let bin_dirs = layout.bin_dirs.iter().map(std::path::absolute).collect::<io::Result<_>>()?;
    let mut chain = Chain { network: config.network.clone(), bin_dirs };
    let network = format!("network {}", chain.network.name);
    chain.installed().map_err(|error| error.within(&network))?;
    let mut shared = config.versions.clone();
    let mut highest = chain.network.cni_version;
    for program in chain.programs() {
        let wanted = listed(&shared);
        let spoken = chain.versions_of(program)?;
        shared.retain(|version| spoken.contains(version));
        highest = *shared.last().ok_or_else(|| {
            let cause = format!("plugin {program} does not support version {wanted}, only [{}]", listed(&spoken));
            Error::new(INCOMPATIBLE_VERSION, cause).within(&network)
        })?;
    }
    chain.network.cni_version = highest;
    Ok(chain)
}

fn install_binary(layout: &Layout, companion: &Path) -> Result<(), Error> {
    let folder = layout.bin_dirs.first().ok_or_else(|| Error::new(BAD_CONFIG, "no plugin folder is configured"))?;
    match copy_program(companion, &folder.join(PROGRAM)) {
        // Another release's binary gives pods a network, and no binary gives them none.
        Err(error) if is_unwritable(&error) && exec::find(PROGRAM, std::slice::from_ref(folder)).is_ok() => Ok(()),
        outcome => outcome.map_err(|error| Error::from(error).within(format!("installing {PROGRAM}"))),
    }
}
