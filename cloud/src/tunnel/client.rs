//! `holdfast-cloud connect`: joins standard input and output to a stream through the tunnel, as SSH's ProxyCommand.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context as _, anyhow};
use clap::{Arg, ArgMatches, Command};
use holdfast_controller::flags::{file, flag, value};
use holdfast_controller::listen::{self, within};
use holdfast_http::pem::{certificates, read_pem};
use holdfast_http::tunnel::Refusal;
use holdfast_http::{Io, explain};
use http::Request;
use http::request::Builder;
use hyper_util::rt::TokioIo;
use kube::client::ConfigExt;
use rustls::pki_types::ServerName;
use tokio::io::{AsyncWriteExt, copy, split, stdin, stdout};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

use super::GREETING;
use super::route::OPENING;

pub fn command() -> Command {
    Command::new("connect").about("Join standard input and output to a port of a node or a pod").args([
        file("kubeconfig", "It must hold a client certificate").required(true),
        flag("server", "The tunnel's --proxy-address").value_name("HOST:PORT").required(true),
        file("ca-file", "The tunnel's authority [default: the kubeconfig's]"),
        Arg::new("target").help("NODE:PORT or POD.NAMESPACE.pod:PORT").required(true),
    ])
}

/// The outer error says that no answer came.
pub async fn connect(io: Io, request: Builder) -> anyhow::Result<Result<Io, Refusal>> {
    let request = request.body(String::new()).map_err(|error| anyhow!(explain(&error)))?;
    let exchange = async {
        let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(io)).await?;
        tokio::spawn(connection.with_upgrades());
        let response = sender.send_request(request).await?;
        if !response.status().is_success() {
            return Ok(Err(Refusal::of_response(&response)));
        }
        Ok(Ok(Box::new(TokioIo::new(hyper::upgrade::on(response).await?)) as Io))
    };
    exchange.await.map_err(|error: hyper::Error| anyhow!(explain(&error)))
}

pub async fn run(matches: &ArgMatches) -> anyhow::Result<()> {
    let server = value::<String>(matches, "server")?;
    let target = value::<String>(matches, "target")?;
    let mut config = holdfast_kube::config(Some(&value::<PathBuf>(matches, "kubeconfig")?)).await?;
    if let Some(path) = matches.get_one::<PathBuf>("ca-file") {
        let all = certificates(&read_pem(path)?).map_err(|why| anyhow!("{}: {why}", path.display()))?;
        (config.root_cert, config.accept_invalid_certs) = (Some(all.iter().map(|it| it.to_vec()).collect()), false);
    }
    let tls = config.rustls_client_config().map_err(|error| anyhow!(explain(&error)))?;
    tls.client_auth_cert_resolver.has_certs().then_some(()).context("the kubeconfig holds no client certificate")?;
    let open = async {
        let host = server.rsplit_once(':').context("expected HOST:PORT")?.0.trim_matches(['[', ']']);
        let name = ServerName::try_from(host.to_owned())?;
        let stream = TcpStream::connect(&server).await.inspect(listen::tune)?;
        let stream = TlsConnector::from(Arc::new(tls)).connect(name, stream).await?;
        connect(Box::new(stream), Request::connect(&target)).await
    };
    let io = within(GREETING + OPENING, open).await.map_err(|why| anyhow!("{server}: {why}"))?;
    let (mut from, mut to) = split(io.map_err(|refusal| refusal.why).map_err(anyhow::Error::msg)?);
    tokio::spawn(async move { copy(&mut stdin(), &mut to).await.and(to.shutdown().await) });
    copy(&mut from, &mut stdout()).await.map(drop).map_err(|error| anyhow!("{target}: {error}"))
}
