//! Gives back what a burst of work took, once the node is quiet again.

use std::time::Duration;

use holdfast_host::task::changed;
use holdfast_sys::memory;
use tokio::sync::watch;
use tokio::time::timeout;

const QUIET: Duration = Duration::from_secs(5);
/// For work that changes no pod, and for a node that is never quiet.
const PERIOD: Duration = Duration::from_secs(300);

/// They tell of work on pods, and on many Services at once.
pub async fn run(mut pods: watch::Receiver<()>, mut services: watch::Receiver<()>) {
    loop {
        let _ = timeout(PERIOD, async { while timeout(QUIET, changed(&mut pods)).await.is_ok() {} }).await;
        memory::trim_heap();
        tokio::select! {
            _ = timeout(PERIOD, changed(&mut pods)) => {}
            () = changed(&mut services) => {}
        }
    }
}
