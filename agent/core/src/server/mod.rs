//! What the node's server decides: what a request asks for, who may ask it, and what a log shows.

pub mod cache;
pub mod log;
pub mod pages;
pub mod route;

/// Whether an `Accept-Encoding` header names gzip, and does not give it a weight of zero.
pub fn accepts_gzip(header: &str) -> bool {
    let is_nil = |part: &str| part.strip_prefix("q=").is_some_and(|weight| weight.parse() == Ok(0.0));
    header.to_ascii_lowercase().split(',').any(|offer| {
        let mut parts = offer.split(';').map(str::trim);
        parts.next() == Some("gzip") && !parts.any(is_nil)
    })
}

/// A request's query, decoded.
#[derive(Debug)]
pub struct Query(Vec<(String, String)>);

impl Query {
    pub fn parse(text: &str) -> Self {
        Self(form_urlencoded::parse(text.as_bytes()).into_owned().collect())
    }

    pub fn all<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a str> {
        self.0.iter().filter(move |(key, _)| key == name).map(|(_, value)| value.as_str())
    }

    pub fn first<'a>(&'a self, name: &'a str) -> Option<&'a str> {
        self.all(name).next()
    }
}
