//! One replica acts at a time: the holder of a Lease. Only each replica's own monotonic clock is read.

use std::convert::Infallible;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use holdfast_formats::exposition::Page;
use holdfast_kube::{Error, Patch, metadata, text};
use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use serde_json::json;
use tokio::time::{Instant, sleep, timeout_at};

use crate::part::{Complaints, Part, random_name};

const RENEWAL: Duration = Duration::from_secs(2);
/// The holder stops acting when it has not renewed for this long.
const TERM: Duration = Duration::from_secs(10);
/// Another takes over when the Lease has not changed for this long.
const VACANCY: Duration = Duration::from_secs(15);

#[derive(Default)]
pub struct Leadership(AtomicBool);

struct Candidate<'a> {
    part: &'a Part,
    name: &'a str,
    identity: String,
    /// The Lease as it was last seen, and since when it has been so.
    seen: Option<(Lease, Instant)>,
}

/// Empty where nobody holds it.
pub fn holder_of(lease: &Lease) -> &str {
    lease.spec.as_ref().map_or("", |it| text(&it.holder_identity))
}

impl Leadership {
    pub fn metrics(&self, page: &mut Page) {
        let is_held = u8::from(self.0.load(Relaxed));
        page.family("holdfast_cloud_leader", "gauge", "Whether this replica acts.").sample(&[], Some(is_held));
    }

    /// Runs `work` anew for each term, until the part is asked to stop.
    pub async fn hold(&self, part: &Part, name: &str, work: impl AsyncFn() -> Infallible) -> anyhow::Result<()> {
        let host = nix::unistd::gethostname().unwrap_or_default();
        let mut own = Candidate { part, name, identity: format!("{}_{}", host.display(), random_name()?), seen: None };
        let terms = async {
            loop {
                let began = own.win().await;
                tracing::info!("this replica leads");
                self.0.store(true, Relaxed);
                tokio::select! {
                    biased;
                    () = own.stay(began) => {}
                    never = work() => match never {},
                }
                self.0.store(false, Relaxed);
                tracing::warn!("this replica no longer leads");
            }
        };
        tokio::select! {
            () = terms => {}
            () = part.stop.asked() => {}
        }
        let _ = tokio::time::timeout(RENEWAL, own.resign()).await;
        Ok(())
    }
}

impl Candidate<'_> {
    /// Returns when the attempt began that won.
    async fn win(&mut self) -> Instant {
        let mut complaints = Complaints::default();
        loop {
            let began = Instant::now();
            match self.attempt().await {
                Ok(true) => return began,
                outcome => {
                    let error = outcome.err().filter(|it| it.code != 409);
                    complaints.set(error.map(|it| format!("cannot take the Lease {}: {it}", self.name)));
                }
            }
            sleep(RENEWAL).await;
        }
    }

    async fn stay(&mut self, mut renewed: Instant) {
        loop {
            let attempt = async {
                sleep(RENEWAL).await;
                (Instant::now(), self.attempt().await)
            };
            match timeout_at(renewed + TERM, attempt).await {
                Ok((began, Ok(true))) => renewed = began,
                Ok((_, Err(_))) => {}
                Ok((_, Ok(false))) | Err(_) => return,
            }
        }
    }

    async fn read(&self) -> Result<Option<Lease>, Error> {
        self.part.api.get(&self.part.namespace, self.name).await
    }

    /// Returns whether this replica holds it now.
    async fn attempt(&mut self) -> Result<bool, Error> {
        let api = &self.part.api;
        let spec = LeaseSpec {
            holder_identity: Some(self.identity.clone()),
            lease_duration_seconds: VACANCY.as_secs().try_into().ok(),
            renew_time: Some(MicroTime(jiff::Timestamp::now())),
            ..LeaseSpec::default()
        };
        let Some(lease) = self.read().await? else {
            let lease = Lease { metadata: metadata(&self.part.namespace, self.name), spec: Some(spec) };
            return api.create(&lease).await.map(|_| true);
        };
        let since = self.seen.take().filter(|it| it.0 == lease).map_or_else(Instant::now, |it| it.1);
        self.seen = Some((lease.clone(), since));
        let holder = holder_of(&lease);
        if holder != self.identity && !holder.is_empty() && since.elapsed() < VACANCY {
            return Ok(false);
        }
        api.patch(&lease, "", Patch::Merge(json!({"spec": spec}))).await.map(|_| true)
    }

    async fn resign(&self) -> Result<(), Error> {
        if let Some(lease) = self.read().await?.filter(|it| holder_of(it) == self.identity) {
            self.part.api.patch(&lease, "", Patch::Merge(json!({"spec": {"holderIdentity": null}}))).await?;
        }
        Ok(())
    }
}
