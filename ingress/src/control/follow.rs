//! From the cluster's objects to what is served. Nothing changes until every kind has been listed whole.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use holdfast_controller::part::{Complaints, lock};
use holdfast_controller::watch::Selection;
use tokio::sync::watch;

use super::collection::{Collection, Watcher};
use super::mates::Site;
use super::report::Report;
use super::store::Accepted;
use crate::certificates::checksum::{Checksum, Gate, Judgement};
use crate::certificates::{Certificates, Secret};
use crate::objects::ingress::Ingress;
use crate::objects::route::IngressRoute;
use crate::objects::{All, Delegation, Service, Slice, crds, default_class};
use crate::table::Tls;
use crate::table::build::Objects;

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
    secrets: Collection<Secret>,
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
        let fields = "type!=kubernetes.io/service-account-token,type!=helm.sh/release.v1".into();
        let checksums = settings.checksum.iter().flat_map(|namespace| {
            let selection = || Selection { namespace: namespace.clone(), ..all() };
            [crds::CHECKSUM, crds::OLD_CHECKSUM]
                .map(|kind| watcher.follow(kind, selection(), move |it| Checksum::read(kind, it)))
        });
        let routes = Arc::new(watcher.follow(crds::ROUTE, all(), IngressRoute::read));
        tokio::spawn(report.clone().write_statuses(watcher.api.clone(), routes.clone()));
        let standard = settings.takes_ingress.then(|| {
            (watcher.follow(crds::INGRESS, all(), Ingress::read), watcher.follow(crds::CLASS, all(), default_class))
        });
        let (ingresses, classes) = standard.unwrap_or_default();
        Self {
            services: watcher.follow(crds::SERVICE, all(), Service::read),
            slices: watcher.follow(crds::SLICE, all(), Slice::read),
            secrets: watcher.follow(crds::SECRET, Selection { fields, ..all() }, Secret::read),
            delegations: watcher.follow(crds::DELEGATION, all(), Delegation::read),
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
                Err(why) => lock(&self.report.state).waiting = why,
            }
        }
    }

    fn certificates(&mut self, secrets: &All<Secret>, last: &Accepted) -> Result<Certificates, String> {
        let Some(namespace) = &self.settings.checksum else {
            return Ok(secrets.iter().filter_map(|(title, it)| Some((title.clone(), it.pair.clone().ok()?))).collect());
        };
        let sums = self.checksums.iter().map(Collection::all).collect::<Result<Vec<_>, _>>()?;
        let sums = sums.iter().find(|it| !it.is_empty()).into_iter().flat_map(|it| it.values());
        let counted = secrets.iter().filter(|it| namespace.is_empty() || it.0.split('/').next() == Some(namespace));
        let judgement = self.gate.judge(counted, &Vec::from_iter(sums));
        let certificates = if let Judgement::Accepted(all) = &judgement { all } else { &last.certificates }.clone();
        self.report.judged(&self.watcher.api, judgement);
        Ok(certificates)
    }

    fn pass(&mut self, last: &Accepted) -> Result<Accepted, String> {
        let (services, secrets) = (self.services.all()?, self.secrets.all()?);
        let objects = Objects {
            routes: self.routes.all()?,
            ingresses: self.ingresses.all()?,
            slices: self.slices.all()?,
            delegations: self.delegations.all()?,
            is_default_class: self.classes.all()?.values().any(|it| it.as_deref() == Some(&self.settings.class)),
            mates: self.site.mates(&self.watcher, &self.settings.node, &services)?,
            certificates: self.certificates(&secrets, last)?,
            class: self.settings.class.clone(),
            root_namespaces: self.settings.root_namespaces.clone(),
            services,
            secrets,
        };
        let (built, mut certificates) = (objects.build(), objects.certificates);
        let secrets = built.table.hosts.iter().filter_map(|(host, it)| match &it.tls {
            Some(Tls::Terminated { secret, .. }) => Some((host, secret)),
            _ => None,
        });
        let uncovered = secrets
            .clone()
            .filter(|(host, secret)| certificates.get(*secret).is_some_and(|it| !it.covers(host)))
            .count();
        // A set that has matched is kept whole, for routes that come while a later one is withheld.
        let used = BTreeSet::from_iter(secrets.map(|it| it.1));
        certificates.retain(|title, _| self.settings.checksum.is_some() || used.contains(title));
        self.notes.set(built.notes.iter().map(|(about, why)| format!("{about}: {why}")));
        self.report.verdicts.send_replace(Arc::new(built.verdicts));
        let mut state = lock(&self.report.state);
        (state.built_at, state.uncovered) = (Some(jiff::Timestamp::now().as_second()), uncovered);
        Ok(Accepted { table: built.table, certificates })
    }
}
