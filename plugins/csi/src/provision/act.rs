//! Carrying out one step. The disk changes first and the API after it, so a repeat finishes what a crash cut short.

use std::sync::Arc;

use anyhow::anyhow;
use http::Method;
use serde_json::{Value, json};
use tonic::Code;

use super::api::Api;
use super::plan::{self, SELECTED_NODE, Site, Step, name, quantity, text};
use crate::driver::Driver;
use crate::error::{Error, Result, fail};
use crate::handle::Handle;
use crate::terms::Range;

pub const VOLUMES: &str = "/api/v1/persistentvolumes";

pub struct Actor<'a> {
    pub api: &'a Api,
    pub driver: &'a Arc<Driver>,
    pub site: &'a Site<'a>,
    pub volumes: &'a [Value],
}

fn volume_path(volume: &Value) -> String {
    format!("{VOLUMES}/{}", name(volume))
}

fn claims_beside(claim: &Value) -> String {
    format!("/api/v1/namespaces/{}/persistentvolumeclaims", text(&claim["metadata"]["namespace"]))
}

fn claim_path(claim: &Value) -> String {
    format!("{}/{}", claims_beside(claim), name(claim))
}

impl Actor<'_> {
    /// The error names its subject. A failure is also told to the claim or PersistentVolume, as an event.
    pub async fn take(&self, step: Step<'_>) -> anyhow::Result<()> {
        let claim_kind = "PersistentVolumeClaim";
        let (kind, object, reason, outcome) = match step {
            Step::Provision { claim } => (claim_kind, claim, "ProvisioningFailed", self.provision(claim).await),
            Step::Expand { claim, volume, handle, size } => {
                (claim_kind, claim, "VolumeResizeFailed", self.expand(claim, volume, handle, size).await)
            }
            Step::Delete { volume, handle } => {
                ("PersistentVolume", volume, "VolumeFailedDelete", self.delete(volume, handle).await)
            }
            Step::Release { volume } => ("PersistentVolume", volume, "VolumeFailedDelete", self.release(volume).await),
            Step::Settle(handle) => {
                return self.driver.run(move |it| it.settle(&handle)).await.map_err(|it| anyhow!(it.message));
            }
            Step::Abandon(handle) => {
                return self.driver.run(move |it| it.abandon(&handle)).await.map_err(|it| anyhow!(it.message));
            }
        };
        let Err(error) = outcome else { return Ok(()) };
        self.warn(kind, object, reason, &error).await;
        Err(anyhow!("{kind} {}: {error}", name(object)))
    }

    async fn call(&self, method: Method, path: &str, body: Value) -> Result<Value> {
        self.api.call(method, path, &body).await.or_else(|why| fail(Code::Unavailable, why.to_string()))
    }

    /// With the uid in it, a patch cannot reach a later object of the same name.
    async fn patch(&self, path: &str, object: &Value, mut patch: Value) -> Result<()> {
        patch["metadata"]["uid"] = object["metadata"]["uid"].clone();
        self.call(Method::PATCH, path, patch).await.map(drop)
    }

    async fn provision(&self, claim: &Value) -> Result<()> {
        let class_name = text(&claim["spec"]["storageClassName"]);
        let path = format!("/apis/storage.k8s.io/v1/storageclasses/{class_name}");
        let class = self.call(Method::GET, &path, Value::Null).await?;
        // A claim's author can write its annotations, so the class has the last word.
        if class["provisioner"] != self.site.driver {
            return fail(Code::InvalidArgument, format!("there is no StorageClass {class_name:?} of this driver"));
        }
        let made = async {
            let order = plan::order(claim, &class, self.origin(claim).await?)?;
            self.driver.run(move |driver| driver.create(&order)).await
        };
        match made.await {
            Ok(made) => {
                self.call(Method::POST, VOLUMES, self.site.persistent_volume(claim, &class, &made)).await.map(drop)
            }
            // Another node may have the room or the source, so the scheduler is asked to choose again.
            Err(error) if matches!(error.code, Code::ResourceExhausted | Code::NotFound) => {
                self.patch(&claim_path(claim), claim, json!({"metadata": {"annotations": {SELECTED_NODE: null}}}))
                    .await?;
                Err(error)
            }
            Err(error) => Err(error),
        }
    }

    async fn origin(&self, claim: &Value) -> Result<Option<crate::pool::Origin>> {
        let Some(source) = plan::source_claim(claim)? else { return Ok(None) };
        // The API server does not check this name, and it becomes part of a path.
        if !holdfast_formats::names::is_subdomain(source) {
            return fail(Code::InvalidArgument, format!("{source:?} is not the name of a claim"));
        }
        let source = self.call(Method::GET, &format!("{}/{source}", claims_beside(claim)), Value::Null).await?;
        plan::origin(&source, self.volumes).map(Some)
    }

    /// The driver is on the volume's node, so it grows the filesystem too and needs nothing of the agent.
    async fn expand(&self, claim: &Value, volume: &Value, handle: Handle, least: u64) -> Result<()> {
        let range = Range { least, most: None };
        let size =
            self.driver.run(move |it| it.expand(&handle, range).and_then(|_| it.fill(&handle, None, range))).await?;
        let capacity = json!({"capacity": {"storage": quantity(size)}});
        self.patch(&volume_path(volume), volume, json!({"spec": capacity})).await?;
        self.patch(&format!("{}/status", claim_path(claim)), claim, json!({"status": capacity})).await
    }

    async fn delete(&self, volume: &Value, handle: Handle) -> Result<()> {
        self.driver.run(move |driver| driver.delete(&handle)).await?;
        self.release(volume).await?;
        let options = json!({"preconditions": {"uid": volume["metadata"]["uid"]}});
        self.call(Method::DELETE, &volume_path(volume), options).await.map(drop)
    }

    async fn release(&self, volume: &Value) -> Result<()> {
        let patch = json!({"metadata": {"$deleteFromPrimitiveList/finalizers": [self.site.finalizer()]}});
        self.patch(&volume_path(volume), volume, patch).await
    }

    /// An event's name follows from its subject and cause, so the server refuses a repeat.
    async fn warn(&self, kind: &str, object: &Value, reason: &str, error: &Error) {
        let metadata = &object["metadata"];
        let Site { driver, node } = self.site;
        let now = jiff::Timestamp::now().strftime("%Y-%m-%dT%H:%M:%SZ").to_string();
        let event = json!({
            "metadata": {"name": format!("{}.{}-{}.{node}", text(&metadata["uid"]), reason.to_lowercase(), error.code as i32)},
            "involvedObject": {
                "apiVersion": "v1",
                "kind": kind,
                "namespace": metadata["namespace"],
                "name": metadata["name"],
                "uid": metadata["uid"],
            },
            "type": "Warning",
            "reason": reason,
            "message": format!("node {node}: {error}"),
            "source": {"component": driver, "host": node},
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        });
        let path = format!("/api/v1/namespaces/{}/events", metadata["namespace"].as_str().unwrap_or("default"));
        let _ = self.call(Method::POST, &path, event).await;
    }
}
