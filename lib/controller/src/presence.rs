//! Replicas know of each other by a Lease for each. Only each one's own monotonic clock is read.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::api::{Error, LEASE, name};
use crate::mirror::{EVERYTHING, Mirror, Scope, values};
use crate::monitor::Unready;
use crate::part::{Complaints, Part, lock, random_name};

const RENEWAL: Duration = Duration::from_secs(5);
/// A Lease that has not changed for this long is deleted. Its replica, if it lives, makes it again.
const ABANDONED: Duration = Duration::from_secs(20);
const LEAVING: Duration = Duration::from_secs(3);

pub struct Presence {
    /// The Lease, without its time.
    own: Value,
    leases: Mirror,
    renewed: Mutex<Option<Instant>>,
}

impl Presence {
    /// `kind` is that of the part. The others can read `holder` and `annotations`.
    pub fn start(part: &Part, kind: &str, holder: &str, annotations: Value) -> anyhow::Result<Self> {
        let name = format!("{kind}-{}", random_name()?);
        let label = format!("holdfast.local/{kind}-replica");
        let scope = Scope { namespace: &part.namespace, labels: &label, ..EVERYTHING };
        let leases = Mirror::follow(&part.api, LEASE, &scope, &Arc::default());
        let metadata =
            json!({"name": name, "namespace": part.namespace, "labels": {label: ""}, "annotations": annotations});
        Ok(Self {
            own: json!({"metadata": metadata, "spec": {"holderIdentity": holder}}),
            leases,
            renewed: Mutex::default(),
        })
    }

    /// `Err` says why this replica cannot count on being known to the others.
    pub fn check(&self) -> Result<(), Unready> {
        let is_known = values(&self.leases.objects()?).any(|it| name(it) == name(&self.own));
        let is_fresh = lock(&self.renewed).is_some_and(|it| it.elapsed() < ABANDONED);
        if is_known && is_fresh { Ok(()) } else { Err("this replica has no current Lease".into()) }
    }

    pub fn others(&self) -> Vec<Arc<Value>> {
        let all = self.leases.objects().unwrap_or_default();
        all.values().map(|it| it.object.clone()).filter(|it| name(it) != name(&self.own)).collect()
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
                        let _ = part.api.delete(LEASE, &lease.object).await;
                    }
                }
                tokio::time::sleep(if outcome.is_ok() { RENEWAL } else { RENEWAL / 5 }).await;
            }
        };
        tokio::select! {
            () = renew => {}
            () = part.stop.asked() => {}
        }
        let leave = async { part.api.delete(LEASE, &part.api.get(&LEASE.path_of(&self.own)).await.ok()??).await.ok() };
        let _ = tokio::time::timeout(LEAVING, leave).await;
    }

    async fn renew(&self, part: &Part) -> Result<Value, Error> {
        let mut lease = self.own.clone();
        lease["spec"]["renewTime"] = format!("{:.6}", jiff::Timestamp::now()).into();
        match part.api.get(&LEASE.path_of(&lease)).await? {
            Some(seen) => part.api.patch(LEASE, &seen, "", lease).await,
            None => part.api.create(LEASE, lease).await,
        }
    }
}
