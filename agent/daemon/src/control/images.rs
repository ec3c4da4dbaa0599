//! The agent's part in `images import`. The command itself hands the archive to the runtime.

use std::path::PathBuf;

use holdfast_host::layout::file_name;
use holdfast_image::import;
use holdfast_server::reply::{Refusal, Reply};
use http::Request;
use hyper::body::Incoming;
use serde::{Deserialize, Serialize};

use super::Handles;

/// Where the runtime takes images.
#[derive(Serialize, Deserialize)]
pub struct Destination {
    pub socket: PathBuf,
    pub snapshotter: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub struct Imported {
    pub name: String,
    pub id: String,
    pub bytes: u64,
}

/// Each of these routes takes the images' full names.
pub async fn begin(handles: &Handles, request: Request<Incoming>) -> Result<Reply, Refusal> {
    let names: Vec<String> = super::body(request).await?;
    let runtime = handles.runtime.state.borrow().clone();
    runtime.health.map_err(Refusal::bad)?;
    if runtime.name != "containerd" {
        let why =
            format!("CRI cannot load an archive, and holdfast knows only containerd's way, not {}'s", runtime.name);
        return Err(Refusal::bad(format!("{why}; for CRI-O, use `podman load`")));
    }
    import::begin(&handles.images, &names).await.map_err(Refusal::internal)?;
    let folder = handles.runtime.folders().await.map(|[(folder, _), _]| folder).unwrap_or_default();
    let snapshotter = file_name(&folder).strip_prefix("io.containerd.snapshotter.v1.").map(String::from);
    super::json(&Destination { socket: handles.settings.runtime_endpoint.clone(), snapshotter })
}

pub async fn finish(handles: &Handles, request: Request<Incoming>) -> Result<Reply, Refusal> {
    let names: Vec<String> = super::body(request).await?;
    let images = import::finish(&handles.images, &names).await.map_err(Refusal::internal)?;
    let line = |(name, it): (String, holdfast_proto::cri::Image)| Imported { name, id: it.id, bytes: it.size };
    super::json(&names.into_iter().zip(images).map(line).collect::<Vec<_>>())
}

pub async fn abandon(handles: &Handles, request: Request<Incoming>) -> Result<Reply, Refusal> {
    let names: Vec<String> = super::body(request).await?;
    super::json(&import::settle(&handles.images, &names).await.map_err(Refusal::internal)?)
}
