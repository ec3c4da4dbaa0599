//! The actions behind probes and lifecycle hooks.

use std::error::Error;
use std::io::{self, ErrorKind};
use std::time::Duration;

use holdfast_core::model::{
    Container, ContainerId, Grpc, GrpcMode, Hook, HttpGet, HttpProtocol, Probe, Scheme, Strings,
};
use holdfast_core::pod::{env, probe};
use holdfast_core::url::request_target;
use holdfast_cri::{Runtime, exec};
use holdfast_formats::{Invalid, invalid};
use holdfast_host::http_client::fetch::{self, Peer};
use holdfast_host::http_client::{self, explain, url_host};
use holdfast_proto::health::health_check_response::ServingStatus;
use holdfast_proto::health::{HealthCheckRequest, health_client::HealthClient};
use http::header::{ACCEPT, AUTHORIZATION, USER_AGENT};
use http::{HeaderMap, HeaderValue, Uri};
use tokio::net::{TcpStream, lookup_host};
use tokio::time::{sleep, timeout};

/// Servers leave probes out of their logs and figures by this prefix.
const PROBE_AGENT: &str = "kube-probe/1.34";
const HOOK_AGENT: &str = "kube-lifecycle/1.34";
const MAX_OUTPUT: usize = 10 << 10;

pub struct Target<'a> {
    pub runtime: &'a Runtime,
    pub container: &'a Container,
    pub id: &'a ContainerId,
    pub pod_ip: Option<&'a String>,
}

#[derive(Debug, PartialEq)]
pub enum Outcome {
    Success,
    /// It counts as a success.
    Warning(String),
    /// The container's own answer, or its silence.
    Failure(String),
    /// The probe could not be made, which says nothing about the container.
    Error(String),
    /// The same, because the server offers only ciphers that we lack.
    NoCommonCipher(String),
}

#[derive(Debug, thiserror::Error)]
pub enum HookError {
    #[error("{0}")]
    Failed(String),
    /// The runtime went away, so the hook has neither failed nor been done.
    #[error("{0}")]
    Unanswered(String),
}

impl Target<'_> {
    pub async fn probe(&self, probe: &Probe) -> Outcome {
        let limit = probe::timeout(probe);
        let outcome = if let Some(exec) = &probe.exec {
            self.probe_exec(&exec.command, limit).await
        } else if let Some(get) = &probe.http_get {
            self.probe_http(get, limit).await
        } else if let Some(tcp) = &probe.tcp_socket {
            self.probe_tcp(&tcp.host, self.container.port_number(&tcp.port), limit).await
        } else if let Some(grpc) = &probe.grpc {
            self.probe_grpc(grpc, limit).await
        } else {
            Err("the probe has no action".into())
        };
        outcome.unwrap_or_else(|why| Outcome::Error(why.to_string()))
    }

    /// The caller sets the time limit.
    pub async fn hook(&self, hook: &Hook) -> Result<(), HookError> {
        if let Some(pause) = &hook.sleep {
            sleep(Duration::from_secs(pause.seconds)).await;
            Ok(())
        } else if let Some(get) = &hook.http_get {
            self.deliver(get).await.map_err(|why| HookError::Failed(why.to_string()))
        } else if let Some(exec) = &hook.exec {
            match self.runtime.exec(self.id, exec.command.clone(), None).await {
                Ok(done) => complaint(done).map(HookError::Failed).map_or(Ok(()), Err),
                Err(exec::Error::Unanswered(why)) => Err(HookError::Unanswered(why)),
                Err(error) => Err(HookError::Failed(error.to_string())),
            }
        } else {
            Err(HookError::Failed("tcpSocket does nothing as a hook; use exec, httpGet or sleep".into()))
        }
    }

    /// Any answer counts. As under the kubelet, a server that turns out not to speak TLS is asked again in the clear.
    async fn deliver(&self, get: &HttpGet) -> Result<(), Invalid> {
        let url = self.url(get, get.scheme)?;
        let mut headers = headers(get, HOOK_AGENT)?;
        let mut outcome = fetch::open(url.clone(), &headers, peer(get)).await;
        if matches!(outcome, Err(http_client::Error::NotTls)) {
            headers.remove(AUTHORIZATION);
            outcome = fetch::open(self.url(get, Scheme::Http)?, &headers, peer(get)).await;
        }
        // A server may stop its work when the caller hangs up.
        let _ = outcome.map_err(|why| invalid!("Get \"{url}\": {why}"))?.read(MAX_OUTPUT).await;
        Ok(())
    }

    async fn probe_exec(&self, command: &[String], limit: Duration) -> Result<Outcome, Invalid> {
        // Only variables with a literal value are expanded, as for the kubelet.
        let literal: Strings = self.container.env.iter().map(|it| (it.name.clone(), it.value.clone())).collect();
        let mut room = env::MAX_BYTES;
        let command = command.iter().map(|word| env::expand(word, &literal, &mut room)).collect::<Result<_, _>>()?;
        match self.runtime.exec(self.id, command, Some(limit)).await {
            Ok(done) => Ok(complaint(done).map_or(Outcome::Success, Outcome::Failure)),
            Err(error @ exec::Error::TimedOut(_)) => Ok(Outcome::Failure(error.to_string())),
            Err(error) => Err(Invalid::of(error)),
        }
    }

    async fn probe_http(&self, get: &HttpGet, limit: Duration) -> Result<Outcome, Invalid> {
        let url = self.url(get, get.scheme)?;
        let headers = headers(get, PROBE_AGENT)?;
        look_up(&get.host, limit).await?;
        Ok(get_within(url, &headers, peer(get), limit).await)
    }

    async fn probe_tcp(&self, host: &str, port: Result<u16, Invalid>, limit: Duration) -> Result<Outcome, Invalid> {
        look_up(host, limit).await?;
        let host = self.host(host)?;
        let port = port?;
        let failed = |error| blame(&error, format!("dial {}:{port}: {error}", url_host(host)));
        let connect = async { TcpStream::connect((host, port)).await.map_or_else(failed, |_| Outcome::Success) };
        Ok(within(limit, connect).await.unwrap_or_else(|| silence(limit)))
    }

    async fn probe_grpc(&self, grpc: &Grpc, limit: Duration) -> Result<Outcome, Invalid> {
        let endpoint =
            tonic::transport::Endpoint::from_shared(format!("http://{}:{}", url_host(self.host("")?), grpc.port));
        let endpoint =
            endpoint.and_then(|it| it.user_agent(PROBE_AGENT)).map_err(|error| Invalid::of(explain(&error)))?;
        let mut client = HealthClient::new(match grpc.mode {
            GrpcMode::Plaintext => endpoint.connect_lazy(),
            GrpcMode::Tls => holdfast_host::grpc::over_unverified_tls(&endpoint),
        });
        let answer = within(limit, client.check(HealthCheckRequest { service: grpc.service.clone() })).await;
        Ok(match answer.map(|it| it.map(|it| it.into_inner().status())) {
            Some(Ok(ServingStatus::Serving)) => Outcome::Success,
            Some(Ok(it)) => Outcome::Failure(format!("service unhealthy (responded with {:?})", it.as_str_name())),
            Some(Err(it)) => blame(&it, format!("health check failed: {}", holdfast_host::grpc::cause(&it))),
            None => silence(limit),
        })
    }

    fn host<'a>(&'a self, named: &'a str) -> Result<&'a str, Invalid> {
        if named.is_empty() {
            self.pod_ip.map(String::as_str).ok_or("the pod has no address".into())
        } else {
            Ok(named)
        }
    }

    fn url(&self, get: &HttpGet, scheme: Scheme) -> Result<Uri, Invalid> {
        let scheme = if scheme == Scheme::Https { "https" } else { "http" };
        let host = url_host(self.host(&get.host)?);
        let port = self.container.port_number(&get.port)?;
        let url = format!("{scheme}://{host}:{port}{}", request_target(&get.path));
        url.parse().map_err(|error| invalid!("{url:?}: {error}"))
    }
}

fn peer(get: &HttpGet) -> Peer {
    if get.protocol == HttpProtocol::Http2 { Peer::PodOnHttp2 } else { Peer::Pod }
}

fn headers(get: &HttpGet, handles: &'static str) -> Result<HeaderMap, Invalid> {
    let mut headers = fetch::headers(Vec::from_iter(get.http_headers.iter().map(|it| (&*it.name, &*it.value))))?;
    // An empty value takes the default away.
    for (name, default) in [(USER_AGENT, handles), (ACCEPT, "*/*")] {
        if headers.entry(&name).or_insert(HeaderValue::from_static(default)).is_empty() {
            headers.remove(name);
        }
    }
    Ok(headers)
}

/// What a command that failed had to say.
fn complaint(done: holdfast_proto::cri::ExecSyncResponse) -> Option<String> {
    let output: Vec<u8> = done.stdout.into_iter().chain(done.stderr).take(MAX_OUTPUT).collect();
    (done.exit_code != 0)
        .then(|| format!("command exited with {}: {}", done.exit_code, String::from_utf8_lossy(&output)))
}

/// As under the kubelet, an answer that begins and does not end gives no verdict.
async fn get_within(url: Uri, headers: &HeaderMap, peer: Peer, limit: Duration) -> Outcome {
    let said = |why: &dyn std::fmt::Display| format!("Get \"{url}\": {why}");
    let mut has_begun = false;
    let get = async {
        let answer = fetch::open(url.clone(), headers, peer).await?;
        has_begun = true;
        answer.read(MAX_OUTPUT).await
    };
    match within(limit, get).await.map(|it| it.map(|page| (page.status.as_u16(), page.body))) {
        Some(Ok((200..300, _))) => Outcome::Success,
        Some(Ok((300..400, body))) => {
            Outcome::Warning(format!("Probe terminated redirects, Response body: {}", String::from_utf8_lossy(&body)))
        }
        Some(Ok((status, _))) => Outcome::Failure(format!("HTTP probe failed with statuscode: {status}")),
        Some(Err(why)) if has_begun => Outcome::Error(said(&why)),
        Some(Err(why @ http_client::Error::NoCommonCipher)) => Outcome::NoCommonCipher(said(&why)),
        Some(Err(why)) => blame(&why, said(&why)),
        None if has_begun => Outcome::Error(said(&format!("the answer did not end within {limit:?}"))),
        None => silence(limit),
    }
}

/// A name server that is slow, or behind a dead uplink, must not use up the container's time.
async fn look_up(host: &str, limit: Duration) -> Result<(), Invalid> {
    if host.is_empty() {
        return Ok(());
    }
    let found = timeout(limit, lookup_host((host, 0))).await.unwrap_or(Err(ErrorKind::TimedOut.into()));
    found.map(drop).map_err(|error| invalid!("look up {host}: {error}"))
}

/// A time limit that runs only while the agent does. It passes in ten steps, and a pause of the agent costs one of them.
async fn within<T>(limit: Duration, work: impl Future<Output = T>) -> Option<T> {
    let steps = async {
        for _ in 0..10 {
            sleep(limit / 10).await;
        }
    };
    tokio::select! {
        biased;
        done = work => Some(done),
        () = steps => None,
    }
}

fn silence(limit: Duration) -> Outcome {
    Outcome::Failure(format!("no answer within {limit:?}"))
}

/// An error of the system counts against the container only if it comes from the other end. The rest are the node's own,
/// such as a lack of descriptors, of ports or of a route.
fn blame(error: &(dyn Error + 'static), message: String) -> Outcome {
    use ErrorKind::{
        BrokenPipe, ConnectionAborted, ConnectionRefused, ConnectionReset, HostUnreachable, NotConnected, TimedOut,
    };
    let causes = std::iter::successors(Some(error), |it| (*it).source());
    let system = causes.filter_map(|it| it.downcast_ref::<io::Error>()).find(|it| it.raw_os_error().is_some());
    match system.map(io::Error::kind) {
        None
        | Some(
            BrokenPipe | ConnectionAborted | ConnectionRefused | ConnectionReset | HostUnreachable | NotConnected
            | TimedOut,
        ) => Outcome::Failure(message),
        Some(_) => Outcome::Error(message),
    }
}

#[cfg(test)]
mod tests;
