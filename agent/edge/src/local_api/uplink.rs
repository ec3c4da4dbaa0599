//! Connections to the API server that carry pods' requests. They hold no credential of the node's, and are apart from
//! the agent's own, whose credentials may have expired while pods' tokens are good.

use std::time::Duration;

use bytes::Bytes;
use holdfast_apiserver::connection::{self, Body, Connection, Fresh, Pool, Stream};
use holdfast_apiserver::{Api, LinkError};
use holdfast_host::task::{Retry, publish};
use http::header::{AUTHORIZATION, UPGRADE};
use http::request::Parts;
use http::{Method, Request, Response};
use http_body_util::BodyExt;
use hyper::body::{Body as _, Incoming};
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep};

use crate::Error;

/// What may wait here for a pod that reads slowly.
const WINDOW: u32 = 256 << 10;
/// A silent connection is pinged after this long, and a request that still waits has the link tested again.
const SILENCE: Duration = Duration::from_secs(20);
/// A request that has waited this long has the link tested. Only a failed test makes it offline, so a slow API server
/// is never answered for.
const DOUBT: Duration = Duration::from_secs(3);

pub struct Uplink {
    api: Api,
    pool: Pool,
    down: watch::Sender<bool>,
    doubted: Notify,
}

/// An answer's body, which fails when the link is found to be down.
pub struct Download {
    body: Incoming,
    down: watch::Receiver<bool>,
    _stream: Option<Stream>,
}

impl Download {
    pub async fn next(&mut self) -> Result<Option<Bytes>, Error> {
        tokio::select! {
            biased;
            frame = self.body.frame() => {
                Ok(frame.transpose()?.map(|it| it.into_data().unwrap_or_default()))
            }
            _ = self.down.wait_for(|down| *down) => Err(Error::LinkDown),
        }
    }
}

impl Uplink {
    pub fn new(api: Api) -> Self {
        Self {
            api,
            pool: connection::pool(Some(WINDOW), SILENCE, false),
            down: Default::default(),
            doubted: Notify::new(),
        }
    }

    pub fn is_down(&self) -> bool {
        *self.down.borrow()
    }

    pub async fn lost(&self) {
        let _ = self.down.subscribe().wait_for(|down| *down).await;
    }

    pub async fn regained(&self) {
        let _ = self.down.subscribe().wait_for(|down| !*down).await;
    }

    /// Tests the link at the start, when it is doubted, and for as long as it is down.
    pub async fn monitor(&self) {
        let mut retry = Retry::uplink();
        loop {
            if Box::pin(self.dial(false)).await.is_err() {
                retry.pause().await;
                continue;
            }
            retry.reset();
            let doubted = async {
                sleep(DOUBT).await;
                self.doubted.notified().await;
            };
            tokio::select! {
                () = self.lost() => {}
                () = doubted => {}
            }
        }
    }

    async fn dial(&self, multiplex: bool) -> Result<Fresh, LinkError> {
        let once = || Box::pin(self.api.dial_as_nobody(multiplex));
        let began = Instant::now();
        let mut outcome = once().await;
        // One of a balancer's servers may be away.
        if outcome.is_err() && began.elapsed() < DOUBT / 3 && !self.is_down() {
            outcome = once().await;
        }
        match (&outcome, publish(&self.down, outcome.is_err())) {
            (Err(why), true) => {
                tracing::warn!("the node-local API answers from its cache: {why}");
                self.pool.retire(|_| true);
            }
            (Ok(_), true) => tracing::info!("the node-local API passes requests on again"),
            _ => {}
        }
        outcome
    }

    async fn exchange(&self, head: &Parts, body: Body) -> Result<Response<Download>, Error> {
        // The API server closes a connection on which someone has called with no credential.
        let multiplex = head.headers.contains_key(AUTHORIZATION) && !head.headers.contains_key(UPGRADE);
        let mut request = Request::new(body);
        let path = head.uri.path_and_query().map_or("/", |it| it.as_str());
        (*request.method_mut(), *request.headers_mut()) = (head.method.clone(), head.headers.clone());
        let connection = match multiplex {
            true => Connection::of(&self.pool, self.dial(true)).await?,
            false => Connection::alone(self.dial(false).await?),
        };
        let (response, _stream) = connection.send(path, request).await?;
        Ok(response.map(|body| Download { body, down: self.down.subscribe(), _stream }))
    }

    /// Sends a request with the headers that it has, and no others.
    pub async fn send(&self, head: &Parts, body: Body) -> Result<Response<Download>, Error> {
        let may_repeat = head.method == Method::GET && body.is_end_stream() && !head.headers.contains_key(UPGRADE);
        let exchange = async {
            match Box::pin(self.exchange(head, body)).await {
                // A connection may have died while it was idle.
                Err(_) if may_repeat && !self.is_down() => Box::pin(self.exchange(head, Body::default())).await,
                outcome => outcome.inspect_err(|_| self.doubted.notify_one()),
            }
        };
        let doubt = async {
            let mut pause = DOUBT;
            loop {
                sleep(pause).await;
                self.doubted.notify_one();
                pause = SILENCE;
            }
        };
        tokio::select! {
            biased;
            () = self.lost() => Err(Error::LinkDown),
            outcome = exchange => outcome,
            never = doubt => never,
        }
    }
}
