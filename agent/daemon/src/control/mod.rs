//! The socket through which the `holdfast` command talks to the agent: HTTP/1.1 with JSON, for root alone.
//!
//! An error is a status code and a plain message. 404 is kept for a name that is unknown or ambiguous.

pub mod apply;
pub mod containers;
pub mod hold;
pub mod images;
mod log_level;
mod outage;
pub mod pods;
mod reports;
pub mod socket;
pub mod survey;

use std::sync::Arc;

use holdfast_apiserver::Api;
use holdfast_apiserver::events::Events;
use holdfast_apiserver::faults::Faults;
use holdfast_core::report::status::Part;
use holdfast_core::server::Query;
use holdfast_core::settings::Settings;
use holdfast_cri::Runtime;
use holdfast_device::Devices;
use holdfast_device::dra::Claims;
use holdfast_device::registration::Unregistered;
use holdfast_host::layout::Layout;
use holdfast_image::Images;
use holdfast_network::Network;
use holdfast_node::certificate::places::Places;
use holdfast_node::hold::Hold;
use holdfast_server::reply::{self, JSON, Refusal, Reply};
use holdfast_state::node::NodeState;
use holdfast_state::pods::PodRegistry;
use holdfast_state::worklogs::Worklogs;
use holdfast_stats::Stats;
use holdfast_store::Store;
use holdfast_store::local::Applied;
use holdfast_volume::Volumes;
use http::{Request, StatusCode};
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::watch;

/// The largest body of a request.
pub const MAX_BODY: usize = 8 << 20;

/// The other parts that this one uses.
pub struct Handles {
    pub settings: Arc<Settings>,
    pub node: Arc<NodeState>,
    pub layout: Layout,
    /// `None` when standalone.
    pub api: Option<Api>,
    pub events: Events,
    pub faults: Arc<Faults>,
    pub store: Arc<Store>,
    pub applied: Applied,
    pub runtime: Arc<Runtime>,
    pub pods: Arc<PodRegistry>,
    pub worklogs: Arc<Worklogs>,
    pub images: Arc<Images>,
    pub network: Arc<Network>,
    pub volumes: Arc<Volumes>,
    pub devices: Devices,
    pub claims: Arc<Claims>,
    pub stats: Arc<Stats>,
    pub hold: Arc<Hold>,
    pub server: Arc<holdfast_server::Handles>,
    pub unregistered: Unregistered,
    /// How the tunnel stands, where it is on.
    pub tunnel: watch::Sender<Option<Part>>,
    /// How peer health stands, where it is on.
    pub peer_health: watch::Sender<Option<Part>>,
    /// How the rules for Services stand, where they are on.
    pub services: watch::Sender<Option<Part>>,
    /// How the other nodes of its link stand, likewise.
    pub site: watch::Sender<Option<Part>>,
    /// How the bundled driver stands, where the agent runs it.
    pub storage: watch::Sender<Option<Part>>,
    /// Set once the node's own DNS server listens.
    pub local_dns: Arc<std::sync::OnceLock<std::net::IpAddr>>,
    /// Set once it has started, where a part needs it.
    pub service_feed: Arc<std::sync::OnceLock<Arc<std::sync::Mutex<holdfast_edge::feed::Feed>>>>,
    pub enforcer: Option<Arc<holdfast_edge::network_policy::Enforcer>>,
}

pub fn start(handles: &Arc<Handles>) {
    tokio::spawn(socket::serve(handles.clone()));
    let places = Places::of(&handles.settings, &handles.node.name);
    let own = handles.layout.own();
    tokio::task::spawn_blocking(move || places.leave(&own).inspect_err(|error| tracing::debug!("{error}")).is_ok());
}

/// No time limit is set here, since an answer may be a stream; it is dropped when its caller goes.
async fn answer(handles: Arc<Handles>, request: Request<Incoming>) -> Result<Reply, Refusal> {
    let method = request.method().clone();
    let path = request.uri().path().to_owned();
    let query = Query::parse(request.uri().query().unwrap_or_default());
    match (method.as_str(), path.as_str()) {
        ("GET", "/v1/status") => reports::status(&handles).await,
        ("GET", "/v1/pods") => reports::pods(&handles, &query).await,
        ("GET", "/v1/volumes") => reports::volumes(&handles, &query).await,
        ("GET", "/v1/plugins") => reports::plugins(&handles).await,
        ("GET", "/v1/events") => reports::events(&handles, &query),
        ("GET", "/v1/why") => reports::why(&handles, &query).await,
        ("GET", "/v1/connection") => reports::connection(&handles, &query),
        ("GET", "/v1/containers") => containers::choose(&handles, &query),
        ("GET", "/v1/logs") => containers::logs(&handles, &query).await,
        ("POST", "/v1/exec") => containers::exec(&handles, &query, request).await,
        ("POST", "/v1/restart") => containers::restart(&handles, &query).await,
        ("GET", "/v1/local") => apply::list(&handles).await,
        ("POST", "/v1/local/apply") => apply::apply(handles, request).await,
        ("POST", "/v1/local/delete") => apply::delete(handles, request).await,
        ("GET", "/v1/hold") => json(&hold::report(&handles)),
        ("PUT", "/v1/hold") => hold::begin(handles, &query).await,
        ("DELETE", "/v1/hold") => hold::release(handles).await,
        ("POST", "/v1/images/begin") => images::begin(&handles, request).await,
        ("POST", "/v1/images/finish") => images::finish(&handles, request).await,
        ("POST", "/v1/images/abandon") => images::abandon(&handles, request).await,
        ("GET", "/v1/log-level") => log_level::get(),
        ("PUT", "/v1/log-level") => log_level::set(&query),
        _ => Err(Refusal(
            StatusCode::NOT_IMPLEMENTED,
            format!(
                "the running agent, version {}, does not know {method} {path}; after an upgrade, restart it",
                env!("CARGO_PKG_VERSION")
            ),
        )),
    }
}

/// The error does not quote the body, which may hold a Secret.
async fn body<T: DeserializeOwned>(request: Request<Incoming>) -> Result<T, Refusal> {
    let bytes = Limited::new(request.into_body(), MAX_BODY).collect().await;
    let bytes = bytes.map_err(|error| Refusal::bad(format!("cannot read the request: {error}")))?.to_bytes();
    serde_json::from_slice(&bytes)
        .map_err(|error| Refusal::bad(format!("the request is wrong at column {}", error.column())))
}

/// For a change that must not be left half made when its caller goes.
async fn to_the_end<T: Send + 'static>(
    work: impl Future<Output = Result<T, Refusal>> + Send + 'static,
) -> Result<T, Refusal> {
    tokio::spawn(work).await.map_err(|error| Refusal::internal(error.to_string()))?
}

pub fn json(value: &impl Serialize) -> Result<Reply, Refusal> {
    Ok(reply::whole(JSON, serde_json::to_vec(value).map_err(|error| Refusal::internal(error.to_string()))?))
}
