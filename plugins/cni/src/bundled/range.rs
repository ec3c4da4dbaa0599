//! Ranges of addresses, and which address is given next.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;

use super::fields::Fields;
use super::outcome::Ip;
use crate::error::{BAD_CONFIG, Error, OTHER};

#[derive(Clone, Debug)]
pub struct Range {
    subnet: IpNet,
    first: IpAddr,
    last: IpAddr,
    gateway: IpAddr,
}

/// A pod gets one address from each set.
pub type Set = Vec<Range>;

fn number(ip: IpAddr) -> u128 {
    match ip {
        IpAddr::V4(ip) => ip.to_bits().into(),
        IpAddr::V6(ip) => ip.to_bits(),
    }
}

fn numbered(like: IpAddr, number: u128) -> IpAddr {
    if like.is_ipv4() { Ipv4Addr::from_bits(number as u32).into() } else { Ipv6Addr::from_bits(number).into() }
}

/// The address that a subnet's gateway has by default.
pub fn first_host(subnet: IpNet) -> IpAddr {
    numbered(subnet.addr(), number(subnet.network()).wrapping_add(1))
}

impl Range {
    pub fn read(subnet: IpNet, fields: &mut Fields) -> Result<Range, Error> {
        if subnet.prefix_len() + 2 > subnet.max_prefix_len() {
            return Err(fields.bad("subnet", format!("{subnet} is too small to give addresses from")));
        }
        if subnet != subnet.trunc() {
            return Err(fields.bad("subnet", format!("{subnet} has host bits set; its network is {}", subnet.trunc())));
        }
        let mut bound = |name, default| match fields.parsed::<IpAddr>(name)?.map(|ip| ip.to_canonical()) {
            Some(ip) if !subnet.contains(&ip) => Err(fields.bad(name, format!("{ip} is outside {subnet}"))),
            given => Ok(given.unwrap_or(default)),
        };
        // IPv6 has no broadcast address to leave out.
        let top = numbered(subnet.addr(), number(subnet.broadcast()) - u128::from(subnet.addr().is_ipv4()));
        let first = bound("rangeStart", first_host(subnet))?;
        let last = bound("rangeEnd", top)?;
        if last < first {
            return Err(fields.bad("rangeEnd", format!("{last} comes before {first}")));
        }
        Ok(Range { subnet, first, last, gateway: fields.parsed("gateway")?.unwrap_or(first_host(subnet)) })
    }

    pub fn is_ipv4(&self) -> bool {
        self.first.is_ipv4()
    }

    fn holds(&self, ip: IpAddr) -> bool {
        (self.first..=self.last).contains(&ip)
    }

    fn lease(&self, ip: IpAddr) -> Ip {
        let address = IpNet::new(ip, self.subnet.prefix_len()).unwrap_or(ip.into());
        Ip { address, gateway: Some(self.gateway), interface: None }
    }
}

impl fmt::Display for Range {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.first, self.last)
    }
}

pub fn holds(set: &Set, ip: IpAddr) -> bool {
    set.iter().any(|range| range.holds(ip))
}

pub fn validate(sets: &[Set]) -> Result<(), Error> {
    let bad = |cause: String| Err(Error::new(BAD_CONFIG, format!("ipam.ranges: {cause}")));
    for (index, set) in sets.iter().enumerate() {
        if set.first().is_none_or(|first| set.iter().any(|it| it.is_ipv4() != first.is_ipv4())) {
            return bad(format!("set {index} must hold ranges, all of one family"));
        }
    }
    let mut all: Vec<&Range> = sets.iter().flatten().collect();
    all.sort_by_key(|range| range.first);
    match all.iter().zip(all.iter().skip(1)).find(|(lower, higher)| lower.last >= higher.first) {
        Some((lower, higher)) => bad(format!("{lower} overlaps {higher}")),
        None => Ok(()),
    }
}

/// Every address of a set once, starting after `latest`, so that a freed address rests as long as it can.
fn in_turn(set: &Set, latest: Option<IpAddr>) -> impl Iterator<Item = (&Range, IpAddr)> {
    let mut spans: Vec<_> = set.iter().map(|range| (range, number(range.first), number(range.last))).collect();
    if let Some((index, latest)) = latest.and_then(|ip| Some((set.iter().position(|it| it.holds(ip))?, number(ip)))) {
        spans.rotate_left(index);
        let (range, first, last) = spans.remove(0);
        spans.splice(..0, (latest < last).then(|| (range, latest + 1, last)));
        spans.push((range, first, latest));
    }
    spans.into_iter().flat_map(|(range, from, to)| (from..=to).map(move |it| (range, numbered(range.first, it))))
}

/// One address from each set: the one that is `wanted` in it, or the next that is free.
///
/// A reservation is given up on the word "requested" and the addresses beside it, so only the refusal of a wanted
/// address has that word, and it names no other.
pub fn choose(
    sets: &[Set],
    wanted: &[IpAddr],
    latest: impl Fn(usize) -> Option<IpAddr>,
    is_free: impl Fn(IpAddr) -> bool,
) -> Result<Vec<Ip>, Error> {
    let refuse = |ip: IpAddr, cause: &str| Err(Error::new(OTHER, format!("requested address {ip} {cause}")));
    if let Some(&ip) = wanted.iter().find(|&&ip| !sets.iter().any(|set| holds(set, ip))) {
        return refuse(ip, "is in none of the ranges");
    }
    let mut chosen = Vec::new();
    for (index, set) in sets.iter().enumerate() {
        let mut asked = wanted.iter().filter_map(|&ip| Some((set.iter().find(|range| range.holds(ip))?, ip)));
        let (range, ip) = match asked.next() {
            Some((range, ip)) if ip == range.gateway => return refuse(ip, "is the gateway"),
            Some((_, ip)) if !is_free(ip) => return refuse(ip, "is leased already"),
            Some(found) => found,
            None => in_turn(set, latest(index)).find(|&(it, ip)| ip != it.gateway && is_free(ip)).ok_or_else(|| {
                let ranges: Vec<_> = set.iter().map(Range::to_string).collect();
                Error::new(OTHER, format!("no IP addresses available in {}", ranges.join(", ")))
            })?,
        };
        if let Some((_, second)) = asked.find(|&(_, other)| other != ip) {
            return refuse(second, "is a second one from its set of ranges");
        }
        chosen.push(range.lease(ip));
    }
    Ok(chosen)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn range(fields: Value) -> Result<Range, Error> {
        let mut fields = Fields::top(fields.as_object().unwrap());
        Range::read(fields.required("subnet")?, &mut fields)
    }

    fn next(subnets: &[&str], wanted: &[&str], latest: &str, taken: &[&str]) -> String {
        let set = subnets.iter().map(|subnet| range(json!({"subnet": subnet})).unwrap()).collect();
        let wanted: Vec<_> = wanted.iter().map(|ip| ip.parse().unwrap()).collect();
        let chosen = choose(&[set], &wanted, |_| latest.parse().ok(), |ip| !taken.contains(&&*ip.to_string()));
        chosen.map_or_else(|error| error.to_string(), |ips| ips[0].address.to_string())
    }

    #[test]
    fn addresses_go_round_past_gateways_and_leases() {
        let two = ["10.0.0.0/29", "10.0.1.0/30"];
        let top = "ffff:ffff:ffff:ffff:ffff:ffff:ffff:ffff";
        assert_eq!(next(&two, &[], "", &[]), "10.0.0.2/29");
        assert_eq!(next(&two, &[], "10.0.0.3", &["10.0.0.4"]), "10.0.0.5/29");
        assert_eq!(next(&two, &[], "10.0.0.6", &[]), "10.0.1.2/30");
        assert_eq!(next(&two, &[], "10.0.1.2", &[]), "10.0.0.2/29");
        assert_eq!(next(&two, &[], "10.7.7.7", &[]), "10.0.0.2/29");
        assert_eq!(next(&two[1..], &[], "10.0.1.2", &[]), "10.0.1.2/30");
        assert_eq!(next(&two[1..], &[], "", &["10.0.1.2"]), "no IP addresses available in 10.0.1.1-10.0.1.2");
        assert_eq!(next(&["::/0"], &[], top, &[]), "::2/0");
    }

    #[test]
    fn a_refusal_names_the_requested_address_and_no_other() {
        for (wanted, answer) in [
            (&["10.0.0.5", "10.0.0.5"][..], "10.0.0.5/29"),
            (&["10.0.0.1"], "requested address 10.0.0.1 is the gateway"),
            (&["10.0.0.4"], "requested address 10.0.0.4 is leased already"),
            (&["10.0.0.5", "fd00::2"], "requested address fd00::2 is in none of the ranges"),
            (&["10.0.0.5", "10.0.0.6"], "requested address 10.0.0.6 is a second one from its set of ranges"),
        ] {
            assert_eq!(next(&["10.0.0.0/29"], wanted, "", &["10.0.0.4"]), answer);
        }
    }

    #[test]
    fn ranges_that_make_no_sense_are_refused() {
        for (fields, cause) in [
            (json!({"subnet": "10.0.0.0/31"}), "too small"),
            (json!({"subnet": "10.0.0.1/24"}), "host bits"),
            (json!({"subnet": "10.0.0.0/24", "rangeStart": "fd00::1"}), "outside"),
            (json!({"subnet": "10.0.0.0/24", "rangeStart": "10.0.0.9", "rangeEnd": "10.0.0.8"}), "before"),
        ] {
            assert!(range(fields).unwrap_err().to_string().contains(cause), "{cause}");
        }
        let [a, b, c] = ["10.0.0.0/16", "10.0.1.0/24", "fd00::/64"].map(|it| range(json!({"subnet": it})).unwrap());
        assert!(validate(&[vec![a.clone()], vec![c.clone()]]).is_ok());
        for sets in [vec![vec![a.clone()], vec![b]], vec![vec![a, c]], vec![vec![]]] {
            assert!(validate(&sets).is_err(), "{sets:?}");
        }
    }
}
