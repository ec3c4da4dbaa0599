//! Keeps the zone fresh from the API server, and on disk.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use holdfast_core::edge::dns::zone::{ServiceName, Zone, read_service, read_slice};
use http::StatusCode;

use crate::agent::Agent;
use crate::api::Error;
use crate::api::watch::{Change, follow};
use crate::store::disk::{Disk, Shelf};
use crate::task::{Complaint, lock};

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
}

pub fn start(agent: &Agent) -> Arc<Mutex<Feed>> {
    let disk = agent.store.disk.clone();
    let zone = agent.api.as_ref().map(|_| Zone::restore(disk.load(Shelf::Dns))).unwrap_or_default();
    // Every cluster has a Service, and a node with no cluster and nobody to ask has none.
    let is_held = !zone.services().is_empty() || (agent.api.is_none() && agent.settings.cluster_dns.is_empty());
    let sources = [if is_held { Source::Held } else { Source::Unheard }; 2];
    let (unwritten, complaint) = Default::default();
    let feed = Arc::new(Mutex::new(Feed { zone, disk, sources, unwritten, complaint }));
    if let Some(api) = agent.api.clone() {
        let feed = feed.clone();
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
    feed
}

impl Feed {
    /// `None` where the node cannot answer for the cluster.
    pub fn zone(&self) -> Option<&Zone> {
        (self.sources == [Source::Held; 2]).then_some(&self.zone)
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
            for name in std::mem::take(&mut self.unwritten) {
                self.disk.set(Shelf::Dns, &format!("{}/{}", name.0, name.1), self.zone.stored(&name).as_ref());
            }
        }
    }

    fn failed(&mut self, source: usize, error: &Error) {
        let held = matches!(self.sources[source], Source::Held | Source::Forbidden { held: true });
        self.sources[source] = if error.is(StatusCode::FORBIDDEN) {
            self.complaint.raise(
                "dns: this node may not read Services and EndpointSlices, so cluster names go to the cluster's DNS \
                 and fail offline. Run: kubectl apply -f deploy/dns-role.yaml"
                    .into(),
            );
            Source::Forbidden { held }
        } else {
            error.complain(&mut self.complaint, "read the records for DNS");
            if held { Source::Held } else { Source::Unheard }
        };
    }
}
