//! Gives a new sandbox to each pod whose address is in a range that the node has lost.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;

use holdfast_core::model::RestartPolicy;
use holdfast_core::ranges::Ranges;

use super::Network;
use crate::state::pods::Post;
use crate::store::disk::Shelf;
use crate::task::changed;

const RECORD: &str = "ranges";

fn addresses(post: &Post) -> impl Iterator<Item = IpAddr> {
    post.status.pod_ips.iter().filter(|_| post.runs() && !post.pod.spec.host_network).flat_map(|it| it.ip.parse())
}

pub async fn follow(network: Arc<Network>) {
    let (mut registered, mut activity) = (network.node.registered.subscribe(), network.pods.activity.subscribe());
    let (mut served, disk) = (network.addresses.served.subscribe(), &network.store.disk);
    let mut stored: Ranges = disk.load_one(Shelf::Node, RECORD).unwrap_or_default();
    // Each address is given up once, in case the network hands it out again.
    let (mut ranges, mut given_up) = (stored.clone(), BTreeSet::new());
    loop {
        network.node.object().inspect(|node| ranges.hear(&node.spec.pod_cidrs));
        if ranges.has_former() {
            let posts = network.pods.all();
            let all = Vec::from_iter(posts.iter().flat_map(addresses));
            // A pod that may not restart would only fail.
            let movable = posts.iter().filter(|it| it.pod.spec.restart_policy != RestartPolicy::Never);
            for post in movable.filter(|_| ranges.are_served(&served.borrow(), &all)) {
                if let Some(ip) = addresses(post).find(|ip| ranges.has_lost(ip) && given_up.insert(*ip)) {
                    network.pods.give_up_address(post.pod.uid(), ip);
                }
            }
            let is_posted = |uid| posts.iter().any(|it| it.pod.uid() == uid);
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
