//! `holdfast-cloud peer-health`: asks a site about the nodes that the cloud misses, counts the votes, and shields those
//! that their peers see. See `docs/tasks/peer-health.md`.
//!
//! Every replica counts for itself, so a verdict lives in memory and ends with its votes. Only the leader writes.

mod authority;
mod census;
mod duties;
mod shield;
mod tally;
mod webhook;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use clap::{ArgMatches, Command};
use holdfast_controller::flags::{flag, value};
use holdfast_controller::leader::Leadership;
use holdfast_controller::listen;
use holdfast_controller::mirror::{Mirror, Scope, slim_node};
use holdfast_controller::monitor::{Subject, Unready};
use holdfast_controller::part::{Part, lock};
use holdfast_formats::exposition::Page;
use holdfast_formats::names::is_label_key;
use holdfast_formats::peers::{NAMESPACE, QUESTION, SITE_ID, SITE_LABEL, VOTES_ANNOTATION};
use holdfast_kube::{annotation, entry};
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::{ConfigMap, Node};
use tokio_rustls::TlsAcceptor;

use self::census::Sites;
use self::tally::{Standing, Tally};

const NAME: &str = "holdfast-peer-health";
const TICK: Duration = Duration::from_secs(1);
/// Questions and votes come by two watches, so a vote waits this long for its question.
const SKEW: Duration = Duration::from_millis(500);

struct Health {
    site_label: String,
    nodes: Mirror<Node>,
    leases: Mirror<Lease>,
    notices: Mirror<ConfigMap>,
    /// `Err` says why there has been no count yet.
    count: Mutex<Result<Arc<Count>, Unready>>,
    /// Votes that were not counted, by the cause.
    refused: Mutex<BTreeMap<&'static str, u64>>,
    acceptor: Mutex<Result<TlsAcceptor, Unready>>,
    leadership: Leadership,
}

struct Count {
    at: Instant,
    sites: Sites,
    /// Of each node that is missed.
    standings: BTreeMap<String, Standing>,
}

pub fn command() -> Command {
    let label = |text: &str| if is_label_key(text) { Ok(text.to_owned()) } else { Err("expected a label's key") };
    Command::new("peer-health")
        .about("Keep the pods of a node that the cloud has lost and its peers still see")
        .args([
            flag("site-label", "Nodes with one value of this label are a site")
                .default_value(SITE_LABEL)
                .value_parser(label),
            flag("webhook-address", "Where to serve the admission webhooks")
                .default_value(":8443")
                .value_parser(listen::address),
        ])
        .args(Part::flags(":8141"))
}

pub async fn run(matches: &ArgMatches) -> anyhow::Result<()> {
    let part = Part::start(matches).await?;
    let listener = listen::bind(value(matches, "webhook-address")?, "the webhooks")?;
    let api = &part.api;
    // It counts by the clock, so no change wakes it.
    let wake = &Arc::default();
    let health = Arc::new(Health {
        site_label: value(matches, "site-label")?,
        nodes: Mirror::follow(api, Scope { trim: slim_node, ..Scope::default() }, wake),
        leases: Mirror::follow(api, Scope { namespace: census::LEASES, trim: slim_lease, ..Scope::default() }, wake),
        notices: Mirror::follow(api, Scope { namespace: NAMESPACE, labels: SITE_ID, ..Scope::default() }, wake),
        count: Mutex::new(Err("starting".into())),
        refused: Mutex::default(),
        acceptor: Mutex::new(Err("the webhooks have no certificate yet".into())),
        leadership: Leadership::default(),
    });
    part.monitor.show(health.clone());
    tokio::spawn(webhook::serve(health.clone(), listener));
    tokio::spawn(health.clone().recount_forever());
    tokio::select! {
        never = authority::maintain(&part, &health.acceptor) => match never {},
        outcome = health.leadership.hold(&part, NAME, async || duties::perform(&health, api).await) => outcome,
    }
}

fn slim_lease(mut lease: Lease) -> Lease {
    lease.metadata.owner_references = None;
    lease.metadata.labels = None;
    lease.metadata.annotations.iter_mut().for_each(|all| all.retain(|key, _| key == VOTES_ANNOTATION));
    lease
}

impl Health {
    /// The last count, unless counting has stalled.
    fn count(&self) -> Result<Arc<Count>, Unready> {
        let count = lock(&self.count).clone()?;
        if count.at.elapsed() < 10 * TICK { Ok(count) } else { Err("the count is out of date".into()) }
    }

    async fn recount_forever(self: Arc<Self>) {
        let mut tallies = BTreeMap::new();
        let mut read_until = Instant::now();
        loop {
            let count = tokio::task::block_in_place(|| self.recount(&mut tallies, &mut read_until));
            *lock(&self.count) = count.map(Arc::new);
            tokio::time::sleep(TICK).await;
        }
    }

    /// `read_until` is the moment up to which the Leases' changes have been read.
    fn recount(&self, tallies: &mut BTreeMap<String, Tally>, read_until: &mut Instant) -> Result<Count, Unready> {
        let now = Instant::now();
        let nodes = self.nodes.objects()?;
        let leases = self.leases.objects()?;
        let notices = self.notices.objects()?;
        let sites = census::take(&self.site_label, &nodes, &leases, now);
        let unread = std::mem::replace(read_until, now.checked_sub(SKEW).unwrap_or(now))..*read_until;
        tallies.retain(|id, _| sites.get(id).is_some_and(|it| !it.missed.is_empty()));
        let mut standings = BTreeMap::new();
        for (id, site) in sites.iter().filter(|(_, it)| !it.missed.is_empty()) {
            let tally = tallies.entry(id.clone()).or_default();
            if let Some(notice) = notices.get(&format!("{NAMESPACE}/{QUESTION}-{id}")).filter(|it| it.was_watched)
                && let Ok(question) = serde_json::from_str(entry(&notice.object, QUESTION))
            {
                tally.pose(question, notice.since);
            }
            for lease in site
                .roster
                .keys()
                .filter_map(|it| census::lease_of(it, &leases))
                .filter(|it| unread.contains(&it.since))
            {
                for cause in
                    tally.hear(annotation(&*lease.object, VOTES_ANNOTATION).unwrap_or_default(), &site.roster, now)
                {
                    *lock(&self.refused).entry(cause).or_default() += 1;
                }
            }
            standings.extend(tally.standings(site, now));
        }
        Ok(Count { at: now, sites, standings })
    }
}

impl Subject for Health {
    fn ready(&self) -> Result<(), Unready> {
        self.count().and(lock(&self.acceptor).clone()).map(drop)
    }

    fn metrics(&self, page: &mut Page) {
        self.leadership.metrics(page);
        let count = self.count().ok();
        page.family("holdfast_peer_sites", "gauge", "Sites.").sample(&[], count.as_ref().map(|it| it.sites.len()));
        page.family("holdfast_peer_missed_nodes", "gauge", "Nodes that the cloud misses, by their peers' verdict.");
        for verdict in tally::VERDICTS {
            let nodes = count.as_ref().map(|it| it.standings.values().filter(|it| it.verdict == verdict).count());
            page.sample(&[("verdict", verdict.word())], nodes);
        }
        page.family("holdfast_peer_refused_votes_total", "counter", "Votes that were not counted.");
        lock(&self.refused).iter().for_each(|(cause, count)| page.sample(&[("cause", cause)], Some(count)));
    }
}
