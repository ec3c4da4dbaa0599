//! A user, and impersonation: the caller's own, and the gateway's.

use std::collections::BTreeMap;

use holdfast_core::names::{is_label, is_subdomain};
use http::{HeaderMap, HeaderName, HeaderValue};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, percent_encode_byte, utf8_percent_encode};
use serde::Deserialize;
use serde_json::{Value, json};

const ANONYMOUS: &str = "system:anonymous";
const AUTHENTICATED: &str = "system:authenticated";
const UNAUTHENTICATED: &str = "system:unauthenticated";
const USER: &str = "impersonate-user";
const UID: &str = "impersonate-uid";
const GROUP: &str = "impersonate-group";
const EXTRA: &str = "impersonate-extra-";
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_');

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct User {
    #[serde(rename = "username")]
    pub name: String,
    pub uid: String,
    pub groups: Vec<String>,
    pub extra: BTreeMap<String, Vec<String>>,
}

/// A user who can be passed on, with the headers that do it.
#[derive(Debug)]
pub struct Known {
    pub user: User,
    pub headers: Vec<(HeaderName, HeaderValue)>,
}

/// Whether the API server would take a header for a word on who is calling.
pub fn is_credential(name: &HeaderName) -> bool {
    name == "authorization" || name.as_str().starts_with("impersonate-") || name.as_str().starts_with("x-remote-")
}

impl User {
    pub fn anonymous() -> Self {
        Self { name: ANONYMOUS.into(), ..Self::default() }
    }

    /// The namespace and name of a service account.
    pub fn account(&self) -> Option<(&str, &str)> {
        let both = self.name.strip_prefix("system:serviceaccount:")?.split_once(':');
        both.filter(|(namespace, name)| is_label(namespace) && is_subdomain(name))
    }

    /// Whom the caller asks to be.
    pub fn asked_in(headers: &HeaderMap) -> Result<Option<Self>, &'static str> {
        let mut user = Self::default();
        for name in headers.keys().filter(|it| it.as_str().starts_with("impersonate-")) {
            let values = headers.get_all(name).iter().map(|it| str::from_utf8(it.as_bytes()).map(String::from));
            let mut values = values.collect::<Result<Vec<_>, _>>().map_err(|_| "an impersonated name is not UTF-8")?;
            match (name.as_str(), name.as_str().strip_prefix(EXTRA)) {
                (USER, _) => user.name = values.swap_remove(0),
                (UID, _) => user.uid = values.swap_remove(0),
                (GROUP, _) => user.groups = values,
                (_, Some(key)) => {
                    user.extra.entry(percent_decode_str(key).decode_utf8_lossy().into()).or_default().extend(values)
                }
                _ => {}
            }
        }
        match user.name.is_empty() {
            true if user == Self::default() => Ok(None),
            true => Err("groups, extras or a UID are impersonated with no user"),
            false => Ok(Some(user)),
        }
    }

    /// What a caller must be allowed, to be this user: the `resourceAttributes` of reviews.
    pub fn rights(&self) -> Vec<Value> {
        let right = |group: &str, resource: &str, part: &str, namespace: &str, name: &str| json!({"verb": "impersonate", "group": group, "resource": resource, "subresource": part, "namespace": namespace, "name": name});
        let (authentication, mut all) = ("authentication.k8s.io", Vec::new());
        all.push(
            self.account()
                .map_or(right("", "users", "", "", &self.name), |it| right("", "serviceaccounts", "", it.0, it.1)),
        );
        all.extend(self.groups.iter().map(|it| right("", "groups", "", "", it)));
        for (key, values) in &self.extra {
            all.extend(values.iter().map(|it| right(authentication, "userextras", key, "", it)));
        }
        all.extend((!self.uid.is_empty()).then(|| right(authentication, "uids", "", "", &self.uid)));
        all
    }

    /// With the groups that an impersonated service account has, where none are named.
    pub fn with_account_groups(mut self) -> Self {
        if let Some((namespace, _)) = self.account().filter(|_| self.groups.is_empty()) {
            self.groups = vec!["system:serviceaccounts".into(), format!("system:serviceaccounts:{namespace}")];
        }
        self
    }

    /// With the group that says whether it is authenticated.
    fn completed(mut self) -> Self {
        let has = |group: &str| self.groups.iter().any(|it| it == group);
        if !has(UNAUTHENTICATED) && (self.name == ANONYMOUS || !has(AUTHENTICATED)) {
            self.groups.push(if self.name == ANONYMOUS { UNAUTHENTICATED } else { AUTHENTICATED }.into());
        }
        self
    }

    /// It is refused if any part would not arrive as it is. With no name, the request would run as the gateway.
    pub fn known(mut self) -> Result<Known, String> {
        // The API server checks the gateway's right to each header, so groups that it adds itself are left out.
        let given = self.groups.clone();
        self = self.completed();
        let is_enough = |count: &usize| {
            Self { groups: given[..*count].into(), ..self.clone() }.with_account_groups().completed().groups
                == self.groups
        };
        let needed = [0, given.len().saturating_sub(1), given.len()]
            .into_iter()
            .find(is_enough)
            .map_or(&self.groups[..], |it| &given[..it]);
        let mut pairs = vec![(USER.to_owned(), &self.name)];
        pairs.extend((!self.uid.is_empty()).then(|| (UID.into(), &self.uid)));
        pairs.extend(needed.iter().map(|it| (GROUP.into(), it)));
        for (key, values) in &self.extra {
            // The name is put in lower case before it is decoded.
            let escape = |it: char| {
                if it.is_ascii_uppercase() {
                    percent_encode_byte(it as u8).into()
                } else {
                    utf8_percent_encode(&it.to_string(), ESCAPED).to_string()
                }
            };
            let name = EXTRA.to_owned() + &key.chars().map(escape).collect::<String>();
            pairs.extend(values.iter().map(|it| (name.clone(), it)));
        }
        let header = |(name, value): (String, &String)| {
            let is_whole = value.trim_matches([' ', '\t']) == value && !self.name.is_empty();
            let header = name.parse().ok().zip(HeaderValue::from_bytes(value.as_bytes()).ok());
            header.filter(|_| is_whole).ok_or_else(|| format!("{value:?} cannot be passed on in a header"))
        };
        let headers = pairs.into_iter().map(header).collect::<Result<_, _>>()?;
        Ok(Known { user: self, headers })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// With none named, the API server would give it the groups of all service accounts.
    #[test]
    fn a_certificate_with_an_accounts_name_gains_no_group() {
        let groups = |user: User| user.known().unwrap().headers.iter().filter(|it| it.0 == GROUP).count();
        let user = User { name: "system:serviceaccount:ci:bot".into(), ..User::default() };
        assert_eq!([groups(user.clone()), groups(user.with_account_groups())], [1, 0]);
    }

    #[test]
    fn a_user_arrives_whole_or_is_refused() {
        let extra = [("Acme.example/Zoë %41".into(), vec!["a".into(), String::new()])].into();
        let user = User { name: "zoë".into(), uid: "7".into(), groups: vec!["a, b".into()], extra };
        let known = user.clone().known().unwrap();
        assert_eq!(User::asked_in(&known.headers.into_iter().collect()), Ok(Some(user.clone())));
        assert_eq!(known.user.groups, ["a, b", AUTHENTICATED]);
        for bad in ["", " admin", "admin\t", "a\r\nImpersonate-Group: system:masters"] {
            assert!(User { name: bad.into(), ..user.clone() }.known().is_err(), "{bad:?}");
        }
        assert!(User { groups: vec!["system:masters ".into()], ..user }.known().is_err());
    }
}
