//! The ports at which load balancers ask whether to send this node traffic, with kube-proxy's answers.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Mutex};

use holdfast_core::edge::zone::ServiceName;
use holdfast_host::task::{Task, lock};
use holdfast_server::listen;
use holdfast_server::reply::{JSON, Refusal, Reply, whole};
use http::StatusCode;
use serde_json::{Value, json};
use tokio::net::TcpListener;

use super::{Handles, site};
use crate::Error;

/// The cluster autoscaler's taint for a node that it is about to delete.
const LEAVING: &str = "ToBeDeletedByClusterAutoscaler";
const WEIGHT: &str = "x-load-balancing-endpoint-weight";

#[derive(Default)]
struct Answers {
    /// Each Service's port, and its ready endpoints on this node.
    checks: BTreeMap<ServiceName, (u16, usize)>,
    is_in_force: bool,
}

pub struct Health {
    handles: Arc<Handles>,
    own_port: u16,
    answers: Arc<Mutex<Answers>>,
    listeners: BTreeMap<SocketAddr, Task>,
}

impl Health {
    pub fn new(handles: Arc<Handles>) -> Self {
        let own_port = handles.settings.own.services.healthz_port;
        Self { handles, own_port, answers: Arc::default(), listeners: BTreeMap::new() }
    }

    pub fn set(&self, name: &ServiceName, check: Option<(u16, usize)>) {
        let checks = &mut lock(&self.answers).checks;
        checks.remove(name);
        checks.extend(check.map(|it| (name.clone(), it)));
    }

    pub fn forget_all(&self) {
        lock(&self.answers).checks.clear();
    }

    pub fn set_in_force(&self, is_in_force: bool) {
        lock(&self.answers).is_in_force = is_in_force;
    }

    /// Listens at these addresses only. A port that is taken does not keep the others shut.
    pub async fn listen(&mut self, addresses: &BTreeSet<IpAddr>) -> Result<(), Error> {
        let mut ports = BTreeSet::from_iter(lock(&self.answers).checks.values().map(|it| it.0).chain([self.own_port]));
        ports.remove(&0);
        let wanted =
            BTreeSet::from_iter(addresses.iter().flat_map(|ip| ports.iter().map(|it| SocketAddr::new(*ip, *it))));
        self.listeners.retain(|address, _| wanted.contains(address));
        let mut outcome = Ok(());
        for address in wanted {
            if self.listeners.contains_key(&address) {
                continue;
            }
            match TcpListener::bind(address).await {
                Ok(listener) => drop(self.listeners.insert(address, self.serve(listener, address.port()))),
                // With no link, the Node's address is not the host's.
                Err(error) if error.kind() == std::io::ErrorKind::AddrNotAvailable => {}
                Err(error) => outcome = Err(Error::HealthPort(address, error)),
            }
        }
        outcome
    }

    fn serve(&self, listener: TcpListener, port: u16) -> Task {
        let handles = (port == self.own_port).then(|| self.handles.clone());
        let answers = self.answers.clone();
        Task::spawn(listen::serve(listener, None, move |_, request| {
            let answers = lock(&answers);
            std::future::ready(match &handles {
                Some(handles) => of_node(&answers, handles, request.uri().path()),
                None => of_service(&answers, port),
            })
        }))
    }
}

fn reply(is_well: bool, body: &Value) -> Reply {
    let mut reply = whole(JSON, body.to_string());
    *reply.status_mut() = if is_well { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE };
    reply
}

fn of_node(answers: &Answers, handles: &Handles, path: &str) -> Result<Reply, Refusal> {
    let healthy = answers.is_in_force;
    let is_eligible = handles.node.object().is_none_or(|it| it.spec.taints.iter().all(|it| it.key != LEAVING));
    match path {
        "/livez" => Ok(reply(healthy, &json!({"healthy": healthy}))),
        "/healthz" => Ok(reply(healthy && is_eligible, &json!({"healthy": healthy, "nodeEligible": is_eligible}))),
        site::ROUTE => {
            let readiness = site::own_readiness(handles);
            Ok(reply(readiness.is_some(), &json!(readiness)))
        }
        _ => Err(Refusal::not_found("this port has /healthz, /livez and /readiness")),
    }
}

fn of_service(answers: &Answers, port: u16) -> Result<Reply, Refusal> {
    let found = answers.checks.iter().find(|(_, check)| check.0 == port);
    let ((namespace, name), &(_, count)) = found.ok_or_else(|| Refusal::not_found("no Service has this port"))?;
    let service = json!({"namespace": namespace, "name": name});
    let body = json!({"service": service, "localEndpoints": count, "serviceProxyHealthy": answers.is_in_force});
    let mut reply = reply(count > 0 && answers.is_in_force, &body);
    reply.headers_mut().insert(WEIGHT, count.into());
    Ok(reply)
}
