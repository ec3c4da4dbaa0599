//! Eviction. Thresholds are set just below what the node has, so that nothing really runs out.

use std::sync::Arc;

use holdfast_tests::prelude::*;

use crate::stats::{scrape, sum};

suite!(
    the_hard_thresholds_come_off_the_allocatable;
    holdfast_only:
    a_pod_past_its_own_storage_limit_is_evicted_and_one_within_stays,
    a_full_disk_loses_ended_containers_first_and_then_the_pod_that_filled_it,
    the_pod_that_took_the_inodes_is_evicted,
    page_cache_evicts_nobody_and_real_use_of_memory_does,
    a_soft_threshold_evicts_by_priority_and_spares_critical_pods,
);

/// A node that looks every second.
pub fn watchful(t: &Scope) -> NodeSpec {
    let periods = json!({"nodeStatusUpdateFrequency": "1s", "nodeStatusReportFrequency": "5m"});
    t.spec().config(periods).config(json!({"evictionPressureTransitionPeriod": "3s"}))
}

/// Such a node, with settings made from the number that a script prints on it.
pub fn boot_with(t: &Scope, script: &str, settings: impl Fn(u64) -> Value) -> Arc<Node> {
    let node = t.prepare(watchful(t));
    let fields = settings(node.sh(script).parse().unwrap());
    node.configure(|spec| *spec = spec.clone().config(fields));
    node.start_agent();
    t.await_node(&node, "Ready", is_ready);
    node
}

pub fn with_scratch(name: &str, dir: Value, resources: Value) -> Value {
    let main = json!({"volumeMounts": [{"name": "scratch", "mountPath": "/scratch"}], "resources": resources});
    pod(name, IDLE, main, json!({"volumes": [{"name": "scratch", "emptyDir": dir}]}))
}

fn plain(name: &str) -> Value {
    with_scratch(name, json!({}), json!({}))
}

/// Sets a script going in a pod, which may be evicted before it ends.
pub fn begin(node: &Node, pod: &Value, script: &str) {
    node.exec(pod, &format!("(sleep 1; {script}) >/dev/null 2>&1 &"));
}

#[track_caller]
fn await_eviction(t: &Scope, pod: &Value, words: &str, disrupted: bool) {
    let pod = t.await_phase(pod, "Failed");
    assert!(
        pod["status"]["reason"] == "Evicted" && text(&pod["status"]["message"]).contains(words),
        "{}",
        pod["status"]
    );
    assert_eq!(condition(&pod, "DisruptionTarget")["reason"] == "TerminationByKubelet", disrupted, "{}", pod["status"]);
}

#[track_caller]
pub fn await_pressure(t: &Scope, node: &Node, kind: &str, status: &str) {
    t.await_node(node, &format!("{kind} to be {status}"), |it| condition(it, kind)["status"] == status);
}

fn the_hard_thresholds_come_off_the_allocatable(t: &Scope) {
    let node = t.boot(t.spec().flag("--eviction-hard=memory.available<64Mi,nodefs.available<1Gi"));
    let status = &t.await_node(&node, "its storage", |it| it["status"]["allocatable"]["ephemeral-storage"].is_string())
        ["status"];
    let bytes = |amount: &Value| -> u64 {
        sh(&format!("numfmt --from=auto {}", text(amount).replace('k', "K"))).parse().unwrap()
    };
    let margin = |name: &str| bytes(&status["capacity"][name]) - bytes(&status["allocatable"][name]);
    assert_eq!((margin("memory"), margin("ephemeral-storage")), (64 << 20, 1 << 30));
}

fn a_pod_past_its_own_storage_limit_is_evicted_and_one_within_stays(t: &Scope) {
    let node = t.boot(watchful(t));
    let limits = json!({"limits": {"ephemeral-storage": "4Mi"}});
    let pods = [
        with_scratch("within", json!({"sizeLimit": "2Mi"}), limits.clone()),
        with_scratch("volume", json!({"sizeLimit": "2Mi"}), json!({})),
        with_scratch("sum", json!({}), limits),
    ];
    let [within, volume, both] = pods.map(|pod| t.assign(&node, pod));
    node.exec(&within, "head -c 1m /dev/zero >/scratch/file; head -c 1m /dev/zero >/layer");
    begin(&node, &volume, "head -c 3m /dev/zero >/scratch/file");
    begin(&node, &both, "head -c 3m /dev/zero >/scratch/file; head -c 3m /dev/zero >/layer");
    await_eviction(t, &volume, "Usage of EmptyDir volume \"scratch\" exceeds the limit \"2Mi\"", false);
    await_eviction(t, &both, "exceeds the total limit of containers 4Mi", false);
    until("its containers to go", || node.containers(&both).is_empty());
    assert!(main_status(&t.current(&both))["state"]["terminated"].is_object());
    assert!(is_ready(&t.current(&within)));
    assert_eq!(sum(&scrape(t, &node, "metrics"), "kubelet_evictions", &[]), 2.0);
}

fn a_full_disk_loses_ended_containers_first_and_then_the_pod_that_filled_it(t: &Scope) {
    let free = "df -B1 --output=avail /var | tail -n 1";
    let node =
        boot_with(t, free, |free| json!({"evictionHard": {"nodefs.available": (free - (150 << 20)).to_string()}}));
    let ended =
        t.assign(&node, pod("ended", "head -c 100m /dev/zero >/layer", json!({}), json!({"restartPolicy": "Never"})));
    let [modest, hog] = ["modest", "hog"].map(|name| t.start(&node, plain(name)));
    t.await_phase(&ended, "Succeeded");
    node.exec(&modest, "head -c 5m /dev/zero >/scratch/file");
    node.exec(&hog, "head -c 90m /dev/zero >/scratch/one");
    until("the ended pod's containers to go", || node.containers(&ended).is_empty());
    t.await_event(&json!({"metadata": {"name": node.name}}), "EvictionThresholdMet");
    await_pressure(t, &node, "DiskPressure", "False");
    assert!(is_ready(&t.current(&hog)));
    assert_eq!(main_status(&t.current(&ended))["state"]["terminated"]["reason"], "Completed");

    begin(&node, &hog, "head -c 90m /dev/zero >/scratch/other");
    await_eviction(t, &hog, "The node was low on resource: ephemeral-storage.", true);
    await_pressure(t, &node, "DiskPressure", "False");
    assert!(is_ready(&t.current(&modest)));
}

fn the_pod_that_took_the_inodes_is_evicted(t: &Scope) {
    let free = "df --output=iavail /var | tail -n 1";
    let node = boot_with(t, free, |free| json!({"evictionHard": {"nodefs.inodesFree": (free - 3000).to_string()}}));
    let [large, many] = ["large", "many"].map(|name| t.start(&node, plain(name)));
    node.exec(&large, "head -c 20m /dev/zero >/scratch/file");
    begin(&node, &many, "cd /scratch; seq 4000 | xargs touch");
    await_eviction(t, &many, "The node was low on resource: inodes.", true);
    await_pressure(t, &node, "DiskPressure", "False");
    assert!(is_ready(&t.current(&large)));
}

fn page_cache_evicts_nobody_and_real_use_of_memory_does(t: &Scope) {
    // Pods get 256 MiB, and are short once they hold 100.
    let node = boot_with(
        t,
        "awk '/MemTotal/ {print $2}' /proc/meminfo",
        |total| json!({"systemReserved": {"memory": format!("{}Ki", total - (256 << 10))}, "evictionHard": {"memory.available": "156Mi"}}),
    );
    let [reader, hog] = ["reader", "hog"].map(|name| t.start(&node, plain(name)));
    until("the cache to count as working set", || {
        node.exec(&reader, "cd /scratch; [ -e file ] || head -c 120m /dev/zero >file; cat file file file >/dev/null");
        sum(&scrape(t, &node, "metrics/resource"), "pod_memory_working_set_bytes", &[]) > f64::from(110 << 20)
    });
    throughout(3, "no pressure", || condition(&t.node_object(&node), "MemoryPressure")["status"] == "False");
    begin(&node, &hog, "dd if=/dev/zero bs=110M count=1 | sleep 1d");
    await_eviction(t, &hog, "The node was low on resource: memory.", true);
    let told = &t.await_event(&hog, "Evicted")["metadata"]["annotations"];
    assert_eq!([&told["starved_resource"], &told["offending_containers"]], ["memory", "main"]);
    assert!(text(&told["offending_containers_usage"]).starts_with(|it: char| it.is_ascii_digit()), "{told}");
    t.await_event(&json!({"metadata": {"name": node.name}}), "NodeHasInsufficientMemory");
    await_pressure(t, &node, "MemoryPressure", "False");
    assert!(is_ready(&t.current(&reader)));
}

fn a_soft_threshold_evicts_by_priority_and_spares_critical_pods(t: &Scope) {
    let node = t.boot(watchful(t));
    let class = json!({"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "metadata": {"name": t.namespace()}, "value": 5});
    t.api().create(&class);
    // These ignore the signal to stop, and would take an hour by their own grace period.
    let make = |name, sleepers: u32, class: &str| {
        let spec = json!({"priorityClassName": class, "terminationGracePeriodSeconds": 3600});
        t.assign(&node, pod(name, &format!("for _ in $(seq {sleepers}); do sleep 1d & done; wait"), json!({}), spec))
    };
    let order = [make("many", 12, ""), make("few", 2, ""), make("important", 20, t.namespace())];
    let critical = make("critical", 20, "system-cluster-critical");
    let own = node.add_manifest(&idle_pod("static"));
    order.iter().chain([&critical]).for_each(|pod| drop(t.await_ready(pod)));
    let spared = [&critical, &own].map(|pod| node.await_running(pod));

    node.kill_agent();
    let soft = json!({"evictionSoft": {"pid.available": "1G"}, "evictionSoftGracePeriod": {"pid.available": "3s"}, "evictionMaxPodGracePeriod": 1});
    node.configure(|spec| *spec = spec.clone().config(soft));
    node.start_agent();
    await_pressure(t, &node, "PIDPressure", "True");
    order.iter().for_each(|pod| await_eviction(t, pod, "The node was low on resource: pids.", true));
    let told =
        order.map(|pod| text(&t.await_event(&pod, "Evicted")["metadata"]["resourceVersion"]).parse::<u64>().unwrap());
    assert!(told.is_sorted(), "{told:?}");
    throughout(3, "the critical pods to run", || {
        [&critical, &own].map(|pod| node.running(pod).unwrap_or_default()) == spared
    });
    t.api().delete(&path_of(&class));
}
