//! Gives a new sandbox to each pod whose address is in a range that the node has lost.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;

use holdfast_core::ranges::Ranges;
use holdfast_host::task::changed;
use holdfast_state::pods::PodView;
use holdfast_store::disk::Shelf;

use super::Network;

const RECORD: &str = "ranges";

fn addresses(view: &PodView) -> impl Iterator<Item = IpAddr> {
    view.status.pod_ips.iter().filter(|_| view.runs() && !view.pod.spec.host_network).flat_map(|it| it.ip.parse())
}

pub async fn follow(network: Arc<Network>) {
    let mut registered = network.node.registered.subscribe();
    let mut activity = network.pods.activity.subscribe();
    let mut served = network.addresses.served.subscribe();
    let disk = &network.store.disk;
    let mut stored: Ranges = disk.load_one(Shelf::Node, RECORD).unwrap_or_default();
    // Each address is given up once, in case the network hands it out again.
    let mut ranges = stored.clone();
    let mut given_up = BTreeSet::new();
    loop {
        network.node.object().inspect(|node| ranges.hear(&node.spec.pod_cidrs));
        if ranges.has_former() {
            let views = network.pods.all();
            let all = Vec::from_iter(views.iter().flat_map(addresses));
            // A pod that may not restart would only fail.
            let movable = views.iter().filter(|it| it.pod.survives_interruption());
            for view in movable.filter(|_| ranges.are_served(&served.borrow(), &all)) {
                if let Some(ip) = addresses(view).find(|ip| ranges.has_lost(ip) && given_up.insert(*ip)) {
                    network.pods.give_up_address(view.pod.uid(), ip);
                }
            }
            let is_posted = |uid| views.iter().any(|it| it.pod.uid() == uid);
            if network.store.roster.borrow().orders().keys().all(is_posted) {
                ranges.forget_unused(&all);
            }
        } else {
            given_up.clear();
        }
        if ranges != stored && disk.check_loaded(Shelf::Node, RECORD).is_ok() {
            disk.set(Shelf::Node, RECORD, Some(&ranges));
            stored.clone_from(&ranges);
        }
        tokio::select! {
            () = changed(&mut registered) => {}
            () = changed(&mut activity), if ranges.has_former() => {}
            () = changed(&mut served), if ranges.has_former() => {}
        }
    }
}
