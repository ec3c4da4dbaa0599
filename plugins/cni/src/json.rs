//! JSON as people save it.

use holdfast_formats::{Invalid, text};
use serde_json::{Map, Value};

use crate::error::{Error, UNDECODABLE};

pub type Object = Map<String, Value>;

pub const MAX_BYTES: usize = 1 << 20;
const MAX_DEPTH: usize = 32;

/// Reads one object, past a byte-order mark, comments and trailing commas.
pub fn object(bytes: &[u8]) -> Result<Object, Error> {
    let refuse = |cause: String| Error::new(UNDECODABLE, cause);
    let too_deep = || refuse(format!("nested deeper than the limit of {MAX_DEPTH} levels"));
    if bytes.len() > MAX_BYTES {
        return Err(refuse(format!("larger than the limit of {MAX_BYTES} bytes")));
    }
    let text = text::decode(bytes).map_err(|error| refuse(format!("line {}: {error}", error.line)))?;
    let text = without_comments(&text).map_err(|why| refuse(why.to_string()))?;
    if text.trim().is_empty() {
        return Err(refuse("the file is empty".into()));
    }
    match serde_json::from_str(&text) {
        Ok(value) if depth(&value) > MAX_DEPTH => Err(too_deep()),
        Ok(Value::Object(object)) => Ok(object),
        Ok(_) => Err(refuse("must be one JSON object".into())),
        Err(error) if error.to_string().starts_with("recursion limit") => Err(too_deep()),
        Err(error) => Err(refuse(format!("not JSON: {error}"))),
    }
}

fn without_comments(text: &str) -> Result<String, Invalid> {
    // The last line may be a comment with no end of line.
    let text = text.replace("\r\n", "\n").replace('\r', "\n") + "\n";
    let mut blanked = text.clone().into_bytes();
    json_strip_comments::strip_slice(&mut blanked).map_err(|_| "not JSON: a stray slash or an open comment")?;
    // Line breaks inside comments were blanked too, and errors count lines.
    blanked.iter_mut().zip(text.bytes()).filter(|(_, was)| *was == b'\n').for_each(|(byte, was)| *byte = was);
    String::from_utf8(blanked).map_err(Invalid::of)
}

fn depth(value: &Value) -> usize {
    match value {
        Value::Array(items) => 1 + items.iter().map(depth).max().unwrap_or(0),
        Value::Object(fields) => 1 + fields.values().map(depth).max().unwrap_or(0),
        _ => 0,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn marks_line_ends_comments_and_trailing_commas_change_nothing() {
        let noisy = "# mine\n{ // why\n\"url\": \"http://a/*b*/#c\\\",}\", /* two\nlines */ \"n\": [1,],\n} // end";
        let utf16 = |unit: fn(u16) -> [u8; 2]| format!("\u{feff}{noisy}").encode_utf16().flat_map(unit).collect();
        let forms: [Vec<u8>; 6] = [
            noisy.into(),
            format!("\u{feff}{noisy}").into(),
            noisy.replace('\n', "\r\n").into(),
            noisy.replace('\n', "\r").into(),
            utf16(u16::to_le_bytes),
            utf16(u16::to_be_bytes),
        ];
        for form in forms {
            assert_eq!(Value::from(object(&form).unwrap()), json!({"url": "http://a/*b*/#c\",}", "n": [1]}));
        }
    }

    #[test]
    fn what_cannot_be_read_is_refused_with_its_cause() {
        let nested = |levels: usize| format!("{{\"a\":{}{}}}", "[".repeat(levels - 1), "]".repeat(levels - 1));
        assert!(object(nested(32).as_bytes()).is_ok());
        for (text, cause) in [
            (nested(33), "limit of 32 levels"),
            (nested(400_000), "limit of 32 levels"),
            (" ".repeat(MAX_BYTES + 1), "limit of 1048576 bytes"),
            ("// nothing".into(), "empty"),
            ("[]".into(), "one JSON object"),
            ("/* one\ntwo */ {\n\"a\" 1}".into(), "line 3"),
            ("{\"a\": \"half".into(), "not JSON"),
            ("{\"a\": 1 /* open".into(), "not JSON"),
            ("{\"a\": 1/2}".into(), "not JSON"),
            ("{} {}".into(), "trailing characters"),
        ] {
            let error = object(text.as_bytes()).unwrap_err().to_string();
            assert!(error.contains(cause), "{error:?} lacks {cause:?}");
        }
    }
}
