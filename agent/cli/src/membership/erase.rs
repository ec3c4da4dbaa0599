//! Deletes a node's files, by name and never through a mount. Drivers' folders and the operator's own files stay.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use holdfast_core::host::defaults;
use holdfast_core::policy::state;
use holdfast_core::volume::slot::Kind;
use holdfast_device::dra;
use holdfast_formats::names::is_uid;
use holdfast_formats::pool::{DRAFTS, IMAGE, SHELVES};
use holdfast_host::kubeadm::{AUTHORITY, BOOTSTRAP, CONFIG, DEFAULTS, KUBEADM_FLAGS, KUBECONFIG};
use holdfast_host::layout::{Layout, RUN, file_name, unlink_logs};
use holdfast_sys::block::Loop;
use holdfast_sys::file::{At, children, if_present, make_folder_durably, remove_durably, sync_parent, write_durably};
use holdfast_sys::mount::{self, Table, remove_tree};

use super::reset::Order;
use super::{EARLIER, Say, vacant};
use crate::service::{self};

/// Under the root folder. It takes what a driver left in a pod's folder with nothing mounted over it.
const KEPT: &str = "kept-volumes";
/// The ingress's routes, and the keys of its certificates.
const INGRESS_STATE: &str = "/var/lib/holdfast-ingress";

pub fn node(order: &Order, say: Say<'_>) -> io::Result<()> {
    let layout = order.layout();
    for pod in children(&layout.pods())?.iter().filter(|it| is_uid(file_name(it))) {
        mount::clear(pod)?;
        for content in left_behind(pod)? {
            // A static pod has the same folder after each reset.
            let kept = vacant(&layout.root.join(KEPT).join(content.strip_prefix(layout.pods()).unwrap_or(&content)));
            make_folder_durably(kept.parent().unwrap_or(&kept), 0o700)?;
            fs::rename(&content, &kept).at(&content)?;
            sync_parent(&kept)?;
            if order.doomed_pool.is_none() {
                say(&format!("Kept what a driver left in a pod's folder, as {}.", kept.display()));
            }
        }
        remove_tree(pod)?;
    }
    // The records beside these points stay, so that a later agent can still have a driver let go.
    mount::clear(&layout.root.join("plugins/kubernetes.io"))?;
    logs(&layout)?;
    if let Some(pool) = &order.doomed_pool {
        remove_tree(&layout.root.join(KEPT))?;
        let count = delete_pool(pool)?;
        say(&format!("Deleted {count} of the bundled driver's volumes and snapshots, in {}.", pool.display()));
    }
    // Without it, a standalone node's claims would not find their volumes again.
    let history = order.doomed_pool.is_none().then(|| holdfast_store::history_file(&layout.own()));
    empty(&layout.own(), history.as_deref())?;
    holdfast_edge::services::remove().and(holdfast_edge::network_policy::remove()).map_err(io::Error::other)?;
    [RUN, INGRESS_STATE].into_iter().try_for_each(|it| empty(Path::new(it), None))?;
    credentials(order, &layout)?;
    unjoin(say)?;
    say("Deleted the node's credentials, its store, and its pods' folders and logs.");
    Ok(())
}

/// The volumes in a pod's folder that are somebody else's, and hold something although nothing is mounted.
fn left_behind(pod: &Path) -> io::Result<Vec<PathBuf>> {
    let inside = |folder: &Path| match is_folder(folder) {
        true => children(folder),
        false => Ok(Vec::new()),
    };
    let mut found = Vec::new();
    for folder in if is_folder(pod) { inside(&pod.join("volumes"))? } else { Vec::new() } {
        let kind = Kind::of_folder(file_name(&folder));
        for slot in inside(&folder)?.into_iter().filter(|_| kind.as_ref().is_none_or(Kind::is_driven)) {
            let content = if kind == Some(Kind::Csi) { slot.join("mount") } else { slot };
            if !inside(&content)?.is_empty() {
                found.push(content);
            }
        }
    }
    Ok(found)
}

fn is_folder(path: &Path) -> bool {
    path.symlink_metadata().is_ok_and(|it| it.is_dir())
}

/// Leaves the folder itself, which may be a mount of the operator's, and one file below it.
fn empty(folder: &Path, spared: Option<&Path>) -> io::Result<()> {
    for child in children(folder)? {
        match spared.filter(|it| it.starts_with(&child) && it.exists()) {
            Some(spared) if spared == child => {}
            Some(_) => empty(&child, spared)?,
            None => remove_tree(&child)?,
        }
    }
    Ok(())
}

fn logs(layout: &Layout) -> io::Result<()> {
    unlink_logs(&layout.logs)?;
    // `podLogsDir` may name a folder that holds other things too.
    let is_pods = |it: &&PathBuf| matches!(file_name(it).split('_').collect::<Vec<_>>()[..], [_, _, uid] if uid.len() >= 32 && is_uid(uid));
    children(&layout.logs)?.iter().filter(is_pods).try_for_each(|it| remove_tree(it))
}

/// Deletes only what has the shape of a volume, so a folder that is no pool loses nothing.
fn delete_pool(pool: &Path) -> io::Result<usize> {
    let Some(lock) = if_present(File::open(pool.join(DRAFTS))).at(pool)? else { return Ok(0) };
    lock.try_lock().map_err(|_| io::Error::other("holdfast-csi is running on this pool; stop it")).at(pool)?;
    let mut count = 0;
    for shelf in SHELVES {
        for volume in children(&pool.join(shelf))?.iter().filter(|it| is_folder(it) && it.join(IMAGE).is_file()) {
            if !Table::read()?.under(volume).is_empty() {
                return Err(io::Error::other("something is mounted there")).at(volume);
            }
            Loop::all_of(&volume.join(IMAGE))?.into_iter().try_for_each(Loop::detach)?;
            remove_tree(volume)?;
            count += 1;
        }
    }
    Ok(count)
}

fn credentials(order: &Order, layout: &Layout) -> io::Result<()> {
    let settings = &order.settings;
    let certificates = &order.settings.certificates;
    let is_operators = |it: &PathBuf| settings.server.tls_files.iter().any(|(chain, key)| it == chain || it == key);
    let is_ours = |it: &PathBuf| {
        ["kubelet-client", "kubelet-server", "kubelet.crt", "kubelet.key"]
            .iter()
            .any(|start| file_name(it).starts_with(start))
    };
    let mut files = children(&certificates.folder)?;
    files.retain(|it| is_ours(it) && !is_operators(it));
    files.extend(state::File::ALL.map(|it| layout.root.join(it.name())));
    files.extend(holdfast_device::checkpoint_files(&layout.root).into_iter().chain([dra::checkpoint_file(layout)]));
    // On a standalone node this can only be the operator's authority for callers.
    if settings.kubeconfig.is_some() || Path::new(KUBECONFIG).exists() {
        files.push(AUTHORITY.into());
    }
    files.extend(settings.kubeconfig.iter().chain(&certificates.bootstrap_kubeconfig).cloned());
    files.extend([KUBECONFIG, BOOTSTRAP, KUBEADM_FLAGS].map(PathBuf::from));
    files.iter().filter(|it| it.symlink_metadata().is_ok()).try_for_each(|it| remove_durably(it))
}

/// Takes back what join wrote, and puts back what it replaced. Where no join ran, these files are the operator's.
fn unjoin(say: Say<'_>) -> io::Result<()> {
    let file = Path::new(DEFAULTS);
    let before = service::read_variables(DEFAULTS).map_err(io::Error::other)?;
    let after = defaults::unjoined(&before);
    if after == before {
        return Ok(());
    }
    write_durably(file, after.as_bytes(), file.metadata().at(file)?.permissions().mode() & 0o777)?;
    for path in [CONFIG, AUTHORITY].map(Path::new) {
        match if_present(fs::rename(path.with_added_extension(EARLIER), path)).at(path)? {
            Some(()) => {
                sync_parent(path)?;
                say(&format!("Put back the {} that was there before the join.", path.display()));
            }
            None => remove_durably(path)?,
        }
    }
    Ok(())
}
