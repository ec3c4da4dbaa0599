//! What a request asks for, as kube-apiserver reads it. The gateway's test holds this against the real one.

use std::borrow::Cow;

use percent_encoding::percent_decode_str;

use crate::Invalid;

#[derive(Debug, Default, PartialEq)]
pub struct Attributes {
    pub verb: String,
    /// Decoded, and not cleaned.
    pub path: String,
    pub resource: Option<Resource>,
}

#[derive(Debug, Default, PartialEq)]
pub struct Resource {
    pub group: String,
    pub namespace: String,
    pub plural: String,
    pub name: String,
    pub subresource: String,
}

/// The parts of a path below `/api/VERSION` or `/apis/GROUP/VERSION`.
pub struct ResourcePath<'a> {
    /// The parts up to the version.
    pub root: &'a [&'a str],
    pub group: &'a str,
    /// `watch` or `proxy`, which an old form of path has before the rest.
    pub verb: Option<&'a str>,
    /// Empty for a resource of the cluster's, as a Namespace is.
    pub namespace: &'a str,
    /// The resource, the name and the subresource, as far as they are given.
    pub rest: &'a [&'a str],
}

impl<'a> ResourcePath<'a> {
    /// `parts` are those between the slashes. `None` for a path that is no resource's.
    pub fn of(parts: &'a [&'a str]) -> Option<Self> {
        let (group, (root, rest)) = match parts {
            ["api", _, _, ..] => ("", parts.split_at(2)),
            ["apis", group, _, _, ..] => (*group, parts.split_at(3)),
            _ => return None,
        };
        let (verb, rest) = match rest {
            [verb @ ("watch" | "proxy"), rest @ ..] => (Some(*verb), rest),
            _ => (None, rest),
        };
        let (namespace, rest) = match rest {
            ["namespaces", name, next, ..] if !matches!(*next, "status" | "finalize") => (*name, &rest[2..]),
            _ => ("", rest),
        };
        Some(Self { root, group, verb, namespace, rest })
    }
}

/// Whether the value of a parameter such as `watch` turns it on.
pub fn is_on(value: &str) -> bool {
    value != "0" && !value.eq_ignore_ascii_case("false")
}

/// A selector's terms, sorted. Commas part them unless they are escaped, or `has_sets` and they are within parentheses.
pub fn terms(selector: &str, has_sets: bool) -> Vec<&str> {
    let mut is_escaped = false;
    let mut is_in_set = false;
    let mut terms = Vec::from_iter(selector.split(|letter| {
        let is_plain = !std::mem::take(&mut is_escaped);
        is_escaped = is_plain && letter == '\\';
        is_in_set = has_sets && (letter == '(' || is_in_set && letter != ')');
        letter == ',' && is_plain && !is_in_set
    }));
    terms.sort_unstable();
    terms
}

fn decode(text: &str) -> Option<Cow<'_, str>> {
    let is_escape = |it: &str| it.as_bytes().get(..2).is_some_and(|it| it.iter().all(u8::is_ascii_hexdigit));
    text.split('%').skip(1).all(is_escape).then(|| percent_decode_str(text).decode_utf8_lossy())
}

/// Whether a request means to the API server what it seems to. Go cleans a path, reads it after its escapes are undone,
/// and passes over a pair of the query that has a semicolon or a bad escape.
pub fn is_plain(path: &str, query: &str) -> bool {
    let hides_nothing = |escape: &str| {
        let byte = escape.get(..2).and_then(|digits| u8::from_str_radix(digits, 16).ok());
        byte.is_some_and(|it| !it.is_ascii_alphanumeric() && !matches!(it, b'/' | b'.'))
    };
    let mut parts = path.strip_suffix('/').unwrap_or(path).split('/').skip(1);
    !parts.any(|it| matches!(it, "" | "." | ".."))
        && path.split('%').skip(1).all(hides_nothing)
        && !query.contains(';')
        && decode(query).is_some()
}

/// Go passes over a pair with a semicolon or a bad escape.
fn first(query: &str, name: &str) -> Option<String> {
    let read = |text: &str| decode(&text.replace('+', " ")).map(Cow::into_owned);
    let pairs = query.split('&').filter(|it| !it.contains(';')).map(|it| it.split_once('=').unwrap_or((it, "")));
    pairs.filter(|it| read(it.0).is_some_and(|it| it == name)).find_map(|it| read(it.1))
}

/// The name that a field selector pins. `None` also where it cannot be read.
fn pinned_name(selector: &str) -> Option<String> {
    let mut found = None;
    for term in terms(selector, false).into_iter().filter(|it| !it.is_empty()) {
        let (field, rest) = term.split_once('=')?;
        let mut letters = if field.ends_with('!') { rest } else { rest.strip_prefix('=').unwrap_or(rest) }.chars();
        let mut value = String::new();
        while let Some(letter) = letters.next() {
            value.push(if letter == '\\' {
                letters.next().filter(|it| "\\,=".contains(*it))?
            } else {
                Some(letter).filter(|it| *it != '=')?
            });
        }
        found = found.or((field == "metadata.name").then_some(value));
    }
    found.filter(|it| it != "." && it != ".." && !it.contains(['/', '%']))
}

impl Attributes {
    pub fn parse(method: &str, path: &str, query: &str) -> Result<Self, Invalid> {
        let path = decode(path).filter(|it| it.starts_with('/')).ok_or("the path cannot be read")?.into_owned();
        let parts = Vec::from_iter(path.trim_matches('/').split('/'));
        let Some(ResourcePath { group, verb, namespace, rest, .. }) = ResourcePath::of(&parts) else {
            return Ok(Self { verb: method.to_ascii_lowercase(), path, resource: None });
        };
        // A Namespace counts as lying in itself.
        let namespace = match rest {
            [] => return Err("the path names no resource".into()),
            ["namespaces", name, ..] if namespace.is_empty() => name,
            _ => namespace,
        };
        let verb = verb.unwrap_or(crate::access::verb(if method == "HEAD" { "GET" } else { method }));
        let part = |at: usize| rest.get(at).copied().unwrap_or_default().to_owned();
        let subresource = if verb == "proxy" { String::new() } else { part(2) };
        let mut resource =
            Resource { group: group.into(), namespace: namespace.into(), plural: part(0), name: part(1), subresource };
        let verb = match (verb, resource.name.is_empty()) {
            ("delete", true) => "deletecollection",
            ("get", true) => {
                let is_sound = ["limit", "timeoutSeconds"]
                    .iter()
                    .all(|it| first(query, it).is_none_or(|it| it.parse::<i64>().is_ok()));
                resource.name = first(query, "fieldSelector")
                    .filter(|_| is_sound)
                    .and_then(|it| pinned_name(&it))
                    .unwrap_or_default();
                if first(query, "watch").is_some_and(|it| is_on(&it)) { "watch" } else { "list" }
            }
            _ => verb,
        };
        Ok(Self { verb: verb.into(), resource: Some(resource), path })
    }

    /// Whether its answer may pause for as long as it likes.
    pub fn is_lasting(&self) -> bool {
        self.verb == "watch" || self.resource.as_ref().is_some_and(|it| matches!(&*it.subresource, "log" | "proxy"))
    }
}
