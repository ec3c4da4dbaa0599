//! Replicas know of each other by a Lease for each. Only each one's own monotonic clock is read.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use holdfast_kube::{Error, Patch, Strings, metadata, name, strings};
use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{MicroTime, ObjectMeta};
use serde_json::json;

use crate::mirror::{Mirror, Scope, values};
use crate::monitor::Unready;
use crate::part::{Complaints, Part, lock, random_name};

const RENEWAL: Duration = Duration::from_secs(5);
/// A Lease that has not changed for this long is deleted. Its replica, if it lives, makes it again.
const ABANDONED: Duration = Duration::from_secs(20);
const LEAVING: Duration = Duration::from_secs(3);

pub struct Presence {
    /// The Lease, without its time.
    own: Lease,
    leases: Mirror<Lease>,
    renewed: Mutex<Option<Instant>>,
}

impl Presence {
    /// `kind` is that of the part. The others can read `holder` and `annotations`.
    pub fn start(part: &Part, kind: &str, holder: &str, annotations: Option<Strings>) -> anyhow::Result<Self> {
        let name = format!("{kind}-{}", random_name()?);
        let label = format!("holdfast.local/{kind}-replica");
        let scope = Scope { namespace: &part.namespace, labels: &label, ..Scope::default() };
        let own = Lease {
            metadata: ObjectMeta { labels: strings([(&*label, "")]), annotations, ..metadata(&part.namespace, &name) },
            spec: Some(LeaseSpec { holder_identity: Some(holder.into()), ..LeaseSpec::default() }),
        };
        Ok(Self { own, leases: Mirror::follow(&part.api, scope, &Arc::default()), renewed: Mutex::default() })
    }

    /// `Err` says why this replica cannot count on being known to the others.
    pub fn check(&self) -> Result<(), Unready> {
        let is_known = values(&self.leases.objects()?).any(|it| name(it) == name(&self.own));
        let is_fresh = lock(&self.renewed).is_some_and(|it| it.elapsed() < ABANDONED);
        if is_known && is_fresh { Ok(()) } else { Err("this replica has no current Lease".into()) }
    }

    pub fn others(&self) -> Vec<Arc<Lease>> {
        let all = self.leases.objects().unwrap_or_default();
        all.values().map(|it| it.object.clone()).filter(|it| name(&**it) != name(&self.own)).collect()
    }

    /// Keeps the Lease until the part is asked to stop, and then deletes it.
    pub async fn renew_until_stopped(&self, part: &Part) {
        let mut complaints = Complaints::default();
        let mut heard_since = Instant::now();
        let renew = async {
            loop {
                let outcome = self.renew(part).await;
                complaints.set(outcome.as_ref().err().map(|it| format!("cannot write this replica's Lease: {it}")));
                match outcome {
                    Ok(_) => *lock(&self.renewed) = Some(Instant::now()),
                    // While the API server is away, nobody can renew.
                    Err(_) => heard_since = Instant::now(),
                }
                for lease in self.leases.objects().unwrap_or_default().values() {
                    if lease.since.max(heard_since).elapsed() > ABANDONED {
                        let _ = part.api.delete(&*lease.object).await;
                    }
                }
                tokio::time::sleep(if outcome.is_ok() { RENEWAL } else { RENEWAL / 5 }).await;
            }
        };
        tokio::select! {
            () = renew => {}
            () = part.stop.asked() => {}
        }
        let leave = async { part.api.delete(&part.api.reread(&self.own).await.ok()??).await.ok() };
        let _ = tokio::time::timeout(LEAVING, leave).await;
    }

    async fn renew(&self, part: &Part) -> Result<Lease, Error> {
        let mut lease = self.own.clone();
        lease.spec.get_or_insert_default().renew_time = Some(MicroTime(jiff::Timestamp::now()));
        match part.api.reread(&lease).await? {
            Some(seen) => part.api.patch(&seen, "", Patch::Merge(json!(lease))).await,
            None => part.api.create(&lease).await,
        }
    }
}
