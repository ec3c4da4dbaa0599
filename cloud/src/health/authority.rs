//! The webhooks' certificates. The replicas share an authority in a Secret, and each signs its own certificate with it,
//! for the names in the webhooks' configuration.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context as _, anyhow};
use base64::prelude::{BASE64_STANDARD, Engine};
use holdfast_controller::api::{Kind, items, text};
use holdfast_controller::monitor::Unready;
use holdfast_controller::part::{Complaints, Part, lock};
use holdfast_formats::x509::Certificate;
use holdfast_http::pem::certificates;
use holdfast_http::tls::Identity;
use jiff::Timestamp;
use rcgen::{CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair, PublicKeyData};
use rustls::pki_types::PrivateKeyDer;
use serde_json::{Value, json};
use tokio_rustls::TlsAcceptor;

use super::NAME;

const SECRET: Kind = Kind::new("v1", "Secret", "secrets");
const WEBHOOKS: Kind =
    Kind::new("admissionregistration.k8s.io/v1", "MutatingWebhookConfiguration", "mutatingwebhookconfigurations");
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

/// The Secret's key, if it fits its certificate and that has a year left.
fn key_in(secret: &Value) -> Option<KeyPair> {
    let file = |name| String::from_utf8(BASE64_STANDARD.decode(text(&secret["data"][name])).ok()?).ok();
    let certificate = Certificate::parse(certificates(file("ca.crt")?.as_bytes()).ok()?.first()?).ok()?;
    let key = KeyPair::from_pem(&file("ca.key")?).ok()?;
    let is_good = key.subject_public_key_info() == certificate.public_key;
    (is_good && certificate.life().left(Timestamp::now()) > 365 * DAY).then_some(key)
}

fn names(webhooks: &Value) -> Vec<String> {
    let name = |it: &Value| match (&it["clientConfig"]["service"], &it["clientConfig"]["url"]) {
        (Value::Null, url) => Some(text(url).parse::<http::Uri>().ok()?.host()?.trim_matches(['[', ']']).to_owned()),
        (service, _) => Some(format!("{}.{}.svc", text(&service["name"]), text(&service["namespace"]))),
    };
    BTreeSet::from_iter(items(webhooks).iter().filter_map(name)).into_iter().collect()
}

/// Mends the Secret and the configuration, and signs a certificate. One that lasts a month rides out any outage.
async fn renew(part: &Part) -> anyhow::Result<TlsAcceptor> {
    let api = &part.api;
    let _said = |error: holdfast_controller::api::Error| error.why;
    let mut secret = api.get(&SECRET.path(&part.namespace, NAME)).await?.unwrap_or_default();
    if key_in(&secret).is_none() {
        let make = || {
            KeyPair::generate().and_then(|key| Ok([authority_params()?.self_signed(&key)?.pem(), key.serialize_pem()]))
        };
        let [certificate, key] = make()?.map(|it| BASE64_STANDARD.encode(it));
        let made = json!({"metadata": {"name": NAME, "namespace": part.namespace}, "data": {"ca.crt": certificate, "ca.key": key}});
        let written =
            if secret.is_null() { api.create(SECRET, made).await } else { api.patch(SECRET, &secret, "", made).await };
        secret = written?;
        tracing::info!("made an authority for the webhooks");
    }
    let configuration = api.get(&WEBHOOKS.path("", NAME)).await?;
    let configuration = configuration.ok_or_else(|| anyhow!("there is no {} {NAME}", WEBHOOKS.name))?;
    let mut webhooks = configuration["webhooks"].clone();
    for webhook in webhooks.as_array_mut().into_iter().flatten() {
        webhook["clientConfig"]["caBundle"] = secret["data"]["ca.crt"].clone();
    }
    if webhooks != configuration["webhooks"] {
        api.patch(WEBHOOKS, &configuration, "", json!({"webhooks": webhooks})).await?;
    }
    let issuer_key = key_in(&secret).context("the Secret was changed as it was written")?;
    let sign = || {
        let mut params = params(names(&webhooks), "webhooks", 30 * DAY)?;
        let key = KeyPair::generate()?;
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        let certificate = params.signed_by(&key, &Issuer::new(authority_params()?, issuer_key))?;
        Ok::<_, rcgen::Error>((certificate.der().clone(), key.serialize_der()))
    };
    let (certificate, key) = sign()?;
    Ok(Arc::new(Identity::new(vec![certificate], PrivateKeyDer::Pkcs8(key.into()))?.server(None)?).into())
}
