//! With no uplink, asks the nodes of the link which of their pods are ready, and tells the feed and the ingress.

use std::collections::{BTreeMap, BTreeSet};
use std::io::ErrorKind;
use std::net::{IpAddr, SocketAddr};
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::{StreamExt, stream};
use holdfast_apiserver::Api;
use holdfast_core::edge::services::sighting::{Heard, Readiness, Sightings, line};
use holdfast_core::model::{Condition, Pod, PodStatus};
use holdfast_formats::readiness::{self, Verdicts};
use holdfast_host::http_client;
use holdfast_host::http_client::fetch::{self, Peer};
use holdfast_host::layout::FOR_INGRESS;
use holdfast_host::task::{Complaint, changed, lock};
use holdfast_store::disk::Shelf;
use holdfast_sys::file::{make_folder, remove_durably, write_durably};
use http::HeaderMap;
use tokio::time::{Instant, sleep, timeout};

use super::Handles;
use super::place::own_pod_ranges;
use crate::feed::Feed;

/// On the port of `/healthz`.
pub const ROUTE: &str = "/readiness";
/// The peers that have ever answered. Silence from another may be a firewall's.
const RECORD: &str = "answering-peers";
const ROUND: Duration = Duration::from_secs(1);
const PATIENCE: Duration = Duration::from_secs(2);
/// After the uplink's return, the cluster has every pod for not ready until each node has reported again.
const AFTERMATH: Duration = Duration::from_secs(30);
/// With an uplink, how often those that have never answered are asked.
const GREETING: Duration = Duration::from_secs(15);
const AT_ONCE: usize = 64;
const MAX_ANSWER: usize = 256 << 10;

/// `None` until the runtime has been read. Pods may run meanwhile, or not.
pub fn own_readiness(handles: &Handles) -> Option<Readiness> {
    let of = |pod: &Pod, status: &PodStatus, is_ready: bool| {
        let addresses = status.pod_ips.iter().filter(|_| !pod.spec.host_network && !status.phase.is_terminal());
        Vec::from_iter(addresses.flat_map(|it| it.ip.parse::<IpAddr>()).map(|it| (it, is_ready)))
    };
    let is_ready = |it: &Condition| it.kind == "Ready" && it.status == "True";
    let views = handles.pods.all();
    let roster = handles.store.roster.borrow();
    (!views.is_empty() || roster.api.is_empty()).then_some(())?;
    // After a boot, a pod has no address until its sandbox is back.
    let mut pods = BTreeMap::from_iter(roster.api.values().flat_map(|it| of(it, &it.status, false)));
    pods.extend(views.iter().flat_map(|it| of(&it.pod, &it.status, it.status.conditions.iter().any(is_ready))));
    Some(Readiness { pods, ranges: own_pod_ranges(&handles.settings, &handles.node) })
}

async fn ask(address: SocketAddr) -> Heard {
    let Ok(url) = format!("http://{address}{ROUTE}").parse() else { return Heard::Host };
    match timeout(PATIENCE, Box::pin(fetch::get(url, &HeaderMap::new(), Peer::Pod, MAX_ANSWER))).await {
        Ok(Ok(page)) => serde_json::from_slice(&page.body).map_or(Heard::Host, Heard::Pods),
        Ok(Err(http_client::Error::Dial { source, .. })) if source.kind() != ErrorKind::ConnectionRefused => {
            Heard::Silence
        }
        Ok(Err(_)) => Heard::Host,
        Err(_) => Heard::Silence,
    }
}

pub async fn run(handles: Arc<Handles>, api: Api, feed: Arc<Mutex<Feed>>) {
    let disk = &handles.store.disk;
    let port = handles.settings.own.services.healthz_port;
    let mut answering: BTreeSet<String> = disk.load_one(Shelf::Node, RECORD).unwrap_or_default();
    let mut sightings = Sightings::default();
    let mut link = api.state();
    let mut peers = handles.node.link_peers.subscribe();
    let mut last_down = None;
    let mut complaint = Complaint::default();
    loop {
        last_down = api.is_down().then(Instant::now).or(last_down.filter(|it: &Instant| it.elapsed() < AFTERMATH));
        let is_offline = last_down.is_some();
        let all = peers.borrow_and_update().clone();
        let asked = all.clone().into_iter().filter(|it| port != 0 && (is_offline || !answering.contains(&it.0)));
        let questions =
            Vec::from_iter(asked.map(|(name, ip)| async move { (name, ask(SocketAddr::new(ip, port)).await) }));
        let answers: Vec<_> = stream::iter(questions).buffer_unordered(AT_ONCE).collect().await;

        let before = answering.clone();
        answering.extend(answers.iter().filter(|it| matches!(it.1, Heard::Pods(_))).map(|it| it.0.clone()));
        answering.retain(|it| all.contains_key(it));
        (answering != before).then(|| disk.set(Shelf::Node, RECORD, Some(&answering)));
        sightings.0.retain(|name, _| is_offline && answering.contains(name));
        if is_offline {
            let own = (handles.node.name.clone(), own_readiness(&handles).map_or(Heard::Host, Heard::Pods));
            for (name, heard) in answers.into_iter().filter(|it| answering.contains(&it.0)).chain([own]) {
                sightings.0.entry(name).or_default().note(heard);
            }
        }
        lock(&feed).sight(sightings.clone());
        if let Err(why) = tell_ingress(is_offline.then(|| lock(&feed).verdicts())) {
            complaint.raise(format!("services: the ingress cannot be told which pods are ready: {why}"));
        }
        handles.site.send_replace(line(&all.keys().cloned().collect(), &answering, is_offline.then_some(&sightings)));
        if is_offline {
            sleep(ROUND).await;
            continue;
        }
        tokio::select! {
            () = changed(&mut link) => {}
            () = changed(&mut peers) => {}
            () = sleep(GREETING), if answering.len() < all.len() => {}
        }
    }
}

/// The folder is in memory, so this does not block.
fn tell_ingress(verdicts: Option<Verdicts>) -> std::io::Result<()> {
    let file = Path::new(FOR_INGRESS).join(readiness::FILE);
    let Some(verdicts) = verdicts else { return remove_durably(&file) };
    make_folder(Path::new(FOR_INGRESS), 0o700)?;
    write_durably(&file, &serde_json::to_vec(&verdicts)?, 0o600)
}
