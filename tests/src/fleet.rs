//! `holdfast-cloud` as a process on the cloud's side of the uplinks.

use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::sync::atomic::{AtomicU16, Ordering::SeqCst};

use nix::unistd::Pid;

use crate::parts::Agent;
use crate::shell::{tail, until};
use crate::world::{self, CLOUD_IP, log_to};

/// The program, which is beside the agent.
pub fn program() -> PathBuf {
    Agent::Holdfast(Agent::chosen().program().with_file_name("holdfast-cloud")).program()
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

/// One tunnel server. Dropping it kills it.
pub struct Replica {
    /// Where nodes dial in.
    pub address: String,
    monitor: String,
    command: Command,
    child: Option<Child>,
}

impl Replica {
    /// It has the certificate `tunnel.crt` of the run's folder, which is where it runs.
    pub fn start(kubeconfig: &Path, flags: &[String]) -> Self {
        let [address, monitor] = [port(), port()].map(|it| format!("{CLOUD_IP}:{it}"));
        let mut command = Command::new(program());
        command.args(["tunnel", "--tls-cert-file=tunnel.crt", "--tls-private-key-file=tunnel.key"]).args(flags);
        command.args(["--node-address", &address, "--monitor-address", &monitor, "--kubeconfig"]).arg(kubeconfig);
        command.current_dir(world::folder());
        let mut replica = Self { address, monitor, command, child: None };
        replica.revive();
        replica
    }

    /// Starts it, and waits until it is ready.
    pub fn revive(&mut self) {
        let log = world::folder().join(format!("tunnel-{}.log", self.address));
        let child = self.child.insert(log_to(&mut self.command, &log).spawn().unwrap());
        until("the tunnel server", || {
            assert!(child.try_wait().unwrap().is_none(), "the tunnel server has ended: {}", tail(&log, 5));
            ureq::get(format!("http://{}/readyz", self.monitor)).call().is_ok()
        });
    }

    /// With no warning.
    pub fn kill(&mut self) {
        if let Some(mut child) = self.child.take() {
            let _ = child.kill().and_then(|()| child.wait());
        }
    }

    /// It must be running.
    pub fn pid(&self) -> Pid {
        Pid::from_raw(self.child.as_ref().unwrap().id().cast_signed())
    }

    /// As [`metric`].
    pub fn metric(&self, series: &str) -> f64 {
        metric(&self.monitor, series)
    }
}

impl Drop for Replica {
    fn drop(&mut self) {
        self.kill();
    }
}
