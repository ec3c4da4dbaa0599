//! One HTTP GET on a connection of its own.

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use http::header::{AUTHORIZATION, CONNECTION, DATE, HOST, LOCATION};
use http::{HeaderMap, HeaderName, HeaderValue, Request, StatusCode, Uri};
use http_body_util::{BodyExt, Empty};
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use jiff::fmt::rfc2822::DateTimeParser;

use super::{dial, explain};
use crate::task::Task;

const MAX_REDIRECTS: usize = 10;

#[derive(Clone, Copy, PartialEq)]
pub enum Peer {
    /// Reached directly, with any certificate, and never left for another host.
    Pod,
    /// Reached through the environment's proxy, with a certificate that the system trusts.
    Server,
    /// Reached through the environment's proxy, with any certificate. What it says must be checked in another way.
    Stranger,
}

pub struct Page {
    pub status: StatusCode,
    /// Cut short once it is past the limit.
    pub body: Vec<u8>,
    /// The time by the server's clock.
    pub date: Option<jiff::Timestamp>,
}

pub fn headers<'a>(pairs: impl IntoIterator<Item = (&'a str, &'a str)>) -> Result<HeaderMap, String> {
    let header = |(name, value): (&str, &str)| {
        let pair = HeaderName::try_from(name).ok().zip(HeaderValue::try_from(value).ok());
        pair.ok_or_else(|| format!("header {name:?} has a name or value that HTTP does not allow"))
    };
    pairs.into_iter().map(header).collect()
}

/// Follows redirects on the same host. The caller sets the time limit.
pub async fn get(mut url: Uri, headers: &HeaderMap, peer: Peer, limit: usize) -> Result<Page, String> {
    for _ in 0..MAX_REDIRECTS {
        let (page, location) = once(&url, headers, peer, limit).await?;
        let next = location.filter(|_| page.status.is_redirection()).and_then(|it| redirect(&url, it.to_str().ok()?));
        match next {
            Some(next) if next.host() == url.host() => url = next,
            _ => return Ok(page),
        }
    }
    Err(format!("stopped after {MAX_REDIRECTS} redirects"))
}

fn redirect(from: &Uri, location: &str) -> Option<Uri> {
    let (scheme, authority) = (from.scheme_str()?, from.authority()?);
    let whole = match location {
        _ if location.starts_with("http://") || location.starts_with("https://") => location.to_owned(),
        _ if location.starts_with("//") => format!("{scheme}:{location}"),
        _ if location.starts_with('/') => format!("{scheme}://{authority}{location}"),
        _ => format!("{scheme}://{authority}{}/{location}", from.path().rsplit_once('/')?.0),
    };
    whole.parse().ok()
}

async fn once(url: &Uri, headers: &HeaderMap, peer: Peer, limit: usize) -> Result<(Page, Option<HeaderValue>), String> {
    let secure = match url.scheme_str() {
        Some(scheme @ ("http" | "https")) => scheme == "https",
        _ => return Err("the URL must begin with http:// or https://".into()),
    };
    let proxy = if peer == Peer::Pod { None } else { dial::proxy_for(url, None, dial::environment)? };
    let mut request = Request::new(Empty::<Bytes>::new());
    *request.headers_mut() = headers.clone();
    request.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
    let authority = url.authority().and_then(|it| HeaderValue::try_from(it.as_str().rsplit('@').next()?).ok());
    request.headers_mut().entry(HOST).or_insert(authority.ok_or("the URL has no host")?);
    if let Some((login, _)) = url.authority().and_then(|it| it.as_str().rsplit_once('@')) {
        let login = BASE64_STANDARD.encode(
            percent_encoding::percent_decode_str(login).decode_utf8_lossy().into_owned()
                + if login.contains(':') { "" } else { ":" },
        );
        request
            .headers_mut()
            .entry(AUTHORIZATION)
            .or_insert(format!("Basic {login}").parse().map_err(|error| explain(&error))?);
    }
    // A proxy takes plain HTTP as a request for the whole URL, and often allows tunnels to port 443 alone.
    let io = match proxy.as_ref().filter(|it| !secure && it.uri().scheme_str() == Some("http")) {
        Some(proxy) => {
            *request.uri_mut() = url.clone();
            request.headers_mut().extend(proxy.basic_auth().map(|it| (http::header::PROXY_AUTHORIZATION, it.clone())));
            dial::connect(proxy.uri(), None).await?
        }
        None => {
            *request.uri_mut() = url.path_and_query().cloned().map(Uri::from).unwrap_or_default();
            dial::connect(url, proxy.as_ref()).await?
        }
    };
    let io = if secure { dial::secure(io, url, None, dial::client_tls(peer == Peer::Server)?).await?.0 } else { io };
    let handshake = hyper::client::conn::http1::Builder::new().title_case_headers(true).handshake(TokioIo::new(io));
    let (mut sender, connection) = handshake.await.map_err(|error| explain(&error))?;
    let _connection = Task::spawn(connection);
    let (head, mut body) = sender.send_request(request).await.map_err(|error| explain(&error))?.into_parts();
    let body = read(&mut body, limit).await?;
    let date = head.headers.get(DATE).and_then(|it| DateTimeParser::new().parse_timestamp(it).ok());
    Ok((Page { status: head.status, body, date }, head.headers.get(LOCATION).cloned()))
}

/// Reads a body to its end, or until it is past the limit.
async fn read(body: &mut Incoming, limit: usize) -> Result<Vec<u8>, String> {
    let mut bytes = Vec::new();
    while bytes.len() <= limit
        && let Some(frame) = body.frame().await
    {
        bytes.extend_from_slice(&frame.map_err(|error| explain(&error))?.into_data().unwrap_or_default());
    }
    Ok(bytes)
}
