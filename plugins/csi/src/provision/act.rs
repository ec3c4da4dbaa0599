//! Carrying out one step. The disk changes first and the API after it, so a repeat finishes what a crash cut short.

use std::sync::Arc;

use anyhow::anyhow;
use holdfast_kube::{Api, Object, Patch, kind, metadata, name, namespace, text, uid};
use k8s_openapi::api::core::v1::{Event, EventSource, PersistentVolume as Volume, PersistentVolumeClaim as Claim};
use k8s_openapi::api::storage::v1::StorageClass;
use serde_json::{Value, json};
use tonic::Code;

use super::plan::{self, SELECTED_NODE, Site, Step};
use crate::driver::Driver;
use crate::error::{Error, Result, fail};
use crate::handle::Handle;
use crate::terms::Range;

pub struct Actor<'a> {
    pub api: &'a Api,
    pub driver: &'a Arc<Driver>,
    pub site: &'a Site<'a>,
    pub volumes: &'a [Volume],
}

impl From<holdfast_kube::Error> for Error {
    fn from(error: holdfast_kube::Error) -> Self {
        Self { code: Code::Unavailable, message: error.why }
    }
}

/// An object that has gone needs nothing more.
fn unless_gone<T>(outcome: std::result::Result<T, holdfast_kube::Error>) -> Result<()> {
    outcome.err().filter(|it| it.code != 404).map_or(Ok(()), |it| Err(it.into()))
}

impl Actor<'_> {
    /// The error names its subject. A failure is also told to the claim or PersistentVolume, as an event.
    pub async fn take(&self, step: Step<'_>) -> anyhow::Result<()> {
        match step {
            Step::Provision { claim } => self.report(claim, "ProvisioningFailed", self.provision(claim).await).await,
            Step::Expand { claim, volume, handle, size } => {
                self.report(claim, "VolumeResizeFailed", self.expand(claim, volume, handle, size).await).await
            }
            Step::Delete { volume, handle } => {
                self.report(volume, "VolumeFailedDelete", self.delete(volume, handle).await).await
            }
            Step::Release { volume } => self.report(volume, "VolumeFailedDelete", self.release(volume).await).await,
            Step::Settle(handle) => {
                self.driver.run(move |it| it.settle(&handle)).await.map_err(|it| anyhow!(it.message))
            }
            Step::Abandon(handle) => {
                self.driver.run(move |it| it.abandon(&handle)).await.map_err(|it| anyhow!(it.message))
            }
        }
    }

    async fn patch(&self, object: &impl Object, part: &str, patch: Value) -> Result<()> {
        unless_gone(self.api.patch_any_version(object, part, Patch::Strategic(patch)).await)
    }

    async fn provision(&self, claim: &Claim) -> Result<()> {
        let class_name = claim.spec.as_ref().map_or("", |it| text(&it.storage_class_name));
        let class = if class_name.is_empty() { None } else { self.api.get::<StorageClass>("", class_name).await? };
        // A claim's author can write its annotations, so the class has the last word.
        let Some(class) = class.filter(|it| it.provisioner == self.site.driver) else {
            return fail(Code::InvalidArgument, format!("there is no StorageClass {class_name:?} of this driver"));
        };
        let made = async {
            let order = plan::order(claim, &class, self.origin(claim).await?)?;
            self.driver.run(move |driver| driver.create(&order)).await
        };
        match made.await {
            Ok(made) => Ok(self.api.create(&self.site.persistent_volume(claim, &class, &made)).await.map(drop)?),
            // Another node may have the room or the source, so the scheduler is asked to choose again.
            Err(error) if matches!(error.code, Code::ResourceExhausted | Code::NotFound) => {
                let patch = Patch::Strategic(json!({"metadata": {"annotations": {SELECTED_NODE: null}}}));
                match self.api.patch_any_version(claim, "", patch).await {
                    // A node's own credentials may change no claim.
                    Err(refusal) if refusal.code == 403 => {
                        let advice =
                            format!("to have another node chosen, remove the claim's annotation {SELECTED_NODE}");
                        fail(error.code, format!("{error}; {advice}"))
                    }
                    outcome => unless_gone(outcome).and(Err(error)),
                }
            }
            Err(error) => Err(error),
        }
    }

    async fn origin(&self, claim: &Claim) -> Result<Option<crate::pool::Origin>> {
        let Some(source) = plan::source_claim(claim)? else { return Ok(None) };
        // The API server does not check this name, and it becomes part of a path.
        if !holdfast_formats::names::is_subdomain(source) {
            return fail(Code::InvalidArgument, format!("{source:?} is not the name of a claim"));
        }
        let source = self.api.get(namespace(claim), source).await?.unwrap_or_default();
        plan::origin(&source, self.volumes).map(Some)
    }

    /// The driver is on the volume's node, so it grows the filesystem too and needs nothing of the agent.
    async fn expand(&self, claim: &Claim, volume: &Volume, handle: Handle, least: u64) -> Result<()> {
        let range = Range { least, most: None };
        let size =
            self.driver.run(move |it| it.expand(&handle, range).and_then(|_| it.fill(&handle, None, range))).await?;
        let capacity = json!({"capacity": plan::capacity(size)});
        self.patch(volume, "", json!({"spec": capacity})).await?;
        self.patch(claim, "/status", json!({"status": capacity})).await
    }

    async fn delete(&self, volume: &Volume, handle: Handle) -> Result<()> {
        self.driver.run(move |driver| driver.delete(&handle)).await?;
        self.release(volume).await?;
        unless_gone(self.api.delete_any_version(volume).await)
    }

    async fn release(&self, volume: &Volume) -> Result<()> {
        let patch = json!({"metadata": {"$deleteFromPrimitiveList/finalizers": [self.site.finalizer()]}});
        self.patch(volume, "", patch).await
    }

    /// An event's name follows from its subject and cause, so the server refuses a repeat.
    async fn report<K: Object>(&self, object: &K, reason: &str, outcome: Result<()>) -> anyhow::Result<()> {
        let Err(error) = outcome else { return Ok(()) };
        let Site { driver, node } = *self.site;
        let event = Event {
            metadata: metadata("", &format!("{}.{}-{}.{node}", uid(object), reason.to_lowercase(), error.code as i32)),
            type_: Some("Warning".into()),
            reason: Some(reason.into()),
            message: Some(format!("node {node}: {error}")),
            ..Event::default()
        };
        let source = EventSource { component: Some(driver.into()), host: Some(node.into()) };
        let _ = self.api.record(object.object_ref(&()), source, event).await;
        Err(anyhow!("{} {}: {error}", kind::<K>(), name(object)))
    }
}
