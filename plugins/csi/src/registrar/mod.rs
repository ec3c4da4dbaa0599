//! The sidecar that introduces any CSI driver to the node's agent.

pub mod flags;
mod health;

use std::time::Duration;

use anyhow::{anyhow, bail};
use holdfast_grpc::{cause, channel, connections};
use holdfast_proto::csi::GetPluginInfoRequest;
use holdfast_proto::csi::identity_client::IdentityClient;
use holdfast_proto::registration::registration_server::{Registration, RegistrationServer};
use holdfast_proto::registration::{InfoRequest, PluginInfo, RegistrationStatus, RegistrationStatusResponse};
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};
use tonic::transport::Server;
use tonic::{Code, Request, Response, Status};

use self::flags::Flags;
use crate::socket;

pub const CSI_VERSION: &str = "1.0.0";

struct Introduction {
    info: PluginInfo,
    refusals: mpsc::Sender<String>,
}

#[tonic::async_trait]
impl Registration for Introduction {
    async fn get_info(&self, _: Request<InfoRequest>) -> Result<Response<PluginInfo>, Status> {
        Ok(self.info.clone().into())
    }

    async fn notify_registration_status(
        &self,
        request: Request<RegistrationStatus>,
    ) -> Result<Response<RegistrationStatusResponse>, Status> {
        let RegistrationStatus { plugin_registered, error } = request.into_inner();
        if plugin_registered {
            tracing::info!("{} is registered", self.info.name);
        } else {
            let _ = self.refusals.try_send(error);
        }
        Ok(RegistrationStatusResponse {}.into())
    }
}

/// Waits for as long as the driver takes to come: an exit would only add a restart's back-off to the wait.
async fn driver_name(flags: &Flags) -> anyhow::Result<String> {
    let mut client = IdentityClient::new(channel(&flags.driver));
    let mut last = String::new();
    let mut pause = Duration::from_millis(10);
    loop {
        let why = match timeout(flags.timeout, client.get_plugin_info(GetPluginInfoRequest {})).await {
            Ok(Ok(info)) => return Ok(info.into_inner().name),
            Ok(Err(status)) if status.code() == Code::Unimplemented => {
                bail!("{} is not a CSI driver's socket", flags.driver.display());
            }
            Ok(Err(status)) => cause(&status),
            Err(_) => format!("no answer within {:?}", flags.timeout),
        };
        if why != last {
            tracing::info!("waiting for the driver: {why}");
            last = why;
        }
        sleep(pause).await;
        pause = (pause * 2).min(Duration::from_secs(1));
    }
}

/// Ends with an error if the agent refuses the driver, so that a restart asks again.
pub async fn run(flags: Flags) -> anyhow::Result<()> {
    if flags.only_probe {
        return Ok(());
    }
    let name = driver_name(&flags).await?;
    let supported_versions = vec![CSI_VERSION.to_owned()];
    // The name becomes part of a path.
    holdfast_formats::plugin::admit("CSIPlugin", &name, &supported_versions)?;
    let path = flags.registry.join(format!("{name}-reg.sock"));
    let checks = flags.health.as_deref().map(health::listen).transpose()?;
    let (_socket, listener) = socket::listen(&path)?;
    if let Some(checks) = checks {
        tokio::spawn(health::serve(checks, health::Subject { socket: path, name: name.clone(), limit: flags.timeout }));
    }
    let info =
        PluginInfo { r#type: "CSIPlugin".into(), name: name.clone(), endpoint: flags.announced, supported_versions };
    let (refusals, mut refused) = mpsc::channel(1);
    let service = RegistrationServer::new(Introduction { info, refusals });
    tokio::select! {
        ended = Server::builder().serve_with_incoming(service, connections(listener)) => ended.map_err(anyhow::Error::from),
        Some(why) = refused.recv() => Err(anyhow!("the node's agent refused {name}: {why}")),
    }
}
