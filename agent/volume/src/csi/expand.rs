//! Enlarging a published volume, and saying so on its claim.

use holdfast_apiserver::{Api, core_path};
use holdfast_core::blocker::Blocker;
use holdfast_core::model::{Claim, Key, Name, Object, PersistentVolume};
use holdfast_core::volume::csi::Csi;
use holdfast_core::volume::driven::Driven;
use holdfast_core::volume::growth::{self, Growth};
use holdfast_core::volume::slot::Slot;
use holdfast_formats::invalid;
use holdfast_formats::quantity::Quantity;
use holdfast_host::grpc::ask;
use holdfast_host::http_client::escape;
use holdfast_proto::csi;
use serde_json::{Value, json};
use tonic::Code;

use super::{Driver, TIMEOUT, folders, text};
use crate::Error;

/// A claim as the API server has it now, so that no write undoes what the resizer did meanwhile.
struct Fresh<'a> {
    api: &'a Api,
    path: String,
    value: Value,
}

impl<'a> Fresh<'a> {
    async fn get(api: &'a Api, name: &Name) -> Result<Self, Error> {
        let path = core_path(&name.namespace, "persistentvolumeclaims", Some(&name.name));
        Ok(Self {
            value: api.get(&path).await.map_err(|error| Error::Cluster("read its claim", error.into()))?,
            api,
            path,
        })
    }

    async fn patch(&mut self, status: Option<Value>) -> Result<(), Error> {
        let Some(status) = status else { return Ok(()) };
        let patch =
            json!({"metadata": {"resourceVersion": self.value["metadata"]["resourceVersion"]}, "status": status});
        let patched = self.api.patch(&format!("{}/status", self.path), &patch).await;
        self.value = patched.map_err(|error| Error::Cluster("write its claim", error.into()))?;
        Ok(())
    }

    async fn objects(&self, name: &Name) -> Result<(Box<Claim>, Box<PersistentVolume>), Error> {
        let volume = self.value["spec"]["volumeName"].as_str().unwrap_or_default();
        let value = self.api.get(&format!("/api/v1/persistentvolumes/{}", escape(volume))).await;
        let value = value.map_err(|error| Error::Cluster("read its PersistentVolume", error.into()))?;
        match (
            Object::decode(&Key::Claim(name.clone()), &self.value)?,
            Object::decode(&Key::Volume(volume.into()), &value)?,
        ) {
            (Object::Claim(claim), Object::Volume(volume)) => Ok((claim, volume)),
            _ => Err(invalid!("cannot read its claim").into()),
        }
    }
}

impl Driver<'_> {
    async fn grow(&self, slot: &Slot, volume: &Driven, detail: &Csi, size: Quantity) -> Result<(), Error> {
        if !self.driver.expands {
            return Err(invalid!("driver {} does not expand volumes on the node", self.driver.name).into());
        }
        let secrets = detail.expand_secrets.as_ref().map_err(Blocker::clone)?;
        let request = csi::NodeExpandVolumeRequest {
            volume_id: self.id.handle.clone(),
            volume_path: text(folders::target_path(self.layout, slot)),
            capacity_range: Some(csi::CapacityRange { required_bytes: size.value(), limit_bytes: 0 }),
            staging_target_path: self.staging_path(),
            volume_capability: self.capability(volume, detail),
            secrets: holdfast_core::model::texts(secrets)?,
        };
        ask("NodeExpandVolume", TIMEOUT, self.client().node_expand_volume(request)).await?;
        Ok(())
    }

    pub async fn expand(
        &self,
        api: &Api,
        slot: &Slot,
        (volume, detail): (&Driven, &Csi),
        growth: &Growth,
    ) -> Result<(), Error> {
        if !growth.is_awaited && !self.driver.expands {
            return Ok(());
        }
        let mut fresh = Fresh::get(api, &growth.claim).await?;
        let (claim, persistent) = fresh.objects(&growth.claim).await?;
        let size = match Growth::of(&growth.claim, &claim, &persistent) {
            Some(now) if now.is_awaited => now.size,
            // Another node has answered for the claim, and this one has yet to see the new size.
            Some(now) => return self.grow(slot, volume, detail, now.size).await,
            None if claim.status.capacity.get("storage") >= Some(&growth.size) => return Ok(()),
            None => return Err(invalid!("its claim no longer waits for the node to expand it").into()),
        };
        fresh.patch(growth::begun(&claim)).await?;
        match self.grow(slot, volume, detail, size).await {
            Ok(()) => {
                tracing::info!("expanded {} to {size}", volume.id);
                fresh.patch(Some(growth::finished(size))).await
            }
            Err(why) => {
                let is_infeasible =
                    matches!(why.code(), Some(Code::InvalidArgument | Code::OutOfRange | Code::NotFound));
                let _ = fresh
                    .patch(growth::failed(&claim, &why.to_string(), is_infeasible, holdfast_store::clock::now()))
                    .await;
                Err(why)
            }
        }
    }
}
