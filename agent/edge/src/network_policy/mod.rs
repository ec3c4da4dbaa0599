//! Enforces NetworkPolicy on the built-in network. See `docs/tasks/network-policy.md`.

mod feed;
mod ports;
mod publish;
mod reconcile;
mod rules;

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use holdfast_apiserver::Api;
use holdfast_apiserver::events::Events;
use holdfast_cni::kernel::conntrack;
use holdfast_core::blocker::Blocker;
use holdfast_core::edge::network_policy::guard::{Guard, guard};
use holdfast_core::edge::network_policy::known::{Known, Member, Query};
use holdfast_core::model::{Pod, PodUid};
use holdfast_core::pod::observed::Sandbox;
use holdfast_core::pod::roster::Order;
use holdfast_core::report::status::Part;
use holdfast_core::settings::Settings;
use holdfast_host::layout::RUN;
use holdfast_host::task::{lock, urgent};
use holdfast_state::node::NodeState;
use holdfast_state::pods::PodRegistry;
use holdfast_store::Store;
use holdfast_sys::file::{if_present, make_folder, read_bounded, write_durably};
use tokio::sync::watch;
use tokio::time::timeout;

use self::feed::Trouble;
use crate::Error;

/// How long a container waits for its pod's policies to be heard. After that it starts, and stays shut in until they are.
const PATIENCE: Duration = Duration::from_secs(10);

/// The other parts that this one uses.
pub struct Handles {
    pub settings: Arc<Settings>,
    pub node: Arc<NodeState>,
    /// `None` when standalone.
    pub api: Option<Api>,
    pub events: Events,
    pub store: Arc<Store>,
    pub pods: Arc<PodRegistry>,
}

/// Where the setting is off, it only looks out for policies that would be ignored.
pub struct Enforcer {
    handles: Arc<Handles>,
    api: Api,
    state: Mutex<State>,
    /// Counts the changes of the state.
    asked: watch::Sender<u64>,
    done: watch::Sender<Pass>,
}

#[derive(Default)]
struct State {
    members: BTreeMap<PodUid, Member>,
    /// The pods whose addresses are known to carry no connection of an earlier pod's.
    cleared: BTreeSet<PodUid>,
    known: Known,
    troubles: BTreeMap<Query, Trouble>,
    /// Why other nodes do not hear of this one's pods.
    unpublished: Option<Trouble>,
}

/// The outcome of one round of [`reconcile`].
#[derive(Clone, Default)]
struct Pass {
    asked: u64,
    /// Each query has an answer, or has failed.
    is_settled: bool,
    /// Whether no pod of the node is isolated.
    is_all_open: bool,
    /// Why the rules are not in force.
    failure: Option<String>,
    line: Option<Part>,
}

/// The members last as long as their sandboxes do: for one boot. A restart of the agent must not shut them in.
fn members_file() -> PathBuf {
    Path::new(RUN).join("policy-members.json")
}

/// Removes the table, if this boot has had it. It blocks.
pub fn remove() -> Result<(), Error> {
    rules::TABLES.remove()?;
    Ok(if_present(std::fs::remove_file(members_file())).map(drop)?)
}

impl Enforcer {
    /// `None` on another network, or with no cluster. Where it is off, what an earlier start left is removed.
    pub async fn open(handles: Arc<Handles>) -> Option<Arc<Self>> {
        let own = &handles.settings.own;
        let api = handles.api.clone().filter(|_| own.cni.built_in == Some(true));
        let mut state = State::default();
        if own.network_policy.enabled && api.is_some() {
            state.known = feed::stored(&handles.store.disk);
            let bytes = read_bounded(&members_file(), 16 << 20).unwrap_or_default();
            state.members = serde_json::from_slice(&bytes).unwrap_or_default();
        } else {
            // They would be out of date by the time that it is on again.
            feed::stored(&handles.store.disk).0.keys().for_each(|it| feed::store(&handles.store.disk, it, None));
            handles.api.clone().map(|api| tokio::spawn(publish::withdraw(handles.clone(), api)));
            urgent(remove).await.unwrap_or_else(|why| tracing::warn!("network policy: {why}"));
        }
        let (asked, done) = Default::default();
        Some(Arc::new(Self { api: api?, handles, state: Mutex::new(state), asked, done }))
    }

    pub fn start(self: &Arc<Self>) {
        tokio::spawn(reconcile::run(self.clone()));
        self.is_on().then(|| tokio::spawn(publish::run(self.clone())));
    }

    pub fn is_on(&self) -> bool {
        self.handles.settings.own.network_policy.enabled
    }

    /// Its line in `status`.
    pub fn line(&self) -> Option<Part> {
        self.done.borrow().line.clone()
    }

    fn ask(&self) {
        self.asked.send_modify(|it| *it += 1);
    }

    /// The pods that are to run here, whether or not a worker has seen them yet.
    fn listed(&self) -> BTreeMap<PodUid, Arc<Pod>> {
        let orders = self.handles.store.roster.borrow().orders().into_iter();
        let pods = orders.filter_map(|(uid, it)| if let Order::Run { pod, .. } = it { Some((uid, pod)) } else { None });
        pods.filter(|(_, it)| !it.status.phase.is_terminal()).collect()
    }

    /// A worker calls this on each pass, with its sandbox if one is ready.
    pub fn follow(&self, pod: &Pod, sandbox: Option<&Sandbox>) {
        let sandbox = sandbox.filter(|it| !it.ips.is_empty());
        let Some(mut member) = Member::of(pod, &self.handles.node.name, sandbox) else { return };
        let mut state = lock(&self.state);
        let known = state.members.get(pod.uid());
        if let Some(known) = known.filter(|_| sandbox.is_none()) {
            member.address.addresses.clone_from(&known.address.addresses);
            member.sandbox.clone_from(&known.sandbox);
        }
        if known == Some(&member) {
            return;
        }
        if known.is_none_or(|it| it.address.addresses != member.address.addresses) {
            state.cleared.remove(pod.uid());
        }
        for other in state.members.values_mut() {
            other.address.addresses.retain(|it| !member.address.addresses.contains(it));
        }
        state.members.insert(pod.uid().clone(), member);
        self.note_members(&state);
    }

    /// For a pod that will not run again.
    pub fn leave(&self, uid: &PodUid) {
        let mut state = lock(&self.state);
        state.cleared.remove(uid);
        if state.members.remove(uid).is_some() {
            self.note_members(&state);
        }
    }

    fn note_members(&self, state: &State) {
        self.ask();
        // It is on a memory filesystem, so this does not block.
        let write = || {
            make_folder(Path::new(RUN), 0o755)?;
            write_durably(&members_file(), &serde_json::to_vec(&state.members)?, 0o600)
        };
        if let Some(Err(why)) = self.is_on().then(write) {
            tracing::warn!("network policy: a restart of the agent would shut pods in for a moment: {why}");
        }
    }

    /// Returns once the pod's rules are in force, for a container that is about to start. `is_first` is whether
    /// none of the pod's has run.
    pub async fn admit(&self, uid: &PodUid, is_first: bool) -> Result<(), Blocker> {
        let Some(guard) = self.is_on().then(|| self.guard(uid)).flatten() else { return Ok(()) };
        let asked = *self.asked.borrow();
        let mut done = self.done.subscribe();
        let _ = timeout(PATIENCE, done.wait_for(|it| it.asked >= asked && it.is_settled)).await;
        let pass = done.borrow().clone();
        let failure = pass.failure.or((pass.asked < asked).then(|| "the kernel has not taken its rules yet".into()));
        if let Some(why) = failure.filter(|_| self.guard(uid).is_some_and(|it| !it.is_open())) {
            return Err(Blocker::failed(why).within("its NetworkPolicy cannot be enforced"));
        }
        if is_first && !lock(&self.state).cleared.contains(uid) {
            // That takes the kernel ten milliseconds, and an old connection gives nothing where a new one would pass.
            if !pass.is_all_open || pass.asked < asked {
                let forgotten = urgent(move || conntrack::forget_all_of(&guard.addresses)).await;
                forgotten.map_err(|why| {
                    Blocker::failed(why).within("cannot end the connections of its address's last pod")
                })?;
            }
            lock(&self.state).cleared.insert(uid.clone());
            // After a power cut with no uplink, it would be shut in.
            self.handles.store.disk.flush_briefly().await;
        }
        Ok(())
    }

    pub fn guard(&self, uid: &PodUid) -> Option<Guard> {
        let state = lock(&self.state);
        Some(guard(&state.known, &Vec::from_iter(state.members.values()), state.members.get(uid)?))
    }

    /// The pod of this node that has an address, by its title.
    pub fn holder(&self, ip: IpAddr) -> Option<(String, Guard)> {
        let holds = |it: &(&PodUid, &Member)| it.1.address.addresses.contains(&ip);
        let (uid, title) = lock(&self.state).members.iter().find(holds).map(|(uid, it)| (uid.clone(), it.title()))?;
        Some((title, self.guard(&uid)?))
    }
}

/// The node's own services, which every pod may call.
pub(crate) fn exempt(settings: &Settings) -> Vec<std::net::SocketAddr> {
    let own = &settings.own;
    let api = holdfast_core::edge::local_api::steering::OWN.map(|ip| (ip, own.local_api.port.get()).into());
    api.into_iter()
        .filter(|_| own.local_api.enabled)
        .chain(own.dns.enabled.then(|| (own.dns.address, 53).into()))
        .collect()
}
