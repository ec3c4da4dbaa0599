//! Keeps fresh the objects that pods need, with one task for each.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use holdfast_apiserver::watch::{self, Change};
use holdfast_apiserver::{Api, Error, core_path, if_found, requests};
use holdfast_core::blocker::Blocker;
use holdfast_core::model::{Attachment, Entry, Key, Object, TokenKey};
use holdfast_core::release::Release;
use holdfast_core::volume::{custody, growth};
use holdfast_host::http_client::escape;
use holdfast_host::task::{Complaint, Retry, Task, changed};
use holdfast_store::Store;
use holdfast_volume::flex;
use serde_json::Value;
use tokio::time::Instant;

use super::Handles;
use super::{declared, pod_certificate};

const STORAGE: &str = "/apis/storage.k8s.io/v1";
/// The Node authorizer learns of a new pod a moment after the node does, so early refusals mean nothing.
pub(super) const AUTHORIZER_LAG: Duration = Duration::from_secs(1);
/// A volume is read again after so many of `syncFrequency`.
const MARK_PERIODS: u32 = 5;
const LONGEST_TOKEN_AGE: Duration = Duration::from_secs(24 * 3600);

pub async fn run(handles: Arc<Handles>) {
    let mut wanted = handles.store.wanted.subscribe();
    let mut tasks = BTreeMap::<(Key, u64), Task>::new();
    loop {
        let keys = wanted.borrow_and_update().clone();
        tasks.retain(|(key, number), _| keys.get(key) == Some(number));
        for (key, number) in keys {
            tasks.entry((key.clone(), number)).or_insert_with(|| Task::spawn(fetch(handles.clone(), key)));
        }
        changed(&mut wanted).await;
    }
}

async fn fetch(handles: Arc<Handles>, key: Key) {
    let store = handles.store.clone();
    let settings = &handles.settings;
    match (&key, handles.api.clone().filter(|_| !key.is_local())) {
        (Key::FlexDriver(name), _) => Box::pin(flex::follow(&settings.volume_plugin_dir, name, &store)).await,
        (Key::Attachment(_) | Key::Attached(_), api) if api.is_none() || !settings.enable_controller_attach_detach => {
            store.put(&key, Entry::Found(Object::Attachment(Attachment::up_to_node())));
        }
        (_, Some(api)) => Box::pin(Fetcher { api, store, key, began: Instant::now() }.run(&handles)).await,
        (_, None) => Box::pin(declared::follow(&handles, &key)).await,
    }
}

struct Fetcher {
    api: Api,
    store: Arc<Store>,
    key: Key,
    began: Instant,
}

impl Fetcher {
    async fn run(&self, handles: &Handles) {
        let named = |name: &str| format!("metadata.name={name}");
        let (path, selector) = match &self.key {
            Key::ConfigMap(it) => (core_path(&it.namespace, "configmaps", None), named(&it.name)),
            Key::Secret(it) => (core_path(&it.namespace, "secrets", None), named(&it.name)),
            Key::CsiDriver(name) => (format!("{STORAGE}/csidrivers"), named(name)),
            Key::RuntimeClass(name) => ("/apis/node.k8s.io/v1/runtimeclasses".into(), named(name)),
            Key::ApiService => (core_path("default", "services", None), named("kubernetes")),
            Key::Services(namespace) => (core_path(namespace, "services", None), "spec.clusterIP!=None".into()),
            // A node may get these, but not watch them.
            Key::Claim(it) => {
                let path = core_path(&it.namespace, "persistentvolumeclaims", Some(&it.name));
                self.poll(&path).await;
                return self.follow_size(&path, handles.settings.sync_frequency).await;
            }
            Key::ResourceClaim(it, _) => {
                let namespace = escape(&it.namespace);
                let name = escape(&it.name);
                return self
                    .poll(&format!("/apis/resource.k8s.io/v1/namespaces/{namespace}/resourceclaims/{name}"))
                    .await;
            }
            Key::Attached(_) => return self.poll(&format!("/api/v1/nodes/{}", escape(&handles.node.name))).await,
            Key::FlexDriver(_) => return,
            Key::Volume(name) => {
                let path = format!("/api/v1/persistentvolumes/{}", escape(name));
                self.poll(&path).await;
                return self
                    .follow_mark(
                        &path,
                        &handles.node.name,
                        handles.settings.sync_frequency.saturating_mul(MARK_PERIODS),
                    )
                    .await;
            }
            Key::Attachment(name) => return self.poll(&format!("{STORAGE}/volumeattachments/{name}")).await,
            Key::Token(token) => return self.renew(token).await,
            Key::TrustBundles(selector) => {
                let follow = |api| async move { self.follow(&format!("{api}/clustertrustbundles"), selector).await };
                return with_certificates_api(handles, follow).await;
            }
            Key::PodCertificate(key) => {
                return with_certificates_api(handles, |api| pod_certificate::renew(handles, &self.api, api, key))
                    .await;
            }
        };
        self.follow(&path, &selector).await;
    }

    fn entry(&self, value: &Value) -> Entry {
        Entry::decode(&self.key, value)
    }

    fn failed(&self, error: &Error) {
        if self.began.elapsed() > AUTHORIZER_LAG || self.api.is_down() {
            self.store.put(&self.key, Entry::Unknown(Blocker::failed(error)));
        }
    }

    async fn follow(&self, path: &str, selector: &str) {
        let mut known = Entry::Absent;
        let on = |change| {
            let earlier = std::mem::replace(&mut known, Entry::Absent);
            known = match change {
                Change::Listed(all) => Vec::into_iter(all).fold(Entry::Absent, |all, one| all.after(one, false)),
                Change::Put(entry) => earlier.after(entry, false),
                Change::Deleted(entry) => earlier.after(entry, true),
                Change::Failed(error) => {
                    known = earlier;
                    return self.failed(&error);
                }
            };
            self.store.put(&self.key, known.clone());
        };
        watch::follow(&self.api, path, selector, |value| self.entry(&value), on).await;
    }

    /// Asks until the object has settled: soon at first, and seldom once the wait is long.
    async fn poll(&self, path: &str) {
        loop {
            match if_found(self.api.get(path).await) {
                Ok(value) => {
                    let entry = value.map_or(Entry::Absent, |value| self.entry(&value));
                    let settled = matches!(&entry, Entry::Found(object) if object.is_settled());
                    self.store.put(&self.key, entry);
                    if settled {
                        return;
                    }
                }
                Err(error) => self.failed(&error),
            }
            self.api
                .pause_for((self.began.elapsed() / 4).clamp(Duration::from_millis(25), Duration::from_secs(15)))
                .await;
        }
    }

    /// Reads a volume again for as long as it could move, as its owner may give it or take away the mark of [`custody`].
    async fn follow_mark(&self, path: &str, node: &str, period: Duration) {
        let could_move = |it: &Object| matches!(it, Object::Volume(it) if custody::of_volume(it, &[node]).is_some());
        while self.store.read(|objects| objects.required(&self.key).is_ok_and(could_move)) {
            tokio::time::sleep(period).await;
            if let Ok(entry @ Entry::Found(_)) = self.api.get(path).await.map(|value| self.entry(&value)) {
                self.store.put(&self.key, entry);
            }
        }
    }

    /// Reads a bound claim again: seldom, but soon while it is being enlarged. It stays bound whatever is heard.
    async fn follow_size(&self, path: &str, period: Duration) {
        let mut retry = Retry::new(Duration::from_millis(250).min(period), period);
        loop {
            let is_growing = |object: &Object| matches!(object, Object::Claim(it) if growth::is_under_way(it));
            if self.store.read(|objects| objects.required(&self.key).is_ok_and(is_growing)) {
                retry.pause().await;
            } else {
                retry.reset();
                tokio::time::sleep(period.mul_f32(1.0 + fastrand::f32() / 5.0)).await;
            }
            if let Ok(Entry::Found(object)) = self.api.get(path).await.map(|value| self.entry(&value))
                && object.is_settled()
            {
                self.store.put(&self.key, Entry::Found(object));
            }
        }
    }

    async fn renew(&self, token: &TokenKey) {
        let mut retry = Retry::uplink();
        let mut complaint = Complaint::default();
        loop {
            match requests::token(&self.api, token).await {
                Ok(answer) => {
                    self.store.put(&self.key, self.entry(&answer));
                    retry.reset();
                    // The server may grant less than was asked for.
                    let granted = answer["spec"]["expirationSeconds"].as_i64().unwrap_or(token.seconds);
                    tokio::time::sleep(renewal_pause(granted, fastrand::f32())).await;
                }
                Err(error) => {
                    self.failed(&error);
                    if self.began.elapsed() > AUTHORIZER_LAG {
                        error.complain(&mut complaint, &format!("get {} of pod {}", self.key, token.pod.name));
                    }
                    self.api.pause(&mut retry).await;
                }
            }
        }
    }
}

/// Does the work with the path of that API, and begins again when an upgrade of the control plane moves it.
async fn with_certificates_api<F: Future<Output = ()>>(handles: &Handles, work: impl Fn(&'static str) -> F) {
    let mut release = handles.node.control_plane.subscribe();
    loop {
        let path = Release::certificates_api(*release.borrow_and_update());
        tokio::select! {
            () = Box::pin(work(path)) => return,
            true = async { release.wait_for(|it| Release::certificates_api(*it) != path).await.is_ok() } => {}
        }
    }
}

/// A token is renewed a little before 80% of its life, by the monotonic clock, and at least daily.
fn renewal_pause(life_seconds: i64, jitter: f32) -> Duration {
    let life = Duration::from_secs(life_seconds.max(1).unsigned_abs());
    (life / 5 * 4).min(LONGEST_TOKEN_AGE).mul_f32(1.0 - jitter / 50.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_is_renewed_before_a_fifth_of_its_life_is_left() {
        let seconds = |life, jitter| renewal_pause(life, jitter).as_secs_f32().round() as u32;
        assert_eq!([seconds(600, 0.0), seconds(600, 1.0), seconds(i64::MAX, 0.0)], [480, 470, 86_400]);
    }
}
