//! What is so on the node and in the cluster, found without asking the agent.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;

use holdfast_proto::cri::{self, ContainerState, PodSandboxState};
use serde_json::Value;

use super::driver;
use super::script::Kit;
use super::shop::MARKS;
use crate::api::{items, text};
use crate::node::Node;

const ROOT: &str = "/var/lib/kubelet";

/// What the runtime has of one pod.
#[derive(Debug, Default)]
pub struct Resident {
    pub uid: String,
    /// Of each ready sandbox.
    pub addresses: Vec<String>,
    /// The name and id of each container that runs.
    pub running: Vec<(String, String)>,
}

impl Resident {
    /// The id of the container `main`.
    pub fn main(&self) -> Option<&str> {
        self.running.iter().find(|(name, _)| name == "main").map(|(_, id)| id.as_str())
    }
}

/// By the pods' names. Empty where the runtime does not answer.
pub fn residents(node: &Node) -> BTreeMap<String, Resident> {
    let look = node.cri(async |runtime| {
        let mut found = BTreeMap::<String, Resident>::new();
        for sandbox in runtime.list_pod_sandbox(cri::ListPodSandboxRequest::default()).await?.into_inner().items {
            let is_ready = sandbox.state() == PodSandboxState::SandboxReady;
            let own = sandbox.metadata.unwrap();
            let resident = found.entry(own.name).or_default();
            resident.uid = own.uid;
            let request = cri::PodSandboxStatusRequest { pod_sandbox_id: sandbox.id, verbose: false };
            if is_ready && let Ok(answer) = runtime.pod_sandbox_status(request).await {
                resident.addresses.extend(answer.into_inner().status.and_then(|it| it.network).map(|it| it.ip));
            }
        }
        for it in runtime.list_containers(cri::ListContainersRequest::default()).await?.into_inner().containers {
            let resident = found.entry(it.labels["io.kubernetes.pod.name"].clone()).or_default();
            if it.state() == ContainerState::ContainerRunning {
                resident.running.push((it.metadata.unwrap().name, it.id));
            }
        }
        Ok(found.into())
    });
    look.unwrap_or_default()
}

/// What one pod serves. A page that it lacks is empty.
#[derive(Debug, Default)]
pub struct Pages {
    pub word: String,
    pub sensor: String,
    pub edition: String,
    pub record: String,
}

pub fn pages(node: &Node, addresses: &[&str]) -> BTreeMap<String, Pages> {
    let urls = Vec::from_iter(addresses.iter().map(|it| format!("'http://{it}/{{word,sensor,edition,record}}'")));
    let said = node.run(&format!("curl --silent --fail --max-time 2 --write-out '|' {}", urls.join(" "))).stdout;
    let mut all = said.split('|').map(|it| it.trim().to_owned());
    let mut next = || all.next().unwrap_or_default();
    let read = |it: &&str| (it.to_string(), Pages { word: next(), sensor: next(), edition: next(), record: next() });
    addresses.iter().map(read).collect()
}

/// What pods hold on the node, each as the uids of the pods unless it says otherwise.
#[derive(Debug)]
pub struct Holdings {
    pub mounts: BTreeSet<String>,
    /// How many volumes are staged.
    pub staged: usize,
    /// How many loop devices the claim's image has.
    pub loops: usize,
    pub folders: BTreeSet<String>,
    pub cgroups: BTreeSet<String>,
    pub devices: BTreeSet<String>,
    /// The leased addresses.
    pub leases: BTreeSet<String>,
    /// How many links the bridge has.
    pub links: usize,
    /// How many devices limit what a pod sends.
    pub queues: usize,
    /// `PORT>ADDRESS` for each rule of a host port, sorted.
    pub rules: Vec<String>,
    /// The pod's address for each of the bundled plugins' masquerades, sorted.
    pub masquerades: Vec<String>,
}

pub fn holdings(node: &Node, kit: Kit) -> Holdings {
    let pods = format!("{ROOT}/pods/");
    let points = Vec::from_iter(node.mounts(ROOT).iter().flat_map(|it| it.split(' ').nth(4).map(String::from)));
    let checkpoint = node.read(&format!("{ROOT}/device-plugins/kubelet_internal_checkpoint"));
    let checkpoint: Value = serde_json::from_str(&checkpoint).unwrap_or_default();
    let classes = ["", "/memory"].map(|it| names(node, &format!("/sys/fs/cgroup{it}/kubepods/besteffort")));
    let own = node.own_rules();
    let foreign = node.sh("iptables-save -t nat");
    let rule = |line: &str| {
        let port = line.split_once("dport ")?.1.split(' ').next()?;
        let (_, target) = line.split_once("--to-destination ").or(line.split_once("dnat to "))?;
        Some(format!("{port}>{}", target.split_once(':')?.0))
    };
    let mut rules = Vec::from_iter(foreign.lines().chain(own.iter().map(String::as_str)).filter_map(rule));
    // CRI-O maps host ports itself, in elements for TCP and UDP like `tcp . 8001 comment "X" : 10.202.1.2 . 80`.
    let mapped = node.run("nft list map ip crio-hostports hostports").stdout;
    let element = |it: &str| Some(format!("{}>{}", it.split(' ').next()?, it.split_once(" : ")?.1.split(' ').next()?));
    rules.extend(mapped.split("p . ").skip(1).filter_map(element));
    rules.sort();
    let subject = |line: &String| line.split(' ').find(|it| it.starts_with("10.")).unwrap_or(line).to_owned();
    let mut masquerades = Vec::from_iter(own.iter().filter(|it| it.contains("masquerade")).map(subject));
    masquerades.sort();
    let leases = names(node, kit.leases());
    let bridge = kit.bridge();
    Holdings {
        mounts: points.iter().flat_map(|it| it.strip_prefix(&pods)?.split('/').next().map(String::from)).collect(),
        staged: points.iter().filter(|it| it.ends_with("/globalmount")).count(),
        loops: driver::loop_devices(node),
        folders: names(node, &pods),
        cgroups: classes.iter().flatten().flat_map(|it| it.strip_prefix("pod").map(String::from)).collect(),
        devices: items(&checkpoint["Data"]["PodDeviceEntries"]).iter().map(|it| text(&it["PodUID"]).into()).collect(),
        leases: leases.into_iter().filter(|it| it.starts_with("10.")).collect(),
        links: names(node, &format!("/sys/class/net/{bridge}/brif")).len(),
        queues: names(node, "/sys/class/net").iter().filter(|it| it.starts_with("bwp")).count(),
        rules,
        masquerades,
    }
}

/// The pods of which a container has found another run of itself alive.
pub fn doubled(node: &Node) -> Vec<String> {
    names(node, MARKS).iter().flat_map(|it| it.strip_suffix(".twice").map(String::from)).collect()
}

pub fn runs_of(node: &Node, job: &str) -> usize {
    node.read(&format!("{MARKS}/{job}.runs")).len()
}

fn names(node: &Node, folder: &str) -> BTreeSet<String> {
    let entries = fs::read_dir(node.path(folder)).into_iter().flatten().flatten();
    entries.map(|it| it.file_name().to_string_lossy().into_owned()).collect()
}
