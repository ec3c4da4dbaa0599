//! The tunnels that this replica holds.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context as _, anyhow};
use holdfast_controller::listen::{self, within};
use holdfast_controller::part::lock;
use holdfast_formats::exposition::Page;
use holdfast_http::tunnel::PROTOCOL;
use holdfast_http::tunnel::cloud::{Opener, admit};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Notify;

use super::access;
use super::{GREETING, Tunnel};

#[derive(Default)]
pub struct Nodes {
    /// Each with the way to end it.
    open: Mutex<HashMap<String, (Opener, Arc<Notify>)>>,
    refused: AtomicU64,
}

impl Nodes {
    pub fn opener(&self, name: &str) -> Option<Opener> {
        lock(&self.open).get(name).map(|it| it.0.clone())
    }

    pub fn metrics(&self, page: &mut Page) {
        page.family("holdfast_tunnel_nodes", "gauge", "Nodes whose tunnel is here.")
            .sample(&[], Some(lock(&self.open).len()));
        page.family("holdfast_tunnel_refused_nodes_total", "counter", "Tunnels refused for the name that they gave.")
            .sample(&[], Some(self.refused.load(Relaxed)));
    }
}

pub async fn serve(tunnel: Arc<Tunnel>, listener: TcpListener) {
    listen::serve(listener, |stream, from| hold(tunnel.clone(), stream, from)).await;
}

async fn hold(tunnel: Arc<Tunnel>, stream: TcpStream, from: SocketAddr) {
    let nodes = &tunnel.nodes;
    let greet = async {
        let stream = tunnel.acceptors().nodes.accept(stream).await.map_err(|error| anyhow!("TLS: {error}"))?;
        let (user, until) = access::holder(stream.get_ref().1)?;
        (stream.get_ref().1.alpn_protocol() == Some(PROTOCOL)).then_some(()).context("it asks for no tunnel")?;
        let judge = |name: &str| {
            access::may_be(&user, name).inspect_err(|why| {
                nodes.refused.fetch_add(1, Relaxed);
                tracing::warn!("refusing a tunnel from {from}: {why}");
            })
        };
        anyhow::Ok((admit(Box::new(stream), judge).await?, until))
    };
    // Boxed, so that a tunnel does not keep the room of its handshake.
    let ((name, opener, driver), until) = match Box::pin(within(GREETING, greet)).await {
        Ok(admitted) => admitted,
        Err(why) => return tracing::debug!("no tunnel from {from}: {why}"),
    };
    tracing::info!("node {name} has opened its tunnel from {from}");
    let replaced = Arc::new(Notify::new());
    lock(&nodes.open).insert(name.clone(), (opener, replaced.clone())).inspect(|it| it.1.notify_one());
    let left = Duration::try_from(until.duration_since(jiff::Timestamp::now())).unwrap_or_default();
    let why = tokio::select! {
        why = driver.run() => why,
        () = replaced.notified() => "it has opened another".into(),
        () = tokio::time::sleep(left) => "its certificate has run out".into(),
    };
    let mut open = lock(&nodes.open);
    if open.get(&name).is_some_and(|it| Arc::ptr_eq(&it.1, &replaced)) {
        open.remove(&name);
    }
    drop(open);
    tracing::info!("the tunnel of node {name} has ended: {why}");
}
