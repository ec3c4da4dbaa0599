//! Writes the log on a thread of its own, so that a reader that has stopped, or a stalled disk, holds nobody up.

use std::io::Write;
use std::sync::{Condvar, Mutex, PoisonError};
use std::time::Duration;

use crate::task::lock;

/// What may wait. Later lines are dropped, and counted.
const MAX_BYTES: usize = 256 << 10;

pub struct Sink {
    state: Mutex<State>,
    changed: Condvar,
}

struct State {
    waiting: String,
    dropped: u64,
    has_thread: bool,
    is_writing: bool,
}

impl Sink {
    pub const fn new() -> Self {
        let state = State { waiting: String::new(), dropped: 0, has_thread: false, is_writing: false };
        Self { state: Mutex::new(state), changed: Condvar::new() }
    }

    /// `gap` makes the line that tells how many were dropped. Lines wait until this has succeeded.
    pub fn start(&'static self, out: impl Write + Send + 'static, gap: fn(u64) -> String) {
        let mut state = lock(&self.state);
        if !state.has_thread {
            state.has_thread = std::thread::Builder::new().spawn(move || self.run(out, gap)).is_ok();
        }
    }

    pub fn push(&self, line: &str) {
        let mut state = lock(&self.state);
        match state.dropped == 0 && state.waiting.len() + line.len() <= MAX_BYTES {
            true => state.waiting.push_str(line),
            false => state.dropped += 1,
        }
        self.changed.notify_all();
    }

    /// Waits until all is written, or for `patience`.
    pub fn drain(&self, patience: Duration) {
        let is_busy = |it: &mut State| it.has_thread && (it.is_writing || !it.waiting.is_empty());
        drop(self.changed.wait_timeout_while(lock(&self.state), patience, is_busy));
    }

    fn run(&self, mut out: impl Write, gap: fn(u64) -> String) {
        loop {
            let idle = self.changed.wait_while(lock(&self.state), |it| it.waiting.is_empty());
            let mut state = idle.unwrap_or_else(PoisonError::into_inner);
            let mut lines = std::mem::take(&mut state.waiting);
            let dropped = std::mem::take(&mut state.dropped);
            state.is_writing = true;
            drop(state);
            lines.extend((dropped > 0).then(|| gap(dropped)));
            let _ = out.write_all(lines.as_bytes());
            lock(&self.state).is_writing = false;
            self.changed.notify_all();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader};

    use super::*;

    #[test]
    fn with_no_reader_lines_are_dropped_and_each_is_accounted_for_later() {
        static SINK: Sink = Sink::new();
        let (reader, writer) = std::io::pipe().unwrap();
        SINK.start(writer, |count| format!("{count}\n"));
        let line = "x".repeat(999) + "\n";
        let total = 2000;
        (0..total).for_each(|_| SINK.push(&line));
        let mut lines = BufReader::new(reader).lines();
        let mut written = 0;
        let mut dropped = 0;
        while written + dropped < total {
            match lines.next().unwrap().unwrap().parse::<u64>() {
                Ok(count) => dropped += count,
                Err(_) => written += 1,
            }
        }
        assert!(written > 200 && dropped > 1000 && written + dropped == total, "{written} {dropped}");
    }
}
