//! Keeps the listeners, the certificate and the host's rules in line with the pods that are to be steered.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use holdfast_apiserver::events::Subject;
use holdfast_core::edge::local_api::steering::Steering;
use holdfast_host::task::{Retry, Task, changed, publish};
use rustls::ServerConfig;
use tokio::net::lookup_host;
use tokio::sync::{Mutex, watch};
use tokio::time::timeout;

use super::Handles;
use super::{LocalApi, host, listen, rules};
use crate::Error;
use crate::netfilter::Handle;

/// How often names are resolved again, and the rules looked for.
const RESYNC: Duration = Duration::from_secs(60);
/// A pod's start waits this long at most for its rules.
const PATIENCE: Duration = Duration::from_secs(10);

/// A name or an address, and a port.
type Place = (String, u16);

#[derive(Default)]
pub struct Orders {
    /// The `kubernetes` Service.
    pub service: watch::Sender<Vec<Place>>,
    asked: watch::Sender<u64>,
    done: watch::Sender<u64>,
    /// Whether steering has ended. It is held while the host is being changed.
    ended: Mutex<bool>,
}

impl Orders {
    pub fn ask(&self) {
        self.asked.send_modify(|it| *it += 1);
    }

    pub async fn ask_and_wait(&self) {
        self.ask();
        let number = *self.asked.borrow();
        let _ = timeout(PATIENCE, self.done.subscribe().wait_for(|it| *it >= number)).await;
    }

    /// The host is not changed from then on.
    pub async fn end(&self) {
        *self.ended.lock().await = true;
    }
}

/// Where pods look for the control plane itself.
#[derive(Clone, Default, PartialEq)]
struct ControlPlane {
    addresses: BTreeMap<Place, BTreeSet<SocketAddr>>,
    /// The kubeconfig's `tls-server-name`.
    alias: Option<String>,
}

/// What cannot be learnt now stays as it was last known.
async fn locate(handles: Arc<Handles>, found: watch::Sender<ControlPlane>) {
    let (Some(api), mut retry) = (&handles.api, Retry::new(Duration::from_secs(1), RESYNC)) else { return };
    loop {
        let server = api.server().await.ok();
        let mut now = found.borrow().clone();
        let mut places = handles.settings.own.local_api.addresses.clone();
        let mut is_whole = server.is_some();
        if let Some((place, alias)) = server {
            places.push(place);
            now.addresses.retain(|place, _| places.contains(place));
            now.alias = alias;
        }
        for place in places {
            let answer = lookup_host(place.clone()).await.map(Iterator::collect);
            is_whole &= answer.is_ok();
            let known = now.addresses.entry(place).or_default();
            *known = answer.unwrap_or_else(|_| known.clone());
        }
        publish(&found, now);
        tokio::time::sleep(if is_whole { RESYNC } else { retry.next_pause() }).await;
    }
}

/// What is in place.
#[derive(Default)]
struct Applied {
    hosts: BTreeSet<String>,
    tls: watch::Sender<Option<Arc<ServerConfig>>>,
    listeners: BTreeMap<SocketAddr, Task>,
    routed: Option<BTreeSet<SocketAddr>>,
    rules: Option<Steering>,
    /// Why pods on the host's network are not steered.
    lack: Option<&'static str>,
}

pub async fn reconcile(local: Arc<LocalApi>, handles: Arc<Handles>) {
    let (found, mut control_plane) = watch::channel(ControlPlane::default());
    let _locating = Task::spawn(locate(handles.clone(), found));
    // Rules that an earlier agent left are better than rules with no target.
    let _ = timeout(PATIENCE / 2, control_plane.changed()).await;
    let orders = &local.steering;
    let mut applied = Applied::default();
    let mut kernel = Handle::new(rules::TABLES);
    let mut told = None;
    let mut asked = orders.asked.subscribe();
    let mut retry = Retry::new(Duration::from_secs(1), RESYNC);
    loop {
        let number = *asked.borrow_and_update();
        let control = control_plane.borrow_and_update().clone();
        let ended = orders.ended.lock().await;
        if *ended {
            return;
        }
        let outcome = Box::pin(applied.bring_in_line(&local, &handles, &mut kernel, control)).await;
        drop(ended);
        orders.done.send_replace(number);
        let pause = if outcome.is_ok() { RESYNC } else { retry.next_pause() };
        let lack =
            applied.lack.map(|why| format!("pods on the host's network are not steered to the node-local API: {why}"));
        let trouble = outcome.err().map(|why| format!("cannot steer pods to the node-local API: {why}")).or(lack);
        match &trouble {
            Some(why) if trouble != told => {
                handles.events.warning(Subject::node(&handles.node.name), "LocalAPIFailed", why)
            }
            Some(_) => {}
            None => retry.reset(),
        }
        told = trouble;
        tokio::select! {
            () = changed(&mut asked) => {}
            () = changed(&mut control_plane) => {}
            () = tokio::time::sleep(pause) => if !host::has_rules(&mut kernel).await {
                (applied.rules, applied.routed) = (None, None);
            },
        }
    }
}

impl Applied {
    async fn bring_in_line(
        &mut self,
        local: &Arc<LocalApi>,
        handles: &Handles,
        kernel: &mut Handle,
        control: ControlPlane,
    ) -> Result<(), Error> {
        let service = local.steering.service.borrow().clone();
        let service = service.iter().filter_map(|(host, port)| Some(SocketAddr::new(host.parse().ok()?, *port)));
        let mut steering = Steering {
            sources: local.tenants.sources(),
            targets: service.chain(control.addresses.values().flatten().copied()).collect(),
            port: handles.settings.own.local_api.port.get(),
        };
        let domain = Some(handles.settings.cluster_domain.trim_end_matches('.')).filter(|it| !it.is_empty());
        let domain = format!(".default.svc.{}", domain.unwrap_or("cluster.local"));
        let names = ["", ".default", ".default.svc", &domain].map(|it| format!("kubernetes{it}"));
        let hosts = names.into_iter().chain(steering.targets.iter().map(|it| it.ip().to_string()));
        let hosts = hosts.chain(control.addresses.into_keys().map(|(host, _)| host)).chain(control.alias).collect();
        if hosts != self.hosts {
            self.tls.send_replace(Some(local.authority.serve_as(&hosts)?));
            self.hosts = hosts;
        }

        // No pod is sent to a port where another program listens, or none.
        let mut outcome = Ok(());
        for own in Vec::from_iter(steering.listeners()) {
            if let Err(why) = self.listen(local, own).await {
                steering.targets.retain(|it| it.is_ipv4() != own.is_ipv4());
                outcome = Err(why);
            }
        }
        if self.rules.as_ref() != Some(&steering) {
            self.rules = None;
            self.lack = host::steer(kernel, steering.clone()).await?;
            self.rules = Some(steering.clone());
        }
        if self.routed.as_ref() != Some(&steering.targets) {
            self.routed = None;
            host::route(&steering.targets).await?;
            self.routed = Some(steering.targets);
        }
        outcome
    }

    async fn listen(&mut self, local: &Arc<LocalApi>, own: SocketAddr) -> Result<(), Error> {
        let is_listening = self.listeners.contains_key(&own);
        if !is_listening || self.routed.is_none() {
            host::add_address(own.ip()).await?;
        }
        if !is_listening {
            let listener = local.handles.sockets.listen(own).map_err(|error| Error::Listen(own, error))?;
            self.listeners.insert(own, Task::spawn(listen::serve(local.clone(), listener, self.tls.subscribe())));
        }
        Ok(())
    }
}
