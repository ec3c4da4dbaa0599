//! What one test gets: a namespace of its own, the shared cluster and node, and any nodes that it boots.

use std::cell::{OnceCell, RefCell};
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::sync::{Arc, LazyLock, OnceLock};

use serde_json::{Value, json};

use crate::api::{Api, items, path_of, text};
use crate::cluster::Cluster;
use crate::node::{Node, NodeSpec};
use crate::objects::{is_ready, main_status, merge, waiting};
use crate::parts::{Agent, checkout};
use crate::shell::{find, quote, sh, tail, until};

static CLUSTER: LazyLock<Cluster> = LazyLock::new(Cluster::start);
static SHARED: OnceLock<Option<Arc<Node>>> = OnceLock::new();

/// Everything is made on first use. Dropping it removes the test's pods and nodes.
#[derive(Default)]
pub struct Scope {
    namespace: OnceCell<String>,
    nodes: RefCell<Vec<Arc<Node>>>,
    /// The paths of objects to delete, which would else burden later tests.
    litter: RefCell<Vec<String>>,
}

impl Scope {
    /// The run's one control plane.
    pub fn cluster(&self) -> &'static Cluster {
        &CLUSTER
    }

    /// Its administrator's client.
    pub fn api(&self) -> &'static Api {
        &CLUSTER.api
    }

    /// The test's namespace. The name is unique in the run, so it also serves in the names of global things.
    pub fn namespace(&self) -> &str {
        static COUNT: AtomicU32 = AtomicU32::new(1);
        self.namespace.get_or_init(|| {
            let name = format!("test-{}", COUNT.fetch_add(1, SeqCst));
            CLUSTER.add_namespace(&name);
            name
        })
    }

    /// The default node, with the kubelet's polling made quick. holdfast must manage without.
    pub fn spec(&self) -> NodeSpec {
        let spec = NodeSpec::default().config(json!({"crashLoopBackOff": {"maxContainerRestartPeriod": "5s"}}));
        if spec.agent != Agent::Kubelet {
            return spec;
        }
        spec.config(json!({
            "fileCheckFrequency": "2s",
            "nodeStatusUpdateFrequency": "2s",
            "syncFrequency": "3s",
        }))
    }

    /// The Ready node that tests share. Add to it what you like, but stop and reconfigure nothing.
    pub fn node(&self) -> Arc<Node> {
        let first = || {
            // A node that does not come up fails each later test at once, not after a wait of its own.
            let booted = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| self.boot(self.spec())));
            self.litter.borrow_mut().retain(|path| !path.starts_with("/api/v1/nodes/"));
            booted.ok()
        };
        let node = SHARED.get_or_init(first).clone().expect("the shared node did not become Ready");
        self.watch(&node);
        node.assert_no_crash();
        node
    }

    /// A node of the test's own in the cluster, whose agent is not started yet.
    pub fn prepare(&self, spec: NodeSpec) -> Arc<Node> {
        let node = Arc::new(Node::prepare(spec, Some(&CLUSTER)));
        self.litter.borrow_mut().push(format!("/api/v1/nodes/{}", node.name));
        self.watch(&node);
        node
    }

    /// A Ready node of the test's own.
    #[track_caller]
    pub fn boot(&self, spec: NodeSpec) -> Arc<Node> {
        let node = self.prepare(spec);
        node.start_agent();
        self.await_node(&node, "Ready", is_ready);
        node
    }

    /// A node with no control plane, whose agent is not started yet.
    pub fn standalone(&self, spec: NodeSpec) -> Arc<Node> {
        let node = Arc::new(Node::prepare(spec, None));
        self.watch(&node);
        node
    }

    fn watch(&self, node: &Arc<Node>) {
        let mut nodes = self.nodes.borrow_mut();
        if !nodes.iter().any(|known| Arc::ptr_eq(known, node)) {
            nodes.push(node.clone());
        }
    }

    /// Gives one node alone a role that `deploy` gives to all, since other tests need nodes that lack it.
    pub fn grant(&self, node: &Node, role: &str) {
        let name = format!("{role}-{}", node.name);
        let subject = json!({"kind": "User", "name": format!("system:node:{}", node.name)});
        for mut object in CLUSTER.objects_in(&checkout(&format!("deploy/{role}-role.yaml"))) {
            object["metadata"]["name"] = name.as_str().into();
            if object["kind"] == "ClusterRoleBinding" {
                object = merge(object, json!({"roleRef": {"name": name}, "subjects": [subject]}));
            }
            self.api().create(&object);
        }
    }

    /// Gives the cluster the resource through which nodes tell each other of their pods.
    pub fn define_pod_addresses(&self) {
        let file = quote(checkout("deploy/pod-addresses.yaml"));
        sh(&format!("{} apply --server-side --force-conflicts -f {file}", CLUSTER.kubectl()));
        let answer = || self.api().request("GET", "/apis/holdfast.local/v1/podaddresses", &Value::Null);
        until("the definition", || matches!(answer(), Ok((200, _))));
    }

    /// The Node object, or null.
    pub fn node_object(&self, node: &Node) -> Value {
        self.api().get(&format!("/api/v1/nodes/{}", node.name))
    }

    /// When the node last renewed its lease, or null.
    pub fn lease_time(&self, node: &Node) -> Value {
        let lease =
            self.api().get(&format!("/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases/{}", node.name));
        lease["spec"]["renewTime"].clone()
    }

    /// Waits until the Node object is so, and returns it. The agent must not end meanwhile.
    #[track_caller]
    pub fn await_node(&self, node: &Node, what: &str, is_so: impl Fn(&Value) -> bool) -> Value {
        find(&format!("{}: {what}", node.name), || {
            node.assert_no_crash();
            Some(self.node_object(node)).filter(&is_so)
        })
    }

    /// Creates an object in the test's namespace.
    #[track_caller]
    pub fn create(&self, mut object: Value) -> Value {
        object["metadata"]["namespace"] = self.namespace().into();
        self.api().create(&object)
    }

    /// Creates a pod that is bound to a node, and does not wait.
    #[track_caller]
    pub fn assign(&self, node: &Node, mut pod: Value) -> Value {
        pod["spec"]["nodeName"] = node.name.as_str().into();
        self.create(pod)
    }

    /// Creates such a pod, and returns it once it is Ready.
    #[track_caller]
    pub fn start(&self, node: &Node, pod: Value) -> Value {
        self.await_ready(&self.assign(node, pod))
    }

    /// An object as it is now, or null.
    pub fn current(&self, object: &Value) -> Value {
        self.api().get(&path_of(object))
    }

    /// Applies a merge patch to an object.
    #[track_caller]
    pub fn patch(&self, object: &Value, patch: Value) {
        self.api().patch(&path_of(object), &patch);
    }

    /// Waits until an object is so, and returns it.
    #[track_caller]
    pub fn await_that(&self, object: &Value, what: &str, is_so: impl Fn(&Value) -> bool) -> Value {
        find(&format!("{}: {what}", path_of(object)), || {
            self.nodes.borrow().iter().for_each(|node| node.assert_no_crash());
            Some(self.current(object)).filter(&is_so)
        })
    }

    /// Waits until a pod is Ready with an address, and returns it.
    #[track_caller]
    pub fn await_ready(&self, pod: &Value) -> Value {
        self.await_that(pod, "Ready", |pod| is_ready(pod) && pod["status"]["podIP"].is_string())
    }

    /// Waits until a pod is Ready after the first restart of its container `main`, and returns it.
    #[track_caller]
    pub fn await_restart(&self, pod: &Value) -> Value {
        self.await_that(pod, "restarted", |pod| main_status(pod)["restartCount"] == 1 && is_ready(pod))
    }

    /// Waits until a pod is in a phase, and returns it.
    #[track_caller]
    pub fn await_phase(&self, pod: &Value, phase: &str) -> Value {
        self.await_that(pod, phase, |pod| pod["status"]["phase"] == phase)
    }

    /// Deletes an object, and waits until it is gone.
    #[track_caller]
    pub fn delete(&self, object: &Value) {
        self.api().delete(&path_of(object));
        until(&format!("the end of {}", path_of(object)), || self.current(object).is_null());
    }

    /// The events about an object that has its name.
    pub fn events(&self, object: &Value) -> Vec<Value> {
        let namespace = object["metadata"]["namespace"].as_str().unwrap_or("default");
        let query = format!("fieldSelector=involvedObject.name%3D{}", text(&object["metadata"]["name"]));
        items(&self.api().get(&format!("/api/v1/namespaces/{namespace}/events?{query}"))["items"]).to_vec()
    }

    /// Waits for such an event with this reason, and returns it.
    #[track_caller]
    pub fn await_event(&self, object: &Value, reason: &str) -> Value {
        find(&format!("an event {reason}"), || self.events(object).into_iter().find(|event| event["reason"] == reason))
    }

    /// Waits until one event about a pod, or the reason why its container waits, holds all of these words.
    #[track_caller]
    pub fn await_complaint(&self, pod: &Value, words: &[&str]) {
        let fits = |message: &str| words.iter().all(|word| message.contains(word));
        until(&format!("a complaint with {words:?}"), || {
            fits(waiting(&self.current(pod), "message"))
                || self.events(pod).iter().any(|event| event["type"] == "Warning" && fits(text(&event["message"])))
        });
    }

    /// What helps to explain a failure: the state of the test's pods, and the end of each agent's log.
    pub fn evidence(&self) -> String {
        let mut report = String::new();
        if let Some(Ok((_, pods))) = self.pods_path().map(|path| self.api().request("GET", &path, &Value::Null)) {
            for pod in items(&pods["items"]) {
                report += &format!("\n--- {}\n{}\n", path_of_listed(pod), pod["status"]);
            }
        }
        for node in self.nodes.borrow().iter() {
            let log = node.log_path("agent");
            report += &format!("\n--- {}\n{}", log.display(), tail(&log, 20));
        }
        report
    }

    fn pods_path(&self) -> Option<String> {
        self.namespace.get().map(|namespace| format!("/api/v1/namespaces/{namespace}/pods"))
    }
}

fn path_of_listed(pod: &Value) -> String {
    format!("pod {}/{}", text(&pod["metadata"]["namespace"]), text(&pod["metadata"]["name"]))
}

impl Drop for Scope {
    fn drop(&mut self) {
        self.nodes.take();
        for path in self.pods_path().into_iter().chain(self.litter.take()) {
            let _ = self.api().request("DELETE", &path, &Value::Null);
        }
    }
}
