//! Huge pages: their names, the node's stock, and the volumes made of them.

use std::collections::{BTreeMap, BTreeSet};

use holdfast_formats::quantity::Quantity;
use holdfast_formats::{Invalid, invalid};
use serde::Deserialize;

use crate::model::{Amounts, Pod};

/// What an `emptyDir` is made of.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub enum Medium {
    #[default]
    Disk,
    Memory,
    /// Without a page size, it is the one that the pod asks for.
    HugePages(Option<i64>),
}

impl TryFrom<String> for Medium {
    type Error = Invalid;

    fn try_from(text: String) -> Result<Self, Invalid> {
        match text.as_str() {
            "" => Ok(Self::Disk),
            "Memory" => Ok(Self::Memory),
            "HugePages" => Ok(Self::HugePages(None)),
            other => (other.strip_prefix("HugePages-").and_then(bytes).map(|size| Self::HugePages(Some(size))))
                .ok_or_else(|| invalid!("{other:?} is not Memory, HugePages or HugePages-<size>")),
        }
    }
}

fn bytes(text: &str) -> Option<i64> {
    text.parse().ok().map(Quantity::value).filter(|bytes| *bytes > 0)
}

/// The page size in a resource's name, such as `hugepages-2Mi`.
pub fn page_size(resource: &str) -> Option<i64> {
    bytes(resource.strip_prefix("hugepages-")?)
}

/// A page size in the largest unit that holds it whole.
fn in_units(size: i64, units: [&'static str; 4]) -> String {
    let power = (1..units.len()).rev().find(|power| size % (1 << (10 * power)) == 0).unwrap_or(0);
    format!("{}{}", size >> (10 * power), units[power])
}

pub fn resource(page_size: i64) -> String {
    format!("hugepages-{}", in_units(page_size, ["", "Ki", "Mi", "Gi"]))
}

/// As the hugetlb controller and CRI spell a page size.
pub fn kernel_name(page_size: i64) -> String {
    in_units(page_size, ["B", "KB", "MB", "GB"])
}

/// Adds the machine's pools, as bytes by page size. Their memory is of no use for anything else.
pub fn add_pools(capacity: &mut Amounts, allocatable: &mut Amounts, pools: &BTreeMap<i64, i64>) {
    for (size, bytes) in pools {
        capacity.insert(resource(*size), Quantity::from_value(*bytes));
        allocatable.insert(resource(*size), Quantity::from_value(*bytes));
        if let Some(memory) = allocatable.get_mut("memory") {
            *memory = Quantity::from_value(memory.value().saturating_sub(*bytes).max(0));
        }
    }
}

/// The page size of a volume, which must be one that the pod asks for.
pub fn volume_page_size(pod: &Pod, named: Option<i64>) -> Result<i64, Invalid> {
    let names = pod.all_containers().flat_map(|it| it.resources.limits.keys().chain(it.resources.requests.keys()));
    let asked: BTreeSet<i64> = names.chain(pod.own_resources()).filter_map(|name| page_size(name)).collect();
    match (named, asked.first()) {
        (Some(size), _) if asked.contains(&size) => Ok(size),
        (Some(size), _) => Err(invalid!("no container asks for {}", resource(size))),
        (None, Some(size)) if asked.len() == 1 => Ok(*size),
        (None, Some(_)) => Err("the pod asks for several page sizes; name one, as in HugePages-2Mi".into()),
        (None, None) => Err("no container asks for huge pages".into()),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::pod::fixture::pod_with;

    #[test]
    fn a_page_size_has_one_name_in_the_api_and_another_in_the_kernel() {
        for (size, api, kernel) in [(64 << 10, "64Ki", "64KB"), (2 << 20, "2Mi", "2MB"), (16 << 30, "16Gi", "16GB")] {
            assert_eq!((resource(size), kernel_name(size)), (format!("hugepages-{api}"), kernel.into()));
            assert_eq!(page_size(&resource(size)), Some(size));
        }
        assert_eq!([page_size("hugepages-0"), page_size("hugepages-x"), page_size("memory")], [None; 3]);
    }

    #[test]
    fn pools_come_off_the_allocatable_memory() {
        let mut capacity = Amounts::from([("memory".into(), Quantity::from_value(10 << 20))]);
        let mut left = capacity.clone();
        add_pools(&mut capacity, &mut left, &[(2 << 20, 4 << 20)].into());
        assert_eq!([capacity["memory"], left["memory"], left["hugepages-2Mi"]].map(|it| it.value() >> 20), [10, 6, 4]);
    }

    #[test]
    fn a_volume_takes_only_a_page_size_that_the_pod_asks_for() {
        let size = |limits, named| volume_page_size(&pod_with(json!({"resources": {"limits": limits}})), named).ok();
        let both = json!({"hugepages-2Mi": "2Mi", "hugepages-1Gi": "1Gi"});
        assert_eq!(size(json!({"hugepages-2Mi": "2Mi"}), None), Some(2 << 20));
        assert_eq!(size(both.clone(), Some(1 << 30)), Some(1 << 30));
        assert_eq!([size(both.clone(), None), size(both, Some(4096)), size(json!({}), None)], [None; 3]);
        assert!(Medium::try_from("HugePages-big".to_owned()).is_err());
    }
}
