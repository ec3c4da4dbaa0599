//! Which log a request means, and how the runtime's records become what the caller sees.

use std::borrow::Cow;

use holdfast_formats::{Invalid, invalid};
use jiff::{SignedDuration, Timestamp};
use serde::Deserialize;

use super::Query;
use crate::model::{ContainerStatus, PodStatus};

/// A longer record is passed on in pieces, so that no container can make the agent hold more.
const MAX_RECORD: usize = 256 << 10;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Options {
    pub follow: bool,
    pub previous: bool,
    pub timestamps: bool,
    pub since: Option<Timestamp>,
    /// Counts records, of which a long line has several.
    pub tail: Option<u64>,
    pub limit: Option<u64>,
}

impl Options {
    pub fn parse(query: &Query, now: Timestamp) -> Result<Self, Invalid> {
        let flag = |name| query.first(name).is_some_and(|it| it != "0" && !it.eq_ignore_ascii_case("false"));
        let number = |name: &str, least: i64| {
            let read = |text: &str| text.parse::<i64>().ok().filter(|it| *it >= least);
            let fault = || format!("{name}: expected a whole number of at least {least}");
            query.first(name).map(|text| read(text).ok_or_else(fault)).transpose()
        };
        let time = query.first("sinceTime").filter(|it| !it.is_empty()).map(str::parse::<Timestamp>).transpose();
        let since = match (number("sinceSeconds", 1)?, time.map_err(|error| invalid!("sinceTime: {error}"))?) {
            (Some(_), Some(_)) => return Err("at most one of sinceTime and sinceSeconds may be given".into()),
            (Some(seconds), None) => now.checked_sub(SignedDuration::from_secs(seconds)).ok(),
            (None, time) => time,
        };
        let tail = match query.first("tail") {
            Some("all") => None,
            None | Some("") => number("tailLines", 0)?,
            Some(_) => number("tail", 0)?,
        };
        if query.first("stream").is_some_and(|it| it != "All") {
            return Err("stream: stdout and stderr cannot be read apart".into());
        }
        Ok(Self {
            follow: flag("follow"),
            previous: flag("previous"),
            timestamps: flag("timestamps"),
            since,
            tail: tail.map(i64::unsigned_abs),
            limit: number("limitBytes", 1)?.map(i64::unsigned_abs),
        })
    }
}

/// The ID, as the status has it, of the run whose log is meant. Tools match on the words of these errors.
pub fn run_of<'a>(status: &'a PodStatus, pod: &str, container: &str, previous: bool) -> Result<&'a str, Invalid> {
    let subject = format!("container {container:?} in pod {pod:?}");
    let ContainerStatus { state, last_state, container_id, .. } =
        status.container(container).ok_or_else(|| invalid!("{subject} is not available"))?;
    let [ended, last] = [state, last_state]
        .map(|it| it.terminated.as_ref().map(|it| it.container_id.as_str()).filter(|id| !id.is_empty()));
    if previous {
        return last.ok_or_else(|| invalid!("previous terminated {subject} not found"));
    }
    let running = state.running.as_ref().map(|_| container_id.as_str());
    running.or(ended).or(last).ok_or_else(|| match state.waiting.as_ref().map(|it| it.reason.as_str()) {
        None => invalid!("{subject} is terminated"),
        Some("ErrImagePull") => invalid!("{subject} is waiting to start: image can't be pulled"),
        Some("ImagePullBackOff") => invalid!("{subject} is waiting to start: trying and failing to pull image"),
        Some(reason) => invalid!("{subject} is waiting to start: {reason}"),
    })
}

/// The time in the name of a rotated file of the log `live`, which sorts as text.
pub fn rotation_stamp<'a>(live: &str, file: &'a str) -> Option<&'a str> {
    let rest = file.strip_prefix(live)?.strip_prefix('.')?;
    let stamp = rest.strip_suffix(".gz").unwrap_or(rest);
    let fits = |(at, byte): (usize, u8)| if at == 8 { byte == b'-' } else { byte.is_ascii_digit() };
    (stamp.len() == 15 && stamp.bytes().enumerate().all(fits)).then_some(stamp)
}

struct Record<'a> {
    time: Cow<'a, str>,
    text: Cow<'a, [u8]>,
}

impl<'a> Record<'a> {
    /// A record is a time, a stream, F or P for a whole or partial line, and the text; or Docker's JSON.
    fn parse(line: &'a [u8]) -> Option<Self> {
        if line.starts_with(b"{") {
            #[derive(Deserialize)]
            struct Docker {
                time: String,
                log: String,
            }
            let Docker { time, log } = serde_json::from_slice(line).ok()?;
            return Some(Self { time: time.into(), text: log.into_bytes().into() });
        }
        let mut fields = line.splitn(4, |byte| *byte == b' ');
        let time = fields.next()?;
        let stream = fields.next()?;
        let tag = fields.next()?;
        let text = fields.next()?;
        let text = text.strip_suffix(b"\n").filter(|_| tag.starts_with(b"P")).unwrap_or(text);
        let time = str::from_utf8(time).ok().filter(|_| matches!(stream, b"stdout" | b"stderr"))?;
        Some(Self { time: time.into(), text: text.into() })
    }

    /// The time with all nine digits, so that lines align and sort.
    fn fixed_time(&self) -> Option<String> {
        let (whole, rest) = self.time.split_at_checked("2006-01-02T15:04:05".len())?;
        let (fraction, zone) = rest.split_at(rest.find(['Z', '+', '-'])?);
        Some(format!("{whole}.{:0<9}{zone} ", fraction.trim_start_matches('.')))
    }
}

/// Turns the bytes of log files, in pieces of any size, into output. A damaged record is passed over.
#[derive(Debug)]
pub struct Printer {
    options: Options,
    pending: Vec<u8>,
    mid_line: bool,
}

impl Printer {
    pub fn new(options: Options) -> Self {
        Self { options, pending: Vec::new(), mid_line: false }
    }

    /// Whether `limitBytes` has been reached.
    pub fn is_full(&self) -> bool {
        self.options.limit == Some(0)
    }

    pub fn feed(&mut self, bytes: &[u8], out: &mut Vec<u8>) {
        for piece in bytes.split_inclusive(|byte| *byte == b'\n') {
            self.pending.extend(piece);
            if piece.ends_with(b"\n") {
                self.end_record(out);
            } else if self.pending.len() > MAX_RECORD {
                // What is kept makes the rest a record with the same time and tag, or as damaged as this one.
                let head = match Record::parse(&self.pending) {
                    Some(Record { text: Cow::Borrowed(text), .. }) => self.pending.len() - text.len(),
                    _ => 0,
                };
                let head =
                    if (1..MAX_RECORD / 2).contains(&head) { self.pending[..head].to_vec() } else { b"?".into() };
                self.end_record(out);
                self.pending = head;
            }
        }
    }

    /// Prints what there is of a record, as at the end of a file.
    pub fn end_record(&mut self, out: &mut Vec<u8>) {
        let is_due = |it: &Record| it.time.parse::<Timestamp>().is_ok_and(|time| Some(time) >= self.options.since);
        if let Some(record) = Record::parse(&self.pending).filter(is_due) {
            let start = out.len();
            if self.options.timestamps && !self.mid_line {
                out.extend(record.fixed_time().unwrap_or_default().bytes());
            }
            out.extend(&*record.text);
            self.mid_line = record.text.last().map_or(self.mid_line || out.len() > start, |last| *last != b'\n');
            if let Some(room) = &mut self.options.limit {
                let taken = (*room).min((out.len() - start) as u64);
                out.truncate(start + taken as usize);
                *room -= taken;
            }
        }
        self.pending.clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LOG: &str = "2025-01-01T00:00:01.5Z stdout F one\n\
        \0\0damaged\n\
        2025-01-01T02:00:02+02:00 stderr P tw\n\
        2025-01-01T00:00:03Z stderr F o\n\
        {\"log\":\"three\\n\",\"stream\":\"stdout\",\"time\":\"2025-01-01T00:00:04.123456789Z\"}\n\
        2025-01-01T00:00:05Z stdout F \n";

    fn options(query: &str) -> Result<Options, Invalid> {
        Options::parse(&Query::parse(query), "2025-01-01T00:00:10Z".parse().unwrap())
    }

    fn print(log: &str, query: &str, piece: usize) -> String {
        let mut printer = Printer::new(options(query).unwrap());
        let mut out = Vec::new();
        for bytes in log.as_bytes().chunks(piece) {
            printer.feed(bytes, &mut out);
            assert!(printer.pending.len() <= MAX_RECORD);
        }
        String::from_utf8(out).unwrap()
    }

    #[test]
    fn the_output_follows_the_options_however_the_file_is_cut_up() {
        let stamped = "2025-01-01T00:00:01.500000000Z one\n2025-01-01T02:00:02.000000000+02:00 two\n\
            2025-01-01T00:00:04.123456789Z three\n2025-01-01T00:00:05.000000000Z \n";
        for (query, expected) in [
            ("timestamps=false", "one\ntwo\nthree\n\n"),
            ("timestamps=true", stamped),
            ("sinceSeconds=8", "two\nthree\n\n"),
            ("sinceSeconds=9223372036854775807", "one\ntwo\nthree\n\n"),
            ("sinceTime=2025-01-01T01:00:04%2B01:00", "three\n\n"),
            ("limitBytes=5", "one\nt"),
            ("limitBytes=4&timestamps=1", "2025"),
        ] {
            (1..LOG.len()).for_each(|piece| assert_eq!(print(LOG, query, piece), expected, "{query} by {piece}"));
        }
    }

    #[test]
    fn a_record_of_any_length_passes_whole_in_bounded_space() {
        let text = "word ".repeat(MAX_RECORD);
        let log = format!("{text}\n2025-01-01T00:00:01Z stdout F {text}\n");
        assert!(print(&log, "timestamps=1", 4096) == format!("2025-01-01T00:00:01.000000000Z {text}\n"));
    }

    #[test]
    fn a_bad_option_is_named() {
        for bad in ["tailLines=-1", "tail=x", "limitBytes=0", "sinceSeconds=0", "sinceTime=noon", "stream=Stdout"] {
            assert!(options(bad).unwrap_err().to_string().starts_with(bad.split('=').next().unwrap()), "{bad}");
        }
        assert!(options("sinceSeconds=1&sinceTime=2025-01-01T00:00:00Z").is_err());
        assert_eq!(options("tail=all&tailLines=3").unwrap().tail, None);
    }

    #[test]
    fn only_finished_rotations_of_the_same_log_count() {
        for file in ["1.log.20250101-000001", "1.log.20250101-000001.gz"] {
            assert_eq!(rotation_stamp("1.log", file), Some("20250101-000001"));
        }
        for file in ["1.log", "11.log.20250101-000001", "1.log.20250101-000001.tmp", "1.log.old"] {
            assert_eq!(rotation_stamp("1.log", file), None);
        }
    }
}
