//! URLs as Go's HTTP client reads them, since that is what pods' probes and servers were written against.
//!
//! It follows RFC 3986, but takes characters that the RFC forbids: it escapes them in a path, and keeps them in a query.

use fluent_uri::{Uri, UriRef};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

/// What cannot stand in a request line.
const IN_QUERY: &AsciiSet = &CONTROLS.add(b' ').add(b'"').add(b'<').add(b'>');
const IN_PATH: &AsciiSet = &IN_QUERY.add(b'\\').add(b'^').add(b'`').add(b'{').add(b'|').add(b'}');
const WITH_BRACKETS: &AsciiSet = &IN_PATH.add(b'[').add(b']');
const LITERAL: &AsciiSet = &WITH_BRACKETS.add(b'%').add(b'?').add(b'#');

/// A reference without its query and fragment, and the query with its `?`.
fn parse(text: &str) -> Option<(UriRef<String>, String)> {
    let text = text.split_once('#').map_or(text, |(before, _)| before);
    let (reference, query) = text.split_at(text.find('?').unwrap_or(text.len()));
    // Brackets belong round an IPv6 address, and nowhere else.
    let read = |set| UriRef::parse(utf8_percent_encode(reference, set).to_string()).ok();
    Some((read(IN_PATH).or_else(|| read(WITH_BRACKETS))?, utf8_percent_encode(query, IN_QUERY).to_string()))
}

/// The path and query to ask for, from the `path` of an `httpGet`. One that is no URL is taken literally.
pub fn request_target(path: &str) -> String {
    let target = match parse(path) {
        Some((reference, query)) => format!("{}{query}", reference.path()),
        None => utf8_percent_encode(path, LITERAL).to_string(),
    };
    if target.starts_with('/') { target } else { format!("/{target}") }
}

#[derive(Debug, PartialEq)]
pub struct Redirect {
    pub url: String,
    /// Whether the `Location` had a scheme of its own. A `Host` header that the caller chose then no longer applies.
    pub is_absolute: bool,
}

/// Where a `Location` header leads.
pub fn redirect(from: &str, location: &str) -> Option<Redirect> {
    let (base, old_query) = parse(from)?;
    let (reference, query) = parse(location)?;
    let resolved = reference.resolve_against(&Uri::parse(base.as_str()).ok()?).ok()?;
    let root = if resolved.path().is_empty() { "/" } else { "" };
    let query = if reference.as_str().is_empty() && query.is_empty() { old_query } else { query };
    Some(Redirect { url: format!("{resolved}{root}{query}"), is_absolute: reference.has_scheme() })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_probes_path_is_asked_for_as_the_kubelet_would() {
        for (path, expected) in [
            ("", "/"),
            ("healthz", "/healthz"),
            ("?deep=1", "/?deep=1"),
            ("/a/../b", "/a/../b"),
            ("/a%2Fb?x=%zz&y=[1]|{2}", "/a%2Fb?x=%zz&y=[1]|{2}"),
            ("/caf\u{e9} 1?q=a b", "/caf%C3%A9%201?q=a%20b"),
            ("/page#part", "/page"),
            ("/100%?a", "/100%25%3Fa"),
            ("//host/path", "/path"),
            ("http://other.test:1/path?q", "/path?q"),
            ("/a\r\nHost: b", "/a%0D%0AHost:%20b"),
        ] {
            assert_eq!(request_target(path), expected, "{path}");
        }
    }

    #[test]
    fn a_location_is_resolved_against_the_url_that_gave_it() {
        for (location, expected, is_absolute) in [
            ("/login", "http://[::1]:80/login", false),
            ("./login", "http://[::1]:80/ui/login", false),
            ("../../login", "http://[::1]:80/login", false),
            ("?ready=1", "http://[::1]:80/ui/page?ready=1", false),
            ("#top", "http://[::1]:80/ui/page?old", false),
            ("log in?next=/a/../b", "http://[::1]:80/ui/log%20in?next=/a/../b", false),
            ("//other.test", "http://other.test/", false),
            ("HTTPS://[::1]:443?a", "HTTPS://[::1]:443/?a", true),
        ] {
            let expected = Redirect { url: expected.into(), is_absolute };
            assert_eq!(redirect("http://[::1]:80/ui/page?old", location), Some(expected), "{location}");
        }
        assert_eq!(redirect("http://a/", "/%zz"), None);
    }
}
