//! Who the driver is.

use holdfast_proto::csi::identity_server::Identity;
use holdfast_proto::csi::plugin_capability::{self, Type, VolumeExpansion, service, volume_expansion};
use holdfast_proto::csi::*;
use tonic::{Code, Request};

use super::{Answer, Service};
use crate::error::fail;

#[tonic::async_trait]
impl Identity for Service {
    async fn get_plugin_info(&self, _: Request<GetPluginInfoRequest>) -> Answer<GetPluginInfoResponse> {
        let name = self.0.name.clone();
        let vendor_version = env!("CARGO_PKG_VERSION").into();
        Ok(GetPluginInfoResponse { name, vendor_version, ..Default::default() }.into())
    }

    async fn get_plugin_capabilities(
        &self,
        _: Request<GetPluginCapabilitiesRequest>,
    ) -> Answer<GetPluginCapabilitiesResponse> {
        let serves = |what: service::Type| Type::Service(plugin_capability::Service { r#type: what.into() });
        let all = [
            serves(service::Type::ControllerService),
            serves(service::Type::VolumeAccessibilityConstraints),
            Type::VolumeExpansion(VolumeExpansion { r#type: volume_expansion::Type::Online.into() }),
        ];
        Ok(GetPluginCapabilitiesResponse { capabilities: all.map(|it| PluginCapability { r#type: Some(it) }).into() }
            .into())
    }

    async fn probe(&self, request: Request<ProbeRequest>) -> Answer<ProbeResponse> {
        self.answer(request, |driver, _| match driver.pool.available() {
            Ok(_) => Ok(ProbeResponse { ready: Some(true) }),
            Err(error) => fail(Code::FailedPrecondition, error.to_string()),
        })
        .await
    }
}
