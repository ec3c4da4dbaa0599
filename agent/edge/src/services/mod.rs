//! Keeps the host's rules for Services in line with the feed, in kube-proxy's place. See `docs/tasks/services.md`.

mod health;
mod kernel;
mod place;
mod rival;
mod rules;
mod site;

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use holdfast_apiserver::events::{Events, Subject};
use holdfast_apiserver::{Api, State};
use holdfast_core::edge::services::route::{self, Place};
use holdfast_core::edge::services::table::{Edit, Table};
use holdfast_core::report::status::Part;
use holdfast_core::settings::Settings;
use holdfast_host::task::{changed, lock, urgent};
use holdfast_state::node::NodeState;
use holdfast_state::pods::PodRegistry;
use holdfast_store::Store;
use tokio::sync::{oneshot, watch};
use tokio::time::{Instant, sleep_until, timeout};

use self::health::Health;
pub(crate) use self::place::place;
use self::rival::Rival;
use crate::Error;
use crate::feed::{Feed, Unheard};
use crate::netfilter::{self, CHECK, Kernel};

/// A rival with eBPF or the old iptables changes no table of nftables, so only a look among the processes finds it.
const SEARCH: Duration = Duration::from_secs(60);
/// Making this many things in the kernel leaves memory that is worth giving back.
const BURST: usize = 1000;
/// Pods wait this long at most for the stored rules.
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
    /// The line of the link's other nodes in `status`.
    pub site: watch::Sender<Option<Part>>,
    /// Its line in `status`.
    pub services: watch::Sender<Option<Part>>,
    /// Told when many Services have changed at once, and their records are written.
    pub bursts: watch::Sender<()>,
}

struct Proxy {
    handles: Arc<Handles>,
    feed: Arc<Mutex<Feed>>,
    kernel: netfilter::Handle,
    /// What the kernel holds. `None` has it replaced whole.
    applied: Option<(Place, Table)>,
    rival: Rival,
    /// When to look for a rival, though no table has changed.
    search_due: Instant,
    health: Health,
    /// Why pods on one bridge cannot reach each other's Services.
    bridges: Option<String>,
}

/// Returns once the stored rules are in force. Where the part is off, it removes what an earlier start left.
pub async fn start(handles: Arc<Handles>, feed: Option<Arc<Mutex<Feed>>>) {
    let Some((news, feed)) = feed.and_then(|it| Some((lock(&it.clone()).news_for_rules()?, it))) else {
        if handles.settings.own.services.enabled {
            tracing::warn!("services: they stay off, as the node is standalone");
        }
        if let Err(why) = urgent(remove).await {
            tracing::warn!("services: {why}");
        }
        return;
    };
    handles.api.clone().map(|api| tokio::spawn(site::run(handles.clone(), api, feed.clone())));
    let (began, first_pass) = oneshot::channel::<()>();
    tokio::spawn(async move {
        let mut registered = handles.node.registered.subscribe();
        let mut facts = handles.node.facts.clone();
        let mut proxy = Proxy {
            health: Health::new(handles.clone()),
            bridges: None,
            handles,
            feed,
            kernel: netfilter::Handle::new(rules::TABLES),
            applied: None,
            rival: Rival::Absent,
            search_due: Instant::now(),
        };
        let mut began = Some(began);
        let mut check_due = Instant::now();
        loop {
            let is_due = check_due <= Instant::now();
            let outcome = proxy.pass(is_due).await;
            if is_due {
                check_due = Instant::now() + CHECK;
            }
            proxy.report(outcome);
            began.take();
            tokio::select! {
                () = news.notified() => {}
                () = changed(&mut registered) => {}
                () = changed(&mut facts) => {}
                () = sleep_until(check_due) => {}
            }
        }
    });
    let _ = timeout(PATIENCE, first_pass).await;
}

/// The name of another program that serves Services here. It blocks.
pub fn rival() -> Option<String> {
    match rival::look(&holdfast_cni::kernel::nftables::Nftables::open().ok()?, true) {
        Rival::Serving(process) => Some(process.name),
        _ => None,
    }
}

/// Whether this boot has had rules, which may be more complete than the store.
pub(crate) fn has_had_rules() -> bool {
    rules::TABLES.is_marked()
}

/// Removes the tables, if this boot has had them. It blocks.
pub fn remove() -> Result<(), Error> {
    rules::TABLES.remove()
}

impl Proxy {
    /// Returns how things stand, in words.
    async fn pass(&mut self, is_check_due: bool) -> Result<String, Error> {
        let checked = if is_check_due { self.check().await } else { Ok(()) };
        if self.rival != Rival::Absent {
            // It needs the same ports.
            self.health.listen(&BTreeSet::new()).await?;
        }
        if let Rival::Serving(process) = &self.rival {
            return checked
                .map(|()| format!("{} serves this node, so holdfast has no rules for Services", process.name));
        }
        let place = place(&self.handles.settings, &self.handles.node)?;
        let mut addresses = place.node_port_addresses.clone();
        let synced = self.sync(place).await;
        self.health.set_in_force(self.applied.is_some());
        let count = synced?;
        if self.rival == Rival::Absent {
            addresses.insert(std::net::Ipv4Addr::LOCALHOST.into());
            self.health.listen(&addresses).await?;
        }
        checked?;
        lock(&self.feed).refusal().map_or(Ok(()), |why| Err(Error::Unheard(Unheard::Refused(why))))?;
        let waiting = if self.rival == Rival::Starting { ", until kube-proxy has its own" } else { "" };
        Ok(format!("rules for {count} Service{}{waiting}", if count == 1 { "" } else { "s" }))
    }

    /// Looks for what other programs have done.
    async fn check(&mut self) -> Result<(), Error> {
        if !matches!(self.rival, Rival::Serving(_)) {
            self.bridges = netfilter::filter_bridges().await.err().map(|it| it.to_string());
        }
        let is_quiet = match &self.rival {
            Rival::Serving(process) => process.is_running(),
            Rival::Starting => false,
            Rival::Absent => Instant::now() < self.search_due && !self.kernel.has_news(),
        };
        if is_quiet {
            return Ok(());
        }
        self.search_due = Instant::now() + SEARCH;
        let is_online = self.handles.api.as_ref().is_some_and(|it| *it.state().borrow() == State::Up);
        let is_applied = self.applied.is_some();
        let look = move |kernel: &mut Kernel| match rival::look(&kernel.nftables, is_online) {
            // Open connections keep their translation, as its hooks stay.
            rival @ Rival::Serving(_) => kernel.clear().map(|()| (rival, false)),
            rival => Ok((rival, is_applied && kernel.is_whole()?)),
        };
        let is_whole;
        (self.rival, is_whole) = self.kernel.run(look).await?;
        if is_applied && !is_whole && !matches!(self.rival, Rival::Serving(_)) {
            let subject = Subject::node(&self.handles.node.name);
            self.handles.events.warning(
                subject,
                "ServiceRulesLost",
                "another program changed the rules for Services, so they are made anew",
            );
        }
        self.applied.take_if(|_| !is_whole);
        Ok(())
    }

    /// Returns how many Services have rules.
    async fn sync(&mut self, place: Place) -> Result<usize, Error> {
        let is_whole = self.applied.is_none();
        let outcome = self.apply(place.clone()).await;
        // A change fails where someone has taken away what it names.
        if outcome.is_err() && !is_whole && self.applied.is_none() { self.apply(place).await } else { outcome }
    }

    async fn apply(&mut self, place: Place) -> Result<usize, Error> {
        let (earlier, mut table) = self.applied.take().map(|(place, table)| (Some(place), table)).unwrap_or_default();
        let edit = {
            let mut feed = lock(&self.feed);
            let (zone, mut names) = feed.changes_for_rules().map_err(Error::Unheard)?;
            if earlier.as_ref() != Some(&place) {
                names.extend(zone.services().keys().cloned());
            }
            earlier.is_none().then(|| self.health.forget_all());
            table.update(names.into_iter().map(|name| {
                self.health.set(&name, route::health_check(zone, &name, &place.node));
                let routes = route::routes(zone, &name, &place);
                (name, routes)
            }))
        };
        if edit.added.len() + edit.removed.len() >= BURST {
            let handles = self.handles.clone();
            tokio::spawn(async move {
                // The store begins to write only after a pause.
                tokio::time::sleep(CHECK).await;
                let _ = handles.store.disk.flush().await;
                handles.bursts.send_replace(());
            });
        }
        let count = table.services();
        let is_alone = self.rival == Rival::Absent;
        let aftermath = match earlier {
            Some(_) if edit == Edit::default() => Ok(()),
            Some(_) => {
                self.kernel.run(move |it| kernel::change(it, &edit).map(|()| kernel::forget_flows(&edit.flows))).await?
            }
            None => {
                let replace = move |kernel: &mut Kernel| {
                    kernel::replace(kernel, &edit)?;
                    let removed = if is_alone { rival::remove_leftovers(&kernel.nftables) } else { Ok(()) };
                    Ok(kernel::forget_flows(&edit.flows).and(removed))
                };
                self.kernel.run(replace).await?
            }
        };
        self.applied = Some((place, table));
        aftermath.unwrap_or_else(|errno| {
            tracing::warn!("services: stale UDP flows or kube-proxy's rules may remain: {errno}")
        });
        Ok(count)
    }

    fn report(&self, outcome: Result<String, Error>) {
        let is_expected = matches!(outcome, Err(Error::Unheard(Unheard::NotYet)));
        let is_serving = !matches!(self.rival, Rival::Serving(_));
        let part = match outcome {
            Ok(detail) => Part::new(detail, self.bridges.clone().filter(|_| is_serving)),
            Err(why) => Part::new(String::new(), Some(why.to_string())),
        };
        let earlier = self.handles.services.send_replace(Some(part.clone())).unwrap_or_default();
        match part.problem {
            Some(why) if Some(&why) != earlier.problem.as_ref() && !is_expected => {
                self.handles.events.warning(Subject::node(&self.handles.node.name), "ServicesFailed", why);
            }
            None if !is_serving && part.detail != earlier.detail => tracing::info!("services: {}", part.detail),
            _ => {}
        }
    }
}
