//! The controller service of the CSI double. It attaches, which it only records, and does nothing else.

use holdfast_proto::csi::controller_server::Controller;
use holdfast_proto::csi::controller_service_capability::{Rpc, Type, rpc};
use holdfast_proto::csi::*;
use serde_json::json;
use tonic::{Request, Response, Status};

use super::Script;

type Answer<T> = Result<Response<T>, Status>;

pub struct Attacher(pub Script);

macro_rules! controller {
    ($($method:ident($request:ty) -> $response:ty;)*) => {
        #[tonic::async_trait]
        impl Controller for Attacher {
            async fn controller_get_capabilities(
                &self,
                _: Request<ControllerGetCapabilitiesRequest>,
            ) -> Answer<ControllerGetCapabilitiesResponse> {
                let r#type = Some(Type::Rpc(Rpc { r#type: rpc::Type::PublishUnpublishVolume.into() }));
                Ok(ControllerGetCapabilitiesResponse { capabilities: vec![ControllerServiceCapability { r#type }] }.into())
            }

            async fn controller_publish_volume(
                &self,
                request: Request<ControllerPublishVolumeRequest>,
            ) -> Answer<ControllerPublishVolumeResponse> {
                let call = request.into_inner();
                self.0.arrive("ControllerPublishVolume", json!({"volume": call.volume_id, "node": call.node_id})).await?;
                Ok(ControllerPublishVolumeResponse { publish_context: [("bay".into(), call.volume_id)].into() }.into())
            }

            async fn controller_unpublish_volume(
                &self,
                request: Request<ControllerUnpublishVolumeRequest>,
            ) -> Answer<ControllerUnpublishVolumeResponse> {
                let call = request.into_inner();
                self.0.arrive("ControllerUnpublishVolume", json!({"volume": call.volume_id, "node": call.node_id})).await?;
                Ok(ControllerUnpublishVolumeResponse {}.into())
            }

            $(async fn $method(&self, _: Request<$request>) -> Answer<$response> {
                Err(Status::unimplemented("not among this driver's capabilities"))
            })*
        }
    };
}

controller! {
    get_capacity(GetCapacityRequest) -> GetCapacityResponse;
    create_volume(CreateVolumeRequest) -> CreateVolumeResponse;
    validate_volume_capabilities(ValidateVolumeCapabilitiesRequest) -> ValidateVolumeCapabilitiesResponse;
    list_volumes(ListVolumesRequest) -> ListVolumesResponse;
    controller_expand_volume(ControllerExpandVolumeRequest) -> ControllerExpandVolumeResponse;
    delete_volume(DeleteVolumeRequest) -> DeleteVolumeResponse;
    create_snapshot(CreateSnapshotRequest) -> CreateSnapshotResponse;
    list_snapshots(ListSnapshotsRequest) -> ListSnapshotsResponse;
    delete_snapshot(DeleteSnapshotRequest) -> DeleteSnapshotResponse;
}
