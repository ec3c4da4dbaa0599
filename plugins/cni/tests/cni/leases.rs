//! The bundled host-local, beside the reference one in the same folder.

use std::collections::BTreeSet;
use std::fs;

use serde_json::{Value, json};

use crate::host::*;
use crate::reference::{leases, new};
use crate::site::*;

fn ours_and_reference() -> [Runtime; 2] {
    [OURS.into(), new()].map(|folder| Runtime::new(folder, &[json!({"type": "host-local", "ipam": host_local()})]))
}

fn address(result: Result<Value, Value>) -> String {
    result.unwrap()["ips"][0]["address"].as_str().unwrap().into()
}

#[test]
fn either_host_local_takes_over_from_the_other() {
    let [ours, reference] = ours_and_reference();
    for (first, second) in [(&ours, &reference), (&reference, &ours)] {
        let _site = site();
        let kept = first.add("a").unwrap();
        assert_eq!(address(first.add("b")), "10.9.0.3/24");
        second.check("a", &kept).unwrap();
        assert_says(second.add("a").unwrap_err(), &["10.9.0.2"]);
        second.del("b").unwrap();
        assert_eq!(leases(), ["10.9.0.2"]);
        assert_says(Runtime { args: "IP=10.9.0.2", ..second.clone() }.add("b").unwrap_err(), &["requested"]);
        // It goes on from where the first left off.
        assert_eq!(address(second.add("b")), "10.9.0.4/24");
        second.del("a").and(first.del("b")).unwrap();
        assert_eq!(lease_files().len(), 3, "{:?}", lease_files());
    }
}

#[test]
fn both_host_locals_at_once_give_distinct_addresses() {
    let _site = site();
    let both = ours_and_reference();
    sh("seq -f 'netns add pod%g' 0 39 | ip -batch -");
    let start = |i: usize| both[i % 2].start("ADD", &format!("pod{i}"), &both[0].plugins[0], json!({}));
    let addresses: BTreeSet<_> = Vec::from_iter((0..40).map(start)).into_iter().map(finish).map(address).collect();
    assert_eq!((addresses.len(), leases().len()), (40, 40));
}

#[test]
fn a_hundred_pods_at_once_get_distinct_addresses_and_leave_nothing() {
    let host = site();
    let ports = json!({"type": "portmap", "capabilities": {"portMappings": true}});
    host.select(json!({"cniVersion": "1.1.0", "name": "net", "plugins": [bridge(json!({"ipMasq": true})), ports]}));
    sh("seq -f 'netns add pod%g' 0 99 | ip -batch -");
    let all = |verb| {
        let ports = |i| json!({"runtimeConfig": {"portMappings": [{"hostPort": 9000 + i, "containerPort": 80}]}});
        Vec::from_iter((0..100).map(|i| host.start(verb, &format!("pod{i}"), ports(i)))).into_iter().map(finish)
    };
    let addresses: BTreeSet<_> = all("ADD").map(address).collect();
    assert_eq!((addresses.len(), leases().len()), (100, 100));
    assert_eq!(sh("nft list chain ip holdfast_cni hostports_prerouting | grep -c 'dnat to'"), "100\n");
    all("DEL").for_each(|outcome| assert_eq!(outcome, Ok(Value::Null)));
    assert_eq!((leases().len(), pod_rules(), sh("ip link show master cni0")), (0, "".into(), "".into()));
}

#[test]
fn an_empty_lease_is_reused_an_early_one_is_freed_and_gc_spares_placeholders() {
    let _site = site();
    let [ours, _] = ours_and_reference();
    fs::create_dir_all("/run/leases/net").unwrap();
    for (last, lease) in [(2, "reserved for pod u\n"), (3, ""), (4, "early"), (5, "gone\r\neth0"), (6, "")] {
        fs::write(format!("/run/leases/net/10.9.0.{last}"), lease).unwrap();
    }
    assert_eq!(address(ours.add("a")), "10.9.0.3/24");
    ours.gc(&["a"]).unwrap();
    assert_eq!(leases(), ["10.9.0.2", "10.9.0.3", "10.9.0.4"]);
    ours.del("early").unwrap();
    assert_eq!(leases(), ["10.9.0.2", "10.9.0.3"]);
}

#[test]
fn a_disk_that_fills_part_of_the_way_leaves_no_lease() {
    let _site = site();
    let [ours, _] = ours_and_reference();
    // Room for the first family's two files, and not for the second's lease.
    sh("mkdir /run/leases; mount -t tmpfs -o nr_blocks=2 tmpfs /run/leases");
    assert_says(ours.add("a").unwrap_err(), &["fd00:9::2", "No space left"]);
    assert_eq!(Vec::from_iter(lease_files().into_iter().map(|it| it.0)), ["last_reserved_ip.0", "lock"]);
}

#[test]
fn a_lease_that_cannot_be_read_is_passed_over_and_a_folder_where_none_can_is_an_error() {
    let _site = site();
    let [ours, _] = ours_and_reference();
    fs::create_dir_all("/run/leases/net/10.9.0.2").unwrap();
    assert_eq!(address(ours.add("a")), "10.9.0.3/24");
    // The longest path has room for the lock's name, and for no address.
    let deep = format!("/run{}", format!("/{}", "d".repeat(203)).repeat(20));
    let ipam = json!({"type": "host-local", "dataDir": deep, "subnet": "fd00:9::/64"});
    let error = Runtime::new(OURS, &[json!({"type": "host-local", "ipam": ipam})]).add("b").unwrap_err();
    assert_says(error, &["fd00:9::2", "too long"]);
}

#[test]
fn a_power_cut_neither_loses_a_lease_nor_brings_one_back() {
    let _site = site();
    let [ours, _] = ours_and_reference();
    sh("cd /run; mkdir leases after; truncate -s 8M disk; mkfs.ext4 -q disk; mount -o loop,commit=600 disk leases");
    // A copy of the device holds only what the file system has sent to it.
    let after_a_cut =
        || sh("cd /run; cp disk cut; mount -o loop cut after; grep -rs . after/net/10.* || true; umount after");
    ours.add("a").unwrap();
    assert_eq!(after_a_cut(), "a\r\neth0\n");
    ours.del("a").unwrap();
    assert_eq!(after_a_cut(), "");
    sh("umount /run/leases");
}
