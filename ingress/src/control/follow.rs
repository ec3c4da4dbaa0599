//! From the cluster's objects to what is served. Nothing changes until every kind has been listed whole.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use holdfast_controller::collection::Watcher;
use holdfast_controller::monitor::Unready;
use holdfast_controller::part::{Complaints, lock};
use holdfast_kube::Selection;
use tokio::sync::watch;

use super::collection::{self, Collection};
use super::mates::Site;
use super::report::Report;
use super::secrets::{Readable, Secrets};
use super::store::Accepted;
use crate::certificates::Certificates;
use crate::certificates::checksum::{Checksum, Gate, Judgement};
use crate::objects::crds::{OldSecretCheckSum, SecretCheckSum};
use crate::objects::ingress::Ingress;
use crate::objects::route::IngressRoute;
use crate::objects::{All, Delegation, Service, Slice, default_class, namespace_of};
use crate::table::build::Objects;
use crate::table::{Tls, not_opted_in};

/// Changes that come together are applied together.
const GATHER: Duration = Duration::from_millis(10);

pub struct Settings {
    pub class: String,
    pub takes_ingress: bool,
    pub root_namespaces: Vec<String>,
    pub node: String,
    /// The namespace of the set, or the empty one for all. `None` while the checksum is off.
    pub checksum: Option<String>,
}

pub struct Follower {
    settings: Settings,
    watcher: Watcher,
    report: Arc<Report>,
    routes: Arc<Collection<IngressRoute>>,
    ingresses: Collection<Ingress>,
    classes: Collection<Option<String>>,
    services: Collection<Service>,
    slices: Collection<Slice>,
    secrets: Secrets,
    delegations: Collection<Delegation>,
    /// A cluster may serve either version, or both.
    checksums: Vec<Collection<Checksum>>,
    site: Site,
    gate: Gate,
    notes: Complaints,
}

impl Follower {
    pub fn start(settings: Settings, watcher: Watcher, report: Arc<Report>) -> Self {
        let all = Selection::default;
        let checksums = settings.checksum.iter().flat_map(|namespace| {
            let selection = || Selection { namespace: namespace.clone(), ..all() };
            [
                collection::follow(&watcher, selection(), Checksum::read::<SecretCheckSum>),
                collection::follow(&watcher, selection(), Checksum::read::<OldSecretCheckSum>),
            ]
        });
        let routes = Arc::new(collection::follow(&watcher, all(), IngressRoute::read));
        tokio::spawn(report.clone().write_statuses(watcher.api.clone(), routes.clone()));
        let standard = settings.takes_ingress.then(|| {
            (collection::follow(&watcher, all(), Ingress::read), collection::follow(&watcher, all(), default_class))
        });
        let (ingresses, classes) = standard.unwrap_or_default();
        Self {
            services: collection::follow(&watcher, all(), Service::read),
            slices: collection::follow(&watcher, all(), Slice::read),
            secrets: Secrets::start(&watcher),
            delegations: collection::follow(&watcher, all(), Delegation::read),
            checksums: checksums.collect(),
            site: Site::default(),
            gate: Gate::default(),
            notes: Complaints::default(),
            routes,
            ingresses,
            classes,
            settings,
            watcher,
            report,
        }
    }

    /// `accepted` starts with what was on disk.
    pub async fn run(mut self, accepted: watch::Sender<Arc<Accepted>>) -> Infallible {
        loop {
            self.watcher.wake.notified().await;
            tokio::time::sleep(GATHER).await;
            let last = accepted.borrow().clone();
            match self.pass(&last) {
                Ok(new) if new == *last && self.report.proxy.routing().is_some() => {}
                Ok(new) => {
                    accepted.send_replace(Arc::new(new));
                    self.report.proxy.apply(accepted.borrow().clone());
                }
                Err(why) => lock(&self.report.state).waiting = why.to_string(),
            }
        }
    }

    /// Watches the namespaces whose Secrets anything may name.
    fn secrets(&mut self, objects: &Objects, sums: &[All<Checksum>]) -> Result<Readable, Unready> {
        let routes = objects.own_routes().filter(|it| it.1.names_a_secret()).map(|it| it.0);
        let ingresses = objects.own_ingresses().filter(|it| !it.1.tls.is_empty()).map(|it| it.0);
        let others = objects.delegations.keys().chain(sums.iter().flat_map(|it| it.keys())).map(String::as_str);
        let of_the_set = self.settings.checksum.as_deref().filter(|it| !it.is_empty());
        let namespaces = routes.chain(ingresses).chain(others).map(namespace_of).chain(of_the_set);
        self.secrets.read(&self.watcher, &namespaces.collect())
    }

    fn certificates(&mut self, secrets: &Readable, sums: &[All<Checksum>], last: &Accepted) -> Certificates {
        let Some(namespace) = &self.settings.checksum else {
            // A role that is being changed takes no host down.
            let kept = last.certificates.iter().filter(|it| secrets.closed.contains(namespace_of(it.0)));
            let read = secrets.all.iter().filter_map(|(title, it)| Some((title, it.pair.as_ref().ok()?)));
            return kept.chain(read).map(|(title, pair)| (title.clone(), pair.clone())).collect();
        };
        let sums = sums.iter().find(|it| !it.is_empty()).into_iter().flat_map(|it| it.values());
        let counted = secrets.all.iter().filter(|it| namespace.is_empty() || namespace_of(it.0) == namespace);
        let judgement = self.gate.judge(counted, &Vec::from_iter(sums));
        let certificates = if let Judgement::Accepted(all) = &judgement { all } else { &last.certificates }.clone();
        self.report.judged(&self.watcher.api, judgement);
        certificates
    }

    fn pass(&mut self, last: &Accepted) -> Result<Accepted, Unready> {
        let services = self.services.all()?;
        let sums = self.checksums.iter().map(Collection::all).collect::<Result<Vec<_>, _>>()?;
        let mut objects = Objects {
            routes: self.routes.all()?,
            ingresses: self.ingresses.all()?,
            slices: self.slices.all()?,
            delegations: self.delegations.all()?,
            is_default_class: self.classes.all()?.values().any(|it| it.as_deref() == Some(&self.settings.class)),
            mates: self.site.mates(&self.watcher, &self.settings.node, &services)?,
            class: self.settings.class.clone(),
            root_namespaces: self.settings.root_namespaces.clone(),
            earlier_claims: last.table.claims.clone(),
            services,
            ..Objects::default()
        };
        let secrets = self.secrets(&objects, &sums)?;
        objects.certificates = self.certificates(&secrets, &sums, last);
        (objects.secrets, objects.closed_namespaces) = (secrets.all, secrets.closed);
        let built = objects.build();
        let mut certificates = objects.certificates;
        let secrets = built.table.hosts.iter().filter_map(|(host, it)| match &it.tls {
            Some(Tls::Terminated { secret, .. }) => Some((host, secret)),
            _ => None,
        });
        let uncovered = secrets
            .clone()
            .filter(|(host, secret)| !host.is_empty() && certificates.get(*secret).is_some_and(|it| !it.covers(host)))
            .count();
        // A set that has matched is kept whole, for routes that come while a later one is withheld.
        let used = BTreeSet::from_iter(secrets.map(|it| it.1));
        certificates.retain(|title, _| self.settings.checksum.is_some() || used.contains(title));
        let stale = certificates.keys().filter(|it| objects.closed_namespaces.contains(namespace_of(it)));
        let stale = stale.map(|it| format!("Secret {it} is served as it last was: {}", not_opted_in(namespace_of(it))));
        self.notes.set(built.notes.iter().map(|(about, why)| format!("{about}: {why}")).chain(stale));
        self.report.verdicts.send_replace(Arc::new(built.verdicts));
        let mut state = lock(&self.report.state);
        (state.built_at, state.uncovered) = (Some(jiff::Timestamp::now().as_second()), uncovered);
        Ok(Accepted { table: built.table, certificates })
    }
}
