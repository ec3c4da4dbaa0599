//! The file that holds a volume: reserving its blocks, and copying it.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use holdfast_sys::file::At;
use nix::errno::Errno;
use nix::fcntl::{FallocateFlags, fallocate};
use nix::unistd::{Whence, lseek};

use crate::terms::MIB;

pub type Extent = Range<u64>;

pub fn open(path: &Path) -> io::Result<File> {
    File::options().read(true).write(true).open(path).at(path)
}

/// Gives an extent blocks of its own where it has none. The content and the file's length stay as they are.
pub fn reserve(path: &Path, extent: Extent) -> io::Result<()> {
    let start = extent.start.cast_signed();
    let length = (extent.end - extent.start).cast_signed();
    fallocate(open(path)?, FallocateFlags::FALLOC_FL_KEEP_SIZE, start, length).at(path)
}

/// Changes the length in one step, after the blocks are there, so that a crash leaves the old size or the new.
pub fn lengthen(path: &Path, old: u64, new: u64) -> io::Result<()> {
    let file = open(path)?;
    let reserved = reserve(path, old..new);
    // Setting the old length again frees what a failure left beyond it.
    file.set_len(if reserved.is_ok() { new } else { old }).and_then(|()| file.sync_all()).at(path)?;
    reserved
}

/// The parts that were ever written. The rest reads as zeros.
pub fn written(path: &Path) -> io::Result<Vec<Extent>> {
    let file = File::open(path).at(path)?;
    let mut extents = Vec::new();
    let mut end = 0;
    loop {
        let start = match lseek(&file, end, Whence::SeekData) {
            Err(Errno::ENXIO) => return Ok(extents),
            start => start.at(path)?,
        };
        end = lseek(&file, start, Whence::SeekHole).at(path)?;
        extents.push(start.cast_unsigned()..end.cast_unsigned());
    }
}

/// Copies by reading and writing: a reflink would share blocks, and a later write could then find the disk full.
pub fn copy(from: &Path, to: &Path, extents: &[Extent]) -> io::Result<()> {
    let source = File::open(from).at(from)?;
    let target = open(to)?;
    let mut buffer = vec![0; MIB as usize];
    for extent in extents {
        for at in extent.clone().step_by(MIB as usize) {
            let piece = &mut buffer[..MIB.min(extent.end - at) as usize];
            source.read_exact_at(piece, at).at(from)?;
            target.write_all_at(piece, at).at(to)?;
        }
    }
    Ok(())
}
