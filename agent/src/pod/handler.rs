//! The actions behind probes and lifecycle hooks.

use std::time::Duration;

use holdfast_core::model::{Container, ContainerId, Hook, HttpGet, Probe, Scheme, Strings};
use holdfast_core::pod::{env, probe};
use holdfast_proto::health::health_check_response::ServingStatus;
use holdfast_proto::health::{HealthCheckRequest, health_client::HealthClient};
use http::HeaderValue;
use http::header::{ACCEPT, USER_AGENT};
use tokio::net::TcpStream;

use crate::net::fetch::{self, Peer};
use crate::net::{escape_but, explain, url_host};
use crate::runtime::Runtime;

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

pub enum Outcome {
    Success,
    Failure(String),
    /// The probe could not be made, which says nothing about the container.
    Error(String),
}

impl Target<'_> {
    pub async fn probe(&self, probe: &Probe) -> Outcome {
        let limit = probe::timeout(probe);
        if let Some(exec) = &probe.exec {
            // Only variables with a literal value are expanded, as for the kubelet.
            let literal: Strings = self.container.env.iter().map(|it| (it.name.clone(), it.value.clone())).collect();
            let mut room = env::MAX_BYTES;
            return match exec.command.iter().map(|word| env::expand(word, &literal, &mut room)).collect() {
                Ok(command) => self.exec(command, Some(limit)).await,
                Err(why) => Outcome::Error(why),
            };
        }
        match tokio::time::timeout(limit, self.over_network(probe)).await {
            Ok(Ok(Ok(()))) => Outcome::Success,
            Ok(Ok(Err(why))) => Outcome::Failure(why),
            Ok(Err(why)) => Outcome::Error(why),
            Err(_) => Outcome::Failure(format!("no answer within {limit:?}")),
        }
    }

    /// The caller sets the time limit.
    pub async fn hook(&self, hook: &Hook) -> Result<(), String> {
        if let Some(sleep) = &hook.sleep {
            tokio::time::sleep(Duration::from_secs(sleep.seconds.into())).await;
        }
        if let Some(get) = &hook.http_get {
            // Any answer counts: the hook has been delivered.
            self.http(get, HOOK_AGENT).await??;
        }
        match &hook.exec {
            Some(exec) => match self.exec(exec.command.clone(), None).await {
                Outcome::Success => Ok(()),
                Outcome::Failure(why) | Outcome::Error(why) => Err(why),
            },
            None => Ok(()),
        }
    }

    async fn exec(&self, command: Vec<String>, limit: Option<Duration>) -> Outcome {
        match self.runtime.exec(self.id, command, limit).await {
            Ok(Some(done)) if done.exit_code == 0 => Outcome::Success,
            Ok(Some(done)) => {
                let output: Vec<u8> = done.stdout.into_iter().chain(done.stderr).take(MAX_OUTPUT).collect();
                Outcome::Failure(format!(
                    "command exited with {}: {}",
                    done.exit_code,
                    String::from_utf8_lossy(&output)
                ))
            }
            Ok(None) => Outcome::Failure(format!("command timed out after {:?}", limit.unwrap_or_default())),
            Err(why) => Outcome::Error(why),
        }
    }

    fn host<'a>(&'a self, named: &'a str) -> Result<&'a str, String> {
        if named.is_empty() {
            self.pod_ip.map(String::as_str).ok_or("the pod has no address".into())
        } else {
            Ok(named)
        }
    }

    /// The outer error is a probe that cannot be made; the inner one is a failure.
    async fn over_network(&self, probe: &Probe) -> Result<Result<(), String>, String> {
        if let Some(get) = &probe.http_get {
            let judge = |status: u16| {
                if (200..400).contains(&status) {
                    Ok(())
                } else {
                    Err(format!("HTTP probe failed with statuscode: {status}"))
                }
            };
            return Ok(self.http(get, PROBE_AGENT).await?.and_then(judge));
        }
        if let Some(tcp) = &probe.tcp_socket {
            let (host, port) = (self.host(&tcp.host)?, self.container.port_number(&tcp.port)?);
            return Ok(TcpStream::connect((host, port))
                .await
                .map(drop)
                .map_err(|error| format!("dial {}:{port}: {error}", url_host(host))));
        }
        let grpc = probe.grpc.as_ref().ok_or("the probe has no action")?;
        let endpoint =
            tonic::transport::Endpoint::from_shared(format!("http://{}:{}", url_host(self.host("")?), grpc.port));
        let endpoint = endpoint.and_then(|it| it.user_agent(PROBE_AGENT)).map_err(|error| explain(&error))?;
        let answer = HealthClient::new(endpoint.connect_lazy())
            .check(HealthCheckRequest { service: grpc.service.clone() })
            .await;
        Ok(match answer.map(|it| it.into_inner().status()) {
            Ok(ServingStatus::Serving) => Ok(()),
            Ok(status) => Err(format!("service unhealthy (responded with {:?})", status.as_str_name())),
            Err(status) => Err(format!("health check failed: {}", crate::grpc::cause(&status))),
        })
    }

    async fn http(&self, get: &HttpGet, agent: &'static str) -> Result<Result<u16, String>, String> {
        let scheme = if get.scheme == Scheme::Https { "https" } else { "http" };
        let path = escape_but(get.path.strip_prefix('/').unwrap_or(&get.path), "/?&=%:@+,;!$'()*");
        let url =
            format!("{scheme}://{}:{}/{path}", url_host(self.host(&get.host)?), self.container.port_number(&get.port)?);
        let mut headers = fetch::headers(
            get.http_headers.iter().map(|it| (it.name.as_str(), it.value.as_str())).collect::<Vec<_>>(),
        )?;
        // An empty value takes the default away.
        for (name, default) in [(USER_AGENT, agent), (ACCEPT, "*/*")] {
            if headers.entry(&name).or_insert(HeaderValue::from_static(default)).is_empty() {
                headers.remove(name);
            }
        }
        let page =
            fetch::get(url.parse().map_err(|error| format!("{url:?}: {error}"))?, &headers, Peer::Pod, MAX_OUTPUT)
                .await;
        Ok(page.map(|page| page.status.as_u16()).map_err(|why| format!("Get {url:?}: {why}")))
    }
}
