//! Gives every pod a worker and its orders, and finds pods that no source lists.

mod unclaimed;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use holdfast_apiserver::faults::Fault;
use holdfast_core::blocker::Blocker;
use holdfast_core::model::{Origin, Pod, PodUid};
use holdfast_core::pod::roster::{Order, Roster, Trust};
use holdfast_cri::Resident;
use holdfast_formats::names::is_uid;
use holdfast_host::layout::file_name;
use holdfast_host::sd_notify::SUPERVISOR;
use holdfast_host::task::{blocking, changed, publish};
use holdfast_store::disk::Shelf;
use holdfast_sys::file::children;
use tokio::sync::{mpsc, watch};

use super::Handles;
use super::worker::Worker;

/// A sandbox can appear after its pod has gone, when the call that made it outlived its caller.
const SEARCH_PERIOD: Duration = Duration::from_secs(300);

struct Supervisor {
    handles: Arc<Handles>,
    /// With the pod's `namespace/name`.
    workers: BTreeMap<PodUid, (watch::Sender<Order>, String)>,
    /// Pods with traces on the node, that have had no worker yet.
    strays: BTreeMap<PodUid, Resident>,
    /// Those that are left alone, as a cluster's pods are among them.
    spared: BTreeMap<PodUid, Resident>,
    done: mpsc::UnboundedSender<PodUid>,
}

pub async fn supervise(handles: Arc<Handles>) {
    let (done, mut finished) = mpsc::unbounded_channel();
    let mut roster = handles.store.roster.subscribe();
    let mut runtime = handles.runtime.state.subscribe();
    let mut supervisor =
        Supervisor { handles, workers: BTreeMap::new(), strays: BTreeMap::new(), spared: BTreeMap::new(), done };
    let mut searched = None;
    let mut timer = tokio::time::interval(SEARCH_PERIOD);
    loop {
        let connection =
            Some(runtime.borrow_and_update().clone()).filter(|it| it.health.is_ok()).map(|it| it.connection);
        if connection.is_some() && connection != searched {
            // A runtime that hangs takes half of this. What takes longer is the node's own disk, or the blocking pool.
            let allowance = supervisor.handles.settings.runtime_request_timeout.saturating_mul(2);
            match SUPERVISOR.during(allowance, Box::pin(search(&supervisor.handles))).await {
                Ok((found, of_a_cluster)) => {
                    (supervisor.strays, searched) = (found, connection);
                    supervisor.spare(of_a_cluster);
                }
                Err(_) => timer.reset_after(Duration::from_secs(1)),
            }
        }
        let current = roster.borrow_and_update().clone();
        supervisor.handles.store.roster.send_if_modified(|it| {
            it.forced.clear();
            false
        });
        supervisor.give_orders(&current, searched.is_some());
        drop(current);
        tokio::select! {
            () = changed(&mut roster) => {}
            () = changed(&mut runtime) => {}
            Some(uid) = finished.recv() => drop(supervisor.workers.remove(&uid)),
            _ = timer.tick() => searched = searched.map(|_| 0),
            never = SUPERVISOR.at_rest() => match never {},
        }
    }
}

/// Every pod that has a sandbox, a folder, a cgroup, an address, a device, a resource claim or a stored status here.
/// On a standalone node, also those of them that may be a cluster's.
async fn search(handles: &Handles) -> Result<(BTreeMap<PodUid, Resident>, Vec<PodUid>), Blocker> {
    let mut found = handles.runtime.residents().await?;
    let layout = handles.layout.clone();
    let folders = blocking(move || {
        children(&layout.pods()).map(|all| all.into_iter().filter(|it| it.is_dir()).collect::<Vec<_>>())
    })
    .await?;
    let uids = folders
        .iter()
        .map(|it| file_name(it).to_owned())
        .chain(handles.devices.holders())
        .chain(handles.claims.holders());
    let uids = uids.chain(handles.policies.holders()).chain(handles.network.addresses.holders().await);
    for uid in uids.filter(|uid| is_uid(uid)) {
        found.entry(uid.as_str().into()).or_default();
    }
    for uid in
        holdfast_resources::cgroup::holders(&handles.cgroups).await.into_iter().chain(handles.store.untaken_statuses())
    {
        found.entry(uid).or_default();
    }
    let of_a_cluster = if handles.api.is_none() { unclaimed::find(handles, &found).await } else { Vec::new() };
    Ok((found, of_a_cluster))
}

impl Supervisor {
    /// An agent with no kubeconfig cannot know what a cluster wants. Where one has been here, the flags that name the
    /// other sources may be missing too, so it removes no pod that it has not run itself.
    fn spare(&mut self, mut of_a_cluster: Vec<PodUid>) {
        if self.handles.api.is_some() {
            return;
        }
        let roster = &self.handles.store.roster;
        let orders = self.handles.store.roster.borrow().orders();
        of_a_cluster.retain(|uid| !orders.contains_key(uid) && !self.workers.contains_key(uid));
        let trust = if of_a_cluster.is_empty() { Trust::Synced } else { Trust::Partial };
        roster.send_if_modified(|it| it.trust.insert(Origin::Api, trust) != Some(trust));
        self.handles.faults.set(Fault::Kubeconfig, unclaimed::advice(of_a_cluster.len()));
        if trust == Trust::Partial {
            self.spared = std::mem::take(&mut self.strays);
        } else {
            self.spared.clear();
        }
    }

    /// Whether starting this pod now could repeat or replace something that the node cannot see.
    fn must_wait(&self, pod: &Pod, is_confirmed: bool) -> bool {
        let is_namesake =
            |(uid, it): (&PodUid, &Resident)| it.is_static() && uid != pod.uid() && it.title == pod.title();
        // It may have finished, and its status may be the only record of that.
        let may_have_ended =
            pod.may_finish() && self.handles.store.disk.check_loaded(Shelf::Statuses, pod.uid().as_str()).is_err();
        (may_have_ended && !is_confirmed)
            || (pod.is_static() && self.spared.iter().chain(&self.strays).any(is_namesake))
    }

    fn give_orders(&mut self, roster: &Roster, has_searched: bool) {
        let mut orders = roster.orders();
        // A source drops a pod only when it knows that the pod is gone.
        for (uid, (sender, _)) in &self.workers {
            // One that is listed again meanwhile is removed to the end, and then made afresh.
            if matches!(*sender.borrow(), Order::Run { .. }) {
                let removal = Order::Remove { is_forced: roster.forced.contains(uid) };
                publish(sender, orders.get(uid).cloned().unwrap_or(removal));
            }
        }
        for all in [&mut self.strays, &mut self.spared] {
            all.retain(|uid, _| !orders.contains_key(uid) && !self.workers.contains_key(uid));
        }
        let statics: Vec<String> = roster.static_pods().iter().map(|it| it.pod.title()).collect();
        // A manifest's record holds the UID that its pod had under the kubelet.
        let knows_uids = !self.handles.store.disk.is_partial(&[Shelf::Manifests]);
        let unwanted = |uid: &PodUid, it: &mut Resident| {
            roster.may_remove(uid, it.origin) || (knows_uids && it.is_static() && statics.contains(&it.title))
        };
        for (uid, stray) in self.strays.extract_if(.., unwanted).collect::<Vec<_>>() {
            self.hire(uid, stray.title, Order::Remove { is_forced: false });
        }
        orders.retain(|uid, _| !self.workers.contains_key(uid));
        for (uid, order) in orders {
            let Order::Run { pod, target } = &order else { continue };
            if self.must_wait(pod, target.is_some()) {
                continue;
            }
            // An edited static pod waits for its predecessor, which has the same ports and files.
            let title = pod.title();
            if !pod.is_static() || (has_searched && self.workers.values().all(|(_, other)| *other != title)) {
                self.hire(uid, title, order);
            }
        }
    }

    fn hire(&mut self, uid: PodUid, title: String, order: Order) {
        let (sender, orders) = watch::channel(order);
        let worker = Worker::new(self.handles.clone(), uid.clone(), orders);
        let done = self.done.clone();
        self.workers.insert(uid.clone(), (sender, title));
        tokio::spawn(async move {
            worker.run().await;
            let _ = done.send(uid);
        });
    }
}
