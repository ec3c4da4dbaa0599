//! The service's flags in an `EnvironmentFile`, read as systemd reads them.

use std::iter::Peekable;
use std::str::Chars;

pub const VARIABLE: &str = "HOLDFAST_FLAGS";
const BEGIN: &str = "# From here to the next mark is written by `holdfast join`, and removed by `holdfast reset`.";
const END: &str = "# The end of what `holdfast join` wrote.";

/// The words that `$NAME` is meant to stand for in `ExecStart`. [`misread`] tells where systemd would differ.
pub fn words(file: &str, name: &str) -> Option<Vec<String>> {
    let file = file.trim_start_matches('\u{feff}').replace("\r\n", "\n");
    as_systemd(&file.replace(&format!("export {name}="), &format!("{name}=")), name)
}

/// Why systemd would give the agent other flags than the file seems to, and the remedy.
pub fn misread(file: &str) -> Option<(&'static str, &'static str)> {
    if as_systemd(file, VARIABLE) == words(file, VARIABLE) {
        None
    } else if file.starts_with('\u{feff}') {
        Some(("it starts with a byte-order mark", "save it as UTF-8 without one"))
    } else if file.contains("\\\r\n") {
        Some(("a backslash does not continue a line that ends in CRLF", "save it with Unix line ends"))
    } else {
        Some(("it skips a line that starts with `export`", "remove that word"))
    }
}

/// The last assignment counts.
fn as_systemd(file: &str, name: &str) -> Option<Vec<String>> {
    let mut rest = file.chars().peekable();
    let mut found = None;
    while rest.peek().is_some() {
        let key: String = std::iter::from_fn(|| rest.next_if(|it| !matches!(it, '=' | '\n' | '\r'))).collect();
        if key.trim_start().starts_with(['#', ';']) {
            rest.find(|it| matches!(it, '\n' | '\r'));
        } else if rest.next() == Some('=') {
            found = Some(value(&mut rest)).filter(|_| key.trim() == name).or(found);
        }
    }
    found.map(|it| split(&it))
}

/// Quotes count only at the start of a value, or straight after other quotes.
fn value(rest: &mut Peekable<Chars<'_>>) -> String {
    let mut value = String::new();
    let mut quote = None;
    let mut is_bare = false;
    while let Some(it) = rest.next() {
        match (quote, it) {
            (None, '\n' | '\r') => break,
            (None, ' ' | '\t') if !is_bare => {}
            (None, '"' | '\'') if !is_bare => quote = Some(it),
            (Some(open), _) if open == it => quote = None,
            (None, '\\') => {
                value.extend(rest.next().filter(|it| !matches!(it, '\n' | '\r')));
                is_bare = true;
            }
            (Some('"'), '\\') => match rest.next_if(|it| "\"\\`$\n".contains(*it)) {
                Some('\n') => {}
                escaped => value.push(escaped.unwrap_or('\\')),
            },
            _ => {
                value.push(it);
                is_bare = quote.is_none();
            }
        }
    }
    value
}

fn split(value: &str) -> Vec<String> {
    let mut words = Vec::new();
    let mut word = None::<String>;
    let mut quote = None;
    let mut rest = value.chars();
    while let Some(it) = rest.next() {
        match (quote, it) {
            (_, '\\') => word.get_or_insert_default().extend(rest.next()),
            (None, '"' | '\'') => (quote, _) = (Some(it), word.get_or_insert_default()),
            (Some(open), _) if open == it => quote = None,
            (None, ' ' | '\t' | '\n' | '\r') => words.extend(word.take()),
            _ => word.get_or_insert_default().push(it),
        }
    }
    words.into_iter().chain(word).collect()
}

fn escaped(text: &str, special: &str) -> String {
    text.chars().flat_map(|it| special.contains(it).then_some('\\').into_iter().chain([it])).collect()
}

/// The words as a line that a shell takes apart into the same.
pub fn for_shell(words: &[String]) -> String {
    let is_plain = |it: &str| !it.is_empty() && it.chars().all(|it| it.is_alphanumeric() || "-_=/.,:@+".contains(it));
    let word = |it: &String| if is_plain(it) { it.clone() } else { format!("'{}'", it.replace('\'', r"'\''")) };
    words.iter().map(word).collect::<Vec<_>>().join(" ")
}

/// Leaves out each use of a flag that takes a value. The agent takes an underscore in a name for a dash.
pub fn without_flag(words: &[String], flag: &str) -> Vec<String> {
    let mut kept = Vec::new();
    let mut rest = words.iter();
    let is_it = |name: &str| name.replace('_', "-") == flag;
    while let Some(word) = rest.next() {
        match word.split_once('=') {
            Some((name, _)) if is_it(name) => {}
            None if is_it(word) => drop(rest.next()),
            _ => kept.push(word.clone()),
        }
    }
    kept
}

/// The file with an assignment at its end, of the flags that it gave before and these `--NAME=VALUE` in their place.
pub fn joined(file: &str, flags: &[String]) -> String {
    let file = unjoined(file);
    let names = flags.iter().filter_map(|it| Some(it.split_once('=')?.0));
    let kept = names.fold(words(&file, VARIABLE).unwrap_or_default(), |kept, name| without_flag(&kept, name));
    let word = |it: &String| if it.is_empty() { "''".into() } else { escaped(it, " \t\n\r\"'\\") };
    let value = escaped(&kept.iter().chain(flags).map(word).collect::<Vec<_>>().join(" "), "\"\\`$");
    let gap = if file.is_empty() || file.ends_with('\n') { "" } else { "\n" };
    format!("{file}{gap}{BEGIN}\n{VARIABLE}=\"{value}\"\n{END}\n")
}

/// The file without what [`joined`] added.
pub fn unjoined(file: &str) -> String {
    let parts = file.split_once(BEGIN).and_then(|(before, rest)| Some((before, rest.split_once(END)?.1)));
    parts.map_or_else(|| file.into(), |(before, after)| format!("{before}{}", after.trim_start_matches(['\r', '\n'])))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_is_read_as_systemd_reads_it() {
        let cases: [(&str, Option<&[&str]>); 9] = [
            ("", None),
            ("# F=a\n; F=b\nG=c\nF\n", None),
            ("F=\n", Some(&[])),
            ("F=a\n F = b  c \n", Some(&["b", "c"])),
            ("\u{feff}F=\"a \\\r\n b\"\r\n", Some(&["a", "b"])),
            ("F='a\nb'\nG=\"\nF=c\"", Some(&["a", "b"])),
            ("F=--x=\"a b\" \\\n c", Some(&["--x=a b", "c"])),
            ("F=\"--x='a b' \\$c ''\"", Some(&["--x=a b", "$c", ""])),
            ("# it's\nF=a # b", Some(&["a", "#", "b"])),
        ];
        for (file, expected) in cases {
            assert_eq!(words(file, "F"), expected.map(|all| all.iter().map(|it| it.to_string()).collect()), "{file:?}");
        }
    }

    #[test]
    fn what_systemd_would_read_otherwise_is_named() {
        for (file, cause) in [
            ("\u{feff}F=a b\n", Some("byte-order mark")),
            ("F=a \\\r\n b\r\n", Some("CRLF")),
            ("export F='a b'\n", Some("export")),
            ("\u{feff}# Ours.\r\nF=\"a b\"\r\n", None),
            ("# export F=c\nF=a \\\n b", None),
        ] {
            let file = file.replace('F', VARIABLE);
            assert_eq!(words(&file, VARIABLE).unwrap(), ["a", "b"], "{file:?}");
            assert_eq!(misread(&file).map(|it| cause.is_some_and(|word| it.0.contains(word))), cause.map(|_| true));
            assert_eq!(misread(&joined(&file, &["--c=d".into()])), None, "{file:?}");
        }
    }

    #[test]
    fn a_flag_goes_in_either_spelling() {
        let words = ["--a_b", "1", "--a-b=2", "--c=--a_b"].map(String::from);
        assert_eq!(without_flag(&words, "--a-b"), ["--c=--a_b"]);
    }

    #[test]
    fn joining_keeps_the_operators_flags_and_can_be_undone() {
        let file = "# mine\nHOLDFAST_FLAGS=--config /etc/mine.yaml --root-dir=\"/srv/it's $x\" --config=b\nA=1\n";
        let after = joined(file, &["--config=/new `a`\\".into()]);
        assert_eq!(words(&after, VARIABLE).unwrap(), ["--root-dir=/srv/it's $x", "--config=/new `a`\\"]);
        assert_eq!(joined(&after, &["--config=c".into()]), joined(file, &["--config=c".into()]));
        assert_eq!(unjoined(&(after + "B=2\n")), format!("{file}B=2\n"));
        assert_eq!(words(&joined("A=1", &["--a=b".into()]), VARIABLE).unwrap(), ["--a=b"]);
    }
}
