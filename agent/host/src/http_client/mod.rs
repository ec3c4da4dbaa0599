//! Outgoing connections: to the API server, a manifest URL, and the pods that are probed.

pub mod dial;
mod error;
pub mod fetch;
mod lenient;

pub use holdfast_http::explain;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

pub use self::error::Error;

/// A host as a URL has it, with brackets round an IPv6 address.
pub fn url_host(host: &str) -> String {
    if host.contains(':') { format!("[{host}]") } else { host.to_owned() }
}

/// Text as one part of a path or a query.
pub fn escape(text: &str) -> String {
    const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
    utf8_percent_encode(text, RESERVED).to_string()
}
