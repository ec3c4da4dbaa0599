//! Requests that turn into a stream of bytes: WebSockets, and Kubernetes' SPDY.

use holdfast_formats::Invalid;
use holdfast_http::{Traffic, drop_hop_headers, splice};
use http::header::{CONNECTION, UPGRADE};
use http::{HeaderMap, HeaderValue, Request, Response, StatusCode, Version};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;

use crate::Body;

pub struct Upgrade {
    pub protocol: HeaderValue,
    caller: OnUpgrade,
}

impl Upgrade {
    /// It comes before the hop's headers are dropped. `h2c` is never passed on, as later requests would go unseen.
    pub fn of(request: &mut Request<Body>) -> Option<Self> {
        let protocol = request.headers().get(UPGRADE)?.clone();
        let words = request.headers().get_all(CONNECTION).iter().filter_map(|it| it.to_str().ok());
        let is_asked = words.flat_map(|it| it.split(',')).any(|it| it.trim().eq_ignore_ascii_case("upgrade"));
        let is_known =
            ["websocket", "SPDY/3.1"].iter().any(|it| protocol.as_bytes().eq_ignore_ascii_case(it.as_bytes()));
        (is_asked && is_known && request.version() == Version::HTTP_11)
            .then(|| Self { protocol, caller: hyper::upgrade::on(request) })
    }

    pub fn is_websocket(&self) -> bool {
        self.protocol.as_bytes().eq_ignore_ascii_case(b"websocket")
    }

    pub fn ask(&self, headers: &mut HeaderMap) {
        headers.insert(CONNECTION, HeaderValue::from_static("Upgrade"));
        headers.insert(UPGRADE, self.protocol.clone());
    }
}

/// Makes a server's answer fit to pass on. If it takes an upgrade, what its body holds is kept until the stream ends.
pub fn pass_on(mut response: Response<Body>, upgrade: Option<Upgrade>) -> Result<Response<Body>, Invalid> {
    *response.version_mut() = Version::HTTP_11;
    drop_hop_headers(response.headers_mut());
    if response.status() == StatusCode::SWITCHING_PROTOCOLS {
        let upgrade = upgrade.ok_or("the server has switched protocols unasked")?;
        upgrade.ask(response.headers_mut());
        let server = hyper::upgrade::on(&mut response);
        let held = std::mem::take(response.body_mut());
        tokio::spawn(async move {
            if let Ok((caller, server)) = tokio::try_join!(upgrade.caller, server) {
                splice(Box::new(TokioIo::new(caller)), Box::new(TokioIo::new(server)), &Traffic::default()).await;
            }
            drop(held);
        });
    }
    Ok(response)
}
