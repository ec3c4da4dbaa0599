//! The agent's rules for Services beside kube-proxy's, in its nftables mode.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::thread::sleep;
use std::time::{Duration, Instant};

use holdfast_tests::node::{Frozen, Process};
use holdfast_tests::parts::kubernetes;
use holdfast_tests::prelude::*;
use holdfast_tests::world::CLOUD_IP;
use nix::sched::{CloneFlags, setns};
use nix::unistd::Pid;

use crate::gauge;
use crate::pods::SETTLING;
use crate::samples::{Samples, head, short};

const SIZES: [usize; 2] = [100, 5000];
const ENDPOINTS: usize = 3;
const PORTS: [u16; 2] = [18080, 18081];
const STARTS: usize = 5;
const CHANGES: usize = 15;
const BATCHES: usize = 20;
/// kube-proxy puts off a change that comes within a second of the last.
const REST: Duration = Duration::from_secs(2);

struct Side {
    node: Arc<Node>,
    is_ours: bool,
    is_running: bool,
    proxy: Option<Process>,
}

pub fn kube_proxy(t: &Scope, node: &Node) -> Process {
    let program = kubernetes("kube-proxy");
    let kubeconfig = format!("--kubeconfig={}", t.cluster().admin.display());
    let flags =
        ["--proxy-mode=nftables", "--cluster-cidr=10.202.0.0/16", "--conntrack-max-per-core=0", "--oom-score-adj=0"];
    node.spawn("kube-proxy", &[&[program.to_str().unwrap(), &kubeconfig], &flags[..]].concat())
}

/// Runs it in a node's network.
pub fn inside<T: Send>(node: &Node, work: impl FnOnce() -> T + Send) -> T {
    let network = std::fs::File::open(format!("/proc/{}/ns/net", node.runtime_pid())).unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| setns(network, CloneFlags::CLONE_NEWNET).map(|()| work())).join().unwrap().unwrap()
    })
}

/// The port of the backend that answers.
fn call(address: SocketAddr, patience: Duration) -> Option<u16> {
    let mut port = [0; 2];
    TcpStream::connect_timeout(&address, patience).ok()?.read_exact(&mut port).ok()?;
    Some(u16::from_be_bytes(port))
}

impl Side {
    fn pid(&self) -> Pid {
        self.proxy.as_ref().map_or_else(|| self.node.with_agent(|it| it.pid()), Process::pid)
    }

    fn freeze(&self) -> Frozen {
        self.proxy.as_ref().map_or_else(|| self.node.with_agent(|it| it.freeze()), Process::freeze)
    }

    /// Leaves it with no rules and no records.
    fn stop(&mut self) {
        if std::mem::take(&mut self.is_running) && self.is_ours {
            self.node.kill_agent();
        }
        self.proxy = None;
        self.node.sh("nft flush ruleset; rm -rf /var/lib/kubelet/holdfast/store/v1/dns");
    }

    fn start(&mut self, t: &Scope) {
        self.is_running = true;
        if self.is_ours {
            return self.node.start_agent();
        }
        self.proxy = Some(kube_proxy(t, &self.node));
    }

    /// From the start of `cause` until a new connection reaches this port.
    fn time(node: &Node, address: SocketAddr, port: u16, step: Duration, cause: impl FnOnce()) -> Duration {
        std::thread::scope(|scope| {
            let began = Instant::now();
            let poll = move || {
                while call(address, step.max(Duration::from_millis(5))) != Some(port) {
                    assert!(began.elapsed() < Duration::from_secs(300), "{address} does not answer");
                    sleep(step);
                }
                began.elapsed()
            };
            let caller = scope.spawn(move || inside(node, poll));
            cause();
            caller.join().unwrap()
        })
    }
}

/// Returns its address, and its slice.
fn add_service(t: &Scope, name: &str, addresses: &[String]) -> (SocketAddr, Value) {
    let service = t.create(
        json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": name}, "spec": {"ports": [{"port": 80}]}}),
    );
    let endpoints = Vec::from_iter(addresses.iter().map(|it| json!({"addresses": [it], "nodeName": "elsewhere"})));
    let slice = t.create(json!({"apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice", "addressType": "IPv4",
        "metadata": {"name": name, "labels": {"kubernetes.io/service-name": name}},
        "ports": [{"name": "", "port": PORTS[0]}], "endpoints": endpoints}));
    (SocketAddr::new(text(&service["spec"]["clusterIP"]).parse().unwrap(), 80), slice)
}

pub fn run(t: &Scope) -> bool {
    for port in PORTS {
        let listener = TcpListener::bind((CLOUD_IP, port)).unwrap();
        std::thread::spawn(move || {
            listener.incoming().flatten().for_each(|mut it| drop(it.write_all(&port.to_be_bytes())))
        });
    }
    let own = json!({"services": {"enabled": true, "podRanges": ["10.202.0.0/16"]}});
    let mut sides = [true, false].map(|is_ours| {
        let node = t.boot(NodeSpec::default().own(if is_ours { own.clone() } else { Value::Null }));
        t.grant(&node, "dns");
        Side { node, is_ours, is_running: is_ours, proxy: None }
    });
    let (address, slice) = add_service(t, "called", &[CLOUD_IP.into()]);
    let mut port = PORTS[0];
    let mut made = 1;
    let mut is_within = true;
    for size in SIZES {
        // Neither is to work through the changes meanwhile.
        sides.iter_mut().for_each(Side::stop);
        for n in std::mem::replace(&mut made, size)..size {
            let addresses =
                Vec::from_iter((0..ENDPOINTS).map(|it| format!("10.{}.{}.{}", 100 + it, n / 250, n % 250 + 1)));
            add_service(t, &format!("other-{n}"), &addresses);
        }
        sleep(SETTLING / 4);
        let [mut starts, mut changes, mut calls, mut memory] = <[[Samples; 2]; 4]>::default();
        for _ in 0..STARTS {
            for (side, samples) in sides.iter_mut().zip(&mut starts) {
                side.stop();
                sleep(REST);
                let node = side.node.clone();
                samples.time(Side::time(&node, address, port, Duration::from_millis(2), || side.start(t)));
                sleep(REST * 3);
            }
        }
        // A call from before the rules leaves an entry, which would lead a later call from the same port astray.
        sides.iter().for_each(|it| drop(it.node.sh("conntrack --flush")));
        for turn in 0..2 * CHANGES {
            let frozen = sides[1 - turn % 2].freeze();
            port = PORTS[usize::from(port == PORTS[0])];
            let change = || t.patch(&slice, json!({"ports": [{"name": "", "port": port}]}));
            changes[turn % 2].time(Side::time(
                &sides[turn % 2].node,
                address,
                port,
                Duration::from_micros(300),
                change,
            ));
            drop(frozen);
            sleep(REST);
        }
        for turn in 0..2 * BATCHES {
            let samples = &mut calls[turn % 2];
            inside(&sides[turn % 2].node, || {
                for _ in 0..200 {
                    let began = Instant::now();
                    assert_eq!(call(address, REST), Some(port), "in turn {turn}");
                    samples.add(began.elapsed().as_secs_f64() * 1e6);
                }
            });
        }
        sleep(SETTLING * 2);
        sides.iter().zip(&mut memory).for_each(|(side, samples)| samples.add(gauge::memory_of(side.pid())));
        head(&format!("{size} Services: median (p99, spread) | holdfast | kube-proxy | Ratio | Limit"));
        for (title, [ours, theirs], limit) in [
            ("Memory held (MiB)", memory, 0.25),
            ("An endpoint's change to the first connection (ms)", changes, 0.5),
            ("A start to all rules in force (ms)", starts, 0.5),
            ("A connection (µs)", calls, 1.0),
        ] {
            let ratio = ours.median() / theirs.median();
            println!("| {title} | {} | {} | {} | {limit} |", ours.summary(), theirs.summary(), short(ratio));
            is_within &= ratio <= limit;
        }
    }
    is_within
}
