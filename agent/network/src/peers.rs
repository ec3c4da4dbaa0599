//! Keeps the other nodes' ranges and addresses fresh from the API server, and on disk.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use holdfast_apiserver::Api;
use holdfast_apiserver::watch::{Change, follow_patiently};
use holdfast_cni::built_in::Peer;
use holdfast_core::node::Node;
use holdfast_host::http_client::escape;
use holdfast_host::task::{Complaint, changed, publish};
use holdfast_store::disk::Shelf;
use http::StatusCode;
use serde_json::Value;
use tokio::sync::watch;

use super::Network;

/// By their names.
pub type Peers = BTreeMap<String, Peer>;

const RECORD: &str = "peers";
/// A node with this label follows only the Nodes that have it with the same value.
const LINK_LABEL: &str = "holdfast.local/link";

pub fn start(network: &Arc<Network>, api: &Api) -> watch::Receiver<Peers> {
    let (sender, peers) = watch::channel(network.store.disk.load_one(Shelf::Node, RECORD).unwrap_or_default());
    announce(network, &peers.borrow());
    let network = network.clone();
    let api = api.clone();
    tokio::spawn(async move {
        let mut registered = network.node.registered.subscribe();
        let mut complaint = Complaint::default();
        loop {
            let own = registered.borrow_and_update().as_ref().map(|it| link_of(&it.0));
            // Until its own Node is heard, it cannot know which others it wants.
            let Some(link) = own else {
                changed(&mut registered).await;
                continue;
            };
            tokio::select! {
                never = sync(&network, &api, link.as_deref(), &sender, &mut complaint) => match never {},
                _ = registered.wait_for(|it| it.as_ref().is_some_and(|it| link_of(&it.0) != link)) => {}
            }
        }
    });
    peers
}

fn announce(network: &Network, peers: &Peers) {
    let has_link = network.node.object().is_some_and(|it| link_of(&it).is_some());
    let all = peers.iter().filter(|_| has_link).filter_map(|(name, it)| Some((name.clone(), it.address()?)));
    publish(&network.node.link_peers, all.collect());
}

fn link_of(node: &Node) -> Option<String> {
    node.metadata.labels.get(LINK_LABEL).cloned()
}

/// What is stored stands for as long as the API server refuses, or cannot be reached.
async fn sync(
    network: &Network,
    api: &Api,
    link: Option<&str>,
    sender: &watch::Sender<Peers>,
    complaint: &mut Complaint,
) -> Infallible {
    let labels = link.map(|it| format!("?labelSelector={}", escape(&format!("{LINK_LABEL}={it}"))));
    let path = format!("/api/v1/nodes{}", labels.unwrap_or_default());
    let others = format!("metadata.name!={}", network.node.name);
    let read = |node: Value| (node["metadata"]["name"].as_str().unwrap_or_default().to_owned(), Peer::of(&node));
    let on = |change: Change<(String, Option<Peer>)>| match change {
        Change::Failed(error) if error.is(StatusCode::FORBIDDEN) => {
            complaint.raise(
                "the built-in network: this node may not read other Nodes, so it learns no routes to their pods. \
                     Run: kubectl apply -f deploy/network-role.yaml"
                    .into(),
            );
        }
        Change::Failed(error) => error.complain(complaint, "follow the other Nodes"),
        change => {
            complaint.clear();
            if sender.send_if_modified(|peers| apply(peers, change)) {
                network.store.disk.set(Shelf::Node, RECORD, Some(&*sender.borrow()));
            }
            announce(network, &sender.borrow());
        }
    };
    follow_patiently(api, (&path, &others), Duration::from_secs(300), read, on).await
}

/// Returns whether anything changed. Most of what a Node reports is of no interest here.
fn apply(peers: &mut Peers, change: Change<(String, Option<Peer>)>) -> bool {
    match change {
        Change::Listed(all) => {
            let all = all.into_iter().filter_map(|(name, peer)| Some((name, peer?))).collect();
            std::mem::replace(peers, all) != *peers
        }
        Change::Put((name, Some(peer))) => peers.insert(name, peer.clone()) != Some(peer),
        Change::Put((name, None)) | Change::Deleted((name, _)) => peers.remove(&name).is_some(),
        Change::Failed(_) => false,
    }
}
