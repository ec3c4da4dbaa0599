//! How full a volume is.

use std::path::Path;

use holdfast_proto::csi::VolumeUsage;
use holdfast_proto::csi::volume_usage::Unit;
use holdfast_sys::block::Loop;
use holdfast_sys::file::At;
use nix::sys::statvfs::statvfs;
use tonic::Code;

use super::sight;
use crate::driver::Driver;
use crate::error::{Result, fail};
use crate::handle::Handle;
use crate::pool::Shelf;
use crate::terms::Format;

impl Driver {
    /// It changes nothing, so it does not wait for the volume's turn.
    pub fn usage(&self, handle: &Handle, path: &Path) -> Result<Vec<VolumeUsage>> {
        let volume =
            self.pool.find(Shelf::Inline, handle)?.map_or_else(|| self.pool.get(Shelf::Volumes, handle), Ok)?;
        if !Loop::all_of(&volume.image())?.iter().any(|device| sight::shows(path, device)) {
            return fail(Code::NotFound, format!("volume {handle} is not at {}", path.display()));
        }
        if volume.record.format == Format::Block {
            let total = volume.size.cast_signed();
            return Ok(vec![VolumeUsage { unit: Unit::Bytes.into(), total, ..VolumeUsage::default() }]);
        }
        let disk = statvfs(path).at(path)?;
        let usage = |unit: Unit, each: i64, [total, free, available]: [i64; 3]| VolumeUsage {
            unit: unit.into(),
            total: total.saturating_mul(each),
            used: total.saturating_sub(free).saturating_mul(each),
            available: available.saturating_mul(each),
        };
        let blocks = [disk.blocks(), disk.blocks_free(), disk.blocks_available()].map(|it| it as i64);
        let inodes = [disk.files(), disk.files_free(), disk.files_available()].map(|it| it as i64);
        Ok(vec![usage(Unit::Bytes, disk.fragment_size() as i64, blocks), usage(Unit::Inodes, 1, inodes)])
    }
}
