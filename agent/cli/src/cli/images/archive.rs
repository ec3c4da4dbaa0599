//! Reads an image archive, and shows how far it has come.

use std::fs::File;
use std::io::{self, BufReader, IsTerminal, Read, Seek, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;

use flate2::bufread::MultiGzDecoder;
use holdfast_core::archive::{self, LISTS, Name};

const MAX_LIST: u64 = 4 << 20;
const GZIP: &[u8] = b"\x1f\x8b";
const OTHERS: [(&[u8], &str); 4] =
    [(b"\x28\xb5\x2f\xfd", "zstd"), (b"\xfd7zXZ", "xz"), (b"BZh", "bzip2"), (b"PK\x03\x04", "zip")];

pub fn mebibytes(bytes: u64) -> String {
    format!("{:.1} MiB", bytes as f64 / f64::from(1 << 20))
}

/// On a terminal it rewrites one line at each percent. Elsewhere it adds one at each tenth.
struct Progress {
    file: File,
    /// `None` to show nothing.
    doing: Option<&'static str>,
    done: u64,
    total: u64,
    shown: Option<u64>,
    is_terminal: bool,
}

impl Read for Progress {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.file.read(buffer)?;
        self.done += count as u64;
        let percent = (self.done.saturating_mul(100) / self.total.max(1)).min(100);
        let step = Some(if self.is_terminal { percent } else { percent / 10 });
        if let Some(doing) = self.doing.filter(|_| std::mem::replace(&mut self.shown, step) != step) {
            let end = if self.is_terminal && percent < 100 { '\r' } else { '\n' };
            let _ = write!(io::stderr(), "{doing} {percent:3}% of {}{end}", mebibytes(self.total));
        }
        Ok(count)
    }
}

/// With its length, and whether it is gzipped.
fn inspect(path: &Path) -> io::Result<(File, u64, bool)> {
    // It is read twice, which a pipe does not allow.
    if !path.metadata()?.is_file() {
        return Err(io::Error::other("it is not a file"));
    }
    let file = File::open(path)?;
    let mut start = [0; 6];
    let length = file.metadata()?.len();
    let _ = file.read_at(&mut start, 0)?;
    match OTHERS.iter().find(|(magic, _)| start.starts_with(magic)) {
        Some((_, tool)) => Err(io::Error::other(format!("it is packed with {tool}; unpack it first"))),
        None => Ok((file, length, start.starts_with(GZIP))),
    }
}

/// The archive as a plain tar stream.
pub fn open(path: &Path, doing: &'static str, is_quiet: bool) -> io::Result<Box<dyn Read>> {
    let (file, total, is_gzipped) = inspect(path)?;
    let doing = (!is_quiet).then_some(doing);
    let is_terminal = io::stderr().is_terminal();
    let reader =
        BufReader::with_capacity(256 << 10, Progress { file, doing, done: 0, total, shown: None, is_terminal });
    Ok(if is_gzipped { Box::new(MultiGzDecoder::new(reader)) } else { Box::new(reader) })
}

/// Goes through the whole archive, so that one which was cut short is refused before the runtime sees it.
pub fn names(path: &Path, is_quiet: bool) -> anyhow::Result<Vec<Name>> {
    let (file, length, is_gzipped) = inspect(path)?;
    let read = || {
        if is_gzipped {
            let mut tar = tar::Archive::new(open(path, "checking", is_quiet)?);
            let lists = lists(tar.entries()?)?;
            // gzip's checksum is at the very end.
            return io::copy(&mut tar.into_inner(), &mut io::sink()).map(|_| lists);
        }
        let mut tar = tar::Archive::new(file);
        let lists = lists(tar.entries_with_seek()?)?;
        let is_whole = tar.into_inner().stream_position()? <= length;
        if is_whole { Ok(lists) } else { Err(io::ErrorKind::UnexpectedEof.into()) }
    };
    let lists = read().map_err(|error| match error.raw_os_error() {
        Some(_) => format!("cannot read it: {error}"),
        // The library's own words quote the file's bytes.
        None => "it is no tar archive, or was damaged or cut short".to_owned(),
    });
    Ok(archive::names(&lists.map_err(anyhow::Error::msg)?)?)
}

fn lists(entries: tar::Entries<'_, impl Read>) -> io::Result<[Option<Vec<u8>>; 2]> {
    let mut lists = [None, None];
    for entry in entries {
        let entry = entry?;
        let path = entry.path_bytes().into_owned();
        if let Some(at) = LISTS.iter().position(|it| it.as_bytes() == path.strip_prefix(b"./").unwrap_or(&path)) {
            entry.take(MAX_LIST).read_to_end(lists[at].insert(Vec::new()))?;
        }
    }
    Ok(lists)
}
