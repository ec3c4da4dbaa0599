//! Callers, their tokens, and the reviews that the API server is asked for.

use std::collections::BTreeMap;

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::Invalid;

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

    /// The SubjectAccessReview for a request to this node.
    pub fn access_review(&self, method: &str, node: &str, subresource: &str) -> Value {
        let attributes = json!({"verb": verb(method), "version": "v1", "resource": "nodes", "subresource": subresource, "name": node});
        let Self { name, uid, groups, extra } = self;
        let spec =
            json!({"user": name, "uid": uid, "groups": groups, "extra": extra, "resourceAttributes": attributes});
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
