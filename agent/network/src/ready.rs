//! Selects the chain whenever its inputs change, and says whether pods can get a network.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use holdfast_cni::{Layout, Readiness};
use holdfast_core::blocker::{Blocker, Symptom};
use holdfast_host::folder_watch::FolderWatch;
use holdfast_host::task::{Retry, blocking, lock, publish};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until};

use super::Network;
use super::built_in::{BuiltIn, News};

/// An installer writes several files in a row.
const SETTLE: Duration = Duration::from_millis(50);

pub async fn monitor(
    network: Arc<Network>,
    layout: Arc<Layout>,
    mut built_in: BuiltIn,
    sender: watch::Sender<Result<(), Blocker>>,
) {
    let period = network.settings.own.cni.upkeep_period();
    let folders: Vec<PathBuf> = layout.bin_dirs.iter().chain([&layout.conf_dir]).cloned().collect();
    let mut watch = FolderWatch::new(&folders, true);
    let mut told = String::new();
    let mut retry = Retry::new(Duration::from_secs(1), period.min(Duration::from_secs(10)));
    // Found once: after an upgrade has replaced the agent's file, the link names a deleted one.
    let own = std::env::current_exe().unwrap_or_default();
    // An agent that was installed alone serves as the plugin too, at the cost of a larger copy.
    let companion = Some(own.with_file_name(holdfast_cni::PROGRAM)).filter(|it| it.exists()).unwrap_or(own);
    loop {
        let layout = layout.clone();
        let companion = companion.clone();
        let offer = built_in.offer();
        let offered = offer.iter().flat_map(|it| &it.ranges).map(ToString::to_string).collect();
        let prepare = move || holdfast_cni::prepare(&layout, &companion, offer.as_ref());
        let readiness = blocking(prepare).await;
        let is_built_in = matches!(&readiness, Readiness::Ready { network } if network == holdfast_cni::built_in::NAME);
        let (state, news) = match readiness {
            Readiness::Ready { network } => (Ok(()), format!("using network {network:?}")),
            Readiness::SteppedAside { reason } => (Ok(()), format!("leaving CNI to the runtime: {reason}")),
            Readiness::NotReady { reason } => {
                let blocker = Blocker::Failed(Symptom::of_words(&reason), reason).within("network is not ready");
                (Err(blocker.clone()), blocker.to_string())
            }
        };
        if news != told {
            tracing::info!("{news}");
            lock(&network.chain.summary).clone_from(&news);
            told = news;
            retry.reset();
        }
        // This comes before any pod: a connection that has begun with the host's address keeps it.
        built_in.tend(is_built_in).await;
        publish(&network.addresses.served, if is_built_in { offered } else { Vec::new() });
        // A plugin's STATUS can turn good with no file changing.
        let due = Instant::now() + if state.is_ok() { period } else { retry.next_pause() };
        publish(&sender, state);
        network.runtime.recheck.notify_one();
        loop {
            tokio::select! {
                () = watch.changed() => break sleep(SETTLE).await,
                () = sleep_until(due) => break,
                news = built_in.news() => match news {
                    News::Ranges => break,
                    News::Surroundings => built_in.tend(is_built_in).await,
                },
            }
        }
    }
}
