//! What is wrong with a readable pod. The API server checks most of this, but a static pod never meets
//! it, and names from a pod become paths and lines of files on the node.

use std::collections::BTreeSet;
use std::net::IpAddr;

use holdfast_formats::Invalid;
use holdfast_formats::names::{is_inside, is_label, is_subdomain, is_uid, is_word};
use holdfast_formats::quantity::Quantity;

use super::{field, huge, image};
use crate::model::{
    APP_ARMOR, Container, DnsPolicy, Downward, Hook, KeyFiles, Medium, Pod, Probe, ProcMount, Profile, ProfileKind,
    Resources, Volume, is_pod_level,
};
use crate::volume::backing::Backing;
use crate::volume::certificates::KEY_TYPES;

const LABEL: &str = "must be up to 63 lower-case letters, digits and '-'";
const INSIDE: &str = "must be a relative path with no '..'";

#[derive(Default)]
struct Faults(Vec<String>);

impl Faults {
    fn need(&mut self, holds: bool, at: &str, field: &str, cause: &str) {
        if !holds {
            self.0.push(format!("{at}.{field}: {cause}"));
        }
    }

    fn note(&mut self, at: &str, field: &str, fault: Option<Invalid>) {
        self.0.extend(fault.map(|cause| format!("{at}.{field}: {cause}")));
    }
}

pub fn faults(pod: &Pod) -> Vec<String> {
    let mut all = Faults::default();
    let meta = &pod.metadata;
    let spec = &pod.spec;
    all.need(is_subdomain(&meta.name), "metadata", "name", "must be up to 253 lower-case letters, digits, '-' and '.'");
    let namespace = if pod.is_local() { pod.written_namespace() } else { &meta.namespace };
    all.need(is_label(namespace), "metadata", "namespace", LABEL);
    all.need(
        meta.uid.as_str().is_empty() || is_uid(meta.uid.as_str()),
        "metadata",
        "uid",
        "must be up to 128 letters, digits and '-'",
    );
    for (key, value) in meta.annotations.iter().filter(|(key, _)| key.starts_with(APP_ARMOR)) {
        let known = value.is_empty() || Profile::from_annotation(value).is_some();
        all.need(known, "metadata.annotations", key, "must be runtime/default, unconfined or localhost/NAME");
    }
    let on_host = spec.host_network || spec.host_pid || spec.host_ipc;
    all.need(
        !pod.has_own_users() || !on_host,
        "spec",
        "hostUsers",
        "cannot be false beside another of the host's namespaces",
    );
    all.need(!spec.containers.is_empty(), "spec", "containers", "a pod needs at least one container");
    all.need(spec.hostname.is_empty() || is_label(&spec.hostname), "spec", "hostname", LABEL);
    if let Some(name) = &spec.hostname_override {
        let mut need = |holds, cause| all.need(holds, "spec", "hostnameOverride", cause);
        need(is_subdomain(name) && name.len() <= 64, "must be up to 64 lower-case letters, digits, '-' and '.'");
        need(!spec.host_network && !spec.set_hostname_as_fqdn, "cannot stand beside hostNetwork or setHostnameAsFQDN");
    }
    all.need(spec.subdomain.is_empty() || is_label(&spec.subdomain), "spec", "subdomain", LABEL);
    all.need(spec.active_deadline_seconds.is_none_or(|it| it > 0), "spec", "activeDeadlineSeconds", "must be positive");
    profile(&mut all, "spec.securityContext", spec.security_context.seccomp_profile.as_ref());
    name_resolution(&mut all, pod);
    own_resources(&mut all, pod);

    let mut names = BTreeSet::new();
    for (index, it) in spec.volumes.iter().enumerate() {
        let at = format!("spec.volumes[{index}]");
        all.need(names.insert(&it.name), &at, "name", "is used twice");
        volume(&mut all, &at, it, pod);
    }
    for (index, it) in spec.resource_claims.iter().enumerate() {
        let one = exactly_one(&[it.resource_claim_name.is_some(), it.resource_claim_template_name.is_some()]);
        let at = format!("spec.resourceClaims[{index}]");
        all.need(one, &at, "name", "needs one of resourceClaimName and resourceClaimTemplateName");
    }
    let mut names = BTreeSet::new();
    let lists = [
        ("initContainers", &spec.init_containers),
        ("containers", &spec.containers),
        ("ephemeralContainers", &spec.ephemeral_containers),
    ];
    for (list, containers) in lists {
        for (index, it) in containers.iter().enumerate() {
            let at = format!("spec.{list}[{index}]");
            all.need(names.insert(&it.name), &at, "name", "is used twice");
            restart_rules(&mut all, &at, it, pod);
            container(&mut all, &at, it, pod);
        }
    }
    all.0
}

fn restart_rules(all: &mut Faults, at: &str, it: &Container, pod: &Pod) {
    let has_policy = it.restart_policy.is_some() || it.restart_policy_rules.is_empty();
    // From the API server, what is missing here had a value that is newer than this agent.
    all.need(has_policy || !pod.is_static(), at, "restartPolicy", "is required beside restartPolicyRules");
    for (index, rule) in it.restart_policy_rules.iter().enumerate().filter(|_| pod.is_static()) {
        let is_whole = rule.action.is_some() && rule.exit_codes.operator.is_some();
        all.need(is_whole, at, &format!("restartPolicyRules[{index}]"), "needs an action and exitCodes.operator");
    }
}

fn name_resolution(all: &mut Faults, pod: &Pod) {
    let is_address = |text: &String| text.parse::<IpAddr>().is_ok();
    for (index, alias) in pod.spec.host_aliases.iter().enumerate() {
        let at = format!("spec.hostAliases[{index}]");
        // The API server lets older spellings through, such as leading zeros.
        all.need(is_address(&alias.ip) || (!pod.is_static() && is_word(&alias.ip)), &at, "ip", "must be an IP address");
        all.need(alias.hostnames.iter().all(|name| is_subdomain(name)), &at, "hostnames", "must be host names");
    }
    let config = pod.spec.dns_config.clone().unwrap_or_default();
    let at = "spec.dnsConfig";
    let served = pod.spec.dns_policy != DnsPolicy::None || !config.nameservers.is_empty();
    all.need(served, at, "nameservers", "dnsPolicy None needs at least one");
    all.need(config.nameservers.iter().all(is_address), at, "nameservers", "must be IP addresses");
    all.need(config.searches.iter().all(|name| is_word(name)), at, "searches", "must be domain names");
    let mut words =
        config.options.iter().flat_map(|it| [Some(&it.name), it.value.as_ref().filter(|it| !it.is_empty())]);
    all.need(words.all(|word| word.is_none_or(|word| is_word(word))), at, "options", "must have no spaces");
}

fn resources(all: &mut Faults, at: &str, it: &Resources) {
    for (name, limit) in &it.limits {
        let field = format!("resources.limits.{name}");
        all.need(*limit >= Quantity::default(), at, &field, "must not be negative");
        all.need(it.request(name) <= *limit, at, &field, "is below the request");
        let sound =
            !name.starts_with("hugepages-") || huge::page_size(name).is_some_and(|it| huge::resource(it) == *name);
        all.need(sound, at, &field, "must name a page size as the Node does, such as hugepages-2Mi");
    }
    for (name, request) in &it.requests {
        all.need(*request >= Quantity::default(), at, &format!("resources.requests.{name}"), "must not be negative");
    }
}

fn own_resources(all: &mut Faults, pod: &Pod) {
    let Some(own) = &pod.spec.resources else { return };
    resources(all, "spec", own);
    let amounts = own.requests.iter().map(|it| ("requests", it)).chain(own.limits.iter().map(|it| ("limits", it)));
    for (list, (name, amount)) in amounts {
        let mut need = |holds, cause| all.need(holds, "spec.resources", &format!("{list}.{name}"), cause);
        need(is_pod_level(name), "a pod can have only cpu, memory and huge pages");
        need(pod.total(|it| it.resources.request(name)) <= *amount, "is below what the containers ask for");
        let exceeds = |it: &Container| list == "limits" && it.resources.limit(name) > *amount;
        need(!pod.spec.containers.iter().any(exceeds), "is below a container's limit");
    }
}

fn container(all: &mut Faults, at: &str, it: &Container, pod: &Pod) {
    all.need(is_label(&it.name), at, "name", LABEL);
    // From the API server, a bad reference is the container's InvalidImageName, which an edit can mend.
    let reference = image::with_default_tag(&it.image).err().filter(|_| pod.is_static() || it.image.is_empty());
    all.note(at, "image", reference);
    for (index, port) in it.ports.iter().enumerate() {
        all.need(port.container_port != 0, at, &format!("ports[{index}].containerPort"), "must be from 1 to 65535");
    }
    resources(all, at, &it.resources);
    for (index, variable) in it.env.iter().enumerate() {
        let at = format!("{at}.env[{index}]");
        let printable = variable.name.bytes().all(|byte| (b' '..=b'~').contains(&byte) && byte != b'=');
        all.need(printable && !variable.name.is_empty(), &at, "name", "must be printable ASCII with no '='");
        let Some(source) = &variable.value_from else { continue };
        let wrong = source.field_ref.as_ref().and_then(|it| field::of_pod(pod, &Default::default(), it).err());
        all.note(&at, "valueFrom.fieldRef", wrong);
        let resource = source.resource_field_ref.as_ref();
        let wrong = resource.and_then(|from| field::of_resources(pod, Some(it), &Default::default(), from).err());
        all.note(&at, "valueFrom.resourceFieldRef", wrong);
        if let Some(file) = &source.file_key_ref {
            let is_meant = |it: &Volume| it.name == file.volume_name && it.empty_dir.is_some();
            all.need(
                pod.spec.volumes.iter().any(is_meant),
                &at,
                "valueFrom.fileKeyRef.volumeName",
                "must be an emptyDir",
            );
            all.need(!file.path.is_empty() && is_inside(&file.path), &at, "valueFrom.fileKeyRef.path", INSIDE);
        }
    }
    for (index, mount) in it.volume_mounts.iter().enumerate() {
        let at = format!("{at}.volumeMounts[{index}]");
        let known = pod.spec.volumes.iter().any(|volume| volume.name == mount.name);
        all.need(known, &at, "name", &format!("the pod has no volume {:?}", mount.name));
        all.need(!mount.mount_path.is_empty(), &at, "mountPath", "is required");
        all.need(is_inside(&mount.sub_path), &at, "subPath", INSIDE);
        all.need(is_inside(&mount.sub_path_expr), &at, "subPathExpr", INSIDE);
        let privileged = it.security_context.as_ref().is_some_and(|it| it.privileged);
        let two_way = mount.mount_propagation == crate::model::Propagation::Bidirectional;
        all.need(privileged || !two_way, &at, "mountPropagation", "Bidirectional needs a privileged container");
    }
    for (index, device) in it.volume_devices.iter().enumerate() {
        let at = format!("{at}.volumeDevices[{index}]");
        let is_claim = |it: &Volume| it.persistent_volume_claim.is_some() || it.ephemeral.is_some();
        let known = pod.spec.volumes.iter().any(|volume| volume.name == device.name && is_claim(volume));
        all.need(known, &at, "name", &format!("the pod has no claim among its volumes named {:?}", device.name));
        all.need(device.device_path.starts_with('/'), &at, "devicePath", "must be an absolute path");
    }
    for (index, claim) in it.claims.iter().enumerate() {
        let known = pod.spec.resource_claims.iter().any(|it| it.name == claim.name);
        all.need(known, at, &format!("resources.claims[{index}].name"), "must be one of the pod's resourceClaims");
    }
    let probes = [
        ("livenessProbe", &it.liveness_probe),
        ("readinessProbe", &it.readiness_probe),
        ("startupProbe", &it.startup_probe),
    ];
    for (name, probe) in probes {
        let Some(Probe { exec, http_get, tcp_socket, grpc, .. }) = probe.as_deref() else { continue };
        let one = exactly_one(&[exec.is_some(), http_get.is_some(), tcp_socket.is_some(), grpc.is_some()]);
        all.need(one, at, name, "needs one of exec, httpGet, tcpSocket and grpc");
    }
    for (name, hook) in it.lifecycle.iter().flat_map(|it| [("postStart", &it.post_start), ("preStop", &it.pre_stop)]) {
        let Some(Hook { exec, http_get, sleep, tcp_socket }) = hook else { continue };
        let one = exactly_one(&[exec.is_some(), http_get.is_some(), sleep.is_some(), tcp_socket.is_some()]);
        all.need(one, at, &format!("lifecycle.{name}"), "needs one of exec, httpGet and sleep");
    }
    let masked = it.security_context.as_ref().is_none_or(|it| it.proc_mount == ProcMount::Default);
    all.need(masked || pod.has_own_users(), at, "securityContext.procMount", "Unmasked needs hostUsers to be false");
    let unnamed =
        pod.app_armor(it).is_some_and(|it| it.kind == ProfileKind::Localhost && it.localhost_profile.is_empty());
    all.need(!unnamed, at, "securityContext.appArmorProfile", "Localhost needs a profile's name");
    let seccomp = it.security_context.as_ref().and_then(|it| it.seccomp_profile.as_ref());
    profile(all, &format!("{at}.securityContext"), seccomp);
}

fn exactly_one(set: &[bool]) -> bool {
    set.iter().filter(|set| **set).count() == 1
}

fn profile(all: &mut Faults, at: &str, profile: Option<&Profile>) {
    if let Some(Profile { kind: ProfileKind::Localhost, localhost_profile: path }) = profile {
        all.need(!path.is_empty() && is_inside(path), at, "seccompProfile.localhostProfile", INSIDE);
    }
}

fn volume(all: &mut Faults, at: &str, it: &Volume, pod: &Pod) {
    all.need(is_label(&it.name), at, "name", LABEL);
    let kinds = [
        it.empty_dir.is_some(),
        it.host_path.is_some(),
        it.config_map.is_some(),
        it.secret.is_some(),
        it.downward_api.is_some(),
        it.projected.is_some(),
        it.persistent_volume_claim.is_some(),
        it.ephemeral.is_some(),
        it.csi.is_some(),
        it.nfs.is_some(),
        it.iscsi.is_some(),
        it.flex_volume.is_some(),
        it.image.is_some(),
    ];
    all.need(exactly_one(&kinds) || !kinds.contains(&true), at, "name", "this volume has more than one kind");
    if let Some(dir) = &it.empty_dir {
        if let Medium::HugePages(size) = dir.medium {
            let wrong = huge::volume_page_size(pod, size).err();
            all.note(at, "emptyDir.medium", wrong);
        }
        all.need(
            dir.size_limit.unwrap_or_default() >= Quantity::default(),
            at,
            "emptyDir.sizeLimit",
            "must not be negative",
        );
        all.need(dir.mode <= Some(0o1777), at, "emptyDir.mode", "must be from 0 to 01777");
    }
    if let Some(host) = &it.host_path {
        let sound = !host.path.is_empty() && !host.path.split('/').any(|part| part == "..");
        all.need(sound, at, "hostPath.path", "must be a path with no '..'");
    }
    if let Some(Err((field, cause))) = Backing::in_pod(it).map(Backing::check) {
        all.need(false, at, field, cause);
    }
    let secrets = [it.iscsi.as_ref().map(|it| &it.secret_ref), it.flex_volume.as_ref().map(|it| &it.secret_ref)];
    let is_own = secrets.into_iter().flatten().flatten().all(|it| it.namespace.is_empty());
    all.need(is_own, at, "secretRef.namespace", "only a PersistentVolume may name one");
    let wrong = it.image.as_ref().and_then(|it| image::with_default_tag(&it.reference).err());
    all.note(at, "image.reference", wrong);
    files(all, at, [&it.config_map, &it.secret], it.downward_api.as_ref(), pod);
    for (index, source) in it.projected.iter().flat_map(|it| &it.sources).enumerate() {
        let at = format!("{at}.projected.sources[{index}]");
        files(all, &at, [&source.config_map, &source.secret], source.downward_api.as_ref(), pod);
        let token = source.service_account_token.as_ref();
        all.need(token.is_none_or(|it| is_file(&it.path)), &at, "serviceAccountToken.path", INSIDE);
        if let Some(it) = &source.pod_certificate {
            let cause = format!("this node makes keys of the types {}", KEY_TYPES.join(", "));
            all.need(KEY_TYPES.contains(&it.key_type.as_str()), &at, "podCertificate.keyType", &cause);
        }
    }
}

fn is_file(path: &str) -> bool {
    !path.is_empty() && is_inside(path) && !path.starts_with("..")
}

fn files(all: &mut Faults, at: &str, keyed: [&Option<Box<KeyFiles>>; 2], downward: Option<&Downward>, pod: &Pod) {
    for (kind, source) in ["configMap", "secret"].into_iter().zip(keyed) {
        for (index, item) in source.iter().flat_map(|it| &it.items).enumerate() {
            all.need(is_file(&item.path), at, &format!("{kind}.items[{index}].path"), INSIDE);
        }
    }
    for (index, item) in downward.iter().flat_map(|it| &it.items).enumerate() {
        let at = format!("{at}.downwardAPI.items[{index}]");
        all.need(is_file(&item.path), &at, "path", INSIDE);
        let wrong = field::of_file(pod, &Default::default(), item).err();
        let source = if item.resource_field_ref.is_some() { "resourceFieldRef" } else { "fieldRef" };
        all.note(&at, source, wrong);
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use crate::pod::fixture::{pod, pod_with};

    #[test]
    fn text_that_would_escape_into_a_path_or_a_line_is_refused() {
        let cases = [
            (pod_with(json!({"name": "../x"})), "spec.containers[0].name"),
            (pod(json!({"volumes": [{"name": "a/b"}]})), "spec.volumes[0].name"),
            (pod(json!({"hostAliases": [{"ip": "10.0.0.1", "hostnames": ["a\nb"]}]})), "spec.hostAliases[0].hostnames"),
            (pod(json!({"dnsConfig": {"searches": ["a\nnameserver b"]}})), "spec.dnsConfig.searches"),
            (pod(json!({"hostname": "a b"})), "spec.hostname"),
            (pod_with(json!({"env": [{"name": "A=B"}]})), "spec.containers[0].env[0].name"),
            (
                pod(json!({"volumes": [{"name": "v", "secret": {"items": [{"key": "k", "path": "../k"}]}}]})),
                "spec.volumes[0].secret.items[0].path",
            ),
            (
                pod(json!({"volumes": [{"name": "v"}], "containers": [{"name": "a", "image": "i",
                    "volumeMounts": [{"name": "v", "mountPath": "/v", "subPath": "a/../.."}]}]})),
                "spec.containers[0].volumeMounts[0].subPath",
            ),
        ];
        for (pod, field) in cases {
            assert_eq!(pod.refusals.len(), 1, "{:?}", pod.refusals);
            assert!(pod.refusals[0].starts_with(&format!("{field}: ")), "{:?}", pod.refusals);
        }
    }

    #[test]
    fn what_the_api_server_takes_is_not_refused() {
        for hook in [json!({"tcpSocket": {"port": 80}}), json!({"sleep": {"seconds": i64::MAX}})] {
            assert_eq!(pod_with(json!({"lifecycle": {"preStop": hook}})).refusals, [""; 0]);
        }
    }

    #[test]
    fn a_mount_of_an_undeclared_volume_names_it() {
        let pod = pod_with(json!({"volumeMounts": [{"name": "data", "mountPath": "/d"}]}));
        assert_eq!(pod.refusals, ["spec.containers[0].volumeMounts[0].name: the pod has no volume \"data\""]);
    }
}
