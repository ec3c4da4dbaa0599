//! Two agents on the same work. They take turns sample by sample and idle through the same minutes, so that a busy
//! machine treats both alike.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::thread::sleep;
use std::time::{Duration, Instant};

use holdfast_tests::doubles::{CsiDriver, Registrar, Staging};
use holdfast_tests::parts::checkout;
use holdfast_tests::prelude::*;

use crate::gauge::{self, Reading};
use crate::pods::{PODS, Pods, SETTLING, State, server};
use crate::samples::{Samples, head, short};
use crate::{chart, floor};

const TURNS: u32 = 15;
const BURSTS: usize = 3;
/// Both agents have work that comes every five minutes.
const IDLE_TIME: Duration = Duration::from_secs(300);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Row {
    Empty,
    Full,
    Peak,
    Cpu,
    AllCpu,
    Start,
    ClaimStart,
    Burst,
    Killed,
    Deleted,
    Settings,
    Registered,
    Uplink,
    Written,
    Binary,
}

#[derive(Clone, Copy)]
enum Bound {
    None,
    OfKubelet(f64),
    OfFloor(f64),
    Itself(f64),
}

const ROWS: [(Row, &str, Bound); 15] = [
    (Row::Empty, "Memory held, no pods (MiB)", Bound::OfKubelet(0.17)),
    (Row::Full, "Memory held, 30 pods (MiB)", Bound::OfKubelet(0.17)),
    (Row::Peak, "Resident peak (MiB)", Bound::None),
    (Row::Cpu, "Idle CPU, the agent (% of a core)", Bound::OfKubelet(0.03)),
    (Row::AllCpu, "Idle CPU, with the runtime (%)", Bound::OfKubelet(0.10)),
    (Row::Start, "Pod created to Ready (ms)", Bound::OfFloor(1.6)),
    (Row::ClaimStart, "The same with a CSI volume (ms)", Bound::OfFloor(1.8)),
    (Row::Burst, "30 pods created to all Ready (ms)", Bound::OfKubelet(0.70)),
    (Row::Killed, "Container killed to not Ready (ms)", Bound::OfKubelet(0.20)),
    (Row::Deleted, "CSI pod deleted to gone (ms)", Bound::OfKubelet(0.25)),
    (Row::Settings, "ConfigMap changed to in all pods (ms)", Bound::OfKubelet(0.01)),
    (Row::Registered, "CSI socket to registered (ms)", Bound::Itself(50.0)),
    (Row::Uplink, "Idle uplink (MiB a day)", Bound::OfKubelet(0.20)),
    (Row::Written, "Idle disk writes (MiB a day)", Bound::Itself(0.0)),
    (Row::Binary, "Binary (MiB)", Bound::OfKubelet(0.30)),
];

struct Side {
    // These hold the node's disk, so they go before it.
    driver: (CsiDriver, Option<Registrar>),
    node: Arc<Node>,
    claim: Value,
    many: Vec<Value>,
    samples: BTreeMap<Row, Samples>,
}

impl Side {
    fn open(t: &Scope, agent: Agent) -> Self {
        let size = agent.program().metadata().unwrap().len();
        let node = t.boot(NodeSpec { agent, ..NodeSpec::default() });
        let driver = CsiDriver::start(&node, &format!("{}.example", node.name), Staging::Stages);
        driver.declare(t, json!({}));
        t.create(config_map(&node.name, json!({"key": "old"})));
        let claim = driver.claim(t, &node.name, json!({}));
        let mut side = Self { driver: (driver, None), node, claim, many: Vec::new(), samples: BTreeMap::new() };
        side.row(Row::Binary).add(size as f64 / gauge::MIB);
        side
    }

    fn row(&mut self, row: Row) -> &mut Samples {
        self.samples.entry(row).or_default()
    }

    fn weigh(&mut self, row: Row, scale: fn(&Node) -> f64) {
        let weight = scale(&self.node);
        self.row(row).add(weight);
    }

    /// `pause` spreads the samples over any loop of one second.
    fn turn(&mut self, pods: &Pods<'_>, number: u32, pause: Duration) {
        let node = self.node.clone();
        if number < 5 {
            self.driver.1 = None;
            sleep(pause + Duration::from_secs(1));
            let began = Instant::now();
            let registrar = self.driver.1.insert(self.driver.0.register());
            soon(|| !registrar.script.calls("NotifyRegistrationStatus").is_empty());
            self.row(Row::Registered).time(began.elapsed());
        }
        sleep(pause);
        let once = merge(
            server(&format!("{}-plain-{number}", node.name), Value::Null, json!({})),
            json!({"spec": {"restartPolicy": "Never"}}),
        );
        let (plain, took) = pods.start(&node, [once]);
        self.row(Row::Start).time(took);
        let id = node.await_running(&plain[0]);
        let pid = node.sh(&format!("ctr -n k8s.io tasks ls | awk '/^{id}/ {{print $2}}'"));
        sleep(pause);
        node.sh(&format!("kill -KILL {pid}"));
        let killed = Instant::now();
        self.row(Row::Killed).time(pods.until(&plain, State::Unready, killed));
        pods.delete(&plain);

        sleep(pause);
        let (user, took) =
            pods.start(&node, [server(&format!("{}-csi-{number}", node.name), self.claim.clone(), json!({}))]);
        self.row(Row::ClaimStart).time(took);
        sleep(pause);
        self.row(Row::Deleted).time(pods.delete(&user));
    }

    fn burst(&mut self, pods: &Pods<'_>, number: usize) {
        pods.delete(&self.many);
        sleep(Duration::from_secs(3));
        let name = &self.node.name;
        let each = |n| server(&format!("{name}-many-{number}-{n}"), json!({"configMap": {"name": name}}), json!({}));
        let (many, took) = pods.start(&self.node, (0..PODS).map(each));
        self.many = many;
        self.row(Row::Burst).time(took);
    }

    fn idled(&mut self, before: &Reading) {
        let rates = before.rates(&self.node);
        let rows = [
            (Row::Cpu, rates.agent),
            (Row::AllCpu, rates.with_runtime),
            (Row::Uplink, rates.uplink),
            (Row::Written, rates.written),
        ];
        rows.into_iter().for_each(|(row, value)| self.row(row).add(value));
        self.weigh(Row::Full, gauge::memory);
        self.weigh(Row::Peak, gauge::peak);
    }

    fn change_settings(&mut self, t: &Scope) {
        let file = |pod: &Value| {
            format!("/var/lib/kubelet/pods/{}/volumes/kubernetes.io~configmap/v/key", text(&pod["metadata"]["uid"]))
        };
        let files = Vec::from_iter(self.many.iter().map(file));
        let began = Instant::now();
        t.api().patch(
            &format!("/api/v1/namespaces/{}/configmaps/{}", t.namespace(), self.node.name),
            &json!({"data": {"key": "new"}}),
        );
        soon(|| files.iter().all(|file| self.node.read(file) == "new"));
        self.row(Row::Settings).time(began.elapsed());
    }
}

/// Polls more often than a test does, for a time that is measured.
fn soon(is_so: impl Fn() -> bool) {
    let began = Instant::now();
    while !is_so() {
        assert!(began.elapsed() < Duration::from_secs(300), "a measurement never ended");
        sleep((began.elapsed() / 50).clamp(Duration::from_millis(1), Duration::from_millis(100)));
    }
}

/// The samples of the agent and of the kubelet, and the floor's for one pod and for a burst.
type Measured = ([BTreeMap<Row, Samples>; 2], [Samples; 2]);

fn measure(t: &Scope, agent: Agent) -> Measured {
    let pods = Pods::follow(t);
    let bare = t.standalone(NodeSpec::default());
    let mut floors = <[Samples; 2]>::default();
    let mut sides = [agent, Agent::Kubelet].map(|agent| Side::open(t, agent));
    sleep(Duration::from_secs(10));
    sides.iter_mut().for_each(|it| it.weigh(Row::Empty, gauge::memory));
    for number in 0..TURNS {
        let pause = Duration::from_millis(500) + Duration::from_secs(1) * number / TURNS;
        [number % 2, 1 - number % 2].into_iter().for_each(|side| sides[side as usize].turn(&pods, number, pause));
        sleep(pause);
        floors[0].time(floor::time(&bare, &format!("floor-{number}"), 1));
    }
    for number in 0..BURSTS {
        [number % 2, 1 - number % 2].into_iter().for_each(|side| sides[side].burst(&pods, number));
        sleep(Duration::from_secs(3));
        floors[1].time(floor::time(&bare, &format!("floors-{number}"), PODS));
    }
    sleep(SETTLING * 2);
    let before = sides.each_ref().map(|it| Reading::of(&it.node));
    sleep(IDLE_TIME);
    sides.iter_mut().zip(&before).for_each(|(side, before)| side.idled(before));
    sides.iter_mut().for_each(|it| it.change_settings(t));
    (sides.map(|it| it.samples), floors)
}

/// Prints the table. Returns each row's share of the kubelet's, and whether all are within their bounds.
fn report(first: &str, ([ours, theirs], [floors, bursts]): Measured) -> (Vec<(&'static str, f64)>, bool) {
    head(&format!("Median (p99, spread) | {first} | kubelet | Ratio | Limit"));
    let mut shares = Vec::new();
    let mut holds = true;
    for (row, title, bound) in ROWS {
        let value = ours[&row].median();
        let other = theirs[&row].median();
        let floor = floors.median();
        let share = (other > 0.0).then(|| value / other);
        let (most, said) = match bound {
            Bound::None => (f64::INFINITY, String::new()),
            Bound::OfKubelet(most) => (most * other, format!("A ratio of {most}")),
            Bound::OfFloor(most) => {
                (most * floor, format!("{most} times the runtime alone; this is {:.2} times", value / floor))
            }
            Bound::Itself(most) => (most, format!("{most}, in this row's unit")),
        };
        let ratio = share.map(short).unwrap_or_default();
        let mark = if value > most { ", missed" } else { "" };
        println!("| {title} | {} | {} | {ratio} | {said}{mark} |", ours[&row].summary(), theirs[&row].summary());
        shares.extend(share.map(|share| (title.split(" (").next().unwrap_or(title), share)));
        holds &= value <= most;
    }
    println!("| The runtime alone starts a pod (ms) | {} | | | |", floors.summary());
    let least = short(bursts.median() / theirs[&Row::Burst].median());
    println!("| The runtime alone starts 30 pods (ms) | {} | | {least} | |", bursts.summary());
    (shares, holds)
}

pub fn beside_kubelet(t: &Scope) -> bool {
    let (shares, holds) = report("holdfast", measure(t, Agent::chosen()));
    std::fs::write(checkout("docs/reference/performance.svg"), chart::bars(&shares)).unwrap();
    holds
}

/// Shows how far apart two equal sides come out. It has no bounds.
pub fn kubelet_twice(t: &Scope) -> bool {
    report("kubelet", measure(t, Agent::Kubelet));
    true
}
