//! Turns a line of the log that comes again and again into one line, and then counts at growing intervals.

use std::time::Duration;

const MOST_LINES: usize = 128;
/// Of a line, this many bytes are kept to head its count.
const MOST_KEPT: usize = 240;
const FIRST_PAUSE: Duration = Duration::from_secs(30);
const LONGEST_PAUSE: Duration = Duration::from_secs(3600);
/// A line that has not come for this long is news again.
const MEMORY: Duration = Duration::from_secs(600);

/// Times are by the monotonic clock, from any origin. `T` goes with a line, as its level does.
#[derive(Debug)]
pub struct Repeats<T>(Vec<Line<T>>);

#[derive(Debug)]
struct Line<T> {
    hash: u64,
    tag: T,
    /// Empty until it is repeated.
    start: String,
    count: u64,
    seen: Duration,
    told: Duration,
    pause: Duration,
}

/// At most so many bytes of a text, and a mark where it was cut.
pub fn shortened(text: &str, most: usize) -> String {
    format!("{}{}", &text[..text.floor_char_boundary(most)], if text.len() > most { "…" } else { "" })
}

impl<T: Copy> Line<T> {
    fn tell(&mut self, now: Duration) -> Option<(T, String)> {
        let count = Some(std::mem::take(&mut self.count)).filter(|it| *it > 0)?;
        let span = now.saturating_sub(std::mem::replace(&mut self.told, now)).as_secs();
        self.pause = (self.pause * 2).min(LONGEST_PAUSE);
        Some((
            self.tag,
            format!("repeated {count} time{} in {span} s: {}", if count == 1 { "" } else { "s" }, self.start),
        ))
    }
}

impl<T: Copy> Repeats<T> {
    pub const fn new() -> Self {
        Self(Vec::new())
    }

    /// Whether the line is news. One that is may push another out, whose count is then due.
    pub fn note(&mut self, tag: T, text: &str, now: Duration) -> (bool, Option<(T, String)>) {
        let hash = crate::digest(text);
        self.0.retain(|it| it.count > 0 || now.saturating_sub(it.seen) < MEMORY);
        if let Some(line) = self.0.iter_mut().find(|it| it.hash == hash) {
            if line.start.is_empty() {
                line.start = shortened(text, MOST_KEPT);
            }
            (line.count, line.seen) = (line.count + 1, now);
            return (false, None);
        }
        let stalest = (0..self.0.len()).min_by_key(|index| self.0[*index].seen).filter(|_| self.0.len() == MOST_LINES);
        let pushed_out = stalest.and_then(|index| self.0.swap_remove(index).tell(now));
        self.0.push(Line { hash, tag, start: String::new(), count: 0, seen: now, told: now, pause: FIRST_PAUSE });
        (true, pushed_out)
    }

    /// When the next count is due, if any line has one.
    pub fn next(&self) -> Option<Duration> {
        self.0.iter().filter(|it| it.count > 0).map(|it| it.told + it.pause).min()
    }

    /// The counts that are due, or all of them.
    pub fn counts(&mut self, now: Duration, all: bool) -> Vec<(T, String)> {
        self.0.iter_mut().filter(|it| all || it.told + it.pause <= now).filter_map(|it| it.tell(now)).collect()
    }
}

impl<T: Copy> Default for Repeats<T> {
    fn default() -> Self {
        Self::new()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The log that these lines make, each given with its second.
    fn log(lines: impl IntoIterator<Item = (u64, String)>) -> (Vec<String>, Repeats<()>) {
        let mut repeats = Repeats::new();
        let mut log = Vec::new();
        for (second, text) in lines {
            let now = Duration::from_secs(second);
            while let Some(due) = repeats.next().filter(|due| *due <= now) {
                log.extend(repeats.counts(due, false).into_iter().map(|it| it.1));
            }
            let (is_news, pushed_out) = repeats.note((), &text, now);
            log.extend(pushed_out.map(|it| it.1).into_iter().chain(is_news.then_some(text)));
        }
        (log, repeats)
    }

    #[test]
    fn a_line_each_second_for_a_day_is_logged_once_and_no_repeat_goes_uncounted() {
        let (mut lines, mut repeats) = log((0..86_400).map(|second| (second, "no".into())));
        assert_eq!(lines[..3], ["no", "repeated 29 times in 30 s: no", "repeated 60 times in 60 s: no"]);
        lines.extend(repeats.counts(Duration::from_secs(86_400), true).into_iter().map(|it| it.1));
        let counted: u64 = lines[1..].iter().map(|it| it.split(' ').nth(1).unwrap().parse::<u64>().unwrap()).sum();
        assert_eq!((counted, lines.len(), repeats.next()), (86_399, 31, None));
    }

    #[test]
    fn lines_are_counted_apart_and_one_that_has_long_been_absent_is_news() {
        let (lines, _) = log([(0, "a"), (1, "b"), (2, "a"), (700, "a")].map(|(at, it)| (at, it.into())));
        assert_eq!(lines, ["a", "b", "repeated 1 time in 30 s: a", "a"]);
    }

    #[test]
    fn memory_is_bounded_and_a_line_that_is_pushed_out_gives_its_count() {
        let (lines, repeats) = log((0..2000).map(|number| (0, format!("{} {}", number / 2, "é".repeat(500)))));
        assert_eq!(lines.iter().filter(|it| it.starts_with("repeated 1 time")).count(), 1000 - MOST_LINES);
        assert!(repeats.0.len() == MOST_LINES && repeats.0.iter().all(|it| it.start.len() <= MOST_KEPT + 3));
    }
}
