//! Follows the site's roster and the cloud's question. The roster is kept on disk.
//!
//! The cloud digests the Nodes into that roster, since following 200 of them would bring every heartbeat of each.

use std::convert::Infallible;
use std::sync::Arc;

use holdfast_apiserver::watch::{Change, follow};
use holdfast_apiserver::{Api, core_path};
use holdfast_formats::peers;
use holdfast_formats::peers::vote::Question;
use holdfast_formats::peers::{NAMESPACE, QUESTION, ROSTER, Roster, SITE_ID};
use holdfast_host::http_client::escape;
use holdfast_host::task::{Complaint, changed, lock, publish};
use holdfast_store::disk::Shelf;
use http::StatusCode;
use serde_json::Value;

use super::Handles;
use super::Peers;

const RECORD: &str = "peer-roster";

enum Item {
    Roster(Roster),
    Question(Question),
}

pub fn stored(handles: &Handles) -> Arc<Roster> {
    Arc::new(handles.store.disk.load_one(Shelf::Node, RECORD).unwrap_or_default())
}

pub async fn run(peers: &Peers, api: &Api) {
    let handles = &peers.handles;
    let mut registered = peers.handles.node.registered.subscribe();
    let label = &handles.settings.own.peer_health.site_label;
    let site = || handles.node.labels().remove(label).filter(|it| !it.is_empty());
    loop {
        let own = site();
        let moved = async {
            while site() == own {
                changed(&mut registered).await;
            }
        };
        publish(&peers.asked, None);
        let Some(own) = &own else {
            peers.show(Err(format!("the Node lacks the label {label}, so it is in no site")));
            moved.await;
            continue;
        };
        tokio::select! {
            never = follow_site(peers, api, own) => match never {},
            () = moved => {}
        }
    }
}

fn read(object: Value) -> Option<Item> {
    let text = |key| object["data"][key].as_str();
    match text(ROSTER) {
        Some(roster) => serde_json::from_str(roster).ok().map(Item::Roster),
        None => serde_json::from_str(text(QUESTION)?).ok().map(Item::Question),
    }
}

async fn follow_site(peers: &Peers, api: &Api, site: &str) -> Infallible {
    let selector = escape(&format!("{SITE_ID}={}", peers::id(site)));
    let path = format!("{}?labelSelector={selector}", core_path(NAMESPACE, "configmaps", None));
    let mut complaint = Complaint::default();
    let show = || {
        let roster = lock(&peers.roster).clone();
        peers.show(match roster.get(&peers.handles.node.name) {
            Some(own) if own.key == peers.key.public() => Ok(format!("site {site}, where {} take part", roster.len())),
            _ => Err(format!("not in the roster of site {site}; is `holdfast-cloud peer-health` running?")),
        });
    };
    let set_roster = |roster: Roster| {
        peers.handles.store.disk.set(Shelf::Node, RECORD, Some(&roster));
        *lock(&peers.roster) = Arc::new(roster);
    };
    show();
    follow(api, &path, "", read, |change| {
        let items = match change {
            Change::Listed(all) => {
                let has = |is_it: fn(&Item) -> bool| all.iter().flatten().any(is_it);
                (!has(|it| matches!(it, Item::Roster(_)))).then(|| set_roster(Roster::new()));
                (!has(|it| matches!(it, Item::Question(_)))).then(|| publish(&peers.asked, None));
                all
            }
            Change::Put(one) => vec![one],
            Change::Deleted(Some(Item::Question(_))) => {
                publish(&peers.asked, None);
                return;
            }
            Change::Deleted(_) => vec![Some(Item::Roster(Roster::new()))],
            Change::Failed(error) if error.is(StatusCode::FORBIDDEN) => {
                let why = "this node may not read its site's roster. Run: kubectl apply -k deploy/peer-health";
                peers.show(Err(why.into()));
                return complaint.raise(format!("peer health: {why}"));
            }
            Change::Failed(error) => return error.complain(&mut complaint, "follow the site's roster"),
        };
        for item in items.into_iter().flatten() {
            match item {
                Item::Roster(roster) => set_roster(roster),
                Item::Question(question) => _ = publish(&peers.asked, Some(question)),
            }
        }
        complaint.clear();
        show();
    })
    .await
}
