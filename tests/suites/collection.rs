//! Image collection and log rotation.

use holdfast_tests::prelude::*;

use crate::eviction::watchful;
use crate::stats::{scrape, sum};

suite!(
    logs_are_rotated_compressed_and_bounded_and_no_line_is_lost;
    holdfast_only:
    with_no_uplink_a_full_disk_loses_only_images_that_nobody_wants_and_none_before_the_pods_are_known,
    an_image_goes_when_it_has_been_unused_for_the_maximum_age,
    an_idle_node_writes_nothing_and_asks_the_runtime_for_no_figures,
);

fn image(name: &str) -> (String, Image) {
    let name = format!("registry.test/{name}");
    (name.clone(), Image::new(&name, json!({"Labels": {"name": name}})))
}

fn using(image: &str) -> Value {
    pod(&image.replace(['.', '/', ':'], "-"), IDLE, json!({"image": image}), json!({}))
}

/// Runs a pod from an image that is pulled for it.
fn run_pulled(t: &Scope, node: &Node, name: &str) -> Value {
    let (name, image) = image(name);
    image.push();
    t.start(node, using(&name))
}

fn tags(node: &Node) -> Vec<String> {
    let all = node.sh("ctr -n k8s.io images list --quiet");
    all.lines()
        .filter(|it| !it.contains('@'))
        .filter_map(|it| it.strip_prefix("registry.test/"))
        .map(String::from)
        .collect()
}

fn with_no_uplink_a_full_disk_loses_only_images_that_nobody_wants_and_none_before_the_pods_are_known(t: &Scope) {
    let node = t.boot(watchful(t));
    node.import(&image("preloaded:1").1.archive());
    for name in ["till:2", "till:1", "retired:1", "awaited:1", "pinned:1"] {
        t.delete(&run_pulled(t, &node, name));
    }
    run_pulled(t, &node, "till:3");
    node.sh("ctr -n k8s.io images label registry.test/pinned:1 io.cri-containerd.pinned=pinned");
    let stuck = json!({"spec": {"initContainers": [container("forever", IDLE, json!({}))]}});
    let stuck = t.assign(&node, merge(using("registry.test/awaited:1"), stuck));
    until("its first container", || !node.containers(&stuck).is_empty());
    let statuses = || node.sh("ls /var/lib/kubelet/holdfast/store/v1/statuses").lines().count();
    until("the store to have just these pods", || statuses() == 2);

    node.kill_agent();
    node.kill_runtime();
    node.start_runtime();
    let before = tags(&node);
    let full = json!({"imageGCHighThresholdPercent": 1, "imageGCLowThresholdPercent": 0});
    node.configure(|spec| *spec = spec.clone().config(full));
    node.set_uplink(false);
    let record = node.sh("grep -l awaited /var/lib/kubelet/holdfast/store/v1/pods/*");
    node.sh(&format!("mv {record} /var/record"));
    node.start_agent();
    until("the collection to hold back", || !node.logged("not every source of pods has been read").is_empty());
    assert_eq!(tags(&node), before);

    node.kill_agent();
    node.sh(&format!("mv /var/record {record}"));
    node.start_agent();
    until("the collection to end", || !node.logged("each image that is left").is_empty());
    let gone: Vec<&String> = before.iter().filter(|it| !tags(&node).contains(it)).collect();
    // The containerd 1.6 of Debian 12 is older than pins, and reports none.
    let has_pins = Runtime::chosen() != Runtime::System;
    let gone: Vec<&String> = gone.into_iter().filter(|it| has_pins || *it != "pinned:1").collect();
    assert_eq!(gone, ["retired:1", "till:2"]);
}

fn an_image_goes_when_it_has_been_unused_for_the_maximum_age(t: &Scope) {
    let node = t.boot(t.spec().config(json!({"imageMinimumGCAge": "1s", "imageMaximumGCAge": "2s"})));
    let pod = run_pulled(t, &node, "brief:1");
    throughout(4, "the image to stay", || tags(&node).contains(&"brief:1".into()));
    t.delete(&pod);
    until("the image to go", || tags(&node) == ["busybox:1", "pause:1"]);
    t.await_node(&node, "no such image", |it| !it["status"]["images"].to_string().contains("brief"));
}

fn logs_are_rotated_compressed_and_bounded_and_no_line_is_lost(t: &Scope) {
    let settings =
        json!({"containerLogMaxSize": "4Ki", "containerLogMaxFiles": 3, "containerLogMonitorInterval": "3s"});
    let node = t.boot(t.spec().config(settings));
    let script = format!("i=0; until [ -e /hush ]; do seq $((i + 1)) $((i += 40)); sleep 0.2; done; echo end; {IDLE}");
    let pod = t.start(&node, pod("talker", &script, json!({}), json!({})));
    let folder = format!("/var/log/pods/{}_talker_{}/main", t.namespace(), text(&pod["metadata"]["uid"]));
    let lines = || {
        let all = node.run(&format!("cd {folder}; zcat -f 0.log.* 0.log | cut -d ' ' -f 4")).stdout;
        all.lines().map(String::from).collect::<Vec<_>>()
    };
    until("the first lines to go", || {
        node.sh(&format!("ls {folder}")).contains(".gz") && lines().first().is_some_and(|it| it != "1")
    });
    node.exec(&pod, ": >/hush");
    let shape = ["0.log", "0.log.00000000-000000.gz", "0.log.00000000-000000"];
    let lines = find("the logs to rest", || {
        let listing =
            || node.sh(&format!("cd {folder}; find . -name 0.log -size -4096c | cut -c 3-; ls 0.log.* | tr 1-9 0"));
        let before = listing();
        let lines = lines();
        (before.lines().eq(shape) && listing() == before && lines.last()? == "end").then_some(lines)
    });
    let numbers: Vec<u32> = lines.iter().filter_map(|it| it.parse().ok()).collect();
    assert!(numbers.len() > 100 && numbers.windows(2).all(|pair| pair[1] == pair[0] + 1), "{numbers:?}");

    // As after a crash between the renaming and the call to the runtime.
    node.sh(&format!("rm {folder}/0.log"));
    until("a new log", || node.path(&format!("{folder}/0.log")).exists());
}

fn an_idle_node_writes_nothing_and_asks_the_runtime_for_no_figures(t: &Scope) {
    let node = t.prepare(watchful(t).config(json!({"containerLogMonitorInterval": "3s"})));
    node.write("/etc/holdfast/holdfast.yaml", "cni: {checkPeriod: 1s}");
    node.start_agent();
    t.await_node(&node, "Ready", is_ready);
    t.start(&node, idle_pod("idle"));
    let activity = || {
        let io = std::fs::read_to_string(format!("/proc/{}/io", node.with_agent(|it| it.pid()))).unwrap();
        let page = scrape(t, &node, "metrics");
        let calls =
            ["image_fs_info", "list_images", "list_container_stats", "container_status", "reopen_container_log"];
        let calls = calls.map(|call| sum(&page, "kubelet_runtime_operations_total", &[("operation_type", call)]));
        let locks = node.sh("stat -c %z /var/lib/cni/holdfast/locks");
        (io.lines().find(|line| line.starts_with("write_bytes")).unwrap().to_owned(), calls, locks)
    };
    // The start's own writes may come late, so any quiet stretch of several periods will do.
    until("a quiet stretch", || {
        let before = activity();
        std::thread::sleep(std::time::Duration::from_secs(4));
        activity() == before
    });
}
