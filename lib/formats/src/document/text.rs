//! A document's text, and the slips in it that a parser would not point out.

use super::Error;
use crate::text;

pub(super) fn decode(bytes: &[u8]) -> Result<String, Error> {
    let text = text::decode(bytes).map_err(|error| Error::Text { line: error.line, cause: error.to_string() })?;
    // A power cut can leave zeros in a file, which must not pass for its end.
    if let Some((before, _)) = text.split_once('\0') {
        let cause = "holds a zero byte; the file is damaged, or is not UTF-8".into();
        return Err(Error::Text { line: text::last_line(before), cause });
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
