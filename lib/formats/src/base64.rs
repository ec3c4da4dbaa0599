//! Base64 as people write it: `base64` wraps its lines, and some tools leave the padding off.

use ::base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use ::base64::{DecodeError, Engine, alphabet};

const ENGINE: GeneralPurpose = GeneralPurpose::new(
    &alphabet::STANDARD,
    GeneralPurposeConfig::new()
        .with_decode_padding_mode(DecodePaddingMode::Indifferent)
        .with_decode_allow_trailing_bits(true),
);

pub fn decode(text: &str) -> Result<Vec<u8>, DecodeError> {
    ENGINE.decode(text).or_else(|_| ENGINE.decode(String::from_iter(text.split_ascii_whitespace())))
}

pub fn encode(bytes: &[u8]) -> String {
    ENGINE.encode(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn padding_and_line_breaks_make_no_difference() {
        for text in ["b3R0ZXI=", "b3R0ZXI", "b3R0\nZXI=\n", " b3R0\r\nZXI", "b3R0ZXJ="] {
            assert_eq!(decode(text).unwrap(), b"otter", "{text:?}");
        }
        assert!(decode("b3R0*ZXI=").is_err());
        assert_eq!(encode(b"otter"), "b3R0ZXI=");
    }
}
