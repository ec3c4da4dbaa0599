//! kubeadm's token discovery: from an address, a token and a hash to a cluster that can be trusted with the token.

use std::fs::File;
use std::io::Write;
use std::os::fd::AsRawFd;
use std::time::Duration;

use anyhow::{Context as _, anyhow, bail};
use base64::prelude::{BASE64_STANDARD, Engine};
use holdfast_apiserver::Api;
use holdfast_core::host::findings::WRONG_CLOCK;
use holdfast_core::host::token::{Token, pin_of};
use holdfast_formats::document;
use holdfast_formats::x509::Certificate;
use holdfast_host::http_client::fetch::{self, Peer};
use holdfast_node::certificate::pair::certificates;
use http::{HeaderMap, StatusCode};
use jiff::Timestamp;
use nix::sys::memfd::{MFdFlags, memfd_create};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep, timeout};

use super::Say;

const CLUSTER_INFO: &str = "/api/v1/namespaces/kube-public/configmaps/cluster-info";
const NEW_TOKEN: &str = "`kubeadm token create --print-join-command` on the control plane prints a new command";
const ATTEMPT: Duration = Duration::from_secs(30);

pub struct Invitation {
    /// A URL.
    pub endpoint: String,
    pub token: Token,
    pub pins: Vec<String>,
}

pub struct Cluster {
    pub server: String,
    /// In PEM.
    pub authorities: Vec<u8>,
}

/// A client whose kubeconfig is in memory, so that a join that fails leaves no token on the disk.
pub struct Session {
    pub api: Api,
    _kubeconfig: File,
}

impl Cluster {
    pub fn kubeconfig(&self, token: Option<&Token>) -> String {
        let cluster =
            json!({"server": self.server, "certificate-authority-data": BASE64_STANDARD.encode(&self.authorities)});
        let user = token.map_or(json!({}), |it| json!({"token": it.bearer()}));
        let file = json!({
            "apiVersion": "v1", "kind": "Config", "current-context": "bootstrap",
            "clusters": [{"name": "kubernetes", "cluster": cluster}],
            "users": [{"name": "bootstrap", "user": user}],
            "contexts": [{"name": "bootstrap", "context": {"cluster": "kubernetes", "user": "bootstrap"}}],
        });
        format!("{file:#}\n")
    }

    pub fn session(&self, token: Option<&Token>) -> anyhow::Result<Session> {
        let mut file = File::from(memfd_create("kubeconfig", MFdFlags::MFD_CLOEXEC)?);
        file.write_all(self.kubeconfig(token).as_bytes())?;
        let api = Api::new(format!("/proc/self/fd/{}", file.as_raw_fd()).into(), Duration::ZERO);
        Ok(Session { api, _kubeconfig: file })
    }
}

enum Failure {
    /// It may pass: the link may come up, and the cluster signs for a new token a moment after it is made.
    Temporary(String),
    Permanent(String),
}

/// What the endpoint says while nothing is known of it, and its idea of the time.
async fn hearsay(Invitation { endpoint, token, .. }: &Invitation) -> Result<(String, Option<Timestamp>), Failure> {
    let url = format!("{endpoint}{CLUSTER_INFO}").parse().map_err(|_| Failure::Permanent("not a URL".into()))?;
    let page = timeout(ATTEMPT, fetch::get(url, &HeaderMap::new(), Peer::Stranger, document::MAX_BYTES)).await;
    let page = page.unwrap_or_else(|_| Err(holdfast_host::http_client::Error::NoAnswer(ATTEMPT)));
    let page = page.map_err(|why| Failure::Temporary(format!("cannot reach {endpoint}: {why}")))?;
    if page.status != StatusCode::OK {
        let why = format!("{endpoint} answers {} when asked for kube-public/cluster-info", page.status);
        return Err(match page.status.as_u16() {
            429 | 500.. => Failure::Temporary(why),
            _ => Failure::Permanent(format!(
                "{why}; joining needs a cluster that shows this ConfigMap to anonymous callers, as kubeadm's do"
            )),
        });
    }
    let info: Value = serde_json::from_slice(&page.body).unwrap_or_default();
    let Some(content) = info["data"]["kubeconfig"].as_str() else {
        return Err(Failure::Permanent(format!("{endpoint} gave no cluster-info; is it the API server?")));
    };
    match info["data"][format!("jws-kubeconfig-{}", token.id)].as_str() {
        Some(signature) if token.has_signed(content, signature) => Ok((content.into(), page.date)),
        Some(_) => Err(Failure::Permanent(format!(
            "the token is wrong: the cluster knows the id {}, but its signature does not fit the part after the dot\n\
             {NEW_TOKEN}",
            token.id
        ))),
        None => Err(Failure::Temporary(format!(
            "the cluster knows no token with the id {}: it is mistyped, or has expired\n{NEW_TOKEN}",
            token.id
        ))),
    }
}

fn cluster_in(content: &str) -> Option<Cluster> {
    let documents = document::read(content.as_bytes()).ok()?;
    let cluster = &documents.first()?["clusters"][0]["cluster"];
    let authorities = holdfast_formats::base64::decode(cluster["certificate-authority-data"].as_str()?).ok()?;
    Some(Cluster { server: cluster["server"].as_str().filter(|it| it.starts_with("https://"))?.into(), authorities })
}

fn is_out_of_date(error: &holdfast_apiserver::Error) -> bool {
    use rustls::CertificateError::{Expired, ExpiredContext};
    matches!(error.tls(), Some(rustls::Error::InvalidCertificate(Expired | ExpiredContext { .. })))
}

/// Only the authorities that a hash names, in PEM. Anyone who has the token could have added the others.
fn pinned(authorities: &[u8], pins: &[String]) -> anyhow::Result<Vec<u8>> {
    let mut pem = String::new();
    let mut shown = Vec::new();
    for der in certificates(authorities).map_err(|why| anyhow!("the authority in cluster-info: {why}"))? {
        let pin = pin_of(&Certificate::parse(&der)?.public_key);
        if pins.contains(&pin) {
            pem +=
                &format!("-----BEGIN CERTIFICATE-----\n{}\n-----END CERTIFICATE-----\n", BASE64_STANDARD.encode(der));
        }
        shown.push(pin);
    }
    match pem.is_empty() {
        false => Ok(pem.into()),
        true => Err(anyhow!(
            "the CA hash is wrong, or this is another cluster: its authority has {}\n\
             do not copy that hash from here; {NEW_TOKEN}",
            shown.join(" and ")
        )),
    }
}

/// The token is sent nowhere, and only checks a signature.
pub async fn discover(invitation: &Invitation, patience: Duration, say: Say<'_>) -> anyhow::Result<Cluster> {
    let began = Instant::now();
    let mut told = String::new();
    let (content, date) = loop {
        match hearsay(invitation).await {
            Ok(heard) => break heard,
            Err(Failure::Temporary(why)) if began.elapsed() < patience => {
                if told != why {
                    say(&format!("Trying for up to {patience:?}: {}", why.lines().next().unwrap_or_default()));
                }
                told = why;
                sleep(Duration::from_secs(1)).await;
            }
            Err(Failure::Temporary(why) | Failure::Permanent(why)) => bail!(why),
        }
    };
    let cluster = cluster_in(&content).context("cluster-info names no HTTPS server with an authority")?;
    let endpoint = &invitation.endpoint;
    let proven = Cluster { server: endpoint.clone(), authorities: pinned(&cluster.authorities, &invitation.pins)? };
    let now = Timestamp::now();
    let wrong_clock = date
        .filter(|date| now.duration_since(*date).unsigned_abs() > WRONG_CLOCK)
        .map(|date| format!("this host's clock says {now:.0}, and the API server's {date}"));
    let info = proven.session(None)?.api.get(CLUSTER_INFO).await.map_err(|error| match &wrong_clock {
        Some(clocks) if is_out_of_date(&error) => {
            anyhow!("the clock is wrong: {clocks}, so the server's certificate looks expired\nset it, and join again")
        }
        _ => anyhow!("cannot confirm that {endpoint} is the cluster that the hash names: {error}"),
    })?;
    if info["data"]["kubeconfig"] != *content {
        bail!("cluster-info was not the same over a verified connection, so it may have been forged");
    }
    if let Some(clocks) = wrong_clock {
        say(&format!("Warning: {clocks}. The agent copes, but images cannot be pulled over TLS until it is set."));
    }
    Ok(cluster)
}

#[cfg(test)]
mod tests {
    use rcgen::PublicKeyData;

    use super::*;

    #[test]
    fn an_authority_that_rides_along_with_the_pinned_one_is_not_trusted() {
        let [ours, theirs] = [(); 2].map(|()| rcgen::generate_simple_self_signed([]).unwrap());
        let both = theirs.cert.pem() + &ours.cert.pem();
        let pin = pin_of(&ours.signing_key.subject_public_key_info());
        let trusted = pinned(both.as_bytes(), std::slice::from_ref(&pin)).unwrap();
        assert_eq!(certificates(&trusted).unwrap(), [ours.cert.der().clone()]);
        assert!(pinned(theirs.cert.pem().as_bytes(), &[pin]).unwrap_err().to_string().contains("hash is wrong"));
    }
}
