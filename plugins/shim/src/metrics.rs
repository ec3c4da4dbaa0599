//! A cgroup's figures, as containerd wants them. Most fields have the kernel's own names.

use containerd_shim_protos::cgroups::metrics as v1;
use containerd_shim_protos::cgroups_v2::metrics as v2;
use containerd_shim_protos::protobuf::reflect::ReflectValueBox;
use containerd_shim_protos::protobuf::well_known_types::any::Any;
use containerd_shim_protos::protobuf::{MessageField, MessageFull};

use crate::cgroup::{Cgroup, pairs};
use crate::events::any;

/// `cpuacct.stat` counts in hundredths of a second.
const TICK_NANOS: u64 = 10_000_000;

fn letters(name: &str) -> impl Iterator<Item = u8> {
    name.bytes().filter(|it| *it != b'_')
}

/// A message of counts, with each field that has one of these names. Underscores do not count.
fn filled<'a, M: MessageFull>(counts: impl IntoIterator<Item = (&'a str, u64)>) -> M {
    let mut message = M::new();
    let descriptor = M::descriptor();
    for (name, count) in counts {
        let field = descriptor
            .field_by_name(name)
            .or_else(|| descriptor.fields().find(|it| letters(it.name()).eq(letters(name))));
        let is_count = |it: &_| matches!(it, ReflectValueBox::U64(_));
        if let Some(field) = field.filter(|it| is_count(&it.get_singular_field_or_default(&message).to_box())) {
            field.set_singular_field(&mut message, ReflectValueBox::U64(count));
        }
    }
    message
}

/// A line such as `some avg10=0.00 avg60=0.00 avg300=0.00 total=0`, and one for `full`.
fn pressure(text: &str) -> MessageField<v2::PSIStats> {
    let line = |kind| {
        let line = text.lines().find_map(|it| it.strip_prefix(kind))?;
        let word = |key| line.split(' ').find_map(|it| it.strip_prefix(key)).unwrap_or_default();
        let [avg10, avg60, avg300] = ["avg10=", "avg60=", "avg300="].map(|it| word(it).parse().unwrap_or_default());
        Some(v2::PSIData { avg10, avg60, avg300, total: word("total=").parse().ok()?, ..Default::default() })
    };
    (!text.is_empty())
        .then(|| v2::PSIStats { some: line("some").into(), full: line("full").into(), ..Default::default() })
        .into()
}

pub fn of(cgroup: &Cgroup) -> Any {
    let text = |name: &str| cgroup.text(name);
    let number = |name: &str| match text(name).trim() {
        "max" => u64::MAX,
        number => number.parse().unwrap_or_default(),
    };
    let (stat, cpu) = (text("memory.stat"), text("cpu.stat"));
    if let Cgroup::V2(_) = cgroup {
        let files = [
            ("usage", "memory.current"),
            ("usage_limit", "memory.max"),
            ("max_usage", "memory.peak"),
            ("swap_usage", "memory.swap.current"),
            ("swap_limit", "memory.swap.max"),
            ("swap_max_usage", "memory.swap.peak"),
        ];
        let memory = filled(pairs(&stat).chain(files.map(|(field, file)| (field, number(file)))));
        let disks = text("io.stat");
        let disk = |line: &str| {
            let (major, minor) = line.split(' ').next()?.split_once(':')?;
            let words = line.split(' ').filter_map(|it| it.split_once('=')).chain([("major", major), ("minor", minor)]);
            Some(filled(words.filter_map(|(key, count)| Some((key, count.parse().ok()?)))))
        };
        let io = v2::IOStat {
            usage: disks.lines().filter_map(disk).collect(),
            psi: pressure(&text("io.pressure")),
            ..Default::default()
        };
        return any(&v2::Metrics {
            pids: Some(filled([("current", number("pids.current")), ("limit", number("pids.max"))])).into(),
            cpu: Some(v2::CPUStat { psi: pressure(&text("cpu.pressure")), ..filled(pairs(&cpu)) }).into(),
            memory: Some(v2::MemoryStat { psi: pressure(&text("memory.pressure")), ..memory }).into(),
            memory_events: Some(filled(pairs(&text("memory.events")))).into(),
            io: Some(io).into(),
            ..Default::default()
        });
    }
    let entry = |start: &str| {
        let files = [
            ("limit", "limit_in_bytes"),
            ("usage", "usage_in_bytes"),
            ("max", "max_usage_in_bytes"),
            ("failcnt", "failcnt"),
        ];
        Some(filled(files.map(|(field, file)| (field, number(&format!("{start}.{file}")))))).into()
    };
    let ticks = text("cpuacct.stat");
    let spent = pairs(&ticks)
        .map(|(key, ticks)| (if key == "system" { "kernel" } else { key }, ticks.saturating_mul(TICK_NANOS)));
    let usage = Some(filled(spent.chain([("total", number("cpuacct.usage"))]))).into();
    let renamed = |key| match key {
        "nr_periods" => "periods",
        "nr_throttled" => "throttled_periods",
        other => other,
    };
    let throttling = Some(filled(pairs(&cpu).map(|(key, count)| (renamed(key), count)))).into();
    let (swap, kernel) = (entry("memory.memsw"), entry("memory.kmem"));
    // Here no limit is zero.
    let most = Some(number("pids.max")).filter(|it| *it != u64::MAX).unwrap_or_default();
    any(&v1::Metrics {
        pids: Some(filled([("current", number("pids.current")), ("limit", most)])).into(),
        cpu: Some(v1::CPUStat { usage, throttling, ..Default::default() }).into(),
        memory: Some(v1::MemoryStat { usage: entry("memory"), swap, kernel, ..filled(pairs(&stat)) }).into(),
        memory_oom_control: Some(filled(pairs(&text("memory.oom_control")))).into(),
        ..Default::default()
    })
}

#[cfg(test)]
mod tests {
    use containerd_shim_protos::protobuf::Message;

    use super::*;

    #[test]
    fn the_files_of_either_version_reach_their_fields() {
        let folder = tempfile::tempdir().unwrap();
        for (name, text) in [
            ("memory.stat", "anon 5\npgfault 6\ntotal_pgmajfault 7\nswap 1\nnovel 2\n"),
            ("memory.max", "max\n"),
            ("memory.usage_in_bytes", "8\n"),
            ("cpu.stat", "usage_usec 9\nnr_throttled 3\n"),
            ("cpuacct.stat", "user 1\nsystem 2\n"),
            ("cpu.pressure", "some avg10=1.50 avg60=0.00 avg300=0.00 total=4\n"),
            ("io.stat", "8:1 rbytes=10 wbytes=11 dios=0\n"),
        ] {
            std::fs::write(folder.path().join(name), text).unwrap();
        }
        let new = v2::Metrics::parse_from_bytes(&of(&Cgroup::V2(folder.path().into())).value).unwrap();
        assert_eq!(
            [new.memory.anon, new.memory.pgfault, new.memory.usage_limit, new.cpu.usage_usec],
            [5, 6, u64::MAX, 9]
        );
        assert_eq!((new.cpu.psi.some.avg10, new.io.usage[0].minor, new.io.usage[0].wbytes), (1.5, 1, 11));
        let old = of(&Cgroup::V1(["memory", "cpu", "cpuacct"].map(|it| (it.into(), folder.path().into())).into()));
        assert_eq!(old.type_url, "io.containerd.cgroups.v1.Metrics");
        let old = v1::Metrics::parse_from_bytes(&old.value).unwrap();
        assert_eq!(
            [old.memory.total_pg_maj_fault, old.memory.usage.usage, old.cpu.throttling.throttled_periods],
            [7, 8, 3]
        );
        assert_eq!(old.cpu.usage.kernel, 2 * TICK_NANOS);
    }
}
