//! The gateway's own answers, in the API server's form.

use holdfast_proxy::Body;
use http::header::{CONTENT_TYPE, RETRY_AFTER};
use http::{HeaderValue, Response, StatusCode};
use serde_json::json;

#[derive(Clone, Debug)]
pub struct Refusal {
    pub status: StatusCode,
    pub why: String,
    /// The seconds for `Retry-After`.
    pub wait: Option<u16>,
}

impl Refusal {
    pub fn new(status: StatusCode, why: impl ToString) -> Self {
        let wait = match status {
            StatusCode::TOO_MANY_REQUESTS => Some(1),
            StatusCode::SERVICE_UNAVAILABLE => Some(60),
            _ => None,
        };
        Self { status, why: why.to_string(), wait }
    }

    pub fn response(self) -> Response<Body> {
        let reason = match self.status {
            StatusCode::INTERNAL_SERVER_ERROR | StatusCode::BAD_GATEWAY => "InternalError".into(),
            other => other.canonical_reason().unwrap_or_default().replace(' ', ""),
        };
        let status = json!({
            "kind": "Status", "apiVersion": "v1", "metadata": {}, "status": "Failure",
            "code": self.status.as_u16(), "reason": reason, "message": self.why, "details": {"retryAfterSeconds": self.wait},
        });
        let mut response = Response::new(Body::of(status.to_string()));
        *response.status_mut() = self.status;
        response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        response.headers_mut().extend(self.wait.map(|it| (RETRY_AFTER, it.into())));
        response
    }
}
