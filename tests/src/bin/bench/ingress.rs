//! The ingress beside nginx on one core, its memory with 1,000 routes, and one change among 10,000.

use std::ops::Range;
use std::thread::sleep;
use std::time::{Duration, Instant};

use holdfast_tests::cluster;
use holdfast_tests::fleet::{self, Replica};
use holdfast_tests::prelude::*;
use holdfast_tests::world::CLOUD_IP;
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;

use crate::samples::{Samples, head, short};
use crate::{gauge, nginx};

const ROUNDS: usize = 5;
const LEAST_SHARE: f64 = 0.8;
const MOST_MIB: f64 = 25.0;
/// A name that wrk can resolve, and so send in its handshake.
const HOST: &str = "localhost";

/// What is started meanwhile stays on the nth of the cores that the run may use.
fn on_core<T>(nth: usize, start: impl FnOnce() -> T) -> T {
    let own = Pid::from_raw(0);
    let mut one = CpuSet::new();
    let all = sched_getaffinity(own).unwrap();
    one.set((0..CpuSet::count()).filter(|it| all.is_set(*it).unwrap()).nth(nth).unwrap()).unwrap();
    sched_setaffinity(own, &one).unwrap();
    let started = start();
    sched_setaffinity(own, &all).unwrap();
    started
}

fn route(number: usize, prefix: &str) -> Value {
    let routes = json!([{"match": prefix, "services": [{"name": format!("web-{}", number % 1000), "port": 80}], "permitInsecure": true}]);
    let host = if number == 0 {
        json!({"fqdn": HOST, "tls": {"secretName": "tls"}})
    } else {
        json!({"fqdn": format!("host-{number}.example")})
    };
    let spec = json!({"virtualhost": host, "routes": routes});
    json!({"apiVersion": "contour.heptio.com/v1beta1", "kind": "IngressRoute", "metadata": {"name": format!("route-{number}")}, "spec": spec})
}

/// Each of the first thousand has a Service and an EndpointSlice of its own.
fn add_routes(t: &Scope, numbers: Range<usize>, backend: u16) {
    for number in numbers {
        if number < 1000 {
            let metadata = json!({"name": format!("web-{number}"), "labels": {"kubernetes.io/service-name": format!("web-{number}")}});
            t.create(
                json!({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": {"ports": [{"port": 80}]}}),
            );
            let ports = json!([{"port": backend}]);
            let endpoints = json!([{"addresses": [CLOUD_IP]}]);
            t.create(json!({"apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice", "metadata": metadata, "addressType": "IPv4", "ports": ports, "endpoints": endpoints}));
        }
        t.create(route(number, "/"));
    }
}

/// Until the last by name has its status.
fn await_statuses(t: &Scope, last: usize) {
    let last = merge(route(last, "/"), json!({"metadata": {"namespace": t.namespace()}}));
    find_within(Duration::from_secs(900), "every status", || t.current(&last)["status"].as_object().map(drop));
    sleep(Duration::from_secs(12));
}

/// Requests a second, the 99th percentile in milliseconds, and the proxy's CPU for each request in microseconds.
fn load(proxy: &Replica, url: &str) -> [f64; 3] {
    let before = gauge::cpu(proxy.pid());
    let told = on_core(0, || sh(&format!("wrk --threads 1 --connections 64 --duration 4s --latency {url}")));
    assert!(!told.contains("Non-2xx") && !told.contains("Socket errors"), "{told}");
    let word =
        |line: &str, at: usize| told.lines().find(|it| it.contains(line)).unwrap().split_whitespace().nth(at).unwrap();
    let late = word(" 99%", 1);
    let late = late.trim_end_matches(char::is_alphabetic).parse::<f64>().unwrap()
        * if late.ends_with("us") {
            1e-3
        } else if late.ends_with("ms") {
            1.0
        } else {
            1e3
        };
    [
        word("Requests/sec", 1).parse().unwrap(),
        late,
        (gauge::cpu(proxy.pid()) - before) * 1e6 / word("requests in", 0).parse::<f64>().unwrap(),
    ]
}

pub fn run(t: &Scope) -> bool {
    let kubectl = t.cluster().kubectl();
    let [backend, plain, secure, peer_plain, peer_secure] = [(); 5].map(|()| fleet::port());
    sh(&format!(
        "{} crds | {kubectl} apply -f -; {kubectl} wait --for condition=Established crd --all",
        quote(fleet::program("ingress"))
    ));
    cluster::certify("site", "/CN=site", &format!("DNS:{HOST}"));
    t.create(json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "tls"}, "data": {"tls.crt": fleet::encoded("site.crt"), "tls.key": fleet::encoded("site.key")}}));
    let _backend = on_core(0, || {
        nginx::start(backend, &format!("server {{ listen {backend}; return 200 {}; }}", "x".repeat(1024)))
    });
    let peer = format!(
        "upstream web {{ server {CLOUD_IP}:{backend}; keepalive 256; keepalive_requests 100000000; }}
         proxy_set_header Host $host; proxy_set_header X-Forwarded-For $remote_addr; proxy_set_header X-Forwarded-Proto $scheme;
         server {{ listen {peer_plain}; listen {peer_secure} ssl; ssl_certificate site.crt; ssl_certificate_key site.key; location / {{ proxy_pass http://web; }} }}"
    );
    add_routes(t, 0..1000, backend);
    let (peer, ingress) =
        on_core(1, || (nginx::start(peer_plain, &peer), Replica::ingress(&t.cluster().admin, [plain, secure], &[])));
    await_statuses(t, 999);

    head("Medians of five runs | Requests a second | nginx | Ratio | p99 (ms) | nginx | CPU for each (µs) | nginx");
    let mut is_within = true;
    for (scheme, ports) in [("http", [plain, peer_plain]), ("https", [secure, peer_secure])] {
        let mut figures: [[Samples; 3]; 2] = Default::default();
        for side in (0..2 * ROUNDS).map(|it| it % 2) {
            let measured = load([&ingress, &peer][side], &format!("{scheme}://{HOST}:{}/", ports[side]));
            figures[side].iter_mut().zip(measured).for_each(|(all, one)| all.add(one));
        }
        let [ours, theirs] = figures.map(|it| it.map(|it| it.median()));
        let cells = [ours[0], theirs[0], ours[0] / theirs[0], ours[1], theirs[1], ours[2], theirs[2]];
        println!("| {} | {} |", scheme.to_uppercase(), cells.map(short).join(" | "));
        is_within &= cells[2] >= LEAST_SHARE;
    }
    let [memory, peak] = ["VmRSS", "VmHWM"].map(|it| gauge::field(ingress.pid(), it));
    println!(
        "\nWith 1,000 routes it holds {} MiB after that load, and has held {} at most.",
        short(memory),
        short(peak)
    );

    drop(ingress);
    add_routes(t, 1000..10_000, backend);
    let ingress = Replica::ingress(&t.cluster().admin, [plain, secure], &[]);
    await_statuses(t, 9999);
    let changed = t.current(&merge(route(0, "/"), json!({"metadata": {"namespace": t.namespace()}})));
    let mut times = Samples::default();
    let http: ureq::Agent = ureq::Agent::config_builder().build().into();
    t.patch(&changed, json!({"spec": route(0, "/none")["spec"]}));
    for prefix in (0..15).map(|it| format!("/{it}/")) {
        sleep(Duration::from_secs(1));
        let began = Instant::now();
        t.patch(&changed, json!({"spec": route(0, &prefix)["spec"]}));
        while http.get(format!("http://{HOST}:{plain}{prefix}")).call().is_err() {
            sleep(Duration::from_millis(1));
        }
        times.time(began.elapsed());
    }
    let held = short(gauge::field(ingress.pid(), "VmRSS"));
    println!(
        "With 10,000 it holds {held} MiB, and serves a change {} ms after it is sent to the API server.",
        times.summary()
    );
    is_within && memory <= MOST_MIB
}
