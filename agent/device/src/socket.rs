//! `kubelet.sock`, where a device plugin announces itself.

use std::collections::BTreeMap;
use std::io;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use holdfast_formats::plugin::{admit_device, endpoint_within};
use holdfast_host::grpc;
use holdfast_proto::device::registration_server::{Registration, RegistrationServer};
use holdfast_proto::device::{Empty, RegisterRequest};
use holdfast_sys::file::{children, if_present};
use tokio::task::AbortHandle;
use tonic::transport::Server;
use tonic::{Request, Response, Status};

use super::Devices;

pub const NAME: &str = "kubelet.sock";

/// Blocks. A plugin takes the loss of its socket as the sign to register again.
pub fn clear(folder: &Path) -> io::Result<()> {
    for path in children(folder)? {
        if path.metadata().is_ok_and(|found| found.file_type().is_socket())
            && let Err(error) = if_present(std::fs::remove_file(&path))
        {
            tracing::warn!("cannot remove {}, so its plugin may not register again: {error}", path.display());
        }
    }
    Ok(())
}

pub fn serve(folder: PathBuf, devices: Devices) {
    let incoming = grpc::listen(&folder.join(NAME));
    let service = RegistrationServer::new(Desk { folder, devices, followers: Mutex::default() });
    tokio::spawn(async move {
        if let Err(error) = Server::builder().serve_with_incoming(service, incoming).await {
            tracing::error!("device plugins can no longer register: {error}");
        }
    });
}

struct Desk {
    folder: PathBuf,
    devices: Devices,
    /// The task that follows each resource at each socket, so that registering twice leaves one.
    followers: Mutex<BTreeMap<(String, PathBuf), AbortHandle>>,
}

#[tonic::async_trait]
impl Registration for Desk {
    async fn register(&self, request: Request<RegisterRequest>) -> Result<Response<Empty>, Status> {
        let outcome = self.enrol(request.into_inner()).await;
        outcome.inspect_err(|status| tracing::warn!("refused a device plugin: {}", status.message()))?;
        Ok(Response::new(Empty {}))
    }
}

impl Desk {
    async fn enrol(&self, request: RegisterRequest) -> Result<(), Status> {
        let RegisterRequest { version, endpoint, resource_name: resource, .. } = request;
        admit_device(&resource, &[version]).map_err(|why| Status::invalid_argument(why.to_string()))?;
        let socket =
            endpoint_within(&self.folder, &endpoint).map_err(|why| Status::invalid_argument(why.to_string()))?;
        let connected = self.devices.connect(&resource, &socket).await;
        let following = connected.map_err(|cause| Status::unavailable(format!("{resource}: {cause}")))?;
        tracing::info!("the device plugin of {resource} registered at {}", socket.display());
        let key = (resource.clone(), socket);
        let task = tokio::spawn(async move {
            let reason = following.await;
            tracing::warn!("a device plugin of {resource} left: {reason}");
        });
        let mut followers = self.followers.lock().unwrap_or_else(PoisonError::into_inner);
        followers.retain(|_, task| !task.is_finished());
        if let Some(earlier) = followers.insert(key, task.abort_handle()) {
            earlier.abort();
        }
        Ok(())
    }
}
