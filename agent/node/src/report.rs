//! Registers the Node and keeps it true. It is written when something changes, and at the report period.

use std::sync::Arc;

use holdfast_apiserver::events::Subject;
use holdfast_apiserver::watch::{Change, follow};
use holdfast_apiserver::{Api, Error};
use holdfast_core::addresses;
use holdfast_core::blocker::Blocker;
use holdfast_core::node::{self, Node};
use holdfast_core::release::{DECLARED_FEATURES, Release};
use holdfast_device::registration::CsiDrivers;
use holdfast_formats::names::is_extended_resource;
use holdfast_host::machine;
use holdfast_host::task::{Complaint, Retry, changed, publish};
use holdfast_proto::cri;
use holdfast_state::node::Registered;
use http::StatusCode;
use k8s_openapi::api::core::v1::NodeSystemInfo;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio::time::Instant;

use super::Handles;

const NODES: &str = "/api/v1/nodes";
const NAMES_PER_IMAGE: usize = 5;

#[derive(Clone, PartialEq)]
enum Sighting {
    Unheard,
    Absent,
    Present(Arc<Node>),
}

struct Reporter {
    handles: Arc<Handles>,
    api: Api,
    drivers: CsiDrivers,
    system: NodeSystemInfo,
    images: Option<Value>,
    /// The status last written to the Node with this UID, and when it must be written again regardless.
    sent: Option<(String, Value, Instant)>,
    has_asked_release: watch::Receiver<bool>,
    pod_cidr: String,
    complaint: Complaint,
}

fn read(value: &Value) -> Arc<Node> {
    Arc::new(Node::deserialize(value).unwrap_or_default())
}

pub async fn run(handles: Arc<Handles>, api: Api, drivers: CsiDrivers) {
    let (sender, mut sighting) = watch::channel(Sighting::Unheard);
    tokio::spawn(sight(handles.clone(), api.clone(), sender));
    let mut facts = handles.node.facts.clone();
    let mut network = handles.network.chain_changes();
    let mut own_drivers = drivers.clone();
    let mut runtime = handles.runtime.state.subscribe();
    let mut images = handles.runtime.images_changed.subscribe();
    let mut devices = handles.devices.capacity();
    let mut in_use = handles.volumes.in_use.subscribe();
    let mut shutting_down = handles.node.shutting_down.subscribe();
    let (asked, has_asked_release) = watch::channel(false);
    tokio::spawn(super::release::follow(handles.clone(), api.clone(), asked));
    let mut release = handles.node.control_plane.subscribe();
    let system = machine::system_info();
    let complaint = Complaint::default();
    let mut retry = Retry::uplink();
    let period = handles.settings.node_status_report_frequency;
    let mut reporter = Reporter {
        handles,
        api,
        drivers,
        system,
        images: None,
        sent: None,
        has_asked_release,
        pod_cidr: String::new(),
        complaint,
    };
    let mut pod_changes = reporter.handles.pods.changes.subscribe();
    let mut seen = Sighting::Unheard;
    let mut complaint = Complaint::default();
    loop {
        if sighting.has_changed().unwrap_or(false) {
            seen = sighting.borrow_and_update().clone();
        }
        let (pause, has_failed) = match reporter.pass(&mut seen).await {
            Ok(()) => {
                complaint.clear();
                retry.reset();
                let left = reporter.sent.as_ref().map(|(.., due)| due.saturating_duration_since(Instant::now()));
                (left.filter(|left| !left.is_zero()).unwrap_or(period), false)
            }
            Err(error) => {
                error.complain(&mut complaint, "write the Node");
                (retry.next_pause(), true)
            }
        };
        let has_local_pods = reporter.handles.store.roster.borrow().local_pods().next().is_some();
        tokio::select! {
            () = reporter.handles.node.outdated.notified() => {}
            () = changed(&mut pod_changes), if has_local_pods => {}
            () = changed(&mut sighting) => sighting.mark_changed(),
            () = changed(&mut release) => {}
            () = changed(&mut facts) => {}
            () = changed(&mut network) => {}
            () = changed(&mut own_drivers) => {}
            () = changed(&mut devices) => {}
            () = changed(&mut in_use) => {}
            () = changed(&mut shutting_down) => {}
            () = changed(&mut runtime) => reporter.images = None,
            () = changed(&mut images) => reporter.images = None,
            () = reporter.api.pause_for(pause), if has_failed => {}
            () = tokio::time::sleep(pause), if !has_failed => reporter.images = None,
        }
    }
}

async fn sight(handles: Arc<Handles>, api: Api, sender: watch::Sender<Sighting>) {
    let mut complaint = Complaint::default();
    let on = |change: Change<Arc<Node>>| {
        let node = match change {
            Change::Listed(nodes) => nodes.into_iter().next(),
            Change::Put(node) => Some(node),
            Change::Deleted(_) => None,
            Change::Failed(error) => return error.complain(&mut complaint, "follow the Node"),
        };
        publish(&handles.node.registered, node.clone().map(Registered));
        sender.send_replace(node.map_or(Sighting::Absent, Sighting::Present));
    };
    let keep = |value: Value| {
        handles.store.store_node(&value);
        read(&value)
    };
    follow(&api, NODES, &format!("metadata.name={}", handles.node.name), keep, on).await;
}

impl Reporter {
    /// `seen` is brought up to date with each answer, since the watch may lag behind our own writes.
    async fn pass(&mut self, seen: &mut Sighting) -> Result<(), Error> {
        let handles = self.handles.clone();
        let path = format!("{NODES}/{}", self.handles.node.name);
        let node = match seen {
            Sighting::Present(node) => node.clone(),
            Sighting::Absent if handles.settings.register_node => match self.register().await {
                Err(error) if error.is(StatusCode::CONFLICT) => return Ok(()),
                outcome => outcome?,
            },
            _ => {
                if let Some(node) = handles.node.object() {
                    self.pass_on_pod_cidr(&node).await;
                }
                return Ok(());
            }
        };
        *seen = Sighting::Present(node.clone());
        self.pass_on_pod_cidr(&node).await;
        // A label that the API server will not take from a node must not keep the status from it.
        let mut trouble = Ok(());
        if let Some(patch) = node::metadata_patch(self.metadata(), &node) {
            match self.api.patch(&path, &patch).await {
                Ok(answer) => *seen = Sighting::Present(read(&answer)),
                Err(error) => trouble = Err(error),
            }
        }
        // Or each start of the agent would show the oldest release for a moment.
        let _ = self.has_asked_release.wait_for(|it| *it).await;
        if let Some(status) = self.status_to_send(&node).await {
            let mut patch = status.clone();
            patch["conditions"]
                .as_array_mut()
                .into_iter()
                .flatten()
                .for_each(|it| it["lastHeartbeatTime"] = json!(holdfast_store::clock::now()));
            self.sent = None;
            let after = read(&self.api.patch(&format!("{path}/status"), &json!({"status": patch})).await?);
            handles.volumes.announce(after.status.volumes_in_use.clone());
            if handles.devices.may_have_forgotten() {
                publish(&handles.node.registered, Some(Registered(after.clone())));
                handles.devices.caught_up().await;
            }
            self.tell_of_changes(&node, &after);
            let due = Instant::now() + handles.settings.node_status_report_frequency;
            self.sent = Some((after.metadata.uid.clone(), status, due));
            *seen = Sighting::Present(after);
        }
        trouble
    }

    fn metadata(&self) -> std::collections::BTreeMap<&'static str, std::collections::BTreeMap<String, Value>> {
        let drivers = self.drivers.borrow();
        let drivers = drivers.values().map(|it| (it.name.as_str(), it.node_id.as_str(), &it.topology));
        node::metadata(&self.handles.node.name, &self.handles.settings, drivers)
    }

    async fn register(&mut self) -> Result<Arc<Node>, Error> {
        let settings = self.handles.settings.clone();
        let mut metadata =
            node::metadata_patch(self.metadata(), &Node::default()).unwrap_or_default()["metadata"].take();
        metadata["name"] = json!(self.handles.node.name);
        settings.node_labels.iter().for_each(|(key, value)| metadata["labels"][key] = json!(value));
        let uninitialized =
            json!({"key": "node.cloudprovider.kubernetes.io/uninitialized", "value": "true", "effect": "NoSchedule"});
        let taints = settings.register_with_taints.iter().map(|it| json!(it));
        let taints: Vec<Value> = taints.chain(settings.cloud_provider_external.then_some(uninitialized)).collect();
        let mut object = json!({"metadata": metadata, "spec": {"taints": taints, "providerID": settings.provider_id}});
        // Written later, these could replace what a cloud controller has written meanwhile.
        let own = self.handles.node.facts.borrow().addresses.clone();
        object["status"]["addresses"] =
            json!(addresses::to_report(&settings, &self.handles.node.name, &own, &Node::default()));
        let node = read(&self.api.create(NODES, &object).await?);
        tracing::info!("registered node {}", self.handles.node.name);
        Ok(node)
    }

    /// A runtime may build its network from the node's range.
    async fn pass_on_pod_cidr(&mut self, node: &Node) {
        let pod_cidr = node.spec.pod_cidrs.join(",");
        if pod_cidr != self.pod_cidr && self.handles.runtime.state.borrow().health.is_ok() {
            match self.handles.runtime.set_pod_cidr(&pod_cidr).await {
                Ok(()) => self.pod_cidr = pod_cidr,
                Err(why) => self.complaint.raise(format!("cannot give the runtime the pod range: {why}")),
            }
        }
    }

    async fn status_to_send(&mut self, node: &Node) -> Option<Value> {
        let handles = self.handles.clone();
        // A restart must not show as a moment of NotReady, which would taint the node.
        handles.network.first_check().await;
        let facts = handles.node.facts.borrow().clone();
        let runtime = handles.runtime.state.borrow().clone();
        if self.images.is_none() && runtime.health.is_ok() {
            self.images =
                handles.runtime.images().await.ok().map(|all| images(all, handles.settings.node_status_max_images));
        }
        let ready =
            runtime.health.clone().map_err(Blocker::failed).and(handles.network.check()).map_err(|why| why.to_string());
        let ready =
            if *handles.node.shutting_down.borrow() { Err(holdfast_core::shutdown::NOT_READY.into()) } else { ready };
        let mut conditions = node::conditions(
            facts.pressure,
            ready.as_ref().map(drop).map_err(String::as_str),
            &node.status.conditions,
            holdfast_store::clock::now(),
        );
        let hold = handles.hold.current();
        let hold = hold.as_ref().map(|(term, until)| (term.reason.as_str(), *until));
        conditions.extend(holdfast_core::hold::condition(hold, &node.status.conditions, holdfast_store::clock::now()));
        let mut capacity = facts.capacity;
        let mut allocatable = facts.allocatable;
        let unknown =
            node.status.capacity.keys().filter(|it| is_extended_resource(it) && handles.devices.may_have_forgotten());
        let devices =
            unknown.map(|name| (name.clone(), (0, 0))).chain(handles.devices.capacity().borrow().clone()).collect();
        node::add_extended(&mut capacity, &mut allocatable, &devices, node);
        for pod in handles.store.roster.borrow().local_pods() {
            if !handles.pods.all().iter().any(|it| it.pod.uid() == pod.uid() && it.status.phase.is_terminal()) {
                holdfast_core::local::check::reserve(&mut allocatable, pod);
            }
        }
        let in_use = handles.volumes.propose(&node.status.volumes_in_use);
        let handler = |(name, it): (&String, &holdfast_core::pod::support::Handler)| json!({"name": name, "features": {"recursiveReadOnlyMounts": it.recursive_read_only, "userNamespaces": it.user_namespaces}});
        let version =
            if runtime.name.is_empty() { "Unknown".into() } else { format!("{}://{}", runtime.name, runtime.version) };
        let kubelet_version = Release::reported_to(*handles.node.control_plane.borrow()).kubelet_version();
        let as_held =
            conditions.iter().all(|it| node.status.conditions.contains(it)) && in_use == node.status.volumes_in_use;
        let mut conditions = json!(conditions);
        conditions
            .as_array_mut()
            .into_iter()
            .flatten()
            .filter_map(Value::as_object_mut)
            .for_each(|it| drop(it.remove("observedGeneration")));
        let mut status = json!({
            "capacity": capacity,
            "allocatable": allocatable,
            "conditions": conditions,
            "nodeInfo": NodeSystemInfo { container_runtime_version: version, kubelet_version, ..self.system.clone() },
            "declaredFeatures": DECLARED_FEATURES,
            "daemonEndpoints": {"kubeletEndpoint": {"Port": handles.settings.server.https.map_or(0, |it| it.port())}},
            "volumesInUse": in_use,
            "runtimeHandlers": runtime.offer.handlers.iter().map(handler).collect::<Value>(),
            "features": {"supplementalGroupsPolicy": runtime.offer.strict_groups},
        });
        status["nodeInfo"]["runningInUserNamespace"] = holdfast_host::machine::is_in_user_namespace().into();
        if let Some(images) = &self.images {
            status["images"] = images.clone();
        }
        if let Some(all) = addresses::to_report(&handles.settings, &handles.node.name, &facts.addresses, node) {
            status["addresses"] = all.into_iter().chain([json!({"$patch": "replace"})]).collect();
        }
        let fresh = |(uid, sent, due): &(String, Value, Instant)| {
            *uid == node.metadata.uid && *sent == status && *due > Instant::now()
        };
        (!as_held || !self.sent.as_ref().is_some_and(fresh)).then_some(status)
    }

    fn tell_of_changes(&self, before: &Node, after: &Node) {
        let changed = |it: &&holdfast_core::model::Condition| {
            !before.status.conditions.iter().any(|old| old.kind == it.kind && old.status == it.status)
        };
        for condition in after.status.conditions.iter().filter(changed) {
            let reason = match (condition.kind.as_str(), condition.status == "True") {
                ("Ready", true) => "NodeReady",
                ("Ready", false) => "NodeNotReady",
                ("MemoryPressure", true) => "NodeHasInsufficientMemory",
                ("DiskPressure", true) => "NodeHasDiskPressure",
                ("PIDPressure", true) => "NodeHasInsufficientPID",
                _ => continue,
            };
            self.handles.events.normal(
                Subject::node(&self.handles.node.name),
                reason,
                format!("Node {} status is now: {reason}", self.handles.node.name),
            );
        }
    }
}

/// The largest images first, since those are what the scheduler weighs.
fn images(mut all: Vec<cri::Image>, most: Option<usize>) -> Value {
    all.sort_by(|one, other| (other.size, &one.id).cmp(&(one.size, &other.id)));
    let entry = |it: cri::Image| {
        let names: Vec<String> = it.repo_digests.into_iter().chain(it.repo_tags).take(NAMES_PER_IMAGE).collect();
        json!({"names": names, "sizeBytes": it.size})
    };
    all.into_iter().take(most.unwrap_or(usize::MAX)).map(entry).collect()
}
