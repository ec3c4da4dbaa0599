//! HTTP CONNECT: from the API server, from users, and from other replicas.

use std::convert::Infallible;
use std::os::unix::fs::FileTypeExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::anyhow;
use holdfast_controller::listen;
use holdfast_formats::tunnel::Target;
use holdfast_http::tunnel::Refusal;
use holdfast_http::{Io, splice};
use http::{Method, Request, Response, StatusCode};
use hyper::body::Incoming;
use hyper::ext::ReasonPhrase;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use nix::sys::stat::{Mode, fchmod};
use tokio::net::{TcpListener, UnixListener, UnixSocket};
use tokio::time::timeout;

use super::access::{self, Caller};
use super::replicas::{ELSEWHERE, NODE_HEADER};
use super::{GREETING, Tunnel};

const MAX_HEAD: usize = 16 << 10;

pub fn bind_socket(path: &Path) -> anyhow::Result<UnixListener> {
    let is_socket = path.symlink_metadata().is_ok_and(|it| it.file_type().is_socket());
    let open = || {
        if is_socket && std::os::unix::net::UnixStream::connect(path).is_err() {
            std::fs::remove_file(path)?;
        }
        let socket = UnixSocket::new_stream()?;
        // Linux gives the file this mode, so there is no moment at which others could connect.
        fchmod(&socket, Mode::S_IRUSR | Mode::S_IWUSR)?;
        socket.bind(path)?;
        socket.listen(1024)
    };
    open().map_err(|error: std::io::Error| anyhow!("cannot listen at {}: {error}", path.display()))
}

pub async fn serve_socket(tunnel: Arc<Tunnel>, listener: UnixListener) {
    loop {
        match listener.accept().await {
            Ok((stream, _)) => drop(tokio::spawn(talk(tunnel.clone(), Box::new(stream), Some(Caller::Local)))),
            Err(_) => tokio::time::sleep(Duration::from_secs(1)).await,
        }
    }
}

pub async fn serve_users(tunnel: Arc<Tunnel>, listener: TcpListener) {
    listen::serve(listener, |stream, _| {
        let tunnel = tunnel.clone();
        async move {
            let stream = timeout(GREETING, tunnel.acceptors().callers.accept(stream)).await.ok()?.ok()?;
            let (user, _) = access::holder(stream.get_ref().1).ok()?;
            talk(tunnel, Box::new(stream), Some(Caller::User(user))).await
        }
    })
    .await;
}

pub async fn serve_replicas(tunnel: Arc<Tunnel>, listener: TcpListener) {
    listen::serve(listener, |stream, _| {
        let tunnel = tunnel.clone();
        async move {
            let stream = timeout(GREETING, tunnel.replicas.as_ref()?.acceptor()?.accept(stream)).await.ok()?.ok()?;
            talk(tunnel, Box::new(stream), None).await
        }
    })
    .await;
}

/// With no caller, it is a replica, which has checked its own caller's rights.
async fn talk(tunnel: Arc<Tunnel>, io: Io, caller: Option<Caller>) -> Option<()> {
    let service = hyper::service::service_fn(move |request| answer(tunnel.clone(), caller.clone(), request));
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(GREETING).max_buf_size(MAX_HEAD).half_close(true);
    http.serve_connection(TokioIo::new(io), service).with_upgrades().await.ok()
}

async fn answer(
    tunnel: Arc<Tunnel>,
    caller: Option<Caller>,
    request: Request<Incoming>,
) -> Result<Response<String>, Infallible> {
    let authority = request.uri().to_string();
    let outcome = match &caller {
        _ if request.method() != Method::CONNECT => {
            Err(Refusal::new(StatusCode::METHOD_NOT_ALLOWED, "expected CONNECT"))
        }
        Some(caller) => {
            let outcome = tunnel.open(caller, &authority).await;
            tunnel.count(&outcome);
            outcome
        }
        None => {
            let node = request.headers().get(NODE_HEADER).and_then(|it| it.to_str().ok());
            let answer = async { tunnel.here(node?, &Target::parse(&authority)?).await };
            answer.await.unwrap_or_else(|| Err(Refusal::new(ELSEWHERE, "its tunnel is not here")))
        }
    };
    if let Some(Caller::User(user)) = &caller {
        let result = outcome.as_ref().map_or_else(|it| it.why.as_str(), |_| "opened");
        tracing::info!("{:?} asked for {authority:?}: {result}", user.name);
    }
    Ok(match outcome {
        Ok(target) => {
            tokio::spawn(async move {
                if let Ok(io) = hyper::upgrade::on(request).await {
                    splice(Box::new(TokioIo::new(io)), target, &tunnel.traffic).await;
                }
            });
            Response::default()
        }
        Err(refusal) => {
            let mut response = refusal.response(format!("{}\n", refusal.why));
            // The API server shows its own caller the status line alone.
            ReasonPhrase::try_from(refusal.why).ok().map(|it| response.extensions_mut().insert(it));
            response.headers_mut().insert(http::header::CONNECTION, http::HeaderValue::from_static("close"));
            response
        }
    })
}
