//! What a proxy must not pass on.

use http::HeaderMap;
use http::header::{CONNECTION, EXPECT, HOST, HeaderName, PROXY_AUTHORIZATION, TE, TRANSFER_ENCODING, UPGRADE};

static FIXED: [HeaderName; 9] = [
    CONNECTION,
    EXPECT,
    HOST,
    PROXY_AUTHORIZATION,
    TE,
    TRANSFER_ENCODING,
    UPGRADE,
    HeaderName::from_static("keep-alive"),
    HeaderName::from_static("proxy-connection"),
];

/// Removes the headers that are about one connection. A proxy adds its own afterwards, or a caller could name them.
pub fn drop_hop_headers(headers: &mut HeaderMap) {
    let lists = headers.get_all(CONNECTION).iter().filter_map(|it| it.to_str().ok());
    let named = lists.flat_map(|it| it.split(',')).filter_map(|it| it.trim().parse().ok());
    for name in Vec::from_iter(named.chain(headers.keys().filter(|it| FIXED.contains(it)).cloned())) {
        headers.remove::<HeaderName>(name);
    }
}
