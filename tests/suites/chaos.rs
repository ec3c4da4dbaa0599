//! A few short seeds of `hack/chaos`, and proof that its checks can fail.

use std::time::Duration;

use holdfast_tests::chaos::script::{self, Change, Fault, PARTS, Round, Size};
use holdfast_tests::chaos::shop::{MARKS, Role};
use holdfast_tests::chaos::{Site, play, settle, without_syncs};
use holdfast_tests::prelude::*;
use holdfast_tests::shell::PATIENCE;

suite!(; holdfast_only:
    a_seed_on_containerd_1_6_is_clean,
    a_seed_on_containerd_1_7_is_clean,
    a_seed_on_containerd_2_is_clean,
    an_agent_that_never_syncs_is_caught,
    each_kind_of_planted_leak_or_loss_is_named,
);

fn assert_clean(t: &Scope, seed: u64) {
    let size = Size { cuts: 2, kills: 5 };
    let spec = NodeSpec { runtime: script::runtime(seed), ..t.spec() };
    let outcome = play(t, spec, &script::rounds(seed, size), PATIENCE);
    assert_eq!((outcome.violations, outcome.done), (vec![], size));
}

fn a_seed_on_containerd_1_6_is_clean(t: &Scope) {
    assert_clean(t, 0);
}

fn a_seed_on_containerd_1_7_is_clean(t: &Scope) {
    assert_clean(t, 1);
}

fn a_seed_on_containerd_2_is_clean(t: &Scope) {
    assert_clean(t, 2);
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
    let found = play(t, without_syncs(t.spec()), &rounds, Duration::from_secs(45)).violations;
    assert!(found.iter().any(|it| it.starts_with("pod not back") && it.contains("offline")), "{found:?}");
}

fn each_kind_of_planted_leak_or_loss_is_named(t: &Scope) {
    let mut site = Site::open(t, t.spec());
    assert_eq!(settle(&mut site, PATIENCE), [""; 0]);
    site.change(Change::Write(Role::Ledger));
    // The agent would put some of these right.
    site.node.kill_agent();
    let (ledger, job) = (site.ledger.clone(), site.shop.wanted[&Role::Job].name.clone());
    let (folder, lease) = ("/var/lib/kubelet/pods/stray", "/var/lib/cni/networks/pods/10.0.0.1");
    let devices = "/var/lib/kubelet/device-plugins/kubelet_internal_checkpoint";
    let rule = "PREROUTING -p tcp --dport 8003 -j DNAT --to-destination 10.0.0.1:80";
    for (kind, plant, mend) in [
        ("synced data lost", format!("mv {ledger} {ledger}~"), format!("mv {ledger}~ {ledger}")),
        ("duplicate", format!("touch {MARKS}/any.twice"), format!("rm {MARKS}/any.twice")),
        ("finished pod ran", format!("printf + >>{MARKS}/{job}.runs"), format!("truncate -s -1 {MARKS}/{job}.runs")),
        ("missing mount", format!("mount --mkdir -t tmpfs x {folder}"), format!("umount {folder}; rmdir {folder}")),
        ("missing address", format!("touch {lease}"), format!("rm {lease}")),
        ("missing link", "ip link add stray master pods0 type veth".into(), "ip link delete stray".into()),
        ("missing rule", format!("iptables -t nat -A {rule}"), format!("iptables -t nat -D {rule}")),
        ("missing device", format!("sed -i~ 's/PodUID\":\"/&x/' {devices}"), format!("mv {devices}~ {devices}")),
    ] {
        site.node.sh(&plant);
        until(kind, || site.violations().iter().any(|it| it.contains(kind)));
        site.node.sh(&mend);
        assert_eq!(settle(&mut site, PATIENCE), [""; 0]);
    }
    // A second run of a container really leaves that mark.
    let till = &site.shop.wanted[&Role::Till].name;
    let pod = json!({"metadata": {"name": till, "namespace": t.namespace()}});
    let script = Role::Till.manifest(till)["spec"]["containers"][0]["command"][2].clone();
    until("the mark", || {
        site.node.try_exec(&pod, &format!("set +e; {}", text(&script).lines().next().unwrap()));
        site.node.path(&format!("{MARKS}/{till}.twice")).exists()
    });
}
