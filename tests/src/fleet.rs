//! `holdfast-cloud`, `holdfast-ingress` and their peers, as processes on the cloud's side of the uplinks.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::sync::atomic::{AtomicU16, Ordering::SeqCst};

use base64::prelude::{BASE64_STANDARD, Engine};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::{Value, json};

use crate::cluster::{self, Cluster};
use crate::objects::merge;
use crate::parts::{Agent, checkout};
use crate::shell::{find, tail, until};
use crate::world::{self, CLOUD_IP, log_to};

/// `cloud` or `ingress`, which are beside the agent.
pub fn program(name: &str) -> PathBuf {
    Agent::Holdfast(Agent::chosen().program().with_file_name(format!("holdfast-{name}"))).program()
}

/// A port that nothing else in the run takes.
pub fn port() -> u16 {
    static NEXT: AtomicU16 = AtomicU16::new(20_000);
    NEXT.fetch_add(1, SeqCst)
}

/// The sum of the series that start so, on the metrics page at `HOST:PORT`.
pub fn metric(address: &str, series: &str) -> f64 {
    let page = ureq::get(format!("http://{address}/metrics")).call().unwrap().body_mut().read_to_string().unwrap();
    page.lines().filter(|it| it.starts_with(series)).flat_map(|it| it.rsplit(' ').next()?.parse::<f64>().ok()).sum()
}

/// A file of the run's folder, in base64.
pub fn encoded(file: &str) -> String {
    BASE64_STANDARD.encode(fs::read(world::folder().join(file)).unwrap())
}

/// The shipped UpstreamCluster, with the shipped account's token, before these ports' API servers. Its certificate is
/// `NAME.crt`.
pub fn upstream_cluster(cluster: &Cluster, name: &str, ports: &[u16]) -> Value {
    let path = "/api/v1/namespaces/holdfast-gateway/secrets/holdfast-gateway-upstream";
    let token =
        find("the gateway's token", || Some(cluster.api.get(path)["data"]["token"].take()).filter(Value::is_string));
    cluster::certify(name, "/CN=gateway", &format!("DNS:{name}"));
    let spec = json!({
        "servers": Vec::from_iter(ports.iter().map(|it| json!({"endpoint": format!("https://{CLOUD_IP}:{it}")}))),
        "clientConfig": {"secretName": null, "caData": encoded("ca.crt"), "bearerToken": token},
        "secureServing": {"secretName": null, "certData": encoded(&format!("{name}.crt")), "keyData": encoded(&format!("{name}.key")), "clientCAData": encoded("ca.crt")},
    });
    let shipped = cluster.objects_in(&checkout("deploy/gateway/upstream-cluster.yaml")).remove(0);
    merge(shipped, json!({"metadata": {"name": name, "namespace": null}, "spec": spec}))
}

/// A process that runs in the run's folder. Dropping it kills it.
pub struct Replica {
    /// Where its callers dial in.
    pub address: String,
    monitor: Option<String>,
    log: PathBuf,
    command: Command,
    child: Option<Child>,
}

impl Replica {
    /// Any program. Nothing is waited for.
    pub fn of(program: &Path, arguments: &[String]) -> Self {
        Self::start(program, arguments, String::new(), None)
    }

    /// A tunnel server, with the certificate `tunnel.crt`.
    pub fn tunnel(kubeconfig: &Path, flags: &[String]) -> Self {
        let own = [
            "tunnel",
            "--tls-cert-file=tunnel.crt",
            "--tls-private-key-file=tunnel.key",
            &format!("--kubeconfig={}", kubeconfig.display()),
        ];
        Self::part("cloud", &own, "node-address", port(), flags)
    }

    pub fn gateway(flags: &[String]) -> Self {
        Self::part("cloud", &["gateway"], "listen", port(), flags)
    }

    /// It serves HTTP at the first port, and TLS at the second.
    pub fn ingress(kubeconfig: &Path, [plain, secure]: [u16; 2], flags: &[String]) -> Self {
        let own = [
            "run",
            &format!("--kubeconfig={}", kubeconfig.display()),
            &format!("--https=0.0.0.0:{secure}"),
            &format!("--state-dir=state-{plain}"),
        ];
        Self::part("ingress", &own, "http", plain, flags)
    }

    fn part(name: &str, own: &[&str], address_flag: &str, at: u16, flags: &[String]) -> Self {
        let [address, monitor] = [at, port()].map(|it| format!("{CLOUD_IP}:{it}"));
        let addresses = [format!("--{address_flag}=0.0.0.0:{at}"), format!("--monitor-address={monitor}")];
        let arguments =
            Vec::from_iter(own.iter().map(|it| it.to_string()).chain(addresses).chain(flags.iter().cloned()));
        Self::start(&program(name), &arguments, address, Some(monitor))
    }

    fn start(program: &Path, arguments: &[String], address: String, monitor: Option<String>) -> Self {
        let mut command = Command::new(program);
        command.args(arguments).current_dir(world::folder());
        let log = world::folder().join(format!("{}-{}.log", program.file_name().unwrap().display(), port()));
        let mut replica = Self { address, monitor, log, command, child: None };
        replica.revive();
        replica
    }

    /// Starts it, and waits until it is ready if it is one of ours.
    pub fn revive(&mut self) {
        let child = self.child.insert(log_to(&mut self.command, &self.log).spawn().unwrap());
        until("the program to be ready", || {
            assert!(child.try_wait().unwrap().is_none(), "the program has ended: {}", tail(&self.log, 5));
            let is_ready = |it| {
                ureq::get(format!("http://{it}/readyz")).call().is_ok()
                    && std::net::TcpStream::connect(&self.address).is_ok()
            };
            self.monitor.as_ref().is_none_or(is_ready)
        });
    }

    /// With no warning.
    pub fn kill(&mut self) {
        if let Some(mut child) = self.child.take() {
            let _ = child.kill().and_then(|()| child.wait());
        }
    }

    /// With SIGTERM. It must end well.
    pub fn stop(&mut self) {
        kill(self.pid(), Signal::SIGTERM).unwrap();
        assert!(self.child.take().unwrap().wait().unwrap().success(), "{}", tail(&self.log, 5));
    }

    /// It must be running.
    pub fn pid(&self) -> Pid {
        Pid::from_raw(self.child.as_ref().unwrap().id().cast_signed())
    }

    pub fn log(&self) -> String {
        fs::read_to_string(&self.log).unwrap()
    }

    /// As [`metric`].
    pub fn metric(&self, series: &str) -> f64 {
        metric(self.monitor.as_ref().unwrap(), series)
    }
}

impl Drop for Replica {
    fn drop(&mut self) {
        self.kill();
    }
}
