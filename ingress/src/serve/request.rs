//! From a request to its route, and what is changed in it on the way.

use std::sync::Arc;
use std::time::Instant;

use holdfast_controller::part::lock;
use holdfast_http::drop_hop_headers;
use holdfast_proxy::Body;
use holdfast_proxy::front::{self, host_name, plain};
use holdfast_proxy::upgrade::{self, Upgrade};
use http::header::{COOKIE, LOCATION, SET_COOKIE, TE};
use http::uri::Authority;
use http::{HeaderMap, HeaderName, HeaderValue, Request, Response, StatusCode, Uri};

use super::forward::Forward;
use super::{Caller, Routing};
use crate::path;
use crate::table::Host;

const SESSION: &str = "X-Contour-Session-Affinity";
static FOR: HeaderName = HeaderName::from_static("x-forwarded-for");
static PROTO: HeaderName = HeaderName::from_static("x-forwarded-proto");

pub type Refusal = (StatusCode, &'static str);

const BAD_PATH: Refusal = (StatusCode::BAD_REQUEST, "the path has a bad escape, or a hidden dot segment");

pub async fn answer(caller: Arc<Caller>, mut request: Request<Body>) -> Response<Body> {
    let began = Instant::now();
    let Some(routing) = caller.proxy.routing() else {
        return plain(StatusCode::SERVICE_UNAVAILABLE, "the routes are not known yet");
    };
    let Some(authority) = front::authority(&request) else {
        return plain(StatusCode::BAD_REQUEST, "the request names no host");
    };
    let table = &routing.accepted.table;
    let name = host_name(authority.host());
    let Some((key, host)) = table.host(&name) else { return plain(StatusCode::NOT_FOUND, "no such host") };
    // A host's certificate and its least version of TLS hold for each of its requests.
    let is_its_own = |dialled: &String| {
        host.tls.is_some() && (*dialled == name || table.host(dialled).is_some_and(|it| it.0 == key))
    };
    let outcome = match caller.server_name.as_ref().is_none_or(is_its_own) {
        true => pass(&caller, &routing, host, &authority, &mut request).await,
        false => Err((StatusCode::MISDIRECTED_REQUEST, "this connection is for another host")),
    };
    let response = outcome.unwrap_or_else(|(status, why)| plain(status, why));
    routing.metrics.get(key).inspect(|it| lock(it).add(response.status(), began.elapsed()));
    response
}

async fn pass(
    caller: &Caller,
    routing: &Routing,
    host: &Host,
    authority: &Authority,
    request: &mut Request<Body>,
) -> Result<Response<Body>, Refusal> {
    let upgrade = Upgrade::of(request).filter(Upgrade::is_websocket);
    let table = &routing.accepted.table;
    let sent = request.uri().path();
    let normal = path::normal(sent).ok_or(BAD_PATH)?;
    let route = table.route(host, &normal).ok_or((StatusCode::NOT_FOUND, "no such route"))?;
    let has_the_route = |path: &str| table.route(host, path).is_some_and(|it| std::ptr::eq(it, route));
    let path = if normal == sent || path::is_unambiguous(sent, has_the_route) { sent } else { &normal };
    let is_secure = caller.server_name.is_some()
        || caller.is_trusted && request.headers().get(&PROTO).is_some_and(|it| it == "https");
    if !route.permits_insecure && !is_secure {
        let mut response = plain(StatusCode::MOVED_PERMANENTLY, "use HTTPS");
        let place = format!("https://{}{}", authority.host(), with_query(path, request.uri()));
        response.headers_mut().insert(LOCATION, place.try_into().map_err(|_| BAD_PATH)?);
        return Ok(response);
    }
    if upgrade.is_some() && !route.takes_websockets {
        return Err((StatusCode::FORBIDDEN, "this route does not take WebSockets"));
    }
    let rewritten =
        route.rewrite.as_ref().map(|it| path::rewritten(path, &route.prefix, it).ok_or(BAD_PATH)).transpose()?;
    if let Some(path) = rewritten.as_deref().or(Some(path).filter(|it| *it != sent)) {
        *request.uri_mut() = with_query(path, request.uri()).try_into().map_err(|_| BAD_PATH)?;
    }

    // gRPC needs this one.
    let takes_trailers = request.headers().get(TE).is_some_and(|it| it == "trailers");
    drop_hop_headers(request.headers_mut());
    request.headers_mut().extend(takes_trailers.then(|| (TE, HeaderValue::from_static("trailers"))));
    name_the_caller(request.headers_mut(), caller, is_secure);
    upgrade.iter().for_each(|it| it.ask(request.headers_mut()));
    let known = routing.is_sticky(&route.targets).then(|| session(request.headers()));
    let session = known.clone().map(|it| it.unwrap_or_else(|| format!("{:016x}", fastrand::u64(..))));

    let mut response = Forward { routing, route, authority, session: session.as_deref() }.send(request).await?;
    if let (Some(None), Some(new)) = (known, session) {
        format!("{SESSION}={new}; Path=/; HttpOnly")
            .try_into()
            .map(|it| response.headers_mut().append(SET_COOKIE, it))
            .ok();
    }
    upgrade.iter().for_each(|_| response.body_mut().hold(caller.seat.clone()));
    upgrade::pass_on(response, upgrade)
        .map_err(|_| (StatusCode::BAD_GATEWAY, "the backend has switched protocols unasked"))
}

fn with_query(path: &str, uri: &Uri) -> String {
    uri.query().map_or_else(|| path.into(), |query| format!("{path}?{query}"))
}

fn session(headers: &HeaderMap) -> Option<String> {
    let pairs = headers.get_all(COOKIE).iter().flat_map(|it| it.as_bytes().split(|it| *it == b';'));
    pairs
        .filter_map(|it| str::from_utf8(it).ok()?.trim().split_once('='))
        .find(|it| it.0 == SESSION)
        .map(|it| it.1.into())
}

fn name_the_caller(headers: &mut HeaderMap, caller: &Caller, is_secure: bool) {
    let mut chain = caller.address.clone();
    if caller.is_trusted {
        let all =
            Vec::from_iter(headers.get_all(&FOR).iter().chain([&chain]).map(HeaderValue::as_bytes)).join(&b", "[..]);
        chain = HeaderValue::from_bytes(&all).unwrap_or(chain);
    } else {
        // Some servers read an underscore as a hyphen.
        let is_claim = |name: &&HeaderName| {
            let mut words = name.as_str().split(['-', '_']);
            matches!(
                [(); 3].map(|()| words.next()),
                [Some("forwarded"), None, _]
                    | [Some("x"), Some("forwarded"), _]
                    | [Some("x"), Some("real"), Some("ip")]
            )
        };
        Vec::from_iter(headers.keys().filter(is_claim).cloned()).into_iter().for_each(|it| drop(headers.remove(it)));
    }
    headers.insert(&FOR, chain);
    headers.insert(&PROTO, HeaderValue::from_static(if is_secure { "https" } else { "http" }));
}
