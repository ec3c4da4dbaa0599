//! Whole nodes: a kubelet's, as it comes and tuned, and holdfast's after `setup`, without its shim and with it.

use std::sync::Arc;
use std::thread::sleep;
use std::time::Duration;

use holdfast_tests::node::{HANDLER, Process};
use holdfast_tests::parts::{checkout, tool};
use holdfast_tests::prelude::*;

use crate::pods::{PODS, Pods, server};
use crate::samples::{Samples, head, short};
use crate::{boot, floor, gauge, services};

const TURNS: u32 = 15;
const BURSTS: usize = 3;
const BOOTS: usize = 3;
const MOST: usize = 110;
/// Go gives freed pages back after a collection that it forces every two minutes.
const REST: Duration = Duration::from_secs(150);
/// With it, pods share the stock shim.
const GROUP: &str = "io.containerd.runc.v2.group";

struct Side {
    _proxy: Option<Process>,
    node: Arc<Node>,
    pods: Vec<Value>,
    start: Samples,
    burst: Samples,
    memory: Samples,
    further: Samples,
    boot: Samples,
}

impl Side {
    fn open(t: &Scope, node: Arc<Node>, proxy: Option<Process>) -> Self {
        node.kill_runtime();
        node.start_runtime();
        node.start_agent();
        t.patch(
            &t.await_node(&node, "its Node", |it| it["kind"] == "Node"),
            json!({"spec": {"podCIDR": node.pod_subnet()}}),
        );
        t.await_node(&node, "Ready", is_ready);
        let spec = json!({"selector": {"app": node.name}, "ports": [{"port": 80}]});
        t.create(json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": node.name}, "spec": spec}));
        t.create(config_map(&node.name, json!({"key": "value"})));
        let (start, burst, memory, further, boot) = Default::default();
        Self { _proxy: proxy, node, pods: Vec::new(), start, burst, memory, further, boot }
    }

    fn of_kubelet(t: &Scope, is_tuned: bool) -> Self {
        let node = t.prepare(NodeSpec { agent: Agent::Kubelet, shim: Shim::Stock, ..NodeSpec::default() });
        if is_tuned {
            let (file, crun) = ("/etc/containerd/config.toml", tool("crun/bin/crun"));
            let keys = format!("runtime_type = 'io.containerd.runc.v2'\npod_annotations = ['{GROUP}']\n");
            node.write(file, node.read(file) + &format!("[{HANDLER}]\n{keys}options.BinaryName = {crun:?}\n"));
        }
        let proxy = services::kube_proxy(t, &node);
        Self::open(t, node, Some(proxy))
    }

    fn set_up(t: &Scope, has_shim: bool) -> Self {
        let node = t
            .prepare(NodeSpec { shim: Shim::Stock, ..NodeSpec::default() }.own(json!({"shim": {"enabled": has_shim}})));
        node.remove_network();
        node.sh(&format!("PATH={}:$PATH {} setup; sync -f /var", quote(tool("crun/bin")), quote(node.cli_program())));
        Self::open(t, node, None)
    }

    fn pod(&self, name: &str, volume: Value) -> Value {
        let own = &self.node.name;
        let meta = json!({"labels": {"app": own}, "annotations": {GROUP: "all"}});
        merge(server(&format!("{own}-{name}"), volume, json!({})), json!({"metadata": meta}))
    }

    fn add(&mut self, pods: &Pods<'_>, prefix: &str, count: usize) -> Duration {
        let each = |n| self.pod(&format!("{prefix}-{n}"), json!({"configMap": {"name": self.node.name}}));
        let (more, took) = pods.start(&self.node, (0..count).map(each));
        self.pods.extend(more);
        took
    }

    fn weight(&self) -> f64 {
        gauge::memory_by_program(&self.node).values().sum()
    }
}

/// Each comes first as often as the others.
fn in_turn(sides: &mut [Side], round: usize, mut work: impl FnMut(&mut Side)) {
    (0..sides.len()).for_each(|it| work(&mut sides[(it + round) % sides.len()]));
}

fn time_starts(t: &Scope, pods: &Pods<'_>, sides: &mut [Side]) -> Samples {
    let bare = t.standalone(NodeSpec { shim: Shim::Stock, ..NodeSpec::default() });
    let mut floor = Samples::default();
    for turn in 0..TURNS {
        let pause = Duration::from_millis(500) + Duration::from_secs(1) * turn / TURNS;
        in_turn(sides, turn as usize, |side| {
            sleep(pause);
            let (one, took) = pods.start(&side.node, [side.pod(&format!("one-{turn}"), Value::Null)]);
            side.start.time(took);
            pods.delete(&one);
        });
        sleep(pause);
        floor.time(floor::time(&bare, &format!("floor-{turn}"), 1));
    }
    for round in 0..BURSTS {
        in_turn(sides, round, |side| {
            pods.delete(&std::mem::take(&mut side.pods));
            sleep(Duration::from_secs(3));
            let took = side.add(pods, &format!("burst-{round}"), PODS);
            side.burst.time(took);
        });
    }
    floor
}

fn weigh(pods: &Pods<'_>, sides: &mut [Side]) {
    sleep(REST);
    for side in &mut *sides {
        let parts = gauge::memory_by_program(&side.node).into_iter().map(|(name, it)| format!("{name} {}", short(it)));
        println!("{} holds {}", side.node.name, Vec::from_iter(parts).join(", "));
        side.memory.add(side.weight());
    }
    in_turn(sides, 0, |side| _ = side.add(pods, "more", MOST - PODS));
    sleep(REST);
    in_turn(sides, 0, |side| side.further.add((side.weight() - side.memory.median()) / (MOST - PODS) as f64));
    in_turn(sides, 0, |side| _ = pods.delete(&side.pods.split_off(PODS)));
}

pub fn run(t: &Scope) -> bool {
    sh(&format!("{} apply -k {}", t.cluster().kubectl(), quote(checkout("deploy"))));
    let pods = Pods::follow(t);
    let mut sides =
        [Side::of_kubelet(t, false), Side::of_kubelet(t, true), Side::set_up(t, false), Side::set_up(t, true)];
    let floor = time_starts(t, &pods, &mut sides);
    weigh(&pods, &mut sides);
    for round in 0..BOOTS {
        in_turn(&mut sides[2..], round, |side| {
            let addresses = Vec::from_iter(side.pods.iter().map(|it| side.node.pod_ip(it).unwrap()));
            side.boot.time(boot::time(&side.node, &addresses)[1]);
        });
    }

    let [kubelet, _, stock, _] = &sides;
    type Row = (&'static str, fn(&Side) -> &Samples, f64, &'static str, f64);
    let rows: [Row; 5] = [
        ("The node's memory, 30 pods (MiB)", |it| &it.memory, kubelet.memory.median(), " of the kubelet's", 0.2),
        ("Each further pod (MiB)", |it| &it.further, 1.0, " MiB", 0.5),
        ("Pod created to Ready (ms)", |it| &it.start, floor.median(), " of the stock runtime alone", 0.9),
        ("30 pods to all Ready (ms)", |it| &it.burst, kubelet.burst.median(), " of the kubelet's", 0.45),
        ("Power to 30 pods serving (ms)", |it| &it.boot, stock.boot.median(), " of that with the stock shim", 0.5),
    ];
    head("Median (p99, spread) | kubelet | kubelet, tuned | holdfast, stock shim | holdfast | That is | Limit");
    let report = |(title, of, base, unit, most): Row| {
        let (all, share) = (sides.each_ref().map(|it| of(it).summary()).join(" | "), of(&sides[3]).median() / base);
        println!("| {title} | {all} | {}{unit} | {most}{} |", short(share), if share > most { ", missed" } else { "" });
        share <= most
    };
    let holds = rows.map(report) == [true; 5];
    println!("\nThe stock runtime alone starts a pod in {} ms.", floor.summary());
    holds
}
