//! `/healthz`: whether the registration socket is there and answers for this driver.

use std::convert::Infallible;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::anyhow;
use holdfast_grpc::{cause, channel};
use holdfast_proto::registration::InfoRequest;
use holdfast_proto::registration::registration_client::RegistrationClient;
use http::{Request, Response, StatusCode};
use hyper::server::conn::http1;
use hyper_util::rt::TokioIo;
use tokio::net::TcpListener;
use tokio::time::{sleep, timeout};

/// How long a client may take to send its one request.
const PATIENCE: Duration = Duration::from_secs(10);

pub struct Subject {
    pub socket: PathBuf,
    pub name: String,
    pub limit: Duration,
}

/// An address with no host stands for every address, of both families where the machine has them.
pub fn listen(address: &str) -> anyhow::Result<TcpListener> {
    let bind = |host: &str| std::net::TcpListener::bind(format!("{host}{address}"));
    let bound = if address.starts_with(':') { bind("[::]").or_else(|_| bind("0.0.0.0")) } else { bind("") };
    let listener = bound.and_then(|it| it.set_nonblocking(true).and_then(|()| TcpListener::from_std(it)));
    listener.map_err(|error| anyhow!("cannot listen at {address}: {error}"))
}

async fn check(Subject { socket, name, limit }: &Subject) -> (StatusCode, String) {
    if !socket.exists() {
        return (StatusCode::NOT_FOUND, format!("{} is gone", socket.display()));
    }
    let why = match timeout(*limit, RegistrationClient::new(channel(socket)).get_info(InfoRequest {})).await {
        Ok(Ok(info)) if info.get_ref().name == *name => return (StatusCode::OK, "ok".into()),
        Ok(Ok(info)) => format!("the socket answers for {:?}", info.get_ref().name),
        Ok(Err(status)) => cause(&status),
        Err(_) => format!("the socket gave no answer within {limit:?}"),
    };
    (StatusCode::INTERNAL_SERVER_ERROR, why)
}

pub async fn serve(listener: TcpListener, subject: Subject) {
    let limit = PATIENCE.saturating_add(subject.limit);
    let subject = Arc::new(subject);
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            // Running out of descriptors passes, and trying again at once would spin.
            sleep(Duration::from_secs(1)).await;
            continue;
        };
        let subject = subject.clone();
        let answer = hyper::service::service_fn(move |request: Request<_>| {
            let subject = subject.clone();
            let is_check = request.uri().path() == "/healthz";
            async move {
                let (status, text) =
                    if is_check { check(&subject).await } else { (StatusCode::NOT_FOUND, "no such page".into()) };
                let mut response = Response::new(text);
                *response.status_mut() = status;
                Ok::<_, Infallible>(response)
            }
        });
        let connection = http1::Builder::new().keep_alive(false).serve_connection(TokioIo::new(stream), answer);
        tokio::spawn(timeout(limit, connection));
    }
}
