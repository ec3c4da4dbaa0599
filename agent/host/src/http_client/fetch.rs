//! One HTTP GET on a connection of its own, as Go's client makes it.

use std::sync::Arc;

use bytes::Bytes;
use holdfast_core::url::redirect;
use holdfast_formats::{Invalid, base64, invalid};
use http::header::{AUTHORIZATION, CONNECTION, DATE, HOST, LOCATION, PROXY_AUTHORIZATION};
use http::{HeaderMap, HeaderName, HeaderValue, Request, Response, StatusCode, Uri};
use http_body_util::{BodyExt, Empty};
use hyper::body::Incoming;
use hyper::client::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo};
use jiff::fmt::rfc2822::DateTimeParser;
use rustls::{AlertDescription, InvalidMessage};

use super::Error;
use super::dial::{self, Io};
use super::lenient::Lenient;
use crate::task::Task;

const MAX_HEADERS: usize = 1000;
const MAX_REDIRECTS: usize = 10;

#[derive(Clone, Copy, PartialEq)]
pub enum Peer {
    /// Reached directly, with any certificate, and never left for another host.
    Pod,
    /// The same, in HTTP/2 even with no TLS.
    PodOnHttp2,
    /// Reached through the environment's proxy, with a certificate that the system trusts.
    Server,
    /// Reached through the environment's proxy, with any certificate. What it says must be checked in another way.
    Stranger,
}

/// An answer whose body has not been read.
pub struct Answer {
    response: Response<Incoming>,
    _connection: Task,
}

pub struct Page {
    pub status: StatusCode,
    /// Cut short once it is past the limit.
    pub body: Vec<u8>,
    /// The time by the server's clock.
    pub date: Option<jiff::Timestamp>,
}

pub fn headers<'a>(pairs: impl IntoIterator<Item = (&'a str, &'a str)>) -> Result<HeaderMap, Invalid> {
    let header = |(name, value): (&str, &str)| {
        let pair = HeaderName::try_from(name).ok().zip(HeaderValue::try_from(value).ok());
        pair.ok_or_else(|| invalid!("header {name:?} has a name or value that HTTP does not allow"))
    };
    pairs.into_iter().map(header).collect()
}

/// Follows redirects on the same host, and reads the last answer. The caller sets the time limit.
pub async fn get(url: Uri, headers: &HeaderMap, peer: Peer, limit: usize) -> Result<Page, Error> {
    open(url, headers, peer).await?.read(limit).await
}

/// The same, up to the head of the last answer.
pub async fn open(mut url: Uri, headers: &HeaderMap, peer: Peer) -> Result<Answer, Error> {
    let mut headers = headers.clone();
    for _ in 0..MAX_REDIRECTS {
        let answer = Box::pin(once(&url, &headers, peer)).await?;
        let is_redirect = matches!(answer.response.status().as_u16(), 301..=303 | 307 | 308);
        let Some(location) = answer.response.headers().get(LOCATION).filter(|it| is_redirect && !it.is_empty()) else {
            return Ok(answer);
        };
        let next = redirect(&url.to_string(), &String::from_utf8_lossy(location.as_bytes()));
        let next = next.and_then(|it| Some((it.url.parse::<Uri>().ok()?, it.is_absolute)));
        let (next, is_absolute) = next.ok_or_else(|| invalid!("the Location {location:?} is not a URL"))?;
        if next.host() != url.host() {
            return Ok(answer);
        }
        if is_absolute {
            headers.remove(HOST);
        }
        url = next;
    }
    Err(invalid!("stopped after {MAX_REDIRECTS} redirects").into())
}

async fn once(url: &Uri, headers: &HeaderMap, peer: Peer) -> Result<Answer, Error> {
    let is_secure = match url.scheme_str() {
        Some(scheme @ ("http" | "https")) => scheme == "https",
        _ => return Err(invalid!("the URL must begin with http:// or https://").into()),
    };
    let proxy = if matches!(peer, Peer::Pod | Peer::PodOnHttp2) {
        None
    } else {
        dial::proxy_for(url, None, dial::environment)?
    };
    let mut request = request(url, headers)?;
    // A proxy takes plain HTTP as a request for the whole URL, and often allows tunnels to port 443 alone.
    let io = match &proxy {
        Some(proxy) if !is_secure && proxy.uri().scheme_str() == Some("http") => {
            *request.uri_mut() = url.clone();
            request.headers_mut().extend(proxy.basic_auth().map(|it| (PROXY_AUTHORIZATION, it.clone())));
            dial::connect(proxy.uri(), None).await?
        }
        Some(proxy) => dial::connect(url, Some(proxy)).await?,
        None => dial::direct(url).await?,
    };
    let (io, is_http2) = if is_secure { secure(io, url, peer).await? } else { (io, peer == Peer::PodOnHttp2) };
    let io = TokioIo::new(Box::new(Lenient::new(io)) as Io);
    let sent = async {
        if is_http2 {
            let (mut sender, connection) = http2::handshake(TokioExecutor::new(), io).await?;
            let connection = Task::spawn(async { drop(connection.await) });
            // HTTP/2 carries the host in the URL.
            let host = request.headers_mut().remove(HOST);
            let whole = format!(
                "{}://{}{}",
                url.scheme_str().unwrap_or_default(),
                host.as_ref().and_then(|it| it.to_str().ok()).unwrap_or_default(),
                request.uri()
            );
            *request.uri_mut() = whole.parse().unwrap_or_else(|_| url.clone());
            return Ok(Answer { response: sender.send_request(request).await?, _connection: connection });
        }
        request.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
        let (mut sender, connection) = http1::Builder::new()
            .title_case_headers(true)
            .allow_spaces_after_header_name_in_responses(true)
            .allow_obsolete_multiline_headers_in_responses(true)
            .max_headers(MAX_HEADERS)
            .handshake(io)
            .await?;
        let connection = Task::spawn(async { drop(connection.await) });
        Ok(Answer { response: sender.send_request(request).await?, _connection: connection })
    };
    sent.await.map_err(Error::Http)
}

fn request(url: &Uri, headers: &HeaderMap) -> Result<Request<Empty<Bytes>>, Error> {
    let mut request = Request::new(Empty::new());
    *request.uri_mut() = url.path_and_query().cloned().map(Uri::from).unwrap_or_default();
    *request.headers_mut() = headers.clone();
    let authority = url.authority().and_then(|it| HeaderValue::try_from(it.as_str().rsplit('@').next()?).ok());
    request.headers_mut().entry(HOST).or_insert(authority.ok_or_else(|| invalid!("the URL has no host"))?);
    if let Some((login, _)) = url.authority().and_then(|it| it.as_str().rsplit_once('@')) {
        let mut pair = Vec::from_iter(percent_encoding::percent_decode_str(login));
        pair.extend((!login.contains(':')).then_some(b':'));
        let value = format!("Basic {}", base64::encode(&pair)).parse().map_err(Error::setup)?;
        request.headers_mut().entry(AUTHORIZATION).or_insert(value);
    }
    Ok(request)
}

async fn secure(io: Io, url: &Uri, peer: Peer) -> Result<(Io, bool), Error> {
    let mut tls = Arc::unwrap_or_clone(dial::client_tls(peer == Peer::Server)?);
    // The server chooses by its own order. One that also serves gRPC may speak nothing but HTTP/2.
    tls.alpn_protocols = vec![b"http/1.1".to_vec(), b"h2".to_vec()];
    dial::secure(io, url, None, Arc::new(tls)).await.map_err(|error| match error.tls() {
        Some(
            rustls::Error::PeerIncompatible(_)
            | rustls::Error::AlertReceived(AlertDescription::HandshakeFailure | AlertDescription::InsufficientSecurity),
        ) => Error::NoCommonCipher,
        Some(rustls::Error::InvalidMessage(InvalidMessage::InvalidContentType)) => Error::NotTls,
        _ => error,
    })
}

impl Answer {
    /// Reads the body to its end, or until it is past the limit.
    pub async fn read(self, limit: usize) -> Result<Page, Error> {
        let (head, mut rest) = self.response.into_parts();
        let mut body = Vec::new();
        while body.len() <= limit
            && let Some(frame) = rest.frame().await
        {
            body.extend_from_slice(&frame?.into_data().unwrap_or_default());
        }
        let date = head.headers.get(DATE).and_then(|it| DateTimeParser::new().parse_timestamp(it).ok());
        Ok(Page { status: head.status, body, date })
    }
}
