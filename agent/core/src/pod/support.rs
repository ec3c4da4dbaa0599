//! What a pod asks for that this node's runtime or settings do not offer.

use std::collections::BTreeMap;

use holdfast_formats::{Invalid, invalid};

use crate::blocker::{Blocker, Flaw, Ground, Ruling};
use crate::model::{GroupsPolicy, Object, Objects, Pod, ProfileKind, RecursiveReadOnly};

/// Sysctls that affect only the pod's own namespaces.
const SAFE_SYSCTLS: &[&str] = &[
    "kernel.shm_rmid_forced",
    "net.ipv4.ip_local_port_range",
    "net.ipv4.ip_local_reserved_ports",
    "net.ipv4.ip_unprivileged_port_start",
    "net.ipv4.ping_group_range",
    "net.ipv4.tcp_fin_timeout",
    "net.ipv4.tcp_keepalive_intvl",
    "net.ipv4.tcp_keepalive_probes",
    "net.ipv4.tcp_keepalive_time",
    "net.ipv4.tcp_notsent_lowat",
    "net.ipv4.tcp_rmem",
    "net.ipv4.tcp_slow_start_after_idle",
    "net.ipv4.tcp_syncookies",
    "net.ipv4.tcp_wmem",
];

/// What the runtime says that it can do. Older ones say nothing, and ignore fields that they lack.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Offer {
    pub strict_groups: bool,
    /// Whether the kernel enforces AppArmor profiles.
    pub app_armor: bool,
    pub image_volumes: ImageVolumes,
    /// By name; the default handler's is empty.
    pub handlers: BTreeMap<String, Handler>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Handler {
    pub recursive_read_only: bool,
    pub user_namespaces: bool,
}

impl Offer {
    pub fn handler(&self, name: &str) -> Handler {
        self.handlers.get(name).copied().unwrap_or_default()
    }
}

/// Why a pod cannot have an image as a volume, or a part of one.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct ImageVolumes {
    no_whole: Option<&'static str>,
    no_sub_path: Option<&'static str>,
}

impl ImageVolumes {
    /// CRI has no way to ask, and a runtime ignores a field that it lacks.
    pub fn of(gate: bool, runtime: &str, version: &str) -> Self {
        let numbers = version.trim_start_matches('v').split(|it: char| !it.is_ascii_digit());
        let version: Vec<u32> = numbers.take(2).map_while(|it| it.parse().ok()).collect();
        let below = |least: [u32; 2], why| (version[..] < least[..]).then_some(why);
        let (no_whole, no_sub_path) = match runtime {
            _ if !gate => (Some("the feature gate ImageVolume is off"), None),
            "containerd" => {
                (below([2, 1], "this needs containerd 2.1"), below([2, 2], "a subPath of it needs containerd 2.2"))
            }
            "cri-o" => (below([1, 31], "this needs CRI-O 1.31"), below([1, 33], "a subPath of it needs CRI-O 1.33")),
            _ => (None, None),
        };
        Self { no_whole, no_sub_path }
    }

    fn refusal(self, pod: &Pod, volume: &str) -> Option<&'static str> {
        let mut mounts = pod.all_containers().flat_map(|it| &it.volume_mounts).filter(|it| it.name == volume);
        let in_part = mounts.any(|it| !it.sub_path.is_empty() || !it.sub_path_expr.is_empty());
        self.no_whole.or(self.no_sub_path.filter(|_| in_part))
    }
}

/// The runtime handler that the pod's class names; empty for the default.
pub fn handler(pod: &Pod, objects: &Objects) -> Result<String, Blocker> {
    let Some(key) = super::needs::runtime_class(pod) else { return Ok(String::new()) };
    match objects.required(&key)? {
        Object::RuntimeClass(class) => Ok(class.handler.clone()),
        _ => Err(Blocker::object(&key, Flaw::Damaged)),
    }
}

/// A sysctl's name with dots between its parts; it may be written with slashes.
pub fn dotted(name: &str) -> String {
    if name.chars().find(|it| matches!(it, '.' | '/')) != Some('/') {
        return name.to_owned();
    }
    name.split('/').map(|part| part.replace('.', "/")).collect::<Vec<_>>().join(".")
}

/// Why this pod must not start here: one entry for each field, by its path.
pub fn refusals(pod: &Pod, handler: &str, offer: &Offer, unsafe_sysctls: &[String]) -> Vec<String> {
    let mut all = pod.refusals.clone();
    if !handler.is_empty() && !offer.handlers.is_empty() && !offer.handlers.contains_key(handler) {
        all.push(format!("spec.runtimeClassName: the runtime has no handler {handler:?}"));
    }
    if pod.spec.security_context.supplemental_groups_policy == GroupsPolicy::Strict && !offer.strict_groups {
        all.push("spec.securityContext.supplementalGroupsPolicy: the runtime does not offer Strict".into());
    }
    if pod.has_own_users() && !offer.handler(handler).user_namespaces {
        all.push("spec.hostUsers: the runtime does not offer user namespaces".into());
    }
    for container in pod.all_containers().filter(|_| !offer.handler(handler).recursive_read_only) {
        if container.volume_mounts.iter().any(|it| it.recursive_read_only == Some(RecursiveReadOnly::Enabled)) {
            all.push(format!(
                "container {:?}.volumeMounts.recursiveReadOnly: the runtime does not offer it",
                container.name
            ));
        }
    }
    for (index, volume) in pod.spec.volumes.iter().enumerate().filter(|(_, it)| it.image.is_some()) {
        all.extend(
            offer.image_volumes.refusal(pod, &volume.name).map(|why| format!("spec.volumes[{index}].image: {why}")),
        );
    }
    all.extend(rejections(pod, offer, unsafe_sysctls).into_iter().map(|it| it.message));
    all
}

/// The refusals for which the kubelet fails a new pod, each with the reason that it gives.
pub fn rejections(pod: &Pod, offer: &Offer, unsafe_sysctls: &[String]) -> Vec<Ruling> {
    let mut all = Vec::<(&str, String)>::new();
    for container in pod.all_containers().filter(|_| !offer.app_armor) {
        if pod.app_armor(container).is_some_and(|it| it.kind != ProfileKind::Unconfined) {
            all.push((
                "AppArmor",
                format!(
                    "container {:?}.securityContext.appArmorProfile: AppArmor is not enabled on the host",
                    container.name
                ),
            ));
        }
    }
    for (index, sysctl) in pod.spec.security_context.sysctls.iter().enumerate() {
        let name = dotted(&sysctl.name);
        let covers = |pattern: &String| match dotted(pattern).strip_suffix('*') {
            Some(prefix) => name.starts_with(prefix),
            None => dotted(pattern) == name,
        };
        let on_host = if name.starts_with("net.") { pod.spec.host_network } else { pod.spec.host_ipc };
        let at = format!("spec.securityContext.sysctls[{index}]");
        if !SAFE_SYSCTLS.contains(&name.as_str()) && !unsafe_sysctls.iter().any(covers) {
            all.push(("SysctlForbidden", format!("{at}: {name} is not in the node's allowedUnsafeSysctls")));
        } else if on_host {
            all.push((
                "SysctlForbidden",
                format!("{at}: {name} would change the host, whose namespace the pod shares"),
            ));
        }
    }
    all.into_iter().map(|(reason, message)| Ground::Other(reason.into()).with(message)).collect()
}

/// Holds a container to `runAsNonRoot`. The image's user is a number or a name; with neither it is root.
pub fn check_non_root(run_as: Option<u32>, image_uid: Option<i64>, image_user: &str) -> Result<(), Invalid> {
    match (run_as, image_uid) {
        (Some(0), _) => Err("container's runAsUser breaks non-root policy".into()),
        (Some(_), _) => Ok(()),
        (None, None) if !image_user.is_empty() => Err(invalid!(
            "container has runAsNonRoot and image has non-numeric user ({image_user}), cannot verify user is non-root"
        )),
        // A number past 32 bits could wrap round to root.
        (None, Some(uid)) if (1..=i64::from(i32::MAX)).contains(&uid) => Ok(()),
        (None, _) => Err("container has runAsNonRoot and image will run as root".into()),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::pod::fixture::{pod, pod_with};

    #[test]
    fn a_sysctl_must_be_allowed_and_stay_inside_the_pod() {
        let refused = |name: &str, host: bool, allowed: &[String]| {
            let pod = pod(json!({"hostNetwork": host, "securityContext": {"sysctls": [{"name": name, "value": "1"}]}}));
            !refusals(&pod, "", &Offer::default(), allowed).is_empty()
        };
        assert!(!refused("net/ipv4/tcp_syncookies", false, &[]));
        assert!(refused("net.ipv4.tcp_syncookies", true, &[]));
        assert!(refused("net.core.somaxconn", false, &[]));
        assert!(!refused("net.core.somaxconn", false, &["net.core.*".into()]));
    }

    #[test]
    fn a_forbidden_sysctl_and_a_missing_app_armor_have_the_kubelets_reasons() {
        let sysctls = json!([{"name": "kernel.msgmax", "value": "1"}]);
        let pod = pod(json!({"securityContext": {"appArmorProfile": {"type": "RuntimeDefault"}, "sysctls": sysctls}}));
        let reasons =
            |offer| rejections(&pod, &offer, &[]).into_iter().map(|it| it.ground.reason()).collect::<Vec<_>>();
        assert_eq!(reasons(Offer::default()), ["AppArmor", "SysctlForbidden"]);
        assert_eq!(reasons(Offer { app_armor: true, ..Offer::default() }), ["SysctlForbidden"]);
    }

    #[test]
    fn a_runtime_that_would_ignore_a_security_field_does_not_get_the_pod() {
        let pod = pod(json!({"securityContext": {"supplementalGroupsPolicy": "Strict"}}));
        assert_eq!(refusals(&pod, "", &Offer::default(), &[]).len(), 1);
        assert_eq!(refusals(&pod, "", &Offer { strict_groups: true, ..Offer::default() }, &[]).len(), 0);
    }

    #[test]
    fn an_image_volume_needs_its_gate_and_a_runtime_that_has_them() {
        let served = |gate, name, version| {
            let user =
                |path: &str| pod_with(json!({"volumeMounts": [{"name": "v", "mountPath": "/v", "subPath": path}]}));
            ["", "part"]
                .iter()
                .filter(|it| ImageVolumes::of(gate, name, version).refusal(&user(it), "v").is_none())
                .count()
        };
        let versions = ["", "1.7.24~ds1", "v2.0.7", "v2.1.0", "2.10.1~ds1"];
        assert_eq!(versions.map(|it| served(true, "containerd", it)), [0, 0, 0, 1, 2]);
        assert_eq!([served(false, "containerd", "v2.2.0"), served(true, "other", "")], [0, 2]);
    }

    #[test]
    fn only_a_user_known_not_to_be_root_passes() {
        let cases = [
            (Some(0), Some(5), "", false),
            (Some(5), Some(0), "", true),
            (None, Some(5), "", true),
            (None, Some(1 << 32), "", false),
            (None, None, "nobody", false),
            (None, None, "", false),
        ];
        for (run_as, uid, user, expected) in cases {
            assert_eq!(check_non_root(run_as, uid, user).is_ok(), expected, "{run_as:?} {uid:?} {user}");
        }
    }
}
