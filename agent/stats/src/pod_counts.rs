//! How many pods are in each state, in the terms of the kubelet's metrics.

use std::collections::BTreeSet;

use holdfast_core::pod::roster::Roster;
use holdfast_formats::exposition::Page;
use holdfast_state::pods::PodView;

const STATIC: [(&str, bool); 2] = [("", false), ("true", true)];

fn lifecycle(view: &PodView) -> &'static str {
    let runs = view.status.all_containers().any(|it| it.state.running.is_some());
    match view.leaving || !view.active {
        false => "sync",
        true if runs => "terminating",
        true => "terminated",
    }
}

/// `running` has the UIDs of the pods with a ready sandbox.
pub fn add_to(page: &mut Page, views: &[PodView], roster: &Roster, running: &BTreeSet<String>) {
    let orders = roster.orders();
    let (desired, orphans): (Vec<_>, Vec<_>) = views.iter().partition(|it| orders.contains_key(it.pod.uid()));
    for (name, help, only_active) in
        [("kubelet_desired_pods", "Pods assigned here.", false), ("kubelet_active_pods", "Those not ended.", true)]
    {
        page.family(name, "gauge", help);
        for (label, is_static) in STATIC {
            let counted = desired.iter().filter(|it| it.pod.is_static() == is_static && (it.active || !only_active));
            page.sample(&[("static", label)], Some(counted.count()));
        }
    }
    let mirrors = roster.api.values().filter(|it| it.mirror_of().is_some());
    page.family("kubelet_mirror_pods", "gauge", "Mirrors of static pods.").sample(&[], Some(mirrors.count()));

    let unknown = running.iter().filter(|uid| views.iter().all(|it| it.pod.uid().as_str() != *uid)).count();
    page.family("kubelet_working_pods", "gauge", "Pods, by whether a source lists them and by how far they are.");
    for stage in ["sync", "terminating", "terminated"] {
        for (config, pods) in [("desired", &desired), ("orphan", &orphans)] {
            for (label, is_static) in STATIC {
                let count = pods.iter().filter(|it| it.pod.is_static() == is_static && lifecycle(it) == stage).count();
                page.sample(&[("config", config), ("lifecycle", stage), ("static", label)], Some(count));
            }
        }
        // A pod that only the runtime knows is never synced, and no longer counts once it has stopped.
        let count = if stage == "terminating" { unknown } else { 0 };
        page.sample(&[("config", "runtime_only"), ("lifecycle", stage), ("static", "unknown")], Some(count));
    }
}
