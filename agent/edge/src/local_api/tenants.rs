//! Follows each pod for the node-local API: whether it is steered, its tokens, and its status.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use holdfast_core::cgroup::Name;
use holdfast_core::edge::local_api::identity::{Account, Credential};
use holdfast_core::edge::local_api::pod_status::{Sighting, Sightings};
use holdfast_core::edge::local_api::steering::Source;
use holdfast_core::edge::local_api::tenant::{Tenant, bundles};
use holdfast_core::model::{Key, Object, Pod, PodStatus, PodUid};
use holdfast_core::pod::observed::Observed;
use holdfast_core::pod::plan::{Plan, Step};
use holdfast_core::volume::slot::{Kind, Slot};
use holdfast_host::layout::file_name;
use holdfast_host::task::{Complaint, blocking, lock, publish};
use holdfast_state::pods::PodView;
use holdfast_sys::file::{cause, children, make_folder, read_bounded, remove_durably, write_durably};
use tokio::sync::watch;

use super::Handles;
use super::LocalApi;

/// Above any ConfigMap.
const MAX_FILE: usize = 2 << 20;

pub struct Tenants {
    /// On a memory filesystem, so that writing there does not block.
    folder: PathBuf,
    /// The pods that have a sandbox.
    running: Mutex<BTreeMap<PodUid, Tenant>>,
    complaint: Mutex<Complaint>,
    pub sightings: watch::Sender<Sightings>,
}

impl Tenants {
    /// A pod whose record cannot be read is not steered until its containers start again.
    pub fn open(folder: PathBuf, forget: bool) -> Self {
        if forget {
            let _ = std::fs::remove_dir_all(&folder);
        }
        let read = |path: &PathBuf| {
            Some((file_name(path).into(), serde_json::from_slice(&read_bounded(path, MAX_FILE).ok()?).ok()?))
        };
        let running = Mutex::new(children(&folder).unwrap_or_default().iter().filter_map(read).collect());
        Self { folder, running, complaint: Mutex::default(), sightings: Default::default() }
    }

    pub fn account(&self, credential: &Credential) -> Option<Account> {
        lock(&self.running).values_mut().find_map(|it| it.account(credential))
    }

    pub fn sources(&self) -> BTreeSet<Source> {
        lock(&self.running).values().flat_map(|it| it.sources.clone()).collect()
    }

    /// Changes or removes a pod's record. Returns whether its steering has changed.
    fn change(&self, uid: &PodUid, change: impl FnOnce(Tenant) -> Option<Tenant>) -> bool {
        let mut running = lock(&self.running);
        let path = self.folder.join(uid.as_str());
        let old = running.remove(uid);
        let new = change(old.clone().unwrap_or_default());
        let written = match &new {
            _ if new == old => Ok(()),
            None => remove_durably(&path),
            Some(new) => {
                make_folder(&self.folder, 0o700).and_then(|()| write_durably(&path, &serde_json::to_vec(new)?, 0o600))
            }
        };
        if let Err(error) = written {
            lock(&self.complaint).raise(format!(
                "cannot note in {} which pods are steered: {}",
                self.folder.display(),
                cause(&error)
            ));
        }
        running.extend(new.clone().map(|new| (uid.clone(), new)));
        old.unwrap_or_default().sources != new.unwrap_or_default().sources
    }

    /// Drops pods that ended while no agent ran. Returns whether one was steered.
    pub fn sweep(&self, is_listed: impl Fn(&PodUid) -> bool, views: &[PodView]) -> bool {
        self.sightings.send_modify(|all| all.retain(|name, _| views.iter().any(|it| title(&it.pod) == *name)));
        let is_known = |uid: &PodUid| is_listed(uid) || views.iter().any(|it| it.pod.uid() == uid);
        let gone: Vec<_> = lock(&self.running).keys().filter(|uid| !is_known(uid)).cloned().collect();
        gone.iter().filter(|uid| self.change(uid, |_| None)).count() > 0
    }

    fn see(&self, pod: &Pod, status: &Arc<PodStatus>) {
        self.sightings.send_if_modified(|all| {
            let uid = (!pod.is_static()).then(|| pod.uid().clone());
            let old = all.get(&title(pod));
            let is_news = old.is_none_or(|old| old.uid != uid || old.status != *status);
            // A count that began again with the agent could repeat one that a caller holds.
            let revision = old.map_or_else(|| fastrand::u8(..), |old| old.revision.wrapping_add(is_news.into()));
            all.insert(title(pod), Sighting { uid, status: status.clone(), revision });
            is_news
        });
    }
}

fn title(pod: &Pod) -> String {
    format!("{}/{}", pod.metadata.namespace, pod.metadata.name)
}

impl LocalApi {
    /// A worker calls this on each pass, before it acts. It returns once the pod is steered as it should be.
    /// `plan` is given where its starts are about to be made.
    pub async fn follow(
        &self,
        uid: &PodUid,
        pod: Option<(&Pod, &Arc<PodStatus>)>,
        observed: &Observed,
        plan: Option<&Plan>,
    ) {
        let handles = &self.handles;
        pod.inspect(|(pod, status)| self.tenants.see(pod, status));
        let mut is_news = match (pod, observed.current()) {
            (_, None) => self.tenants.change(uid, |_| None),
            (None, Some(_)) => false,
            (Some((pod, _)), Some(sandbox)) => {
                let start = |step: &Step| match step {
                    Step::Start { name, attempt, .. } => Some((name.clone(), *attempt)),
                    _ => None,
                };
                let mut starting: Vec<_> = plan.iter().flat_map(|it| &it.steps).filter_map(start).collect();
                if !starting.is_empty() && !self.is_in_bundles(handles, pod).await {
                    starting.clear();
                }
                let sources = if bundles(pod).is_empty() {
                    Vec::new()
                } else if pod.spec.host_network {
                    let name = Name::of_pod(&handles.settings.cgroup_root, uid, pod.qos());
                    let path = name.path(handles.runtime.state.borrow().cgroup_driver);
                    vec![Source::Cgroup { path, sandbox: sandbox.attempt }]
                } else {
                    sandbox.ips.iter().filter_map(|it| it.parse().ok()).map(Source::Address).collect()
                };
                self.tenants.change(uid, |mut tenant| {
                    tenant.follow(observed, starting, sources);
                    handles.store.read(|objects| tenant.learn_tokens(pod, objects));
                    Some(tenant)
                })
            }
        };
        is_news |= self.learn_service(handles);
        if is_news {
            self.steering.ask_and_wait().await;
        }
    }

    /// Returns whether the `kubernetes` Service has changed.
    pub(super) fn learn_service(&self, handles: &Handles) -> bool {
        let found = handles.store.read(|it| it.required(&Key::ApiService).ok().cloned());
        let Some(Object::Services(all)) = found else { return false };
        let specs = all.values().map(|it| &it.spec).filter(|it| !it.cluster_ip.is_empty());
        let addresses = specs.flat_map(|it| it.ports.iter().map(|port| (it.cluster_ip.clone(), port.port)));
        publish(&self.steering.service, addresses.collect())
    }

    /// Volumes follow their sources a moment behind, so only the files tell what a container will read.
    async fn is_in_bundles(&self, handles: &Handles, pod: &Pod) -> bool {
        let file = |(volume, path): (&str, &str)| {
            handles.layout.content(&Slot::folder(pod.uid(), Kind::Projected, volume)).join(path)
        };
        let files: Vec<_> = bundles(pod).into_iter().map(file).collect();
        let own = self.authority.certificate.clone();
        let has_own = move |file: &PathBuf| read_bounded(file, MAX_FILE).is_ok_and(|it| it.ends_with(own.as_bytes()));
        blocking(move || !files.is_empty() && files.iter().all(has_own)).await
    }
}
