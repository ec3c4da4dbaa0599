//! One container of a pod.

use holdfast_formats::quantity::Quantity;
use holdfast_formats::{Invalid, invalid};
use serde::{Deserialize, Serialize};

use super::{Amounts, ContainerSecurity, RestartPolicy, api_enum, api_struct};

api_struct! {
    pub struct Container {
        pub name: String,
        pub image: String,
        pub image_pull_policy: Option<PullPolicy>,
        pub command: Vec<String>,
        pub args: Vec<String>,
        pub working_dir: String,
        pub ports: Vec<Port>,
        pub env: Vec<EnvVar>,
        pub env_from: Vec<EnvFrom>,
        pub resources: Resources,
        pub resize_policy: Vec<ResizePolicy>,
        pub restart_policy: Option<RestartPolicy>,
        pub restart_policy_rules: Vec<RestartRule>,
        pub volume_mounts: Vec<VolumeMount>,
        pub volume_devices: Vec<VolumeDevice>,
        /// `resources.claims`, which a resize leaves alone and a status leaves out.
        #[serde(skip)]
        pub claims: Vec<ClaimUse>,
        /// The extended resources that it gets through a resource claim, and not from a device plugin.
        #[serde(skip)]
        pub claimed_resources: Vec<String>,
        pub liveness_probe: Option<Box<Probe>>,
        pub readiness_probe: Option<Box<Probe>>,
        pub startup_probe: Option<Box<Probe>>,
        pub lifecycle: Option<Box<Lifecycle>>,
        pub termination_message_path: Option<String>,
        pub termination_message_policy: MessagePolicy,
        pub security_context: Option<Box<ContainerSecurity>>,
        pub stdin: bool,
        pub stdin_once: bool,
        pub tty: bool,
        pub target_container_name: String,
        /// Why this ephemeral container must not start. It cannot be taken back, so it must not hold its pod up.
        #[serde(skip)]
        pub refusal: Option<String>,
    }

    #[derive(Serialize)]
    pub struct Port {
        pub name: String,
        pub container_port: u16,
        pub host_port: u16,
        #[serde(rename = "hostIP")]
        pub host_ip: String,
        pub protocol: Protocol,
    }

    pub struct EnvVar { pub name: String, pub value: String, pub value_from: Option<Box<EnvSource>> }

    pub struct EnvSource {
        pub field_ref: Option<FieldRef>,
        pub resource_field_ref: Option<ResourceRef>,
        pub config_map_key_ref: Option<KeyRef>,
        pub secret_key_ref: Option<KeyRef>,
        pub file_key_ref: Option<FileKeyRef>,
    }

    #[derive(Eq, PartialOrd, Ord)]
    pub struct FileKeyRef { pub volume_name: String, pub path: String, pub key: String, pub optional: bool }

    /// `None` stands for a value from a newer API server.
    pub struct RestartRule { pub action: Option<RestartAction>, pub exit_codes: ExitCodes }

    pub struct ExitCodes { pub operator: Option<ExitOperator>, pub values: Vec<i32> }

    pub struct FieldRef { pub api_version: String, pub field_path: String }

    pub struct ResourceRef { pub container_name: String, pub resource: String, pub divisor: Quantity }

    pub struct KeyRef { pub name: String, pub key: String, pub optional: bool }

    pub struct EnvFrom { pub prefix: String, pub config_map_ref: Option<WholeRef>, pub secret_ref: Option<WholeRef> }

    pub struct WholeRef { pub name: String, pub optional: bool }

    pub struct ResizePolicy { pub resource_name: String, pub restart_policy: String }

    #[derive(Serialize)]
    pub struct Resources { pub requests: Amounts, pub limits: Amounts }

    pub struct VolumeMount {
        pub name: String,
        pub mount_path: String,
        pub read_only: bool,
        pub recursive_read_only: Option<RecursiveReadOnly>,
        pub sub_path: String,
        pub sub_path_expr: String,
        pub mount_propagation: Propagation,
    }

    pub struct VolumeDevice { pub name: String, pub device_path: String }

    /// With no request named, the container gets the whole claim.
    pub struct ClaimUse { pub name: String, pub request: String }

    /// Zero stands for the API's default in each count and time.
    pub struct Probe {
        pub exec: Option<Exec>,
        pub http_get: Option<HttpGet>,
        pub tcp_socket: Option<TcpSocket>,
        pub grpc: Option<Grpc>,
        pub initial_delay_seconds: u32,
        pub timeout_seconds: u32,
        pub period_seconds: u32,
        pub success_threshold: u32,
        pub failure_threshold: u32,
        pub termination_grace_period_seconds: Option<i64>,
    }

    pub struct Lifecycle { pub post_start: Option<Hook>, pub pre_stop: Option<Hook>, pub stop_signal: Option<String> }

    #[derive(Serialize)]
    pub struct Hook {
        pub exec: Option<Exec>,
        pub http_get: Option<HttpGet>,
        pub sleep: Option<Sleep>,
        /// The API takes it, and such a hook then fails.
        pub tcp_socket: Option<TcpSocket>,
    }

    #[derive(Serialize)]
    pub struct Exec { pub command: Vec<String> }

    #[derive(Serialize)]
    pub struct Sleep { pub seconds: u64 }

    #[derive(Serialize)]
    pub struct HttpGet {
        pub host: String,
        pub port: PortRef,
        pub path: String,
        pub scheme: Scheme,
        pub http_headers: Vec<Header>,
        pub protocol: HttpProtocol,
    }

    #[derive(Serialize)]
    pub struct Header { pub name: String, pub value: String }

    #[derive(Serialize)]
    pub struct TcpSocket { pub host: String, pub port: PortRef }

    pub struct Grpc { pub port: u16, pub service: String, pub mode: GrpcMode }
}

api_enum! {
    pub enum PullPolicy { IfNotPresent, Always, Never }
    pub enum MessagePolicy { File, FallbackToLogsOnError }
    pub enum Propagation { None, HostToContainer, Bidirectional }
    pub enum RecursiveReadOnly { Disabled, IfPossible, Enabled }
    #[serde(rename_all = "UPPERCASE")]
    pub enum Protocol { Tcp, Udp, Sctp }
    #[serde(rename_all = "UPPERCASE")]
    pub enum Scheme { Http, Https }
    #[serde(rename_all = "UPPERCASE")]
    pub enum HttpProtocol { Http1, Http2 }
    pub enum GrpcMode { Plaintext, #[serde(rename = "TLS")] Tls }
    pub enum RestartAction { Restart, RestartAllContainers }
    pub enum ExitOperator { In, NotIn }
}

/// A port by its number, or by the name that the container gave it.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[serde(untagged, expecting = "a port number up to 65535, or a port name")]
pub enum PortRef {
    Number(u16),
    Name(String),
}

impl Default for PortRef {
    fn default() -> Self {
        Self::Number(0)
    }
}

impl Resources {
    /// Zero where there is no limit.
    pub fn limit(&self, resource: &str) -> Quantity {
        self.limits.get(resource).copied().unwrap_or_default()
    }

    /// A limit stands in for a request that was left out.
    pub fn request(&self, resource: &str) -> Quantity {
        self.requests.get(resource).copied().unwrap_or_else(|| self.limit(resource))
    }
}

impl Container {
    /// Whether this init container runs beside the app containers.
    pub fn is_sidecar(&self) -> bool {
        self.restart_policy == Some(RestartPolicy::Always)
    }

    /// What the first restart rule that covers this exit code asks for.
    pub fn action_on(&self, code: i32) -> Option<RestartAction> {
        let covers = |ExitCodes { operator, values }: &ExitCodes| {
            *operator == Some(if values.contains(&code) { ExitOperator::In } else { ExitOperator::NotIn })
        };
        self.restart_policy_rules.iter().find(|it| covers(&it.exit_codes))?.action
    }

    /// The variables that it takes from files.
    pub fn file_keys(&self) -> impl Iterator<Item = &FileKeyRef> {
        self.env.iter().filter_map(|it| it.value_from.as_ref()?.file_key_ref.as_ref())
    }

    pub fn port_number(&self, port: &PortRef) -> Result<u16, Invalid> {
        match port {
            PortRef::Number(number) => Ok(*number),
            PortRef::Name(name) => (self.ports.iter().find(|port| port.name == *name).map(|port| port.container_port))
                .or_else(|| name.parse().ok())
                .ok_or_else(|| invalid!("container {:?} has no port named {name:?}", self.name)),
        }
    }

    pub fn post_start(&self) -> Option<&Hook> {
        self.lifecycle.as_ref()?.post_start.as_ref()
    }

    pub fn stop_signal(&self) -> Option<&str> {
        self.lifecycle.as_ref()?.stop_signal.as_deref()
    }

    pub fn pre_stop(&self) -> Option<&Hook> {
        self.lifecycle.as_ref()?.pre_stop.as_ref()
    }

    /// Empty where the container has no termination message file.
    pub fn message_path(&self) -> &str {
        self.termination_message_path.as_deref().unwrap_or("/dev/termination-log")
    }

    /// Changes when the container must be replaced. It equals the kubelet's hash (FNV-1a of Go's dump of
    /// the name and image as JSON bytes), so neither agent restarts what the other started.
    pub fn hash(&self) -> String {
        let json = format!(r#"{{"image":"{}","name":"{}"}}"#, self.image, self.name);
        let numbers: Vec<String> = json.bytes().map(|byte| byte.to_string()).collect();
        let dump = format!("([]uint8)[{}]", numbers.join(" "));
        let hash = dump.bytes().fold(0x811c_9dc5_u32, |hash, byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193));
        format!("{hash:x}")
    }
}
