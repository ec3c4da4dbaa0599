//! What is true on a node, found without asking its agent.

use std::collections::BTreeMap;
use std::fs;

use holdfast_proto::cri::image_service_client::ImageServiceClient;
use holdfast_proto::cri::runtime_service_client::RuntimeServiceClient;
use holdfast_proto::cri::{self, ContainerState};
use nix::unistd::Pid;
use serde_json::Value;
use tonic::transport::Channel;
use tonic::{Response, Status};

use super::Node;
use crate::api::text;
use crate::parts::Runtime;
use crate::shell::{Output, find, until};
use crate::{block_on, dial};

impl Node {
    /// One call to the runtime.
    pub fn cri<T>(
        &self,
        call: impl AsyncFnOnce(&mut RuntimeServiceClient<Channel>) -> Result<Response<T>, Status>,
    ) -> Result<T, Status> {
        let socket = self.path(self.runtime_kind().socket());
        block_on(async { Ok(call(&mut RuntimeServiceClient::new(dial(&socket).await?)).await?.into_inner()) })
    }

    /// One call to the runtime's image service.
    pub fn cri_images<T>(
        &self,
        call: impl AsyncFnOnce(&mut ImageServiceClient<Channel>) -> Result<Response<T>, Status>,
    ) -> Result<T, Status> {
        let socket = self.path(self.runtime_kind().socket());
        block_on(async { Ok(call(&mut ImageServiceClient::new(dial(&socket).await?)).await?.into_inner()) })
    }

    /// The tags of the runtime's images.
    pub fn images(&self) -> Vec<String> {
        let list = self.cri_images(async |images| images.list_images(cri::ListImagesRequest::default()).await);
        list.unwrap().images.into_iter().flat_map(|image| image.repo_tags).collect()
    }

    pub(super) fn runtime_answers(&self) -> bool {
        self.cri(async |runtime| runtime.status(cri::StatusRequest::default()).await).is_ok()
    }

    /// The sandboxes, in any state, of a pod given as its object.
    pub fn sandboxes(&self, pod: &Value) -> Vec<cri::PodSandbox> {
        let filter = Some(cri::PodSandboxFilter { label_selector: selector(pod), ..Default::default() });
        self.cri(async |runtime| runtime.list_pod_sandbox(cri::ListPodSandboxRequest { filter }).await).unwrap().items
    }

    /// The pod's containers in any state.
    pub fn containers(&self, pod: &Value) -> Vec<cri::Container> {
        let filter = Some(cri::ContainerFilter { label_selector: selector(pod), ..Default::default() });
        let request = cri::ListContainersRequest { filter };
        self.cri(async |runtime| runtime.list_containers(request).await).unwrap().containers
    }

    /// The id of the pod's container `main`, if it runs.
    pub fn running(&self, pod: &Value) -> Option<String> {
        let is_main = |container: &cri::Container| container.metadata.as_ref().is_some_and(|own| own.name == "main");
        let mut containers = self.containers(pod).into_iter();
        containers.find(|one| is_main(one) && one.state() == ContainerState::ContainerRunning).map(|one| one.id)
    }

    /// Waits until the pod's container `main` runs, and returns its id.
    #[track_caller]
    pub fn await_running(&self, pod: &Value) -> String {
        find(&format!("pod {} to run", pod["metadata"]["name"]), || {
            self.assert_no_crash();
            self.running(pod)
        })
    }

    /// The address of the pod's ready sandbox, if it has one.
    pub fn pod_ip(&self, pod: &Value) -> Option<String> {
        let ready = self.sandboxes(pod).into_iter().find(|one| one.state() == cri::PodSandboxState::SandboxReady)?;
        let request = cri::PodSandboxStatusRequest { pod_sandbox_id: ready.id, verbose: false };
        Some(self.cri(async |runtime| runtime.pod_sandbox_status(request).await).ok()?.status?.network?.ip)
    }

    /// What the pod serves on port 80, if anything.
    pub fn page_of(&self, pod: &Value) -> Option<String> {
        self.fetch(&self.pod_ip(pod)?)
    }

    /// Kills a container or a sandbox behind the agent's back.
    pub fn kill(&self, id: &str) {
        match self.runtime_kind() {
            Runtime::CriO => super::cri_o::kill(self, id),
            _ => drop(self.sh(&self.kill_command(id))),
        }
    }

    /// A script that kills a container.
    pub fn kill_command(&self, id: &str) -> String {
        match self.runtime_kind() {
            Runtime::CriO => format!("runc --root /run/containers/runc kill {id} KILL"),
            _ => format!("ctr -n k8s.io task kill --signal KILL {id}"),
        }
    }

    /// Runs a script in the pod's container `main`, whatever comes of it.
    #[track_caller]
    pub fn try_exec(&self, pod: &Value, script: &str) -> Output {
        let cmd = ["sh", "-ec", script].map(String::from).into();
        let request = cri::ExecSyncRequest { container_id: self.await_running(pod), cmd, timeout: 60 };
        let done = self.cri(async |runtime| runtime.exec_sync(request).await).unwrap();
        let lossy = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        Output { code: Some(done.exit_code), stdout: lossy(&done.stdout), stderr: lossy(&done.stderr) }
    }

    /// Runs a script there that must succeed, and returns its trimmed output.
    #[track_caller]
    pub fn exec(&self, pod: &Value, script: &str) -> String {
        self.try_exec(pod, script).checked(script)
    }

    /// The lines that one attempt of a container has printed. The pod needs its uid.
    pub fn output(&self, pod: &Value, container: &str, attempt: u32) -> Vec<String> {
        let [namespace, name, uid] = ["namespace", "name", "uid"].map(|field| text(&pod["metadata"][field]));
        let log = self.read(&format!("/var/log/pods/{namespace}_{name}_{uid}/{container}/{attempt}.log"));
        log.lines().filter_map(|line| line.splitn(4, ' ').nth(3)).map(String::from).collect()
    }

    /// A file's text, or nothing where there is no such file.
    pub fn read(&self, path: &str) -> String {
        String::from_utf8_lossy(&fs::read(self.path(path)).unwrap_or_default()).into_owned()
    }

    /// All that the node's agents have logged.
    pub fn agent_log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.log_path("agent")).unwrap_or_default()).into_owned()
    }

    /// The lines of that log that hold this text.
    pub fn logged(&self, text: &str) -> Vec<String> {
        self.agent_log().lines().filter(|line| line.contains(text)).map(String::from).collect()
    }

    /// The lines of the mount table that hold this text.
    pub fn mounts(&self, text: &str) -> Vec<String> {
        self.read("/proc/1/mountinfo").lines().filter(|line| line.contains(text)).map(String::from).collect()
    }

    /// The trimmed page at `HOST[:PORT][/PATH]` as fetched from the node, if it answers.
    pub fn fetch(&self, address: &str) -> Option<String> {
        let done = self.run(&format!("curl --silent --fail --max-time 2 http://{address}"));
        (done.code == Some(0)).then(|| done.stdout.trim().into())
    }

    /// The IPv4 rules of the bundled plugins that translate addresses.
    pub fn own_rules(&self) -> Vec<String> {
        let listed = self.run("nft list table ip holdfast_cni").stdout;
        listed.lines().filter(|it| it.contains("dnat to") || it.contains("masquerade")).map(String::from).collect()
    }

    /// What remains of a pod, given as it was while it ran: a word for each kind of thing.
    pub fn remains(&self, pod: &Value) -> Vec<&'static str> {
        let uid = text(&pod["metadata"]["uid"]);
        let ip = text(&pod["status"]["podIP"]);
        assert!(!uid.is_empty() && !ip.is_empty(), "the pod has no uid or no address: {pod}");
        let names_it = |rule: &String| rule.split([' ', ':']).any(|word| word == ip);
        let kinds = [
            ("sandbox", !self.sandboxes(pod).is_empty()),
            ("container", !self.containers(pod).is_empty()),
            ("mount", !self.mounts(uid).is_empty()),
            ("folder", self.path(&format!("/var/lib/kubelet/pods/{uid}")).exists()),
            ("address", self.run(&format!("ls /var/lib/cni/networks/*/{ip}")).code == Some(0)),
            ("rule", self.sh("iptables-save").contains(&format!(" {ip}:")) || self.own_rules().iter().any(names_it)),
        ];
        kinds.into_iter().filter_map(|(kind, remains)| remains.then_some(kind)).collect()
    }

    /// Waits until nothing remains of such a pod.
    #[track_caller]
    pub fn await_no_remains(&self, pod: &Value) {
        let start = std::time::Instant::now();
        until("the pod's remains to go", || {
            let remains = self.remains(pod);
            assert!(remains.is_empty() || start.elapsed() < crate::shell::PATIENCE, "the pod left {remains:?}");
            remains.is_empty()
        });
    }

    /// Writes a static pod's manifest, and returns the pod under the name that the agent gives it.
    pub fn add_manifest(&self, pod: &Value) -> Value {
        self.write(&format!("{}/{}.yaml", super::MANIFESTS, text(&pod["metadata"]["name"])), pod.to_string());
        self.static_pod(text(&pod["metadata"]["name"]))
    }

    /// Enough of a static pod in the default namespace to find it in the runtime, or its mirror in the API.
    pub fn static_pod(&self, name: &str) -> Value {
        let metadata = serde_json::json!({"namespace": "default", "name": format!("{name}-{}", self.name)});
        serde_json::json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata})
    }

    /// The sum of these sizes in `/proc/PID/status`, in bytes, over the agent and every process below it.
    pub fn agent_memory(&self, fields: &[&str]) -> u64 {
        family(self.with_agent(|agent| agent.pid())).into_iter().map(|pid| sizes(pid, fields)).sum()
    }

    /// A live process of this name below the runtime. Shims leave its family, so no pod's process is among them.
    pub fn started_by_runtime(&self, name: &str) -> Option<Pid> {
        family(self.runtime_pid()).into_iter().find(|pid| {
            let stat = fs::read_to_string(format!("/proc/{pid}/stat")).unwrap_or_default();
            stat.contains(&format!("({name}) ")) && !stat.contains(") Z ")
        })
    }
}

fn selector(pod: &Value) -> BTreeMap<String, String> {
    ["namespace", "name"].map(|key| (format!("io.kubernetes.pod.{key}"), text(&pod["metadata"][key]).into())).into()
}

fn sizes(pid: Pid, fields: &[&str]) -> u64 {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
    let wanted = status.lines().filter_map(|line| line.split_once(':')).filter(|it| fields.contains(&it.0));
    wanted.filter_map(|it| it.1.split_whitespace().next()?.parse::<u64>().ok()).sum::<u64>() * 1024
}

/// A process and all below it, parents first.
fn family(pid: Pid) -> Vec<Pid> {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    let children: String = threads.flat_map(|it| fs::read_to_string(it.path().join("children"))).collect();
    let below = children.split_whitespace().flat_map(str::parse).map(Pid::from_raw).flat_map(family);
    std::iter::once(pid).chain(below).collect()
}
