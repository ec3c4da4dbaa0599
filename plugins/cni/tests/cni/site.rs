//! A host with a neighbour and two pods, and a runtime that executes each plugin of a list itself.

use std::fs::{self, File};
use std::io::Write;
use std::net::{SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use nix::sched::{CloneFlags, setns};
use serde_json::{Value, json};

use crate::host::*;
use crate::reference::leases;

pub const OURS: &str = "/run/ours";
/// How long a packet that is dropped without a word is waited for.
const SILENCE: Duration = Duration::from_secs(3);

/// The host is 192.0.2.1 and 2001:db8::1 on `up0`. The namespace `out` is .2 and ::2, and routes through the host.
pub fn site() -> Host {
    let host = Host::new();
    sh(&format!(
        "mkdir {OURS}
        for name in bridge ptp macvlan host-local static loopback portmap tuning bandwidth; do
            ln -s {BINARY} {OURS}/$name
        done
        echo 0 >/proc/sys/net/ipv6/conf/default/accept_dad
        echo 0 >/proc/sys/net/ipv4/ip_forward
        ip netns add b; ip netns add out; touch /run/netns/host; mount --bind /proc/self/ns/net /run/netns/host
        ip link add up0 up type veth peer name wire netns out
        ip address add 192.0.2.1/24 dev up0; ip address add 2001:db8::1/64 dev up0 nodad
        printf '%s\n' 'link set wire up' 'address add 192.0.2.2/24 dev wire' \
            'address add 2001:db8::2/64 dev wire nodad' \
            'route add default via 192.0.2.1' 'route add ::/0 via 2001:db8::1' | ip -n out -batch -
        ip route add default via 192.0.2.2"
    ));
    host
}

pub fn host_local() -> Value {
    json!({"type": "host-local", "dataDir": "/run/leases", "routes": [{"dst": "0.0.0.0/0"}, {"dst": "::/0"}],
        "ranges": [[{"subnet": "10.9.0.0/24"}], [{"subnet": "fd00:9::/64"}]]})
}

pub fn merged(mut base: Value, more: Value) -> Value {
    base.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    base
}

pub fn bridge(more: Value) -> Value {
    merged(json!({"type": "bridge", "isGateway": true, "ipam": host_local()}), more)
}

/// Port 8080 of the host is the pod's 80, for TCP and UDP.
pub fn portmap(more: Value) -> Value {
    let ports = ["tcp", "udp"].map(|it| json!({"hostPort": 8080, "containerPort": 80, "protocol": it}));
    merged(json!({"type": "portmap", "runtimeConfig": {"portMappings": ports}}), more)
}

#[derive(Clone)]
pub struct Runtime {
    pub folder: PathBuf,
    pub version: &'static str,
    pub args: &'static str,
    pub ifname: &'static str,
    pub plugins: Vec<Value>,
}

impl Runtime {
    pub fn new(folder: impl Into<PathBuf>, plugins: &[Value]) -> Runtime {
        Runtime { folder: folder.into(), version: "1.1.0", args: "", ifname: "eth0", plugins: plugins.into() }
    }

    pub fn start(&self, verb: &str, id: &str, plugin: &Value, more: Value) -> Child {
        let input = merged(merged(json!({"cniVersion": self.version, "name": "net"}), plugin.clone()), more);
        let mut child = Command::new(self.folder.join(plugin["type"].as_str().unwrap()))
            .envs([
                ("CNI_COMMAND", verb),
                ("CNI_CONTAINERID", id),
                ("CNI_IFNAME", self.ifname),
                ("CNI_ARGS", self.args),
            ])
            .envs([("CNI_NETNS", &Path::new("/run/netns").join(id)), ("CNI_PATH", &self.folder)])
            // Ours must find no program to start.
            .envs((self.folder == Path::new(OURS)).then_some(("PATH", "/run/empty")))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        child.stdin.take().unwrap().write_all(input.to_string().as_bytes()).unwrap();
        child
    }

    pub fn add(&self, id: &str) -> Result<Value, Value> {
        let step = |previous, plugin| finish(self.start("ADD", id, plugin, json!({"prevResult": previous})));
        self.plugins.iter().try_fold(Value::Null, step)
    }

    fn each(&self, verb: &str, id: &str, more: Value) -> Result<(), Value> {
        let mut plugins = Vec::from_iter(&self.plugins);
        if verb == "DEL" {
            plugins.reverse();
        }
        plugins.into_iter().try_for_each(|plugin| finish(self.start(verb, id, plugin, more.clone())).map(drop))
    }

    pub fn check(&self, id: &str, result: &Value) -> Result<(), Value> {
        self.each("CHECK", id, json!({"prevResult": result}))
    }

    pub fn del(&self, id: &str) -> Result<(), Value> {
        self.each("DEL", id, json!({}))
    }

    /// As a runtime that has kept the result does it.
    pub fn del_with(&self, id: &str, result: &Value) -> Result<(), Value> {
        self.each("DEL", id, json!({"prevResult": result}))
    }

    pub fn status(&self) -> Result<(), Value> {
        self.each("STATUS", "", json!({}))
    }

    pub fn gc(&self, valid: &[&str]) -> Result<(), Value> {
        let valid = Vec::from_iter(valid.iter().map(|id| json!({"containerID": id, "ifname": "eth0"})));
        self.each("GC", "", json!({"cni.dev/valid-attachments": valid}))
    }
}

pub fn inside<T: Send>(namespace: &str, work: impl FnOnce() -> T + Send) -> T {
    let namespace = File::open(format!("/run/netns/{namespace}")).unwrap();
    let entered = || setns(namespace, CloneFlags::CLONE_NEWNET).map(|()| work()).unwrap();
    std::thread::scope(|scope| scope.spawn(entered).join().unwrap())
}

/// The source that port 80 in `server` sees, when `client` calls `address` and is answered. TCP and UDP must agree.
pub fn reach(client: &str, address: &str, server: &str) -> Option<String> {
    let to: SocketAddr = address.parse().unwrap();
    let any = if to.is_ipv4() { "0.0.0.0" } else { "::" };
    let mut bound = None;
    // Another test's child, between fork and exec, can hold the last probe's sockets open.
    until("port 80", || {
        bound = inside(server, || TcpListener::bind((any, 80)).ok().zip(UdpSocket::bind((any, 80)).ok()));
        bound.is_some()
    });
    let (tcp, udp) = bound.unwrap();
    let by_tcp = inside(client, || TcpStream::connect_timeout(&to, SILENCE)).ok().map(|_| tcp.accept().unwrap().1.ip());
    let caller = inside(client, || UdpSocket::bind((any, 0)).unwrap());
    let patience = if by_tcp.is_some() { SILENCE } else { SILENCE / 20 };
    [&caller, &udp].iter().for_each(|socket| socket.set_read_timeout(Some(patience)).unwrap());
    let exchange = || {
        caller.connect(to).and_then(|()| caller.send(b"?"))?;
        let (_, source) = udp.recv_from(&mut [0])?;
        udp.send_to(b"!", source).and_then(|_| caller.recv(&mut [0])).map(|_| source.ip())
    };
    assert_eq!(by_tcp, exchange().ok(), "TCP and UDP from {client} to {address}");
    by_tcp.map(|ip| ip.to_string())
}

/// Each file of the lease folder, with what it holds.
pub fn lease_files() -> Vec<(String, String)> {
    let files = holdfast_sys::file::children("/run/leases/net".as_ref()).unwrap();
    files.iter().map(|it| (it.file_name().unwrap().to_str().unwrap().into(), fs::read_to_string(it).unwrap())).collect()
}

/// The rules that name a pod's address, whoever made them.
pub fn pod_rules() -> String {
    sh("(nft list ruleset 2>/dev/null; iptables-save; ip6tables-save) |
        grep -E '10[.]9[.]|fd00:9:|CNI-DN|ether' || true")
}

/// A chain that leaves something of every kind on the host.
pub fn everything() -> Vec<Value> {
    let limits = json!({"type": "bandwidth", "ingressRate": 8_000_000, "ingressBurst": 80_000,
        "egressRate": 8_000_000, "egressBurst": 80_000});
    let tuning =
        json!({"type": "tuning", "dataDir": "/run/tuning", "txQLen": 7, "sysctl": {"net.core.somaxconn": "9"}});
    vec![bridge(json!({"ipMasq": true, "macspoofchk": true})), portmap(json!({})), tuning, limits]
}

/// What the host still holds for pods.
pub fn remains() -> String {
    let links = sh("ip -o link | grep -E 'veth|bwp' || true; find /run -path '/run/tuning/*'");
    format!("{links}{}{}", pod_rules(), leases().concat())
}
