//! The parsers that get their whole input at once.

use holdfast_core::edge::local_api::request::{Request, Verb};
use holdfast_core::server::route::{self, Channels, Path, Port, Route};
use holdfast_core::server::{Query, log};
use holdfast_formats::api_request::Attributes;
use holdfast_formats::quantity::Quantity;
use holdfast_formats::{document, duration};

/// What YAML or JSON is read as, written as JSON, is read again, with as many fields.
pub fn documents(input: &[u8]) {
    for read in document::read(input).unwrap_or_default() {
        let written = read.to_string();
        // Escapes and expanded aliases may take it past the limit, and a List inside a List is opened once more.
        if written.len() < document::MAX_BYTES / 2 && read.get("items").is_none() {
            let again = document::read(written.as_bytes()).map_err(|error| error.to_string());
            let names = |it: &serde_json::Value| it.as_object().map(|all| Vec::from_iter(all.keys().cloned()));
            assert_eq!(again.map(|all| Vec::from_iter(all.iter().map(names))), Ok(vec![names(&read)]), "{written}");
        }
    }
}

/// A quantity or a duration reads back from how it is printed.
pub fn quantities(input: &[u8]) {
    let Ok(text) = str::from_utf8(input) else { return };
    if let Ok(read) = text.parse::<Quantity>() {
        let again = read.to_string().parse::<Quantity>().ok();
        assert_eq!(again.map(|it| (it.value(), it.milli())), Some((read.value(), read.milli())), "{read}");
    }
    if let Ok(read) = duration::parse(text) {
        assert_eq!(duration::parse(&duration::spell(read)), Ok(read));
    }
}

/// The node-local API stores no answer to what the API server takes for another verb, and no path reaches into a pod
/// without the right to proxy.
pub fn api_paths(input: &[u8]) {
    let Some((method, target)) = str::from_utf8(input).ok().and_then(|it| it.split_once(' ')) else { return };
    let (path, query) = target.split_once('?').unwrap_or((target, ""));
    let attributes = Attributes::parse(method, path, query);
    let local = match Request::parse(method, path, query, "application/json").verb {
        Verb::Get => Some("get"),
        Verb::List => Some("list"),
        Verb::Watch => Some("watch"),
        Verb::Discovery | Verb::Passing | Verb::Write => None,
    };
    if let (Some(local), Ok(attributes)) = (local, attributes) {
        assert_eq!(local, attributes.verb, "{target}");
    }

    let path = Path::parse(path);
    if let Ok(Route::Stream(..)) = path.route(method, Port::Secure { debugging: true }) {
        assert_eq!(path.subresources(true), ["proxy"], "{target}");
    }
    let query = Query::parse(query);
    let _ = (Channels::parse(&query), route::ports(&query), log::Options::parse(&query, Default::default()));
}
