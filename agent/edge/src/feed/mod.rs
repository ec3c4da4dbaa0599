//! Keeps the cluster's Services fresh from the API server, and on disk, for DNS and for sites.

mod mates;

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use holdfast_apiserver::Api;
use holdfast_apiserver::Error;
use holdfast_apiserver::watch::{Change, follow};
use holdfast_core::edge::dns::zone::{ServiceName, Zone, read_service, read_slice};
use holdfast_core::edge::local_api::confine::{self, View};
use holdfast_core::settings::Settings;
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
    Forbidden {
        held: bool,
    },
}

pub struct Feed {
    zone: Zone,
    disk: Disk,
    /// Services, and EndpointSlices.
    sources: [Source; 2],
    /// Half a zone on disk would be taken for a whole one at the next start.
    unwritten: BTreeSet<ServiceName>,
    complaint: Complaint,
    /// `None` where sites are off.
    sites: Option<Sites>,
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
    let is_sited = handles.settings.own.sites.enabled && handles.api.is_some();
    (is_sited || handles.settings.own.dns.enabled).then_some(())?;
    let mut zone = handles.api.as_ref().map(|_| Zone::restore(disk.load(Shelf::Dns))).unwrap_or_default();
    let sites = is_sited.then(|| {
        zone.mates = mates::stored(&disk);
        let view = handles.local_api.as_ref().map(|it| it.view.clone()).unwrap_or_default();
        Sites { view, generation: disk.load_one(Shelf::Node, GENERATION).unwrap_or_default(), news: Arc::default() }
    });
    // Every cluster has a Service, and a node with no cluster and nobody to ask has none.
    let is_held = !zone.services().is_empty() || (handles.api.is_none() && handles.settings.cluster_dns.is_empty());
    let sources = [if is_held { Source::Held } else { Source::Unheard }; 2];
    let (unwritten, complaint) = Default::default();
    let news = sites.as_ref().map(|it| it.news.clone());
    let feed = Arc::new(Mutex::new(Feed { zone, disk, sources, unwritten, complaint, sites }));
    lock(&feed).show();
    if let Some(api) = handles.api.clone() {
        news.map(|news| tokio::spawn(mates::run(handles.clone(), api.clone(), feed.clone(), news)));
        let feed = feed.clone();
        let read_service = move |object| {
            let (name, mut service) = read_service(object);
            service.siting.take_if(|_| !is_sited);
            (name, service)
        };
        let read_slice = move |object| {
            let mut named = read_slice(object);
            (!is_sited).then(|| named.2.forget_sites());
            named
        };
        tokio::spawn(async move {
            let services = follow(&api, "/api/v1/services", "", read_service, |change| {
                lock(&feed).take(0, change, Zone::list_services, |zone, (name, service), exists| {
                    zone.put_service(name, exists.then_some(service))
                });
            });
            let slices = follow(&api, "/apis/discovery.k8s.io/v1/endpointslices", "", read_slice, |change| {
                lock(&feed).take(1, change, Zone::list_slices, |zone, (service, name, slice), exists| {
                    zone.put_slice(service, name, exists.then_some(slice))
                });
            });
            tokio::join!(services, slices)
        });
    }
    Some(feed)
}

impl Feed {
    /// `None` where the node cannot answer for the cluster.
    pub fn zone(&self) -> Option<&Zone> {
        (self.sources == [Source::Held; 2]).then_some(&self.zone)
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
        change: Change<T>,
        list: fn(&mut Zone, Vec<T>) -> BTreeSet<ServiceName>,
        put: fn(&mut Zone, T, bool) -> BTreeSet<ServiceName>,
    ) {
        let changed = match change {
            Change::Listed(all) => {
                self.sources[source] = Source::Held;
                list(&mut self.zone, all)
            }
            Change::Put(one) => put(&mut self.zone, one, true),
            Change::Deleted(one) => put(&mut self.zone, one, false),
            Change::Failed(error) => return self.failed(source, &error),
        };
        self.unwritten.extend(changed);
        if self.zone().is_some() {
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
        let held = matches!(self.sources[source], Source::Held | Source::Forbidden { held: true });
        self.sources[source] = if error.is(StatusCode::FORBIDDEN) {
            self.complaint.raise(match self.sites {
                Some(_) => "sites: this node may not read Services and EndpointSlices, so it cannot tell which \
                            endpoints are its site's. Run: kubectl apply -f deploy/dns-role.yaml"
                    .into(),
                None => "dns: this node may not read Services and EndpointSlices, so cluster names go to the \
                         cluster's DNS and fail offline. Run: kubectl apply -f deploy/dns-role.yaml"
                    .into(),
            });
            Source::Forbidden { held }
        } else {
            error.complain(&mut self.complaint, "read the records for DNS");
            if held { Source::Held } else { Source::Unheard }
        };
    }
}
