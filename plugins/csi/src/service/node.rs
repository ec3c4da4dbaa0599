//! The Node service.

use std::path::Path;

use holdfast_proto::csi::node_server::Node;
use holdfast_proto::csi::node_service_capability::{Rpc, Type, rpc};
use holdfast_proto::csi::*;
use tonic::{Code, Request};

use super::{Answer, Service};
use crate::driver::Driver;
use crate::error::{Result, fail, required};
use crate::handle::Handle;
use crate::node::Target;
use crate::pool::Shelf;
use crate::terms::{Access, Range, bytes, check_keys, mount_point};

fn handle(id: &str) -> Result<Handle> {
    Shelf::Volumes.handle("volume_id", id)
}

fn publish(driver: &Driver, call: NodePublishVolumeRequest) -> Result<NodePublishVolumeResponse> {
    let mut access = Access::of(call.volume_capability.as_ref())?;
    access.read_only |= call.readonly;
    let target = Target { path: mount_point("target_path", &call.target_path)?, access };
    let handle = handle(&call.volume_id)?;
    let context = &call.volume_context;
    if context.get("csi.storage.k8s.io/ephemeral").is_some_and(|it| it == "true") {
        check_keys(context, &["size"])?;
        driver.publish_inline(handle, context.get("size").map(|it| bytes(it)).transpose()?, &target)?;
    } else if call.staging_target_path.is_empty() {
        return fail(Code::FailedPrecondition, "staging_target_path is missing; an inline volume needs podInfoOnMount");
    } else {
        driver.publish(&handle, &mount_point("staging_target_path", &call.staging_target_path)?, &target)?;
    }
    Ok(NodePublishVolumeResponse {})
}

#[tonic::async_trait]
impl Node for Service {
    async fn node_get_info(&self, _: Request<NodeGetInfoRequest>) -> Answer<NodeGetInfoResponse> {
        let node_id = self.0.node.clone();
        let accessible_topology = Some(self.0.topology());
        Ok(NodeGetInfoResponse { node_id, max_volumes_per_node: 0, accessible_topology }.into())
    }

    async fn node_get_capabilities(
        &self,
        _: Request<NodeGetCapabilitiesRequest>,
    ) -> Answer<NodeGetCapabilitiesResponse> {
        use rpc::Type::*;
        let able = |to: rpc::Type| NodeServiceCapability { r#type: Some(Type::Rpc(Rpc { r#type: to.into() })) };
        let all = [StageUnstageVolume, GetVolumeStats, ExpandVolume, SingleNodeMultiWriter];
        Ok(NodeGetCapabilitiesResponse { capabilities: all.map(able).into() }.into())
    }

    async fn node_stage_volume(&self, request: Request<NodeStageVolumeRequest>) -> Answer<NodeStageVolumeResponse> {
        self.answer(request, |driver, call| {
            let point = mount_point("staging_target_path", &call.staging_target_path)?;
            let access = Access::of(call.volume_capability.as_ref())?;
            driver.stage(&handle(&call.volume_id)?, &point, &access).map(|()| NodeStageVolumeResponse {})
        })
        .await
    }

    async fn node_publish_volume(
        &self,
        request: Request<NodePublishVolumeRequest>,
    ) -> Answer<NodePublishVolumeResponse> {
        self.answer(request, publish).await
    }

    async fn node_get_volume_stats(
        &self,
        request: Request<NodeGetVolumeStatsRequest>,
    ) -> Answer<NodeGetVolumeStatsResponse> {
        self.answer(request, |driver, call| {
            let path = Path::new(required("volume_path", &call.volume_path)?);
            let usage = driver.usage(&handle(&call.volume_id)?, path)?;
            Ok(NodeGetVolumeStatsResponse { usage, volume_condition: None })
        })
        .await
    }

    async fn node_expand_volume(&self, request: Request<NodeExpandVolumeRequest>) -> Answer<NodeExpandVolumeResponse> {
        self.answer(request, |driver, call| {
            let path = Path::new(required("volume_path", &call.volume_path)?);
            let size = driver.fill(&handle(&call.volume_id)?, Some(path), Range::of(call.capacity_range)?)?;
            Ok(NodeExpandVolumeResponse { capacity_bytes: size.cast_signed() })
        })
        .await
    }

    async fn node_unpublish_volume(
        &self,
        request: Request<NodeUnpublishVolumeRequest>,
    ) -> Answer<NodeUnpublishVolumeResponse> {
        self.answer(request, |driver, call| {
            let path = mount_point("target_path", &call.target_path)?;
            Handle::parse(required("volume_id", &call.volume_id)?).map_or(Ok(()), |it| driver.unpublish(&it, &path))?;
            Ok(NodeUnpublishVolumeResponse {})
        })
        .await
    }

    async fn node_unstage_volume(
        &self,
        request: Request<NodeUnstageVolumeRequest>,
    ) -> Answer<NodeUnstageVolumeResponse> {
        self.answer(request, |driver, call| {
            let point = mount_point("staging_target_path", &call.staging_target_path)?;
            Handle::parse(required("volume_id", &call.volume_id)?).map_or(Ok(()), |it| driver.unstage(&it, &point))?;
            Ok(NodeUnstageVolumeResponse {})
        })
        .await
    }
}
