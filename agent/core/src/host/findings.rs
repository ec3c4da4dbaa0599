//! What `holdfast doctor` makes of its readings.

use std::time::Duration;

use holdfast_formats::renewal::Life;
use jiff::Timestamp;
use serde::Serialize;

use crate::cgroup::Version;
use crate::housekeeping::pressure::{Signal, Threshold};
use crate::node::Supply;
use crate::report::outage::Risk;

/// A host's clock that is further out than this is wrong.
pub const WRONG_CLOCK: Duration = Duration::from_secs(60);
const DAY: u64 = 86_400;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Ok,
    /// Pods run, but something is limited or will fail later.
    Warning,
    Failure,
}

/// Only what is well has no fix.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Finding {
    pub verdict: Verdict,
    pub finding: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub fix: String,
}

pub fn ok(finding: &str) -> Finding {
    Finding { verdict: Verdict::Ok, finding: finding.into(), fix: String::new() }
}

pub fn warning(finding: &str, fix: &str) -> Finding {
    Finding { verdict: Verdict::Warning, finding: finding.into(), fix: fix.into() }
}

pub fn failure(finding: &str, fix: &str) -> Finding {
    Finding { verdict: Verdict::Failure, ..warning(finding, fix) }
}

pub fn outage(risks: &[Risk]) -> Vec<Finding> {
    let fine = risks.is_empty().then(|| ok("the pods would come through one, with their Services, names and volumes"));
    risks.iter().map(|it| warning(&it.problem, &it.fix)).chain(fine).collect()
}

/// `stock` has the KiB that each of the pods' stock shims holds.
pub fn shims(is_ours: bool, stock: &[u64]) -> Finding {
    /// What a pod takes in holdfast's shim, by `hack/bench node`, rounded up.
    const OWN_KIB: u64 = 200;
    let saved = stock.iter().map(|it| it.saturating_sub(OWN_KIB)).sum::<u64>().div_ceil(1024);
    let pods = if stock.len() == 1 { "1 pod has".into() } else { format!("{} pods have", stock.len()) };
    ok(&match (is_ours, stock.is_empty()) {
        (true, true) => "pods share holdfast's shim".into(),
        (true, false) => format!("new pods share holdfast's shim; {pods} a stock one, at about {saved} MiB more"),
        (false, true) => "each pod gets a stock shim; `holdfast setup` installs a small shared one where it can".into(),
        (false, false) => {
            format!("{pods} a stock shim; the one that `holdfast setup` installs would save about {saved} MiB")
        }
    })
}

pub fn kernel(release: &str) -> Finding {
    let mut numbers = release.split(['.', '-']).map(|it| it.parse::<u32>().unwrap_or(0));
    match (numbers.next(), numbers.next()) < (Some(5), Some(13)) {
        true => warning(
            &format!("Linux {release}: the local API needs 5.13, and the bundled storage driver 5.12"),
            "upgrade the kernel, if you use either",
        ),
        false => ok(&format!("Linux {release}")),
    }
}

pub fn controllers(version: Version, has: impl Fn(&str) -> bool) -> Finding {
    let missing: Vec<&str> = ["cpu", "cpuset", "memory", "pids"].into_iter().filter(|it| !has(it)).collect();
    let name = if version == Version::V1 { "cgroup v1" } else { "cgroup v2" };
    let finding = format!("{name} lacks the controllers: {}", missing.join(", "));
    match missing[..] {
        [] => ok(&format!("{name}, with cpu, cpuset, memory and pids")),
        ["memory"] => failure(
            &finding,
            "add cgroup_enable=memory to the kernel's command line (on a Raspberry Pi, in cmdline.txt), and reboot",
        ),
        _ => failure(
            &finding,
            "mount the cgroups at /sys/fs/cgroup, and take cgroup_disable off the kernel's command line",
        ),
    }
}

/// `cluster` is the API server's time now, and `floor` a time that is known to have come, with its source.
pub fn clock(host: Timestamp, cluster: Option<Timestamp>, floor: Option<(Timestamp, &str)>) -> Finding {
    let fix =
        "run `timedatectl set-ntp true`, or with no uplink `date --set`; until then, images cannot be pulled over TLS";
    let is_far = |time: Timestamp| host.duration_since(time).unsigned_abs() > WRONG_CLOCK;
    match (cluster, floor) {
        (Some(time), _) if is_far(time) => warning(&format!("it says {host:.0}, and the API server's {time:.0}"), fix),
        (Some(_), _) => ok(&format!("{host:.0}, which agrees with the API server")),
        (None, Some((time, source))) if host < time && is_far(time) => {
            warning(&format!("it says {host:.0}, which is before {source}, {time:.0}"), fix)
        }
        (None, _) => ok(&format!("{host:.0}, with no API server to compare it with")),
    }
}

fn size(bytes: i64) -> String {
    if bytes >= 1 << 30 {
        format!("{:.1} GiB", bytes as f64 / f64::from(1 << 30))
    } else {
        format!("{} MiB", bytes >> 20)
    }
}

/// One supply of a filesystem, held against the thresholds at which pods are evicted.
pub fn room(place: &str, signal: Signal, Supply { total, available }: Supply, thresholds: &[Threshold]) -> Finding {
    let amount = |it: i64| if signal.counts_inodes() { format!("{it} inodes") } else { size(it) };
    let least = thresholds.iter().filter(|it| it.signal == signal).map(|it| it.least.of(total)).max().unwrap_or(0);
    let finding = format!("{place} has {} free of {}", amount(available), amount(total));
    let limit = format!("{finding}; pods are evicted below {} ({})", amount(least), signal.name());
    let fix = format!(
        "free some room: `du -xd2 {}{place}` shows what takes it",
        if signal.counts_inodes() { "--inodes " } else { "" }
    );
    match available {
        _ if available < least => failure(&limit, &fix),
        _ if available <= total / 100 => failure(&finding, &fix),
        _ if available < least.saturating_add(total / 20) => warning(if least > 0 { &limit } else { &finding }, &fix),
        _ => ok(&finding),
    }
}

/// `remedy` says how to get another.
pub fn certificate(name: &str, life: Life, now: Timestamp, is_renewed: bool, remedy: &str) -> Finding {
    let left = life.left(now);
    let end = life.not_after;
    let whole = end.duration_since(life.not_before).unsigned_abs();
    let finding = format!("{name} is valid until {end:.0}");
    match is_renewed {
        _ if left.is_zero() => failure(&format!("{name} ran out at {end:.0}"), remedy),
        // Renewal is due with a fifth of the life left, at the latest.
        true if left < whole / 10 && whole.as_secs() > 3600 => {
            warning(&format!("{finding}, and its renewal is overdue"), "restore the uplink, and see `kubectl get csr`")
        }
        false if left.as_secs() < 30 * DAY => warning(&format!("{finding}, and the agent does not renew it"), remedy),
        _ => ok(&finding),
    }
}

#[cfg(test)]
mod tests {
    use super::Verdict::*;
    use super::*;
    use crate::housekeeping::pressure::Amount;

    fn day(number: i64) -> Timestamp {
        Timestamp::from_second(number * DAY as i64).unwrap()
    }

    #[test]
    fn each_reading_gets_its_verdict_and_all_but_the_good_a_fix() {
        let tenth = [Threshold { signal: Signal::NodeBytes, least: Amount::Share(0.1), grace: None, reclaim: None }];
        let disk = |signal, available| room("/var", signal, Supply { total: 1000, available }, &tenth);
        let year = |now, is_renewed| {
            certificate("it", Life { not_before: day(0), not_after: day(365) }, day(now), is_renewed, "join")
        };
        let cases = [
            (kernel("5.10.0-8-arm64"), Warning),
            (kernel("5.13-rc1"), Ok),
            (kernel("6.1.0"), Ok),
            (controllers(Version::V2, |_| true), Ok),
            (controllers(Version::V2, |it| it != "memory"), Failure),
            (controllers(Version::V1, |_| false), Failure),
            (clock(day(9), Some(day(9)), Some((day(10), "then"))), Ok),
            (clock(day(9), Some(day(8)), None), Warning),
            (clock(day(9), None, Some((day(10), "then"))), Warning),
            (clock(day(9), None, Some((day(8), "then"))), Ok),
            (disk(Signal::NodeBytes, 99), Failure),
            (disk(Signal::NodeBytes, 149), Warning),
            (disk(Signal::NodeBytes, 150), Ok),
            (disk(Signal::NodeInodes, 99), Ok),
            (disk(Signal::NodeInodes, 0), Failure),
            (year(300, true), Ok),
            (year(330, true), Warning),
            (year(330, false), Ok),
            (year(340, false), Warning),
            (year(365, true), Failure),
        ];
        for (found, verdict) in cases {
            assert_eq!((found.verdict, found.fix.is_empty()), (verdict, verdict == Ok), "{found:?}");
        }
    }
}
