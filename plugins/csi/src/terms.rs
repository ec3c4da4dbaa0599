//! What a request asks for, and whether this driver can give it. No I/O.

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Component, Path, PathBuf};

use holdfast_formats::quantity::Quantity;
use holdfast_proto::csi::volume_capability::{AccessType, access_mode::Mode};
use holdfast_proto::csi::{CapacityRange, VolumeCapability};
use serde::{Deserialize, Serialize};
use tonic::Code;

use crate::error::{Result, fail, required};
use crate::handle::Handle;

pub const MIB: u64 = 1 << 20;
/// Every size is a multiple of this.
pub const BLOCK: u64 = 4096;
const DEFAULT_SIZE: u64 = 1024 * MIB;

/// What an image holds. It is fixed when the volume is made.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Format {
    Block,
    Ext4,
    Xfs,
}

impl Format {
    pub fn filesystem(name: &str) -> Result<Self> {
        match name {
            "ext4" => Ok(Self::Ext4),
            "xfs" => Ok(Self::Xfs),
            _ => fail(Code::InvalidArgument, format!("filesystem {name:?} is not served; use ext4 or xfs")),
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Block => "block",
            Self::Ext4 => "ext4",
            Self::Xfs => "xfs",
        }
    }

    /// A smaller ext4 is mostly journal, and `mkfs.xfs` refuses less.
    pub fn smallest(self) -> u64 {
        match self {
            Self::Block => MIB,
            Self::Ext4 => 16 * MIB,
            Self::Xfs => 300 * MIB,
        }
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// One way to use a volume.
#[derive(Clone, Default)]
pub struct Access {
    /// None stands for any filesystem.
    pub format: Option<Format>,
    pub flags: Vec<String>,
    pub read_only: bool,
    /// Whether it may be published in only one place.
    pub exclusive: bool,
}

impl Access {
    pub fn of(capability: Option<&VolumeCapability>) -> Result<Self> {
        let Some(VolumeCapability { access_type: Some(kind), access_mode: Some(access) }) = capability else {
            return fail(Code::InvalidArgument, "a volume capability with an access type and mode is missing");
        };
        let (read_only, exclusive) = match access.mode() {
            Mode::SingleNodeWriter | Mode::SingleNodeMultiWriter => (false, false),
            Mode::SingleNodeSingleWriter => (false, true),
            Mode::SingleNodeReaderOnly => (true, false),
            other => {
                let why = format!("access mode {} is not served: a volume is on one node", other.as_str_name());
                return fail(Code::InvalidArgument, why);
            }
        };
        let (format, flags) = match kind {
            AccessType::Block(_) => (Some(Format::Block), Vec::new()),
            AccessType::Mount(mount) if mount.fs_type.is_empty() => (None, mount.mount_flags.clone()),
            AccessType::Mount(mount) => (Some(Format::filesystem(&mount.fs_type)?), mount.mount_flags.clone()),
        };
        Ok(Self { format, flags, read_only, exclusive })
    }

    pub fn all(capabilities: &[VolumeCapability]) -> Result<Vec<Self>> {
        capabilities.iter().map(|it| Self::of(Some(it))).collect()
    }

    /// Fails with `code` unless a volume of this format can be used so.
    pub fn check(&self, format: Format, code: Code) -> Result<()> {
        if self.format.map_or(format != Format::Block, |wanted| wanted == format) {
            return Ok(());
        }
        let wanted = self.format.map_or("a filesystem", Format::name);
        fail(code, format!("the volume's format is {format}, so it cannot be used as {wanted}"))
    }
}

/// The one format that suits every use: the source's, else the one that is named, else the default.
pub fn format_for(uses: &[Access], source: Option<Format>, default: Format) -> Result<Format> {
    let format = source.or(uses.iter().find_map(|it| it.format)).unwrap_or(default);
    uses.iter().try_for_each(|it| it.check(format, Code::InvalidArgument)).map(|()| format)
}

/// The sizes that a caller accepts.
#[derive(Clone, Copy, Debug, Default)]
pub struct Range {
    pub least: u64,
    pub most: Option<u64>,
}

impl Range {
    pub fn of(range: Option<CapacityRange>) -> Result<Self> {
        let CapacityRange { required_bytes, limit_bytes } = range.unwrap_or_default();
        match (u64::try_from(required_bytes), u64::try_from(limit_bytes)) {
            (Ok(least), Ok(0)) => Ok(Self { least, most: None }),
            (Ok(least), Ok(most)) if least <= most => Ok(Self { least, most: Some(most) }),
            _ => fail(Code::InvalidArgument, format!("{required_bytes} to {limit_bytes} bytes is not a range")),
        }
    }

    pub fn holds(self, size: u64) -> bool {
        size >= self.least && self.most.is_none_or(|most| size <= most)
    }

    /// The smallest size in the range that is no less than `floor`.
    pub fn size_from(self, floor: u64) -> Result<u64> {
        let size = self.least.max(floor).div_ceil(BLOCK).saturating_mul(BLOCK);
        if self.holds(size) && i64::try_from(size).is_ok() {
            return Ok(size);
        }
        fail(Code::OutOfRange, format!("the volume needs {size} bytes, which is more than the limit"))
    }

    /// The size of a new, empty volume.
    pub fn size_for(self, format: Format) -> Result<u64> {
        let unasked = self.most.map_or(DEFAULT_SIZE, |most| DEFAULT_SIZE.min(most / BLOCK * BLOCK));
        self.size_from(format.smallest().max(if self.least == 0 { unasked } else { 0 }))
    }
}

/// A size as Kubernetes writes it, such as `64Mi`.
pub fn bytes(text: &str) -> Result<u64> {
    match text.parse::<Quantity>().map(|it| u64::try_from(it.value())) {
        Ok(Ok(bytes)) => Ok(bytes),
        Ok(Err(_)) => fail(Code::InvalidArgument, format!("the size {text} is negative")),
        Err(error) => fail(Code::InvalidArgument, error.to_string()),
    }
}

/// Refuses keys other than these and Kubernetes' own, so that a misspelt one does not pass unseen.
pub fn check_keys(map: &BTreeMap<String, String>, known: &[&str]) -> Result<()> {
    match map.keys().find(|key| !key.starts_with("csi.storage.k8s.io/") && !known.contains(&key.as_str())) {
        Some(key) => fail(Code::InvalidArgument, format!("parameter {key:?} is not known to this driver")),
        None => Ok(()),
    }
}

/// A path of the caller's at which to mount.
pub fn mount_point(field: &str, text: &str) -> Result<PathBuf> {
    let path = Path::new(required(field, text)?);
    if !path.is_absolute() || path.file_name().is_none() || path.components().any(|it| it == Component::ParentDir) {
        return fail(Code::InvalidArgument, format!("{field} {text:?} is not a plain absolute path"));
    }
    Ok(path.components().collect())
}

/// One page of a sorted list, and the next one's token. A token names a place in the order, so it outlives deletions.
pub fn page<T>(mut all: Vec<T>, handle: fn(&T) -> &Handle, token: &str, most: i32) -> Result<(Vec<T>, String)> {
    let Ok(most) = usize::try_from(most) else { return fail(Code::InvalidArgument, "max_entries is negative") };
    if !token.is_empty() {
        let Some(first) = token.strip_prefix("from:").and_then(Handle::parse) else {
            return fail(Code::Aborted, format!("{token:?} is not a token of this driver; list from the start"));
        };
        all.retain(|it| *handle(it) >= first);
    }
    let rest = if most > 0 && all.len() > most { all.split_off(most) } else { Vec::new() };
    Ok((all, rest.first().map(|it| format!("from:{}", handle(it))).unwrap_or_default()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_size_is_the_least_that_suits_the_range_and_the_format() {
        const M: i64 = MIB as i64;
        for (required_bytes, limit_bytes, format, expected) in [
            (0, 0, Format::Ext4, Ok(1024 * MIB)),
            (0, 20 * M + 1, Format::Ext4, Ok(20 * MIB)),
            (1, 0, Format::Xfs, Ok(300 * MIB)),
            (M + 1, 0, Format::Block, Ok(MIB + BLOCK)),
            (M + 1, M + 1, Format::Block, Err(Code::OutOfRange)),
            (M, 2 * M, Format::Ext4, Err(Code::OutOfRange)),
            (i64::MAX, 0, Format::Block, Err(Code::OutOfRange)),
            (2 * M, M, Format::Block, Err(Code::InvalidArgument)),
            (-1, 0, Format::Block, Err(Code::InvalidArgument)),
        ] {
            let size =
                Range::of(Some(CapacityRange { required_bytes, limit_bytes })).and_then(|it| it.size_for(format));
            assert_eq!(size.map_err(|it| it.code), expected, "{required_bytes} to {limit_bytes}");
        }
    }

    #[test]
    fn one_format_must_suit_every_use_and_the_source() {
        use Format::*;
        for (uses, source, expected) in [
            (&[None][..], None, Some(Ext4)),
            (&[None, Some(Xfs)], None, Some(Xfs)),
            (&[None], Some(Xfs), Some(Xfs)),
            (&[Some(Ext4)], Some(Xfs), None),
            (&[None], Some(Block), None),
            (&[None, Some(Block)], None, None),
        ] {
            let all: Vec<_> = uses.iter().map(|&format| Access { format, ..Access::default() }).collect();
            assert_eq!(format_for(&all, source, Ext4).ok(), expected, "{uses:?} from {source:?}");
        }
    }

    #[test]
    fn a_token_outlives_the_entry_that_it_names() {
        let all = |names: &str| names.split(' ').map(Handle::of_name).collect::<Vec<_>>();
        let (first, token) = page(all("a b c d"), |it| it, "", 2).unwrap();
        assert_eq!(first, all("a b"));
        assert_eq!(page(all("b d"), |it| it, &token, 2), Ok((all("d"), String::new())));
    }

    #[test]
    fn a_mount_point_is_absolute_and_never_steps_back() {
        assert_eq!(mount_point("path", "/a b//c/"), Ok("/a b/c".into()));
        for text in ["", "/", "a", "/a/../b"] {
            assert_eq!(mount_point("path", text).map_err(|it| it.code), Err(Code::InvalidArgument), "{text}");
        }
    }
}
