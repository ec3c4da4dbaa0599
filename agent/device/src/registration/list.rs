//! The registered drivers of one kind.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use holdfast_host::task::lock;
use tokio::sync::watch;

use super::scan::Socket;

/// Of two with one name, as during an upgrade, the newer socket's is used.
#[derive(Clone)]
pub struct Drivers<T> {
    by_socket: Arc<Mutex<BTreeMap<Socket, (String, T)>>>,
    by_name: watch::Sender<BTreeMap<String, T>>,
}

/// Dropping this deregisters the driver, without calling it.
pub struct Listing<T: Clone> {
    drivers: Drivers<T>,
    socket: Socket,
}

impl<T> Default for Drivers<T> {
    fn default() -> Self {
        Self { by_socket: Arc::default(), by_name: watch::Sender::default() }
    }
}

impl<T: Clone> Drivers<T> {
    pub fn subscribe(&self) -> watch::Receiver<BTreeMap<String, T>> {
        self.by_name.subscribe()
    }

    pub fn list(&self, socket: &Socket, name: &str, driver: T) -> Listing<T> {
        self.edit(|all| {
            if let Some((other, _)) = all.iter().find(|(_, (other, _))| other == name) {
                let older = &other.min(socket).path;
                let newer = &other.max(socket).path;
                tracing::warn!("driver {name} has two sockets; preferring {newer:?} to the older {older:?}");
            }
            all.insert(socket.clone(), (name.into(), driver));
        });
        Listing { drivers: self.clone(), socket: socket.clone() }
    }

    fn edit(&self, edit: impl FnOnce(&mut BTreeMap<Socket, (String, T)>)) {
        let mut all = lock(&self.by_socket);
        let mut by_name = BTreeMap::new();
        edit(&mut all);
        by_name.extend(all.values().cloned());
        self.by_name.send_replace(by_name);
    }
}

impl<T: Clone> Listing<T> {
    pub fn replace(&self, driver: T) {
        self.drivers.edit(|all| {
            if let Some((_, listed)) = all.get_mut(&self.socket) {
                *listed = driver;
            }
        });
    }
}

impl<T: Clone> Drop for Listing<T> {
    fn drop(&mut self) {
        self.drivers.edit(|all| drop(all.remove(&self.socket)));
    }
}
