//! The host's user and group ids behind a pod's own user namespace.

use holdfast_formats::{Invalid, invalid};
use serde_json::{Value, json};

/// Each pod gets this many ids, as with the kubelet. The first such block is the host's own.
const IDS_PER_POD: u32 = 1 << 16;

/// One that the kubelet gave may be longer than ours.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Block {
    pub first: u32,
    pub length: u32,
}

impl Block {
    fn overlaps(self, other: Self) -> bool {
        self.first < other.first.saturating_add(other.length) && other.first < self.first.saturating_add(self.length)
    }
}

/// The lowest block that is free, within what `/etc/subuid` gives the user `kubelet`, if anything.
pub fn free_block(subuid: &str, taken: &[Block]) -> Result<Block, Invalid> {
    let given = subuid.lines().find_map(|line| line.trim().strip_prefix("kubelet:")).map(|range| {
        let numbers = range
            .split_once(':')
            .and_then(|(first, count)| Some((first.parse::<u32>().ok()?, count.parse::<u32>().ok()?)));
        numbers.ok_or_else(|| invalid!("/etc/subuid: {range:?} is not a first id and a count"))
    });
    let (first, count) = given.transpose()?.unwrap_or((0, u32::MAX));
    let blocks = first.div_ceil(IDS_PER_POD).max(1)..first.saturating_add(count) / IDS_PER_POD;
    let mut blocks = blocks.map(|index| Block { first: index * IDS_PER_POD, length: IDS_PER_POD });
    blocks
        .find(|block| !taken.iter().any(|it| it.overlaps(*block)))
        .ok_or("no ids are left for a user namespace".into())
}

/// The kubelet's record of a pod's block.
pub fn record(Block { first, length }: Block) -> Value {
    let mappings = json!([{"hostId": first, "containerId": 0, "length": length}]);
    json!({"uidMappings": mappings, "gidMappings": mappings})
}

pub fn read_record(bytes: &[u8]) -> Option<Block> {
    let record: Value = serde_json::from_slice(bytes).ok()?;
    let number = |field| record["uidMappings"][0][field].as_u64()?.try_into().ok().filter(|it| *it >= IDS_PER_POD);
    Some(Block { first: number("hostId")?, length: number("length")? })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_block_is_never_the_hosts_anothers_or_outside_the_given_range() {
        let block = |index: u32, count: u32| Block { first: index << 16, length: count << 16 };
        assert_eq!(free_block("", &[block(1, 1), block(3, 1)]), Ok(block(2, 1)));
        assert_eq!(free_block("", &[block(1, 2)]), Ok(block(3, 1)));
        assert_eq!(free_block("other:0:9\nkubelet:0:131072\r\n", &[]), Ok(block(1, 1)));
        assert!(free_block("kubelet:65536:65536", &[block(1, 1)]).is_err());
        assert_eq!(read_record(record(block(2, 2)).to_string().as_bytes()), Some(block(2, 2)));
    }
}
