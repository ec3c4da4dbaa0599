//! Callers, their tokens, and the reviews that the API server is asked for.

use std::collections::BTreeMap;

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::Invalid;
use crate::renewal::Life;
use crate::x509::{COMMON_NAME, Certificate, ORGANIZATION, USER_UID};

pub const TOKEN_REVIEWS: &str = "/apis/authentication.k8s.io/v1/tokenreviews";
pub const ACCESS_REVIEWS: &str = "/apis/authorization.k8s.io/v1/subjectaccessreviews";
/// A browser cannot set headers on a WebSocket, so it may offer its token as a protocol.
pub const TOKEN_PROTOCOL: &str = "base64url.bearer.authorization.k8s.io.";
pub const ANONYMOUS: &str = "system:anonymous";
pub const AUTHENTICATED: &str = "system:authenticated";
pub const UNAUTHENTICATED: &str = "system:unauthenticated";

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct User {
    #[serde(rename = "username")]
    pub name: String,
    pub uid: String,
    pub groups: Vec<String>,
    pub extra: BTreeMap<String, Vec<String>>,
}

/// What a review asks about.
pub enum Right<'a> {
    Resource(Attributes<'a>),
    Path { verb: &'a str, path: &'a str },
}

/// A review's `resourceAttributes`. An empty one stands for all.
#[derive(Clone, Copy, Default, Serialize)]
pub struct Attributes<'a> {
    pub verb: &'a str,
    pub group: &'a str,
    pub version: &'a str,
    pub resource: &'a str,
    pub subresource: &'a str,
    pub namespace: &'a str,
    pub name: &'a str,
}

impl User {
    pub fn anonymous() -> Self {
        Self { name: ANONYMOUS.into(), groups: vec![UNAUTHENTICATED.into()], ..Self::default() }
    }

    /// The user with the group that all who proved themselves are in.
    pub fn authenticated(mut self) -> Self {
        if self.name != ANONYMOUS && !self.groups.iter().any(|it| it == AUTHENTICATED || it == UNAUTHENTICATED) {
            self.groups.push(AUTHENTICATED.into());
        }
        self
    }

    /// The holder of a certificate that has been verified, as the API server names it. `None` where it names nobody.
    pub fn of_certificate(der: &[u8]) -> Result<Option<(Self, Life)>, Invalid> {
        let certificate = Certificate::parse(der)?;
        let Some(name) = certificate.subject(COMMON_NAME).pop().filter(|it| !it.is_empty()) else { return Ok(None) };
        let uid = match &certificate.subject(USER_UID)[..] {
            [] => String::new(),
            [uid] if !uid.is_empty() => uid.clone(),
            _ => return Err("the certificate's UID is empty or repeated".into()),
        };
        let credential = vec![format!("X509SHA256={}", crate::sha256_hex(der))];
        let extra = [("authentication.kubernetes.io/credential-id".into(), credential)].into();
        Ok(Some((Self { name, uid, groups: certificate.subject(ORGANIZATION), extra }, certificate.life())))
    }

    /// The SubjectAccessReview of whether this user has a right.
    pub fn access_review(&self, right: &Right<'_>) -> Value {
        let Self { name, uid, groups, extra } = self;
        let mut spec = json!({"user": name, "uid": uid, "groups": groups, "extra": extra});
        match *right {
            Right::Resource(attributes) => spec["resourceAttributes"] = json!(attributes),
            Right::Path { verb, path } => spec["nonResourceAttributes"] = json!({"verb": verb, "path": path}),
        }
        json!({"apiVersion": "authorization.k8s.io/v1", "kind": "SubjectAccessReview", "spec": spec})
    }
}

pub fn verb(method: &str) -> &'static str {
    match method {
        "GET" => "get",
        "POST" => "create",
        "PUT" => "update",
        "PATCH" => "patch",
        "DELETE" => "delete",
        _ => "",
    }
}

pub fn token_review(token: &str) -> Value {
    json!({"apiVersion": "authentication.k8s.io/v1", "kind": "TokenReview", "spec": {"token": token}})
}

/// Whose token it is, by the answer to its review.
pub fn token_holder(review: &Value) -> Option<User> {
    User::deserialize(&review["status"]["user"]).ok().filter(|_| review["status"]["authenticated"] == true)
}

pub fn is_allowed(review: &Value) -> bool {
    review["status"]["allowed"] == true && review["status"]["denied"] != true
}

/// The token in an `Authorization` header.
pub fn bearer(header: &str) -> Option<&str> {
    let mut words = header.trim().split(' ');
    words.next().filter(|scheme| scheme.eq_ignore_ascii_case("bearer")).and(words.next()).filter(|it| !it.is_empty())
}

/// The token among the protocols that a WebSocket offers. `Err` is a token that is offered wrongly.
pub fn protocol_token(protocols: &[&str]) -> Result<Option<String>, Invalid> {
    match protocols.iter().filter_map(|it| it.strip_prefix(TOKEN_PROTOCOL)).collect::<Vec<_>>()[..] {
        [] => Ok(None),
        [encoded] if protocols.len() > 1 => {
            let token = BASE64_URL_SAFE_NO_PAD.decode(encoded).ok().and_then(|bytes| String::from_utf8(bytes).ok());
            token.map(Some).ok_or("the token is not text in base64url".into())
        }
        _ => Err("expected one token and another protocol".into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_plain_yes_is_a_yes() {
        let status = |status| json!({"status": status});
        assert!(is_allowed(&status(json!({"allowed": true}))));
        for no in [json!({}), json!({"allowed": "true"}), json!({"allowed": true, "denied": true})] {
            assert!(!is_allowed(&status(no)));
        }
        assert_eq!(token_holder(&status(json!({"user": {"username": "a"}}))), None);
        let holder = token_holder(&status(json!({"authenticated": true, "user": {"username": "a"}}))).unwrap();
        assert_eq!(holder.authenticated().groups, [AUTHENTICATED]);
        assert_eq!(User::anonymous().authenticated(), User::anonymous());
    }

    #[test]
    fn a_token_is_found_in_a_header_or_among_protocols() {
        for (header, token) in
            [("Bearer a", Some("a")), (" bearer a b", Some("a")), ("Basic a", None), ("Bearer", None)]
        {
            assert_eq!(bearer(header), token, "{header}");
        }
        let offer = format!("{TOKEN_PROTOCOL}YWJj");
        assert_eq!(protocol_token(&[&offer, "v4.channel.k8s.io"]), Ok(Some("abc".into())));
        assert_eq!(protocol_token(&["v4.channel.k8s.io"]), Ok(None));
        assert!(protocol_token(&[&offer]).is_err() && protocol_token(&[&offer, &offer, "v4"]).is_err());
    }
}
