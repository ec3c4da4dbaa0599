//! Impersonation: the caller's own, and the gateway's.

use holdfast_formats::access::{ANONYMOUS, AUTHENTICATED, Attributes, UNAUTHENTICATED, User};
use holdfast_formats::names::{is_label, is_subdomain};
use holdfast_formats::{Invalid, invalid};
use http::{HeaderMap, HeaderName, HeaderValue};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, percent_encode_byte, utf8_percent_encode};

const USER: &str = "impersonate-user";
const UID: &str = "impersonate-uid";
const GROUP: &str = "impersonate-group";
const EXTRA: &str = "impersonate-extra-";
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_');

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

/// The namespace and name of a service account.
pub fn account(user: &User) -> Option<(&str, &str)> {
    let both = user.name.strip_prefix("system:serviceaccount:")?.split_once(':');
    both.filter(|(namespace, name)| is_label(namespace) && is_subdomain(name))
}

/// Whom the caller asks to be.
pub fn asked_in(headers: &HeaderMap) -> Result<Option<User>, Invalid> {
    let mut user = User::default();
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
        true if user == User::default() => Ok(None),
        true => Err("groups, extras or a UID are impersonated with no user".into()),
        false => Ok(Some(user)),
    }
}

/// What a caller must be allowed, to be this user.
pub fn rights(user: &User) -> Vec<Attributes<'_>> {
    let right = |group, resource, subresource, namespace, name| Attributes {
        verb: "impersonate",
        group,
        version: "",
        resource,
        subresource,
        namespace,
        name,
    };
    let authentication = "authentication.k8s.io";
    let mut all = Vec::new();
    all.push(
        account(user).map_or(right("", "users", "", "", &user.name), |it| right("", "serviceaccounts", "", it.0, it.1)),
    );
    all.extend(user.groups.iter().map(|it| right("", "groups", "", "", it)));
    for (key, values) in &user.extra {
        all.extend(values.iter().map(|it| right(authentication, "userextras", key, "", it)));
    }
    all.extend((!user.uid.is_empty()).then(|| right(authentication, "uids", "", "", &user.uid)));
    all
}

/// With the groups that an impersonated service account has, where none are named.
pub fn with_account_groups(mut user: User) -> User {
    if let Some((namespace, _)) = account(&user).filter(|_| user.groups.is_empty()) {
        user.groups = vec!["system:serviceaccounts".into(), format!("system:serviceaccounts:{namespace}")];
    }
    user
}

/// With the group that says whether it is authenticated.
fn completed(mut user: User) -> User {
    let has = |group: &str| user.groups.iter().any(|it| it == group);
    if !has(UNAUTHENTICATED) && (user.name == ANONYMOUS || !has(AUTHENTICATED)) {
        user.groups.push(if user.name == ANONYMOUS { UNAUTHENTICATED } else { AUTHENTICATED }.into());
    }
    user
}

/// It is refused if any part would not arrive as it is. With no name, the request would run as the gateway.
pub fn known(mut user: User) -> Result<Known, Invalid> {
    // The API server checks the gateway's right to each header, so groups that it adds itself are left out.
    let given = user.groups.clone();
    user = completed(user);
    let is_enough = |count: &usize| {
        completed(with_account_groups(User { groups: given[..*count].into(), ..user.clone() })).groups == user.groups
    };
    let needed = [0, given.len().saturating_sub(1), given.len()]
        .into_iter()
        .find(is_enough)
        .map_or(&user.groups[..], |it| &given[..it]);
    let mut pairs = vec![(USER.to_owned(), &user.name)];
    pairs.extend((!user.uid.is_empty()).then(|| (UID.into(), &user.uid)));
    pairs.extend(needed.iter().map(|it| (GROUP.into(), it)));
    for (key, values) in &user.extra {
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
        let is_whole = value.trim_matches([' ', '\t']) == value && !user.name.is_empty();
        let header = name.parse().ok().zip(HeaderValue::from_bytes(value.as_bytes()).ok());
        header.filter(|_| is_whole).ok_or_else(|| invalid!("{value:?} cannot be passed on in a header"))
    };
    let headers = pairs.into_iter().map(header).collect::<Result<_, _>>()?;
    Ok(Known { user, headers })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// With none named, the API server would give it the groups of all service accounts.
    #[test]
    fn a_certificate_with_an_accounts_name_gains_no_group() {
        let groups = |user: User| known(user).unwrap().headers.iter().filter(|it| it.0 == GROUP).count();
        let user = User { name: "system:serviceaccount:ci:bot".into(), ..User::default() };
        assert_eq!([groups(user.clone()), groups(with_account_groups(user))], [1, 0]);
    }

    #[test]
    fn a_user_arrives_whole_or_is_refused() {
        let extra = [("Acme.example/Zoë %41".into(), vec!["a".into(), String::new()])].into();
        let user = User { name: "zoë".into(), uid: "7".into(), groups: vec!["a, b".into()], extra };
        let passed = known(user.clone()).unwrap();
        assert_eq!(asked_in(&passed.headers.into_iter().collect()), Ok(Some(user.clone())));
        assert_eq!(passed.user.groups, ["a, b", AUTHENTICATED]);
        for bad in ["", " admin", "admin\t", "a\r\nImpersonate-Group: system:masters"] {
            assert!(known(User { name: bad.into(), ..user.clone() }).is_err(), "{bad:?}");
        }
        assert!(known(User { groups: vec!["system:masters ".into()], ..user }).is_err());
    }
}
