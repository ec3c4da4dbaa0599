//! One CertificateSigningRequest, from a new key to the stored certificate.

use std::collections::BTreeSet;
use std::path::Path;
use std::time::Duration;
use std::{fmt, fs, io};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use holdfast_apiserver::requests::settled;
use holdfast_apiserver::{Api, Error};
use holdfast_formats::{Invalid, renewal};
use holdfast_host::task::{Complaint, Retry, blocking};
use holdfast_sys::file::{At, if_present, make_folder, write_durably};
use jiff::Timestamp;
use rcgen::{CertificateParams, DistinguishedName, DnType, KeyPair};
use serde_json::json;
use tokio::time::timeout;

use super::pair::{Pair, Purpose};

const REQUESTS: &str = "/apis/certificates.k8s.io/v1/certificatesigningrequests";

pub enum Failure {
    /// The API server did not take the request.
    Api(Error),
    Local(Invalid),
    NotIssued(Invalid),
}

impl Failure {
    pub fn complain(&self, complaint: &mut Complaint, purpose: Purpose) {
        // The link has logged an outage.
        if !matches!(self, Self::Api(Error::Unreachable(_))) {
            complaint.raise(format!("cannot get a {} certificate: {self}", purpose.word()));
        }
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Api(error) => error.fmt(f),
            Self::Local(why) | Self::NotIssued(why) => why.fmt(f),
        }
    }
}

pub struct Request<'a> {
    pub purpose: Purpose,
    pub node: &'a str,
    /// The DNS names and addresses of a server.
    pub names: &'a BTreeSet<String>,
    pub folder: &'a Path,
    /// How long to wait for approval.
    pub patience: Duration,
}

/// The name by which the cluster knows a node's certificates.
pub fn user_name(node: &str) -> String {
    format!("system:node:{node}")
}

impl Request<'_> {
    pub async fn make(&self, api: &Api) -> Result<(), Failure> {
        let word = self.purpose.word();
        let (request, key) = self.sign().map_err(|error| Failure::Local(Invalid::of(error)))?;
        let (signer, usage) = match self.purpose {
            Purpose::Client => ("kubernetes.io/kube-apiserver-client-kubelet", "client auth"),
            Purpose::Server => ("kubernetes.io/kubelet-serving", "server auth"),
        };
        let object = json!({
            "metadata": {"generateName": "csr-"},
            "spec": {"request": BASE64_STANDARD.encode(request), "signerName": signer, "usages": ["digital signature", usage]},
        });
        let created = api.create(REQUESTS, &object).await.map_err(Failure::Api)?;
        let name = created["metadata"]["name"].as_str().unwrap_or_default();
        tracing::info!("waiting for the approval of {name}, the request for a {word} certificate");
        let not_issued = |why: Invalid| Failure::NotIssued(why.at(name));
        let selector = format!("metadata.name={name}");
        let issued = timeout(self.patience, settled(api, REQUESTS, &selector, renewal::outcome))
            .await
            .unwrap_or(Err("not approved in time".into()));
        let chain = BASE64_STANDARD.decode(issued.map_err(not_issued)?).unwrap_or_default();
        let life = Pair::parse(&chain, key.as_bytes()).map_err(not_issued)?.leaf.life();

        // The key is nowhere else, and asking again would not make room on the disk.
        let mut retry = Retry::uplink();
        let mut complaint = Complaint::default();
        loop {
            let purpose = self.purpose;
            let folder = self.folder.to_owned();
            let chain = chain.clone();
            let key = key.clone();
            let Err(why) = blocking(move || store(purpose, &folder, &chain, key.as_bytes())).await else { break };
            complaint.raise(format!("cannot store the new {word} certificate: {why}"));
            retry.pause().await;
        }
        tracing::info!("the new {word} certificate lasts until {}", life.not_after);
        Ok(())
    }

    /// The request and its new key, in PEM.
    fn sign(&self) -> Result<(String, String), rcgen::Error> {
        let mut params = CertificateParams::new(Vec::from_iter(self.names.iter().cloned()))?;
        params.distinguished_name = DistinguishedName::new();
        params.distinguished_name.push(DnType::OrganizationName, "system:nodes");
        params.distinguished_name.push(DnType::CommonName, user_name(self.node));
        let key = KeyPair::generate()?;
        Ok((params.serialize_request(&key)?.pem()?, key.serialize_pem()))
    }
}

/// Writes a certificate and its key to one file, and turns the link to it in one step.
pub fn store(purpose: Purpose, folder: &Path, chain: &[u8], key: &[u8]) -> io::Result<()> {
    let folder = std::path::absolute(folder).at(folder)?;
    let word = purpose.word();
    let file = folder.join(format!("kubelet-{word}-{}.pem", Timestamp::now().strftime("%Y-%m-%d-%H-%M-%S")));
    make_folder(&folder, 0o755)?;
    write_durably(&file, &[chain.trim_ascii(), b"\n", key.trim_ascii(), b"\n"].concat(), 0o600)?;
    let link = folder.join(format!("kubelet-{word}-updated.pem"));
    if_present(fs::remove_file(&link)).at(&link)?;
    std::os::unix::fs::symlink(&file, &link).and_then(|()| fs::rename(&link, purpose.current(&folder))).at(&link)?;
    fs::File::open(&folder).and_then(|folder| folder.sync_all()).at(&folder)
}
