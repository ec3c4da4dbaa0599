//! The server's certificate, where the cluster signs it. The server finds each new one in its file.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use holdfast_apiserver::Api;
use holdfast_formats::x509::COMMON_NAME;
use holdfast_host::task::{Complaint, blocking};
use holdfast_state::node::Registered;
use tokio::time::timeout;

use super::Handles;
use super::pair::{Pair, Purpose};
use super::request::{Request, user_name};
use super::{LOOK_AGAIN, Pace};

/// The Node's names and addresses, once it has an address. They are the cloud provider's where there is one.
fn names_of(node: &Option<Registered>) -> Option<BTreeSet<String>> {
    let all = node.as_ref()?.0.status.addresses.iter().map(|it| &it.address).filter(|it| !it.is_empty());
    let names: BTreeSet<_> = all.map(|it| it.parse::<IpAddr>().map_or(it.clone(), |ip| ip.to_string())).collect();
    names.iter().any(|it| it.parse::<IpAddr>().is_ok()).then_some(names)
}

pub async fn renew(handles: Arc<Handles>, api: Api) {
    let folder = &handles.settings.certificates.folder;
    let mut node = handles.node.registered.subscribe();
    let mut pace = Pace::FRESH;
    let mut complaint = Complaint::default();
    let chance = fastrand::f64();
    while let Some(names) = node.wait_for(|it| names_of(it).is_some()).await.ok().and_then(|it| names_of(&it)) {
        let path = Purpose::Server.current(folder);
        let held = blocking(move || Pair::read(&path, &path)).await.ok().map(|pair| pair.leaf);
        let held = held
            .filter(|it| it.names.is_superset(&names) && it.subject(COMMON_NAME) == [user_name(&handles.node.name)]);
        let rest = held.map(|it| it.life().until_due(chance, holdfast_store::clock::now())).unwrap_or_default();
        let moved = async { drop(node.wait_for(|it| names_of(it).is_some_and(|now| now != names)).await) };
        if !rest.is_zero() {
            (pace, complaint) = (Pace::FRESH, Complaint::default());
            let _ = timeout(rest.min(LOOK_AGAIN), moved).await;
            continue;
        }
        // Nothing in a stock cluster approves these, so a request stands until somebody settles it.
        let request = Request {
            purpose: Purpose::Server,
            node: &handles.node.name,
            names: &names,
            folder,
            patience: Duration::MAX,
        };
        let outcome = tokio::select! {
            outcome = Box::pin(request.make(&api)) => outcome,
            () = moved => Ok(()),
        };
        if let Err(failure) = &outcome {
            failure.complain(&mut complaint, Purpose::Server);
        }
        pace.pause_after(&outcome).await;
    }
}
