use proptest::prelude::*;
use serde_json::{Value, json};

use super::fixture::*;
use super::state::File;
use super::*;
use crate::pod::simulation::seeded;

const UNEXPECTED: &str = "UnexpectedAdmissionError";
const UNALIGNED: &str = "TopologyAffinityError";

/// CPUs 0-3 and 8-11 are one socket and node, and 4-7 and 12-15 the other.
fn dual(fields: Value) -> Node {
    Node::new(machine(2, 2, 8, 2), fields)
}

fn cpus_for<const N: usize>(node: &mut Node, counts: [u32; N]) -> [String; N] {
    counts.map(|count| node.one(json!({"cpu": count})).split('@').next().unwrap().into())
}

fn option(name: &str) -> Value {
    json!({"cpuManagerPolicyOptions": {name: "true"}})
}

fn aligned(policy: &str) -> Value {
    json!({"topologyManagerPolicy": policy})
}

#[test]
fn cpus_are_taken_in_whole_units_and_else_from_the_fullest() {
    assert_eq!(
        cpus_for(&mut dual(json!({})), [1, 2, 3, 8, 2, 1]),
        ["8", "1,9", "2-3,10", "4-7,12-15", UNEXPECTED, "11"]
    );
    // Two nodes in each socket: a free socket, a free node, and then a core.
    let mut node = Node::new(machine(2, 4, 8, 2), json!({}));
    assert_eq!(cpus_for(&mut node, [14]), ["1-7,9-15"]);
    let mut node = Node::new(machine(2, 4, 8, 2), json!({}));
    assert_eq!(cpus_for(&mut node, [4, 4, 2]), ["2-3,10-11", "4-5,12-13", "1,9"]);
}

#[test]
fn only_whole_cpus_of_a_guaranteed_pod_without_its_own_resources_are_exclusive() {
    let mut node = dual(json!({}));
    assert_eq!(node.add(&[("a", json!({"cpu": "1500m"})), ("b", json!({"cpu": 1}))]), "@0 8@0");
    let mut burstable = guaranteed("b", &[("app", json!({"cpu": 1}))]);
    let mut whole = guaranteed("w", &[("app", json!({"cpu": 1}))]);
    burstable.spec.containers[0].resources.limits.remove("memory");
    whole.spec.resources = Some(whole.spec.containers[0].resources.clone().into());
    assert_eq!(
        (whole.qos(), node.admit(&burstable), node.admit(&whole), node.all.len()),
        (Qos::Guaranteed, Ok(()), Ok(()), 1)
    );
    assert_eq!(ids::spell(&node.policy.pins(&node.all, "w", "app").cpus), "0-7,9-15");
}

#[test]
fn a_reservation_by_amount_takes_whole_cores_and_a_strict_one_leaves_the_pool() {
    let mut fields = json!({"reservedSystemCPUs": "", "kubeReserved": {"cpu": "2100m"}});
    let sets =
        |node: Node| [node.policy.allocatable_cpus(), node.policy.shared_pool(&node.all)].map(|it| ids::spell(&it));
    assert_eq!(sets(dual(fields.clone())), ["2-7,9-15", "0-15"]);
    fields["cpuManagerPolicyOptions"] = json!({"strict-cpu-reservation": "true"});
    assert_eq!(sets(dual(fields)), ["2-7,9-15", "2-7,9-15"]);
}

#[test]
fn each_option_changes_the_choice() {
    const SMT: &str = "SMTAlignmentError";
    assert_eq!(
        cpus_for(&mut dual(option("full-pcpus-only")), [1, 16, 12, 2, 2]),
        [SMT, SMT, "1-2,4-7,9-10,12-15", "3,11", SMT]
    );
    assert_eq!(cpus_for(&mut dual(option("distribute-cpus-across-numa")), [11, 2]), ["1-2,4-6,8-10,12-14", "3,11"]);
    assert_eq!(cpus_for(&mut dual(json!({})), [4]), ["1-2,9-10"]);
    assert_eq!(cpus_for(&mut dual(option("prefer-align-cpus-by-uncorecache")), [4, 3]), ["2-3,10-11", "1,8-9"]);
}

#[test]
fn an_init_containers_share_is_reused_and_a_sidecars_is_not() {
    let mut node = dual(json!({}));
    let sized = |cpu: u32, memory: u64| json!({"cpu": cpu, "memory": memory * GI});
    let pod = [("init", sized(4, 6)), ("side", sized(2, 2)), ("init2", sized(2, 3)), ("app", sized(4, 3))];
    assert_eq!(node.add(&pod), "1-2,9-10@0 1,9@0 2,10@0 2-3,10-11@0");
    let used = |node: &Node| node.policy.banks_with(&node.all)[&0].memory_map["memory"].reserved / GI;
    assert_eq!(used(&node), 6);
    let held = node.policy.confirm(&node.all["p0"], &guaranteed("p0", &pod), true);
    node.all.insert("p0".into(), held);
    assert_eq!((used(&node), node.all["p0"].cpus.len()), (5, 4));
}

#[test]
fn nodes_that_serve_one_container_together_serve_others_only_together() {
    let mut node = Node::new(machine(3, 3, 6, 1), json!({}));
    let sizes = [9, 2, 7, 5, 2].map(|size| node.one(json!({"memory": size * GI})));
    assert_eq!(sizes, ["@0-1", "@2", UNEXPECTED, "@2", "@0-1"]);
    let mut node = dual(json!({}));
    assert_eq!([0; 3].map(|_| node.one(json!({"hugepages-2Mi": "1500Mi"}))), ["@0", "@1", UNEXPECTED]);
    let left = node.policy.allocatable_memory().into_iter().map(|it| it.size / GI);
    assert_eq!(Vec::from_iter(left), [2, 7, 2, 8]);
}

#[test]
fn each_topology_policy_admits_what_it_promises() {
    // After two pods, one node has three CPUs left and the other four.
    let outcome = |policy: &str, counts| cpus_for(&mut dual(aligned(policy)), counts).map(|it| it != UNALIGNED);
    assert_eq!(
        ["none", "best-effort", "restricted", "single-numa-node"].map(|it| outcome(it, [4, 4, 6])[2]),
        [true, true, false, false]
    );
    assert_eq!(dual(aligned("best-effort")).one(json!({"cpu": 10})), "1,4-7,9,12-15@0-1");
    assert_eq!(dual(aligned("restricted")).one(json!({"cpu": 10, "memory": 9 * GI})), "1,4-7,9,12-15@0-1");
    assert_eq!(dual(aligned("restricted")).one(json!({"cpu": 10})), UNALIGNED);
    assert_eq!(dual(aligned("single-numa-node")).one(json!({"cpu": 10, "memory": 9 * GI})), UNALIGNED);
    assert_eq!(dual(aligned("single-numa-node")).one(json!({"cpu": 1, "memory": 8 * GI})), "4@1");
}

#[test]
fn the_pod_scope_keeps_containers_together() {
    let pod = |second: u32| [("init", json!({"cpu": 2})), ("a", json!({"cpu": 4})), ("b", json!({"cpu": second}))];
    let whole = json!({"topologyManagerPolicy": "single-numa-node", "topologyManagerScope": "pod"});
    assert_eq!(dual(aligned("single-numa-node")).add(&pod(4)), "1,9@0 1-2,9-10@0 4-5,12-13@1");
    assert_eq!(dual(whole.clone()).add(&pod(4)), "4,12@1 4-5,12-13@1 6-7,14-15@1");
    assert_eq!(dual(whole.clone()).add(&pod(5)), UNALIGNED);
    assert_eq!(dual(whole).add(&[("a", json!({GPU: 1})), ("b", json!({GPU: 2}))]), UNALIGNED);
}

#[test]
fn the_closest_nodes_win_only_where_that_is_asked_for() {
    for (closest, expected) in [("false", "@0-1"), ("true", "@0,2")] {
        let options = json!({"prefer-closest-numa-nodes": closest});
        let fields = json!({"topologyManagerPolicy": "restricted", "topologyManagerPolicyOptions": options});
        assert_eq!(Node::new(machine(2, 4, 8, 1), fields).one(json!({"memory": 9 * GI})), expected);
    }
}

#[test]
fn cpus_and_memory_follow_devices_and_devices_follow_them() {
    let mut node = dual(aligned("single-numa-node"));
    assert_eq!(node.one(json!({"memory": 7 * GI + 1, GPU: 1})), "@1+1a");
    assert_eq!(node.one(json!({GPU: 1})), "@0+0a");
    assert_eq!(node.one(json!({GPU: 2})), UNALIGNED);
    assert_eq!(node.one(json!({GPU: 1})), "@0+0b");
    assert_eq!(node.add(&[("init", json!({GPU: 1})), ("app", json!({"cpu": 2, GPU: 1}))]), "@1+1b 4,12@1+1b");
    assert_eq!(node.one(json!({GPU: 1})), format!("container \"app\" waits for 1 of {GPU}; healthy and free: 0"));
}

#[test]
fn the_largest_machine_is_placed_on_when_nothing_aligns() {
    let options = json!({"max-allowable-numa-nodes": "16"});
    let fields = json!({"topologyManagerPolicy": "best-effort", "topologyManagerPolicyOptions": options});
    let placed = Node::new(machine(4, 16, 32, 1), fields).one(json!({"cpu": 3, GPU: 1}));
    assert_eq!(placed, "1-3@0-1+0a");
}

#[test]
fn settings_that_contradict_each_other_or_the_machine_are_refused_by_name() {
    let reserve = |rows: Value| json!({"reservedMemory": rows});
    let topology =
        |options: Value| json!({"topologyManagerPolicy": "restricted", "topologyManagerPolicyOptions": options});
    let both = json!({"distribute-cpus-across-numa": "1", "prefer-align-cpus-by-uncorecache": "1"});
    for (fields, expected) in [
        (json!({"reservedSystemCPUs": ""}), "cpuManagerPolicy: static needs"),
        (json!({"reservedSystemCPUs": "0-"}), "reservedSystemCPUs: \"0-\" is not"),
        (json!({"reservedSystemCPUs": "17-18"}), "reservedSystemCPUs: 17-18 are not all online"),
        (json!({"kubeReservedCgroup": "/k"}), "reservedSystemCPUs: cannot be set together"),
        (json!({"reservedSystemCPUs": "", "kubeReserved": {"cpu": "19"}}), "systemReserved: 19000m of CPU is more"),
        (option("align-by-socket"), "cpuManagerPolicyOptions: align-by-socket is an alpha"),
        (option("fast"), "cpuManagerPolicyOptions: \"fast\" is not"),
        (json!({"cpuManagerPolicyOptions": {"full-pcpus-only": "yes"}}), "full-pcpus-only: \"yes\" is not"),
        (json!({"cpuManagerPolicyOptions": both}), "exclude each other"),
        (json!({"cpuManagerPolicy": "none", "cpuManagerPolicyOptions": both}), "needs cpuManagerPolicy: static"),
        (reserve(json!([])), "memoryManagerPolicy: Static needs"),
        (
            reserve(json!([{"numaNode": 9, "limits": {"memory": "1Gi"}}])),
            "reservedMemory: the machine has no NUMA node 9",
        ),
        (reserve(json!([{"limits": {"memory": "2Gi"}}])), "reservedMemory: adds up to 2Gi"),
        (reserve(json!([{"limits": {"memory": 0}}])), "must be above zero"),
        (reserve(json!([{"limits": {"memory": 1}}, {"limits": {"memory": 1}}])), "is there twice"),
        (reserve(json!([{"limits": {"cpu": 1}}])), "is not memory or huge pages"),
        (reserve(json!([{"limits": {"hugepages-2Mi": "2Mi"}}])), "cannot have huge pages"),
        (topology(json!({})), "topologyManagerPolicy: the machine has 9 NUMA nodes"),
        (topology(json!({"max-allowable-numa-nodes": "7"})), "\"7\" is not a number from 8 up"),
        (topology(json!({"far": "true"})), "topologyManagerPolicyOptions: \"far\" is not"),
    ] {
        let error = policy(machine(9, 9, 18, 1), config(fields)).unwrap_err();
        assert!(error.to_string().contains(expected), "{error}");
    }
    assert!(policy(machine(1, 17, 17, 1), config(json!({}))).unwrap_err().to_string().ends_with("the limit is 16"));
}

#[test]
fn a_file_that_is_cut_altered_or_of_another_policy_or_machine_adds_nothing() {
    let mut node = dual(json!({}));
    node.one(json!({"cpu": 8, "memory": 8 * GI}));
    let smaller = policy(machine(1, 1, 4, 1), config(json!({}))).unwrap();
    for file in File::ALL {
        let bytes = file.encode(&node.policy, &node.all).unwrap();
        let mut all = Holdings::new();
        let mut refusal = |policy, bytes: &[u8]| file.decode(policy, bytes, &mut all).unwrap_err();
        (0..bytes.len()).for_each(|end| drop(refusal(Some(&node.policy), &bytes[..end])));
        let altered = String::from_utf8_lossy(&bytes).replace("app", "apt");
        assert_eq!(refusal(Some(&node.policy), altered.as_bytes()), "its checksum does not match its content".into());
        assert!(refusal(None, &bytes).to_string().starts_with("it is of the policy"));
        assert!(refusal(Some(&smaller), &bytes).to_string().starts_with("it gives pod \"p0\""));
        assert_eq!(all, Holdings::new());
    }
}

#[test]
fn the_kubelets_files_for_no_policy_are_left_alone() {
    let cpu = r#"{"policyName":"none","defaultCpuSet":"","checksum":1353318690}"#;
    let memory = r#"{"policyName":"None","machineState":{},"checksum":4236770233}"#;
    for (file, text) in File::ALL.into_iter().zip([cpu, memory]) {
        assert_eq!(file.decode(None, text.as_bytes(), &mut Holdings::new()), Ok(()));
    }
}

#[test]
fn a_shared_container_that_looks_exclusive_is_told_by_its_spec() {
    let node = Node::new(machine(1, 1, 2, 1), option("strict-cpu-reservation"));
    let pins = Pins { cpus: [1].into(), ..Pins::default() };
    let live = Live { pod: "p".into(), container: "app".into(), pins, cpu_shares: 1024, memory_limit: 1 };
    let mut all = Holdings::new();
    let mut pod = guaranteed("p", &[("app", json!({"cpu": 1}))]);
    node.policy.recover_cpus(&mut all, [&live].into_iter());
    assert_eq!(node.policy.confirm(&all["p"], &pod, true), all["p"]);
    pod.spec.containers[0].resources.limits.remove("memory");
    assert!(node.policy.confirm(&all["p"], &pod, true).is_empty());
}

fn any_node() -> impl Strategy<Value = (Machine, Value)> {
    let shape = prop::sample::select(vec![(1, 1), (2, 2), (1, 2), (2, 4), (2, 1), (3, 3)]);
    let topology = prop::sample::select(vec!["none", "best-effort", "restricted", "single-numa-node"]);
    (shape, 1..3_u32, 1..3_u32, topology, 0..3_u8, any::<[bool; 4]>()).prop_map(
        |(shape, size, threads, topology, way, flags)| {
            let [whole, strict, closest, pod_scope] = flags;
            let fields = json!({
                "cpuManagerPolicyOptions": {
                    "full-pcpus-only": whole.to_string(),
                    "strict-cpu-reservation": strict.to_string(),
                    "distribute-cpus-across-numa": (way == 1).to_string(),
                    "prefer-align-cpus-by-uncorecache": (way == 2).to_string(),
                },
                "topologyManagerPolicy": topology,
                "topologyManagerScope": if pod_scope { "pod" } else { "container" },
                "topologyManagerPolicyOptions": {"prefer-closest-numa-nodes": closest.to_string()},
            });
            (machine(shape.0, shape.1, 2 * size * shape.0.max(shape.1), threads), fields)
        },
    )
}

fn any_containers() -> impl Strategy<Value = Vec<(&'static str, Value)>> {
    let limits =
        (0..6_u32, prop::sample::select(vec![1, 1, 2, 3, 9]), 0..2_u64, prop::sample::select(vec![0, 0, 0, 1, 2]));
    let limits = limits.prop_map(|(cpu, memory, huge, gpus)| {
        json!({"cpu": if cpu == 0 { json!(0.5) } else { json!(cpu) }, "memory": memory * GI / 2, "hugepages-2Mi": huge * GI / 2, GPU: gpus})
    });
    (prop::sample::subsequence(vec!["init", "side", "init2", "other"], 0..=3), prop::collection::vec(limits, 4))
        .prop_map(|(names, limits)| names.into_iter().chain(["app"]).zip(limits).collect())
}

/// What must hold whatever came and went.
fn assert_sound(node: &Node, pods: &[Pod]) {
    let policy = &node.policy;
    let all = &node.all;
    let options = policy.settings.cpu.unwrap();
    let pool = policy.shared_pool(all);
    let mut seen = Ids::new();
    let topology =
        policy.settings.topology.as_ref().filter(|it| it.alignment == crate::settings::Alignment::SingleNumaNode);
    for pod in pods {
        let uid = pod.uid().as_str();
        let mut lasting = Ids::new();
        let mut used = Ids::new();
        for it in members(pod, false) {
            let pins = policy.pins(all, uid, &it.name);
            let count = policy.wanted_cpus(pod, it);
            let own = if pins.exclusive { pins.cpus } else { Ids::new() };
            assert_eq!(own.len(), count);
            assert!([&pool, &seen, &lasting, &policy.reserved].iter().all(|other| own.is_disjoint(other)));
            lasting.extend(own.iter().filter(|_| !is_transient(pod, &it.name)));
            let cpus = || policy.machine.cpus.iter().filter(|it| own.contains(&it.id));
            let cores: Ids = cpus().map(|it| it.core).collect();
            // The option is a check of counts, which a preference for caches or nodes can defeat, as in the kubelet.
            if options.whole_cores && !options.by_cache && !options.across_nodes && policy.settings.topology.is_none() {
                assert_eq!(policy.machine.cpus_where(|it| cores.contains(&it.core)), own);
            }
            let devices = node.devices.iter().filter(|one| one.pod == uid && one.container == it.name);
            let near = devices.flat_map(|it| it.devices.values().flatten()).map(|id| *id as u32);
            used.retain(|_| topology.is_some_and(|it| it.pod_scope));
            used.extend(cpus().map(|it| it.node).chain(near));
            // Memory that fits on no node alone gives no hint, and so is not held to the others' node.
            assert!(topology.is_none() || (used.len() <= 1 && pins.mems.len() == 1), "{used:?} {:?}", pins.mems);
        }
        seen.extend(all[uid].cpus.values().flatten());
        assert!(!policy.lacks(all, pod, false, &node.stock(pod)));
        assert_eq!(policy.confirm(&all[uid], pod, false), all[uid]);
    }
    assert_eq!(&(&seen | &pool) | &policy.reserved, policy.machine.cpus_where(|_| true));
    let banks = policy.banks_with(all);
    let blocks = Vec::from_iter(all.values().flat_map(|it| it.memory.values()).flatten());
    let taken: u64 = banks.values().flat_map(|it| it.memory_map.values()).map(|it| it.reserved).sum();
    assert_eq!(taken, blocks.iter().map(|it| it.size).sum::<u64>(), "more memory is promised than there is");
    assert!(blocks.iter().all(|it| it.nodes.iter().all(|id| banks[id].cells == it.nodes)));
    let mut read = Holdings::new();
    for file in File::ALL {
        file.decode(Some(policy), &file.encode(policy, all).unwrap(), &mut read).unwrap();
    }
    assert_eq!(&read, all);
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn nothing_is_given_twice_and_what_runs_can_be_recovered(
        (machine, fields) in any_node(),
        steps in prop::collection::vec((any_containers(), 0..8_usize), 1..8),
    ) {
        let mut node = Node::new(machine, fields);
        let mut pods = Vec::<Pod>::new();
        for (number, (containers, leaver)) in steps.iter().enumerate() {
            if *leaver < pods.len() {
                let uid = pods.remove(*leaver).uid().to_string();
                node.all.remove(&uid);
                node.devices.retain(|it| it.pod != uid);
            }
            let pod = guaranteed(&number.to_string(), containers);
            pods.extend(node.admit(&pod).is_ok().then_some(pod));
            assert_sound(&node, &pods);
        }
        let policy = &node.policy;
        let mut live = Vec::new();
        let mut rebuilt = Holdings::new();
        for (pod, it) in pods.iter().flat_map(|pod| members(pod, true).map(move |it| (pod, it))) {
            let limits = crate::pod::cgroup::Limits::of(pod, it, &Settings::default());
            let pod = pod.uid().to_string();
            let container = it.name.clone();
            let cpu_shares = limits.cpu_shares;
            let pins = policy.pins(&node.all, &pod, &container);
            live.push(Live { pod, container, pins, cpu_shares, memory_limit: limits.memory as u64 });
        }
        policy.recover_cpus(&mut rebuilt, live.iter());
        policy.recover_memory(&mut rebuilt, live.iter());
        for pod in &pods {
            let mut expected = policy.confirm(&node.all[pod.uid().as_str()], pod, true);
            expected.cpus.retain(|name, _| !is_transient(pod, name));
            prop_assert_eq!(policy.confirm(&rebuilt[pod.uid().as_str()], pod, true), expected);
        }
    }
}
