//! Keeps track of the control plane's release.

use std::sync::Arc;
use std::time::Duration;

use holdfast_apiserver::Api;
use holdfast_core::release::Release;
use holdfast_host::task::{Retry, changed, publish};
use tokio::sync::watch;

use super::Handles;

/// API servers that are upgraded one at a time never take the link down.
const PERIOD: Duration = Duration::from_secs(3600);

/// `asked` is set once the API server has given any answer.
pub async fn follow(handles: Arc<Handles>, api: Api, asked: watch::Sender<bool>) {
    let mut link = api.state();
    let mut retry = Retry::new(Duration::from_secs(1), PERIOD);
    loop {
        api.pause_for(Duration::ZERO).await;
        let answer = api.get("/version").await;
        link.mark_unchanged();
        let release = answer.as_ref().ok().and_then(Release::of_server);
        if release.is_some()
            && publish(&handles.node.control_plane, release)
            && let Some((problem, remedy)) = release.and_then(Release::skew)
        {
            tracing::warn!("{problem}; {remedy}");
        }
        let pause = match answer {
            _ if api.is_down() => continue,
            Ok(_) => {
                retry.reset();
                PERIOD
            }
            // A server that has just started refuses everything.
            Err(_) => retry.next_pause(),
        };
        publish(&asked, true);
        let _ = tokio::time::timeout(pause, changed(&mut link)).await;
    }
}
