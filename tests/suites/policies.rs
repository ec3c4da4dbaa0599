//! The CPU, memory and topology policies. Every CPU but the last is reserved, so that two are enough.

use std::sync::Arc;

use holdfast_proto::pod_resources::pod_resources_lister_client::PodResourcesListerClient;
use holdfast_proto::pod_resources::{ContainerMemory, GetPodResourcesRequest};
use holdfast_tests::cgroup::is_unified;
use holdfast_tests::doubles::{DevicePlugin, Offer};
use holdfast_tests::prelude::*;
use holdfast_tests::{block_on, dial};

use crate::admission::resize;
use crate::cgroups::figure;

suite!(
    an_exclusive_cpu_leaves_the_shared_pool_and_returns_to_it,
    a_device_and_a_cpu_on_different_numa_nodes_are_not_given_together;
    holdfast_only:
    assignments_pass_from_the_kubelet_to_holdfast_and_back,
    a_lost_state_file_is_rebuilt_from_the_running_containers,
    with_a_full_disk_running_pods_keep_their_cpus,
    a_pod_that_ran_before_the_policy_is_pinned_where_it_runs,
);

const FILES: [&str; 2] = ["/var/lib/kubelet/cpu_manager_state", "/var/lib/kubelet/memory_manager_state"];

/// Lists of CPUs, as the kernel spells them.
struct Cpus {
    all: String,
    reserved: String,
    last: String,
}

fn cpus() -> Cpus {
    let all = sh("cat /sys/devices/system/cpu/online");
    let last: u32 = all.strip_prefix("0-").and_then(|it| it.parse().ok()).expect("two or more CPUs, all online");
    Cpus { all, reserved: if last == 1 { "0".into() } else { format!("0-{}", last - 1) }, last: last.to_string() }
}

fn cpu_policy() -> Value {
    // The period is for the kubelet.
    json!({"cpuManagerPolicy": "static", "reservedSystemCPUs": cpus().reserved, "cpuManagerReconcilePeriod": "1s"})
}

fn pinning(t: &Scope) -> NodeSpec {
    let reserved = json!([{"numaNode": 0, "limits": {"memory": "100Mi"}}]);
    t.spec().config(cpu_policy()).config(json!({"memoryManagerPolicy": "Static", "reservedMemory": reserved}))
}

fn limited(cpu: &str) -> Value {
    json!({"resources": {"limits": {"cpu": cpu, "memory": "64Mi"}}})
}

/// With an init container, which must hand the one CPU on.
fn exclusive(name: &str) -> Value {
    let init = container("init", "grep Cpus_allowed_list /proc/self/status", limited("1"));
    pod(name, IDLE, limited("1"), json!({"initContainers": [init]}))
}

/// From the cgroup, since a process that is sent into a container may keep an affinity of its own.
fn cpuset(node: &Node, pod: &Value) -> String {
    node.exec(pod, "cat /sys/fs/cgroup/cpuset.cpus.effective 2>/dev/null || cat /sys/fs/cgroup/cpuset/cpuset.cpus")
}

#[track_caller]
fn await_cpuset(node: &Node, pod: &Value, expected: &str) {
    until(&format!("{} to run on {expected}", pod["metadata"]["name"]), || cpuset(node, pod) == expected);
}

fn uid(pod: &Value) -> &str {
    text(&pod["metadata"]["uid"])
}

fn has_no_quota(node: &Node, pod: &Value) -> bool {
    let own = node.exec(pod, "cat /sys/fs/cgroup/cpu.max 2>/dev/null || cat /sys/fs/cgroup/cpu/cpu.cfs_quota_us");
    let path = format!("/kubepods/pod{}", uid(pod));
    assert!(figure(node, &path, "cpu.shares", "cpu.weight").is_some(), "there is no cgroup {path}");
    own.starts_with(if is_unified() { "max" } else { "-1" })
        && figure(node, &path, "cpu.cfs_quota_us", "cpu.max").is_none()
}

#[track_caller]
fn await_recorded(node: &Node, pod: &Value) {
    let entry =
        |file| serde_json::from_str::<Value>(&node.read(file)).unwrap_or_default()["entries"][uid(pod)]["main"].take();
    let block = json!([{"numaAffinity": [0], "type": "memory", "size": 64 << 20}]);
    until("the state files to list the pod", || FILES.map(entry) == [json!(cpus().last), block.clone()]);
}

/// The CPUs and memory of the pod's container `main`, and the node's allocatable ones.
fn reported(t: &Scope, node: &Node, pod: &Value) -> [(Vec<i64>, Vec<ContainerMemory>); 2] {
    let socket = node.path("/var/lib/kubelet/pod-resources/kubelet.sock");
    let pod_name = text(&pod["metadata"]["name"]);
    let request = GetPodResourcesRequest { pod_name: pod_name.into(), pod_namespace: t.namespace().into() };
    let ask = || async {
        let mut client = PodResourcesListerClient::new(dial(&socket).await.ok()?);
        let mut one = client.get(request.clone()).await.ok()?.into_inner().pod_resources?;
        let listed = client.list(tonic::Request::new(Default::default())).await.ok()?.into_inner().pod_resources;
        assert!(listed.contains(&one), "{listed:?}");
        let all = client.get_allocatable_resources(tonic::Request::new(Default::default())).await.ok()?.into_inner();
        let main = one.containers.pop()?;
        Some([(main.cpu_ids, main.memory), (all.cpu_ids, all.memory)])
    };
    find("the pod's resources", || block_on(ask()))
}

#[track_caller]
fn await_rejection(t: &Scope, node: &Node, pod: Value, reason: &str) {
    let status = t.await_phase(&t.assign(node, pod), "Failed")["status"].take();
    assert_eq!(status["reason"], reason, "{status}");
}

fn an_exclusive_cpu_leaves_the_shared_pool_and_returns_to_it(t: &Scope) {
    let node = t.boot(pinning(t));
    let cpus = cpus();
    assert_eq!(t.node_object(&node)["status"]["allocatable"]["cpu"], "1");
    let shared = t.start(&node, idle_pod("shared"));
    assert_eq!(cpuset(&node, &shared), cpus.all);
    let alone = t.start(&node, exclusive("alone"));
    assert_eq!(cpuset(&node, &alone), cpus.last);
    assert!(node.output(&alone, "init", 0)[0].ends_with(&format!("\t{}", cpus.last)));
    assert!(has_no_quota(&node, &alone));
    await_cpuset(&node, &shared, &cpus.reserved);
    await_recorded(&node, &alone);
    await_rejection(t, &node, exclusive("rival"), "UnexpectedAdmissionError");
    let request =
        holdfast_proto::cri::ContainerStatusRequest { container_id: node.await_running(&alone), verbose: false };
    let status = node.cri(async |it| it.container_status(request).await).unwrap().status.unwrap();
    assert_eq!(status.resources.unwrap().linux.unwrap().cpuset_mems, "0");

    let [(own, memory), (allocatable, banks)] = reported(t, &node, &alone);
    assert_eq!([own, allocatable], [[cpus.last.parse::<i64>().unwrap()]; 2]);
    let on_first = |it: &&ContainerMemory| it.memory_type == "memory" && it.topology.as_ref().unwrap().nodes[0].id == 0;
    assert_eq!(Vec::from_iter(memory.iter().filter(on_first).map(|it| it.size)), [64 << 20]);
    assert!(banks.iter().find(on_first).unwrap().size > 64 << 20);
    assert_eq!(reported(t, &node, &shared)[0], (vec![], vec![]));

    let id = node.await_running(&alone);
    let amounts = json!({"cpu": "500m", "memory": "64Mi"});
    resize(t, &alone, json!({"limits": amounts, "requests": amounts}));
    t.await_that(&alone, "a refused resize", |it| condition(it, "PodResizePending")["reason"] == "Infeasible");
    node.kill(&id);
    t.await_restart(&alone);
    t.await_ready(&alone);
    assert_eq!(cpuset(&node, &alone), cpus.last);

    t.delete(&alone);
    await_cpuset(&node, &shared, &cpus.all);
    assert_eq!(main_status(&t.current(&shared))["restartCount"], 0);
}

/// The node's mount namespace shows two NUMA nodes, the second of which has the CPU that can be given.
fn a_device_and_a_cpu_on_different_numa_nodes_are_not_given_together(t: &Scope) {
    let spec = t.spec().config(cpu_policy()).config(json!({"topologyManagerPolicy": "single-numa-node"}));
    let node = t.prepare(spec);
    let cpus = cpus();
    let resource = format!("{}.example/sensor", t.namespace());
    crate::node_options::start_with_two_numa_nodes(t, &node);
    let plugin = DevicePlugin::start(&node, &resource, Offer { preferred: vec!["a"], ..Offer::of(&["a", "b"]) });
    plugin.set_numa_node("a", 0);
    plugin.set_numa_node("b", 1);
    plugin.register("v1beta1").unwrap();
    let await_devices = |count: &str| {
        t.await_node(&node, "devices", |it| is_ready(it) && it["status"]["allocatable"][&resource] == count)
    };
    await_devices("2");
    let wanting = |name: &str, cpu: &str, count: u32| {
        pod(name, IDLE, merge(limited(cpu), json!({"resources": {"limits": {&resource: count}}})), json!({}))
    };
    await_rejection(t, &node, wanting("wide", "100m", 2), "TopologyAffinityError");
    let near = t.start(&node, wanting("near", "1", 1));
    assert_eq!((node.exec(&near, "echo $DEVICES"), cpuset(&node, &near)), ("b".into(), cpus.last));
    t.delete(&near);
    plugin.set_healthy("b", false);
    await_devices("1");
    await_rejection(t, &node, wanting("far", "1", 1), "TopologyAffinityError");
}

/// A node with a pod in the shared pool, and one with a CPU of its own.
struct Pair {
    node: Arc<Node>,
    pods: [(Value, String); 2],
}

impl Pair {
    fn start(t: &Scope, spec: NodeSpec) -> Self {
        let node = t.boot(spec);
        let pods = [idle_pod("shared"), exclusive("alone")].map(|it| t.start(&node, it));
        Self { pods: pods.map(|it| (it.clone(), node.await_running(&it))), node }
    }

    /// The agent knows what is held, and has restarted nothing.
    #[track_caller]
    fn assert_pinned(&self, t: &Scope) {
        let node = &*self.node;
        let [(shared, _), (alone, _)] = &self.pods;
        let cpus = cpus();
        until("the pod's CPU and memory to be reported", || {
            let [(own, memory), _] = reported(t, node, alone);
            own == [cpus.last.parse::<i64>().unwrap()] && memory.len() == 1
        });
        await_cpuset(node, shared, &cpus.reserved);
        await_cpuset(node, alone, &cpus.last);
        until("the quotas to be lifted", || has_no_quota(node, alone));
        throughout(2, "both run on", || self.pods.iter().all(|(pod, id)| node.running(pod).as_ref() == Some(id)));
    }

    fn set_aside(&self) -> String {
        self.node.sh("ls /var/lib/kubelet | grep -c 'state.corrupt$' || true")
    }
}

fn assignments_pass_from_the_kubelet_to_holdfast_and_back(t: &Scope) {
    let mut pair = Pair::start(t, NodeSpec { agent: Agent::Kubelet, ..pinning(t) });
    let node = pair.node.clone();
    pair.assert_pinned(t);
    // A later kubelet also writes all of it a second time, as text.
    let files = || {
        FILES
            .map(|it| merge(serde_json::from_str(&node.read(it)).unwrap(), json!({"data": null, "dataChecksum": null})))
    };
    let theirs = files();
    node.swap_agent(Agent::chosen());
    pair.assert_pinned(t);
    assert_eq!((files(), pair.set_aside()), (theirs, "0".into()));

    // The successor arrives while the first pod still has the CPU.
    t.api().delete(&path_of(&pair.pods[1].0));
    let next = t.start(&node, exclusive("next"));
    pair.pods[1] = (next.clone(), node.await_running(&next));
    await_recorded(&node, &next);
    node.swap_agent(Agent::Kubelet);
    let witness = t.start(&node, idle_pod("witness"));
    assert_eq!(cpuset(&node, &witness), cpus().reserved);
    pair.assert_pinned(t);
    t.delete(&next);
    await_cpuset(&node, &witness, &cpus().all);
}

fn a_lost_state_file_is_rebuilt_from_the_running_containers(t: &Scope) {
    let pair = Pair::start(t, pinning(t));
    let node = &pair.node;
    let [cpu, memory] = FILES;
    let foreign = r#"{"policyName":"none","defaultCpuSet":"","checksum":1353318690}"#;
    for (damage, set_aside) in [
        (format!("truncate -s 40 {cpu}; sed -i s/main/mein/ {memory}"), "2"),
        (format!(": >{memory}"), "1"),
        (format!("rm {cpu} {memory}"), "0"),
        (format!("echo {} >{cpu}", quote(foreign)), "1"),
    ] {
        await_recorded(node, &pair.pods[1].0);
        node.kill_agent();
        node.sh(&format!("rm -f /var/lib/kubelet/*.corrupt; {damage}"));
        node.start_agent();
        pair.assert_pinned(t);
        assert_eq!(pair.set_aside(), set_aside, "{damage}");
    }
    await_recorded(node, &pair.pods[1].0);

    // With no API server and no stored pods there is no spec, and the runtime's word must do.
    node.kill_agent();
    node.set_uplink(false);
    node.sh(&format!("rm -r {cpu} {memory} /var/lib/kubelet/holdfast"));
    node.start_agent();
    await_recorded(node, &pair.pods[1].0);
    assert_eq!(cpuset(node, &pair.pods[0].0), cpus().reserved);
    node.set_uplink(true);
}

fn with_a_full_disk_running_pods_keep_their_cpus(t: &Scope) {
    let eviction = json!({"evictionHard": {"memory.available": "100Mi"}, "imageGCHighThresholdPercent": 100});
    let pair = Pair::start(t, pinning(t).config(eviction));
    let node = &pair.node;
    let alone = &pair.pods[1].0;
    await_recorded(node, alone);
    node.kill_agent();
    node.sh(&format!(
        "echo damaged >{}; mkdir /var/full; n=0
        for size in 1G 64M 4M 256K 16K 4K 1K; do while n=$((n + 1)); fallocate -l $size /var/full/$n; do :; done; done",
        FILES[0]
    ));
    node.start_agent();
    until("the write to fail", || !node.logged("cannot record the CPUs and memory").is_empty());
    assert_eq!(reported(t, node, alone)[0].0, [cpus().last.parse::<i64>().unwrap()]);
    node.sh("rm -r /var/full");
    await_recorded(node, alone);
    pair.assert_pinned(t);
}

fn a_pod_that_ran_before_the_policy_is_pinned_where_it_runs(t: &Scope) {
    let pair = Pair::start(t, t.spec());
    let node = &pair.node;
    assert!(!has_no_quota(node, &pair.pods[1].0));
    // The node will have one CPU for two pods. The second to be placed must run on all the same.
    let spare = t.start(node, exclusive("spare"));
    let id = node.await_running(&spare);
    node.configure(|spec| spec.config = pinning(t).config);
    node.swap_agent(Agent::chosen());
    let is_unpinned = |pod: &&Value| t.events(pod).iter().any(|it| text(&it["message"]).contains("not enough cpus"));
    let loser = find("one pod to be left out", || [&pair.pods[1].0, &spare].into_iter().find(is_unpinned)).clone();
    await_cpuset(node, &loser, &cpus().reserved);
    assert_eq!(node.running(&spare), Some(id.clone()));
    let (winner, kept) =
        if loser == spare { (&pair.pods[1].0, (spare.clone(), id)) } else { (&spare, pair.pods[1].clone()) };
    t.delete(winner);
    Pair { node: node.clone(), pods: [pair.pods[0].clone(), kept] }.assert_pinned(t);

    node.configure(|spec| spec.config = t.spec().config);
    node.swap_agent(Agent::chosen());
    until("both files to be set aside", || pair.set_aside() == "2");
}
