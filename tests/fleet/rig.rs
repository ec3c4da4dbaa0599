//! The cloud's half as it is shipped: the packaged image and the manifests, on a node with kube-proxy. Every test
//! starts by asking for it.

use std::fs;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;
use std::process::Command;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};

use holdfast_tests::addons::{self, Addon};
use holdfast_tests::parts::checkout;
use holdfast_tests::prelude::*;
use holdfast_tests::shell::Output;
use holdfast_tests::world::{self, CLOUD_IP};
use holdfast_tests::{cluster, fleet};

/// The seconds for which a pod with the default toleration stays on a lost node.
pub const TOLERATION: u64 = 15;
pub const SITE: &str = "holdfast.node-restriction.kubernetes.io/site";
const SOCKET: &str = "/run/holdfast-tunnel/tunnel.sock";

pub struct Cloud {
    pub node: Node,
    pub ingress_image: PathBuf,
}

pub fn cloud(t: &Scope) -> &'static Cloud {
    static CLOUD: OnceLock<Option<Cloud>> = OnceLock::new();
    CLOUD
        .get_or_init(|| catch_unwind(AssertUnwindSafe(|| Cloud::start(t))).ok())
        .as_ref()
        .expect("the cloud did not start")
}

impl Cloud {
    fn start(t: &Scope) -> Self {
        let folder = world::folder();
        let deploy = checkout("deploy");
        let program = fleet::program("cloud");
        let egress = fs::read_to_string(deploy.join("tunnel/egress-selector.yaml")).unwrap();
        fs::write(folder.join("egress.yaml"), egress.replace(SOCKET, "tunnel.sock")).unwrap();
        let server_flags = vec![
            "--egress-selector-config-file=egress.yaml".into(),
            "--kubelet-preferred-address-types=Hostname".into(),
            format!("--default-unreachable-toleration-seconds={TOLERATION}"),
        ];
        // A controller manager behind the gateway runs that one.
        cluster::set_flags(server_flags, vec!["--controllers=*,-job-controller".into()]);
        let node = Node::prepare(t.spec(), Some(t.cluster()));
        let kubectl = t.cluster().kubectl();
        node.start_agent();
        t.await_node(&node, "Ready", is_ready);
        Addon::KubeProxy.assign(t, &node);
        let package = quote(checkout("hack/package"));
        let built = quote(program.parent().unwrap());
        let made = sh(&format!(
            "env -u SUDO_USER {package} --quick --programs {built} --output {} cloud ingress",
            quote(&folder)
        ));
        let images = Vec::from_iter(made.lines().filter(|it| it.ends_with(".oci.tar")).map(PathBuf::from));
        node.import(&images[0]);
        std::os::unix::fs::symlink(node.path(SOCKET), folder.join("tunnel.sock")).unwrap();
        cluster::certify("tunnel", "/CN=tunnel", &format!("IP:{CLOUD_IP},IP:{},DNS:tunnel.example", node.ip));
        sh(&format!(
            "cd {0}; cp -r {1} deploy; for file in *.tar.xz; do tar -xf $file; done
             sed -i 's|=10.96.0.0/12|=10.203.0.0/16,{2}/32|' deploy/tunnel/daemonset.yaml
             {{
                 {kubectl} label node {3} node-role.kubernetes.io/control-plane=
                 for part in cloud ingress; do ./holdfast-$part crds | {kubectl} apply -f -; done
                 {kubectl} wait --for condition=Established crd --all
                 {kubectl} apply -f deploy/dns-role.yaml -f deploy/network-role.yaml
                 for part in tunnel peer-health sites gateway ingress; do {kubectl} apply -k deploy/$part; done
                 {kubectl} -n holdfast-tunnel create secret tls holdfast-tunnel --cert tunnel.crt --key tunnel.key
             }}",
            quote(&folder),
            quote(deploy),
            node.ip,
            node.name,
        ));
        for (part, count) in [("tunnel", 1), ("peer-health", 2), ("sites", 2), ("gateway", 2)] {
            find_within(addons::PATIENCE, part, || {
                (pods(t, part).iter().filter(|it| is_ready(it)).count() == count).then_some(())
            });
        }
        Self { node, ingress_image: images[1].clone() }
    }

    /// Where nodes dial the shipped tunnel server.
    pub fn tunnel(&self) -> String {
        format!("{}:8132", self.node.ip)
    }
}

/// A kubeconfig of the test's own, with this merge patch for its cluster and this user.
pub fn kubeconfig(t: &Scope, cluster: Value, user: Value, namespace: &str) -> PathBuf {
    let mut config: Value = serde_json::from_slice(&fs::read(&t.cluster().admin).unwrap()).unwrap();
    config["clusters"][0]["cluster"] = merge(config["clusters"][0]["cluster"].take(), cluster);
    (config["users"][0]["user"], config["contexts"][0]["context"]["namespace"]) = (user, namespace.into());
    let path = world::folder().join(format!("{}.kubeconfig", fleet::port()));
    fs::write(&path, config.to_string()).unwrap();
    path
}

/// With the shipped service account of a part.
pub fn account_of(t: &Scope, part: &str) -> PathBuf {
    cloud(t);
    let token = sh(&format!("{} -n holdfast-{part} create token holdfast-{part}", t.cluster().kubectl()));
    kubeconfig(t, json!({}), json!({"token": token}), &format!("holdfast-{part}"))
}

/// Runs a script in the run's folder, whatever comes of it.
pub fn run(script: &str) -> Output {
    Output::of(Command::new("timeout").args(["120", "sh", "-ec", script]).current_dir(world::folder()))
}

#[track_caller]
pub fn await_output(script: &str, expected: &str) {
    until(&format!("{expected:?} from {script}"), || run(script).stdout.trim() == expected);
}

/// Sends requests with these arguments of curl, and a URL that takes a query, for as long as `work` takes. Each must
/// get a 200.
#[track_caller]
pub fn under_load(arguments: &str, work: impl FnOnce()) {
    let is_over = AtomicBool::new(false);
    let rounds = AtomicUsize::new(0);
    let script = format!("curl -sS -o /dev/null -w '%{{http_code}}\\n' {arguments}'?n=[1-50]' 2>&1 | sort | uniq -c");
    let load = || {
        let going_on = std::iter::repeat_with(|| run(&script).stdout).take_while(|_| !is_over.load(SeqCst));
        Vec::from_iter(going_on.inspect(|_| _ = rounds.fetch_add(1, SeqCst)).filter(|it| it.trim() != "50 200"))
    };
    let await_rounds = || {
        let before = rounds.load(SeqCst);
        until("more requests", || rounds.load(SeqCst) >= before + 4);
    };
    std::thread::scope(|threads| {
        let loads = [(); 2].map(|()| threads.spawn(load));
        let outcome = catch_unwind(AssertUnwindSafe(|| (await_rounds(), work(), await_rounds())));
        is_over.store(true, SeqCst);
        let lost = loads.map(|it| it.join().unwrap()).concat();
        outcome.unwrap_or_else(|it| std::panic::resume_unwind(it));
        assert!(lost.is_empty(), "requests were lost: {lost:?}");
    });
}

/// Those of one of the cloud's parts.
pub fn pods(t: &Scope, part: &str) -> Vec<Value> {
    pods_at(t, &format!("/api/v1/namespaces/holdfast-{part}/pods"))
}

pub fn pods_at(t: &Scope, path: &str) -> Vec<Value> {
    let typed = |pod: &Value| merge(pod.clone(), json!({"apiVersion": "v1", "kind": "Pod"}));
    items(&t.api().get(path)["items"]).iter().map(typed).collect()
}

pub fn pods_of(t: &Scope, app: &str) -> Vec<Value> {
    pods_at(t, &format!("/api/v1/namespaces/{}/pods?labelSelector=app%3D{app}", t.namespace()))
}

/// The start of a command, in the test's namespace.
pub fn kubectl(t: &Scope) -> String {
    format!("{} -n {}", t.cluster().kubectl(), t.namespace())
}

/// A node with these of holdfast's own settings, whose agent is not started.
pub fn prepare(t: &Scope, spec: NodeSpec, settings: &Value) -> Arc<Node> {
    let node = t.prepare(spec);
    node.write("/etc/holdfast/holdfast.yaml", settings.to_string());
    node.sh("sync -f /var");
    node
}

pub fn start(t: &Scope, node: &Node) {
    node.start_agent();
    t.await_node(node, "Ready", is_ready);
}

/// Nodes with a link of their own. Every site has the same addresses on it.
pub struct Site {
    pub name: String,
    pub nodes: Vec<Arc<Node>>,
}

pub fn site_address(place: usize) -> String {
    format!("192.168.77.{}", place + 1)
}

impl Site {
    /// The site's name is the value of `key`. It is a zone too, or one test's lost nodes would slow another's evictions.
    pub fn boot(t: &Scope, (key, letter): (&str, &str), size: usize, settings: Value) -> Self {
        let name = format!("{}{letter}", t.namespace());
        let spec = t.spec().config(json!({"clusterDomain": "cluster.local"}));
        let spec = spec.flag(&format!("--node-labels=topology.kubernetes.io/zone={name}"));
        let node = |place| prepare(t, spec.clone().flag(&format!("--node-ip={}", site_address(place))), &settings);
        let site = Self { nodes: (0..size).map(node).collect(), name };
        for place in 0..size {
            site.plug(place);
            start(t, &site.nodes[place]);
            t.patch(&t.node_object(&site.nodes[place]), json!({"metadata": {"labels": {key: site.name}}}));
        }
        site
    }

    pub fn plug(&self, place: usize) {
        self.nodes[place].plug(&self.name, &site_address(place));
        for (other, mate) in self.nodes.iter().enumerate().filter(|it| it.0 != place) {
            self.nodes[place].sh(&format!("ip route add {} via {}", mate.pod_subnet(), site_address(other)));
        }
    }
}

/// The spec of a Deployment or a StatefulSet of one pod, labelled `app`.
pub fn workload(app: &str, script: &str, main: Value, spec: Value) -> Value {
    let labels = json!({"app": app});
    let template = json!({"metadata": {"labels": labels}, "spec": pod(app, script, main, spec)["spec"]});
    json!({"replicas": 1, "selector": {"matchLabels": labels}, "template": template})
}

pub fn grid(kind: &str, name: &str, key: &str, template: Value) -> Value {
    let spec = json!({"gridUniqKey": key, "template": template});
    json!({"apiVersion": "superedge.io/v1", "kind": kind, "metadata": {"name": name}, "spec": spec})
}

/// A Node with no machine.
pub fn imagined(t: &Scope, suffix: &str, labels: Value) -> Value {
    let metadata = json!({"name": format!("{}-{suffix}", t.namespace()), "labels": labels});
    t.api().create(&json!({"apiVersion": "v1", "kind": "Node", "metadata": metadata}))
}

/// Waits until the object's status and an event about it both give this reason and these words.
#[track_caller]
pub fn await_refusal(t: &Scope, object: &Value, reason: &str, words: &str) {
    let fits = |it: &Value| it["reason"] == reason && text(&it["message"]).contains(words);
    t.await_that(object, words, |it| condition(it, "Accepted")["status"] == "False" && fits(condition(it, "Accepted")));
    until("the event", || t.events(object).iter().any(|it| it["type"] == "Warning" && fits(it)));
}
