//! `hold` and `release`.

use holdfast_tests::prelude::*;

use super::{assert_refused, await_agent, content, done, till};
use crate::clocks::{YEAR, shift, shiftable};
use crate::offline::{black_out, boot_offline};

suite!(; holdfast_only:
    the_clusters_changes_wait_across_a_reboot_until_the_release,
    a_hold_ends_by_itself_and_no_step_of_the_clock_moves_its_end,
    a_critical_pod_takes_no_held_pods_room,
);

fn await_condition(t: &Scope, node: &Node, status: &str) {
    t.await_node(node, "the hold's condition", |it| condition(it, "ChangesHeld")["status"] == status);
}

fn await_deferred(node: &Node, count: usize) {
    until("the changes to be heard of", || items(&node.cli_json("hold")["deferred"]).len() == count);
}

fn the_clusters_changes_wait_across_a_reboot_until_the_release(t: &Scope) {
    let node = t.boot(t.spec());
    let second = "registry.test/held:2";
    node.import(&Image::with_file(second, "edition", "second").archive());
    node.sh("sync -f /var");
    let prices = t.create(config_map("prices", json!({"tea": "2"})));
    let login = t.create(secret("login", json!({"word": "beaver"})));
    let [edited, deleted, forced] =
        [till(IDLE, json!({})), idle_pod("deleted"), idle_pod("forced")].map(|it| t.start(&node, it));
    let stuck = t.assign(&node, pod("stuck", IDLE, json!({"image": "registry.test/absent:1"}), json!({})));
    t.await_that(&stuck, "stuck", |pod| waiting(pod, "reason").contains("Image"));
    assert!(condition(&t.node_object(&node), "ChangesHeld").is_null());
    assert_refused(&node, "hold 721h", 1, "from 1s to 720h");
    assert_refused(&node, "hold soon", 2, "not a duration");
    assert!(done(&node, "hold 1h --reason 'on the road'").starts_with("Holding changes to 3 running pods for another"));
    await_condition(t, &node, "True");
    let path = r#"'{.status.conditions[?(@.type=="ChangesHeld")].message}'"#;
    assert!(
        sh(&format!("{} get node {} -o jsonpath={path}", t.cluster().kubectl(), node.name)).ends_with("Z: on the road")
    );

    // A pod that has not started takes its changes, and is held once it runs.
    let edit = |pod: &Value, name| {
        sh(&format!(
            "{} -n {} set image pod/{} main={name}",
            t.cluster().kubectl(),
            t.namespace(),
            pod["metadata"]["name"]
        ))
    };
    edit(&stuck, BUSYBOX);
    until("a fourth held pod", || items(&node.cli_json("hold")["pods"]).len() == 4);
    edit(&edited, second);
    t.patch(&prices, json!({"data": {"tea": "3"}}));
    t.patch(&login, json!({"stringData": {"word": "otter"}}));
    t.api().delete(&path_of(&deleted));
    t.api().delete(&format!("{}?gracePeriodSeconds=0", path_of(&forced)));
    let successor = t.assign(&node, idle_pod("forced"));
    let is_successor = || {
        node.sandboxes(&successor).iter().any(|it| it.metadata.as_ref().unwrap().uid == successor["metadata"]["uid"])
    };
    let assert_held = || {
        let running = || [&edited, &deleted, &forced].map(|it| node.running(it));
        let before = [&edited, &deleted, &forced].map(|it| Some(node.await_running(it)));
        throughout(2, "nothing changes", || running() == before && !is_successor());
        assert_eq!(
            (content(&node, &edited), node.try_exec(&edited, "cat /edition").code),
            ("2 beaver".into(), Some(1))
        );
    };
    await_deferred(&node, 6);
    assert_held();
    boot_offline(&node);
    assert_held();
    node.set_uplink(true);
    await_deferred(&node, 6);
    assert_held();

    assert!(done(&node, "release").contains("the start of its successor"));
    t.await_that(&edited, "updated", |pod| main_status(pod)["image"] == second && is_ready(pod));
    until("the new content", || content(&node, &edited) == "3 otter");
    until("the deletion", || t.current(&deleted).is_null());
    t.await_ready(&successor);
    until("its predecessor to go", || {
        node.sandboxes(&forced).iter().all(|it| it.metadata.as_ref().unwrap().uid != forced["metadata"]["uid"])
    });
    await_condition(t, &node, "False");
    assert_eq!(done(&node, "release"), "There is no hold.");
}

fn a_hold_ends_by_itself_and_no_step_of_the_clock_moves_its_end(t: &Scope) {
    let node = t.prepare(shiftable(t));
    shift(&node, 0);
    node.start_agent();
    let pod = t.start(&node, idle_pod("till"));
    node.set_uplink(false);
    done(&node, "hold 1h");
    let assert_left = || assert!((3000..=3600).contains(&node.cli_json("hold")["secondsLeft"].as_u64().unwrap()));
    black_out(&node);
    shift(&node, YEAR);
    node.start_runtime();
    node.start_agent();
    await_agent(&node);
    for step in [YEAR, -YEAR, 0] {
        assert_left();
        shift(&node, step);
    }
    node.set_uplink(true);
    t.api().delete(&path_of(&pod));
    await_deferred(&node, 1);
    assert_left();
    node.await_running(&pod);
    done(&node, "hold 2s");
    shift(&node, -YEAR);
    until("the deletion", || t.current(&pod).is_null());
    await_condition(t, &node, "False");
}

fn a_critical_pod_takes_no_held_pods_room(t: &Scope) {
    let node = t.boot(t.spec().config(json!({"maxPods": 1})));
    let till = t.start(&node, idle_pod("till"));
    done(&node, "hold 1h");
    let critical =
        t.assign(&node, pod("critical", IDLE, json!({}), json!({"priorityClassName": "system-node-critical"})));
    t.await_complaint(&critical, &["waiting for the hold"]);
    throughout(1, "it runs on", || node.running(&till).is_some());
    done(&node, "release");
    t.await_ready(&critical);
    t.await_phase(&till, "Failed");
}
