//! Who is calling: by certificate, by token, or nobody, and then whom they impersonate.

use std::net::IpAddr;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use holdfast_controller::part::lock;
use holdfast_formats::access::{TOKEN_PROTOCOL, User};
use holdfast_formats::{Invalid, access, invalid};
use holdfast_proxy::front::Seat;
use http::header::{AUTHORIZATION, SEC_WEBSOCKET_PROTOCOL};
use http::request::Parts;
use http::{HeaderMap, StatusCode};
use rustls::pki_types::{CertificateDer, UnixTime};

use super::Gateway;
use super::cluster::Cluster;
use super::config::Config;
use super::refusal::Refusal;
use super::server::Anonymous;
use super::user::{Known, asked_in, is_credential, known, rights, with_account_groups};

/// A connection's certificate is judged again after this long, or when its cluster changes.
const TRUST: Duration = Duration::from_secs(60);

/// One connection.
pub struct Caller {
    pub address: IpAddr,
    pub server_name: Option<String>,
    pub chain: Vec<CertificateDer<'static>>,
    pub seat: Seat,
    pub judged: Mutex<Option<Judged>>,
}

pub struct Judged {
    by: Weak<Config>,
    until: Instant,
    holder: Result<Arc<Known>, Invalid>,
}

fn holder(chain: &[CertificateDer<'_>], config: &Config) -> Result<(Known, Duration), Invalid> {
    let (verifier, (leaf, rest)) =
        config.verifier.as_ref().zip(chain.split_first()).ok_or("this cluster has no clientCAData")?;
    verifier.verify_client_cert(leaf, rest, UnixTime::now()).map_err(Invalid::of)?;
    let (user, life) = User::of_certificate(leaf)?.ok_or("the certificate names nobody")?;
    Ok((known(user)?, life.left(jiff::Timestamp::now())))
}

/// Takes any token out of the WebSocket's protocols.
fn take_token(headers: &mut HeaderMap) -> Option<String> {
    let bearer = headers.get(AUTHORIZATION).and_then(|it| access::bearer(it.to_str().ok()?)).map(String::from);
    let lists = Vec::from_iter(
        headers.get_all(SEC_WEBSOCKET_PROTOCOL).iter().map(|it| String::from_utf8_lossy(it.as_bytes()).into_owned()),
    );
    let (tokens, others): (Vec<_>, Vec<_>) =
        lists.iter().flat_map(|it| it.split(',')).map(str::trim).partition(|it| it.starts_with(TOKEN_PROTOCOL));
    let Some(token) = tokens.first() else { return bearer };
    headers.remove(SEC_WEBSOCKET_PROTOCOL);
    headers.extend(others.join(",").parse().map(|it| (SEC_WEBSOCKET_PROTOCOL, it)));
    let decoded = BASE64_URL_SAFE_NO_PAD.decode(&token[TOKEN_PROTOCOL.len()..]).unwrap_or_default();
    bearer.or(Some(String::from_utf8_lossy(&decoded).into()))
}

impl Caller {
    /// The handshake has only seen that the caller holds the key. Each cluster judges the certificate for itself.
    fn certified(&self, config: &Arc<Config>) -> Result<Arc<Known>, Invalid> {
        let mut judged = lock(&self.judged);
        judged.take_if(|it| it.by.as_ptr() != Arc::as_ptr(config) || it.until <= Instant::now());
        let judge = || {
            let outcome = holder(&self.chain, config);
            let until = Instant::now() + outcome.as_ref().map_or(Duration::from_secs(1), |it| it.1.min(TRUST));
            Judged { by: Arc::downgrade(config), until, holder: outcome.map(|it| Arc::new(it.0)) }
        };
        judged.get_or_insert_with(judge).holder.clone()
    }

    async fn authenticate(
        &self,
        gateway: &Gateway,
        cluster: &Cluster,
        token: Option<String>,
    ) -> Result<Arc<Known>, Refusal> {
        let outcome = match ((!self.chain.is_empty()).then(|| self.certified(&cluster.config)), token) {
            (Some(Ok(known)), _) => Ok(known),
            (_, Some(token)) => {
                cluster.holder_of(&token, gateway.token_life).await?.ok_or_else(|| "the token is not accepted".into())
            }
            (Some(Err(why)), None) => Err(invalid!("the certificate is not accepted: {why}")),
            (None, None) if gateway.takes_anonymous => known(User::anonymous()).map(Arc::new),
            (None, None) => Err("the request has no credentials".into()),
        };
        outcome.map_err(|why| Refusal::new(StatusCode::UNAUTHORIZED, format!("Unauthorized: {why}")))
    }

    /// Returns whom the request runs as, and their impersonator if any. The headers are left naming only the first.
    pub async fn identify(
        &self,
        gateway: &Gateway,
        cluster: &Cluster,
        head: &mut Parts,
    ) -> Result<(Arc<Known>, Option<Arc<Known>>), Refusal> {
        let headers = &mut head.headers;
        let bad = |why| Refusal::new(StatusCode::BAD_REQUEST, why);
        let token = take_token(headers);
        let is_anonymous = token.is_none() && self.chain.is_empty() && cluster.config.has_credentials();
        let own = self.authenticate(gateway, cluster, token).await?;
        let (known, by) = match asked_in(headers).map_err(|why| bad(why.to_owned()))? {
            Some(other) => {
                for right in rights(&other) {
                    Box::pin(cluster.authorize(&own.user, right, gateway.token_life)).await?;
                }
                (Arc::new(known(with_account_groups(other)).map_err(bad)?), Some(own))
            }
            None => (own, None),
        };
        for name in Vec::from_iter(headers.keys().filter(|it| is_credential(it)).cloned()) {
            headers.remove(name);
        }
        if is_anonymous {
            head.extensions.insert(Anonymous);
        }
        for (name, value) in known.headers.iter().filter(|_| !is_anonymous || by.is_some()) {
            headers.try_append(name, value.clone()).map_err(|error| bad(error.to_string().into()))?;
        }
        Ok((known, by))
    }
}
