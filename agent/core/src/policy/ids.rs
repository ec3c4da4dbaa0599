//! Sets of CPUs or NUMA nodes, and the kernel's spelling of them, as in `0-3,8`.

use std::collections::BTreeSet;

use holdfast_formats::{Invalid, invalid};

pub type Ids = BTreeSet<u32>;

/// The most CPUs that a kernel can be built for.
const LIMIT: u32 = 8192;

pub fn parse(text: &str) -> Result<Ids, Invalid> {
    let range = |part: &str| {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        let first = first.parse::<u32>().ok()?;
        let last = last.parse::<u32>().ok()?;
        (first <= last && last < LIMIT).then_some(first..=last)
    };
    let mut ids = Ids::new();
    // Past this many parts one is a repeat, and each could cost thousands of steps.
    for (index, part) in text.split(',').filter(|_| !text.is_empty()).enumerate() {
        let range = range(part).filter(|_| index < LIMIT as usize);
        ids.extend(range.ok_or_else(|| invalid!("{part:?} is not a number or a range below {LIMIT}, as in 0-3,8"))?);
    }
    Ok(ids)
}

pub fn spell(ids: &Ids) -> String {
    let ids = Vec::from_iter(ids.iter().copied());
    let range = |run: &[u32]| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run.iter().map(u32::to_string).collect(),
    };
    ids.chunk_by(|one, next| one + 1 == *next).map(range).collect::<Vec<_>>().join(",")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_is_read_in_any_order_and_spelt_in_ranges() {
        for (text, spelt) in [("", ""), ("3", "3"), ("1,0", "0-1"), ("8,0-3,2,10-10", "0-3,8,10")] {
            assert_eq!(spell(&parse(text).unwrap()), spelt);
        }
        for text in ["3-1", "1,", "a", "-1", "1-2-3", "0-4000000000", "0, 1"] {
            assert!(parse(text).is_err(), "{text}");
        }
    }
}
