//! For clients that cannot send CONNECT: a node chosen by SNI, or by the port. The node's own server judges them.

use std::net::SocketAddr;
use std::num::NonZeroU16;
use std::sync::Arc;

use holdfast_controller::listen::{self, within};
use holdfast_formats::names::is_subdomain;
use holdfast_formats::tunnel::Target;
use holdfast_formats::{Invalid, invalid};
use holdfast_http::splice;
use holdfast_http::tls::server_name;
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpListener, TcpStream};

use super::route::no_tunnel;
use super::{GREETING, Tunnel};

#[derive(Clone, Debug, PartialEq)]
pub struct Mapping {
    pub address: SocketAddr,
    node: String,
    target: Target,
}

impl Mapping {
    pub fn parse(text: &str) -> Result<Self, Invalid> {
        let (address, rest) = text.split_once('=').ok_or("expected ADDRESS=NODE or ADDRESS=NODE:PORT")?;
        let (node, target) = match rest.split_once(':').map(|(node, port)| (node, port.parse::<NonZeroU16>())) {
            Some((node, Ok(port))) => (node, Target::Port(port.get())),
            Some(_) => return Err("the node's port must be from 1 to 65535".into()),
            None => (rest, Target::Server),
        };
        is_subdomain(node).then_some(()).ok_or_else(|| invalid!("{node:?} is not a node's name"))?;
        Ok(Self { address: listen::address(address)?, node: node.into(), target })
    }

    pub async fn serve(self, tunnel: Arc<Tunnel>, listener: TcpListener) {
        listen::serve(listener, |stream, _| {
            let tunnel = tunnel.clone();
            let Self { node, target, .. } = self.clone();
            async move { join(&tunnel, stream, &node, &target, &[]).await }
        })
        .await;
    }
}

pub async fn serve_names(tunnel: Arc<Tunnel>, listener: TcpListener) {
    listen::serve(listener, |mut stream, from| {
        let tunnel = tunnel.clone();
        async move {
            match within(GREETING, server_name(&mut stream)).await {
                Ok((node, hello)) => join(&tunnel, stream, node.trim_end_matches('.'), &Target::Server, &hello).await,
                Err(why) => tracing::debug!("no stream for {from}: {why}"),
            }
        }
    })
    .await;
}

/// `first` has been read from the client already.
async fn join(tunnel: &Tunnel, client: TcpStream, node: &str, target: &Target, first: &[u8]) {
    let outcome = tunnel.through(node, target).await.unwrap_or_else(|| Err(no_tunnel(node)));
    tunnel.count(&outcome);
    match outcome {
        Ok(mut io) => {
            if io.write_all(first).await.is_ok() && io.flush().await.is_ok() {
                splice(Box::new(client), io, &tunnel.traffic).await;
            }
        }
        Err(refusal) => tracing::debug!("no stream to {target}: {}", refusal.why),
    }
}
