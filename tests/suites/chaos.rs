//! A few short seeds of `hack/chaos`, and proof that its checks can fail.

use std::time::Duration;

use holdfast_tests::chaos::script::{self, Change, Fault, Kit, PARTS, Round, Size};
use holdfast_tests::chaos::shop::{MARKS, Role};
use holdfast_tests::chaos::{IMAGE, Site, play, settle, without_syncs};
use holdfast_tests::prelude::*;
use holdfast_tests::shell::PATIENCE;

suite!(; holdfast_only:
    a_seed_on_containerd_1_6_is_clean,
    a_seed_on_containerd_1_7_is_clean,
    a_seed_on_containerd_2_is_clean,
    a_seed_on_the_bundled_network_driver_and_shim_is_clean,
    an_agent_that_never_syncs_is_caught,
    each_kind_of_planted_leak_or_loss_is_named,
    they_are_named_on_the_bundled_network_and_driver_too,
);

const SHORT: Size = Size { cuts: 2, kills: 4, disk_faults: 2 };

fn assert_clean(t: &Scope, seed: u64, kit: Kit) {
    let shim = if kit == Kit::Bundled { script::shim(seed) } else { Shim::Stock };
    let spec = NodeSpec { runtime: script::runtime(seed), shim, ..t.spec() };
    let outcome = play(t, spec, kit, &script::rounds(seed, SHORT), PATIENCE);
    assert_eq!((outcome.violations, outcome.done), (vec![], SHORT));
}

fn a_seed_on_containerd_1_6_is_clean(t: &Scope) {
    assert_clean(t, 0, Kit::Foreign);
}

fn a_seed_on_containerd_1_7_is_clean(t: &Scope) {
    assert_clean(t, 1, Kit::Foreign);
}

fn a_seed_on_containerd_2_is_clean(t: &Scope) {
    assert_clean(t, 2, Kit::Foreign);
}

fn a_seed_on_the_bundled_network_driver_and_shim_is_clean(t: &Scope) {
    let kills = [Fault::Kill(script::Part::CsiDriver), Fault::KillCniPlugin, Fault::KillShim];
    let has_all =
        |seed: &u64| kills.iter().all(|kill| script::rounds(*seed, SHORT).iter().any(|it| it.fault.1 == *kill));
    assert_clean(t, (0..).filter(|it| script::runtime(*it) != Runtime::System).find(has_all).unwrap(), Kit::Bundled);
}

fn an_agent_that_never_syncs_is_caught(t: &Scope) {
    let round = |change, fault| Round {
        changes: vec![(Duration::ZERO, change)],
        fault: (Duration::ZERO, fault),
        comeback: PARTS.map(|part| (Duration::ZERO, part)).into(),
    };
    // The kernel writes all back within half a minute, and whenever a container ends, so one cut may come too late.
    let online =
        [Change::Delete, Change::Replace].map(|it| round(it(Role::Ledger), Fault::Kill(script::Part::CsiDriver)));
    let rounds = vec![[&online[..], &[round(Change::Uplink(false), Fault::PowerCut)]].concat(); 6].concat();
    let found = play(t, without_syncs(t.spec()), Kit::Foreign, &rounds, Duration::from_secs(45)).violations;
    assert!(found.iter().any(|it| it.starts_with("pod not back") && it.contains("offline")), "{found:?}");
}

/// A kind of violation, a script that causes it, and one that puts it right.
type Plant = (&'static str, String, String);

/// Opens a site, and sees that each of these plants is named, beside those that suit any kit.
fn assert_named(t: &Scope, kit: Kit, own: Vec<Plant>) -> Site<'_> {
    let mut site = Site::open(t, t.spec(), kit);
    assert_eq!(settle(&mut site, PATIENCE), [""; 0]);
    site.change(Change::Write(Role::Ledger));
    let ledger = site.ledger();
    let job = site.shop.wanted[&Role::Job].name.clone();
    let folder = "/var/lib/kubelet/pods/stray";
    let lease = format!("{}/10.0.0.1", kit.leases());
    let bridge = kit.bridge();
    let devices = "/var/lib/kubelet/device-plugins/kubelet_internal_checkpoint";
    let any = [
        ("synced data lost", format!("mv {ledger} {ledger}~"), format!("mv {ledger}~ {ledger}")),
        ("duplicate", format!("touch {MARKS}/any.twice"), format!("rm {MARKS}/any.twice")),
        ("finished pod ran", format!("printf + >>{MARKS}/{job}.runs"), format!("truncate -s -1 {MARKS}/{job}.runs")),
        ("missing mount", format!("mount --mkdir -t tmpfs x {folder}"), format!("umount {folder}; rmdir {folder}")),
        ("missing address", format!("touch {lease}"), format!("rm {lease}")),
        ("missing link", format!("ip link add stray master {bridge} type veth"), "ip link delete stray".into()),
        ("missing device", format!("sed -i~ 's/PodUID\":\"/&x/' {devices}"), format!("mv {devices}~ {devices}")),
    ];
    for (kind, plant, mend) in any.into_iter().chain(own) {
        // It would put some of these right, and must be back before the cluster misses it.
        site.node.kill_agent();
        site.node.sh(&plant);
        until(kind, || site.violations().iter().any(|it| it.contains(kind)));
        site.node.sh(&mend);
        site.node.start_agent();
        assert_eq!(settle(&mut site, PATIENCE), [""; 0]);
    }
    site
}

fn they_are_named_on_the_bundled_network_and_driver_too(t: &Scope) {
    let rule = |kind, rule: &str| {
        let chain = "ip holdfast_cni stray";
        let mend = format!("nft flush chain {chain}; nft delete chain {chain}");
        (kind, format!("nft add chain {chain}; nft add rule {chain} {rule}"), mend)
    };
    // A loop device is the host's, so it is tied to a mount that ends with the node.
    let attach = format!(
        "mount --mkdir -o ro,noload $(losetup --find --show --read-only {IMAGE} | tee /run/loop) /run/stray
                          losetup --detach $(cat /run/loop)"
    );
    let plants = vec![
        rule("missing rule", "tcp dport 8003 dnat to 10.0.0.1:80"),
        rule("missing masquerade", "ip saddr 10.0.0.1 masquerade"),
        ("missing queue", "ip link add bwpstray type ifb".into(), "ip link delete bwpstray".into()),
        ("missing loop device", attach, "umount /run/stray".into()),
        // With no agent, no name is answered.
        ("Service not answering", ":".into(), ":".into()),
        (
            "policy breached",
            "echo 0 >/proc/sys/net/bridge/bridge-nf-call-iptables".into(),
            format!("echo 1 >/proc/sys/net/bridge/bridge-nf-call-iptables; sleep 1; rm {MARKS}/breached"),
        ),
    ];
    let mut site = assert_named(t, Kit::Bundled, plants);

    // With no pod on the claim, its lines are read from the image.
    [Role::Ledger, Role::Camera].into_iter().for_each(|role| site.change(Change::Delete(role)));
    assert_eq!(settle(&mut site, PATIENCE), [""; 0]);
    site.node.sh(&format!("debugfs -w -R 'rm record' {IMAGE}"));
    until("the loss", || site.violations().iter().any(|it| it.contains("synced data lost")));
}

fn each_kind_of_planted_leak_or_loss_is_named(t: &Scope) {
    let rule = "PREROUTING -p tcp --dport 8003 -j DNAT --to-destination 10.0.0.1:80";
    let plant = ("missing rule", format!("iptables -t nat -A {rule}"), format!("iptables -t nat -D {rule}"));
    let site = assert_named(t, Kit::Foreign, vec![plant]);
    // A second run of a container really leaves that mark.
    let till = &site.shop.wanted[&Role::Till].name;
    let pod = json!({"metadata": {"name": till, "namespace": t.namespace()}});
    let script = Role::Till.manifest(till)["spec"]["containers"][0]["command"][2].clone();
    until("the mark", || {
        site.node.try_exec(&pod, &format!("set +e; {}", text(&script).lines().next().unwrap()));
        site.node.path(&format!("{MARKS}/{till}.twice")).exists()
    });
}
