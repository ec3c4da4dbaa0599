//! A request's way: its cluster, its user, its policy, its limit, and a server.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use holdfast_controller::part::lock;
use holdfast_formats::api_request::Attributes;
use holdfast_http::drop_hop_headers;
use holdfast_proxy::front::{self, GREETING, Seat, host_name};
use holdfast_proxy::upgrade::{self, Upgrade};
use holdfast_proxy::{Body, tls};
use http::header::CONNECTION;
use http::{HeaderMap, HeaderValue, Method, Request, Response, StatusCode};
use tokio::net::TcpStream;
use tokio_rustls::LazyConfigAcceptor;

use super::Gateway;
use super::caller::Caller;
use super::cluster::Cluster;
use super::refusal::Refusal;
use super::server::Server;
use super::user::Known;

/// When a server or the gateway goes, its watches end over this time, so that they do not all come back at once.
const SPREAD: Duration = Duration::from_secs(5);

/// What the log is to say of a request, as far as it got.
#[derive(Default)]
struct Trail {
    is_logged: bool,
    user: Option<(Arc<Known>, Option<Arc<Known>>)>,
    server: Option<Arc<Server>>,
}

pub async fn talk(gateway: Arc<Gateway>, stream: TcpStream, from: SocketAddr, seat: Seat) -> Option<()> {
    let greet = async {
        let hello = LazyConfigAcceptor::new(rustls::server::Acceptor::default(), stream).await.ok()?;
        let name = hello.client_hello().server_name().map(host_name);
        let clusters = gateway.clusters();
        let own = name.as_ref().and_then(|it| clusters.by_host.get(it)?.config.identity.as_ref());
        let config = tls::showing(&gateway.tls, own.unwrap_or(&gateway.fallback));
        drop(clusters);
        Some((name, hello.into_stream(Arc::new(config)).await.ok()?))
    };
    let (server_name, stream) = Box::pin(tokio::time::timeout(GREETING, greet)).await.ok()??;
    let session = stream.get_ref().1;
    let chain = session.peer_certificates().unwrap_or_default().into();
    let is_http2 = session.alpn_protocol() == Some(b"h2");
    let caller = Arc::new(Caller { address: from.ip(), server_name, chain, seat, judged: Default::default() });
    gateway
        .front
        .clone()
        .serve(Box::new(stream), is_http2, move |request| answer(gateway.clone(), caller.clone(), request))
        .await;
    Some(())
}

fn cluster_of(gateway: &Gateway, caller: &Caller, request: &Request<Body>) -> Result<Arc<Cluster>, Refusal> {
    let clusters = gateway.clusters();
    let host = front::authority(request).map(|it| host_name(it.host())).unwrap_or_default();
    match (clusters.by_host.get(&host), caller.server_name.as_ref().and_then(|it| clusters.by_host.get(it))) {
        (Some(named), Some(dialled)) if !Arc::ptr_eq(named, dialled) => Err(Refusal::new(
            StatusCode::MISDIRECTED_REQUEST,
            format!("this connection is for another cluster than {host}"),
        )),
        (Some(cluster), _) => Ok(cluster.clone()),
        // As with a kubeconfig's `tls-server-name`.
        (None, Some(cluster)) if host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok() => Ok(cluster.clone()),
        _ => Err(Refusal::new(StatusCode::SERVICE_UNAVAILABLE, format!("no UpstreamCluster is named {host:?}"))),
    }
}

async fn answer(gateway: Arc<Gateway>, caller: Arc<Caller>, request: Request<Body>) -> Response<Body> {
    let began = Instant::now();
    let uri = request.uri();
    let asked = Attributes::parse(request.method().as_str(), uri.path(), uri.query().unwrap_or_default());
    let (cluster, asked) = match (cluster_of(&gateway, &caller, &request), asked) {
        (Ok(cluster), Ok(asked)) => (cluster, asked),
        (Err(refusal), _) => return refusal.response(),
        (_, Err(why)) => return Refusal::new(StatusCode::BAD_REQUEST, why).response(),
    };
    let mut trail = Trail { is_logged: cluster.config.spec.logs(&Default::default()), ..Trail::default() };
    let outcome = pass(&gateway, &caller, &cluster, &asked, request, &mut trail).await;
    let mut response = outcome.unwrap_or_else(|mut refusal| {
        // An event is not worth sending again.
        let is_event = asked.resource.as_ref().is_some_and(|it| it.plural == "events");
        refusal.wait.take_if(|_| is_event && refusal.status == StatusCode::TOO_MANY_REQUESTS);
        refusal.response()
    });
    let status = response.status();
    let took = began.elapsed();
    if cluster.config.gates.closes_connections && status != StatusCode::SWITCHING_PROTOCOLS {
        response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
    }
    lock(&cluster.metrics).add(&asked.verb, status, took);
    if trail.is_logged {
        trail.log(&cluster, &caller, &asked, status, took);
    }
    response
}

async fn pass(
    gateway: &Gateway,
    caller: &Caller,
    cluster: &Cluster,
    asked: &Attributes,
    mut request: Request<Body>,
    trail: &mut Trail,
) -> Result<Response<Body>, Refusal> {
    let config = &cluster.config;
    let too_many = |why: String| Refusal::new(StatusCode::TOO_MANY_REQUESTS, why);
    if config.gates.denies_all {
        return Err(too_many("the gateway is set to deny all requests".into()));
    }
    let upgrade = Upgrade::of(&mut request);
    let (mut head, body) = request.into_parts();
    // This comes first, or `Connection` could name the headers that say who is calling.
    drop_hop_headers(&mut head.headers);
    let user = &trail.user.insert(caller.identify(gateway, cluster, &mut head).await?).0.user;
    let mut policies = config.spec.dispatch_policies.iter().zip(&cluster.rings);
    let chosen = policies.find(|it| it.0.rules.iter().any(|rule| rule.matches(user, asked)));
    let (policy, ring) = chosen
        .ok_or_else(|| Refusal::new(StatusCode::INTERNAL_SERVER_ERROR, "no dispatch policy matches the request"))?;
    trail.is_logged = config.spec.logs(policy);
    let replicas = if config.gates.is_local_only { 0 } else { gateway.replicas.load(Relaxed) };
    let mut schemas = config.spec.flow_control.flow_control_schemas.iter().zip(&cluster.meters);
    let permit = schemas.find(|it| it.0.name == policy.flow_control_schema_name).map(|(schema, meter)| {
        meter
            .admit(&schema.limit(replicas), Instant::now())
            .ok_or_else(|| too_many(format!("too many requests for the gateway's schema {:?}", schema.name)))
    });
    let permit = permit.transpose()?;

    add_source(&mut head.headers, caller.address);
    upgrade.iter().for_each(|it| it.ask(&mut head.headers));
    let is_read = matches!(head.method, Method::GET | Method::HEAD) && upgrade.is_none() && body.is_empty();
    let (mut response, server) = match is_read {
        true => ring.send_safe(head, "", asked.is_lasting()).await?,
        false => ring.send_once(Request::from_parts(head, body)).await?,
    };
    trail.server = Some(server.clone());
    response.body_mut().hold((permit, caller.seat.clone()));
    if asked.verb == "watch" {
        let retired = server.retired();
        let front = gateway.front.clone();
        response.body_mut().end_when(Box::pin(async move {
            tokio::select! {
                () = retired => {}
                () = front.closing() => {}
            }
            tokio::time::sleep(SPREAD.mul_f64(fastrand::f64())).await;
            Ok(())
        }));
    }
    upgrade::pass_on(response, upgrade).map_err(|why| Refusal::new(StatusCode::BAD_GATEWAY, why))
}

/// For the audit log. What the caller claims comes before, as it does with no gateway.
fn add_source(headers: &mut HeaderMap, address: IpAddr) {
    let name = http::HeaderName::from_static("x-forwarded-for");
    let own = address.to_string();
    let all = Vec::from_iter(headers.get_all(&name).iter().map(HeaderValue::as_bytes).chain([own.as_bytes()]))
        .join(&b", "[..]);
    headers.extend(HeaderValue::from_bytes(&all).map(|it| (name, it)));
}

impl Trail {
    /// The query is left out, as a command in it may hold a secret. All that a caller chose is quoted.
    fn log(&self, cluster: &Cluster, caller: &Caller, asked: &Attributes, status: StatusCode, took: Duration) {
        let (user, by) = self
            .user
            .as_ref()
            .map_or(("", ""), |(user, by)| (&user.user.name, by.as_ref().map_or("", |it| &it.user.name)));
        let target = asked.resource.as_ref().map(|it| {
            let resource = [&*it.plural, &it.subresource].join(if it.subresource.is_empty() { "" } else { "/" });
            format!(" group={:?} resource={resource:?} namespace={:?} name={:?}", it.group, it.namespace, it.name)
        });
        let server = self.server.as_ref().and_then(|it| it.url.authority()).map_or("-", |it| it.as_str());
        tracing::info!(
            "cluster={} from={} user={user:?} impersonator={by:?} path={:?} verb={:?}{} status={} server={server} ms={:.1}",
            cluster.config.names[0],
            caller.address,
            asked.path,
            asked.verb,
            target.unwrap_or_default(),
            status.as_u16(),
            took.as_secs_f64() * 1e3,
        );
    }
}
