//! What the controller tells: statuses, events and metrics.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use holdfast_controller::custom::Unchecked;
use holdfast_controller::event::{self, Severity};
use holdfast_controller::monitor::{Subject, Unready};
use holdfast_controller::part::{Complaints, Stop, lock};
use holdfast_formats::exposition::Page;
use holdfast_kube::{Api, Patch};
use serde_json::{Value, json};
use tokio::sync::watch;

use super::collection::Collection;
use crate::certificates::checksum::Judgement;
use crate::objects::crds::{self, RouteStatus};
use crate::objects::route::IngressRoute;
use crate::serve::Proxy;
use crate::table::build::Verdict;

const RETRY: Duration = Duration::from_secs(5);
/// The most IDs of each side that are named.
const MAX_IDS: usize = 50;

pub type Verdicts = Arc<BTreeMap<String, Verdict>>;

pub struct Report {
    pub proxy: Arc<Proxy>,
    pub stop: Stop,
    pub verdicts: watch::Sender<Verdicts>,
    pub state: Mutex<State>,
}

#[derive(Default)]
pub struct State {
    /// Why no table has been built.
    pub waiting: String,
    pub built_at: Option<i64>,
    pub uncovered: usize,
    /// `None` while the checksum is off.
    judgement: Option<Judgement>,
    matches: u64,
    mismatches: u64,
}

impl Report {
    /// Tells of a judgement that is new.
    pub fn judged(&self, api: &Api, judgement: Judgement) {
        let mut state = lock(&self.state);
        match &judgement {
            _ if state.judgement.as_ref() == Some(&judgement) => return,
            Judgement::Accepted(all) => {
                (state.matches, state.mismatches) = (state.matches + 1, 0);
                tracing::info!("{} certificates match a SecretCheckSum", all.len());
            }
            Judgement::NoSecrets => {}
            Judgement::NoChecksum => {
                state.mismatches += 1;
                tracing::warn!("certificates are withheld, as there is no SecretCheckSum");
            }
            Judgement::Withheld { newest, missing, unlisted } => {
                state.mismatches += 1;
                let [missing, unlisted] = [missing, unlisted].map(|it| &it[..it.len().min(MAX_IDS)]);
                let message = format!(
                    "certificates are withheld; IDs with no Secret: {missing:?}; Secrets' IDs that are not listed: {unlisted:?}"
                );
                tracing::warn!("{message}");
                let api = api.clone();
                let about = newest.reference.clone();
                tokio::spawn(
                    async move { event::tell(&api, about, Severity::Warning, "ChecksumMismatch", &message).await },
                );
            }
        }
        state.judgement = Some(judgement);
    }

    /// Every site's ingress writes the same, so there is no leader. Each writes a verdict once, so that two which
    /// differ do not take turns for ever.
    pub async fn write_statuses(self: Arc<Self>, api: Api, routes: Arc<Collection<IngressRoute>>) {
        let mut changes = self.verdicts.subscribe();
        let mut written = BTreeMap::new();
        let mut complaints = Complaints::default();
        let hasher = RandomState::new();
        let mut is_done = false;
        loop {
            let _ = tokio::time::timeout(if is_done { Duration::MAX } else { RETRY }, changes.changed()).await;
            let verdicts = changes.borrow_and_update().clone();
            let mut problem = None;
            written.retain(|title, _| verdicts.contains_key(title));
            is_done = true;
            for (title, verdict) in verdicts.iter() {
                let Some(route) = routes.all().ok().and_then(|it| it.get(title).cloned()) else { continue };
                let mark = hasher.hash_one((&route.meta.uid, route.meta.generation, verdict));
                let status =
                    RouteStatus { current_status: verdict.status.into(), description: verdict.description.clone() };
                if written.get(title).map_or(route.shown.0 == status, |it| *it == mark) {
                    continue;
                }
                let seen = Unchecked::<crds::IngressRoute>::new(route.meta.stub(), Value::Null);
                match api.patch(&seen, "/status", Patch::Merge(json!({"status": status}))).await {
                    Ok(_) => _ = written.insert(title.clone(), mark),
                    Err(error) => (is_done, problem) = (false, Some(error).filter(|it| !it.is_race())),
                }
                if problem.is_some() || changes.has_changed().unwrap_or_default() {
                    break;
                }
            }
            complaints.set(problem.map(|it| format!("cannot write the status of IngressRoutes: {it}")));
        }
    }
}

impl Subject for Report {
    fn ready(&self) -> Result<(), Unready> {
        if self.stop.is_asked() {
            Err("stopping".into())
        } else {
            self.proxy.routing().map(drop).ok_or_else(|| Unready::of(&lock(&self.state).waiting))
        }
    }

    fn metrics(&self, page: &mut Page) {
        let verdicts = self.verdicts.borrow().clone();
        let state = lock(&self.state);
        for (name, help, status) in [
            ("contour_ingressroute_total", "IngressRoutes.", ""),
            ("contour_ingressroute_root_total", "Root IngressRoutes.", "root"),
            ("contour_ingressroute_orphaned_total", "IngressRoutes that no root reaches.", "orphaned"),
            ("contour_ingressroute_valid_total", "Valid IngressRoutes.", "valid"),
            ("contour_ingressroute_invalid_total", "Invalid IngressRoutes.", "invalid"),
        ] {
            let mut counts = BTreeMap::<_, usize>::new();
            let has_vhost = status.ends_with("valid");
            for (title, it) in verdicts.iter() {
                let key = (crate::objects::namespace_of(title), if has_vhost { it.vhost.as_str() } else { "" });
                *counts.entry(key).or_default() +=
                    usize::from(status.is_empty() || status == it.status || status == "root" && it.is_root);
            }
            page.family(name, "gauge", help);
            for ((namespace, vhost), count) in counts.into_iter().filter(|it| it.1 > 0 || !has_vhost) {
                page.sample(&[("namespace", namespace), ("vhost", vhost)][..1 + usize::from(has_vhost)], Some(count));
            }
        }
        for name in ["contour_ingressroute_dagrebuild_timestamp", "contour_dagrebuild_timestamp"] {
            page.family(name, "gauge", "When the table was last built from the cluster's objects.")
                .sample(&[], state.built_at);
        }
        page.family("holdfast_ingress_uncovered_hosts", "gauge", "Hosts whose certificate does not name them.")
            .sample(&[], Some(state.uncovered));
        page.family("holdfast_ingress_connections", "gauge", "Callers' connections.")
            .sample(&[], Some(self.proxy.front.connections()));
        let when_on = |count| state.judgement.as_ref().map(|_| count);
        page.family("nginx_ingress_controller_secret_checksum_success", "counter", "Sets that matched.")
            .sample(&[], when_on(state.matches));
        page.family("nginx_ingress_controller_secret_checksum_errors", "gauge", "Mismatches since the last match.")
            .sample(&[], when_on(state.mismatches));
        page.family("holdfast_ingress_checksum_differing_id", "gauge", "An ID that only one side has.");
        if let Some(Judgement::Withheld { missing, unlisted, .. }) = &state.judgement {
            for (side, ids) in [("checksum", missing), ("secrets", unlisted)] {
                let ids = std::collections::BTreeSet::from_iter(ids.iter().take(MAX_IDS));
                ids.into_iter().for_each(|id| page.sample(&[("id", id), ("only_in", side)], Some(1)));
            }
        }
        self.proxy.routing().inspect(|it| it.metrics(page));
    }
}
