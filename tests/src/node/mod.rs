//! A node: a machine with its own disk and uplink, a container runtime, and an agent.

mod cri_o;
mod disk;
mod inspect;
mod machine;
mod spec;

use std::collections::VecDeque;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{LazyLock, Mutex, MutexGuard};

use serde_json::Value;

use self::machine::Machine;
pub use self::machine::{Frozen, Process};
pub use self::spec::{CONFIG_FILE, HANDLER, KUBECONFIG, MANIFESTS, NETWORK_FILE, NodeSpec};
use crate::parts::{Agent, Runtime, Shim, tool};
use crate::shell::{Output, PATIENCE, quote, sh, until};
use crate::world::{self, BRIDGE, CLOUD_IP};
use crate::{cluster, image, lock};

/// The numbers that give nodes their addresses. The one that has been free longest goes first.
static FREE: LazyLock<Mutex<VecDeque<u8>>> = LazyLock::new(|| Mutex::new((1..=248).collect()));

/// Tests may share one, so every method takes `&self`. Dropping it removes it whole.
pub struct Node {
    pub name: String,
    pub ip: String,
    number: u8,
    folder: PathBuf,
    standalone: bool,
    online: AtomicBool,
    spec: Mutex<NodeSpec>,
    agent: Mutex<Option<Process>>,
    runtime: Mutex<Option<Process>>,
    machine: Mutex<Option<Machine>>,
}

impl Node {
    /// Boots a machine with images and configuration in place, and the runtime up. The agent is not started.
    /// With a cluster it gets credentials; without, it is standalone.
    pub fn prepare(spec: NodeSpec, cluster: Option<&cluster::Cluster>) -> Self {
        static COUNT: AtomicUsize = AtomicUsize::new(0);
        let name = format!("node-{}", COUNT.fetch_add(1, SeqCst) + 1);
        let number = lock(&FREE).pop_front().unwrap_or_else(|| panic!("the run is out of node addresses"));
        let folder = world::folder().join(&name);
        fs::create_dir_all(folder.join("disk")).unwrap();
        sh(&format!("mkfs.ext4 -q -E lazy_itable_init=1,lazy_journal_init=1 {} 8G", quote(folder.join("disk.img"))));
        let plugins = if spec.runtime == Runtime::CriO { Runtime::V2 } else { spec.runtime }.prefix().join("lib/cni");
        let node = Self {
            ip: format!("10.201.0.{}", number + 1),
            name,
            number,
            folder,
            standalone: cluster.is_none(),
            online: AtomicBool::new(true),
            spec: Mutex::new(spec),
            agent: Mutex::default(),
            runtime: Mutex::default(),
            machine: Mutex::default(),
        };
        node.power_on();
        // These are overlays, so this only hides whatever the host keeps there.
        node.sh(&format!(
            "cd /etc; rm -rf cdi cni containerd containers crio holdfast kubernetes hosts machine-id resolv.conf /opt/cni /opt/holdfast
             mkdir -p /opt/cni/bin {MANIFESTS}; ln -s {}/* /opt/cni/bin",
            quote(plugins)
        ));
        let shim = node.shim();
        for (path, content) in spec::system_files(&node.name, number, shim) {
            node.write(&path, content);
        }
        if shim == Shim::Crun {
            node.sh(&format!("mkdir -p /opt/holdfast/bin; ln -s {} /opt/holdfast/bin", quote(tool("crun/bin/crun"))));
        }
        if node.runtime_kind() == Runtime::CriO {
            cri_o::configure(&node);
        }
        node.name_registry(image::REGISTRY, &image::registry_url());
        if cluster.is_some() {
            let identity = cluster::kubeconfig(&node.name, &format!("/O=system:nodes/CN=system:node:{}", node.name));
            node.write(KUBECONFIG, fs::read(identity).unwrap());
        }
        node.configure(|_| ());
        node.start_runtime();
        node.import_preloaded();
        node.sh("sync -f /var");
        node
    }

    /// Changes the node's spec, its agent included, from the agent's or runtime's next start.
    pub fn configure(&self, change: impl FnOnce(&mut NodeSpec)) {
        let mut spec = lock(&self.spec);
        change(&mut spec);
        self.write(CONFIG_FILE, spec.kubelet_config(self.standalone).to_string());
        if !spec.own.is_null() {
            self.write("/etc/holdfast/holdfast.yaml", spec.own.to_string());
        }
    }

    /// The CNI list that the node started with.
    pub fn network(&self) -> Value {
        spec::network(self.number)
    }

    /// The range of that list, to which the harness has a route.
    pub fn pod_subnet(&self) -> String {
        spec::pod_subnet(self.number)
    }

    /// Leaves the node with no network plugin and no list, as a host that has only containerd.
    pub fn remove_network(&self) {
        self.sh(&format!("rm /opt/cni/bin/* {NETWORK_FILE}; sync -f /var"));
    }

    /// Sets `cni.builtIn`, as the only one of holdfast's own settings.
    pub fn set_built_in_network(&self, is_on: bool) {
        self.write("/etc/holdfast/holdfast.yaml", format!("cni: {{builtIn: {is_on}}}"));
        self.sh("sync -f /var");
    }

    /// Adds an image from an archive to the runtime.
    pub fn import(&self, archive: &Path) {
        match self.runtime_kind() {
            Runtime::CriO => cri_o::import(self, archive),
            _ => drop(self.sh(&format!("ctr -n k8s.io images import {}", quote(archive)))),
        }
    }

    /// Sends the runtime's pulls from a host to this URL. CRI-O takes it up at its next start.
    pub fn name_registry(&self, host: &str, url: &str) {
        match self.runtime_kind() {
            Runtime::CriO => cri_o::name_registry(self, host, url),
            _ => self.write(
                &format!("/etc/containerd/certs.d/{host}/hosts.toml"),
                format!("server = {url:?}\n[host.{url:?}]\n"),
            ),
        }
    }

    /// The one that it was prepared with.
    pub fn shim(&self) -> Shim {
        lock(&self.spec).shim
    }

    fn runtime_kind(&self) -> Runtime {
        lock(&self.spec).runtime
    }

    /// Adds the images that every node starts with.
    pub fn import_preloaded(&self) {
        image::PRELOADED.iter().for_each(|archive| self.import(archive));
    }

    /// Boots from the disk as it is. Neither runtime nor agent is started.
    pub fn power_on(&self) {
        let machine = Machine::boot(&self.name, &self.folder);
        let Self { name, ip, .. } = self;
        sh(&format!("ip link add {name} master {BRIDGE} type veth peer name eth0 netns {}", machine.init.pid()));
        *lock(&self.machine) = Some(machine);
        self.sh(&format!("ip address add {ip}/24 dev eth0; ip link set eth0 up; ip route add default via {CLOUD_IP}"));
        sh(&format!("ip route replace {} via {ip}; ip neighbour flush to {ip}", spec::pod_subnet(self.number)));
        self.set_uplink(self.online.load(SeqCst));
    }

    /// Loses every write that was not synced, and ends every process. Drop the node's doubles first.
    pub fn cut_power(&self) {
        self.cut_power_and(|| ());
    }

    /// The same, with a call that drops the doubles once nothing more can reach the disk or the uplink.
    pub fn cut_power_and(&self, drop_doubles: impl FnOnce()) {
        self.assert_own_disk();
        sh(&format!("ip link set {} down", self.name));
        // This is the shutdown ioctl without a flush of the journal, which ext4 shares with XFS.
        self.sh("xfs_io -x -c shutdown /var");
        drop_doubles();
        self.power_off();
        until("the disk to be released", || self.loop_device().is_empty());
    }

    fn power_off(&self) {
        if let Some(machine) = lock(&self.machine).take() {
            // The kernel would remove the link only some time after the namespace's last process.
            Output::of(Command::new("ip").args(["link", "delete", &self.name]));
            drop(machine);
        }
        lock(&self.agent).take();
        lock(&self.runtime).take();
    }

    /// Plugs the uplink in or pulls it out. It stays so across boots.
    pub fn set_uplink(&self, online: bool) {
        self.online.store(online, SeqCst);
        sh(&format!("ip link set {} {}", self.name, if online { "up" } else { "down" }));
    }

    /// Gives this boot a second link, `lan`, with an address on a bridge that the cloud has no address on.
    pub fn plug(&self, bridge: &str, address: &str) {
        let link = format!("{}-lan", self.name);
        let pid = self.machine().as_ref().expect("a node with power").init.pid();
        sh(&format!(
            "ip link show {bridge} || ip link add {bridge} up type bridge; ip link delete {link} || :
             ip link add {link} up master {bridge} type veth peer name lan netns {pid}"
        ));
        self.sh(&format!("ip address add {address}/24 dev lan; ip link set lan up"));
    }

    /// Starts the runtime and waits until it serves CRI.
    pub fn start_runtime(&self) {
        let kind = self.runtime_kind();
        let command = match kind {
            Runtime::CriO => cri_o::COMMAND,
            _ => ["containerd", "--config=/etc/containerd/config.toml"],
        };
        let process = self.spawn(kind.name(), &command);
        *lock(&self.runtime) = Some(process);
        until(kind.name(), || self.runtime_answers());
    }

    /// Stops the runtime where it is: its socket stays open, and no call is answered.
    pub fn freeze_runtime(&self) -> Frozen {
        lock(&self.runtime).as_ref().expect("a runtime that was started").freeze()
    }

    /// The runtime's process, as the harness sees it.
    pub fn runtime_pid(&self) -> nix::unistd::Pid {
        lock(&self.runtime).as_ref().expect("a runtime that was started").pid()
    }

    /// Kills the runtime. Its containers go on.
    pub fn kill_runtime(&self) {
        lock(&self.runtime).take().expect("a runtime that was started");
    }

    /// Starts the agent, and does not wait for anything.
    pub fn start_agent(&self) {
        let spec = lock(&self.spec).clone();
        let mut command = self.command();
        command.envs(spec.env);
        if spec.subcommand && spec.agent != Agent::Kubelet {
            command.arg(spec.agent.program()).arg("agent");
        } else {
            let link = self.folder.join("kubelet");
            let _ = fs::remove_file(&link);
            std::os::unix::fs::symlink(spec.agent.program(), &link).unwrap();
            command.arg(link);
        }
        command.args([format!("--config={CONFIG_FILE}"), format!("--node-ip={}", self.ip)]);
        if !self.standalone {
            command.arg(format!("--kubeconfig={KUBECONFIG}"));
        }
        let mut agent = lock(&self.agent);
        assert!(!agent.as_mut().is_some_and(Process::is_running), "{} already has an agent", self.name);
        *agent = Some(Process::start(command.args(spec.flags), &self.log_path("agent")));
    }

    /// Kills the agent with no warning.
    pub fn kill_agent(&self) {
        self.assert_no_crash();
        lock(&self.agent).take().expect("an agent that was started");
    }

    /// Fails if the agent has ended other than by [`Self::kill_agent`], so that nobody waits on it in vain.
    #[track_caller]
    pub fn assert_no_crash(&self) {
        let is_sound = lock(&self.agent).as_mut().is_none_or(Process::is_running);
        assert!(is_sound, "the agent of {} has ended", self.name);
    }

    /// Kills the agent, and starts another in its place with the same flags.
    pub fn swap_agent(&self, agent: Agent) {
        self.kill_agent();
        self.configure(|spec| spec.agent = agent);
        self.start_agent();
    }

    /// Lends the process of the agent that was started last.
    pub fn with_agent<T>(&self, look: impl FnOnce(&mut Process) -> T) -> T {
        look(lock(&self.agent).as_mut().expect("an agent that was started"))
    }

    /// Starts a program on the node, with its output in the log of this name.
    pub fn spawn(&self, log: &str, arguments: &[&str]) -> Process {
        Process::start(self.command().args(arguments), &self.log_path(log))
    }

    /// Runs a script on the node, whatever comes of it.
    pub fn run(&self, script: &str) -> Output {
        Output::of(self.command().args(["timeout", &PATIENCE.as_secs().to_string(), "sh", "-ec", script]))
    }

    /// Runs a script on the node that must succeed, and returns its trimmed output.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        self.run(script).checked(script)
    }

    /// Runs the `holdfast` command on the node, whatever comes of it. The arguments are part of a shell script.
    pub fn cli(&self, arguments: &str) -> Output {
        self.run(&format!("{} {arguments}", quote(self.cli_program())))
    }

    /// What such a command prints with `-o json`, whatever its exit code; null if it prints nothing.
    #[track_caller]
    pub fn cli_json(&self, arguments: &str) -> Value {
        let done = self.cli(&format!("{arguments} -o json"));
        if done.stdout.is_empty() { Value::Null } else { serde_json::from_str(&done.stdout).expect(&done.stdout) }
    }

    /// The path of that command.
    pub fn cli_program(&self) -> PathBuf {
        lock(&self.spec).agent.program()
    }

    fn command(&self) -> Command {
        let mut command = self.machine().as_ref().expect("a node with power").enter();
        let runtime = self.runtime_kind().prefix();
        command.env(
            "PATH",
            format!("{}/bin:/usr/sbin:/usr/bin:/sbin:/bin:/usr/local/sbin:/usr/local/bin", runtime.display()),
        );
        command
    }

    fn machine(&self) -> MutexGuard<'_, Option<Machine>> {
        lock(&self.machine)
    }

    /// Where the harness reaches an absolute path of the node's.
    pub fn path(&self, path: &str) -> PathBuf {
        format!("/proc/{}/root{path}", self.machine().as_ref().expect("a node with power").init.pid()).into()
    }

    /// Puts a whole file in place in one step, making its folders. It is executable, for the sake of scripts.
    pub fn write(&self, path: &str, content: impl AsRef<[u8]>) {
        use std::os::unix::fs::PermissionsExt;
        let path = self.path(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        let draft = path.with_file_name(format!(".{}.draft", path.file_name().unwrap().display()));
        fs::write(&draft, content).unwrap();
        fs::set_permissions(&draft, fs::Permissions::from_mode(0o755)).unwrap();
        fs::rename(draft, path).unwrap();
    }

    /// Adds a line of the harness's own to the agent's log.
    pub fn note(&self, text: &str) {
        use std::io::Write;
        let mut log = fs::File::options().create(true).append(true).open(self.log_path("agent")).unwrap();
        log.write_all(format!("== {text}\n").as_bytes()).unwrap();
    }

    /// The log of the `agent`, of the runtime by its name, or of a program from [`Self::spawn`].
    pub fn log_path(&self, name: &str) -> PathBuf {
        self.folder.join(format!("{name}.log"))
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        self.power_off();
        let _ = fs::remove_file(self.folder.join("disk.img"));
        lock(&FREE).push_back(self.number);
    }
}
