//! The few calls to the API server that provisioning needs, over JSON values.

use std::error::Error;
use std::path::Path;
use std::time::Duration;

use anyhow::{anyhow, bail};
use http::{Method, Request, Response, StatusCode};
use http_body_util::BodyExt;
use kube::client::Body;
use kube::config::{KubeConfigOptions, Kubeconfig};
use serde_json::Value;
use tokio::time::timeout;

use super::plan::{items, text};

const PATIENCE: Duration = Duration::from_secs(30);
/// The server ends a watch after this long, which is less than kube lets a connection be silent.
const WATCH_SECONDS: u32 = 280;

pub struct Api(kube::Client);

/// The innermost error is the one that says what happened.
fn cause(error: impl Error + Send + Sync + 'static) -> anyhow::Error {
    let error = anyhow::Error::new(error);
    let innermost = error.root_cause().to_string();
    error.context(innermost)
}

fn query(pairs: &[(&str, &str)]) -> String {
    form_urlencoded::Serializer::new(String::new()).extend_pairs(pairs).finish()
}

impl Api {
    /// With no kubeconfig it uses the pod's service account.
    pub async fn new(kubeconfig: Option<&Path>) -> anyhow::Result<Self> {
        let config = match kubeconfig {
            Some(path) => {
                let named = |error| anyhow!("{}: {}", path.display(), cause(error));
                let file = Kubeconfig::read_from(path).map_err(named)?;
                kube::Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).await.map_err(named)?
            }
            None => kube::Config::incluster().map_err(|error| anyhow!("{error}; outside a pod, give --kubeconfig"))?,
        };
        kube::Client::try_from(config).map(Self).map_err(cause)
    }

    async fn send(&self, method: &Method, path: &str, body: &Value) -> anyhow::Result<Response<Body>> {
        let kind = if method == Method::PATCH { "application/strategic-merge-patch+json" } else { "application/json" };
        let body = if body.is_null() { Body::empty() } else { body.to_string().into_bytes().into() };
        let request = Request::builder().method(method).uri(path).header("content-type", kind).body(body);
        self.0.send(request.map_err(cause)?).await.map_err(cause)
    }

    /// An object that is not there gives null, unless it was to be made.
    pub async fn call(&self, method: Method, path: &str, body: &Value) -> anyhow::Result<Value> {
        let exchange = async {
            let response = self.send(&method, path, body).await?;
            let status = response.status();
            let bytes = response.into_body().collect_bytes().await.map_err(cause)?;
            match serde_json::from_slice::<Value>(&bytes) {
                Ok(answer) if status.is_success() => Ok(answer),
                Ok(_) if status == StatusCode::NOT_FOUND && method != Method::POST => Ok(Value::Null),
                answer => Err(anyhow!("{status}: {}", text(&answer.unwrap_or_default()["message"]))),
            }
        };
        let outcome = timeout(PATIENCE, exchange).await.unwrap_or_else(|_| Err(anyhow!("no answer in {PATIENCE:?}")));
        outcome.map_err(|why| anyhow!("{method} {path}: {why}"))
    }

    /// The objects that `keep` picks from a complete list, read in small pages, and that list's version.
    pub async fn list(&self, of: &Kind<'_>, keep: impl Fn(&Value) -> bool) -> anyhow::Result<(Vec<Value>, String)> {
        let mut kept = Vec::new();
        let mut next = String::new();
        loop {
            let query = query(&[("labelSelector", of.labels), ("limit", "100"), ("continue", &next)]);
            let page = self.call(Method::GET, &format!("{}?{query}", of.path), &Value::Null).await?;
            let Some(version) = page["metadata"]["resourceVersion"].as_str() else {
                bail!("GET {}: the answer is not a list", of.path);
            };
            kept.extend(items(&page["items"]).iter().filter(|it| keep(it)).cloned());
            next = text(&page["metadata"]["continue"]).into();
            if next.is_empty() {
                return Ok((kept, version.into()));
            }
        }
    }

    /// Returns when an object that `keep` picks has changed since a version, or when the watch ends.
    pub async fn await_change(&self, of: &Kind<'_>, since: &str, keep: impl Fn(&Value) -> bool) -> anyhow::Result<()> {
        let query = query(&[("labelSelector", of.labels), ("resourceVersion", since)]);
        let path = format!("{}?watch=true&timeoutSeconds={WATCH_SECONDS}&{query}", of.path);
        let response = self.send(&Method::GET, &path, &Value::Null).await?;
        if !response.status().is_success() {
            bail!("watching {}: {}", of.path, response.status());
        }
        let mut body = response.into_body();
        let mut unread = Vec::new();
        while let Some(frame) = body.frame().await {
            unread.extend(frame.map_err(cause)?.into_data().unwrap_or_default());
            while let Some(end) = unread.iter().position(|byte| *byte == b'\n') {
                let event: Value = serde_json::from_slice(unread.drain(..=end).as_slice()).map_err(cause)?;
                if event["type"] == "ERROR" || keep(&event["object"]) {
                    return Ok(());
                }
            }
        }
        Ok(())
    }
}

/// A collection, and a selector of labels that may be empty.
pub struct Kind<'a> {
    pub path: &'a str,
    pub labels: &'a str,
}
