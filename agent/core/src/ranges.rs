//! A Node that is registered anew may get other pod ranges, and its old ones may go to another node. Pods that still have
//! addresses in those need new sandboxes.

use std::net::IpAddr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Ranges {
    current: Vec<IpNet>,
    /// Those that the node has lost, for as long as a pod may have an address in one.
    former: Vec<IpNet>,
}

fn holds(ranges: &[IpNet], ip: &IpAddr) -> bool {
    ranges.iter().any(|it| it.contains(ip))
}

fn parse(ranges: &[String]) -> Vec<IpNet> {
    ranges.iter().flat_map(|it| it.parse()).collect()
}

impl Ranges {
    /// Takes in the Node's. One that has none yet has lost nothing.
    pub fn hear(&mut self, ranges: &[String]) {
        let ranges = parse(ranges);
        if !ranges.is_empty() {
            self.former.append(&mut self.current);
            self.former.retain(|it| !ranges.contains(it));
            self.current = ranges;
        }
    }

    pub fn has_former(&self) -> bool {
        !self.former.is_empty()
    }

    /// Drops the former ranges in which none of these addresses is.
    pub fn forget_unused(&mut self, addresses: &[IpAddr]) {
        self.former.retain(|range| addresses.iter().any(|ip| range.contains(ip)));
    }

    pub fn has_lost(&self, ip: &IpAddr) -> bool {
        holds(&self.former, ip) && !holds(&self.current, ip)
    }

    /// Whether a new sandbox would get an address in the current ranges: the built-in network `serves` them, or a pod
    /// has one. Until then it would only get the old one again.
    pub fn are_served(&self, serves: &[String], addresses: &[IpAddr]) -> bool {
        parse(serves) == self.current || addresses.iter().any(|ip| holds(&self.current, ip) && !holds(&self.former, ip))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_is_lost_only_with_a_range_that_the_node_had_and_replaced_only_once_the_network_has_followed() {
        let [old, new, foreign] = ["10.0.1.5", "10.0.2.5", "192.168.0.5"].map(|it| it.parse::<IpAddr>().unwrap());
        let mut ranges = Ranges::default();
        let second = ["10.0.2.0/24".to_owned()];
        for heard in [&["10.0.1.0/24".to_owned()][..], &[], &["10.0.1.0/24".into()]] {
            ranges.hear(heard);
            assert!(!ranges.has_former());
        }
        ranges.hear(&second);
        assert_eq!([old, new, foreign].map(|it| ranges.has_lost(&it)), [true, false, false]);
        assert!(!ranges.are_served(&[], &[old, foreign]) && !ranges.are_served(&["10.0.1.0/24".into()], &[old]));
        assert!(ranges.are_served(&second, &[old]) && ranges.are_served(&[], &[old, new]));
        ranges.forget_unused(&[old]);
        assert!(ranges.has_former());
        ranges.forget_unused(&[new]);
        assert!(!ranges.has_former());
    }
}
