//! The counters of a network namespace's interfaces.

/// The host's end of each pod's link would count that pod's traffic a second time.
const LEFT_OUT: [&str; 3] = ["veth", "docker", "nerdctl"];

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Interface {
    pub name: String,
    pub received: Traffic,
    pub sent: Traffic,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Traffic {
    pub bytes: u64,
    pub packets: u64,
    pub errors: u64,
    pub dropped: u64,
}

/// From the text of `/proc/PID/net/dev`.
pub fn interfaces(text: &str) -> Vec<Interface> {
    let interface = |line: &str| {
        let (name, counts) = line.trim_start().rsplit_once(':')?;
        let counts: Vec<u64> = counts.split_whitespace().map_while(|word| word.parse().ok()).collect();
        let traffic = |from: usize| {
            let [bytes, packets, errors, dropped] = *counts.get(from..)?.first_chunk()?;
            Some(Traffic { bytes, packets, errors, dropped })
        };
        Some(Interface { name: name.into(), received: traffic(0)?, sent: traffic(8)? })
    };
    let counts = |it: &Interface| it.name != "lo" && !LEFT_OUT.iter().any(|prefix| it.name.starts_with(prefix));
    text.lines().filter_map(interface).filter(counts).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn loopback_and_the_ends_of_pod_links_are_left_out() {
        let counts = "1 2 3 4 0 0 0 0 5 6 7 8 0 0 0 0";
        let text = format!("Inter-| Receive\n face |bytes\n    lo: {counts}\nveth12: {counts}\n lora0:{counts}\n");
        let received = Traffic { bytes: 1, packets: 2, errors: 3, dropped: 4 };
        let sent = Traffic { bytes: 5, packets: 6, errors: 7, dropped: 8 };
        assert_eq!(interfaces(&text), [Interface { name: "lora0".into(), received, sent }]);
    }
}
