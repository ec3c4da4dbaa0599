//! Withdraws the ResourceSlices of drivers that have gone, so that no pod is scheduled to their devices.

use std::collections::BTreeSet;
use std::time::Duration;

use holdfast_apiserver::{Api, if_found};
use holdfast_host::http_client::escape;
use holdfast_host::task::{Complaint, Retry, changed, until};
use tokio::time::Instant;

use crate::registration::DraDrivers;

/// A driver that is being upgraded is back within this.
const GRACE: Duration = Duration::from_secs(30);

pub async fn delete_orphans(api: Api, node: String, mut drivers: DraDrivers) {
    // One may have gone while the agent was away.
    let mut due = Some(Instant::now() + GRACE);
    let mut known = BTreeSet::new();
    let mut retry = Retry::new(Duration::from_secs(1), Duration::from_secs(300));
    let mut complaint = Complaint::default();
    loop {
        let now: BTreeSet<String> = drivers.borrow_and_update().keys().cloned().collect();
        if !known.is_subset(&now) {
            due = Some(Instant::now() + GRACE);
        }
        known = now;
        tokio::select! {
            () = changed(&mut drivers) => continue,
            () = until(due) => {}
        }
        let others: String = known.iter().map(|name| format!(",spec.driver!={name}")).collect();
        let selector = escape(&format!("spec.nodeName={node}{others}")).to_string();
        match if_found(
            api.delete_all(&format!("/apis/resource.k8s.io/v1/resourceslices?fieldSelector={selector}")).await,
        ) {
            Ok(_) => {
                due = None;
                retry.reset();
            }
            Err(error) => {
                error.complain(&mut complaint, "remove the ResourceSlices of drivers that have gone");
                due = Some(Instant::now() + retry.next_pause());
            }
        }
    }
}
