//! One tunnel server: what 5,000 nodes cost it, and what it adds to a stream from a real agent.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use holdfast_http::tls::Identity;
use holdfast_http::tunnel::{PROTOCOL, node, pause};
use holdfast_http::{Io, pem};
use holdfast_tests::fleet::Replica;
use holdfast_tests::prelude::*;
use holdfast_tests::world::CLOUD_IP;
use holdfast_tests::{cluster, world};
use nix::sched::{CloneFlags, setns};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rustls::pki_types::PrivateKeyDer;
use tokio::io::AsyncWriteExt;
use tokio::sync::watch;
use tokio_rustls::TlsConnector;

use crate::gauge::{self, MIB};
use crate::samples::{Samples, head, short};

const NODES: usize = 5000;
const MOST_KIB: f64 = 100.0;
const PORT: u16 = 7007;
const BULK: usize = 256 << 20;
/// What each simulated node sends down each stream.
const PAGE: usize = 32 << 10;

/// A server that trusts these authorities, and has the socket `bench.sock`.
pub fn server(t: &Scope, authorities: &str) -> Replica {
    let admin = &t.cluster().admin;
    cluster::certify("tunnel", "/CN=tunnel", &format!("IP:{CLOUD_IP}"));
    Replica::tunnel(admin, &[format!("--client-ca-file={authorities}"), "--socket=bench.sock".into()])
}

fn open(target: &str) -> UnixStream {
    let mut stream = UnixStream::connect(world::folder().join("bench.sock")).unwrap();
    stream.write_all(format!("CONNECT {target} HTTP/1.1\r\n\r\n").as_bytes()).unwrap();
    let mut answer = Vec::new();
    let mut byte = [0];
    while !answer.ends_with(b"\r\n\r\n") {
        stream.read_exact(&mut byte).unwrap();
        answer.extend(byte);
    }
    assert!(answer.starts_with(b"HTTP/1.1 200"), "{}", String::from_utf8_lossy(&answer));
    stream
}

/// Each has a certificate of its own.
fn credentials() -> Vec<(String, TlsConnector)> {
    let mut params = CertificateParams::default();
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    let authority = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
    fs::write(world::folder().join("simulated.crt"), authority.pem()).unwrap();
    let roots = pem::roots(&cluster::authority()).unwrap();
    let one = |number| {
        let name = format!("simulated-{number}");
        let mut params = CertificateParams::default();
        let key = KeyPair::generate().unwrap();
        params.distinguished_name.push(DnType::CommonName, format!("system:node:{name}"));
        params.distinguished_name.push(DnType::OrganizationName, "system:nodes");
        let chain = vec![params.signed_by(&key, &authority).unwrap().into()];
        let identity = Identity::new(chain, PrivateKeyDer::Pkcs8(key.serialize_der().into())).unwrap();
        let mut tls = identity.client(roots.clone()).unwrap();
        tls.alpn_protocols = vec![PROTOCOL.into()];
        (name, Arc::new(tls).into())
    };
    (0..NODES).map(one).collect()
}

/// The agent's own end of the protocol. It dials at each signal with no pause, and pauses only after a failure.
async fn simulate((name, tls): (String, TlsConnector), address: String, mut signal: watch::Receiver<()>) {
    let dial = async || {
        let stream = tokio::net::TcpStream::connect(&address).await.ok()?;
        stream.set_nodelay(true).ok()?;
        let mut io: Io = Box::new(tls.connect(CLOUD_IP.try_into().ok()?, stream).await.ok()?);
        node::greet(&mut io, &name).await.ok().map(|()| io)
    };
    let page = |_| async {
        let (mut near, far) = tokio::io::duplex(PAGE);
        near.write_all(&[0; PAGE]).await.unwrap();
        Ok(Box::new(far) as Io)
    };
    while signal.changed().await.is_ok() {
        for failures in 0.. {
            if let Some(io) = dial().await {
                node::serve(io, page).await;
                break;
            }
            tokio::time::sleep(pause(failures, fastrand::f64())).await;
        }
    }
}

pub fn allow_many_files() {
    getrlimit(Resource::RLIMIT_NOFILE).and_then(|(_, most)| setrlimit(Resource::RLIMIT_NOFILE, most, most)).unwrap();
}

fn crowd(t: &Scope) -> bool {
    allow_many_files();
    t.cluster();
    let all = credentials();
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let signal = watch::Sender::new(());
    let mut server = server(t, "simulated.crt");
    all.into_iter().for_each(|it| drop(runtime.spawn(simulate(it, server.address.clone(), signal.subscribe()))));
    head(
        "5,000 nodes | All connected (s) | The server's CPU (s) | Its memory (MiB) | After a stream to each | For each node (KiB)",
    );
    let mut is_within = true;
    for title in ["Dial at once", "Again, after the server was killed"] {
        let began = Instant::now();
        signal.send_replace(());
        until("every tunnel", || server.metric("holdfast_tunnel_nodes") == NODES as f64);
        let took = began.elapsed();
        let cpu = gauge::cpu(server.pid());
        let idle = gauge::field(server.pid(), "VmRSS");
        for number in 0..NODES {
            open(&format!("simulated-{number}:10250")).read_exact(&mut [0; PAGE]).unwrap();
        }
        let used = gauge::field(server.pid(), "VmRSS");
        let each = used.max(idle) * 1024.0 / NODES as f64;
        println!("| {title} | {} |", [took.as_secs_f64(), cpu, idle, used, each].map(short).join(" | "));
        is_within &= each <= MOST_KIB;
        server.kill();
        server.revive();
        thread::sleep(Duration::from_secs(2));
    }
    is_within
}

/// Answers a 0 with a 0, and a 1 with the bulk.
fn serve(node: &Node) {
    let network = File::open(node.path("/proc/1/ns/net")).unwrap();
    let bind = move || setns(network, CloneFlags::CLONE_NEWNET).map(|()| TcpListener::bind(("0.0.0.0", PORT)));
    let listener = thread::spawn(bind).join().unwrap().unwrap().unwrap();
    let answer = |mut stream: TcpStream| -> std::io::Result<()> {
        let mut asked = [0];
        let block = vec![0; 1 << 20];
        stream.set_nodelay(true)?;
        loop {
            stream.read_exact(&mut asked)?;
            match asked {
                [0] => stream.write_all(&asked)?,
                _ => (0..BULK / block.len()).try_for_each(|_| stream.write_all(&block))?,
            }
        }
    };
    thread::spawn(move || listener.incoming().flatten().for_each(|it| drop(thread::spawn(move || answer(it)))));
}

trait Duplex: Read + Write {}
impl<T: Read + Write> Duplex for T {}

fn fetch(stream: &mut dyn Duplex, is_bulk: bool) -> Duration {
    let mut buffer = vec![0; if is_bulk { 1 << 20 } else { 1 }];
    let began = Instant::now();
    stream.write_all(&[is_bulk.into()]).unwrap();
    (0..if is_bulk { BULK / buffer.len() } else { 1 }).for_each(|_| stream.read_exact(&mut buffer).unwrap());
    began.elapsed()
}

fn streams(t: &Scope) {
    let node = t.prepare(NodeSpec::default());
    let server = server(t, "ca.crt");
    node.write(
        "/etc/holdfast/holdfast.yaml",
        json!({"tunnel": {"servers": [server.address], "ports": [PORT]}}).to_string(),
    );
    node.start_agent();
    serve(&node);
    until("the tunnel", || server.metric("holdfast_tunnel_nodes") == 1.0);
    let direct = || Box::new(TcpStream::connect((&*node.ip, PORT)).unwrap()) as Box<dyn Duplex>;
    let ways: [&dyn Fn() -> Box<dyn Duplex>; 2] = [&direct, &|| Box::new(open(&format!("{}:{PORT}", node.name)))];
    let mut figures: [[Samples; 3]; 2] = Default::default();
    for round in 0..200 {
        for (way, [opening, trip, speed]) in ways.iter().zip(&mut figures) {
            let began = Instant::now();
            let mut stream = way();
            fetch(&mut *stream, false);
            opening.time(began.elapsed());
            (0..10).for_each(|_| trip.time(fetch(&mut *stream, false)));
            if round % 40 == 0 {
                speed.add(BULK as f64 / MIB / fetch(&mut *stream, true).as_secs_f64());
            }
        }
    }
    head("Median (p99, spread) | Through the tunnel | Direct | Ratio");
    for (row, title) in ["A new stream's first byte (ms)", "A round trip (ms)", "A download (MiB/s)"].iter().enumerate()
    {
        let [direct, through] = figures.each_ref().map(|it| &it[row]);
        println!(
            "| {title} | {} | {} | {} |",
            through.summary(),
            direct.summary(),
            short(through.median() / direct.median())
        );
    }
}

pub fn run(t: &Scope) -> bool {
    streams(t);
    crowd(t)
}
