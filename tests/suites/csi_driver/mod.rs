//! The bundled CSI driver, called directly.

pub mod crashes;
pub mod rig;

use std::thread;
use std::time::Duration;

use holdfast_proto::csi::{NodePublishVolumeRequest, NodeStageVolumeRequest};
use holdfast_tests::parts::tool;
use holdfast_tests::prelude::*;
use tonic::Code;

use self::rig::*;

suite!(; holdfast_only:
    csi_sanity_passes_for_ext4_xfs_and_block_volumes,
    a_full_pool_says_so_and_no_handle_leads_out_of_it,
    a_snapshot_of_a_mounted_volume_is_restored_larger_beside_it,
    a_volume_grows_and_keeps_its_data,
    a_block_volume_outlives_the_driver_and_a_reader_cannot_write,
    an_inline_volume_is_bounded_and_goes_with_its_pod,
    a_device_that_is_about_to_be_detached_is_not_staged_again,
);

#[track_caller]
fn refused<T: std::fmt::Debug>(outcome: Outcome<T>, code: Code, words: &str) {
    let status = outcome.unwrap_err();
    assert!(status.code() == code && status.message().contains(words), "{status:?}");
}

fn csi_sanity_passes_for_ext4_xfs_and_block_volumes(t: &Scope) {
    let node = t.standalone(t.spec());
    // A mounted ext4 grows only with CAP_SYS_RESOURCE, which a test machine may lack, so that run asks for no more.
    for (filesystem, access, mib, grown) in
        [("ext4", "mount", 16, 16), ("xfs", "mount", 300, 320), ("ext4", "block", 4, 8)]
    {
        let rig = Rig::on(&node, "local.example", &[&format!("--filesystem={filesystem}")]);
        let log = format!("sanity-{filesystem}-{access}");
        let arguments = [
            &*tool("bin/csi-sanity").to_string_lossy().into_owned(),
            &format!("--csi.endpoint=unix://{}", rig.socket()),
            "--csi.mountdir=/run/sanity-mount",
            "--csi.stagingdir=/run/sanity-stage",
            &format!("--csi.testvolumeaccesstype={access}"),
            &format!("--csi.testvolumesize={}", mib * MIB),
            &format!("--csi.testvolumeexpandsize={}", grown * MIB),
            "--ginkgo.no-color",
        ];
        let mut sanity = node.spawn(&log, &arguments);
        find_within(Duration::from_secs(300), "csi-sanity to end", || (!sanity.is_running()).then_some(()));
        let said = std::fs::read_to_string(node.log_path(&log)).unwrap();
        let passed = said.split("SUCCESS! -- ").nth(1).and_then(|it| it.split(' ').next()?.parse::<u32>().ok());
        assert!(sanity.wait() == Some(0) && passed >= Some(60), "{said}");
        assert_eq!((rig.volumes(), rig.devices()), (vec![], vec![]));
    }
}

fn a_full_pool_says_so_and_no_handle_leads_out_of_it(t: &Scope) {
    let rig = Rig::alone(t, &["--capacity=64Mi"]);
    let made = thread::scope(|threads| {
        let calls = ["a", "b", "c"].map(|name| threads.spawn(|| rig.create(order(name, "ext4", 40))));
        calls.into_iter().filter_map(|it| it.join().unwrap().ok()).collect::<Vec<_>>()
    });
    let [only] = &made[..] else { panic!("{made:?}") };
    let id = &only.volume_id;
    assert_eq!(only.accessible_topology[0].segments["local.example/node"], rig.node.name);
    assert_eq!(rig.available().unwrap(), 24 * MIB);
    let blocks: i64 = rig.node.sh(&format!("stat --format=%b {POOL}/volumes/{id}/image")).parse().unwrap();
    assert!(blocks * 512 >= 40 * MIB, "{blocks}");
    let full = format!("the pool {POOL} is full: {} bytes are needed and {} are", 25 * MIB, 24 * MIB);
    refused(rig.create(order("more", "ext4", 25)), Code::ResourceExhausted, &full);
    refused(rig.expand(id, 65), Code::ResourceExhausted, &full);
    assert_eq!(rig.volumes(), [(id.clone(), 40)]);

    rig.node.sh(&format!("cp -r {POOL}/volumes/{id} /var/lib/outside"));
    for outside in ["../../outside", "/var/lib/outside", "..", "."] {
        rig.delete(outside).unwrap();
        let call = NodeStageVolumeRequest {
            volume_id: outside.into(),
            staging_target_path: "/run/stage".into(),
            volume_capability: capability("ext4"),
            ..Default::default()
        };
        refused(rig.on_node(async |mut it| it.node_stage_volume(call).await), Code::NotFound, "no volume");
        refused(rig.expand(outside, 41), Code::NotFound, "no volume");
        refused(rig.snapshot("copy", outside), Code::NotFound, "no volume");
        refused(rig.restore(outside, order("copy", "ext4", 16)), Code::NotFound, "no snapshot");
    }
    let odd = rig.create(order("../../outside", "block", 1)).unwrap().volume_id;
    assert_eq!(rig.node.sh(&format!("ls {POOL}/volumes/{odd}")), rig.node.sh("ls /var/lib/outside"));

    let second = rig.node.run(&format!("{} driver --node=other --endpoint=/run/other.sock", quote(program())));
    assert!(second.code == Some(1) && second.stderr.contains("another driver"), "{second:?}");
    rig.node.write(&format!("{POOL}/volumes/{id}/record.json"), "{");
    assert_eq!(rig.volumes(), [(odd, 1)]);
    refused(rig.create(order(id, "ext4", 40)), Code::Internal, "record.json");
    rig.delete(id).unwrap();
    assert_eq!(rig.available().unwrap(), 63 * MIB);
}

fn a_snapshot_of_a_mounted_volume_is_restored_larger_beside_it(t: &Scope) {
    let rig = Rig::alone(t, &[]);
    // 129 MiB ends in a piece that ext4 cannot use.
    for (format, mib, larger) in [("ext4", 32, 129), ("xfs", 300, 600)] {
        let copy = format!("{format}-copy");
        rig.create(order(format, format, mib)).unwrap();
        refused(rig.publish(format, format, format, false), Code::FailedPrecondition, "not staged");
        rig.mount(format, format);
        // It is not synced, so only a freeze brings it to the image.
        rig.node.sh(&format!("echo before >/run/pod/{format}/entry"));
        rig.snapshot(format, format).unwrap();
        rig.node.sh(&format!("echo after >/run/pod/{format}/entry"));
        refused(rig.restore(format, order(&copy, "block", mib)), Code::InvalidArgument, "cannot be used as block");
        assert_eq!(rig.restore(format, order(&copy, "", larger)).unwrap().capacity_bytes, larger * MIB);
        rig.mount(&copy, "");
        assert_eq!(rig.node.sh(&format!("cd /run/pod; cat {copy}/entry {format}/entry")), "before\nafter");
        assert!(rig.usage(&copy).total > mib * MIB && rig.usage(format).total < mib * MIB);

        let reader = format!("{format}-reader");
        (0..2).for_each(|_| rig.publish(format, format, &reader, true).unwrap());
        assert!(rig.node.run(&format!("touch /run/pod/{reader}/new")).stderr.contains("Read-only"));
        refused(rig.publish(format, format, &reader, false), Code::AlreadyExists, "other access");
        refused(rig.delete(format), Code::FailedPrecondition, "in use");
    }
}

fn a_volume_grows_and_keeps_its_data(t: &Scope) {
    let rig = Rig::alone(t, &[]);
    for (format, mib) in [("ext4", 32), ("xfs", 300)] {
        rig.create(order(format, format, mib)).unwrap();
        rig.mount(format, format);
        rig.node.sh(&format!("echo sold >/run/pod/{format}/entry"));
        rig.unmount(format);
        rig.expand(format, 2 * mib).unwrap();
        rig.mount(format, format);
        rig.expand_on_node(format).unwrap();
        assert!(rig.usage(format).total > mib * MIB);
        assert_eq!(rig.node.read(&format!("/run/pod/{format}/entry")), "sold\n");
    }
    rig.expand("xfs", 900).unwrap();
    rig.expand_on_node("xfs").unwrap();
    assert!(rig.usage("xfs").total > 600 * MIB);

    rig.expand("ext4", 128).unwrap();
    if rig.node.sh("setpriv --dump --dump | grep Effective").contains("sys_resource") {
        rig.expand_on_node("ext4").unwrap();
        assert!(rig.usage("ext4").total > 64 * MIB);
    } else {
        refused(rig.expand_on_node("ext4"), Code::FailedPrecondition, "CAP_SYS_RESOURCE");
    }
    rig.expand("ext4", 16).unwrap();
    assert_eq!(rig.volumes(), [("ext4".into(), 128), ("xfs".into(), 900)]);
}

fn a_block_volume_outlives_the_driver_and_a_reader_cannot_write(t: &Scope) {
    let mut rig = Rig::alone(t, &[]);
    rig.create(order("raw", "block", 4)).unwrap();
    refused(rig.stage("raw", "ext4"), Code::FailedPrecondition, "cannot be used as ext4");
    rig.mount("raw", "block");
    rig.kill();
    rig.node.sh("test -b /run/pod/raw; printf sold | dd of=/run/pod/raw conv=fsync");
    rig.start();
    rig.mount("raw", "block");
    assert_eq!(rig.devices().len(), 1);
    rig.publish("raw", "block", "reader", true).unwrap();
    assert_eq!(rig.node.sh("head -c 4 /run/pod/reader"), "sold");
    assert_ne!(rig.node.run("printf lost | dd of=/run/pod/reader conv=fsync").code, Some(0));

    rig.expand("raw", 8).unwrap();
    rig.expand_on_node("raw").unwrap();
    assert_eq!(rig.node.sh("blockdev --getsize64 /run/pod/raw /run/pod/reader"), "8388608\n8388608");
    assert_eq!(rig.usage("raw").total, 8 * MIB);
    refused(rig.snapshot("moment", "raw"), Code::FailedPrecondition, "in use as a device");
    refused(rig.unstage("raw"), Code::FailedPrecondition, "still published");
    rig.unpublish("raw", "reader").unwrap();
    rig.unmount("raw");
    assert_eq!(rig.node.sh("ls /run/pod"), "");

    rig.snapshot("moment", "raw").unwrap();
    rig.delete("raw").unwrap();
    rig.restore("moment", order("again", "block", 8)).unwrap();
    rig.mount("again", "block");
    assert_eq!(rig.node.sh("head -c 4 /run/pod/again"), "sold");
    rig.unmount("again");
}

fn an_inline_volume_is_bounded_and_goes_with_its_pod(t: &Scope) {
    let rig = Rig::alone(t, &["--capacity=64Mi", "--inline-limit=32Mi"]);
    let publish = |key: &str, value: &str| {
        let context = [("csi.storage.k8s.io/ephemeral", "true"), (key, value)];
        rig.publish_with(NodePublishVolumeRequest {
            volume_id: "scratch".into(),
            target_path: "/run/pod/scratch".into(),
            volume_capability: capability(""),
            volume_context: context.map(|(key, value)| (key.into(), value.into())).into(),
            ..Default::default()
        })
    };
    refused(publish("size", "33Mi"), Code::OutOfRange, "an inline volume may have");
    refused(publish("size", "big"), Code::InvalidArgument, "not a quantity");
    refused(publish("sise", "20Mi"), Code::InvalidArgument, "sise");
    publish("size", "20Mi").unwrap();
    assert!(rig.node.run("head -c 21M /dev/zero >/run/pod/scratch/fill").stderr.contains("No space left"));
    publish("size", "20Mi").unwrap();
    // As at a boot whose first try fails.
    rig.node.sh("umount /run/pod/scratch; rmdir /run/pod/scratch; touch /run/pod/scratch");
    assert!(publish("size", "20Mi").is_err());
    rig.node.sh("rm /run/pod/scratch");
    publish("size", "20Mi").unwrap();
    assert!(rig.usage("scratch").used > 10 * MIB);
    let _bystander =
        rig.node.spawn("bystander", &["unshare", "--mount", "sh", "-c", "touch /run/copied; exec sleep 1d"]);
    until("a private copy of the mount", || rig.node.path("/run/copied").exists());
    assert_eq!((rig.volumes(), rig.available().unwrap()), (vec![], 44 * MIB));
    (0..2).for_each(|_| rig.unpublish("scratch", "scratch").unwrap());
    assert_eq!((rig.node.sh("ls /run/pod"), rig.available().unwrap()), (String::new(), 64 * MIB));
}

fn a_device_that_is_about_to_be_detached_is_not_staged_again(t: &Scope) {
    let rig = Rig::alone(t, &[]);
    let id = rig.create(order("raw", "block", 4)).unwrap().volume_id;
    rig.mount(&id, "block");
    let holder = std::fs::File::open(rig.node.path(&format!("/run/pod/{id}"))).unwrap();
    rig.node.sh(&format!("umount --lazy /run/pod/{id}"));
    rig.unpublish(&id, &id).and(rig.unstage(&id)).unwrap();
    refused(rig.stage(&id, "block"), Code::Aborted, "still has its device open");
    drop(holder);
    until("the volume to be staged", || rig.stage(&id, "block").is_ok());
}
