//! The real kube-proxy, CoreDNS, metrics-server and flannel, from kubeadm's manifests and their own.
//!
//! All tests share a control plane, so each workload's `nodeSelector` gains a label that only the nodes which asked
//! for it have. Nothing else in a manifest is changed, unless its addon says so.

use std::fs;
use std::path::PathBuf;
use std::sync::OnceLock;
use std::time::Duration;

use serde_json::{Value, json};

use crate::api::{items, text};
use crate::image::{self, Image};
use crate::node::{Node, NodeSpec};
use crate::objects::is_ready;
use crate::parts::{kubernetes, tool};
use crate::scope::Scope;
use crate::shell::{find_within, quote, sh};
use crate::world::{self, CLOUD_IP};

/// The address that kubeadm gives CoreDNS's Service: the tenth of the range.
pub const CLUSTER_DNS: &str = "10.203.0.10";
/// These are large programs, and metrics-server is not Ready before its second round of figures.
pub const PATIENCE: Duration = Duration::from_secs(300);

const IPTABLES: &str = "
program=$(readlink -f /usr/sbin/iptables)
carry $program /usr/lib/*/xtables/*.so
for name in iptables ip6tables; do for job in '' -save -restore; do ln -s $program usr/sbin/$name$job; done; done
";

/// CoreDNS and metrics-server reach the API server through its Service, so their node needs kube-proxy.
#[derive(Clone, Copy, Debug)]
pub enum Addon {
    /// It runs on every node that starts it.
    KubeProxy,
    /// A run has one Deployment of it, so only one test may start it.
    CoreDns,
    /// The same holds for this. It has no APIService, since one that does not answer upsets every client's
    /// discovery: ask its Service. It trusts only a node whose serving certificate the cluster has signed.
    MetricsServer,
    /// Its daemon alone: the init containers that install its CNI plugin are left out.
    Flannel,
}

/// Makes a node's pods ask CoreDNS, as on a node that kubeadm set up.
pub fn with_cluster_dns(spec: NodeSpec) -> NodeSpec {
    spec.config(json!({"clusterDNS": [CLUSTER_DNS], "clusterDomain": "cluster.local"}))
}

impl Addon {
    /// Runs it on a registered node of the test's own, and returns its pod there once that is Ready.
    #[track_caller]
    pub fn start(self, t: &Scope, node: &Node) -> Value {
        self.assign(t, node);
        find_within(PATIENCE, &format!("{self:?} to be Ready on {}", node.name), || {
            node.assert_no_crash();
            self.pods(t, node).into_iter().find(is_ready)
        })
    }

    /// As [`Self::start`], with no wait. The image is on the node's disk, and outlasts a power cut.
    pub fn assign(self, t: &Scope, node: &Node) {
        static ARCHIVES: [OnceLock<PathBuf>; 4] = [const { OnceLock::new() }; 4];
        node.import(ARCHIVES[self as usize].get_or_init(|| self.install(t)));
        node.sh("sync -f /var");
        t.patch(&t.node_object(node), json!({"metadata": {"labels": {self.node_label(): "true"}}}));
    }

    /// Its pods on a node, as they are now.
    pub fn pods(self, t: &Scope, node: &Node) -> Vec<Value> {
        let label = if matches!(self, Self::Flannel) { "app" } else { "k8s-app" };
        let query = format!("labelSelector={label}%3D{}&fieldSelector=spec.nodeName%3D{}", self.app(), node.name);
        let list = t.api().get(&format!("/api/v1/pods?{query}"));
        let typed = |pod: &Value| crate::objects::merge(pod.clone(), json!({"apiVersion": "v1", "kind": "Pod"}));
        items(&list["items"]).iter().map(typed).collect()
    }

    fn app(self) -> &'static str {
        match self {
            Self::KubeProxy => "kube-proxy",
            Self::CoreDns => "kube-dns",
            Self::MetricsServer => "metrics-server",
            Self::Flannel => "flannel",
        }
    }

    fn node_label(self) -> String {
        format!("addons.test/{}", self.app())
    }

    /// Creates its objects, and returns an archive of the image that they name.
    fn install(self, t: &Scope) -> PathBuf {
        let mut archive = None;
        for mut object in self.manifest(t).into_iter().filter(|object| object["kind"] != "APIService") {
            if let Some(pod) = object.pointer_mut("/spec/template/spec") {
                pod["nodeSelector"][self.node_label()] = "true".into();
                pod["initContainers"].take();
                archive = Some(self.image(text(&pod["containers"][0]["image"])).archive());
            }
            t.api().create(&object);
        }
        archive.expect("a workload in the manifest")
    }

    fn manifest(self, t: &Scope) -> Vec<Value> {
        let kubectl = t.cluster().kubectl();
        let print = match self {
            Self::KubeProxy => kubeadm("kube-proxy"),
            Self::CoreDns => kubeadm("coredns"),
            Self::MetricsServer => format!("{kubectl} kustomize {}", quote(tool("metrics-server"))),
            Self::Flannel => format!("cat {}", quote(tool("kube-flannel.yml"))),
        };
        sh(&format!("cd {}; {print} >{}.yaml", quote(world::folder()), self.app()));
        t.cluster().objects_in(&world::folder().join(self.app()).with_extension("yaml"))
    }

    fn image(self, name: &str) -> Image {
        let (program, path, rest) = match self {
            Self::KubeProxy => (kubernetes("kube-proxy"), "usr/local/bin/kube-proxy", IPTABLES),
            Self::CoreDns => (tool("bin/coredns"), "coredns", ""),
            Self::MetricsServer => (tool("bin/metrics-server"), "metrics-server", ""),
            Self::Flannel => (tool("bin/flannel"), "opt/bin/flanneld", IPTABLES),
        };
        let layer = image::layer(&format!("install -D {} {path}\n{rest}", quote(program)));
        Image::layered(name, json!({"Entrypoint": [format!("/{path}")], "Env": ["PATH=/usr/sbin:/bin"]}), vec![layer])
    }
}

/// The command that prints one of kubeadm's addons.
fn kubeadm(addon: &str) -> String {
    let program = quote(kubernetes("kubeadm"));
    let folder = world::folder();
    let version = "kubeadm.k8s.io/v1beta4";
    let documents = [
        json!({
            "apiVersion": version,
            "kind": "InitConfiguration",
            "localAPIEndpoint": {"advertiseAddress": CLOUD_IP},
            // Or it would look among the machine's own sockets.
            "nodeRegistration": {"name": "cloud", "criSocket": format!("unix://{}/none.sock", folder.display())},
        }),
        json!({
            "apiVersion": version,
            "kind": "ClusterConfiguration",
            "kubernetesVersion": sh(&format!("{program} version --output=short")),
            "networking": {"podSubnet": "10.202.0.0/16", "serviceSubnet": "10.203.0.0/16"},
        }),
        // The size of the conntrack table is the whole kernel's, and a lower OOM score needs CAP_SYS_RESOURCE.
        json!({
            "apiVersion": "kubeproxy.config.k8s.io/v1alpha1",
            "kind": "KubeProxyConfiguration",
            "conntrack": {"maxPerCore": 0},
            "oomScoreAdj": 0,
        }),
    ];
    let config = folder.join(format!("kubeadm-{addon}.yaml"));
    fs::write(&config, documents.map(|document| format!("---\n{document}\n")).concat()).unwrap();
    format!("{program} init phase addon {addon} --print-manifest --config={}", quote(config))
}
