//! The webhooks' certificates. The replicas share an authority in a Secret, and each signs its own certificate with it,
//! for the names in the webhooks' configuration.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context as _, anyhow};
use holdfast_controller::monitor::Unready;
use holdfast_controller::part::{Complaints, Part, lock};
use holdfast_formats::x509::Certificate;
use holdfast_http::pem::certificates;
use holdfast_http::tls::Identity;
use holdfast_kube::{Patch, items, metadata};
use jiff::Timestamp;
use k8s_openapi::ByteString;
use k8s_openapi::api::admissionregistration::v1::{MutatingWebhook, MutatingWebhookConfiguration};
use k8s_openapi::api::core::v1::Secret;
use rcgen::{CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair, PublicKeyData};
use rustls::pki_types::PrivateKeyDer;
use serde_json::json;
use tokio_rustls::TlsAcceptor;

use super::NAME;

const PERIOD: Duration = Duration::from_secs(10);
const DAY: Duration = Duration::from_secs(24 * 3600);

pub async fn maintain(part: &Part, acceptor: &Mutex<Result<TlsAcceptor, Unready>>) -> Infallible {
    let mut complaints = Complaints::default();
    loop {
        let outcome = Box::pin(renew(part))
            .await
            .map_err(|why| Unready::of(format!("cannot set up the webhooks' certificates: {why}")));
        complaints.set(outcome.as_ref().err().map(Unready::to_string));
        let pause = if outcome.is_ok() { PERIOD } else { PERIOD / 5 };
        if outcome.is_ok() || lock(acceptor).is_err() {
            *lock(acceptor) = outcome;
        }
        tokio::time::sleep(pause).await;
    }
}

fn params(names: Vec<String>, common_name: &str, life: Duration) -> Result<CertificateParams, rcgen::Error> {
    let now = rcgen::date_time_ymd(1970, 1, 1) + Duration::from_secs(Timestamp::now().as_second().unsigned_abs());
    let mut params = CertificateParams::new(names)?;
    params.distinguished_name.push(DnType::CommonName, common_name);
    (params.not_before, params.not_after) = (now - DAY, now + life);
    Ok(params)
}

fn authority_params() -> Result<CertificateParams, rcgen::Error> {
    let mut params = params(Vec::new(), NAME, 3650 * DAY)?;
    params.is_ca = IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
    Ok(params)
}

/// The Secret's certificate and key, if they fit and have a year left.
fn authority_in(secret: &Secret) -> Option<(ByteString, KeyPair)> {
    let files = secret.data.as_ref()?;
    let pem = files.get("ca.crt")?;
    let certificate = Certificate::parse(certificates(&pem.0).ok()?.first()?).ok()?;
    let key = KeyPair::from_pem(str::from_utf8(&files.get("ca.key")?.0).ok()?).ok()?;
    let is_good = key.subject_public_key_info() == certificate.public_key;
    (is_good && certificate.life().left(Timestamp::now()) > 365 * DAY).then(|| (pem.clone(), key))
}

fn names(webhooks: &[MutatingWebhook]) -> Vec<String> {
    let name = |it: &MutatingWebhook| match (&it.client_config.service, &it.client_config.url) {
        (Some(service), _) => Some(format!("{}.{}.svc", service.name, service.namespace)),
        (None, url) => Some(url.as_ref()?.parse::<http::Uri>().ok()?.host()?.trim_matches(['[', ']']).to_owned()),
    };
    BTreeSet::from_iter(webhooks.iter().filter_map(name)).into_iter().collect()
}

/// The one in the Secret, which is made anew where it will not do.
async fn authority(part: &Part) -> anyhow::Result<(ByteString, KeyPair)> {
    let seen = part.api.get(&part.namespace, NAME).await?;
    if let Some(good) = seen.as_ref().and_then(authority_in) {
        return Ok(good);
    }
    let key = KeyPair::generate()?;
    let files = [("ca.crt", authority_params()?.self_signed(&key)?.pem()), ("ca.key", key.serialize_pem())];
    let data = Some(files.map(|(name, pem)| (name.into(), ByteString(pem.into()))).into());
    let made = Secret { metadata: metadata(&part.namespace, NAME), data, ..Secret::default() };
    let written = match seen {
        Some(seen) => part.api.patch(&seen, "", Patch::Merge(json!(made))).await?,
        None => part.api.create(&made).await?,
    };
    tracing::info!("made an authority for the webhooks");
    authority_in(&written).context("the Secret was changed as it was written")
}

/// Mends the Secret and the configuration, and signs a certificate. One that lasts a month rides out any outage.
async fn renew(part: &Part) -> anyhow::Result<TlsAcceptor> {
    let (bundle, issuer_key) = authority(part).await?;
    let configuration = part.api.get::<MutatingWebhookConfiguration>("", NAME).await?;
    let configuration = configuration.ok_or_else(|| anyhow!("there is no MutatingWebhookConfiguration {NAME}"))?;
    let webhooks = items(&configuration.webhooks);
    if webhooks.iter().any(|it| it.client_config.ca_bundle.as_ref() != Some(&bundle)) {
        let each = webhooks.iter().map(|it| json!({"name": it.name, "clientConfig": {"caBundle": bundle}}));
        part.api.patch(&configuration, "", Patch::Strategic(json!({"webhooks": Vec::from_iter(each)}))).await?;
    }
    let sign = || {
        let mut params = params(names(webhooks), "webhooks", 30 * DAY)?;
        let key = KeyPair::generate()?;
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        let certificate = params.signed_by(&key, &Issuer::new(authority_params()?, issuer_key))?;
        Ok::<_, rcgen::Error>((certificate.der().clone(), key.serialize_der()))
    };
    let (certificate, key) = sign()?;
    Ok(Arc::new(Identity::new(vec![certificate], PrivateKeyDer::Pkcs8(key.into()))?.server(None)?).into())
}
