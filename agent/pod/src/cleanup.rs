//! What follows a pod's containers: its volumes, devices, cgroup, folder and logs.

use std::io;

use holdfast_core::blocker::{Blocker, Stage};
use holdfast_core::model::{ContainerId, PodUid};
use holdfast_core::pod::observed::Observed;
use holdfast_core::pod::plan::Goal;
use holdfast_core::volume::plan::Demand;
use holdfast_core::volume::slot::Kind;
use holdfast_host::layout::{Layout, file_name, unlink_logs};
use holdfast_host::task::blocking;
use holdfast_sys::file::{At, children, if_present};
use holdfast_sys::mount;

use super::retries::Job;
use super::worker::Worker;
use super::{config, mounts};

/// How far the clean-up has come. Each part is safe to repeat, so a restart may forget this.
#[derive(Default)]
pub struct Progress {
    pub is_released: bool,
    pub has_no_addresses: bool,
    is_erased: bool,
}

impl Worker {
    /// For a pod of which nothing runs. Returns whether it holds nothing that another pod could want.
    pub(super) async fn release(&mut self, goal: Goal) -> bool {
        let handles = self.handles.clone();
        let uid = self.uid.clone();
        if !self.retries.is_due(&Job::Cleanup) {
            return false;
        }
        if !self.cleaned.is_released {
            handles.devices.release(uid.as_str()).await;
            let cgroup = holdfast_resources::cgroup::remove_pod(&handles.cgroups, &uid).await;
            if !self.unmount_sub_paths().await || self.settle(Job::Cleanup, cgroup).is_err() {
                return false;
            }
            handles.policies.release(&uid).await;
            self.cleaned.is_released = true;
        }
        if !self.release_addresses(goal).await {
            return false;
        }
        handles.store.forget(&uid);
        let unmounted = handles.volumes.demand(&uid, Demand::Released, &self.wake);
        if !self.release_claims() {
            return false;
        }
        if let Err(lack) = unmounted {
            if let Some(pod) = self.pod.clone().filter(|_| !lack.is_awaited()) {
                self.tell(&pod, Stage::Unmount, lack);
            }
            return false;
        }
        true
    }

    /// For a released pod of which the runtime has no trace. Returns whether the disk has none either.
    pub(super) async fn erase(&mut self) -> bool {
        if !self.cleaned.is_erased && self.retries.is_due(&Job::Cleanup) {
            let handles = self.handles.clone();
            let uid = self.uid.clone();
            // Removing its sandboxes may have left more to free.
            let outcome = match handles.network.addresses.release(&uid).await {
                Ok(()) => blocking(move || erase(&handles.layout, &uid)).await.map_err(Blocker::from),
                Err(error) => Err(error),
            };
            self.cleaned.is_erased = self.settle(Job::Cleanup, outcome).is_ok();
        }
        self.cleaned.is_erased
    }

    /// They hold on to the volumes that they are parts of.
    pub(super) async fn unmount_sub_paths(&mut self) -> bool {
        let sub_paths = self.handles.layout.sub_paths(&self.uid);
        let outcome = blocking(move || mount::remove_tree(&sub_paths)).await;
        outcome.or_else(|why| self.settle(Job::Cleanup, Err(why))).is_ok()
    }

    /// Removes one run with its log. The files go first, since nothing would lead to them afterwards.
    pub(super) async fn remove_run(&self, observed: &Observed, id: &ContainerId) -> Result<(), Blocker> {
        if let Some((pod, run)) = self.pod.as_ref().zip(observed.runs.iter().find(|run| run.id == *id))
            && pod.container(&run.name).is_some()
        {
            let layout = &self.handles.layout;
            let log = layout.pod_logs(&pod.metadata).join(config::log_path(&run.name, run.attempt));
            let mut files = vec![Layout::log_link(&pod.metadata, &run.name, id)];
            // A run that was only created shares its attempt number with the one that replaces it.
            if run.exit().is_some() {
                files.push(mounts::message_file(layout, &self.uid, &run.name, run.attempt));
                files.push(log.clone());
            }
            blocking(move || {
                let rotated = format!("{}.", file_name(&log));
                let siblings = children(log.parent().unwrap_or(&log))?
                    .into_iter()
                    .filter(|it| file_name(it).starts_with(&rotated));
                siblings.chain(files).try_for_each(|file| if_present(std::fs::remove_file(&file)).at(&file).map(drop))
            })
            .await?;
        }
        Ok(self.handles.runtime.remove_container(id).await?)
    }
}

/// The pod's own folder goes last: while it exists, a restarted agent comes back to finish.
fn erase(layout: &Layout, uid: &PodUid) -> io::Result<()> {
    // A volume that was not seen at the start has not been given back to its driver.
    for is_device in [false, true] {
        holdfast_store::unread::guard(&layout.slots(uid, is_device))?;
    }
    let suffix = format!("_{uid}");
    for logs in children(&layout.logs)?.into_iter().filter(|it| file_name(it).ends_with(&suffix)) {
        unlink_logs(&logs)?;
        mount::remove_tree(&logs)?;
    }
    // The kubelet may have left a kind of volume that we do not serve. It is unmounted, and never emptied.
    for kind in children(&layout.slots(uid, false))?.into_iter().filter(|it| Kind::of_folder(file_name(it)).is_none()) {
        mount::clear(&kind)?;
        children(&kind)?.iter().try_for_each(|volume| std::fs::remove_dir(volume).at(volume))?;
    }
    mount::remove_tree(&layout.pod(uid))
}
