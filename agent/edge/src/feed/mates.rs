//! Follows the nodes that share a label with this one, for each key that a Service names.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};

use holdfast_apiserver::Api;
use holdfast_apiserver::watch::{Change, follow};
use holdfast_formats::site::Mates;
use holdfast_host::http_client::escape;
use holdfast_host::task::{Complaint, Task, changed, lock};
use holdfast_store::disk::{Disk, Shelf};
use http::StatusCode;
use serde_json::Value;
use tokio::sync::Notify;

use super::Feed;
use super::Handles;

const RECORD: &str = "site-mates";

pub fn stored(disk: &Disk) -> Mates {
    disk.load_one(Shelf::Node, RECORD).unwrap_or_default()
}

fn change(feed: &Mutex<Feed>, edit: impl FnOnce(&mut Mates)) {
    let mut feed = lock(feed);
    let before = feed.zone.mates.clone();
    edit(&mut feed.zone.mates);
    if feed.zone.mates != before {
        feed.disk.set(Shelf::Node, RECORD, Some(&feed.zone.mates));
        feed.show();
        let sited = feed.zone.services().iter().filter(|(_, it)| it.siting.is_some()).map(|it| it.0.clone()).collect();
        feed.tell_rules(&sited);
    }
}

pub async fn run(handles: Arc<Handles>, api: Api, feed: Arc<Mutex<Feed>>, news: Arc<Notify>) {
    let mut registered = handles.node.registered.subscribe();
    let mut watches = BTreeMap::<(String, String), Task>::new();
    loop {
        let mut wanted = handles.node.labels();
        {
            let feed = lock(&feed);
            let keys: BTreeSet<_> =
                feed.zone.services().values().flat_map(|it| &it.siting).flat_map(|it| it.keys()).collect();
            wanted.retain(|key, value| keys.contains(key) && !value.is_empty());
        }
        change(&feed, |mates| mates.want(&handles.node.name, &wanted));
        watches.retain(|(key, value), _| wanted.get(key) == Some(value));
        for label in wanted {
            let start = || Task::spawn(follow_unit(api.clone(), feed.clone(), label.clone()));
            watches.entry(label.clone()).or_insert_with(start);
        }
        tokio::select! {
            () = changed(&mut registered) => {}
            () = news.notified() => {}
        }
    }
}

async fn follow_unit(api: Api, feed: Arc<Mutex<Feed>>, (key, value): (String, String)) {
    let path = format!("/api/v1/nodes?labelSelector={}", escape(&format!("{key}={value}")));
    let mut complaint = Complaint::default();
    let read = |node: Value| node["metadata"]["name"].as_str().unwrap_or_default().to_owned();
    let edit = |edit: &mut dyn FnMut(&mut BTreeSet<String>)| {
        change(&feed, |mates| mates.0.get_mut(&key).into_iter().for_each(|it| edit(Arc::make_mut(&mut it.nodes))));
    };
    let on = |news| match news {
        Change::Listed(all) => edit(&mut |nodes| *nodes = BTreeSet::from_iter(Vec::clone(&all))),
        Change::Put(one) => edit(&mut |nodes| _ = nodes.insert(String::clone(&one))),
        Change::Deleted(one) => edit(&mut |nodes| _ = nodes.remove(&one)),
        Change::Failed(error) if error.is(StatusCode::FORBIDDEN) => complaint.raise(
            "sites: this node may not read other Nodes, so it takes none for its site's. \
             Run: kubectl apply -f deploy/network-role.yaml"
                .into(),
        ),
        Change::Failed(error) => error.complain(&mut complaint, "follow the site's Nodes"),
    };
    follow(&api, &path, "", read, on).await;
}
