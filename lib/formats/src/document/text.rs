//! Bytes to text.

use super::Error;

/// Decodes UTF-8, or UTF-16 with a byte-order mark, and drops the marks.
pub(super) fn decode(bytes: &[u8]) -> Result<String, Error> {
    let text = match bytes {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes)?,
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes)?,
        _ => String::from_utf8(bytes.to_vec())
            .map_err(|error| after(&bytes[..error.utf8_error().valid_up_to()], "not UTF-8; save the file as UTF-8"))?,
    };
    // A power cut can leave zeros in a file, which must not pass for its end.
    if let Some(at) = text.find('\0') {
        return Err(after(&text.as_bytes()[..at], "holds a zero byte; the file is damaged, or is not UTF-8"));
    }
    // Files joined by `cat` keep a mark at the start of each.
    Ok(text.trim_start_matches('\u{feff}').replace("\n\u{feff}", "\n"))
}

/// Points out a slip near an error that the parser's own message would not reveal.
pub(super) fn with_hint(error: Error, text: &str) -> Error {
    let Error::Text { line, mut cause } = error else { return error };
    // The parser can notice only a line or two later.
    for (number, near) in (1..=line).zip(text.lines()).skip(line.saturating_sub(3)) {
        if near.contains('\u{a0}') {
            cause += &format!("; line {number} has a no-break space, which does not count as a space");
        } else if near.trim_start().starts_with("//") {
            cause += &format!("; // on line {number} does not start a comment");
        }
    }
    Error::Text { line, cause }
}

fn utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> Result<String, Error> {
    let (pairs, rest) = bytes.as_chunks::<2>();
    let mut text = String::new();
    for decoded in char::decode_utf16(pairs.iter().copied().map(unit)) {
        text.push(decoded.map_err(|_| after(text.as_bytes(), "not valid UTF-16"))?);
    }
    if rest.is_empty() { Ok(text) } else { Err(after(text.as_bytes(), "UTF-16 that ends in half a character")) }
}

fn after(read: &[u8], cause: &str) -> Error {
    Error::Text { line: 1 + read.iter().filter(|byte| **byte == b'\n').count(), cause: cause.into() }
}
