//! What `kubeadm token create --print-join-command` prints: an endpoint, a token, and the hash of an authority.

use std::net::Ipv6Addr;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use holdfast_formats::names::is_subdomain;
use holdfast_formats::{Invalid, invalid, sha256_hex};
use ring::hmac;

/// A bootstrap token. It has no `Debug`, and no error quotes it.
pub struct Token {
    /// The public half.
    pub id: String,
    secret: String,
}

impl Token {
    pub fn parse(text: &str) -> Result<Self, Invalid> {
        let fits = |part: &str, length| {
            part.len() == length && part.bytes().all(|it| it.is_ascii_lowercase() || it.is_ascii_digit())
        };
        match text.trim().split_once('.') {
            Some((id, secret)) if fits(id, 6) && fits(secret, 16) => Ok(Self { id: id.into(), secret: secret.into() }),
            _ => Err("a token is 6 small letters or digits, a dot, and 16 more".into()),
        }
    }

    pub fn bearer(&self) -> String {
        format!("{}.{}", self.id, self.secret)
    }

    /// Checks a detached JWS, `HEADER..MAC`. The header is not obeyed: the cluster signs with HS256 alone.
    pub fn has_signed(&self, content: &str, signature: &str) -> bool {
        let Some((header, mac)) = signature.split_once("..") else { return false };
        let signed = format!("{header}.{}", BASE64_URL_SAFE_NO_PAD.encode(content));
        let key = hmac::Key::new(hmac::HMAC_SHA256, self.secret.as_bytes());
        BASE64_URL_SAFE_NO_PAD.decode(mac).is_ok_and(|mac| hmac::verify(&key, signed.as_bytes(), &mac).is_ok())
    }
}

/// The hash of an authority's SubjectPublicKeyInfo, as [`parse_pin`] spells it.
pub fn pin_of(public_key: &[u8]) -> String {
    format!("sha256:{}", sha256_hex(public_key))
}

pub fn parse_pin(text: &str) -> Result<String, Invalid> {
    let pin = text.trim().to_ascii_lowercase();
    match pin.strip_prefix("sha256:") {
        Some(hex) if hex.len() == 64 && hex.bytes().all(|it| it.is_ascii_hexdigit()) => Ok(pin),
        Some(hex) => Err(invalid!("expected 64 hexadecimal digits after sha256:, and found {} characters", hex.len())),
        None => Err("expected sha256: and 64 hexadecimal digits".into()),
    }
}

/// The URL of `HOST:PORT`.
pub fn parse_endpoint(text: &str) -> Result<String, Invalid> {
    let bare = text.trim().trim_start_matches("https://").trim_end_matches('/').to_ascii_lowercase();
    let is_host = |host: &str| match host.strip_prefix('[').and_then(|it| it.strip_suffix(']')) {
        Some(address) => address.parse::<Ipv6Addr>().is_ok(),
        None => is_subdomain(host),
    };
    match bare.rsplit_once(':').map(|(host, port)| (host, port.parse::<u16>())) {
        Some((host, Ok(port @ 1..))) if is_host(host) => Ok(format!("https://{host}:{port}")),
        _ => Err("expected the API server as HOST:PORT, such as 192.0.2.1:6443 or [2001:db8::1]:6443".into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_signature_holds_for_one_secret_and_one_content() {
        // Made with `openssl dgst -sha256 -hmac`.
        let signature = "eyJhbGciOiJIUzI1NiIsImtpZCI6ImFiY2RlZiJ9..5IxTJZuUi-RG4VduNRNzZYa2uID5-Tra1OrvgeNVHM4";
        let token = |text| Token::parse(text).unwrap();
        assert!(token("abcdef.0123456789abcdef\n").has_signed("kind: Config", signature));
        assert!(!token("abcdef.0123456789abcdee").has_signed("kind: Config", signature));
        assert!(!token("abcdef.0123456789abcdef").has_signed("kind: Config ", signature));
        for unsigned in ["", "..", "eyJhbGciOiJub25lIn0.."] {
            assert!(!token("abcdef.0123456789abcdef").has_signed("kind: Config", unsigned));
        }
    }

    #[test]
    fn what_was_mistyped_is_refused() {
        for text in ["", "abcdef", "abcdef.0123456789abcde", "ABCDEF.0123456789abcdef", "abcdé.0123456789abcdef"] {
            assert!(Token::parse(text).is_err(), "{text}");
        }
        assert_eq!(parse_pin(&pin_of(b"key").to_uppercase()), Ok(pin_of(b"key")));
        for text in [&pin_of(b"key")[..70], &pin_of(b"key")[7..], "md5:00"] {
            assert!(parse_pin(text).is_err(), "{text}");
        }
        assert_eq!(parse_endpoint("https://API.shop.test:6443/").unwrap(), "https://api.shop.test:6443");
        assert_eq!(parse_endpoint("[fd00::1]:443").unwrap(), "https://[fd00::1]:443");
        for text in ["api", "api:0", "fd00::1:6443", "http://api:80", "me@api:443", "api:443/path", ":443"] {
            assert!(parse_endpoint(text).is_err(), "{text}");
        }
    }
}
