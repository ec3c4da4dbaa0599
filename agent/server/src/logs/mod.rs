//! A container's log, read only as fast as the caller takes it.

mod files;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::stream::try_unfold;
use holdfast_core::server::Query;
use holdfast_core::server::log::{self, Options};
use holdfast_core::server::route::PodName;
use holdfast_host::folder_watch::FolderWatch;
use holdfast_host::task::blocking;
use holdfast_proto::cri;
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Frame;
use jiff::Timestamp;
use tokio::time::{sleep, timeout};

use self::files::{Reader, Step};
use super::Handles;
use super::pods;
use super::reply::{self, Refusal, Reply, TEXT};
use crate::reply::BodyError;

/// How often a quiet log's follower looks whether the container has ended.
const QUIET: Duration = Duration::from_secs(1);
/// The runtime opens the next file a moment before it writes its last to the old one.
const HANDOVER: Duration = Duration::from_millis(200);

/// The run of a container, for as long as its log may grow.
struct Followed {
    handles: Arc<Handles>,
    run: String,
    watch: FolderWatch,
}

pub async fn answer(
    handles: &Arc<Handles>,
    pod: PodName<'_>,
    container: &str,
    query: &Query,
) -> Result<Reply, Refusal> {
    let options = Options::parse(query, Timestamp::now()).map_err(Refusal::bad)?;
    let view = pods::find(handles, pod)?;
    if view.pod.container(container).is_none() {
        return Err(Refusal::not_found(format!("container {container:?} not found in pod {:?}", pod.name)));
    }
    let run = log::run_of(&view.status, pod.name, container, options.previous).map_err(Refusal::bad)?.to_owned();
    let lost =
        |why: &dyn std::fmt::Display| Refusal::bad(format!("unable to retrieve container logs for {run}: {why}"));
    let container_id = run.rsplit('/').next().unwrap_or_default().into();
    let request = cri::ContainerStatusRequest { container_id, verbose: false };
    let status = handles.runtime.ask("ContainerStatus", handles.runtime.client().container_status(request)).await;
    let path = PathBuf::from(status.map_err(|why| lost(&why))?.status.unwrap_or_default().log_path);
    let open = move || {
        let folder = Vec::from_iter(path.parent().map(PathBuf::from));
        let watch = options.follow.then(|| FolderWatch::new(&folder, false));
        Reader::open(path, options).map(|reader| (reader, watch))
    };
    let (reader, watch) = blocking(open).await.map_err(|why| lost(&why))?;
    let followed = watch.map(|watch| Followed { handles: handles.clone(), run, watch });
    let frames = try_unfold((Some(reader), followed), async |(reader, mut followed)| {
        let Some(reader) = reader else { return Ok(None) };
        let (bytes, reader) = next(reader, &mut followed).await?;
        Ok(Some((Frame::data(Bytes::from(bytes)), (reader, followed))))
    });
    Ok(reply::streamed(TEXT, StreamBody::new(frames).boxed_unsync()))
}

/// The next output, and the reader unless that was the last.
async fn next(mut reader: Reader, followed: &mut Option<Followed>) -> Result<(Vec<u8>, Option<Reader>), BodyError> {
    loop {
        // Asked before reading, so that one more reading comes after the end.
        followed.take_if(|it| !it.is_running());
        let step;
        (step, reader) = blocking(move || reader.step().map(|step| (step, reader))).await?;
        match (step, &mut *followed) {
            (Step::Output(bytes), _) if bytes.is_empty() => {}
            (Step::Output(bytes), _) => return Ok((bytes, Some(reader))),
            (Step::Rotated, _) => sleep(HANDOVER).await,
            (Step::AtEnd, Some(followed)) => drop(timeout(QUIET, followed.watch.changed()).await),
            (Step::AtEnd | Step::Full, _) => return Ok((reader.finish(), None)),
        }
    }
}

impl Followed {
    fn is_running(&self) -> bool {
        let views = self.handles.pods.all();
        let mut runs = views.iter().flat_map(|view| view.status.all_containers());
        runs.any(|it| it.container_id == self.run && it.state.running.is_some())
    }
}
