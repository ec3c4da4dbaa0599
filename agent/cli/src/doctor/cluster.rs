//! The uplink, and what depends on the time: the clock and the certificates.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use holdfast_apiserver::{Api, Error};
use holdfast_core::host::findings::{self, Finding, failure, ok, warning};
use holdfast_core::release::Release;
use holdfast_core::settings::Settings;
use holdfast_formats::x509::{COMMON_NAME, Certificate};
use holdfast_host::http_client::fetch::{self, Peer};
use holdfast_host::http_client::url_host;
use holdfast_node::certificate::kubeconfig::Context;
use holdfast_node::certificate::pair::{Pair, Purpose, certificates, read_pem, self_signed_files};
use holdfast_store::disk::peek_one;
use http::{HeaderMap, StatusCode};
use jiff::Timestamp;
use tokio::time::timeout;

use super::PATIENCE;

const ENROL: &str =
    "write a kubeconfig with a new token to the path of --bootstrap-kubeconfig, or reset and join again";

/// What came of one request to the API server.
#[derive(Default)]
pub struct Contact {
    /// With the server's address. `None` where there is no kubeconfig to use.
    outcome: Option<(String, Result<(), Error>)>,
    time: Option<Timestamp>,
    release: Option<Release>,
}

/// The file whose certificate the agent shows in place of the kubeconfig's.
fn stored(settings: &Settings) -> Option<PathBuf> {
    Some(Purpose::Client.current(&settings.certificates.folder))
        .filter(|it| settings.certificates.rotate_client && it.exists())
}

impl Contact {
    pub async fn make(settings: &Settings) -> Self {
        let Some(api) = settings.kubeconfig.clone().map(|it| Api::new(it, Duration::ZERO)) else {
            return Self::default();
        };
        let Ok(((host, port), _)) = api.server().await else { return Self::default() };
        let server = format!("{}:{port}", url_host(&host));
        api.identify(stored(settings)).await;
        let asked = async { timeout(PATIENCE, api.get("/version")).await };
        // A wrong clock can keep a verified connection from being made. Nothing but this report relies on the answer.
        let hearsay = async {
            let url = format!("https://{server}/version").parse().ok()?;
            timeout(PATIENCE, fetch::get(url, &HeaderMap::new(), Peer::Stranger, 0)).await.ok()?.ok()?.date
        };
        let (answer, hearsay) = tokio::join!(asked, hearsay);
        let answer = answer
            .unwrap_or_else(|_| Err(Error::Unreachable(holdfast_host::http_client::Error::NoAnswer(PATIENCE).into())));
        Self {
            time: answer.is_ok().then(holdfast_store::clock::surely).or(hearsay),
            release: answer.as_ref().ok().and_then(Release::of_server),
            outcome: Some((server, answer.map(drop))),
        }
    }

    pub fn version(&self) -> Option<Finding> {
        let release = self.release?;
        let fine = || ok(&format!("the control plane is Kubernetes {release}, which is supported"));
        Some(release.skew().map_or_else(fine, |(problem, remedy)| warning(&problem, remedy)))
    }

    pub fn uplink(&self) -> Option<Finding> {
        Some(match self.outcome.as_ref()? {
            (server, Ok(())) => ok(&format!("the API server at {server} answers")),
            (server, Err(error)) if error.is(StatusCode::UNAUTHORIZED) => {
                failure(&format!("the API server at {server} refuses the node's credentials"), ENROL)
            }
            (_, Err(error)) if matches!(error.tls(), Some(rustls::Error::InvalidCertificate(_))) => warning(
                &error.to_string(),
                "check the clock, and the authority and the server's name in the kubeconfig",
            ),
            (_, Err(error)) => {
                warning(&error.to_string(), "check the cable, the route, DNS and any proxy; pods run on meanwhile")
            }
        })
    }

    pub fn clock(&self, settings: &Settings) -> Finding {
        let confirmed =
            peek_one(&holdfast_host::layout::own(&settings.root_dir), "clock").and_then(|it| it.as_str()?.parse().ok());
        let built =
            std::env::current_exe().and_then(|it| it.metadata()?.modified()).ok().and_then(|it| it.try_into().ok());
        let floors = [(confirmed, "the last time that the API server gave"), (built, "this program was built")];
        findings::clock(
            Timestamp::now(),
            self.time,
            floors.into_iter().filter_map(|(time, source)| Some((time?, source))).max(),
        )
    }

    pub fn certificates(&self, settings: &Settings) -> Vec<Finding> {
        let now = self.time.unwrap_or_else(Timestamp::now);
        let mut found = settings.kubeconfig.as_ref().map(|it| client(settings, it, now)).unwrap_or_default();
        found.extend(serving(settings, now));
        if let Some(file) = &settings.server.client_ca_file {
            let name = format!("the authority in {}", file.display());
            let remedy = "copy the cluster's current authority there";
            let all = read_pem(file)
                .and_then(|pem| certificates(&pem).map_err(|why| std::io::Error::other(why.at(file.display()))));
            match all.map(|all| all.iter().flat_map(|it| Certificate::parse(it)).max_by_key(|it| it.not_after)) {
                Ok(last) => found.extend(last.map(|it| findings::certificate(&name, it.life(), now, false, remedy))),
                Err(why) => found.push(failure(&why.to_string(), remedy)),
            }
        }
        let folder = &settings.certificates.folder;
        let keys = [Purpose::Client.current(folder), Purpose::Server.current(folder), self_signed_files(folder).1];
        let keys = keys.iter().chain(&settings.certificates.bootstrap_kubeconfig);
        for key in keys.filter(|it| it.metadata().is_ok_and(|it| it.permissions().mode() & 0o044 != 0)) {
            found.push(warning(&format!("others than root may read {}", key.display()), "run `chmod 600` on it"));
        }
        found
    }
}

fn client(settings: &Settings, kubeconfig: &Path, now: Timestamp) -> Vec<Finding> {
    if !kubeconfig.exists() {
        return vec![match settings.certificates.bootstrap_kubeconfig.as_ref().is_some_and(|it| it.exists()) {
            true => {
                warning("the node has a token, and no certificate yet", "start the agent, and see `kubectl get csr`")
            }
            false => failure(&format!("there is no {}", kubeconfig.display()), "run `holdfast join`"),
        }];
    }
    let named = Context::read(kubeconfig)
        .and_then(|it| it.certificate()?.map(|it| Pair::parse(&it.chain, &it.key)).transpose());
    let newer = stored(settings).and_then(|it| Pair::read(&it, &it).ok());
    let leaf = match named.map(|named| named.into_iter().chain(newer).map(|it| it.leaf).max_by_key(|it| it.not_after)) {
        Ok(Some(leaf)) => leaf,
        Ok(None) => return vec![ok("the node is known by something other than a certificate")],
        Err(why) => return vec![failure(&format!("the node's credentials cannot be used: {why}"), ENROL)],
    };
    let mut found = vec![findings::certificate(
        "the node's certificate",
        leaf.life(),
        now,
        settings.certificates.rotate_client,
        ENROL,
    )];
    let user = leaf.subject(COMMON_NAME).concat();
    let name = holdfast_node::host::name(settings).unwrap_or_default();
    if let Some(holder) = user.strip_prefix("system:node:").filter(|it| *it != name) {
        let fix = format!("give the agent --hostname-override={holder}, or reset and join again");
        found.push(failure(&format!("the certificate is for node {holder}, and this one is named {name}"), &fix));
    }
    found
}

fn serving(settings: &Settings, now: Timestamp) -> Option<Finding> {
    settings.server.https?;
    let folder = &settings.certificates.folder;
    let name = "the server's certificate";
    let signed = Purpose::Server.current(folder);
    let is_requested = settings.certificates.request_serving;
    let approve = "approve the node's request: `kubectl get csr`, then `kubectl certificate approve NAME`";
    let ((chain, key), is_renewed, remedy) = match &settings.server.tls_files {
        _ if is_requested && signed.exists() => ((signed.clone(), signed), true, approve),
        Some(files) => (files.clone(), false, "replace tlsCertFile and tlsPrivateKeyFile"),
        None if is_requested => {
            return Some(warning("the server has no certificate, so `kubectl logs` and `exec` fail", approve));
        }
        None if !self_signed_files(folder).0.exists() => return Some(ok("the server will sign its own certificate")),
        None => (
            self_signed_files(folder),
            false,
            "remove kubelet.crt and kubelet.key from --cert-dir, and restart the agent",
        ),
    };
    Some(match Pair::read(&chain, &key) {
        Ok(pair) => findings::certificate(name, pair.leaf.life(), now, is_renewed, remedy),
        Err(why) => failure(&why.to_string(), remedy),
    })
}
