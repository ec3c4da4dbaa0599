//! What a request asks for, as kube-apiserver reads it. A test holds this against the real one.

use std::borrow::Cow;

use holdfast_formats::Invalid;
use percent_encoding::percent_decode_str;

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

fn decode(text: &str) -> Option<Cow<'_, str>> {
    let is_escape = |it: &str| it.as_bytes().get(..2).is_some_and(|it| it.iter().all(u8::is_ascii_hexdigit));
    text.split('%').skip(1).all(is_escape).then(|| percent_decode_str(text).decode_utf8_lossy())
}

/// Go passes over a pair with a semicolon or a bad escape.
fn first(query: &str, name: &str) -> Option<String> {
    let read = |text: &str| decode(&text.replace('+', " ")).map(Cow::into_owned);
    let pairs = query.split('&').filter(|it| !it.contains(';')).map(|it| it.split_once('=').unwrap_or((it, "")));
    pairs.filter(|it| read(it.0).is_some_and(|it| it == name)).find_map(|it| read(it.1))
}

/// The name that a field selector pins. `None` also where it cannot be read.
fn pinned_name(selector: &str) -> Option<String> {
    let mut is_escaped = false;
    let mut terms = Vec::from_iter(selector.split(|letter| {
        let is_plain = !std::mem::take(&mut is_escaped);
        is_escaped = is_plain && letter == '\\';
        is_plain && letter == ','
    }));
    terms.sort_unstable();
    let mut found = None;
    for term in terms.into_iter().filter(|it| !it.is_empty()) {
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
        let (group, rest) = match parts[..] {
            ["api", _, _, ..] => ("", &parts[2..]),
            ["apis", group, _, _, ..] => (group, &parts[3..]),
            _ => return Ok(Self { verb: method.to_ascii_lowercase(), path, resource: None }),
        };
        let (verb, rest) = match (rest, method) {
            (["watch" | "proxy"], _) => return Err("the path names no resource".into()),
            ([verb @ ("watch" | "proxy"), rest @ ..], _) => (*verb, rest),
            (_, "GET" | "HEAD") => ("get", rest),
            (_, "POST") => ("create", rest),
            (_, "PUT") => ("update", rest),
            (_, "PATCH") => ("patch", rest),
            (_, "DELETE") => ("delete", rest),
            _ => ("", rest),
        };
        let (namespace, rest) = match rest {
            ["namespaces", name] | ["namespaces", name, "status" | "finalize", ..] => (*name, rest),
            ["namespaces", name, rest @ ..] => (*name, rest),
            _ => ("", rest),
        };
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
                if first(query, "watch").is_some_and(|it| it != "0" && !it.eq_ignore_ascii_case("false")) {
                    "watch"
                } else {
                    "list"
                }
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
