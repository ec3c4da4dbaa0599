//! CSI's three services on one socket. They only translate between messages and the driver's operations.

mod controller;
mod identity;
mod node;

use std::path::Path;
use std::sync::Arc;

use holdfast_proto::csi::controller_server::ControllerServer;
use holdfast_proto::csi::identity_server::IdentityServer;
use holdfast_proto::csi::node_server::NodeServer;
use tonic::transport::Server;
use tonic::{Code, Request, Response, Status};
use tower::ServiceExt;

use crate::driver::Driver;
use crate::error::Result;
use crate::socket;

type Answer<T> = std::result::Result<Response<T>, Status>;

#[derive(Clone)]
struct Service(Arc<Driver>);

impl Service {
    async fn answer<Q: Send + 'static, A: Send + 'static>(
        &self,
        request: Request<Q>,
        work: fn(&Driver, Q) -> Result<A>,
    ) -> Answer<A> {
        let call = request.into_inner();
        let outcome = self.0.run(move |driver| work(driver, call)).await;
        if let Some(error) = outcome.as_ref().err().filter(|it| it.code == Code::Internal) {
            tracing::warn!("{error}");
        }
        Ok(Response::new(outcome?))
    }
}

pub async fn serve(driver: Arc<Driver>, endpoint: &Path) -> anyhow::Result<()> {
    let (_socket, listener) = socket::listen(endpoint)?;
    tracing::info!("{} serves node {} at {}", driver.name, driver.node, endpoint.display());
    let service = Service(driver);
    // tonic's own router would bring a web framework with it.
    let routes = tower::service_fn(move |request: http::Request<tonic::body::Body>| {
        let service = service.clone();
        async move {
            match request.uri().path().split('/').nth(1) {
                Some("csi.v1.Controller") => ControllerServer::new(service).oneshot(request).await,
                Some("csi.v1.Node") => NodeServer::new(service).oneshot(request).await,
                _ => IdentityServer::new(service).oneshot(request).await,
            }
        }
    });
    let incoming = holdfast_grpc::connections(listener);
    Server::builder().serve_with_incoming(routes, incoming).await.map_err(anyhow::Error::from)
}
