//! Reads a log and its rotated files as one. Everything here blocks.

use std::collections::{BTreeSet, VecDeque};
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, ErrorKind, Read, Seek, SeekFrom};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use flate2::read::MultiGzDecoder;
use holdfast_core::server::log::{Options, Printer, rotation_stamp};
use holdfast_host::layout::file_name;
use holdfast_sys::file::{At, children, if_present};

const BLOCK: usize = 64 << 10;
/// Enough of a file's start to hold a time in nanoseconds, which tells it from the others under any name.
const HEAD: u64 = 128;

pub enum Step {
    /// May be empty, where a whole block was left out.
    Output(Vec<u8>),
    /// All is read of a file that another has replaced. It is read once more before the next.
    Rotated,
    AtEnd,
    Full,
}

pub struct Reader {
    path: PathBuf,
    part: Part,
    bytes: Box<dyn Read + Send>,
    later: VecDeque<Part>,
    printer: Printer,
}

/// One file, held open so that compressing or removing it takes nothing from the reader.
struct Part {
    file: File,
    is_packed: bool,
    /// Its own, or for the live file that of the rotation before it. No later file has this one or an earlier.
    stamp: String,
}

impl Reader {
    pub fn open(path: PathBuf, options: Options) -> io::Result<Self> {
        let mut parts = parts(&path, "")?;
        let mut later = VecDeque::new();
        let mut wanted = options.tail;
        while let Some(part) = parts.pop() {
            let bytes = match &mut wanted {
                Some(wanted) => part.tail(wanted).at(&path)?,
                None => part.whole()?,
            };
            if parts.is_empty() || wanted == Some(0) {
                return Ok(Self { path, part, bytes, later, printer: Printer::new(options) });
            }
            later.push_front(part);
        }
        Err(ErrorKind::NotFound).at(&path)
    }

    pub fn step(&mut self) -> io::Result<Step> {
        if self.printer.is_full() {
            return Ok(Step::Full);
        }
        let mut block = vec![0; BLOCK];
        let mut out = Vec::new();
        let count = self.bytes.read(&mut block).at(&self.path)?;
        if count > 0 {
            self.printer.feed(&block[..count], &mut out);
        } else if let Some(part) = self.later.pop_front() {
            self.printer.end_record(&mut out);
            (self.bytes, self.part) = (part.whole()?, part);
        } else {
            self.later = self.successors()?;
            return Ok(if self.later.is_empty() { Step::AtEnd } else { Step::Rotated });
        }
        Ok(Step::Output(out))
    }

    /// What there is of a last record that was cut short.
    pub fn finish(mut self) -> Vec<u8> {
        let mut out = Vec::new();
        self.printer.end_record(&mut out);
        out
    }

    /// The files after the one just read. A slow caller may be several rotations behind.
    fn successors(&self) -> io::Result<VecDeque<Part>> {
        if if_present(fs::metadata(&self.path))?.is_none_or(|live| self.part.is(&live)) {
            return Ok(VecDeque::new());
        }
        let mut parts = parts(&self.path, &self.part.stamp)?;
        let head = self.part.head()?;
        // Ours is the first of these if it has been rotated since. Where it is gone, all of them are newer.
        let ours = parts.iter().rposition(|it| !head.is_empty() && it.head().is_ok_and(|other| other == head));
        Ok(parts.split_off(ours.map_or(0, |at| at + 1)).into())
    }
}

/// A log's files that are later than the rotation with this stamp, oldest first.
fn parts(path: &Path, after: &str) -> io::Result<Vec<Part>> {
    let open = |path: &Path, is_packed: bool, stamp: &str| {
        if_present(File::open(path).map(|file| Part { file, is_packed, stamp: stamp.to_owned() })).at(path)
    };
    // The live file is opened first, so that a rotation meanwhile cannot hide it.
    let live = open(path, false, after)?;
    let mut parts = Vec::<Part>::new();
    let files = children(path.parent().unwrap_or(path))?;
    let stamps: BTreeSet<_> = files.iter().filter_map(|it| rotation_stamp(file_name(path), file_name(it))).collect();
    for stamp in stamps.into_iter().filter(|stamp| *stamp > after) {
        let plain = path.with_added_extension(stamp);
        match open(&plain, false, stamp)? {
            Some(part) if live.as_ref().is_some_and(|it| part.file.metadata().is_ok_and(|other| it.is(&other))) => {
                break;
            }
            Some(part) => parts.push(part),
            None => parts.extend(open(&plain.with_added_extension("gz"), true, stamp)?),
        }
    }
    let stamp = parts.last().map_or(after, |it| it.stamp.as_str()).to_owned();
    parts.extend(live.map(|live| Part { stamp, ..live }));
    Ok(parts)
}

impl Part {
    fn is(&self, other: &fs::Metadata) -> bool {
        self.file.metadata().is_ok_and(|own| (own.dev(), own.ino()) == (other.dev(), other.ino()))
    }

    fn from(&self, offset: u64) -> io::Result<File> {
        let mut file = self.file.try_clone()?;
        file.seek(SeekFrom::Start(offset))?;
        Ok(file)
    }

    fn whole(&self) -> io::Result<Box<dyn Read + Send>> {
        let file = self.from(0)?;
        Ok(if self.is_packed { Box::new(Salvage(MultiGzDecoder::new(file))) } else { Box::new(file) })
    }

    fn head(&self) -> io::Result<Vec<u8>> {
        // Every handle of a file shares its position, and the reader may go on from there.
        let position = (&self.file).stream_position()?;
        let mut head = Vec::new();
        self.whole()?.take(HEAD).read_to_end(&mut head)?;
        (&self.file).seek(SeekFrom::Start(position))?;
        Ok(head)
    }

    /// The file from the start of its last `wanted` records, which is lessened by as many as it has.
    fn tail(&self, wanted: &mut u64) -> io::Result<Box<dyn Read + Send>> {
        let mut block = vec![0; BLOCK];
        if self.is_packed {
            let mut bytes = self.whole()?;
            let mut records = 0_u64;
            while let count @ 1.. = bytes.read(&mut block)? {
                records += block[..count].iter().filter(|byte| **byte == b'\n').count() as u64;
            }
            let mut bytes = BufReader::new(self.whole()?);
            (*wanted..records).try_for_each(|_| bytes.skip_until(b'\n').map(drop))?;
            *wanted = wanted.saturating_sub(records);
            return Ok(Box::new(bytes));
        }
        let mut end = self.file.metadata()?.len();
        while end > 0 {
            let start = end.saturating_sub(BLOCK as u64);
            let block = &mut block[..(end - start) as usize];
            self.file.read_exact_at(block, start)?;
            for (at, _) in block.iter().enumerate().rev().filter(|(_, byte)| **byte == b'\n') {
                match wanted.checked_sub(1) {
                    Some(fewer) => *wanted = fewer,
                    None => return Ok(Box::new(self.from(start + at as u64 + 1)?)),
                }
            }
            end = start;
        }
        self.whole()
    }
}

/// Ends where a compressed file is damaged, as after a power cut, so that the files after it can still be read.
struct Salvage(MultiGzDecoder<File>);

impl Read for Salvage {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).or_else(|error| if error.raw_os_error().is_some() { Err(error) } else { Ok(0) })
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::ops::Range;

    use super::*;

    fn write(path: &Path, numbers: Range<u32>) {
        let text: String = numbers.map(|it| format!("2025-01-01T00:00:00.{it:09}Z stdout F {it}\n")).collect();
        let mut file = File::options().create(true).append(true).open(path).unwrap();
        if file_name(path).ends_with(".gz") {
            flate2::write::GzEncoder::new(file, Default::default()).write_all(text.as_bytes()).unwrap();
        } else {
            file.write_all(text.as_bytes()).unwrap();
        }
    }

    fn read(reader: &mut Reader) -> Vec<u32> {
        let mut out = Vec::new();
        loop {
            match reader.step().unwrap() {
                Step::Output(bytes) => out.extend(bytes),
                Step::Rotated => {}
                Step::AtEnd | Step::Full => return out.lines().map(|it| it.unwrap().parse().unwrap()).collect(),
            }
        }
    }

    #[test]
    fn a_tail_of_any_length_reaches_back_through_the_rotated_files() {
        let folder = tempfile::tempdir().unwrap();
        let file = |suffix: &str| folder.path().join(format!("0.log{suffix}"));
        fs::write(file(".20250101-000000.gz"), "damaged").unwrap();
        write(&file(".20250101-000001.gz"), 0..5);
        write(&file(".20250101-000002"), 5..4000);
        write(&file(".20250101-000002.gz"), 5..4000);
        write(&file(".20250101-000003.tmp"), 0..1);
        write(&file(""), 4000..4003);
        for tail in (0..6).chain([2000]).chain(3996..4006).map(Some).chain([None]) {
            let mut reader =
                Reader::open(file(""), Options { tail: tail.map(u64::from), ..Options::default() }).unwrap();
            let first = tail.map_or(0, |tail| 4003_u32.saturating_sub(tail));
            assert_eq!(read(&mut reader), Vec::from_iter(first..4003), "{tail:?}");
        }
    }

    #[test]
    fn a_follower_that_falls_rotations_behind_gets_each_line_once() {
        let folder = tempfile::tempdir().unwrap();
        let file = |suffix: &str| folder.path().join(format!("0.log{suffix}"));
        write(&file(".20250101-000001.gz"), 0..5);
        write(&file(""), 5..6);
        let mut reader = Reader::open(file(""), Options::default()).unwrap();
        assert_eq!(read(&mut reader), Vec::from_iter(0..6));

        fs::rename(file(""), file(".20250101-000002")).unwrap();
        write(&file(".20250101-000002"), 6..7);
        assert_eq!(read(&mut reader), [6]);
        write(&file(".20250101-000002"), 7..8);
        write(&file(".20250101-000002.gz"), 5..8);
        fs::remove_file(file(".20250101-000002")).unwrap();
        write(&file(".20250101-000003"), 8..10);
        write(&file(""), 10..12);
        assert_eq!(read(&mut reader), Vec::from_iter(7..12));
    }

    #[test]
    fn a_follower_whose_file_is_deleted_goes_on_with_the_next_and_repeats_nothing() {
        let folder = tempfile::tempdir().unwrap();
        let file = |suffix: &str| folder.path().join(format!("0.log{suffix}"));
        write(&file(".20250101-000001.gz"), 0..5);
        write(&file(".20250101-000002"), 5..8);
        write(&file(""), 8..10);
        let mut reader = Reader::open(file(""), Options { tail: Some(1), ..Options::default() }).unwrap();
        assert_eq!(read(&mut reader), [9]);

        fs::remove_file(file("")).unwrap();
        assert!(read(&mut reader).is_empty());
        write(&file(""), 10..11);
        assert_eq!(read(&mut reader), [10]);

        fs::remove_file(file("")).unwrap();
        write(&file(".20250101-000003"), 11..13);
        write(&file(""), 13..14);
        assert_eq!(read(&mut reader), [11, 12, 13]);

        fs::remove_file(file("")).unwrap();
        write(&file(""), 14..15);
        assert_eq!(read(&mut reader), [14]);
    }
}
