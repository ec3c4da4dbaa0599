//! Requests to the API server, and reading its objects, as JSON.

use std::fmt;
use std::time::Duration;

use anyhow::anyhow;
use holdfast_http::explain;
use http::header::CONTENT_TYPE;
use http::{Method, Request};
use serde_json::{Value, json};

const PATIENCE: Duration = Duration::from_secs(15);
const JSON: &str = "application/json";

#[derive(Clone)]
pub struct Api(pub kube::Client);

#[derive(Debug)]
pub struct Error {
    /// Zero where no answer came.
    pub code: u16,
    pub why: String,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Kind {
    pub api_version: &'static str,
    pub name: &'static str,
    pub plural: &'static str,
}

pub const CONFIG_MAP: Kind = Kind::new("v1", "ConfigMap", "configmaps");
pub const LEASE: Kind = Kind::new("coordination.k8s.io/v1", "Lease", "leases");
pub const NODE: Kind = Kind::new("v1", "Node", "nodes");
pub const POD: Kind = Kind::new("v1", "Pod", "pods");

impl Kind {
    pub const fn new(api_version: &'static str, name: &'static str, plural: &'static str) -> Self {
        Self { api_version, name, plural }
    }

    /// Either may be empty. Both must be names that the API server would take, as nothing is escaped.
    pub fn path(self, namespace: &str, name: &str) -> String {
        let root = if self.api_version == "v1" { "/api" } else { "/apis" };
        let scope = if namespace.is_empty() { "" } else { "namespaces" };
        let parts = [root, self.api_version, scope, namespace, self.plural, name];
        Vec::from_iter(parts.into_iter().filter(|it| !it.is_empty())).join("/")
    }

    pub fn path_of(self, object: &Value) -> String {
        self.path(namespace(object), name(object))
    }

    /// An object of this kind with these fields.
    pub fn object(self, mut fields: Value) -> Value {
        let kind = [("apiVersion", self.api_version), ("kind", self.name)].map(|(key, it)| (key.into(), it.into()));
        if let Some(all) = fields.as_object_mut() {
            all.extend(kind);
        }
        fields
    }

    /// Names an object of this kind as the controller of another.
    pub fn owner(self, object: &Value) -> Value {
        self.object(json!({"name": name(object), "uid": object["metadata"]["uid"], "controller": true}))
    }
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
}

impl std::error::Error for Error {}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.why)
    }
}

impl Api {
    pub fn new(config: kube::Config) -> anyhow::Result<Self> {
        kube::Client::try_from(config).map(Self).map_err(|error| anyhow!(explain(&error)))
    }

    async fn call(&self, method: Method, path: &str, media: &str, body: &Value) -> Result<Value, Error> {
        let body = if body.is_null() { Vec::new() } else { body.to_string().into_bytes() };
        let unanswered = |why| Error { code: 0, why };
        let request = Request::builder().method(method).uri(path).header(CONTENT_TYPE, media).body(body);
        let answer = self.0.request(request.map_err(|error| unanswered(explain(&error)))?);
        match tokio::time::timeout(PATIENCE, answer).await {
            Ok(Ok(object)) => Ok(object),
            Ok(Err(kube::Error::Api(status))) => Err(Error { code: status.code, why: status.message }),
            Ok(Err(error)) => Err(unanswered(format!("the API server cannot be reached: {}", explain(&error)))),
            Err(_) => Err(unanswered(format!("the API server has not answered in {PATIENCE:?}"))),
        }
    }

    /// `None` where there is no such object.
    pub async fn get(&self, path: &str) -> Result<Option<Value>, Error> {
        match self.call(Method::GET, path, JSON, &Value::Null).await {
            Err(error) if error.code == 404 => Ok(None),
            other => other.map(Some),
        }
    }

    /// Here and in [`Self::replace`], a field that the API server does not know is an error.
    pub async fn create(&self, kind: Kind, object: Value) -> Result<Value, Error> {
        let path = kind.path(namespace(&object), "") + "?fieldValidation=Strict";
        self.call(Method::POST, &path, JSON, &kind.object(object)).await
    }

    /// Asks whether the object could be made.
    pub async fn rehearse(&self, kind: Kind, object: Value) -> Result<(), Error> {
        let path = kind.path(namespace(&object), "") + "?fieldValidation=Strict&dryRun=All";
        self.call(Method::POST, &path, JSON, &kind.object(object)).await.map(drop)
    }

    /// It fails unless the object's `resourceVersion` is the present one.
    pub async fn replace(&self, kind: Kind, object: Value) -> Result<Value, Error> {
        let path = kind.path_of(&object) + "?fieldValidation=Strict";
        self.call(Method::PUT, &path, JSON, &kind.object(object)).await
    }

    pub async fn replace_status(&self, kind: Kind, object: Value) -> Result<Value, Error> {
        self.call(Method::PUT, &(kind.path_of(&object) + "/status"), JSON, &kind.object(object)).await
    }

    /// A merge patch, which fails unless the object is still as it was `seen`. `part` is a subresource, or empty.
    pub async fn patch(&self, kind: Kind, seen: &Value, part: &str, mut patch: Value) -> Result<Value, Error> {
        patch["metadata"]["resourceVersion"] = seen["metadata"]["resourceVersion"].clone();
        self.call(Method::PATCH, &(kind.path_of(seen) + part), "application/merge-patch+json", &patch).await
    }

    /// It fails unless the object is still as it was `seen`.
    pub async fn delete(&self, kind: Kind, seen: &Value) -> Result<(), Error> {
        let preconditions = json!({"resourceVersion": seen["metadata"]["resourceVersion"]});
        let options = json!({"preconditions": preconditions, "propagationPolicy": "Background"});
        self.call(Method::DELETE, &kind.path_of(seen), JSON, &options).await.map(drop)
    }

    /// Records an event about an object. One that cannot be written is only logged.
    pub async fn tell(&self, kind: Kind, about: &Value, is_warning: bool, reason: &str, message: &str) {
        let message = &message[..message.floor_char_boundary(1024)];
        tracing::info!("{} {}: {reason}: {}", kind.name, title(about), message.replace(char::is_control, " "));
        let place = Some(namespace(about)).filter(|it| !it.is_empty());
        let now = format!("{:.0}", jiff::Timestamp::now());
        let event = json!({
            "metadata": {"generateName": format!("{}-", name(about)), "namespace": place.unwrap_or("default")},
            "involvedObject": kind.object(json!({"name": name(about), "namespace": place, "uid": about["metadata"]["uid"]})),
            "type": if is_warning { "Warning" } else { "Normal" }, "reason": reason, "message": message,
            "source": {"component": crate::program::name()}, "count": 1, "firstTimestamp": now, "lastTimestamp": now,
        });
        if let Err(error) = self.create(Kind::new("v1", "Event", "events"), event).await {
            tracing::warn!("cannot record an event: {error}");
        }
    }
}

/// A string, or the empty one for anything else.
pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// An array's items, or none for anything else.
pub fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

pub fn name(object: &Value) -> &str {
    text(&object["metadata"]["name"])
}

pub fn namespace(object: &Value) -> &str {
    text(&object["metadata"]["namespace"])
}

/// `NAMESPACE/NAME`, or the name alone.
pub fn title(object: &Value) -> String {
    format!("{}/{}", namespace(object), name(object)).trim_start_matches('/').into()
}

pub fn is_leaving(object: &Value) -> bool {
    !object["metadata"]["deletionTimestamp"].is_null()
}

/// The first of an array's items whose `type` is this, or null.
pub fn of_type<'a>(all: &'a Value, kind: &str) -> &'a Value {
    items(all).iter().find(|it| it["type"] == kind).unwrap_or(&Value::Null)
}

/// The `status` of one of an object's conditions, or nothing.
pub fn condition<'a>(object: &'a Value, kind: &str) -> &'a str {
    text(&of_type(&object["status"]["conditions"], kind)["status"])
}
