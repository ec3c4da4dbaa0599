//! The figures that monitoring reads, fetched through the API server as its users do.

use std::collections::{BTreeMap, BTreeSet};

use holdfast_proto::pod_resources::pod_resources_lister_client::PodResourcesListerClient;
use holdfast_proto::pod_resources::{ContainerDevices, GetPodResourcesRequest};
use holdfast_tests::doubles::{CsiDriver, DevicePlugin, Fault, Offer, Staging};
use holdfast_tests::prelude::*;
use holdfast_tests::{block_on, dial};

suite!(
    the_summary_shows_what_a_pod_really_uses,
    the_metrics_pages_show_what_a_pod_really_uses,
    the_pod_resources_socket_tells_who_holds_which_device;
    holdfast_only:
    a_claims_figures_come_from_its_driver_and_a_hung_one_is_asked_once,
    a_dead_mount_or_runtime_costs_only_its_own_figures,
    every_field_and_series_has_the_kubelets_shape,
);

const MIB: f64 = 1_048_576.0;
const PAGES: [&str; 4] = ["metrics", "metrics/resource", "metrics/cadvisor", "metrics/probes"];

pub struct Sample {
    pub name: String,
    pub labels: BTreeMap<String, String>,
    pub value: f64,
    is_dated: bool,
}

/// Null while the node does not answer.
fn fetch(t: &Scope, node: &Node, path: &str) -> Value {
    match t.api().request("GET", &format!("/api/v1/nodes/{}/proxy/{path}", node.name), &Value::Null) {
        Ok((200, body)) => body,
        _ => Value::Null,
    }
}

/// Fails on a series that appears twice, as Prometheus does.
pub fn scrape(t: &Scope, node: &Node, path: &str) -> Vec<Sample> {
    let page = find(path, || fetch(t, node, path).as_str().map(String::from));
    let mut seen = BTreeSet::new();
    let sample = |line: &str| {
        let (series, numbers) = line.rsplit_once("} ").or(line.split_once(' ')).unwrap();
        assert!(seen.insert(series.to_owned()), "{series} appears twice");
        let (name, labels) = series.split_once('{').unwrap_or((series, ""));
        let labels = labels.split("\",").filter_map(|pair| pair.split_once("=\""));
        let labels = labels.map(|(name, value)| (name.into(), value.trim_end_matches('"').into())).collect();
        let value = numbers.split(' ').next().unwrap().parse().unwrap();
        Sample { name: name.into(), labels, value, is_dated: numbers.contains(' ') }
    };
    page.lines().filter(|line| !line.starts_with('#')).map(sample).collect()
}

/// The sum of the series that have this name and these labels.
pub fn sum(page: &[Sample], name: &str, labels: &[(&str, &str)]) -> f64 {
    let fits = |it: &&Sample| labels.iter().all(|(key, value)| it.labels.get(*key).is_some_and(|own| own == value));
    page.iter().filter(|it| it.name == name).filter(fits).map(|it| it.value).sum()
}

/// Holds 24 MiB of memory, 3 MiB in a volume, 2 MiB in its own layer and 1 MiB of logs, and spins under its quota.
fn busy(name: &str) -> Value {
    let script = serving(
        "head -c 3m /dev/zero >/scratch/file; head -c 2m /dev/zero >/layer; yes $(printf %01023d 0) | head -c 1m >&2
         dd if=/dev/zero bs=24M count=1 | sleep 1d & while :; do :; done & head -c 500k /dev/zero | tr '\\0' a",
    );
    let main = json!({
        "resources": {"requests": {"cpu": "10m"}, "limits": {"memory": "128Mi", "cpu": "100m"}},
        "volumeMounts": [{"name": "scratch", "mountPath": "/scratch"}],
        "readinessProbe": {"tcpSocket": {"port": 80}, "periodSeconds": 1},
    });
    pod(name, &script, main, json!({"volumes": [{"name": "scratch", "emptyDir": {}}]}))
}

fn entry<'a>(summary: &'a Value, pod: &Value) -> &'a Value {
    items(&summary["pods"]).iter().find(|it| it["podRef"]["uid"] == pod["metadata"]["uid"]).unwrap_or(&Value::Null)
}

/// Waits until each of the figures, given as a name, a value and its bounds, is within them.
#[track_caller]
fn await_within(mut figures: impl FnMut() -> Vec<(&'static str, f64, f64, f64)>) {
    let start = std::time::Instant::now();
    until("the figures", || {
        let wrong: Vec<_> =
            figures().into_iter().filter(|(_, value, least, most)| !(*least..=*most).contains(value)).collect();
        assert!(wrong.is_empty() || start.elapsed().as_secs() < 80, "out of bounds: {wrong:?}");
        std::thread::sleep(std::time::Duration::from_secs(wrong.len().min(1) as u64));
        wrong.is_empty()
    });
}

fn the_summary_shows_what_a_pod_really_uses(t: &Scope) {
    let node = t.node();
    let pod = t.start(&node, busy("busy"));
    until("its page", || node.page_of(&pod).is_some());
    let disk: f64 = node.sh("df -B1 --output=size /var | tail -n 1").parse().unwrap();
    await_within(|| {
        let summary = fetch(t, &node, "stats/summary");
        let own = entry(&summary, &pod);
        let all = json!({
            "pod": own,
            "scratch": item(&own["volume"], "name", "scratch"),
            "node": summary["node"],
            "pods": item(&summary["node"]["systemContainers"], "name", "pods"),
            "runtime": item(&summary["node"]["systemContainers"], "name", "runtime"),
        });
        let bounds = [
            ("/pod/containers/0/memory/rssBytes", 24.0 * MIB, 32.0 * MIB),
            ("/pod/containers/0/memory/availableBytes", 80.0 * MIB, 104.0 * MIB),
            ("/pod/containers/0/cpu/usageNanoCores", 1e6, 1.3e8),
            ("/pod/containers/0/rootfs/usedBytes", 2.0 * MIB, 3.0 * MIB),
            ("/pod/containers/0/logs/usedBytes", MIB, 1.5 * MIB),
            ("/pod/memory/workingSetBytes", 24.0 * MIB, 48.0 * MIB),
            ("/pod/network/txBytes", 0.45 * MIB, 2.0 * MIB),
            ("/pod/process_stats/process_count", 5.0, 9.0),
            ("/pod/ephemeral-storage/usedBytes", 6.0 * MIB, 7.5 * MIB),
            ("/scratch/usedBytes", 3.0 * MIB, 3.1 * MIB),
            ("/scratch/inodesUsed", 2.0, 2.0),
            ("/node/fs/capacityBytes", disk, disk),
            ("/node/runtime/imageFs/capacityBytes", disk, disk),
            ("/node/network/rxBytes", 1.0, 1e12),
            ("/node/memory/workingSetBytes", 24.0 * MIB, 1e12),
            ("/pods/memory/workingSetBytes", 24.0 * MIB, 1e12),
            ("/runtime/cpu/usageCoreNanoSeconds", 1e6, 1e15),
        ];
        bounds
            .map(|(path, least, most)| (path, all.pointer(path).and_then(Value::as_f64).unwrap_or(-1.0), least, most))
            .into()
    });
    let brief = fetch(t, &node, "stats/summary?only_cpu_and_memory=true");
    assert!(entry(&brief, &pod)["cpu"].is_object() && entry(&brief, &pod)["volume"].is_null(), "{brief}");
}

fn the_metrics_pages_show_what_a_pod_really_uses(t: &Scope) {
    let node = t.node();
    let pod = t.start(&node, busy("busy"));
    until("its page", || node.page_of(&pod).is_some());
    let started: f64 =
        sh(&format!("date +%s -d {}", main_status(&pod)["state"]["running"]["startedAt"])).parse().unwrap();
    let whole = [("namespace", t.namespace())];
    let main = [("namespace", t.namespace()), ("container", "main")];
    let successful = [("namespace", t.namespace()), ("probe_type", "Readiness"), ("result", "successful")];
    await_within(|| {
        let [own, resource, cadvisor, probes] = PAGES.map(|path| scrape(t, &node, path));
        let row =
            |page: &[Sample], name, labels: &[(&str, &str)], least, most| (name, sum(page, name, labels), least, most);
        vec![
            row(&resource, "container_memory_working_set_bytes", &main, 24.0 * MIB, 48.0 * MIB),
            row(&resource, "container_cpu_usage_seconds_total", &main, 0.01, 30.0),
            row(&resource, "container_start_time_seconds", &main, started - 2.0, started + 2.0),
            row(&resource, "pod_memory_working_set_bytes", &whole, 24.0 * MIB, 48.0 * MIB),
            row(&resource, "node_cpu_usage_seconds_total", &[], 0.01, 1e6),
            row(&cadvisor, "container_memory_rss", &main, 24.0 * MIB, 32.0 * MIB),
            row(&cadvisor, "container_spec_memory_limit_bytes", &main, 128.0 * MIB, 128.0 * MIB),
            row(&cadvisor, "container_spec_cpu_quota", &main, 10_000.0, 10_000.0),
            row(&cadvisor, "container_cpu_cfs_throttled_periods_total", &main, 1.0, 3000.0),
            row(&cadvisor, "container_network_transmit_bytes_total", &whole, 0.45 * MIB, 2.0 * MIB),
            row(&cadvisor, "container_sockets", &main, 1.0, 3.0),
            row(&cadvisor, "container_cpu_load_average_10s", &main, 1.0, 3.0),
            row(&probes, "prober_probe_total", &successful, 2.0, 300.0),
            row(&own, "kubelet_node_name", &[("node", &node.name)], 1.0, 1.0),
            row(&own, "kubelet_running_pods", &[], 1.0, 110.0),
            row(
                &own,
                "kubelet_working_pods",
                &[("config", "desired"), ("lifecycle", "sync"), ("static", "")],
                1.0,
                110.0,
            ),
            row(&own, "kubelet_runtime_operations_total", &[("operation_type", "start_container")], 1.0, 1e4),
            row(&own, "kubelet_container_log_filesystem_used_bytes", &main, MIB, 1.5 * MIB),
        ]
    });
    t.delete(&pod);
    until("its series to go", || {
        let is_its = |it: &Sample| it.labels.get("namespace").is_some_and(|own| own == t.namespace());
        !PAGES[1..].iter().any(|path| scrape(t, &node, path).iter().any(is_its))
    });
}

fn the_pod_resources_socket_tells_who_holds_which_device(t: &Scope) {
    let node = t.node();
    let resource = format!("{}.example/sensor", t.namespace());
    let plugin = DevicePlugin::start(&node, &resource, Offer::of(&["a", "b", "c"]));
    plugin.register("v1beta1").unwrap();
    plugin.set_healthy("c", false);
    t.await_node(&node, "two devices", |it| it["status"]["allocatable"][&resource] == "2");
    let holder = t.start(&node, pod("holder", IDLE, json!({"resources": {"limits": {&resource: 1}}}), json!({})));
    let held = node.exec(&holder, "echo $DEVICES");
    let socket = node.path("/var/lib/kubelet/pod-resources/kubelet.sock");
    let ids = |all: &[ContainerDevices]| -> BTreeSet<String> {
        all.iter().filter(|it| it.resource_name == resource).flat_map(|it| it.device_ids.clone()).collect()
    };
    let named = |name: &str| GetPodResourcesRequest { pod_name: name.into(), pod_namespace: t.namespace().into() };
    block_on(async {
        let mut client = PodResourcesListerClient::new(dial(&socket).await.unwrap());
        let all = client.list(tonic::Request::new(Default::default())).await.unwrap().into_inner().pod_resources;
        let listed = all.into_iter().find(|it| it.namespace == t.namespace()).unwrap();
        assert_eq!((&*listed.name, &*listed.containers[0].name), ("holder", "main"));
        assert_eq!(ids(&listed.containers[0].devices), [held].into());
        assert_eq!(client.get(named("holder")).await.unwrap().into_inner().pod_resources, Some(listed));
        assert!(client.get(named("absent")).await.unwrap_err().message().contains("not found"));
        let allocatable = client.get_allocatable_resources(tonic::Request::new(Default::default())).await.unwrap();
        assert_eq!(ids(&allocatable.get_ref().devices), ["a".into(), "b".into()].into());
    });
}

fn a_claims_figures_come_from_its_driver_and_a_hung_one_is_asked_once(t: &Scope) {
    const STATS: &str = "NodeGetVolumeStats";
    let node = t.node();
    let driver = CsiDriver::start(&node, &format!("{}.example", t.namespace()), Staging::Stages);
    driver.declare(t, json!({}));
    let _registrar = driver.register();
    let volume = driver.claim(t, "ledger", json!({}));
    let mounts = json!({"volumeMounts": [{"name": volume["name"], "mountPath": "/data"}]});
    let pods =
        ["one", "other"].map(|name| t.start(&node, pod(name, IDLE, mounts.clone(), json!({"volumes": [volume]}))));
    node.exec(&pods[0], "head -c 1234 /dev/zero >/data/entry");
    let claim = [("namespace", t.namespace()), ("persistentvolumeclaim", "ledger")];
    until("the claim's series", || {
        sum(&scrape(t, &node, "metrics"), "kubelet_volume_stats_used_bytes", &claim) == 1234.0
    });
    let figures = find("the claim's figures", || {
        let summary = fetch(t, &node, "stats/summary");
        Some(item(&entry(&summary, &pods[1])["volume"], "name", text(&volume["name"])).clone()).filter(Value::is_object)
    });
    assert_eq!((&figures["pvcRef"]["name"], &figures["inodesFree"]), (&json!("ledger"), &json!(999)));

    driver.script.inject(STATS, Fault::Hang);
    let calls = driver.script.calls(STATS).len();
    for _ in 0..3 {
        assert!(entry(&fetch(t, &node, "stats/summary"), &pods[0])["ephemeral-storage"].is_object());
    }
    assert!(driver.script.calls(STATS).len() <= calls + 1);
    driver.script.heal(STATS);
    pods.iter().for_each(|pod| t.delete(pod));
    until("the driver's mounts to go", || node.mounts(&driver.name).is_empty());
}

fn a_dead_mount_or_runtime_costs_only_its_own_figures(t: &Scope) {
    let node = t.boot(t.spec());
    let names = ["dead", "sound"];
    let main = json!({"volumeMounts": names.map(|name| json!({"name": name, "mountPath": format!("/{name}")}))});
    let pod = t.start(&node, pod("two", IDLE, main, json!({"volumes": names.map(|name| json!({"name": name}))})));
    let folder =
        format!("/var/lib/kubelet/pods/{}/volumes/kubernetes.io~empty-dir/dead", text(&pod["metadata"]["uid"]));
    // A FUSE server that never answers.
    let script = format!(
        "exec 3<>/dev/fuse; mount -ic -t fuse -o fd=3,rootmode=40000,user_id=0,group_id=0 mute {folder}; exec sleep 1d"
    );
    let _server = node.spawn("mute", &["sh", "-ec", &script]);
    until("the dead mount", || !node.mounts(" mute ").is_empty());
    let has = |summary: &Value, name| item(&entry(summary, &pod)["volume"], "name", name).is_object();
    let summary = find("the sound volume", || Some(fetch(t, &node, "stats/summary")).filter(|it| has(it, "sound")));
    assert!(!has(&summary, "dead"), "{summary}");

    node.kill_runtime();
    let summary = find("the sound volume", || Some(fetch(t, &node, "stats/summary")).filter(|it| has(it, "sound")));
    assert!(summary["node"]["runtime"].is_null() && summary["node"]["fs"].is_object(), "{summary}");
    assert!(sum(&scrape(t, &node, "metrics/resource"), "container_memory_working_set_bytes", &[("pod", "two")]) > 0.0);
}

/// The path and type of each value, with the items of an array laid over one another.
fn fields(value: &Value, path: &str, all: &mut BTreeSet<String>) {
    match value {
        Value::Object(entries) => entries.iter().for_each(|(key, it)| fields(it, &format!("{path}/{key}"), all)),
        Value::Array(entries) => entries.iter().for_each(|it| fields(it, &format!("{path}[]"), all)),
        leaf => drop(all.insert(format!("{path}: {}", if leaf.is_number() { "number" } else { "text" }))),
    }
}

fn every_field_and_series_has_the_kubelets_shape(t: &Scope) {
    let node = t.boot(t.spec().config(json!({"volumeStatsAggPeriod": "2s"})).flag("--housekeeping-interval=1s"));
    t.start(&node, busy("busy"));
    let shapes = || {
        let mut summary = BTreeSet::new();
        let mut series = BTreeSet::new();
        fields(&fetch(t, &node, "stats/summary"), "", &mut summary);
        for path in PAGES {
            for Sample { name, labels, is_dated, .. } in scrape(t, &node, path) {
                let labels: Vec<&String> = labels.keys().filter(|_| name != "kubernetes_build_info").collect();
                series.insert(format!("{path}: {name} {labels:?} {}", is_dated && name.ends_with("_total")));
            }
        }
        (summary, series)
    };
    let ours =
        find("the layer's size", || Some(shapes()).filter(|(all, _)| all.iter().any(|it| it.contains("rootfs/used"))));
    node.swap_agent(Agent::Kubelet);
    // The kubelet has no count of errors before the first, and gives zeros for stalls and limits that it cannot read.
    let is_our_own =
        |it: &&String| it.contains(" kubelet_runtime_operations_errors_total ") || it.contains(" holdfast_");
    // The kubelet 1.34 has these too, and 1.37 has the last only on cgroup v2.
    let is_of_1_34 = |it: &&String| {
        [" container_cpu_load_average_10s ", " container_tasks_state ", " container_pressure_"]
            .iter()
            .any(|name| it.contains(name))
    };
    let has_stalls = ["cpu.pressure", "unified/cpu.pressure"]
        .iter()
        .any(|file| !node.read(&format!("/sys/fs/cgroup/{file}")).is_empty());
    let is_unread = |it: &&String| {
        it.contains("swapAvailableBytes") || (!has_stalls && (it.contains("/psi/") || it.contains("/io/")))
    };
    let start = std::time::Instant::now();
    until("the kubelet's figures", || {
        std::thread::sleep(std::time::Duration::from_secs(1));
        let theirs = shapes();
        let lacking: Vec<_> = theirs.0.difference(&ours.0).filter(|it| !is_unread(it)).collect();
        let extra: Vec<_> = ours.0.difference(&theirs.0).collect();
        let foreign: Vec<_> = ours.1.difference(&theirs.1).filter(|it| !is_our_own(it) && !is_of_1_34(it)).collect();
        let is_alike = lacking.is_empty() && extra.is_empty() && foreign.is_empty();
        assert!(is_alike || start.elapsed().as_secs() < 70, "lacking {lacking:#?}, extra {extra:#?} and {foreign:#?}");
        is_alike
    });
}
