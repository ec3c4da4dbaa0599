//! The node's heartbeat, which also carries its votes on its peers.

use std::sync::Arc;
use std::time::Duration;

use holdfast_apiserver::{Api, Error, if_found};
use holdfast_formats::peers::VOTES_ANNOTATION;
use holdfast_host::task::{Complaint, Retry, changed};
use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::LeaseSpec;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use serde_json::json;

use super::Handles;

const LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases";

pub async fn run(handles: Arc<Handles>, api: Api) {
    let name = &handles.node.name;
    let duration = handles.settings.node_lease_duration;
    let mut registered = handles.node.registered.subscribe();
    let mut complaint = Complaint::default();
    let mut retry = Retry::uplink();
    let mut settled_for = None;
    let mut renewed = Timestamp::MIN;
    let mut votes = handles.votes.subscribe();
    let mut sent = None;
    loop {
        let Some(node) = registered.wait_for(Option::is_some).await.ok().and_then(|it| it.clone()) else { return };
        let owner = node.owner_reference(name);
        // The controller takes a renewal for a sign of life only if its time is later than any that it has seen.
        renewed = holdfast_store::clock::now().max(renewed.saturating_add(Duration::from_millis(1)).unwrap_or(renewed));
        let renewal = LeaseSpec { renew_time: Some(MicroTime(renewed)), ..Default::default() };
        let whole = json!({
            "metadata": {"name": name, "ownerReferences": [owner]},
            "spec": LeaseSpec {
                holder_identity: Some(name.clone()),
                lease_duration_seconds: duration.as_secs().try_into().ok(),
                ..renewal.clone()
            },
        });
        let mut patch = if settled_for.as_ref() == Some(&owner) {
            json!({"spec": renewal})
        } else {
            let mut first = whole.clone();
            // Each answer carries the lease, of which a third would be these. Once cleared, they are not tracked again.
            first["metadata"]["managedFields"] = json!([{}]);
            first
        };
        let carried = votes.borrow_and_update().clone();
        if handles.settings.own.peer_health.enabled && sent.as_ref() != Some(&carried) {
            patch["metadata"]["annotations"] = json!({VOTES_ANNOTATION: carried});
        }
        let renew = async {
            match if_found(api.patch(&format!("{LEASES}/{name}"), &patch).await)? {
                Some(_) => Ok::<_, Error>(true),
                None => api.create(LEASES, &whole).await.map(|_| false),
            }
        };
        let pause = match renew.await {
            Ok(is_settled) => {
                (settled_for, sent) = (is_settled.then_some(owner), is_settled.then_some(carried));
                complaint.clear();
                retry.reset();
                // One renewal may be lost and another late, and the node is still heard within the lease's time.
                duration / 3
            }
            Err(error) => {
                error.complain(&mut complaint, "renew the node's lease");
                retry.next_pause().min(duration / 4)
            }
        };
        tokio::select! {
            () = api.pause_for(pause) => {}
            () = changed(&mut votes) => {}
        }
    }
}
