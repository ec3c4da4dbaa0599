//! A pod and its containers in CRI's terms.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::OnceLock;

use holdfast_core::dra;
use holdfast_core::model::{
    Container, ContainerId, GroupsPolicy, MessagePolicy, Pod, ProcMount, Profile, ProfileKind, Protocol, SandboxId,
    SeLinux, Strings,
};
use holdfast_core::pod::dns::{self, Resolver};
use holdfast_core::pod::field::Place;
use holdfast_core::pod::users::Block;
use holdfast_core::pod::{env, support};
use holdfast_core::volume::want::Spots;
use holdfast_cri::label;
use holdfast_device::Grant;
use holdfast_formats::{Invalid, invalid, shim};
use holdfast_proto::cri;
use holdfast_proto::cri::NamespaceMode;
use holdfast_proto::cri::security_profile::ProfileType;
use holdfast_resources::cgroup::resources;

use super::Handles;

/// What the kubelet hides from, and write-protects in, a container that is not privileged.
const MASKED: &[&str] = &[
    "/proc/acpi",
    "/proc/asound",
    "/proc/interrupts",
    "/proc/kcore",
    "/proc/keys",
    "/proc/latency_stats",
    "/proc/sched_debug",
    "/proc/scsi",
    "/proc/timer_list",
    "/proc/timer_stats",
    "/sys/devices/virtual/powercap",
    "/sys/firmware",
];
const READ_ONLY: &[&str] = &["/proc/bus", "/proc/fs", "/proc/irq", "/proc/sys", "/proc/sysrq-trigger"];

#[derive(Clone, Copy)]
pub struct Context<'a> {
    pub handles: &'a std::sync::Arc<Handles>,
    pub runtime: &'a holdfast_cri::State,
    pub pod: &'a Pod,
    pub place: &'a Place,
    pub handler: &'a str,
    /// The host ids of the pod's own user namespace.
    pub users: Option<Block>,
    pub spots: &'a Spots,
}

impl Context<'_> {
    /// How the pod's user or group ids map to the host's. Empty where they are the host's.
    pub fn id_mappings(&self) -> Vec<cri::IdMapping> {
        self.users
            .map(|it| cri::IdMapping { host_id: it.first, container_id: 0, length: it.length })
            .into_iter()
            .collect()
    }
}

/// One start of a container.
pub struct Attempt<'a> {
    pub number: u32,
    pub streak: u32,
    pub round: u32,
    pub sandbox: &'a SandboxId,
    pub sandbox_attempt: u32,
    /// The running container whose processes an ephemeral one joins.
    pub target: Option<&'a ContainerId>,
}

/// Within the pod's log folder.
pub fn log_path(container: &str, attempt: u32) -> String {
    format!("{container}/{attempt}.log")
}

fn identity(pod: &Pod) -> Strings {
    let meta = &pod.metadata;
    let all = [
        (label::POD_NAME, meta.name.as_str()),
        (label::POD_NAMESPACE, &meta.namespace),
        (label::POD_UID, meta.uid.as_str()),
    ];
    all.into_iter().map(|(key, value)| (key.into(), value.into())).collect()
}

fn number(value: Option<u32>) -> Option<cri::Int64Value> {
    value.map(|value| cri::Int64Value { value: value.into() })
}

fn namespaces(context: &Context<'_>) -> cri::NamespaceOption {
    let pod = context.pod;
    let shared = |host: bool| if host { NamespaceMode::Node } else { NamespaceMode::Pod };
    let pid = if pod.spec.host_pid || pod.spec.share_process_namespace {
        shared(pod.spec.host_pid)
    } else {
        NamespaceMode::Container
    };
    cri::NamespaceOption {
        network: shared(pod.spec.host_network).into(),
        ipc: shared(pod.spec.host_ipc).into(),
        pid: pid.into(),
        userns_options: Some(cri::UserNamespace {
            mode: shared(context.users.is_none()).into(),
            uids: context.id_mappings(),
            gids: context.id_mappings(),
        }),
        ..Default::default()
    }
}

fn groups(context: &Context<'_>) -> (Vec<i64>, i32) {
    let it = &context.pod.spec.security_context;
    let policy = match it.supplemental_groups_policy {
        GroupsPolicy::Merge => cri::SupplementalGroupsPolicy::Merge,
        GroupsPolicy::Strict => cri::SupplementalGroupsPolicy::Strict,
    };
    let of_volumes = context.spots.groups.iter().filter(|group| !it.supplemental_groups.contains(group));
    (
        it.fs_group.iter().chain(&it.supplemental_groups).chain(of_volumes).map(|group| i64::from(*group)).collect(),
        policy.into(),
    )
}

/// A profile of the node's own is named by its path below `folder`.
fn profile(profile: &Profile, folder: &Path) -> cri::SecurityProfile {
    let (kind, localhost_ref) = match profile.kind {
        ProfileKind::Localhost => {
            (ProfileType::Localhost, folder.join(&profile.localhost_profile).to_string_lossy().into_owned())
        }
        ProfileKind::RuntimeDefault => (ProfileType::RuntimeDefault, String::new()),
        ProfileKind::Unconfined => (ProfileType::Unconfined, String::new()),
    };
    cri::SecurityProfile { profile_type: kind.into(), localhost_ref }
}

fn seccomp(handles: &Handles, named: Option<&Profile>, default: bool) -> Option<cri::SecurityProfile> {
    let unnamed = Profile {
        kind: if default { ProfileKind::RuntimeDefault } else { ProfileKind::Unconfined },
        ..Profile::default()
    };
    Some(profile(named.unwrap_or(&unnamed), &handles.layout.root.join("seccomp")))
}

fn se_linux(options: Option<&SeLinux>) -> Option<cri::SeLinuxOption> {
    options.cloned().map(|it| cri::SeLinuxOption { user: it.user, role: it.role, r#type: it.kind, level: it.level })
}

/// Each core's throttling counter is a side channel, so those are hidden too.
fn masked_paths() -> Vec<String> {
    static THROTTLES: OnceLock<Vec<String>> = OnceLock::new();
    let throttles = THROTTLES.get_or_init(|| {
        let cores = holdfast_sys::file::children("/sys/devices/system/cpu".as_ref()).unwrap_or_default().into_iter();
        cores
            .map(|core| core.join("thermal_throttle"))
            .filter(|it| it.exists())
            .map(|it| it.display().to_string())
            .collect()
    });
    MASKED.iter().map(|path| path.to_string()).chain(throttles.iter().cloned()).collect()
}

pub fn sandbox(
    context: &Context<'_>,
    attempt: u32,
    host_resolver: Option<Resolver>,
) -> Result<cri::PodSandboxConfig, Invalid> {
    let Context { handles, pod, .. } = *context;
    let settings = &handles.settings;
    let meta = &pod.metadata;
    let security = &pod.spec.security_context;
    let cluster_dns = handles.local_dns.get().map_or(&settings.cluster_dns[..], std::slice::from_ref);
    let Resolver { servers, searches, options } =
        dns::resolver(pod, host_resolver, cluster_dns, &settings.cluster_domain);
    let mapping = |port: &holdfast_core::model::Port| cri::PortMapping {
        protocol: match port.protocol {
            Protocol::Tcp => cri::Protocol::Tcp,
            Protocol::Udp => cri::Protocol::Udp,
            Protocol::Sctp => cri::Protocol::Sctp,
        }
        .into(),
        container_port: port.container_port.into(),
        host_port: port.host_port.into(),
        host_ip: port.host_ip.clone(),
    };
    let (supplemental_groups, supplemental_groups_policy) = groups(context);
    let security_context = cri::LinuxSandboxSecurityContext {
        namespace_options: Some(namespaces(context)),
        privileged: pod.all_containers().any(|it| it.security_context.as_ref().is_some_and(|it| it.privileged)),
        run_as_user: number(security.run_as_user),
        // A runtime refuses a group with no user, and the sandbox's own process needs neither.
        run_as_group: number(security.run_as_user.and(security.run_as_group)),
        supplemental_groups,
        supplemental_groups_policy,
        seccomp: seccomp(handles, None, true),
        selinux_options: se_linux(security.se_linux_options.as_ref()),
        ..Default::default()
    };
    Ok(cri::PodSandboxConfig {
        metadata: Some(cri::PodSandboxMetadata {
            name: meta.name.clone(),
            uid: meta.uid.to_string(),
            namespace: meta.namespace.clone(),
            attempt,
        }),
        hostname: dns::hostname(pod, &settings.cluster_domain)?,
        log_directory: handles.layout.pod_logs(meta).to_string_lossy().into_owned(),
        dns_config: Some(cri::DnsConfig { servers, searches, options }),
        port_mappings: pod.serving_containers().flat_map(|it| &it.ports).map(mapping).collect(),
        labels: meta.labels.clone().into_iter().chain(identity(pod)).collect(),
        // Which source may remove the pod, and which shim serves it, are not the pod's own to say.
        annotations: meta
            .annotations
            .clone()
            .into_iter()
            .filter(|it| !shim::ANNOTATIONS.contains(&&*it.0))
            .chain(pod.is_critical().then(|| (shim::APART.into(), "true".into())))
            .chain((!pod.spec.share_process_namespace).then(|| (shim::BARE.into(), "true".into())))
            .chain([(holdfast_core::model::CONFIG_SOURCE.into(), pod.origin.as_str().into())])
            .chain(handles.local_dns.get().map(|it| (label::LOCAL_DNS.into(), it.to_string())))
            .collect(),
        linux: Some(cri::LinuxPodSandboxConfig {
            security_context: Some(security_context),
            sysctls: security.sysctls.iter().map(|it| (support::dotted(&it.name), it.value.clone())).collect(),
            ..resources::sandbox(&handles.cgroups, pod)
        }),
    })
}

fn security(
    context: &Context<'_>,
    container: &Container,
    attempt: &Attempt<'_>,
    image: &cri::Image,
) -> Result<cri::LinuxContainerSecurityContext, Invalid> {
    let Context { handles, pod, .. } = *context;
    let shared = &pod.spec.security_context;
    let own = container.security_context.clone().unwrap_or_default();
    let user = own.run_as_user.or(shared.run_as_user);
    if own.run_as_non_root.or(shared.run_as_non_root) == Some(true) {
        support::check_non_root(user, image.uid.map(|it| it.value), &image.username)?;
    }
    // With no user named anywhere it is root, and the runtime takes a group only beside a user.
    let run_as_user = number(user).or(image.uid).or(number(image.username.is_empty().then_some(0)));
    let mut namespace_options = namespaces(context);
    if !container.target_container_name.is_empty() {
        let target = attempt
            .target
            .ok_or_else(|| invalid!("target container {:?} is not running", container.target_container_name))?;
        (namespace_options.pid, namespace_options.target_id) = (NamespaceMode::Target.into(), target.to_string());
    }
    let (supplemental_groups, supplemental_groups_policy) = groups(context);
    let masked = own.proc_mount == ProcMount::Default;
    Ok(cri::LinuxContainerSecurityContext {
        capabilities: own.capabilities.map(|it| cri::Capability {
            add_capabilities: it.add,
            drop_capabilities: it.drop,
            ..Default::default()
        }),
        privileged: own.privileged,
        namespace_options: Some(namespace_options),
        run_as_username: if run_as_user.is_none() { image.username.clone() } else { String::new() },
        run_as_user,
        run_as_group: number(own.run_as_group.or(shared.run_as_group)),
        readonly_rootfs: own.read_only_root_filesystem,
        supplemental_groups,
        supplemental_groups_policy,
        no_new_privs: own.allow_privilege_escalation == Some(false),
        selinux_options: se_linux(own.se_linux_options.as_ref().or(shared.se_linux_options.as_ref())),
        apparmor: pod.app_armor(container).map(|it| profile(&it, Path::new(""))),
        masked_paths: if masked { masked_paths() } else { Vec::new() },
        readonly_paths: READ_ONLY.iter().filter(|_| masked).map(|path| path.to_string()).collect(),
        seccomp: seccomp(
            handles,
            own.seccomp_profile.as_ref().or(shared.seccomp_profile.as_ref()),
            handles.settings.seccomp_default,
        ),
        ..Default::default()
    })
}

/// All but the mounts and the devices.
pub fn container(
    context: &Context<'_>,
    container: &Container,
    attempt: &Attempt<'_>,
    (spec, image): (cri::ImageSpec, &cri::Image),
    variables: &Strings,
) -> Result<cri::ContainerConfig, Invalid> {
    let pod = context.pod;
    let mut room = env::MAX_BYTES;
    let mut expand =
        |words: &[String]| words.iter().map(|it| env::expand(it, variables, &mut room)).collect::<Result<Vec<_>, _>>();
    let message_policy = match container.termination_message_policy {
        MessagePolicy::File => "File",
        MessagePolicy::FallbackToLogsOnError => "FallbackToLogsOnError",
    };
    let annotations = [
        (label::HASH, container.hash()),
        (label::RESTART_COUNT, attempt.number.to_string()),
        (label::MESSAGE_PATH, container.message_path().into()),
        (label::MESSAGE_POLICY, message_policy.into()),
        (label::GRACE, pod.grace_seconds().to_string()),
        (label::STREAK, attempt.streak.to_string()),
        (label::ROUND, attempt.round.to_string()),
    ];
    // With these a container is stopped as it asked to be, though its pod has gone while no agent ran.
    let on_stop = container.pre_stop().into_iter().flat_map(|hook| {
        [(label::PRE_STOP, serde_json::json!(hook)), (label::PORTS, serde_json::json!(container.ports))]
    });
    let annotations = annotations.into_iter().chain(on_stop.map(|(name, value)| (name, value.to_string())));
    let pins = context.handles.policies.pins(pod.uid(), &container.name);
    Ok(cri::ContainerConfig {
        metadata: Some(cri::ContainerMetadata { name: container.name.clone(), attempt: attempt.number }),
        // By id, so that the image which was checked is the one that runs, even if the tag moves.
        image: Some(cri::ImageSpec {
            image: image.id.clone(),
            user_specified_image: container.image.clone(),
            runtime_handler: spec.runtime_handler,
            ..Default::default()
        }),
        command: expand(&container.command)?,
        args: expand(&container.args)?,
        working_dir: container.working_dir.clone(),
        envs: variables.iter().map(|(key, value)| cri::KeyValue { key: key.clone(), value: value.clone() }).collect(),
        labels: identity(pod).into_iter().chain([(label::CONTAINER_NAME.into(), container.name.clone())]).collect(),
        annotations: annotations.into_iter().map(|(key, value)| (key.into(), value)).collect(),
        log_path: log_path(&container.name, attempt.number),
        stdin: container.stdin,
        stdin_once: container.stdin_once,
        tty: container.tty,
        stop_signal: container.stop_signal().map(signal).transpose()?.unwrap_or_default().into(),
        linux: Some(cri::LinuxContainerConfig {
            resources: Some(holdfast_resources::policy::pinned(
                &pins,
                resources::container(&context.handles.cgroups, pod, container),
            )),
            security_context: Some(security(context, container, attempt, image)?),
        }),
        ..Default::default()
    })
}

fn signal(name: &str) -> Result<cri::Signal, Invalid> {
    let found = cri::Signal::from_str_name(&name.replace('+', "PLUS").replace('-', "MINUS"));
    found.ok_or_else(|| invalid!("lifecycle.stopSignal: {name:?} is not a signal"))
}

/// Adds what device plugins granted. The pod's own variables and our annotations win over theirs.
pub fn add_devices(config: &mut cri::ContainerConfig, grant: Grant) {
    config.envs.splice(..0, grant.envs.into_iter().map(|(key, value)| cri::KeyValue { key, value }));
    config.mounts.extend(grant.mounts);
    config.devices.extend(grant.devices);
    config.cdi_devices.extend(grant.cdi.into_iter().map(|name| cri::CdiDevice { name }));
    config.annotations = grant.annotations.into_iter().chain(std::mem::take(&mut config.annotations)).collect();
}

/// The devices of the container's resource claims.
pub fn claimed(context: &Context<'_>, container: &Container) -> Vec<cri::CdiDevice> {
    let claims = context.handles.claims.of_pod(context.pod.uid());
    let devices = dra::of_container(context.pod, container, &claims).into_iter().flat_map(|(_, devices)| devices);
    let names: BTreeSet<&String> = devices.flat_map(|(_, it)| it.cdi.iter().flatten()).collect();
    names.into_iter().map(|name| cri::CdiDevice { name: name.clone() }).collect()
}
