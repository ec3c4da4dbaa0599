//! The objects of a standalone node, from its manifests. A claim with a class has its driver make a volume.

use std::collections::BTreeMap;
use std::time::Duration;

use holdfast_core::model::{Entry, Key, Object};
use holdfast_core::volume::declared::{Answer, Declared, Order};
use serde_json::Value;

use crate::agent::Agent;
use crate::store::disk::Shelf;
use crate::task::{Retry, changed};
use crate::volume::csi;

/// The record of the volumes that were made, by name. None is ever deleted, so a claim that returns finds its data.
const MADE: &str = "volumes";

pub async fn follow(agent: &Agent, key: &Key) {
    let (mut declared, mut drivers) = (agent.store.declared.subscribe(), agent.volumes.drivers.clone());
    let mut retry = Retry::new(Duration::from_secs(1), Duration::from_secs(60));
    loop {
        let all: Vec<_> = declared.borrow_and_update().values().flatten().cloned().collect();
        let (entry, has_failed) = match Declared(&all).answer(key) {
            Answer::Known(entry) => (entry, false),
            Answer::Make(order) => match made(agent, &order).await.and_then(|it| Object::decode(key, &it)) {
                Ok(volume) => (Entry::Found(volume), false),
                Err(why) => (Entry::Unknown(why), true),
            },
        };
        drop(all);
        agent.store.put_own(key, entry);
        tokio::select! {
            () = changed(&mut declared) => {}
            () = changed(&mut drivers), if has_failed => {}
            () = retry.pause(), if has_failed => {}
        }
    }
}

async fn made(agent: &Agent, order: &Order) -> Result<Value, String> {
    let (disk, name) = (&agent.store.disk, &order.class.provisioner);
    let known = || disk.load_one::<BTreeMap<String, Value>>(Shelf::Node, MADE).unwrap_or_default();
    if let Some(volume) = known().remove(&order.name) {
        return Ok(volume);
    }
    let driver = agent.volumes.drivers.borrow().get(name).cloned();
    let volume = csi::provision(&driver.ok_or(format!("driver {name} is not registered"))?, order).await?;
    // The record is read from the disk, so its writers take turns.
    static TURN: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());
    let _turn = TURN.lock().await;
    let mut all = known();
    all.insert(order.name.clone(), volume.clone());
    disk.set(Shelf::Node, MADE, Some(&all));
    disk.flush().await.map(|()| volume)
}
