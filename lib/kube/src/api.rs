//! Requests to the API server.

use std::path::Path;
use std::pin::pin;
use std::time::Duration;

use anyhow::anyhow;
use futures_util::TryStreamExt;
use holdfast_http::explain;
use http::header::CONTENT_TYPE;
use http::{Method, Request};
use k8s_openapi::api::core::v1::{Event, EventSource, ObjectReference};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, Time};
use kube::api::{ListParams, WatchEvent, WatchParams};
use kube::config::{KubeConfigOptions, Kubeconfig};
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::{Value, json};

use crate::object::{Object, Scope, name, namespace, text};

const PATIENCE: Duration = Duration::from_secs(15);
const JSON: &str = "application/json";
/// With it, a field that the API server does not know is an error.
const STRICT: &str = "?fieldValidation=Strict";

#[derive(Clone)]
pub struct Api(kube::Client);

#[derive(Debug, thiserror::Error)]
#[error("{why}")]
pub struct Error {
    /// Zero where no answer came.
    pub code: u16,
    pub why: String,
}

/// Each may be empty.
#[derive(Clone, Default)]
pub struct Selection {
    pub namespace: String,
    pub labels: String,
    pub fields: String,
}

pub enum Patch {
    /// A list is replaced whole.
    Merge(Value),
    /// A list's items are merged by their keys, so fields that our types lack are kept. Only for Kubernetes' own kinds.
    Strategic(Value),
}

impl Selection {
    /// A page is held whole.
    pub const PAGE: u32 = 100;
}

impl Error {
    /// What was read is out of date, and the change that a watch is about to bring will have it tried again.
    pub fn is_race(&self) -> bool {
        matches!(self.code, 404 | 409)
    }

    /// The object will not do as it is.
    pub fn is_refusal(&self) -> bool {
        matches!(self.code, 400 | 403 | 413 | 422)
    }

    fn unanswered(why: String) -> Self {
        Self { code: 0, why }
    }
}

impl From<kube::Error> for Error {
    fn from(error: kube::Error) -> Self {
        match error {
            kube::Error::Api(status) => Self { code: status.code, why: status.message },
            kube::Error::SerdeError(why) => Self::unanswered(format!("the API server's answer cannot be read: {why}")),
            other => Self::unanswered(format!("the API server cannot be reached: {}", explain(&other))),
        }
    }
}

/// With no kubeconfig, that of the pod's service account.
pub async fn config(kubeconfig: Option<&Path>) -> anyhow::Result<kube::Config> {
    let Some(path) = kubeconfig else {
        return kube::Config::incluster().map_err(|error| anyhow!("{error}; outside a pod, give --kubeconfig"));
    };
    let named = |error: kube::config::KubeconfigError| anyhow!("{}: {}", path.display(), explain(&error));
    let file = Kubeconfig::read_from(path).map_err(named)?;
    kube::Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).await.map_err(named)
}

/// Either may be empty. Both must be names that the API server would take, as nothing is escaped.
fn path<K: Object>(namespace: &str, name: &str) -> String {
    let collection = K::url_path(&(), Some(namespace).filter(|it| !it.is_empty()));
    if name.is_empty() { collection } else { format!("{collection}/{name}") }
}

fn path_of<K: Object>(object: &K) -> String {
    path::<K>(namespace(object), name(object))
}

async fn in_time<T>(answer: impl Future<Output = kube::Result<T>>) -> Result<T, Error> {
    let late = |_| Error::unanswered(format!("the API server has not answered in {PATIENCE:?}"));
    Ok(tokio::time::timeout(PATIENCE, answer).await.map_err(late)??)
}

impl Api {
    pub fn new(config: kube::Config) -> anyhow::Result<Self> {
        kube::Client::try_from(config).map(Self).map_err(|error| anyhow!(explain(&error)))
    }

    /// An empty namespace stands for all.
    pub fn collection<K: Object>(&self, namespace: &str) -> kube::Api<K> {
        K::Scope::collection(self.0.clone(), namespace)
    }

    async fn call<T: DeserializeOwned>(
        &self,
        method: Method,
        path: &str,
        media: &str,
        body: Value,
    ) -> Result<T, Error> {
        let body = if body.is_null() { Vec::new() } else { body.to_string().into_bytes() };
        let request = Request::builder().method(method).uri(path).header(CONTENT_TYPE, media).body(body);
        in_time(self.0.request(request.map_err(|error| Error::unanswered(explain(&error)))?)).await
    }

    /// `None` where there is no such object.
    pub async fn get<K: Object>(&self, namespace: &str, name: &str) -> Result<Option<K>, Error> {
        match self.call(Method::GET, &path::<K>(namespace, name), JSON, Value::Null).await {
            Err(error) if error.code == 404 => Ok(None),
            other => other.map(Some),
        }
    }

    /// The object as it is now.
    pub async fn reread<K: Object>(&self, object: &K) -> Result<Option<K>, Error> {
        self.get(namespace(object), name(object)).await
    }

    pub async fn list<K: Object>(&self, selection: &Selection) -> Result<Vec<K>, Error> {
        Ok(self.list_where(selection, |_| true).await?.0)
    }

    /// What `is_kept` picks from a complete list, and that list's version.
    pub async fn list_where<K: Object>(
        &self,
        selection: &Selection,
        is_kept: impl Fn(&K) -> bool,
    ) -> Result<(Vec<K>, String), Error> {
        let collection = self.collection(&selection.namespace);
        let mut params =
            ListParams::default().labels(&selection.labels).fields(&selection.fields).limit(Selection::PAGE);
        let mut kept = Vec::new();
        loop {
            let page = in_time(collection.list(&params)).await?;
            // Whatever else answers with JSON would read as a list of nothing.
            let version = page.metadata.resource_version.ok_or(Error::unanswered("the answer is not a list".into()))?;
            kept.extend(page.items.into_iter().filter(&is_kept));
            params.continue_token = page.metadata.continue_.filter(|it| !it.is_empty());
            if params.continue_token.is_none() {
                return Ok((kept, version));
            }
        }
    }

    /// Returns when an object that `matters` picks has changed since a version, or when the watch ends.
    pub async fn await_change<K: Object>(
        &self,
        selection: &Selection,
        since: &str,
        matters: impl Fn(&K) -> bool,
    ) -> Result<(), Error> {
        let params = WatchParams::default().labels(&selection.labels).fields(&selection.fields).disable_bookmarks();
        let collection = self.collection(&selection.namespace);
        let mut events = pin!(in_time(collection.watch(&params, since)).await?);
        while let Some(event) = events.try_next().await? {
            match event {
                WatchEvent::Added(it) | WatchEvent::Modified(it) | WatchEvent::Deleted(it) if matters(&it) => break,
                WatchEvent::Error(_) => break,
                _ => {}
            }
        }
        Ok(())
    }

    /// Sends a review, in the form that the agent sends too.
    pub async fn review(&self, path: &str, review: Value) -> Result<Value, Error> {
        self.call(Method::POST, path, JSON, review).await
    }

    pub async fn create<K: Object>(&self, object: &K) -> Result<K, Error> {
        self.call(Method::POST, &(path::<K>(namespace(object), "") + STRICT), JSON, whole(object)).await
    }

    /// Asks whether the object could be made.
    pub async fn rehearse<K: Object>(&self, object: &K) -> Result<(), Error> {
        let path = path::<K>(namespace(object), "") + STRICT + "&dryRun=All";
        self.call::<IgnoredAny>(Method::POST, &path, JSON, whole(object)).await.map(drop)
    }

    /// It fails unless the object's `resourceVersion` is the present one.
    pub async fn replace<K: Object>(&self, object: &K) -> Result<K, Error> {
        self.call(Method::PUT, &(path_of(object) + STRICT), JSON, whole(object)).await
    }

    pub async fn replace_status<K: Object>(&self, object: &K) -> Result<K, Error> {
        self.call(Method::PUT, &(path_of(object) + "/status"), JSON, whole(object)).await
    }

    /// It fails unless the object is still as it was `seen`. `part` is a subresource, or empty.
    pub async fn patch<K: Object>(&self, seen: &K, part: &str, patch: Patch) -> Result<K, Error> {
        self.patch_if(seen, ("resourceVersion", &seen.meta().resource_version), part, patch).await
    }

    /// It fails only where the name is another object's by now.
    pub async fn patch_any_version<K: Object>(&self, seen: &K, part: &str, patch: Patch) -> Result<K, Error> {
        self.patch_if(seen, ("uid", &seen.meta().uid), part, patch).await
    }

    async fn patch_if<K: Object>(
        &self,
        seen: &K,
        same: Precondition<'_>,
        part: &str,
        patch: Patch,
    ) -> Result<K, Error> {
        let (media, mut body) = match patch {
            Patch::Merge(body) => ("application/merge-patch+json", body),
            Patch::Strategic(body) => ("application/strategic-merge-patch+json", body),
        };
        body["metadata"][same.0] = json!(same.1);
        self.call(Method::PATCH, &(path_of(seen) + part), media, body).await
    }

    /// It fails unless the object is still as it was `seen`.
    pub async fn delete<K: Object>(&self, seen: &K) -> Result<(), Error> {
        self.delete_if(seen, ("resourceVersion", &seen.meta().resource_version)).await
    }

    /// It fails only where the name is another object's by now.
    pub async fn delete_any_version<K: Object>(&self, seen: &K) -> Result<(), Error> {
        self.delete_if(seen, ("uid", &seen.meta().uid)).await
    }

    async fn delete_if<K: Object>(&self, seen: &K, same: Precondition<'_>) -> Result<(), Error> {
        let options = json!({"preconditions": {same.0: same.1}, "propagationPolicy": "Background"});
        self.call::<IgnoredAny>(Method::DELETE, &path_of(seen), JSON, options).await.map(drop)
    }

    /// Records `event`, as one that has just happened to an object. With no name it gets a fresh one.
    pub async fn record(&self, about: ObjectReference, source: EventSource, event: Event) -> Result<(), Error> {
        let now = Some(Time(jiff::Timestamp::now()));
        let metadata = ObjectMeta {
            namespace: about.namespace.clone().or(Some("default".into())),
            generate_name: event.metadata.name.is_none().then(|| format!("{}-", text(&about.name))),
            ..event.metadata
        };
        let event = Event {
            metadata,
            involved_object: about,
            source: Some(source),
            count: Some(1),
            first_timestamp: now.clone(),
            last_timestamp: now,
            ..event
        };
        self.create(&event).await.map(drop)
    }
}

/// A field of the metadata, and the value that it must still have.
type Precondition<'a> = (&'a str, &'a Option<String>);

/// With its kind, which a type that stands for part of an object does not write.
fn whole<K: Object>(object: &K) -> Value {
    let mut all = json!(object);
    all["apiVersion"] = K::api_version(&()).into();
    all["kind"] = K::kind(&()).into();
    all
}
