//! Files of variables, which one container writes for the next: `NAME='value'`, as a shell would read them.

use holdfast_formats::{Invalid, invalid, text};

pub const MAX_BYTES: usize = 1 << 20;

/// The first value of `key`. As under the kubelet, an empty one counts as none, and later lines are not looked at. An error
/// never quotes the file, which may hold secrets.
pub fn value(bytes: &[u8], key: &str) -> Result<Option<String>, Invalid> {
    const BLANK: [char; 2] = [' ', '\t'];
    let text = text::decode(bytes).map_err(|error| invalid!("line {}: {error}", error.line))?;
    let mut lines = (1..).zip(text.lines());
    while let Some((number, line)) = lines.next() {
        let wrong = |cause: &str| invalid!("line {number}: {cause}");
        let line = line.trim_start_matches(BLANK);
        if line.is_empty() || line.starts_with('#') {
            continue;
        }
        let assignment = line.split_once('=').filter(|(name, _)| !name.is_empty() && !name.ends_with(BLANK));
        let (name, rest) = assignment.ok_or_else(|| wrong("expected NAME='value'"))?;
        let mut value = String::new();
        // To a shell, a space after the sign ends the assignment.
        if !rest.starts_with(BLANK) {
            let mut rest = rest.strip_prefix('\'').ok_or_else(|| wrong("the value must be in single quotes"))?;
            let (end, after) = loop {
                if let Some(parts) = rest.split_once('\'') {
                    break parts;
                }
                value.extend([rest, "\n"]);
                rest = lines.next().ok_or_else(|| wrong("the quote is never closed"))?.1;
            };
            value += end;
            if after.trim_start_matches(BLANK).chars().next().is_some_and(|it| it != '#') {
                return Err(wrong("only a comment may follow the closing quote"));
            }
        }
        if name == key {
            return Ok(Some(value).filter(|it| !it.is_empty()));
        }
    }
    Ok(None)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_is_read_as_the_kubelet_reads_it_however_it_was_saved() {
        let cases = [
            ("K='v'", Ok(Some("v"))),
            ("\u{feff}# note\r\n\r\n  K='v' # note\r\n", Ok(Some("v"))),
            ("A='1\nK=2'\nK='a $b\r\n#c=\"'\nK='later'\nbroken", Ok(Some("a $b\n#c=\""))),
            ("K=''", Ok(None)),
            ("K= 'v'", Ok(None)),
            ("KK='v'\n", Ok(None)),
            ("", Ok(None)),
            ("\nK=secret", Err("line 2: the value must be in single quotes")),
            ("K ='v'", Err("line 1: expected NAME='value'")),
            ("K='a'b", Err("line 1: only a comment may follow the closing quote")),
            ("K='a\nb", Err("line 1: the quote is never closed")),
        ];
        for (file, expected) in cases {
            let found = value(file.as_bytes(), "K").map_err(|it| it.to_string());
            assert_eq!(found, expected.map(|it| it.map(String::from)).map_err(String::from), "{file:?}");
        }
    }
}
