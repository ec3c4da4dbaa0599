//! Who a certificate's holder is, and what the cluster lets a caller reach.

use holdfast_controller::api::{Api, Kind};
use holdfast_formats::x509::{COMMON_NAME, Certificate, ORGANIZATION};
use holdfast_formats::{Invalid, invalid};
use holdfast_http::tunnel::Refusal;
use http::StatusCode;
use jiff::Timestamp;
use rustls::ServerConnection;
use serde_json::{Value, json};

const REVIEW: Kind = Kind::new("authorization.k8s.io/v1", "SubjectAccessReview", "subjectaccessreviews");
const DIRECT: &str = "/tunnel/direct";

#[derive(Clone, Debug)]
pub struct User {
    pub name: String,
    groups: Vec<String>,
    pub until: Timestamp,
}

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

impl User {
    /// The holder of a certificate that the handshake has verified, as the API server would name it.
    pub fn of(connection: &ServerConnection) -> Result<Self, Invalid> {
        let leaf = Certificate::parse(connection.peer_certificates().and_then(<[_]>::first).ok_or("no certificate")?)?;
        let name = leaf.subject(COMMON_NAME).pop().filter(|it| !it.is_empty()).ok_or("the certificate names nobody")?;
        Ok(Self { name, groups: leaf.subject(ORGANIZATION), until: leaf.not_after })
    }

    /// Whether it may hold the tunnel of the node that it says it is.
    pub fn may_be(&self, node: &str) -> Result<(), Invalid> {
        match self.name.strip_prefix("system:node:").filter(|_| self.groups.iter().any(|it| it == "system:nodes")) {
            Some(own) if own == node => Ok(()),
            Some(own) => Err(invalid!("the certificate is that of node {own:?}, and not of {node:?}")),
            None => Err(invalid!("the certificate is that of {:?}, which is no node", self.name)),
        }
    }
}

impl Right<'_> {
    /// The review's question, and the same in words.
    fn asked(&self) -> (Value, String) {
        let (resource, namespace, name) = match *self {
            Self::Node(name) => ("nodes", "", name),
            Self::Pod { namespace, name } => ("pods", namespace, name),
            Self::Direct => {
                return (json!({"nonResourceAttributes": {"verb": "create", "path": DIRECT}}), DIRECT.into());
            }
        };
        let attributes = json!({"verb": "create", "resource": resource, "subresource": "tunnel", "namespace": namespace, "name": name});
        let which = if name.is_empty() { "every pod".into() } else { format!("{namespace}/{name}") };
        (json!({"resourceAttributes": attributes}), format!("{resource}/tunnel of {}", which.trim_start_matches('/')))
    }
}

impl Caller {
    pub async fn needs(&self, api: &Api, right: Right<'_>) -> Result<(), Refusal> {
        let Self::User(user) = self else { return Ok(()) };
        let (mut spec, words) = right.asked();
        spec["user"] = user.name.as_str().into();
        spec["groups"] = user.groups.iter().map(String::as_str).chain(["system:authenticated"]).collect();
        match api.create(REVIEW, json!({"spec": spec})).await {
            Ok(review) if review["status"]["allowed"] == true => Ok(()),
            Ok(_) => Err(Refusal::new(StatusCode::FORBIDDEN, format!("{} may not create {words}", user.name))),
            Err(error) => {
                Err(Refusal::new(StatusCode::SERVICE_UNAVAILABLE, format!("cannot check the right: {error}")))
            }
        }
    }
}
