//! What a node is made of, and the files that configure it.

use serde_json::{Value, json};

use crate::image::PAUSE;
use crate::objects::merge;
use crate::parts::{Agent, Runtime, Shim};
use crate::world::CLOUD_IP;

/// The folder of static pods.
pub const MANIFESTS: &str = "/etc/kubernetes/manifests";
/// The node's CNI list.
pub const NETWORK_FILE: &str = "/etc/cni/net.d/10-pods.conflist";
/// The node's `KubeletConfiguration`.
pub const CONFIG_FILE: &str = "/etc/kubernetes/kubelet.json";
/// The node's credentials.
pub const KUBECONFIG: &str = "/etc/kubernetes/kubelet.conf";

/// The table of containerd's default handler.
pub const HANDLER: &str = r#"plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc"#;

/// Start from `NodeSpec::default()`, which follows `HOLDFAST_AGENT`, `HOLDFAST_RUNTIME` and `HOLDFAST_SHIM`.
#[derive(Clone)]
pub struct NodeSpec {
    pub agent: Agent,
    pub runtime: Runtime,
    pub shim: Shim,
    /// Further flags of the agent.
    pub flags: Vec<String>,
    /// A merge patch for the agent's `KubeletConfiguration`.
    pub config: Value,
    /// holdfast's own settings. With null the file is left as it is.
    pub own: Value,
    /// The agent's environment.
    pub env: Vec<(String, String)>,
    /// Starts holdfast as `holdfast agent`, and not under the name `kubelet`.
    pub subcommand: bool,
}

impl Default for NodeSpec {
    fn default() -> Self {
        let agent = Agent::chosen();
        let runtime = Runtime::chosen();
        Self {
            agent,
            runtime,
            shim: Shim::chosen().unwrap_or(Shim::Stock),
            flags: Vec::new(),
            config: json!({}),
            own: Value::Null,
            env: Vec::new(),
            subcommand: false,
        }
    }
}

impl NodeSpec {
    /// Adds a flag.
    pub fn flag(mut self, flag: &str) -> Self {
        self.flags.push(flag.into());
        self
    }

    /// Adds fields to the `KubeletConfiguration`.
    pub fn config(mut self, fields: Value) -> Self {
        self.config = merge(self.config, fields);
        self
    }

    /// Adds fields to `holdfast.yaml`.
    pub fn own(mut self, fields: Value) -> Self {
        self.own = merge(self.own, fields);
        self
    }

    /// Adds a variable to the agent's environment.
    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.env.push((name.into(), value.into()));
        self
    }

    /// Takes containerd 2 in place of an earlier one.
    pub fn recent(mut self) -> Self {
        if self.runtime != Runtime::CriO {
            self.runtime = Runtime::V2;
        }
        self
    }

    pub(super) fn kubelet_config(&self, standalone: bool) -> Value {
        let base = json!({
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "cgroupDriver": "cgroupfs",
            "containerRuntimeEndpoint": format!("unix://{}", self.runtime.socket()),
            "failCgroupV1": false,
            "failSwapOn": false,
            // A lower score needs CAP_SYS_RESOURCE, which a sandboxed machine may lack.
            "oomScoreAdj": 0,
            "staticPodPath": MANIFESTS,
        });
        let access = match (standalone, &self.agent) {
            (false, _) => json!({"authentication": {"x509": {"clientCAFile": crate::cluster::authority()}}}),
            // The kubelet's default is to ask an API server about its callers.
            (true, Agent::Kubelet) => {
                json!({"authentication": {"webhook": {"enabled": false}}, "authorization": {"mode": "AlwaysAllow"}})
            }
            (true, Agent::Holdfast(_)) => json!({}),
        };
        let mut config = merge(merge(base, access), self.config.clone());
        // The kubelet refuses this setting without its gate, also when it takes over from holdfast.
        if self.agent == Agent::Kubelet && config["crashLoopBackOff"].is_object() {
            config["featureGates"]["KubeletCrashLoopBackOffMax"] = true.into();
        }
        config
    }
}

/// A bridge with host ports, on the subnet of the node with this number.
pub(super) fn network(number: u8) -> Value {
    let ipam = json!({"type": "host-local", "ranges": [[{"subnet": pod_subnet(number)}]]});
    json!({"cniVersion": "1.0.0", "name": "pods", "plugins": [
        {"type": "bridge", "bridge": "pods0", "isDefaultGateway": true, "ipam": ipam},
        {"type": "portmap", "capabilities": {"portMappings": true}},
    ]})
}

pub(super) fn pod_subnet(number: u8) -> String {
    format!("10.202.{number}.0/24")
}

/// The files of a new machine, other than the agent's.
pub(super) fn system_files(name: &str, number: u8, shim: Shim) -> Vec<(String, String)> {
    let mut runtime = format!(
        r#"version = 2
[plugins."io.containerd.grpc.v1.cri"]
  sandbox_image = "{PAUSE}"
  restrict_oom_score_adj = true
  disable_hugetlb_controller = true
  enable_cdi = true
[plugins."io.containerd.grpc.v1.cri".cni]
  bin_dir = "/opt/cni/bin"
  conf_dir = "/etc/cni/net.d"
[plugins."io.containerd.grpc.v1.cri".registry]
  config_path = "/etc/containerd/certs.d"
"#
    );
    if shim != Shim::Stock {
        runtime +=
            &format!("[{HANDLER}]\nruntime_type = 'io.containerd.runc.v2'\nruntime_path = {:?}\n", Shim::program());
        runtime += "pod_annotations = ['holdfast.sandbox.apart', 'holdfast.sandbox.bare']\n";
    }
    vec![
        ("/etc/containerd/config.toml".into(), runtime),
        ("/etc/hosts".into(), format!("127.0.0.1 localhost\n127.0.1.1 {name}\n")),
        ("/etc/machine-id".into(), format!("{number:032x}\n")),
        ("/etc/resolv.conf".into(), format!("nameserver {CLOUD_IP}\nsearch site.test\n")),
        (NETWORK_FILE.into(), network(number).to_string()),
    ]
}
