//! A socket in `plugins_registry/` that introduces a plugin.

use holdfast_proto::registration::registration_server::{Registration, RegistrationServer};
use holdfast_proto::registration::{InfoRequest, PluginInfo, RegistrationStatus, RegistrationStatusResponse};
use serde_json::{Value, json};
use tonic::service::Routes;
use tonic::{Request, Response, Status};

use super::Script;
use super::server::Server;
use crate::node::Node;

/// Dropping it removes the socket.
pub struct Registrar {
    pub script: Script,
    _server: Server,
}

impl Registrar {
    /// Listens at a path below the registry folder. Faults that are already in the script hold from the first call.
    pub fn start(node: &Node, socket: &str, info: PluginInfo, script: Script) -> Self {
        let routes = Routes::new(RegistrationServer::new(Service { info, script: script.clone() }));
        Self {
            script,
            _server: Server::unix(node.path(&format!("/var/lib/kubelet/plugins_registry/{socket}")), routes),
        }
    }

    /// Waits for the agent's first verdict: `{"registered": BOOL, "error": TEXT}`.
    #[track_caller]
    pub fn await_verdict(&self) -> Value {
        self.script.await_call("NotifyRegistrationStatus", 1)
    }
}

struct Service {
    info: PluginInfo,
    script: Script,
}

#[tonic::async_trait]
impl Registration for Service {
    async fn get_info(&self, _: Request<InfoRequest>) -> Result<Response<PluginInfo>, Status> {
        self.script.arrive("GetInfo", json!({})).await?;
        Ok(self.info.clone().into())
    }

    async fn notify_registration_status(
        &self,
        request: Request<RegistrationStatus>,
    ) -> Result<Response<RegistrationStatusResponse>, Status> {
        let RegistrationStatus { plugin_registered, error } = request.into_inner();
        self.script
            .arrive("NotifyRegistrationStatus", json!({"registered": plugin_registered, "error": error}))
            .await?;
        Ok(RegistrationStatusResponse {}.into())
    }
}
