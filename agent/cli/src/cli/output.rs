//! What the commands print. Text from pods and plugins is never trusted with the terminal.

use std::fmt::Write as _;
use std::io::{ErrorKind, IsTerminal, Write};

use clap::{Arg, ArgMatches};
use holdfast_host::text::{is_active, safe};
use serde::Serialize;

use super::exit::Failure;

pub fn format_arg() -> Arg {
    Arg::new("output")
        .short('o')
        .long("output")
        .value_name("FORMAT")
        .value_parser(["text", "json"])
        .default_value("text")
        .help("Text for people, or JSON for scripts")
}

/// For a command that has [`format_arg`].
pub fn wants_json(matches: &ArgMatches) -> bool {
    matches.get_one::<String>("output").is_some_and(|it| it == "json")
}

/// JSON allows DEL, C1 controls and overrides of direction as they are. Escaped, they read back the same.
pub fn safe_json(json: &str) -> String {
    let mut shown = String::with_capacity(json.len() + 1);
    for it in json.chars() {
        if it != '\n' && is_active(it) {
            let _ = write!(shown, "\\u{:04x}", u32::from(it));
        } else {
            shown.push(it);
        }
    }
    shown + "\n"
}

/// By way of a tree, so that the program holds the code for indenting only once.
pub fn json(value: &impl Serialize) -> Result<String, Failure> {
    let tree = serde_json::to_vec(value).and_then(|bytes| serde_json::from_slice::<serde_json::Value>(&bytes));
    Ok(safe_json(&format!("{:#}", tree.map_err(|error| error.to_string())?)))
}

pub fn print_json(value: &impl Serialize) -> Result<(), Failure> {
    print(&json(value)?)
}

/// Writes text that is already safe. A reader that has had enough, such as `head`, is no error.
pub fn print(text: &str) -> Result<(), Failure> {
    offer(text).map(drop)
}

/// The same, and says whether anyone still reads.
pub fn offer(text: &str) -> Result<bool, Failure> {
    let mut out = std::io::stdout().lock();
    match out.write_all(text.as_bytes()).and_then(|()| out.flush()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(format!("cannot write the output: {error}").into()),
        outcome => Ok(outcome.is_ok()),
    }
}

/// One line for the person, beside the output.
pub fn remark(text: &str) {
    let _ = writeln!(std::io::stderr(), "{}", safe(text));
}

/// Whether the output is a terminal that understands escape sequences.
pub fn is_screen() -> bool {
    std::io::stdout().is_terminal() && std::env::var_os("TERM").is_none_or(|it| it != "dumb")
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Tone {
    Plain,
    Strong,
    Good,
    Doubtful,
    Bad,
}

/// Makes text safe, and colours it unless the output is a pipe or `NO_COLOR` is set.
pub fn paint(tone: Tone, text: &str) -> String {
    let code = match tone {
        Tone::Plain => return safe(text),
        Tone::Strong => "1",
        Tone::Good => "32",
        Tone::Doubtful => "33",
        Tone::Bad => "31",
    };
    let is_wanted = is_screen() && std::env::var_os("NO_COLOR").is_none_or(|it| it.is_empty());
    if is_wanted { format!("\x1b[{code}m{}\x1b[0m", safe(text)) } else { safe(text) }
}

/// Aligned columns. Every cell is made safe.
#[derive(Default)]
pub struct Table(Vec<Vec<(Tone, String)>>);

impl Table {
    pub fn new(headings: &[&str]) -> Self {
        Self(vec![headings.iter().map(|it| (Tone::Strong, (*it).into())).collect()])
    }

    pub fn row(&mut self, cells: &[(Tone, &str)]) {
        self.0.push(cells.iter().map(|(tone, text)| (*tone, safe(text))).collect());
    }

    pub fn render(&self) -> String {
        let width =
            |column| self.0.iter().filter_map(|row| row.get(column)).map(|it: &(_, String)| it.1.chars().count()).max();
        let widths: Vec<usize> = (0..).map_while(width).collect();
        let mut page = String::new();
        for row in &self.0 {
            for ((tone, text), width) in row.iter().zip(&widths) {
                page += &paint(if text.is_empty() { Tone::Plain } else { *tone }, text);
                page += &" ".repeat(width + 2 - text.chars().count());
            }
            page.truncate(page.trim_end_matches(' ').len());
            page.push('\n');
        }
        page
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOSTILE: &str = "a\x1b[2J\x07\r\n\x7f\u{9b}31m\u{202e}\u{2066}é日";

    #[test]
    fn outside_text_is_shown_and_not_obeyed() {
        assert_eq!(safe(HOSTILE), r"a\u{1b}[2J\u{7}\r\n\u{7f}\u{9b}31m\u{202e}\u{2066}é日");
    }

    #[test]
    fn json_is_as_safe_and_reads_back_the_same() {
        let json = safe_json(&serde_json::to_string_pretty(&[HOSTILE]).unwrap());
        assert!(!json.chars().any(|it| it != '\n' && is_active(it)), "{json:?}");
        assert_eq!(serde_json::from_str::<[String; 1]>(&json).unwrap(), [HOSTILE]);
    }

    #[test]
    fn columns_are_as_wide_as_what_is_shown() {
        let mut table = Table::default();
        table.row(&[(Tone::Plain, "é\n"), (Tone::Plain, "one")]);
        table.row(&[(Tone::Plain, "b"), (Tone::Plain, "two"), (Tone::Plain, "")]);
        assert_eq!(table.render(), "é\\n  one\nb    two\n");
    }
}
