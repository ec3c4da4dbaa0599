//! The node's end of the tunnel: one connection out, through which the cloud reaches what the node allows.
//! See `docs/tasks/tunnel.md`.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use holdfast_apiserver::Api;
use holdfast_core::edge::tunnel::permit;
use holdfast_core::report::status::Part;
use holdfast_core::settings::Settings;
use holdfast_formats::tunnel::Target;
use holdfast_formats::{Invalid, invalid};
use holdfast_host::http_client::dial::{self, Io};
use holdfast_host::http_client::url_host;
use holdfast_host::task::{Complaint, blocking};
use holdfast_http::tunnel::{PROTOCOL, Refusal, node, pause};
use holdfast_node::certificate::pair::{certificates, read_pem};
use holdfast_state::node::NodeState;
use holdfast_state::pods::PodRegistry;
use http::{StatusCode, Uri};
use tokio::net::{TcpStream, lookup_host};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};

use crate::Error;

/// For each address of a server, from dialling to its welcome.
const GREETING: Duration = Duration::from_secs(15);
/// For what a stream asks for, which is on this host.
const CONNECTING: Duration = Duration::from_secs(5);
/// After a tunnel that lasted less, as when two boxes have one name, the pauses go on growing.
const STEADY: Duration = Duration::from_secs(60);

/// The other parts that this one uses.
pub struct Handles {
    pub settings: Arc<Settings>,
    pub node: Arc<NodeState>,
    /// `None` when standalone.
    pub api: Option<Api>,
    pub pods: Arc<PodRegistry>,
    /// How the tunnel stands, where it is on.
    pub tunnel: watch::Sender<Option<Part>>,
}

pub fn start(handles: &Arc<Handles>) {
    match &handles.api {
        _ if handles.settings.own.tunnel.servers.is_empty() => {}
        Some(api) => drop(tokio::spawn(run(handles.clone(), api.clone()))),
        None => tracing::warn!("the tunnel stays off: the node is standalone"),
    }
}

async fn run(handles: Arc<Handles>, api: Api) {
    let mut failures = 0_u32;
    let mut complaint = Complaint::default();
    let show = |part| drop(handles.tunnel.send_replace(Some(part)));
    show(Part::new(String::new(), Some("no answer yet".into())));
    loop {
        let why = match Box::pin(reach_any(&handles, &api)).await {
            Ok((io, server)) => {
                tracing::info!("the tunnel is open to {server}");
                show(Part::new(format!("open to {server}"), None));
                complaint.clear();
                let began = Instant::now();
                let why = node::serve(io, |target| open(handles.clone(), target)).await;
                failures = if began.elapsed() > STEADY { 0 } else { failures };
                format!("{server}: {why}")
            }
            Err(why) => why.to_string(),
        };
        complaint.raise(format!("the tunnel is down: {why}"));
        show(Part::new(String::new(), Some(format!("down: {why}"))));
        sleep(pause(failures, fastrand::f64())).await;
        failures = failures.saturating_add(1);
    }
}

/// Servers and their addresses are tried in any order, which spreads the nodes over them.
async fn reach_any(handles: &Handles, api: &Api) -> Result<(Io, String), Error> {
    let settings = &handles.settings.own.tunnel;
    let file = settings.ca_file.clone();
    let read = |path: std::path::PathBuf| {
        let all = certificates(&read_pem(&path)?).map_err(|why| why.at(path.display()))?;
        Ok::<_, Error>(all.iter().map(|it| it.to_vec()).collect())
    };
    let (mut tls, named_proxy) = api.own_tls(blocking(move || file.map(read).transpose()).await?).await?;
    if !tls.client_auth_cert_resolver.has_certs() {
        return Err(Error::NoClientCertificate);
    }
    tls.alpn_protocols = vec![PROTOCOL.to_vec()];
    let tls = Arc::new(tls);
    let mut servers = settings.servers.clone();
    let mut causes = Vec::new();
    fastrand::shuffle(&mut servers);
    for (host, port) in servers {
        let server = format!("{}:{port}", url_host(&host));
        let url = url_of(&host, port)?;
        let proxy = dial::proxy_for(&url, named_proxy.as_deref(), dial::environment)?;
        // A site behind a proxy may be unable to resolve outside names.
        let routes = if proxy.is_some() { Ok(vec![url.clone()]) } else { addresses(&host, port).await };
        for route in routes.inspect_err(|why| causes.push(format!("{server}: {why}"))).unwrap_or_default() {
            let attempt = async {
                let io = dial::connect(&route, proxy.as_ref()).await?;
                let (mut io, _) = dial::secure(io, &url, settings.server_name.as_deref(), tls.clone()).await?;
                node::greet(&mut io, &handles.node.name).await?;
                Ok::<_, Error>(io)
            };
            match timeout(GREETING, attempt)
                .await
                .unwrap_or_else(|_| Err(holdfast_host::http_client::Error::NoAnswer(GREETING).into()))
            {
                Ok(io) => return Ok((io, server)),
                Err(why) => causes.push(format!("{server}: {why}")),
            }
        }
    }
    causes.sort();
    Err(Error::NoServer(causes))
}

fn url_of(host: &str, port: u16) -> Result<Uri, Error> {
    format!("https://{}:{port}", url_host(host)).parse().map_err(Error::setup)
}

async fn addresses(host: &str, port: u16) -> Result<Vec<Uri>, Error> {
    let mut all = Vec::from_iter(lookup_host((host, port)).await?);
    fastrand::shuffle(&mut all);
    all.iter().map(|it| url_of(&it.ip().to_string(), port)).collect()
}

async fn open(handles: Arc<Handles>, target: String) -> Result<Io, Refusal> {
    let target =
        Target::parse(&target).ok_or_else(|| Refusal::new(StatusCode::BAD_REQUEST, "unknown kind of target"))?;
    let settings = &handles.settings;
    let pod = |namespace: &str, name: &str| pod_address(&handles, namespace, name);
    let address = permit(&target, &settings.own.tunnel, settings.server.https, pod)
        .map_err(|why| Refusal::new(StatusCode::FORBIDDEN, why.to_string()))?;
    let stream = timeout(CONNECTING, TcpStream::connect(address)).await.unwrap_or_else(|late| Err(late.into()));
    match stream.and_then(|it| it.set_nodelay(true).map(|()| it)) {
        Ok(stream) => Ok(Box::new(stream)),
        Err(error) => Err(Refusal::new(StatusCode::BAD_GATEWAY, format!("dial {address}: {error}"))),
    }
}

fn pod_address(handles: &Handles, namespace: &str, name: &str) -> Result<IpAddr, Invalid> {
    let title = format!("{namespace}/{name}");
    let view = handles.pods.all().into_iter().find(|it| it.runs() && it.pod.title() == title);
    let view = view.ok_or_else(|| invalid!("pod {title} does not run there"))?;
    // Its address is the host's, and would open every port of that.
    if view.pod.spec.host_network {
        return Err(invalid!("pod {title} is on the host's network, so ask for the node's port"));
    }
    view.status.pod_ips.first().and_then(|it| it.ip.parse().ok()).ok_or_else(|| invalid!("pod {title} has no address"))
}
