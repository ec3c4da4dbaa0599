//! Bytes to text, for the files that people write.

use std::borrow::Cow;

#[derive(Debug, PartialEq, thiserror::Error)]
#[error("not {encoding}; save the file as UTF-8")]
pub struct Undecodable {
    encoding: &'static str,
    /// Where the first bad byte is.
    pub line: usize,
}

/// Reads UTF-8, or UTF-16 that begins with a byte-order mark. The mark is dropped.
pub fn decode(bytes: &[u8]) -> Result<Cow<'_, str>, Undecodable> {
    match encoding_rs::UTF_8.decode(bytes) {
        (text, _, false) => Ok(text),
        (text, encoding, true) => {
            let before = text.split(char::REPLACEMENT_CHARACTER).next().unwrap_or_default();
            Err(Undecodable { encoding: encoding.name(), line: last_line(before) })
        }
    }
}

/// The number of the line on which some text ends.
pub(crate) fn last_line(text: &str) -> usize {
    1 + text.matches('\n').count()
}
