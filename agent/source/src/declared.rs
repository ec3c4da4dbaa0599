//! The objects of a standalone node, from its manifests, and local ones. A claim with a class has its driver make a volume.

use std::time::Duration;

use holdfast_core::blocker::Blocker;
use holdfast_core::model::{Entry, Key, Object, Origin};
use holdfast_core::volume::declared::{Answer, Declared, Order};
use holdfast_host::task::{Retry, changed, lock};
use holdfast_store::disk::Shelf;
use holdfast_volume::csi;

use super::Handles;

pub async fn follow(handles: &Handles, key: &Key) {
    if let (Key::Claim(_) | Key::Volume(_), Err(error)) = (key, handles.store.check_history()) {
        return handles.store.put_own(key, Entry::Unknown(Blocker::failed(error)));
    }
    let mut declared = handles.store.declared.subscribe();
    let mut drivers = handles.volumes.drivers.clone();
    let mut retry = Retry::new(Duration::from_secs(1), Duration::from_secs(60));
    loop {
        let is_meant = |origin: &Origin| (*origin == Origin::Local) == key.is_local();
        let all: Vec<_> =
            declared.borrow_and_update().iter().filter(|it| is_meant(it.0)).flat_map(|it| it.1.clone()).collect();
        let answer = Declared(&all, &lock(&handles.store.history)).answer(key);
        let may_lack_it = key.is_local() && handles.store.disk.is_partial(&[Shelf::LocalObjects]);
        let (entry, has_failed) = match answer {
            // A pod must not start without an optional object that may be there.
            Answer::Known(Entry::Absent) if may_lack_it => {
                (Entry::Unknown(Blocker::failed("some local objects could not be read")), true)
            }
            Answer::Known(entry) => (entry, false),
            Answer::Make(order) => match make(handles, &order).await {
                Ok(()) => continue,
                Err(why) => (Entry::Unknown(why), true),
            },
        };
        let joins = |claim: &str, volume: &str| Declared(&all, &lock(&handles.store.history)).joins(claim, volume);
        if let (Key::Volume(name), Entry::Found(Object::Volume(volume))) = (key, &entry)
            && joins(&volume.spec.claim_ref.uid, name)
        {
            handles.store.remember(|it| it.bound.extend([(volume.spec.claim_ref.uid.clone(), name.clone())]));
        }
        drop(all);
        handles.store.put_own(key, entry);
        tokio::select! {
            () = changed(&mut declared) => {}
            () = changed(&mut drivers), if has_failed => {}
            () = retry.pause(), if has_failed => {}
        }
    }
}

async fn make(handles: &Handles, order: &Order) -> Result<(), Blocker> {
    let name = &order.class.provisioner;
    let driver = handles.volumes.drivers.borrow().get(name).cloned();
    let volume = csi::provision(&driver.ok_or_else(|| handles.volumes.unregistered(name))?, order).await?;
    handles.store.remember(|it| it.made.extend([(order.name.clone(), volume)]));
    Ok(())
}
