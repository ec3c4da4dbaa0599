//! A real CSI driver on a node, with a registrar and upstream's sidecars.

use std::sync::Arc;

use holdfast_tests::node::Process;
use holdfast_tests::parts::{checkout, tool};
use holdfast_tests::prelude::*;

use crate::csi_driver::rig::{POOL, program};

const HOSTPATH_STATE: &str = "/var/lib/hostpath";

pub enum Registrar {
    Upstream,
    Bundled,
}

pub struct Deployment {
    pub name: String,
    node: Arc<Node>,
    registrar: Registrar,
    /// Upstream's hostpath driver, where it takes the place of `holdfast-csi`.
    hostpath: Option<String>,
    processes: Vec<Process>,
}

impl Deployment {
    /// Starts the driver and its registrar, and makes a StorageClass of the driver's name.
    pub fn start(t: &Scope, node: &Arc<Node>, registrar: Registrar) -> Self {
        let name = format!("{}.example", t.namespace());
        let head = |kind| json!({"apiVersion": "storage.k8s.io/v1", "kind": kind, "metadata": {"name": name}});
        t.api().create(&merge(head("CSIDriver"), json!({"spec": {"attachRequired": true}})));
        let class = json!({
            "provisioner": name,
            "allowVolumeExpansion": true,
            "volumeBindingMode": "WaitForFirstConsumer",
            // A mounted ext4 grows only with CAP_SYS_RESOURCE, which a sandboxed machine may lack.
            "parameters": {"csi.storage.k8s.io/fstype": "xfs"},
        });
        t.api().create(&merge(head("StorageClass"), class));
        let hostpath = std::env::var_os("HOLDFAST_HOSTPATH").map(|path| checkout("").join(path));
        assert!(hostpath.as_ref().is_none_or(|path| path.is_file()), "HOLDFAST_HOSTPATH names no file");
        let hostpath = hostpath.map(|path| path.display().to_string());
        let mut deployment = Self { name, node: node.clone(), registrar, hostpath, processes: Vec::new() };
        deployment.start_driver();
        until("the driver to be registered", || {
            let listed = t.api().get(&format!("/apis/storage.k8s.io/v1/csinodes/{}", node.name));
            !item(&listed["spec"]["drivers"], "name", &deployment.name).is_null()
        });
        deployment
    }

    fn socket(&self) -> String {
        format!("/var/lib/kubelet/plugins/{}/csi.sock", self.name)
    }

    fn spawn(&mut self, log: &str, program: &str, flags: &[&str]) {
        self.processes.push(self.node.spawn(log, &[&[program], flags].concat()));
    }

    fn start_driver(&mut self) {
        let socket = self.socket();
        let name = self.name.clone();
        let node = self.node.clone();
        node.sh(&format!("mkdir -p /var/lib/kubelet/plugins/{name}"));
        match self.hostpath.clone() {
            None => {
                self.spawn("driver", &program(), &["driver", "--name", &name, "--node", &node.name]);
            }
            Some(hostpath) => {
                let endpoint = format!("--endpoint=unix://{socket}");
                let own = ["--drivername", &name, "--nodeid", &node.name, "--statedir", HOSTPATH_STATE];
                self.spawn("driver", &hostpath, &[&own[..], &[&endpoint, "--enable-attach", "-v=3"]].concat());
            }
        }
        let flags = [
            &format!("--csi-address={socket}"),
            &format!("--kubelet-registration-path={socket}"),
            "--plugin-registration-path=/var/lib/kubelet/plugins_registry",
            "--timeout=30s",
        ];
        match self.registrar {
            Registrar::Upstream => {
                self.spawn("registrar", &tool("bin/csi-node-driver-registrar").to_string_lossy(), &flags);
            }
            Registrar::Bundled => self.spawn("registrar", &program(), &[&["registrar"], &flags[..]].concat()),
        }
    }

    /// Starts upstream's `provisioner`, `attacher` or `resizer`.
    pub fn start_sidecar(&mut self, t: &Scope, role: &str) {
        let flags = [
            &format!("--csi-address={}", self.socket()),
            &format!("--kubeconfig={}", t.cluster().admin.display()),
            "--retry-interval-max=4s",
            "--timeout=60s",
        ];
        self.spawn(role, &tool(&format!("bin/csi-{role}")).to_string_lossy(), &flags);
    }

    /// The start of a command that finds each volume.
    fn find(&self) -> String {
        match self.hostpath {
            None => format!("find {POOL}/volumes -name image"),
            Some(_) => format!("find {HOSTPATH_STATE} -mindepth 1 -maxdepth 1 ! -name state.json"),
        }
    }

    /// How many volumes are on the node's disk.
    pub fn volumes(&self) -> usize {
        self.node.sh(&self.find()).lines().count()
    }

    /// Whether a volume has the size of its claim. The hostpath driver only records sizes.
    pub fn enforces_sizes(&self) -> bool {
        self.hostpath.is_none()
    }

    /// How many calls of this method the hostpath driver has logged.
    pub fn logged_calls(&self, method: &str) -> usize {
        let log = std::fs::read_to_string(self.node.log_path("driver")).unwrap();
        log.lines().filter(|line| line.contains("GRPC call") && line.ends_with(method)).count()
    }

    /// The loop devices of the volumes, and those with which the kubelet holds a block volume open. losetup compares
    /// device and inode, so those of other nodes and runs do not match.
    pub fn devices(&self) -> Vec<String> {
        let list = "-exec losetup --noheadings --output NAME --associated {} ';'";
        let held = "find /var/lib/kubelet/plugins/kubernetes.io/csi/volumeDevices -path '*/dev/*'";
        let found = self.node.run(&format!("{held} {list} || true; {} -type f {list}", self.find()));
        found.stdout.split_whitespace().map(String::from).collect()
    }

    /// Ends every process, and detaches loop devices, which belong to the host's kernel and would outlast the node.
    fn stop(&mut self, devices: &[String]) {
        self.processes.clear();
        if !devices.is_empty() {
            self.node.run(&format!("losetup --detach {}", devices.join(" ")));
        }
    }

    /// Cuts the node's power and boots it with the driver and no sidecars. Under holdfast the uplink stays off.
    pub fn cut_power(&mut self) {
        let node = self.node.clone();
        if self.hostpath.is_some() {
            // It syncs nothing of its own.
            node.sh(&format!("sync {HOSTPATH_STATE} {HOSTPATH_STATE}/*"));
        }
        // The kubelet starts no pod without its control plane, and does not sync the certificate that it needs to start.
        match Agent::chosen() {
            Agent::Kubelet => drop(node.sh("sync -f /var")),
            Agent::Holdfast(_) => node.set_uplink(false),
        }
        let devices = self.devices();
        node.cut_power_and(|| self.stop(&devices));
        node.power_on();
        node.start_runtime();
        node.start_agent();
        if self.hostpath.is_some() {
            self.mend_hostpath();
        }
        self.start_driver();
    }

    /// The hostpath driver does not expect a boot. It attaches a block volume's file only when it makes it. And it
    /// lists a target again when it mounts it again, and then refuses to unstage the volume, under the kubelet too.
    fn mend_hostpath(&self) {
        self.node.sh(&format!("{} -type f -exec losetup --find {{}} ';'", self.find()));
        let file = format!("{HOSTPATH_STATE}/state.json");
        let mut state: Value = serde_json::from_str(&self.node.read(&file)).unwrap();
        state["Volumes"].as_array_mut().unwrap().iter_mut().for_each(|volume| volume["Published"] = json!([]));
        self.node.write(&file, state.to_string());
    }
}

impl Drop for Deployment {
    fn drop(&mut self) {
        self.processes.clear();
        self.stop(&self.devices());
    }
}
