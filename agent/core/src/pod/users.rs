//! The host's user and group ids behind a pod's own user namespace.

use serde_json::{Value, json};

/// Each pod gets this many ids, as with the kubelet. The first such block is the host's own.
pub const IDS_PER_POD: u32 = 1 << 16;

/// The first host id of the lowest block that is free, within what `/etc/subuid` gives the user `kubelet`, if anything.
pub fn free_block(subuid: &str, taken: &[u32]) -> Result<u32, String> {
    let given = subuid.lines().find_map(|line| line.trim().strip_prefix("kubelet:")).map(|range| {
        let numbers = range
            .split_once(':')
            .and_then(|(first, count)| Some((first.parse::<u32>().ok()?, count.parse::<u32>().ok()?)));
        numbers.ok_or_else(|| format!("/etc/subuid: {range:?} is not a first id and a count"))
    });
    let (first, count) = given.transpose()?.unwrap_or((0, u32::MAX));
    let blocks = first.div_ceil(IDS_PER_POD).max(1)..first.saturating_add(count) / IDS_PER_POD;
    (blocks.map(|block| block * IDS_PER_POD).find(|first| !taken.contains(first)))
        .ok_or("no ids are left for a user namespace".into())
}

/// The kubelet's record of a pod's block.
pub fn record(first: u32) -> Value {
    let mappings = json!([{"hostId": first, "containerId": 0, "length": IDS_PER_POD}]);
    json!({"uidMappings": mappings, "gidMappings": mappings})
}

pub fn read_record(bytes: &[u8]) -> Option<u32> {
    serde_json::from_slice::<Value>(bytes).ok()?["uidMappings"][0]["hostId"]
        .as_u64()?
        .try_into()
        .ok()
        .filter(|first| *first >= IDS_PER_POD)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_block_is_never_the_hosts_anothers_or_outside_the_given_range() {
        assert_eq!(free_block("", &[65_536, 196_608]), Ok(131_072));
        assert_eq!(free_block("other:0:9\nkubelet:0:131072\r\n", &[]), Ok(65_536));
        assert!(free_block("kubelet:65536:65536", &[65_536]).is_err());
        assert_eq!(read_record(record(131_072).to_string().as_bytes()), Some(131_072));
    }
}
