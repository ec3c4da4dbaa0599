//! Reports what the store could not read or open, and notices when that has passed.

use std::path::Path;
use std::time::Duration;

use holdfast_core::model::Origin;
use holdfast_host::task::blocking;

use super::disk::Shelf;
use super::vault::Lock;
use super::{Store, has_sealed_records, unread};

/// A disk that fails now and then must leave the agent time to work between its starts.
const PERIOD: Duration = Duration::from_secs(5);

/// Returns once a new start would find more than this one did. Every part reads its records as it starts, and a start
/// disturbs no pod, so that is how they are read again. `report` gets what is wrong meanwhile.
pub async fn await_mended(store: &Store, root: &Path, report: impl Fn(Option<String>)) {
    loop {
        report(describe(store, root));
        if unread::concerning(root).is_empty() && !store.vault.lock.is_some_and(Lock::gives_way) {
            unread::CHANGED.notified().await;
            continue;
        }
        tokio::time::sleep(PERIOD).await;
        // Else a pod that the cluster has dropped would return with its record.
        if store.roster.borrow().is_synced(Origin::Api) {
            store.disk.remove_unread(Shelf::Pods);
        }
        if has_mended(store, root).await {
            // The next process may have no uplink to fetch them again.
            store.seal_if_mended().await;
            return;
        }
    }
}

async fn has_mended(store: &Store, root: &Path) -> bool {
    // What is about to be replaced needs no second reading.
    store.disk.flush_briefly().await;
    let disk = store.disk.clone();
    let all = unread::concerning(root);
    let awaits_key = store.vault.lock.is_some_and(Lock::gives_way);
    let look = move || {
        let is_readable = all.iter().any(|(path, it)| it.is_readable_now(path));
        is_readable || (awaits_key && !has_sealed_records(&disk))
    };
    blocking(look).await
}

fn describe(store: &Store, root: &Path) -> Option<String> {
    let all = unread::concerning(root);
    let key = store.key_record();
    let files = all.first_key_value().map(|(path, it)| {
        let others = if all.len() > 1 { format!(" and {} more", all.len() - 1) } else { String::new() };
        let cause = &it.cause;
        format!(
            "cannot read {}{others}: {cause}. The agent keeps trying; delete a file to go on without it",
            path.display()
        )
    });
    let sealed = store.vault.lock.map(|lock| {
        let remedy = match lock {
            Lock::Unread => String::new(),
            Lock::NoCredential => format!("; supply it, or remove {} to go on without one", key.display()),
            Lock::WrongCredential | Lock::Lost => {
                "; put that right and restart the agent, or delete the local Secrets. \
                 A new key is made once those are gone and the cluster's have been fetched again"
                    .into()
            }
        };
        format!("Secrets are kept in memory only, since {lock}{remedy}")
    });
    files.into_iter().chain(sealed).reduce(|one, other| format!("{one}. {other}"))
}
