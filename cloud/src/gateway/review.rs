//! Asks a cluster who holds a token, and whether a user has a right.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::anyhow;
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use holdfast_controller::listen::within;
use holdfast_formats::access::{
    ACCESS_REVIEWS, Attributes, Right, TOKEN_REVIEWS, User, is_allowed, token_holder, token_review,
};
use http::header::CONTENT_TYPE;
use http::{Request, StatusCode};
use serde_json::Value;

use super::cache::Cache;
use super::cluster::Cluster;
use super::limit::{Bucket, Limit, Meter};
use super::refusal::Refusal;
use super::user::{Known, known};

const BAD_TOKEN: Duration = Duration::from_secs(10);
const DENIED: Duration = Duration::from_secs(30);
const PATIENCE: Duration = Duration::from_secs(20);

#[derive(Default)]
pub struct Reviews {
    tokens: Cache<Option<Arc<Known>>>,
    rights: Cache<bool>,
    meter: Arc<Meter>,
}

/// The time left to a JWT. Only the review judges the token; this can but shorten the trust in that.
fn time_left(token: &str) -> Option<Duration> {
    let claims: Value = serde_json::from_slice(&BASE64_URL_SAFE_NO_PAD.decode(token.split('.').nth(1)?).ok()?).ok()?;
    let left = (claims["exp"].as_f64()? as i64).saturating_sub(jiff::Timestamp::now().as_second());
    Some(Duration::from_secs(left.max(0).unsigned_abs()))
}

impl Cluster {
    async fn review(&self, path: &str, review: &Value) -> Result<Value, Refusal> {
        let client = &self.config.spec.client_config;
        let bucket =
            Bucket { qps: f64::from(client.qps) / f64::from(client.qps_divisor.max(1)), burst: client.burst.into() };
        let limit = if client.qps == 0 { Limit::None } else { Limit::Rate(bucket) };
        self.reviews
            .meter
            .admit(&limit, Instant::now())
            .ok_or_else(|| Refusal::new(StatusCode::TOO_MANY_REQUESTS, "too many reviews"))?;
        let kind = review["kind"].as_str().unwrap_or_default();
        let body = review.to_string();
        let request = Request::post(path).header(CONTENT_TYPE, "application/json");
        let exchange = async {
            let head = request.body(())?.into_parts().0;
            let (mut response, _) = self.everyone.send_safe(head, &body, false).await.map_err(|it| anyhow!(it.why))?;
            let answer = response.body_mut().whole(1 << 20).await?;
            let answer = serde_json::from_slice::<Value>(&answer).ok().filter(|_| response.status().is_success());
            answer.ok_or_else(|| anyhow!("the API server answers {}", response.status()))
        };
        let failed = |why| Refusal {
            wait: Some(1),
            ..Refusal::new(StatusCode::SERVICE_UNAVAILABLE, format!("the gateway's {kind} has failed: {why}"))
        };
        within(PATIENCE, exchange).await.map_err(failed)
    }

    pub async fn holder_of(&self, token: &str, life: Duration) -> Result<Option<Arc<Known>>, Refusal> {
        let ask = || async {
            let review = self.review(TOKEN_REVIEWS, &token_review(token)).await?;
            Ok(match token_holder(&review).and_then(|it| known(it).ok()) {
                Some(known) => (Some(Arc::new(known)), time_left(token).unwrap_or(life).min(life)),
                None => (None, BAD_TOKEN),
            })
        };
        self.reviews.tokens.get(token.as_bytes(), ask).await
    }

    pub async fn authorize(&self, user: &User, right: Attributes<'_>, life: Duration) -> Result<(), Refusal> {
        let review = user.access_review(&Right::Resource(right));
        let ask = || async {
            let may = is_allowed(&self.review(ACCESS_REVIEWS, &review).await?);
            Ok((may, if may { life } else { DENIED }))
        };
        if self.reviews.rights.get(review.to_string().as_bytes(), ask).await? {
            return Ok(());
        }
        let Attributes { resource, name, group, .. } = right;
        let why = format!(
            "{resource} {name:?} is forbidden: User {:?} cannot impersonate resource {resource:?} in API group {group:?}",
            user.name
        );
        Err(Refusal::new(StatusCode::FORBIDDEN, why))
    }
}
