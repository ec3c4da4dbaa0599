//! Who a caller is, and whether it may ask what it asks. Whatever cannot be found out is refused.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use holdfast_apiserver::Error;
use holdfast_core::server::cache::Cache;
use holdfast_core::server::route::Path;
use holdfast_core::settings::Authorization;
use holdfast_formats::access::User;
use holdfast_formats::{Invalid, access};
use holdfast_host::task::{Complaint, Retry, lock};
use http::header::AUTHORIZATION;
use http::{HeaderMap, StatusCode};
use rustls::pki_types::CertificateDer;
use serde_json::Value;
use tokio::sync::Semaphore;
use tokio::time::timeout;

use super::Handles;
use super::reply::Refusal;
use super::streams::{is_websocket, protocols};
use super::tls::Tls;

/// Strangers can cause reviews, and must not fill the uplink with them.
const REVIEWS_AT_ONCE: usize = 8;
const REVIEW_TIME: Duration = Duration::from_secs(20);
const TRIES: u32 = 3;
const MAX_TOKEN: usize = 16 << 10;
/// A review says the same of a bad token as of a good one whose authenticator is down for a moment.
const REFUSED_TOKEN: Duration = Duration::from_secs(10);

pub struct Guard {
    pub tls: Arc<Tls>,
    tokens: Reviews<Option<User>>,
    rights: Reviews<bool>,
}

/// One kind of question for the API server, with its remembered answers.
struct Reviews<T> {
    path: &'static str,
    read: fn(&Value) -> T,
    is_grant: fn(&T) -> bool,
    cache: Mutex<Cache<T>>,
    turns: Semaphore,
    complaint: Mutex<Complaint>,
}

impl Guard {
    pub fn new(tls: Arc<Tls>) -> Self {
        let tokens = Reviews::new(access::TOKEN_REVIEWS, access::token_holder, Option::is_some);
        Self { tls, tokens, rights: Reviews::new(access::ACCESS_REVIEWS, access::is_allowed, |allowed| *allowed) }
    }

    pub async fn authenticate(
        &self,
        handles: &Handles,
        chain: &[CertificateDer<'static>],
        headers: &HeaderMap,
    ) -> Result<User, Refusal> {
        let settings = &handles.settings.server;
        // One who offers a credential that fails is not anonymous.
        let mut fault = match self.tls.holder(chain).await {
            Ok(Some(user)) => return Ok(user.authenticated()),
            outcome => outcome.err(),
        };
        if let Some(life) = settings.token_ttl {
            let header = headers.get(AUTHORIZATION).map(|it| String::from_utf8_lossy(it.as_bytes()));
            let offered = if is_websocket(headers) { access::protocol_token(&protocols(headers)) } else { Ok(None) };
            fault = fault.or(offered.clone().err());
            for token in [header.as_deref().and_then(access::bearer).map(String::from), offered.ok().flatten()] {
                let Some(token) = token else { continue };
                if token.len() > MAX_TOKEN {
                    fault = Some("the token is too long".into());
                    continue;
                }
                match self.tokens.ask(handles, &access::token_review(&token), life, life.min(REFUSED_TOKEN)).await {
                    Ok(Some(user)) => return Ok(user.authenticated()),
                    outcome => fault = outcome.err().map(Invalid::of).or(Some("the token is not valid".into())),
                }
            }
        }
        if fault.is_none() && settings.anonymous {
            return Ok(User::anonymous());
        }
        tracing::debug!("refused a caller: {}", fault.as_ref().unwrap_or(&"it has no credentials".into()));
        Err(Refusal(StatusCode::UNAUTHORIZED, "Unauthorized".into()))
    }

    pub async fn authorize(&self, handles: &Handles, user: &User, method: &str, path: &Path) -> Result<(), Refusal> {
        let Authorization::Webhook { allowed, denied } = handles.settings.server.authorization else { return Ok(()) };
        let subresources = path.subresources(handles.settings.server.fine_grained);
        let who = format!("user={}, verb={}, resource=nodes", user.name, access::verb(method));
        for subresource in subresources {
            let attributes = access::Attributes {
                verb: access::verb(method),
                version: "v1",
                resource: "nodes",
                subresource,
                name: &handles.node.name,
                ..Default::default()
            };
            let review = user.access_review(&access::Right::Resource(attributes));
            let failed = |_| Refusal::internal(format!("Authorization error ({who}, subresource={subresource})"));
            if self.rights.ask(handles, &review, allowed, denied).await.map_err(failed)? {
                return Ok(());
            }
        }
        Err(Refusal(StatusCode::FORBIDDEN, format!("Forbidden ({who}, subresource(s)=[{}])", subresources.join(" "))))
    }
}

impl<T: Clone + Default> Reviews<T> {
    fn new(path: &'static str, read: fn(&Value) -> T, is_grant: fn(&T) -> bool) -> Self {
        let turns = Semaphore::new(REVIEWS_AT_ONCE);
        Self { path, read, is_grant, cache: Mutex::default(), turns, complaint: Mutex::default() }
    }

    /// A grant and a refusal are each remembered for their time, and a failure to ask is not.
    async fn ask(
        &self,
        handles: &Handles,
        review: &Value,
        granted: Duration,
        refused: Duration,
    ) -> Result<T, crate::Error> {
        let question = review.to_string();
        let remembered = || lock(&self.cache).get(&question, Instant::now());
        if let Some(answer) = remembered() {
            return Ok(answer);
        }
        let asking = async {
            let _turn = self.turns.acquire().await;
            if let Some(answer) = remembered() {
                return Ok(answer);
            }
            let answer = (self.read)(&self.send(handles, review).await?);
            let life = if (self.is_grant)(&answer) { granted } else { refused };
            lock(&self.cache).put(&question, answer.clone(), life, Instant::now(), self.is_grant);
            Ok(answer)
        };
        timeout(REVIEW_TIME, Box::pin(asking)).await.unwrap_or_else(|_| Err(crate::Error::SlowReview))
    }

    async fn send(&self, handles: &Handles, review: &Value) -> Result<Value, crate::Error> {
        let Some(api) = &handles.api else {
            lock(&self.complaint).raise(crate::Error::NoReviewer.to_string());
            return Err(crate::Error::NoReviewer);
        };
        let mut retry = Retry::new(Duration::from_millis(250), REVIEW_TIME);
        let mut tries = 1;
        loop {
            let error = match api.create(self.path, review).await {
                Ok(answer) => return Ok(answer),
                Err(error) => error,
            };
            let is_final = matches!(&error, Error::Refused(status, _) if matches!(status.as_u16(), 400 | 403 | 422));
            if is_final || tries == TRIES {
                error.complain(&mut lock(&self.complaint), "review a caller");
                return Err(error.into());
            }
            tries += 1;
            retry.pause().await;
        }
    }
}
