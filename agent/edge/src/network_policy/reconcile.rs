//! Keeps the watches and the table in line with the node's pods, and says how that stands.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use holdfast_apiserver::events::Subject;
use holdfast_cni::built_in::Port;
use holdfast_core::edge::network_policy::guard::{Guard, Isolation, guard};
use holdfast_core::edge::network_policy::known::{Member, Query};
use holdfast_core::model::PodUid;
use holdfast_core::report::status::Part;
use holdfast_host::task::{Task, blocking, changed, lock, until};
use holdfast_store::disk::Shelf;
use tokio::time::Instant;

use super::feed::{self, Trouble};
use super::{Enforcer, Pass, State, exempt, ports, rules};
use crate::Error;
use crate::netfilter::{self, CHECK};

/// How often what no pod needs any more is forgotten. Manifests have long been read by the first time.
const SWEEP: Duration = Duration::from_secs(60);

struct Reconciler {
    enforcer: Arc<Enforcer>,
    watches: BTreeMap<Query, Task>,
    kernel: netfilter::Handle,
    /// What the table holds.
    applied: Option<Vec<Guard>>,
    /// Likewise, by their sandboxes.
    ports: BTreeMap<String, Port>,
    /// When a worker first told of a pod.
    first_seen: Option<Instant>,
    /// The pods that have had an event, and what it said.
    warned: BTreeMap<PodUid, String>,
}

pub async fn run(enforcer: Arc<Enforcer>) {
    let mut asked = enforcer.asked.subscribe();
    let mut roster = enforcer.handles.store.roster.subscribe();
    let kernel = netfilter::Handle::new(rules::TABLES);
    let (watches, ports, warned) = Default::default();
    let mut own = Reconciler { enforcer, watches, kernel, applied: None, ports, first_seen: None, warned };
    let mut registered = own.enforcer.handles.node.registered.subscribe();
    let mut sweep_due = Instant::now() + SWEEP;
    let mut check_due = Instant::now() + CHECK;
    loop {
        let number = *asked.borrow_and_update();
        let pass = own.pass(number).await;
        own.enforcer.done.send_replace(pass);
        loop {
            tokio::select! {
                () = changed(&mut asked) => break,
                () = changed(&mut roster) => break,
                // A static pod is published only once the Node is known.
                () = changed(&mut registered) => break,
                () = until(Some(sweep_due)) => {
                    sweep_due = Instant::now() + SWEEP;
                    break own.sweep();
                }
                () = until(own.enforcer.is_on().then_some(check_due)) => {
                    check_due = Instant::now() + CHECK;
                    if !own.is_whole().await {
                        break;
                    }
                }
            }
        }
    }
}

impl Reconciler {
    fn wanted(&self) -> BTreeSet<Query> {
        let listed = Vec::from_iter(self.enforcer.listed().values().filter_map(|it| Member::of(it, "", None)));
        let state = lock(&self.enforcer.state);
        let mut all = state.known.wanted(state.members.values().chain(&listed));
        all.retain(|it| self.enforcer.is_on() || matches!(it, Query::Policies(_)));
        all
    }

    async fn pass(&mut self, asked: u64) -> Pass {
        let enforcer = self.enforcer.clone();
        let wanted = self.wanted();
        // A watch that is no longer needed lasts until the sweep, and its answer with it, so no answer goes stale.
        for query in &wanted {
            self.watches
                .entry(query.clone())
                .or_insert_with(|| Task::spawn(feed::run(enforcer.clone(), query.clone())));
        }
        let (guards, is_settled) = {
            let state = lock(&enforcer.state);
            let members = Vec::from_iter(state.members.values());
            let guards = BTreeMap::from_iter(
                state.members.iter().map(|(uid, it)| (uid.clone(), guard(&state.known, &members, it))),
            );
            let is_answered = |it| state.known.0.contains_key(it) || state.troubles.contains_key(it);
            (guards, enforcer.api.is_down() || wanted.iter().all(is_answered))
        };
        // Pods that ran before the setting was on are not shut in for the moment that it takes to hear of them.
        if enforcer.is_on() && !rules::TABLES.is_marked() && !self.is_acquainted(is_settled) {
            let why = "the node's pods and their policies are still being read";
            return Pass {
                asked,
                is_settled: false,
                is_all_open: false,
                failure: Some(why.into()),
                line: Some(Part::new(why.into(), None)),
            };
        }
        let failure = match enforcer.is_on() {
            true => self.enforce(&guards).await.err().map(|it| it.to_string()),
            false => Some("networkPolicy.enabled is not set on this node".into()),
        };
        let line = self.report(&guards, &wanted, failure.as_deref());
        Pass { asked, is_settled, is_all_open: guards.values().all(Guard::is_open), failure, line }
    }

    async fn enforce(&mut self, guards: &BTreeMap<PodUid, Guard>) -> Result<(), Error> {
        let guards = Vec::from_iter(guards.values().filter(|it| !it.addresses.is_empty()).cloned());
        netfilter::filter_bridges().await?;
        if self.learn_ports().await || self.applied.as_ref() != Some(&guards) {
            self.applied = None;
            let (mut changes, size) = rules::replacement(&guards, &exempt(&self.enforcer.handles.settings));
            let (more, more_size) = ports::replacement(self.ports.values());
            changes.extend(more);
            self.kernel.run(move |it| it.replace(changes, size + more_size)).await?;
            self.applied = Some(guards);
        }
        Ok(())
    }

    /// Returns whether they have changed.
    async fn learn_ports(&mut self) -> bool {
        let mut wanted =
            BTreeSet::from_iter(lock(&self.enforcer.state).members.values().flat_map(|it| it.sandbox.clone()));
        let gone = self.ports.extract_if(.., |sandbox, _| !wanted.remove(sandbox)).count();
        let folder = self.enforcer.handles.settings.own.cni.state_dir.clone();
        let kept = self.ports.len();
        if !wanted.is_empty() {
            let read = move |sandbox: String| Port::of(&folder, &sandbox).map(|it| (sandbox, it));
            self.ports.extend(blocking(|| Vec::from_iter(wanted.into_iter().filter_map(read))).await);
        }
        gone > 0 || self.ports.len() > kept
    }

    /// Whether the pods that already run have been seen, and their policies heard. A node waits only so long for that.
    fn is_acquainted(&mut self, is_settled: bool) -> bool {
        let listed = self.enforcer.listed();
        let state = lock(&self.enforcer.state);
        let are_seen = listed.iter().all(|(uid, it)| it.spec.host_network || state.members.contains_key(uid));
        self.first_seen = self.first_seen.or((!state.members.is_empty()).then(Instant::now));
        (is_settled && are_seen) || self.first_seen.is_some_and(|it| it.elapsed() > super::PATIENCE / 2)
    }

    async fn is_whole(&mut self) -> bool {
        if self.applied.is_some()
            && self.kernel.has_news()
            && !matches!(self.kernel.run(|it| it.is_whole()).await, Ok(true))
        {
            let why = "another program changed the rules for NetworkPolicy, so they are made anew";
            self.enforcer.handles.events.warning(
                Subject::node(&self.enforcer.handles.node.name),
                "PolicyRulesLost",
                why,
            );
            self.applied = None;
        }
        self.applied.is_some()
            && netfilter::filter_bridges().await.is_ok()
            && self.enforcer.done.borrow().failure.is_none()
    }

    fn sweep(&mut self) {
        let enforcer = self.enforcer.clone();
        let disk = &enforcer.handles.store.disk;
        if disk.is_partial(&[Shelf::Pods, Shelf::Manifests]) {
            return;
        }
        // Those that went while no agent ran, or that the runtime has lost, have had no worker to say so.
        let mut present = BTreeSet::from_iter(enforcer.listed().into_keys());
        present.extend(enforcer.handles.pods.all().iter().map(|it| it.pod.uid().clone()));
        let gone = Vec::from_iter(lock(&enforcer.state).members.keys().filter(|it| !present.contains(it)).cloned());
        gone.iter().for_each(|it| enforcer.leave(it));
        let wanted = self.wanted();
        self.watches.retain(|it, _| wanted.contains(it));
        let mut state = lock(&enforcer.state);
        state.troubles.retain(|it, _| wanted.contains(it));
        state.known.0.extract_if(.., |it, _| !wanted.contains(it)).for_each(|(it, _)| feed::store(disk, &it, None));
    }

    /// Warns each pod whose policy does not hold as it is written, and returns the line for `status`.
    fn report(
        &mut self,
        guards: &BTreeMap<PodUid, Guard>,
        wanted: &BTreeSet<Query>,
        failure: Option<&str>,
    ) -> Option<Part> {
        let enforcer = &self.enforcer;
        let listed = enforcer.listed();
        let state = lock(&enforcer.state);
        let is_selected = |it: &Guard| it.isolation.iter().any(|it| matches!(it, Isolation::By(_)));
        let grievance = |uid: &PodUid, guard: &Guard| match failure {
            Some(why) if is_selected(guard) => Some(format!("a NetworkPolicy selects it, and is not enforced: {why}")),
            None if guard.isolation[0] == Isolation::Unheard => {
                let why = state.troubles.get(&Query::Policies(state.members.get(uid)?.namespace.clone()))?;
                Some(format!("it is shut in until its namespace's policies are heard: {why}"))
            }
            _ => None,
        };
        let grievances =
            BTreeMap::from_iter(guards.iter().filter_map(|(uid, it)| Some((uid.clone(), grievance(uid, it)?))));
        for (uid, why) in grievances.iter().filter(|(uid, why)| self.warned.get(uid) != Some(why)) {
            listed.get(uid).inspect(|pod| enforcer.handles.events.warning(Subject::pod(pod), "PolicyNotEnforced", why));
        }
        self.warned = grievances;
        let of_pod =
            self.warned.iter().find_map(|(uid, why)| Some(format!("{}: {why}", state.members.get(uid)?.title())));
        if !enforcer.is_on() {
            return of_pod.map(|why| Part::new(String::new(), Some(why)));
        }
        let isolated = guards.values().filter(|it| is_selected(it)).count();
        let detail = format!("policies isolate {isolated} of {} pods", guards.len());
        Some(Part::new(detail, of_pod.or(failure.map(Into::into)).or_else(|| refusal(&state, wanted))))
    }
}

/// An outage has its own line.
fn refusal(state: &State, wanted: &BTreeSet<Query>) -> Option<String> {
    let mut all = wanted.iter().filter_map(|it| state.troubles.get(it)).chain(&state.unpublished);
    all.find(|it| **it != Trouble::Offline).map(Trouble::to_string)
}
