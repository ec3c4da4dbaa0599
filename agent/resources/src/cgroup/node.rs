//! Keeps `kubepods`, the QoS classes and the reserved cgroups in line with the machine and its pods.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use holdfast_apiserver::events::Subject;
use holdfast_core::cgroup::{Machine, node_tree, reserved};
use holdfast_host::machine;
use holdfast_host::task::{Retry, changed, until};
use tokio::time::Instant;

use super::Cgroups;
use super::{make, update};

/// Writes only what has changed, and has a timer only while something fails.
pub async fn reconcile(cgroups: Arc<Cgroups>) {
    let mut runtime = cgroups.runtime.state.subscribe();
    let mut facts = cgroups.node.facts.clone();
    let mut pods = cgroups.pods.changes.subscribe();
    let mut written = BTreeMap::new();
    let mut told = Vec::new();
    let mut retry = Retry::new(Duration::from_secs(1), Duration::from_secs(60));
    loop {
        // Until the runtime has answered, the driver is not known.
        let driver = Some(runtime.borrow_and_update()).filter(|it| it.health.is_ok()).map(|it| it.cgroup_driver);
        let mut failures = Vec::new();
        if let Some(driver) = driver {
            let machine = Machine { capacity: facts.borrow_and_update().capacity.clone(), pids: machine::pids() };
            let own = node_tree(
                &cgroups.settings,
                &machine,
                cgroups.pods.all().iter().filter(|it| it.active).map(|it| &*it.pod),
            );
            let theirs = reserved(&cgroups.settings, driver).into_iter().map(|it| (it, false));
            for ((name, bounds), is_own) in own.into_iter().map(|it| (it, true)).chain(theirs) {
                let path = name.path(driver);
                let outcome = match written.remove(&path) {
                    Some(before) if before == bounds => Ok(()),
                    None if is_own => make(driver, &name, &bounds).await,
                    _ => update(driver, &name, &bounds).await,
                };
                match outcome {
                    Ok(()) => drop(written.insert(path, bounds)),
                    Err(why) => failures.push(why.to_string()),
                }
            }
        }
        for why in failures.iter().filter(|it| !told.contains(*it)) {
            cgroups.events.warning(Subject::node(&cgroups.node.name), "FailedNodeAllocatableEnforcement", why.clone());
        }
        if failures.is_empty() {
            retry.reset();
        }
        told = failures;
        let again = (!told.is_empty()).then(|| Instant::now() + retry.next_pause());
        tokio::select! {
            () = changed(&mut runtime) => {}
            () = changed(&mut facts) => {}
            () = changed(&mut pods) => {}
            () = until(again) => {}
        }
    }
}
