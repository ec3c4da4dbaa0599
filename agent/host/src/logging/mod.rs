//! The agent's log, on the standard error: one line for each message, whatever text the message holds.
//!
//! Only our own lines are shown: libraries' lines can quote requests and bodies, and so secrets.

mod sink;

use std::fmt::{self, Write as _};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{LazyLock, Mutex};
use std::time::Duration;

use holdfast_core::repeats::{Repeats, shortened};
use holdfast_formats::Invalid;
use tokio::sync::Notify;
use tokio::time::Instant;
use tracing::field::Field;
use tracing::level_filters::LevelFilter;
use tracing::subscriber::Interest;
use tracing::{Event, Level, Metadata, span};

use self::sink::Sink;
use crate::task::{lock, until};
use crate::text::safe;

/// With their syslog priorities.
pub const LEVELS: [(&str, Level, u8); 4] =
    [("error", Level::ERROR, 3), ("warn", Level::WARN, 4), ("info", Level::INFO, 6), ("debug", Level::DEBUG, 7)];
/// journald cuts a line in two at 48 KiB, and would read a priority at the start of the second part.
const MAX_LINE: usize = 16 << 10;

/// An index into [`LEVELS`].
static LEVEL: AtomicUsize = AtomicUsize::new(2);
static REPEATS: Mutex<Repeats<Level>> = Mutex::new(Repeats::new());
static REPEATED: Notify = Notify::const_new();
static SINK: Sink = Sink::new();
static BEGAN: LazyLock<Instant> = LazyLock::new(Instant::now);

/// A child of a service inherits the variable, though its output may go elsewhere.
static IS_JOURNAL: LazyLock<bool> = LazyLock::new(|| {
    let own = nix::sys::stat::fstat(std::io::stderr()).map(|it| format!("{}:{}", it.st_dev, it.st_ino));
    own.is_ok_and(|own| std::env::var("JOURNAL_STREAM") == Ok(own))
});

pub fn start(verbosity: u32) {
    LEVEL.store(if verbosity >= 4 { 3 } else { 2 }, Relaxed);
    let _ = tracing::subscriber::set_global_default(Lines);
}

pub fn level() -> &'static str {
    LEVELS[LEVEL.load(Relaxed)].0
}

/// It holds until the agent ends.
pub fn set_level(name: &str) -> Result<(), Invalid> {
    let index = LEVELS.iter().position(|it| it.0 == name).ok_or("the levels are error, warn, info and debug")?;
    if LEVEL.swap(index, Relaxed) != index {
        write(Level::INFO, &format!("the log's level is now {name}"));
    }
    Ok(())
}

/// Logs each count when it is due. It sleeps while nothing is repeated.
pub async fn log_repeat_counts() {
    loop {
        let next = lock(&REPEATS).next();
        tokio::select! {
            () = REPEATED.notified() => {}
            () = until(next.map(|it| *BEGAN + it)) => write_counts(false),
        }
    }
}

fn write_counts(all: bool) {
    let counts = lock(&REPEATS).counts(BEGAN.elapsed(), all);
    counts.iter().for_each(|(level, text)| write(*level, text));
}

/// Logs the counts that are still owed, and why the agent ends, if that is a failure.
pub fn finish(failure: Option<&str>) {
    write_counts(true);
    match failure {
        Some(why) if *IS_JOURNAL => write(Level::ERROR, why),
        Some(why) => push(&format!("holdfast: {}\n", safe(why))),
        None => {}
    }
    SINK.drain(Duration::from_secs(5));
}

fn write(level: Level, text: &str) {
    push(&line(level, text));
}

fn push(line: &str) {
    SINK.start(std::io::stderr(), |count| {
        self::line(Level::WARN, &format!("{count} lines were dropped, as the log was not read"))
    });
    SINK.push(line);
}

fn line(level: Level, text: &str) -> String {
    let text = shortened(&safe(text.trim_end()), MAX_LINE);
    match LEVELS.iter().find(|it| it.1 == level).filter(|_| *IS_JOURNAL) {
        Some((_, _, priority)) => format!("<{priority}>{text}\n"),
        None => format!("{:.6} {:>5} {text}\n", jiff::Timestamp::now(), level.as_str()),
    }
}

/// The agent has no spans, so this does without the memory that a registry of them takes.
struct Lines;

impl tracing::Subscriber for Lines {
    fn register_callsite(&self, site: &'static Metadata<'static>) -> Interest {
        if is_ours(site) { Interest::sometimes() } else { Interest::never() }
    }

    fn max_level_hint(&self) -> Option<LevelFilter> {
        Some(LevelFilter::DEBUG)
    }

    fn enabled(&self, site: &Metadata<'_>) -> bool {
        is_ours(site) && *site.level() <= LEVELS[LEVEL.load(Relaxed)].1
    }

    fn event(&self, event: &Event<'_>) {
        let level = *event.metadata().level();
        let mut text = String::new();
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
            let _ =
                if field.name() == "message" { write!(text, "{value:?}") } else { write!(text, " {field}={value:?}") };
        });
        let (is_news, pushed_out) =
            if level <= Level::WARN { lock(&REPEATS).note(level, &text, BEGAN.elapsed()) } else { (true, None) };
        pushed_out.iter().for_each(|(level, text)| write(*level, text));
        if is_news { write(level, &text) } else { REPEATED.notify_one() }
    }

    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }

    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}

    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}

    fn enter(&self, _: &span::Id) {}

    fn exit(&self, _: &span::Id) {}
}

fn is_ours(site: &Metadata<'_>) -> bool {
    site.is_event() && site.target().starts_with("holdfast")
}
