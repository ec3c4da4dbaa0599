//! The honoured settings, in the types that the agent uses.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use holdfast_formats::duration;
use holdfast_formats::quantity::Quantity;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Own;
use super::layers::Values;
use crate::model::Amounts;
use crate::pod::entitlement::Exempt;

/// What the agent acts on. Every duration is longer than zero.
#[derive(Clone, Debug, PartialEq)]
pub struct Settings {
    pub root_dir: PathBuf,
    /// None runs standalone.
    pub kubeconfig: Option<PathBuf>,
    /// Trimmed and in lower case.
    pub hostname_override: Option<String>,
    /// At most one of each family. A lone `0.0.0.0` or `::` only says which family to prefer.
    pub node_ips: Vec<IpAddr>,
    pub node_labels: BTreeMap<String, String>,
    pub register_node: bool,
    pub register_with_taints: Vec<Taint>,
    pub provider_id: Option<String>,
    pub cloud_provider_external: bool,

    /// A Unix socket.
    pub runtime_endpoint: PathBuf,
    /// A Unix socket: the runtime's, unless another is set.
    pub image_endpoint: PathBuf,
    pub runtime_request_timeout: Duration,
    pub cgroup_driver: CgroupDriver,
    /// Empty where it is not set.
    pub cgroup_root: String,
    pub cpu_cfs_quota: bool,
    pub cpu_cfs_quota_period: Duration,
    pub cgroups: super::Cgroups,
    pub policies: super::Policies,
    /// Lowest priority first. Empty lets a shutdown go ahead at once.
    pub shutdown: Vec<crate::shutdown::Stage>,

    pub static_pod_path: Option<PathBuf>,
    pub static_pod_url: Option<String>,
    /// May hold credentials.
    pub static_pod_url_header: BTreeMap<String, Vec<String>>,
    pub http_check_frequency: Duration,
    pub file_check_frequency: Duration,

    pub cluster_dns: Vec<IpAddr>,
    pub cluster_domain: String,
    /// None keeps the host's resolvers from pods.
    pub resolv_conf: Option<PathBuf>,
    /// One range, or several with commas between.
    pub pod_cidr: Option<String>,
    pub pod_logs_dir: PathBuf,
    pub max_pods: u32,
    /// Zero sets no limit.
    pub pods_per_core: u32,
    pub kube_reserved: BTreeMap<String, Quantity>,
    pub system_reserved: BTreeMap<String, Quantity>,

    pub node_lease_duration: Duration,
    pub node_status_report_frequency: Duration,
    pub node_status_update_frequency: Duration,
    /// None sets no limit.
    pub node_status_max_images: Option<usize>,
    pub enable_controller_attach_detach: bool,
    /// The time between looks at a claim, which a node may not watch, and between republishings.
    pub sync_frequency: Duration,
    pub volume_plugin_dir: PathBuf,
    pub image_volumes: bool,
    pub exempt_images: Exempt,

    /// None sets no limit.
    pub max_parallel_pulls: Option<usize>,
    /// A file, or a folder of them.
    pub credential_provider_config: Option<PathBuf>,
    pub credential_provider_programs: PathBuf,
    pub max_container_restart_period: Duration,
    pub seccomp_default: bool,
    pub allowed_unsafe_sysctls: Vec<String>,
    pub protect_kernel_defaults: bool,
    pub make_iptables_util_chains: bool,
    pub fail_swap_on: bool,
    pub oom_score_adj: i32,
    pub max_open_files: u64,
    pub healthz: Option<SocketAddr>,
    pub server: super::Server,
    pub certificates: super::Certificates,
    pub verbosity: u32,

    pub housekeeping: super::Housekeeping,
    pub own: Own,
    /// The merged KubeletConfiguration, ignored fields included, with `staticPodURLHeader` masked.
    pub effective: Value,
}

/// Who makes the cgroups.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum CgroupDriver {
    #[default]
    Cgroupfs,
    Systemd,
}

/// A taint, which serializes as the API has it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Taint {
    pub key: String,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub value: String,
    pub effect: String,
}

impl Settings {
    /// What `kubeReserved` and `systemReserved` keep from pods together.
    pub fn reserved(&self, resource: &str) -> Quantity {
        let both = [&self.kube_reserved, &self.system_reserved].into_iter().filter_map(|it| it.get(resource));
        Quantity::from_milli(both.fold(0, |sum, it| it.milli().saturating_add(sum)))
    }
}

impl Default for Settings {
    fn default() -> Self {
        settings(&Values::of_empty_file(), Own::default())
    }
}

/// Reads values that have passed their checks, so only one that is absent falls back to nothing.
pub(super) fn settings(values: &Values, own: Own) -> Settings {
    let text = |key| Some(values.text(key)).filter(|text| !text.is_empty());
    let path = |key| text(key).map(PathBuf::from);
    let period = |key| duration::parse(values.text(key)).ok();
    let socket = |key| text(key).map(|text| PathBuf::from(text.trim_start_matches("unix://")));
    let runtime_endpoint = socket("containerRuntimeEndpoint").unwrap_or_default();
    let healthz_port = Some(read(values, "healthzPort")).filter(|port: &u16| *port != 0);
    let is_serial: bool = read(values, "serializeImagePulls");
    let policies = super::policies::read(values).unwrap_or_default();
    let [mut kube_reserved, mut system_reserved] =
        ["kubeReserved", "systemReserved"].map(|key| read::<Amounts>(values, key));
    // CPUs that are reserved by name replace the amounts.
    if !policies.reserved_cpus.is_empty() {
        kube_reserved.remove("cpu");
        system_reserved.insert("cpu".into(), Quantity::from_value(policies.reserved_cpus.len() as i64));
    }
    Settings {
        root_dir: read(values, "--root-dir"),
        kubeconfig: path("--kubeconfig"),
        hostname_override: text("--hostname-override").map(|name| name.trim().to_ascii_lowercase()),
        node_ips: values.text("--node-ip").split(',').filter_map(|part| part.trim().parse().ok()).collect(),
        node_labels: read(values, "--node-labels"),
        register_node: read(values, "registerNode"),
        register_with_taints: read(values, "registerWithTaints"),
        provider_id: text("providerID").map(String::from),
        cloud_provider_external: values.text("--cloud-provider") == "external",

        image_endpoint: socket("imageServiceEndpoint").unwrap_or_else(|| runtime_endpoint.clone()),
        runtime_endpoint,
        runtime_request_timeout: period("runtimeRequestTimeout").unwrap_or_default(),
        cgroup_driver: match values.text("cgroupDriver") {
            "systemd" => CgroupDriver::Systemd,
            _ => CgroupDriver::Cgroupfs,
        },
        cgroup_root: read(values, "cgroupRoot"),
        cpu_cfs_quota: read(values, "cpuCFSQuota"),
        cpu_cfs_quota_period: period("cpuCFSQuotaPeriod").unwrap_or_default(),
        cgroups: super::resources::cgroups(values),
        policies,
        shutdown: super::resources::shutdown(values).unwrap_or_default(),

        static_pod_path: path("staticPodPath"),
        static_pod_url: text("staticPodURL").map(String::from),
        static_pod_url_header: read(values, "staticPodURLHeader"),
        http_check_frequency: period("httpCheckFrequency").unwrap_or_default(),
        file_check_frequency: period("fileCheckFrequency").unwrap_or_default(),

        cluster_dns: read(values, "clusterDNS"),
        cluster_domain: read(values, "clusterDomain"),
        resolv_conf: path("resolvConf"),
        pod_cidr: text("podCIDR").map(String::from),
        pod_logs_dir: read(values, "podLogsDir"),
        max_pods: read(values, "maxPods"),
        pods_per_core: read(values, "podsPerCore"),
        kube_reserved,
        system_reserved,

        node_lease_duration: Duration::from_secs(read(values, "nodeLeaseDurationSeconds")),
        node_status_report_frequency: period("nodeStatusReportFrequency").unwrap_or_default(),
        node_status_update_frequency: period("nodeStatusUpdateFrequency").unwrap_or_default(),
        node_status_max_images: read::<i64>(values, "nodeStatusMaxImages").try_into().ok(),
        enable_controller_attach_detach: read(values, "enableControllerAttachDetach"),
        sync_frequency: period("syncFrequency").unwrap_or(Duration::from_secs(60)),
        volume_plugin_dir: read(values, "volumePluginDir"),
        image_volumes: values.get("featureGates")["ImageVolume"] != false,
        exempt_images: match values.text("imagePullCredentialsVerificationPolicy") {
            _ if values.get("featureGates")["KubeletEnsureSecretPulledImages"] == false => Exempt::All,
            "NeverVerify" => Exempt::All,
            "NeverVerifyAllowlistedImages" => Exempt::Listed(read(values, "preloadedImagesVerificationAllowlist")),
            "AlwaysVerify" => Exempt::Listed(Vec::new()),
            _ => Exempt::Preloaded,
        },

        max_parallel_pulls: if is_serial { Some(1) } else { read(values, "maxParallelImagePulls") },
        credential_provider_config: path("--image-credential-provider-config"),
        credential_provider_programs: path("--image-credential-provider-bin-dir").unwrap_or_default(),
        max_container_restart_period: period("crashLoopBackOff.maxContainerRestartPeriod")
            .unwrap_or(Duration::from_secs(300)),
        seccomp_default: read(values, "seccompDefault"),
        allowed_unsafe_sysctls: read(values, "allowedUnsafeSysctls"),
        make_iptables_util_chains: read(values, "makeIPTablesUtilChains"),
        protect_kernel_defaults: read(values, "protectKernelDefaults"),
        fail_swap_on: read(values, "failSwapOn"),
        oom_score_adj: read(values, "oomScoreAdj"),
        max_open_files: read(values, "maxOpenFiles"),
        healthz: values.text("healthzBindAddress").parse::<IpAddr>().ok().zip(healthz_port).map(SocketAddr::from),
        server: super::server::server(values),
        certificates: super::server::certificates(values),
        verbosity: read(values, "logging.verbosity"),

        housekeeping: super::housekeeping::read(values).unwrap_or_default(),
        own,
        effective: values.effective(),
    }
}

fn read<T: DeserializeOwned + Default>(values: &Values, key: &str) -> T {
    T::deserialize(values.get(key)).unwrap_or_default()
}
