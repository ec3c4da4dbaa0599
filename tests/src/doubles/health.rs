//! A gRPC health service at a pod's address, which busybox cannot provide.

use std::fs::File;
use std::net::TcpListener;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use holdfast_proto::health::health_check_response::ServingStatus;
use holdfast_proto::health::health_server::{self, Health};
use holdfast_proto::health::{HealthCheckRequest, HealthCheckResponse};
use nix::sched::{CloneFlags, setns};
use serde_json::{Value, json};
use tonic::service::Routes;
use tonic::{Request, Response, Status};

use super::Script;
use super::server::Server;
use crate::node::Node;

/// It says NOT_SERVING until told otherwise.
pub struct HealthServer {
    pub script: Script,
    serving: Arc<AtomicBool>,
    _server: Server,
}

impl HealthServer {
    /// Listens on a port in the network namespace of a running pod.
    pub fn start(node: &Node, pod: &Value, port: u16) -> Self {
        let state = node.sh(&format!("runc --root /run/containerd/runc/k8s.io state {}", node.await_running(pod)));
        let pid = &serde_json::from_str::<Value>(&state).unwrap()["pid"];
        let network = File::open(node.path(&format!("/proc/{pid}/ns/net"))).unwrap();
        // A socket stays in the namespace where it was made, so only a thread that ends here need enter.
        let bind = move || {
            setns(network, CloneFlags::CLONE_NEWNET).unwrap();
            TcpListener::bind(("0.0.0.0", port)).unwrap()
        };
        let listener = std::thread::spawn(bind).join().expect("a listener in the pod");
        let script = Script::default();
        let serving = Arc::<AtomicBool>::default();
        let service = health_server::HealthServer::new(Service { script: script.clone(), serving: serving.clone() });
        Self { script, serving, _server: Server::tcp(listener, Routes::new(service)) }
    }

    /// Chooses between SERVING and NOT_SERVING.
    pub fn set_serving(&self, serving: bool) {
        self.serving.store(serving, SeqCst);
    }
}

struct Service {
    script: Script,
    serving: Arc<AtomicBool>,
}

#[tonic::async_trait]
impl Health for Service {
    async fn check(&self, request: Request<HealthCheckRequest>) -> Result<Response<HealthCheckResponse>, Status> {
        self.script.arrive("Check", json!({"service": request.into_inner().service})).await?;
        let status = if self.serving.load(SeqCst) { ServingStatus::Serving } else { ServingStatus::NotServing };
        Ok(HealthCheckResponse { status: status.into() }.into())
    }
}
