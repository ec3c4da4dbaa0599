//! Claims that a crash or a power cut catches between two calls. See `docs/internals/faults.md`.

use std::sync::Arc;

use holdfast_tests::doubles::{CsiDriver, Fault, Staging};
use holdfast_tests::image::sha256;
use holdfast_tests::prelude::*;

suite!(; holdfast_only:
    a_deleted_pod_keeps_its_object_and_its_log_until_its_volume_is_unpublished,
    a_volume_is_in_use_until_unstaged_though_the_agent_restarts_after_unpublish,
    the_volume_of_a_pod_deleted_during_a_power_cut_is_torn_down_once,
    a_claim_that_passes_to_a_new_pod_during_a_power_cut_is_staged_again_first,
    a_volume_that_mounts_itself_at_boot_still_goes_through_its_driver,
    a_dead_mount_at_a_restart_of_the_agent_holds_up_no_new_pod,
    after_an_offline_boot_a_volume_that_may_have_moved_waits_for_the_api_server,
    a_staged_volume_whose_records_were_emptied_is_still_taken_down,
    a_pod_goes_though_its_driver_knows_no_such_volume_or_never_published_it,
);

const STAGE: &str = "NodeStageVolume";
const PUBLISH: &str = "NodePublishVolume";
const UNPUBLISH: &str = "NodeUnpublishVolume";
const UNSTAGE: &str = "NodeUnstageVolume";

fn start_driver(t: &Scope, node: &Arc<Node>) -> CsiDriver {
    CsiDriver::start(node, &format!("{}.example", t.namespace()), Staging::Stages)
}

fn using(name: &str, volume: &Value) -> Value {
    let mounts = json!({"volumeMounts": [{"name": volume["name"], "mountPath": "/data"}]});
    pod(name, IDLE, mounts, json!({"volumes": [volume]}))
}

/// Cuts the power with every file on the disk, deletes a pod meanwhile, and boots with nothing started.
fn delete_in_the_dark(t: &Scope, node: &Node, pod: &Value) {
    node.sh("sync -f /var");
    node.cut_power();
    t.api().delete(&format!("{}?gracePeriodSeconds=0", path_of(pod)));
    node.power_on();
}

fn a_deleted_pod_keeps_its_object_and_its_log_until_its_volume_is_unpublished(t: &Scope) {
    let node = t.boot(t.spec());
    let driver = start_driver(t, &node);
    driver.declare(t, json!({}));
    let _registrar = driver.register();
    let kept = json!({"metadata": {"finalizers": ["example.com/audit"]}});
    let pod = t.start(&node, merge(using("user", &driver.claim(t, "disk", json!({}))), kept));
    driver.script.inject(UNPUBLISH, Fault::Fail);
    t.api().delete(&path_of(&pod));
    driver.script.await_call(UNPUBLISH, 2);
    let is_let_go = |pod: &Value| pod["metadata"]["deletionGracePeriodSeconds"] == 0;
    throughout(2, "the pod and its container stay", || {
        !is_let_go(&t.current(&pod)) && node.containers(&pod).len() == 1
    });

    driver.script.heal(UNPUBLISH);
    let last = t.await_that(&pod, "let go by its node", is_let_go);
    assert!(main_status(&last)["state"]["terminated"].is_object() && last["status"]["phase"] != "Running", "{last:#}");
    node.await_no_remains(&pod);
    throughout(2, "its last status stands", || t.current(&pod)["status"] == last["status"]);
    assert_eq!(main_status(&last)["user"], main_status(&pod)["user"], "a removed container keeps its user");
    t.patch(&pod, json!({"metadata": {"finalizers": null}}));
}

fn a_volume_is_in_use_until_unstaged_though_the_agent_restarts_after_unpublish(t: &Scope) {
    let node = t.boot(t.spec());
    let driver = start_driver(t, &node);
    driver.declare(t, json!({"attachRequired": true}));
    let _registrar = driver.register();
    let pod = t.assign(&node, using("user", &driver.claim(t, "disk", json!({}))));
    let name = sha256(format!("disk{}{}", driver.name, node.name).as_bytes()).replace("sha256:", "csi-");
    let attachment = json!({"apiVersion": "storage.k8s.io/v1", "kind": "VolumeAttachment", "metadata": {"name": name}});
    t.await_that(&attachment, "made by the controller", Value::is_object);
    t.api().patch(&format!("{}/status", path_of(&attachment)), &json!({"status": {"attached": true}}));
    t.await_ready(&pod);

    driver.script.inject(UNSTAGE, Fault::Fail);
    t.delete(&pod);
    driver.script.await_call(UNSTAGE, 1);
    node.kill_agent();
    let tried = driver.script.calls(UNSTAGE).len();
    node.start_agent();
    driver.script.await_call(UNSTAGE, tried + 2);
    let unique = json!(format!("kubernetes.io/csi/{}^disk", driver.name));
    let is_in_use = || items(&t.node_object(&node)["status"]["volumesInUse"]).contains(&unique);
    throughout(3, "the volume is in use and attached", || is_in_use() && t.current(&attachment).is_object());

    driver.script.heal(UNSTAGE);
    t.await_that(&attachment, "removed by the controller", Value::is_null);
    assert!(!is_in_use() && node.mounts(&driver.name).is_empty());
}

fn the_volume_of_a_pod_deleted_during_a_power_cut_is_torn_down_once(t: &Scope) {
    let node = t.boot(t.spec());
    let driver = start_driver(t, &node);
    driver.declare(t, json!({}));
    let registrar = driver.register();
    let pod = t.start(&node, using("user", &driver.claim(t, "ledger", json!({}))));
    node.exec(&pod, "echo sold >/data/entry");
    drop((registrar, driver));
    delete_in_the_dark(t, &node, &pod);

    let logged = node.agent_log().lines().count();
    node.start_runtime();
    node.start_agent();
    until("its sandbox to go", || node.sandboxes(&pod).is_empty());
    throughout(3, "its folder waits for the driver", || node.remains(&pod).contains(&"folder"));
    let driver = start_driver(t, &node);
    let _registrar = driver.register();
    node.await_no_remains(&pod);
    driver.script.await_call(UNSTAGE, 1);
    throughout(3, "each call is made once", || {
        driver.script.order(&[STAGE, PUBLISH, UNPUBLISH, UNSTAGE]) == [UNPUBLISH, UNSTAGE]
    });
    assert_eq!(node.read(&format!("{}/entry", driver.data("ledger"))), "sold\n");
    let log = node.agent_log();
    let lines: Vec<&str> = log.lines().skip(logged).filter(|line| line.contains("ledger")).collect();
    assert!(lines.len() <= 4, "{lines:#?}");
}

fn a_claim_that_passes_to_a_new_pod_during_a_power_cut_is_staged_again_first(t: &Scope) {
    let node = t.boot(t.spec());
    let driver = start_driver(t, &node);
    driver.declare(t, json!({}));
    let registrar = driver.register();
    let volume = driver.claim(t, "ledger", json!({}));
    let old = t.start(&node, using("old", &volume));
    node.exec(&old, "echo sold >/data/entry");
    drop((registrar, driver));
    delete_in_the_dark(t, &node, &old);
    let new = t.assign(&node, using("new", &volume));

    let driver = start_driver(t, &node);
    driver.script.inject(STAGE, Fault::Hang);
    driver.script.inject(PUBLISH, Fault::Hang);
    let _registrar = driver.register();
    node.start_runtime();
    node.start_agent();
    driver.script.await_call(STAGE, 1);
    throughout(3, "nothing is published", || {
        driver.script.calls(PUBLISH).is_empty() && node.containers(&new).is_empty()
    });
    driver.script.heal(STAGE);
    driver.script.await_call(PUBLISH, 1);
    throughout(2, "nothing starts", || node.containers(&new).is_empty());
    driver.script.heal(PUBLISH);
    t.await_ready(&new);
    node.await_no_remains(&old);
    assert_eq!(node.exec(&new, "cat /data/entry"), "sold");
}

fn a_volume_that_mounts_itself_at_boot_still_goes_through_its_driver(t: &Scope) {
    let node = t.boot(t.spec());
    let driver = start_driver(t, &node);
    driver.declare(t, json!({}));
    let registrar = driver.register();
    let [kept, dropped] =
        ["kept", "dropped"].map(|name| t.start(&node, using(name, &driver.claim(t, name, json!({})))));
    for pod in [&kept, &dropped] {
        node.exec(pod, "echo sold >/data/entry");
    }
    let published = driver.script.calls(PUBLISH);
    drop((registrar, driver));
    delete_in_the_dark(t, &node, &dropped);

    let driver = start_driver(t, &node);
    for call in &published {
        let data = driver.data(text(&call["volume"]));
        let staging = text(&call["staging"]);
        let target = text(&call["target"]);
        node.sh(&format!(
            "for point in {staging} {target}; do mountpoint -q $point || mount --bind {data} $point; done"
        ));
    }
    driver.script.inject(PUBLISH, Fault::Hang);
    let _registrar = driver.register();
    node.start_runtime();
    node.start_agent();
    driver.script.await_call(PUBLISH, 1);
    throughout(3, "a mount alone starts nothing", || node.running(&kept).is_none());
    driver.script.heal(PUBLISH);
    assert_eq!(node.exec(&kept, "cat /data/entry"), "sold");

    node.await_no_remains(&dropped);
    until("the dropped volume's mounts to go", || node.mounts(&format!("{}/dropped", driver.name)).is_empty());
    for (method, volume) in [(STAGE, "kept"), (PUBLISH, "kept"), (UNPUBLISH, "dropped"), (UNSTAGE, "dropped")] {
        assert!(driver.script.calls(method).iter().any(|call| call["volume"] == volume), "no {method} of {volume}");
    }
    assert_eq!(node.read(&format!("{}/entry", driver.data("dropped"))), "sold\n");
}

fn a_dead_mount_at_a_restart_of_the_agent_holds_up_no_new_pod(t: &Scope) {
    let node = t.boot(t.spec());
    let driver = start_driver(t, &node);
    driver.declare(t, json!({}));
    let _registrar = driver.register();
    let stranded = t.start(&node, using("stranded", &driver.claim(t, "remote", json!({}))));
    let container = node.await_running(&stranded);
    node.kill_agent();
    // A FUSE server that never answers, on top of the published volume.
    let script = format!(
        "exec 3<>/dev/fuse; mount -ic -t fuse -o fd=3,rootmode=40000,user_id=0,group_id=0 mute {}; exec sleep 1d",
        text(&driver.script.await_call(PUBLISH, 1)["target"])
    );
    let _server = node.spawn("mute", &["sh", "-ec", &script]);
    until("the dead mount", || !node.mounts(" mute ").is_empty());

    node.start_agent();
    let late = t.start(&node, using("late", &driver.claim(t, "sound", json!({}))));
    node.exec(&late, "echo sold >/data/entry");
    assert_eq!(node.running(&stranded), Some(container));
}

fn volumes_called(driver: &CsiDriver, method: &str) -> Vec<String> {
    let names = driver.script.calls(method).into_iter().map(|call| text(&call["volume"]).to_owned());
    Vec::from_iter(std::collections::BTreeSet::from_iter(names))
}

fn after_an_offline_boot_a_volume_that_may_have_moved_waits_for_the_api_server(t: &Scope) {
    let node = t.boot(t.spec().config(json!({"syncFrequency": "1s"})));
    let driver = start_driver(t, &node);
    driver.declare(t, json!({}));
    let registrar = driver.register();
    let [moved, stayed, safe @ ..] = [
        ("moved", json!({})),
        ("stayed", json!({})),
        ("by-id", pinned_to(&format!("id-of-{}", node.name))),
        ("marked", json!({})),
        ("shared", json!({"accessModes": ["ReadWriteMany"]})),
    ]
    .map(|(name, spec)| t.assign(&node, using(name, &driver.claim(t, name, spec))))
    .map(|pod| t.await_ready(&pod));
    t.api().patch(&format!("/api/v1/persistentvolumes/{}-marked", t.namespace()), &offline_mark());
    let named = format!("may have moved: {0}/moved (moved), {0}/stayed (stayed)", t.namespace());
    until("doctor to name the pods that would wait", || {
        items(&node.cli_json("doctor")["checks"]).iter().any(|it| text(&it["finding"]).ends_with(&named))
    });
    until("the mark to be stored", || {
        node.run("grep -rq mount-offline /var/lib/kubelet/holdfast/store").code == Some(0)
    });

    drop((registrar, driver));
    node.set_uplink(false);
    delete_in_the_dark(t, &node, &moved);
    let driver = start_driver(t, &node);
    let _registrar = driver.register();
    node.start_runtime();
    node.start_agent();
    safe.iter().for_each(|pod| drop(node.await_running(pod)));
    let finding = &node.cli_json("why moved")["findings"][0];
    assert_eq!(finding["cause"], "VolumeMayHaveMoved");
    assert!(text(&finding["advice"]).contains("holdfast.local/mount-offline"), "{finding}");
    assert_eq!(volumes_called(&driver, STAGE), ["by-id", "marked", "shared"]);

    node.set_uplink(true);
    node.await_running(&stayed);
    node.await_no_remains(&moved);
    assert_eq!(volumes_called(&driver, STAGE), ["by-id", "marked", "shared", "stayed"]);
}

fn a_staged_volume_whose_records_were_emptied_is_still_taken_down(t: &Scope) {
    let node = t.boot(t.spec());
    let driver = start_driver(t, &node);
    driver.declare(t, json!({}));
    let _registrar = driver.register();
    let [kept, known, unknown] =
        ["kept", "known", "unknown"].map(|name| t.start(&node, using(name, &driver.claim(t, name, json!({})))));
    node.exec(&unknown, "echo sold >/data/entry");
    node.kill_agent();
    node.sh("cd /var/lib/kubelet; find pods plugins -name vol_data.json | xargs truncate --size 0
        rm $(grep -l '\"volumeHandle\":\"unknown\"' holdfast/store/v1/objects/*)");
    for pod in [&known, &unknown] {
        t.api().delete(&format!("{}?gracePeriodSeconds=0", path_of(pod)));
    }
    node.start_agent();
    until("only the wanted volume to be mounted", || {
        let mounts = node.mounts(&driver.name);
        mounts.len() == 2 && mounts.iter().all(|it| it.contains("/kept "))
    });
    assert_eq!([UNPUBLISH, UNSTAGE].map(|method| volumes_called(&driver, method)), [["known"]; 2]);
    assert_eq!(node.read(&format!("{}/entry", driver.data("unknown"))), "sold\n");
    t.delete(&kept);
    until("every mount to go", || node.mounts(&driver.name).is_empty());
}

fn a_pod_goes_though_its_driver_knows_no_such_volume_or_never_published_it(t: &Scope) {
    let node = t.node();
    let driver = start_driver(t, &node);
    driver.declare(t, json!({}));
    let _registrar = driver.register();
    let mounted = t.start(&node, using("mounted", &driver.claim(t, "gone", json!({}))));
    node.exec(&mounted, "echo sold >/data/entry");
    [PUBLISH, UNPUBLISH].into_iter().for_each(|method| driver.script.inject(method, Fault::Fail));
    let refused = t.assign(&node, using("refused", &driver.claim(t, "bad", json!({}))));
    t.await_complaint(&refused, &["failing on request"]);
    t.delete(&refused);

    [UNPUBLISH, UNSTAGE].into_iter().for_each(|method| driver.script.inject(method, Fault::Deny));
    t.delete(&mounted);
    until("every mount to go", || node.mounts(&driver.name).is_empty());
    assert_eq!(node.read(&format!("{}/entry", driver.data("gone"))), "sold\n");
}
