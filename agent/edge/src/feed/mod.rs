//! Keeps the cluster's Services fresh from the API server, and on disk, for their rules, for DNS and for sites.

mod mates;

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use holdfast_apiserver::Api;
use holdfast_apiserver::Error;
use holdfast_apiserver::watch::{Change, follow};
use holdfast_core::edge::local_api::confine::{self, View};
use holdfast_core::edge::services::settings::Share;
use holdfast_core::edge::services::sighting::Sightings;
use holdfast_core::edge::zone::{Covers, ServiceName, Uses, Zone, read_service, read_slice};
use holdfast_core::settings::Settings;
use holdfast_formats::readiness::Verdicts;
use holdfast_host::task::{Complaint, lock};
use holdfast_state::node::NodeState;
use holdfast_store::Store;
use holdfast_store::disk::{Disk, Shelf};
use http::StatusCode;
use tokio::sync::{Notify, watch};

use crate::local_api::LocalApi;

const GENERATION: &str = "site-generation";

/// The other parts that this one uses.
pub struct Handles {
    pub settings: Arc<Settings>,
    pub node: Arc<NodeState>,
    /// `None` when standalone.
    pub api: Option<Api>,
    pub store: Arc<Store>,
    pub local_api: Option<Arc<LocalApi>>,
}

#[derive(Clone, Copy, PartialEq)]
enum Source {
    Unheard,
    /// Listed, in this run or an earlier one.
    Held,
    /// What is held goes stale while the cluster's own DNS can be asked.
    Refused {
        held: bool,
    },
}

pub struct Feed {
    zone: Zone,
    disk: Disk,
    /// For each share: Services, and EndpointSlices.
    sources: Vec<Source>,
    /// Half a zone on disk would be taken for a whole one at the next start.
    unwritten: BTreeSet<ServiceName>,
    complaint: Complaint,
    /// `None` where sites are off.
    sites: Option<Sites>,
    /// `None` where the node has no rules of its own for Services.
    rules: Option<Rules>,
}

struct Rules {
    changed: BTreeSet<ServiceName>,
    news: Arc<Notify>,
    /// The sources that must be listed first. Records from before the rules were on have no endpoints.
    awaited: BTreeSet<usize>,
}

/// Why the cluster's Services are not known.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Unheard {
    #[error("the cluster's Services have not been heard yet")]
    NotYet,
    #[error("{0}")]
    Refused(String),
}

struct Sites {
    /// What the local API shows. It has none until the Services are known.
    view: watch::Sender<Option<Arc<View>>>,
    /// It goes on from that of the last start, since callers outlive the agent.
    generation: u64,
    /// Other keys may be in use.
    news: Arc<Notify>,
}

/// `None` where nothing that is on needs it.
pub fn start(handles: &Arc<Handles>) -> Option<Arc<Mutex<Feed>>> {
    let disk = handles.store.disk.clone();
    let own = &handles.settings.own;
    let uses = Uses {
        sites: own.sites.enabled && handles.api.is_some(),
        rules: own.services.enabled && handles.api.is_some(),
    };
    (uses.sites || uses.rules || own.dns.enabled).then_some(())?;
    let mut zone = handles.api.as_ref().map(|_| Zone::restore(disk.load(Shelf::Dns))).unwrap_or_default();
    let sites = uses.sites.then(|| {
        zone.mates = mates::stored(&disk);
        let view = handles.local_api.as_ref().map(|it| it.view.clone()).unwrap_or_default();
        Sites { view, generation: disk.load_one(Shelf::Node, GENERATION).unwrap_or_default(), news: Arc::default() }
    });
    let shares = own.services.scope.shares();
    let is_outside = |name: &ServiceName| !shares.iter().any(|it| it.covers(name));
    let unwritten = zone.list_services(Vec::new(), &is_outside);
    zone.list_slices(Vec::new(), &is_outside);
    // Every cluster has a Service, and a node with no cluster and nobody to ask has none.
    let is_held = !zone.services().is_empty() || (handles.api.is_none() && handles.settings.cluster_dns.is_empty());
    let sources = vec![if is_held { Source::Held } else { Source::Unheard }; 2 * shares.len()];
    let rules = uses.rules.then(|| {
        let was_on = zone.services().values().any(|it| it.routing.is_some())
            && !(disk.is_partial(&[Shelf::Dns]) && crate::services::has_had_rules());
        let awaited = (0..sources.len()).filter(|_| !was_on).collect();
        Rules { changed: BTreeSet::new(), news: Arc::default(), awaited }
    });
    let news = sites.as_ref().map(|it| it.news.clone());
    let complaint = Complaint::default();
    let feed = Arc::new(Mutex::new(Feed { zone, disk, sources, unwritten, complaint, sites, rules }));
    lock(&feed).show();
    if let Some(api) = &handles.api {
        news.map(|news| tokio::spawn(mates::run(handles.clone(), api.clone(), feed.clone(), news)));
        for (number, share) in shares.into_iter().enumerate() {
            tokio::spawn(follow_share(api.clone(), feed.clone(), uses, share, 2 * number));
        }
    }
    Some(feed)
}

/// `source` is the place of its Services among the feed's sources. Its slices have the next.
async fn follow_share(api: Api, feed: Arc<Mutex<Feed>>, uses: Uses, share: Share, source: usize) {
    let read_service = |object| {
        let mut named = read_service(object);
        named.1.trim(uses);
        named
    };
    let read_slice = |object| {
        let mut named = read_slice(object);
        named.2.trim(uses);
        named
    };
    let fields = share.fields();
    let path = share.path("/api/v1", "services");
    let services = follow(&api, &path, &fields, read_service, |change| {
        let put = |zone: &mut Zone, (name, service), exists: bool| zone.put_service(name, exists.then_some(service));
        lock(&feed).take(source, &share, change, |it| &it.0, Zone::list_services, put);
    });
    let path = share.path("/apis/discovery.k8s.io/v1", "endpointslices");
    let slices = follow(&api, &path, &fields, read_slice, |change| {
        let put = |zone: &mut Zone, (service, name, slice), exists: bool| {
            zone.put_slice(service, name, exists.then_some(slice))
        };
        lock(&feed).take(source + 1, &share, change, |it| &it.0, Zone::list_slices, put);
    });
    tokio::join!(services, slices);
}

impl Feed {
    /// `None` where the node cannot answer for the cluster.
    pub fn zone(&self) -> Option<&Zone> {
        self.sources.iter().all(|it| *it == Source::Held).then_some(&self.zone)
    }

    /// It is told of each change. `None` where the node has no rules of its own for Services.
    pub fn news_for_rules(&self) -> Option<Arc<Notify>> {
        Some(self.rules.as_ref()?.news.clone())
    }

    /// The Services, and those of them that have changed since the last call. Unlike DNS, the rules have nobody else to
    /// ask, so what is held stands while the API server refuses.
    pub fn changes_for_rules(&mut self) -> Result<(&Zone, BTreeSet<ServiceName>), Unheard> {
        let refusal = self.refusal();
        let rules = self.rules.as_mut().filter(|it| it.awaited.is_empty());
        let rules = rules.ok_or(refusal.map_or(Unheard::NotYet, Unheard::Refused))?;
        Ok((&self.zone, std::mem::take(&mut rules.changed)))
    }

    /// Why the API server gives no news, where that is not for want of a link.
    pub fn refusal(&self) -> Option<String> {
        self.sources.iter().any(|it| matches!(it, Source::Refused { .. })).then(|| self.complaint.standing()).flatten()
    }

    /// Takes what the site's nodes see of their pods. Records from before the rules were on do not say which Services ignore that.
    pub fn sight(&mut self, sightings: Sightings) {
        if self.rules.as_ref().is_some_and(|it| it.awaited.is_empty()) {
            let changed = self.zone.sight(sightings);
            (!changed.is_empty()).then(|| self.tell_rules(&changed));
        }
    }

    pub fn verdicts(&self) -> Verdicts {
        self.zone.verdicts()
    }

    fn tell_rules(&mut self, changed: &BTreeSet<ServiceName>) {
        if let Some(rules) = &mut self.rules {
            rules.changed.extend(changed.iter().cloned());
            rules.news.notify_one();
        }
    }

    /// Gives the local API a new view, if what is confined has changed.
    fn show(&mut self) {
        let is_known = self.zone().is_some();
        let Some(sites) = self.sites.as_mut() else { return };
        sites.news.notify_one();
        let scopes = confine::scopes(&self.zone);
        if sites.view.borrow().as_ref().map_or(is_known, |it| it.scopes != scopes) {
            sites.generation = sites.generation.wrapping_add(1);
            self.disk.set(Shelf::Node, GENERATION, Some(&sites.generation));
            sites.view.send_replace(Some(Arc::new(View { generation: sites.generation, scopes })));
        }
    }

    fn take<T>(
        &mut self,
        source: usize,
        share: &Share,
        change: Change<T>,
        service: fn(&T) -> &ServiceName,
        list: fn(&mut Zone, Vec<T>, Covers) -> BTreeSet<ServiceName>,
        put: fn(&mut Zone, T, bool) -> BTreeSet<ServiceName>,
    ) {
        let changed = match change {
            Change::Listed(mut all) => {
                self.sources[source] = Source::Held;
                self.rules.iter_mut().for_each(|it| _ = it.awaited.remove(&source));
                all.retain(|it| share.covers(service(it)));
                list(&mut self.zone, all, &|name| share.covers(name))
            }
            Change::Put(one) | Change::Deleted(one) if !share.covers(service(&one)) => return,
            Change::Put(one) => put(&mut self.zone, one, true),
            Change::Deleted(one) => put(&mut self.zone, one, false),
            Change::Failed(error) => return self.failed(source, &error),
        };
        self.tell_rules(&changed);
        self.unwritten.extend(changed);
        if self.zone().is_some() && self.rules.as_ref().is_none_or(|it| it.awaited.is_empty()) {
            self.complaint.clear();
            if self.sites.as_ref().is_some_and(|it| !self.unwritten.is_empty() || it.view.borrow().is_none()) {
                self.show();
            }
            for name in std::mem::take(&mut self.unwritten) {
                self.disk.set(Shelf::Dns, &format!("{}/{}", name.0, name.1), self.zone.stored(&name).as_ref());
            }
        }
    }

    fn failed(&mut self, source: usize, error: &Error) {
        let held = matches!(self.sources[source], Source::Held | Source::Refused { held: true });
        self.sources[source] = match error {
            Error::Refused(StatusCode::FORBIDDEN, _) => {
                let (part, harm) = match (&self.rules, &self.sites) {
                    (Some(_), _) => ("services", "it cannot keep their rules"),
                    (_, Some(_)) => ("sites", "it cannot tell which endpoints are its site's"),
                    _ => ("dns", "cluster names go to the cluster's DNS and fail offline"),
                };
                self.complaint.raise(format!(
                    "{part}: this node may not read Services and EndpointSlices, so {harm}. \
                     Run: kubectl apply -f deploy/dns-role.yaml"
                ));
                Source::Refused { held }
            }
            Error::Refused(StatusCode::BAD_REQUEST, why) if self.sources.len() > 2 => {
                self.complaint.raise(format!("services.scope.labelSelector: the API server refuses it: {why}"));
                Source::Refused { held }
            }
            _ => {
                error.complain(&mut self.complaint, "read the cluster's Services");
                if held { Source::Held } else { Source::Unheard }
            }
        };
    }
}
