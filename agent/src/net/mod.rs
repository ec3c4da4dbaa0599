//! Outgoing connections: to the API server, a manifest URL, and the pods that are probed.

pub mod dial;
pub mod fetch;

pub use holdfast_http::explain;

/// A host as a URL has it, with brackets round an IPv6 address.
pub fn url_host(host: &str) -> String {
    if host.contains(':') { format!("[{host}]") } else { host.to_owned() }
}

/// Text as one part of a path or a query.
pub fn escape(text: &str) -> String {
    escape_but(text, "")
}

/// Percent-encodes all but letters, digits, the unreserved marks and `kept`.
pub fn escape_but(text: &str, kept: &str) -> String {
    let plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-._~".contains(&byte) || kept.as_bytes().contains(&byte);
    text.bytes().map(|byte| if plain(byte) { char::from(byte).to_string() } else { format!("%{byte:02X}") }).collect()
}
