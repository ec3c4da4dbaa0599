//! Addresses that pods keep, with the real host-local. The sandbox `till.2` is one of the pod `till`.

use std::fs::{self, File};
use std::net::IpAddr;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use holdfast_cni::{Kept, release, reserve};
use serde_json::{Value, json};

use crate::host::*;
use crate::reference::{OLD, bridged, leases, new};

/// With no plugin in the last folder, the bundled ones are used.
fn releases() -> [PathBuf; 3] {
    [OLD.into(), new(), "/run/empty".into()]
}

fn ips(result: &Value) -> Vec<IpAddr> {
    let ip = |it: &Value| it["address"].as_str().unwrap().split('/').next().unwrap().parse().unwrap();
    result["ips"].as_array().unwrap().iter().map(ip).collect()
}

/// The process ends with its input.
fn while_in_use(id: &str, work: impl FnOnce()) {
    let mut tenant = Command::new("ip").args(["netns", "exec", id, "cat"]).stdin(Stdio::piped()).spawn().unwrap();
    until("a process in the sandbox", || !sh(&format!("ip netns pids {id}")).is_empty());
    work();
    tenant.wait().unwrap();
}

impl Host {
    /// What the runtime and the agent do for a new sandbox.
    fn run(&self, id: &str) -> (String, Kept) {
        sh(&format!("ip netns add {id}"));
        let ips = ips(&self.call("ADD", id).unwrap());
        let kept = reserve(&self.layout, id.split('.').next().unwrap(), id, &ips).unwrap();
        (ips.iter().map(IpAddr::to_string).collect::<Vec<_>>().join(" "), kept)
    }

    fn address(&self, id: &str) -> String {
        let (address, kept) = self.run(id);
        assert_eq!(kept, Kept::Quietly, "{id}");
        address
    }

    fn stop(&self, id: &str) {
        self.call("DEL", id).unwrap();
        sh(&format!("ip netns delete {id}"));
    }

    fn reboot(&self) {
        self.records().iter().for_each(|id| self.backdate(id));
        sh("ip -all netns delete");
    }

    fn set_ranges(&self, ranges: Value) {
        let ipam = json!({"type": "host-local", "dataDir": "/run/leases", "ranges": ranges});
        self.select(json!({"cniVersion": "1.0.0", "name": "net", "plugins": [{"type": "bridge", "ipam": ipam}]}));
    }
}

#[test]
fn an_address_is_held_between_sandboxes_and_is_free_once_its_pod_is_released() {
    for plugins in releases() {
        let host = bridged(plugins, "1.0.0", &[]);
        host.set_ranges(json!([[{"subnet": "10.9.0.0/30"}]]));
        assert_eq!(host.address("till.1"), "10.9.0.2");
        host.stop("till.1");
        assert_says(host.call("ADD", "a").unwrap_err(), &["no IP addresses available"]);
        assert_eq!(host.address("till.2"), "10.9.0.2");
        assert!(holdfast_cni::check(&host.layout, "till.2").unwrap());
        // The runtime repeats DEL when it removes the old sandbox.
        host.call("DEL", "till.1").unwrap();
        assert_eq!(sh("cat /run/leases/net/10.9.0.2"), "till.2\r\neth0");
        host.stop("till.2");
        release(&host.layout.state_dir, "till").unwrap();
        assert_eq!(leases(), [""; 0]);
        assert_eq!(host.address("other.1"), "10.9.0.2");
    }
}

#[test]
fn an_empty_sandbox_that_the_runtime_forgot_gives_way_to_its_pods_next_and_one_in_use_does_not() {
    let host = bridged(new(), "1.0.0", &[]);
    assert_eq!(host.address("till.1"), "10.9.0.2");
    assert_eq!(host.address("till.2"), "10.9.0.2");
    assert_eq!(host.records(), ["till.2"]);
    while_in_use("till.2", || drop(host.run("till.3")));
    assert_eq!(host.records(), ["till.2", "till.3"]);
}

#[test]
fn a_sandbox_that_the_runtime_dropped_with_no_del_gives_its_address_up_with_its_pod() {
    let host = bridged(new(), "1.0.0", &[]);
    for id in ["till.1", "other.1"] {
        sh(&format!("ip netns add {id}"));
        host.call("ADD", id).unwrap();
    }
    while_in_use("till.1", || release(&host.layout.state_dir, "till").unwrap());
    assert_eq!(leases().len(), 2);
    sh("ip netns delete till.1; ip netns delete other.1");
    release(&host.layout.state_dir, "till").unwrap();
    assert_eq!(leases(), ["10.9.0.3"]);
}

#[test]
fn an_add_that_a_power_cut_broke_off_is_undone_by_the_pods_next() {
    let host = bridged(new(), "1.0.0", &[]);
    sh("ip netns add till.1");
    host.call("ADD", "till.1").unwrap();
    sh(&format!("sed -i 2,3d {}", host.record("till.1").display()));
    host.reboot();
    let address = host.address("till.2");
    assert_eq!(leases(), [address]);
}

#[test]
fn a_new_pod_that_starts_first_gets_no_reserved_address_whatever_the_power_cut_left() {
    let losses =
        ["rm -r /run/leases", "truncate -s 0 /run/leases/net/*", "rm /run/leases/net/last* /run/state/records/*"];
    for (plugins, loss) in releases().into_iter().flat_map(|it| losses.map(|loss| (it.clone(), loss))) {
        let host = bridged(plugins, "1.0.0", &[]);
        assert_eq!([host.address("one.1"), host.address("two.1")], ["10.9.0.2", "10.9.0.3"]);
        host.reboot();
        sh(loss);
        let after = ["new.1", "two.2", "one.2"].map(|id| host.address(id));
        assert_eq!(after, ["10.9.0.4", "10.9.0.3", "10.9.0.2"], "{loss}");
    }
}

#[test]
fn old_and_new_pods_that_start_at_once_each_get_their_own() {
    let host = bridged(new(), "1.0.0", &[]);
    let before: Vec<_> = (0..6).map(|i| host.address(&format!("old{i}.1"))).collect();
    host.reboot();
    sh("rm -r /run/leases; for i in $(seq 0 5); do ip netns add old$i.2; ip netns add new$i.1; done");
    let start = |i| [format!("old{i}.2"), format!("new{i}.1")].map(|id| host.start("ADD", &id, Value::Null));
    let adds: Vec<_> = (0..6).map(start).collect();
    for (pair, before) in adds.into_iter().zip(&before) {
        assert_eq!(pair.map(|add| ips(&finish(add).unwrap())[0].to_string())[0], *before);
    }
    assert_eq!(leases().len(), 12);
}

#[test]
fn an_ownerless_lease_is_freed_but_only_under_host_locals_lock() {
    for plugins in releases() {
        let host = bridged(plugins, "1.0.0", &[]);
        host.call("ADD", "a").unwrap();
        let lock = File::open("/run/leases/net/lock").unwrap();
        lock.lock().unwrap();
        sh("cd /run/leases/net; touch 10.9.0.3 10.9.0.4; ip netns add b");
        let add = host.start("ADD", "b", Value::Null);
        until("ADD to wait for the lock", || sh(&format!("ls -l /proc/{}/fd || true", add.id())).contains("net/lock"));
        // As host-local would, between making a lease and letting go.
        fs::write("/run/leases/net/10.9.0.3", "slow\r\neth0").unwrap();
        lock.unlock().unwrap();
        assert_eq!(finish(add).unwrap()["ips"][0]["address"], "10.9.0.4/24");

        sh("head -c 70 /dev/zero >/run/leases/net/10.9.0.9");
        host.collect(&["a", "b"]).unwrap();
        assert_eq!(leases(), ["10.9.0.2", "10.9.0.3", "10.9.0.4"]);
    }
}

#[test]
fn a_failing_plugin_does_not_cost_a_pod_its_address() {
    let host = bridged(new(), "1.0.0", &[json!({"type": "one"})]);
    host.hook("one.ADD", r#"printf %s "$input" | sed 's/.*"prevResult"://; s/,"type":"one"}$//'; exit 0"#);
    let working = fs::read_to_string("/run/hooks/one.ADD").unwrap();
    assert_eq!(host.address("till.1"), "10.9.0.2");
    host.stop("till.1");
    host.hook("one.ADD", "echo 'requested thing is missing' >&2; exit 1");
    sh("ip netns add till.2");
    assert_says(host.call("ADD", "till.2").unwrap_err(), &["plugin one: ADD"]);
    assert_eq!(sh("cat /run/leases/net/10*"), "reserved for pod till\n");
    host.hook("one.ADD", &working);
    assert_eq!(host.address("till.3"), "10.9.0.2");
}

#[test]
fn a_changed_range_costs_only_the_address_that_it_no_longer_holds() {
    for (plugins, next) in releases().into_iter().zip(["10.8.0.3", "10.8.0.3", "10.8.0.2"]) {
        let host = bridged(plugins, "1.0.0", &[]);
        let ranges = |v4: &str| json!([[{"subnet": v4}], [{"subnet": "fd00:9::/64"}]]);
        host.set_ranges(ranges("10.9.0.0/24"));
        assert_eq!(host.address("till.1"), "10.9.0.2 fd00:9::2");
        host.stop("till.1");
        host.set_ranges(ranges("10.8.0.0/24"));
        let lost = Kept::Lost(vec!["10.9.0.2".parse().unwrap()]);
        // host-local goes round its range, and in the reference the request that it refused had taken the first.
        assert_eq!(host.run("till.2"), (format!("{next} fd00:9::2"), lost));
        assert_eq!(leases(), [next]);
        host.stop("till.2");
        assert_eq!(host.address("till.3"), format!("{next} fd00:9::2"));
    }
}

#[test]
fn an_address_is_never_taken_from_a_sandbox_that_may_be_running() {
    let host = bridged(new(), "1.0.0", &[]);
    host.address("till.1");
    host.stop("till.1");
    fs::write("/run/leases/net/10.9.0.2", "stranger\r\neth0").unwrap();
    assert_eq!(host.run("till.2"), ("10.9.0.3".into(), Kept::Lost(vec!["10.9.0.2".parse().unwrap()])));
    assert_eq!(sh("cat /run/leases/net/10.9.0.2"), "stranger\r\neth0");
}

#[test]
fn another_pods_address_is_refused_from_a_range_that_was_added_later() {
    let host = bridged(new(), "1.0.0", &[]);
    host.set_ranges(json!([[{"subnet": "10.9.0.0/24"}]]));
    host.address("old.1");
    host.set_ranges(json!([[{"subnet": "10.9.0.0/24"}], [{"subnet": "10.8.0.0/24"}]]));
    assert_eq!(host.address("young.1"), "10.9.0.3 10.8.0.2");
    host.reboot();
    sh("rm -r /run/leases; ip netns add old.2");
    assert_says(host.call("ADD", "old.2").unwrap_err(), &["10.8.0.2 is reserved for pod young"]);
    assert_eq!([host.address("old.3"), host.address("young.2")], ["10.9.0.2 10.8.0.3", "10.9.0.3 10.8.0.2"]);
}

#[test]
fn another_ipam_is_asked_only_where_the_plugin_declares_the_capability() {
    for declared in [false, true] {
        let plugin = json!({"type": "one", "ipam": {"type": "two"}, "capabilities": {"ips": declared}});
        let host = Host::running(json!({"cniVersion": "1.0.0", "name": "net", "plugins": [plugin]}));
        host.address("till.1");
        host.stop("till.1");
        host.calls();
        let other = r#"{"cniVersion":"1.0.0","ips":[{"address":"10.9.0.7/24"}]}"#;
        host.hook("one.ADD", &format!("case $input in *runtimeConfig*) exit 1;; esac; echo '{other}'; exit 0"));
        assert_eq!(host.run("till.2"), ("10.9.0.7".into(), Kept::NotHonoured { network: "net".into() }));
        let calls = host.calls();
        assert_eq!(calls.len(), if declared { 3 } else { 1 });
        assert_eq!(calls[0]["input"]["runtimeConfig"]["ips"][0].as_str(), declared.then_some("10.9.0.2/24"));
    }
}

#[test]
fn host_local_is_found_behind_a_plugin_that_delegates() {
    let host = bridged(new(), "1.0.0", &[]);
    let delegate = r#"printf %s "$input" | sed 's/"ipam":{/&"type":"host-local","subnet":"10.9.0.0\/24",/' | "#;
    for verb in ["one.ADD", "one.DEL"] {
        host.hook(verb, &format!("{delegate} {}/bridge; exit", new().display()));
    }
    let plugin = json!({"type": "one", "ipam": {"dataDir": "/run/leases"}});
    host.select(json!({"cniVersion": "1.0.0", "name": "net", "plugins": [plugin]}));
    assert_eq!(host.address("till.1"), "10.9.0.2");
    host.reboot();
    sh("rm -r /run/leases");
    assert_eq!([host.address("new.1"), host.address("till.2")], ["10.9.0.3", "10.9.0.2"]);
}

#[test]
fn a_damaged_reservation_stops_nothing_and_is_made_anew() {
    let host = bridged(new(), "1.0.0", &[]);
    let ip = host.address("till.1").parse().unwrap();
    let whole = fs::read_to_string("/run/state/addresses/till").unwrap();
    for (number, damage) in ["", &whole[..whole.len() / 2], "\0\0\0", &whole.replace(":1,", ":2,")].iter().enumerate() {
        fs::write("/run/state/addresses/till", damage).unwrap();
        assert_ne!(host.address(&format!("other{number}.1")), "10.9.0.2");
        assert!(matches!(reserve(&host.layout, "till", "till.1", &[ip]).unwrap(), Kept::Rebuilt(_)));
        assert_eq!(fs::read_to_string("/run/state/damaged-reservation").unwrap(), *damage);
        assert_eq!(fs::read_to_string("/run/state/addresses/till").unwrap(), whole);
    }
    sh("mount -o remount,bind,ro /run");
    assert_eq!(reserve(&host.layout, "till", "till.1", &[ip]).unwrap(), Kept::Quietly);
    release(&host.layout.state_dir, "unknown").unwrap();
}
