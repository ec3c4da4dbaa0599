//! A pod. [`crate::pod::decode`] says what becomes of a field that is not declared here or in the neighbouring files.

use jiff::Timestamp;

use super::{
    Affinity, Amounts, Container, PodSecurity, PodStatus, PodUid, Profile, Resources, Strings, Toleration, Volume,
    api_enum, api_struct,
};

/// On a static pod and its mirror: the static pod's UID.
pub const CONFIG_HASH: &str = "kubernetes.io/config.hash";
/// On a mirror pod alone: the UID of the static pod that it stands for.
pub const CONFIG_MIRROR: &str = "kubernetes.io/config.mirror";
/// Where a pod came from: `api`, `file`, `http` or `local`.
pub const CONFIG_SOURCE: &str = "kubernetes.io/config.source";

/// Followed by a container's name: its AppArmor profile, in the form from before there was a field.
pub const APP_ARMOR: &str = "container.apparmor.security.beta.kubernetes.io/";
/// The priority of `system-cluster-critical`.
pub const CRITICAL_PRIORITY: i32 = 2_000_000_000;

api_struct! {
    pub struct Pod {
        pub metadata: Metadata,
        pub spec: PodSpec,
        /// What the API server last showed, which may lag behind the node.
        pub status: PodStatus,
        #[serde(skip)]
        pub origin: Origin,
        /// Why this pod must not start: one entry for each field, by its path.
        #[serde(skip)]
        pub refusals: Vec<String>,
        /// The paths of the fields from a newer API server that it runs without.
        #[serde(skip)]
        pub ignored: Vec<String>,
        /// `status.resourceClaimStatuses`: what the control plane made of each template. The node never writes it.
        #[serde(skip)]
        pub made_claims: Vec<PodClaim>,
    }

    pub struct Metadata {
        pub name: String,
        pub namespace: String,
        pub uid: PodUid,
        pub resource_version: String,
        pub generation: i64,
        pub creation_timestamp: Option<Timestamp>,
        pub deletion_timestamp: Option<Timestamp>,
        pub deletion_grace_period_seconds: Option<i64>,
        pub labels: Strings,
        pub annotations: Strings,
    }

    pub struct PodSpec {
        pub containers: Vec<Container>,
        pub init_containers: Vec<Container>,
        pub ephemeral_containers: Vec<Container>,
        pub volumes: Vec<Volume>,
        pub restart_policy: RestartPolicy,
        pub termination_grace_period_seconds: Option<i64>,
        pub active_deadline_seconds: Option<i64>,
        pub node_name: String,
        pub node_selector: Strings,
        pub affinity: Affinity,
        pub tolerations: Vec<Toleration>,
        pub service_account_name: String,
        pub image_pull_secrets: Vec<Reference>,
        pub host_network: bool,
        #[serde(rename = "hostPID")]
        pub host_pid: bool,
        #[serde(rename = "hostIPC")]
        pub host_ipc: bool,
        pub host_users: Option<bool>,
        pub share_process_namespace: bool,
        pub security_context: PodSecurity,
        pub hostname: String,
        pub hostname_override: Option<String>,
        pub subdomain: String,
        #[serde(rename = "setHostnameAsFQDN")]
        pub set_hostname_as_fqdn: bool,
        pub host_aliases: Vec<HostAlias>,
        pub dns_policy: DnsPolicy,
        pub dns_config: Option<DnsConfig>,
        pub enable_service_links: Option<bool>,
        pub priority: Option<i32>,
        pub priority_class_name: String,
        pub readiness_gates: Vec<ReadinessGate>,
        pub runtime_class_name: Option<String>,
        pub overhead: Amounts,
        pub resources: Option<Box<Resources>>,
        pub os: Option<Reference>,
        pub resource_claims: Vec<PodClaim>,
    }

    pub struct PodClaim {
        pub name: String,
        pub resource_claim_name: Option<String>,
        pub resource_claim_template_name: Option<String>,
    }

    #[derive(serde::Serialize)]
    pub struct Reference { pub name: String }

    pub struct HostAlias { pub ip: String, pub hostnames: Vec<String> }

    pub struct DnsConfig { pub nameservers: Vec<String>, pub searches: Vec<String>, pub options: Vec<DnsOption> }

    pub struct DnsOption { pub name: String, pub value: Option<String> }

    pub struct ReadinessGate { pub condition_type: String }
}

api_enum! {
    pub enum RestartPolicy { Always, OnFailure, Never }
    pub enum DnsPolicy { ClusterFirst, ClusterFirstWithHostNet, Default, None }
    pub enum Qos { BestEffort, Burstable, Guaranteed }

    /// The source that a pod came from.
    #[derive(PartialOrd, Ord)]
    #[serde(rename_all = "lowercase")]
    pub enum Origin { Api, File, Http, Local }
}

impl Origin {
    pub const ALL: [Self; 4] = [Self::Api, Self::File, Self::Http, Self::Local];

    pub fn parse(text: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|it| it.as_str() == text)
    }

    /// The value of the [`CONFIG_SOURCE`] annotation.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Api => "api",
            Self::File => "file",
            Self::Http => "http",
            Self::Local => "local",
        }
    }
}

impl Pod {
    pub fn uid(&self) -> &PodUid {
        &self.metadata.uid
    }

    /// `namespace/name`, as messages show a pod.
    pub fn title(&self) -> String {
        format!("{}/{}", self.metadata.namespace, self.metadata.name)
    }

    /// Whether the node has it from a source of its own. A local pod is one of these.
    pub fn is_static(&self) -> bool {
        self.origin != Origin::Api
    }

    /// For a mirror pod, the UID of the static pod that it stands for.
    pub fn mirror_of(&self) -> Option<&str> {
        self.metadata.annotations.get(CONFIG_MIRROR).filter(|_| !self.is_static()).map(String::as_str)
    }

    /// Init, app and ephemeral containers, in that order.
    pub fn all_containers(&self) -> impl Iterator<Item = &Container> {
        self.spec.init_containers.iter().chain(&self.spec.containers).chain(&self.spec.ephemeral_containers)
    }

    /// Sidecars and app containers: those that run for the pod's whole life.
    pub fn serving_containers(&self) -> impl Iterator<Item = &Container> {
        self.spec.init_containers.iter().filter(|it| it.is_sidecar()).chain(&self.spec.containers)
    }

    /// The most that the containers which run at one time add up to. `None` where any of them gives that.
    pub fn peak(&self, amount: impl Fn(&Container) -> Option<i64>) -> Option<i64> {
        let mut beside = 0_i64;
        let mut peak = 0;
        for it in &self.spec.init_containers {
            let with = beside.saturating_add(amount(it)?);
            peak = peak.max(with);
            beside = if it.is_sidecar() { with } else { beside };
        }
        let serving = self.spec.containers.iter().try_fold(beside, |sum, it| Some(sum.saturating_add(amount(it)?)));
        serving.map(|sum| sum.max(peak))
    }

    /// Whether the node needs it: it is admitted under pressure, and others make room for it.
    pub fn is_critical(&self) -> bool {
        self.is_static() || self.spec.priority >= Some(CRITICAL_PRIORITY)
    }

    pub fn restart_policy_of(&self, container: &Container) -> RestartPolicy {
        container.restart_policy.unwrap_or(self.spec.restart_policy)
    }

    /// Whether every app container would run again after the node had cut it short.
    pub fn survives_interruption(&self) -> bool {
        self.spec.containers.iter().all(|it| self.restart_policy_of(it) != RestartPolicy::Never)
    }

    /// Whether some app container may end for good.
    pub fn may_finish(&self) -> bool {
        self.spec.containers.iter().any(|it| self.restart_policy_of(it) != RestartPolicy::Always)
    }

    pub fn has_own_users(&self) -> bool {
        self.spec.host_users == Some(false)
    }

    /// The container's own profile, else the one in its older annotation, else the pod's.
    pub fn app_armor(&self, container: &Container) -> Option<Profile> {
        let annotated = self.metadata.annotations.get(&format!("{APP_ARMOR}{}", container.name));
        (container.security_context.as_ref().and_then(|it| it.app_armor_profile.clone()))
            .or(annotated.and_then(|text| Profile::from_annotation(text)))
            .or(self.spec.security_context.app_armor_profile.clone())
    }

    /// Whether some container mounts this volume.
    pub fn mounts(&self, volume: &str) -> bool {
        self.all_containers().flat_map(|it| &it.volume_mounts).any(|it| it.name == volume)
    }

    /// Whether some container has this volume as a raw device.
    pub fn maps(&self, volume: &str) -> bool {
        self.all_containers().flat_map(|it| &it.volume_devices).any(|it| it.name == volume)
    }

    /// The images of its containers and of its volumes.
    pub fn images(&self) -> impl Iterator<Item = &str> {
        let of_volumes = self.spec.volumes.iter().filter_map(|it| Some(it.image.as_ref()?.reference.as_str()));
        self.all_containers().map(|it| it.image.as_str()).chain(of_volumes)
    }

    pub fn container(&self, name: &str) -> Option<&Container> {
        self.all_containers().find(|container| container.name == name)
    }

    /// Seconds between the stop signal and the kill.
    pub fn grace_seconds(&self) -> i64 {
        self.metadata.deletion_grace_period_seconds.or(self.spec.termination_grace_period_seconds).unwrap_or(30)
    }
}
