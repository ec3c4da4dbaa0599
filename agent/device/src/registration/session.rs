//! The life of one registration socket.

use std::convert::Infallible;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use holdfast_formats::plugin::{Kind, admit, announced_endpoint};
use holdfast_host::grpc::{self, ask};
use holdfast_proto::registration::registration_client::RegistrationClient;
use holdfast_proto::registration::{InfoRequest, RegistrationStatus};
use tokio::time::{Instant, sleep};
use tonic::transport::Channel;

use super::scan::Socket;
use super::{Lists, csi, dra};

const CALL_LIMIT: Duration = Duration::from_secs(10);
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

enum Failure {
    /// What the plugin says of itself is unacceptable, and only a new socket can change that.
    Refused(String),
    Passing(String),
}

/// Keeps the plugin registered until the future is dropped.
pub async fn run(socket: Socket, lists: Lists) {
    let path = socket.path.display();
    let mut pause = FIRST_PAUSE;
    let mut reported = String::new();
    let mut fault = None;
    let list_fault = |cause| lists.unregistered.list(&socket, &path.to_string(), cause);
    loop {
        let began = Instant::now();
        let mut client = RegistrationClient::new(grpc::channel(&socket.path));
        let outcome = register(&mut client, &socket, &lists).await;
        drop(fault.take());
        let cause = match outcome {
            Ok(registered) => {
                let cause = tokio::select! {
                    cause = registered => cause,
                    never = confirm(client, &socket) => match never {},
                };
                if began.elapsed() > LONGEST_PAUSE {
                    pause = FIRST_PAUSE;
                    reported.clear();
                }
                cause
            }
            Err(Failure::Passing(cause)) => cause,
            Err(Failure::Refused(cause)) => {
                tracing::warn!("refused the plugin at {path}: {cause}");
                let _fault = list_fault(format!("it was refused: {cause}"));
                return std::future::pending().await;
            }
        };
        fault = Some(list_fault(cause.clone()));
        if cause != reported {
            tracing::warn!("the plugin at {path} is not registered, and will be tried again: {cause}");
            reported = cause;
        }
        sleep(pause).await;
        pause = (pause * 2).min(LONGEST_PAUSE);
    }
}

/// The plugin is registered for as long as the returned future lives; it ends if the plugin leaves.
async fn register(
    client: &mut RegistrationClient<Channel>,
    socket: &Socket,
    lists: &Lists,
) -> Result<BoxFuture<'static, String>, Failure> {
    let info = ask("GetInfo", CALL_LIMIT, client.get_info(InfoRequest {}))
        .await
        .map_err(|error| Failure::Passing(error.to_string()))?;
    let outcome = async {
        let kind = admit(&info.r#type, &info.name, &info.supported_versions)
            .map_err(|error| Failure::Refused(error.to_string()))?;
        let endpoint =
            announced_endpoint(&socket.path, &info.endpoint).map_err(|error| Failure::Refused(error.to_string()))?;
        Ok(match kind {
            Kind::Device => lists
                .devices
                .connect(&info.name, &endpoint)
                .await
                .map_err(|error| Failure::Passing(error.to_string()))?
                .boxed(),
            Kind::Dra(version) => {
                let drivers = lists.dra.clone();
                let socket = socket.clone();
                let name = info.name.clone();
                let list = move |driver| drivers.list(&socket, &name, driver);
                dra::serve(endpoint, version, info.supported_versions.clone(), list).boxed()
            }
            Kind::Csi => {
                let driver =
                    csi::describe(&info.name, &endpoint).await.map_err(|error| Failure::Passing(error.to_string()))?;
                let listing = lists.csi.list(socket, &info.name, driver);
                async move {
                    let _listing = listing;
                    std::future::pending().await
                }
                .boxed()
            }
        })
    }
    .await;
    match &outcome {
        Ok(_) => tracing::info!("registered the {} {} from {}", info.r#type, info.name, socket.path.display()),
        // A registrar often exits on hearing this, without an answer.
        Err(Failure::Refused(cause) | Failure::Passing(cause)) => drop(notify(client, Some(cause)).await),
    }
    outcome
}

/// Tells the plugin that it is registered until it has heard. It may be in use meanwhile.
async fn confirm(mut client: RegistrationClient<Channel>, socket: &Socket) -> Infallible {
    let mut pause = FIRST_PAUSE;
    while let Err(cause) = notify(&mut client, None).await {
        if pause == FIRST_PAUSE {
            tracing::warn!("the plugin at {} is registered but may not know: {cause}", socket.path.display());
        }
        sleep(pause).await;
        pause = (pause * 2).min(LONGEST_PAUSE);
    }
    drop(client);
    std::future::pending().await
}

async fn notify(client: &mut RegistrationClient<Channel>, error: Option<&str>) -> Result<(), grpc::Error> {
    let status = RegistrationStatus { plugin_registered: error.is_none(), error: error.unwrap_or_default().into() };
    ask("NotifyRegistrationStatus", CALL_LIMIT, client.notify_registration_status(status)).await.map(drop)
}
