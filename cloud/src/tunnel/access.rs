//! Who a certificate's holder is, and what the cluster lets a caller reach.

use holdfast_formats::access::{self, ACCESS_REVIEWS, Attributes, User};
use holdfast_formats::{Invalid, invalid};
use holdfast_http::tunnel::Refusal;
use holdfast_kube::Api;
use http::StatusCode;
use jiff::Timestamp;
use rustls::ServerConnection;
use serde_json::Value;

const DIRECT: &str = "/tunnel/direct";

#[derive(Clone)]
pub enum Caller {
    /// It could open the unix socket.
    Local,
    User(User),
}

/// An empty name stands for all.
pub enum Right<'a> {
    Node(&'a str),
    Pod { namespace: &'a str, name: &'a str },
    Direct,
}

/// The holder of a certificate that the handshake has verified, and when that runs out.
pub fn holder(connection: &ServerConnection) -> Result<(User, Timestamp), Invalid> {
    let leaf = connection.peer_certificates().and_then(<[_]>::first).ok_or("no certificate")?;
    let (user, life) = User::of_certificate(leaf)?.ok_or("the certificate names nobody")?;
    Ok((user.authenticated(), life.not_after))
}

/// Whether a user may hold the tunnel of the node that it says it is.
pub fn may_be(user: &User, node: &str) -> Result<(), Invalid> {
    match user.name.strip_prefix("system:node:").filter(|_| user.groups.iter().any(|it| it == "system:nodes")) {
        Some(own) if own == node => Ok(()),
        Some(own) => Err(invalid!("the certificate is that of node {own:?}, and not of {node:?}")),
        None => Err(invalid!("the certificate is that of {:?}, which is no node", user.name)),
    }
}

impl Right<'_> {
    /// The review of whether a user has it, and the right in words.
    fn review(&self, user: &User) -> (Value, String) {
        let (resource, namespace, name) = match *self {
            Self::Node(name) => ("nodes", "", name),
            Self::Pod { namespace, name } => ("pods", namespace, name),
            Self::Direct => {
                return (user.access_review(&access::Right::Path { verb: "create", path: DIRECT }), DIRECT.into());
            }
        };
        let attributes =
            Attributes { verb: "create", resource, subresource: "tunnel", namespace, name, ..Attributes::default() };
        let which = if name.is_empty() { "every pod".into() } else { format!("{namespace}/{name}") };
        let words = format!("{resource}/tunnel of {}", which.trim_start_matches('/'));
        (user.access_review(&access::Right::Resource(attributes)), words)
    }
}

impl Caller {
    pub async fn needs(&self, api: &Api, right: Right<'_>) -> Result<(), Refusal> {
        let Self::User(user) = self else { return Ok(()) };
        let (review, words) = right.review(user);
        match api.review(ACCESS_REVIEWS, review).await {
            Ok(answer) if access::is_allowed(&answer) => Ok(()),
            Ok(_) => Err(Refusal::new(StatusCode::FORBIDDEN, format!("{} may not create {words}", user.name))),
            Err(error) => {
                Err(Refusal::new(StatusCode::SERVICE_UNAVAILABLE, format!("cannot check the right: {error}")))
            }
        }
    }
}
