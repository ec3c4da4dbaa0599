//! The label that a volume is mounted with, which spares the runtime from labelling each of its files.

use crate::model::{Container, LabelPolicy, Pod, SeLinux};

/// The policy's label for containers' files, from the text of its `lxc_contexts`.
pub fn file_context(contexts: &str) -> Option<&str> {
    let mut pairs = contexts.lines().filter_map(|line| line.split_once('='));
    pairs.find(|(key, _)| key.trim() == "file").map(|(_, value)| value.trim().trim_matches('"'))
}

fn own_options(container: &Container) -> Option<&SeLinux> {
    container.security_context.as_ref()?.se_linux_options.as_ref()
}

/// Whether anything in the pod could ask for one.
pub fn has_options(pod: &Pod) -> bool {
    pod.spec.security_context.se_linux_options.is_some() || pod.all_containers().any(|it| own_options(it).is_some())
}

/// `None` unless every container that mounts the volume names the same level. Without a level the runtime picks one.
pub fn label(pod: &Pod, volume: &str, file_context: &str) -> Option<String> {
    let shared = &pod.spec.security_context;
    let mut parts = file_context.split(':');
    let (usual_user, role, kind) = (parts.next()?, parts.next()?, parts.next()?);
    let label_of = |container: &Container| {
        let it = own_options(container).or(shared.se_linux_options.as_ref())?;
        let user = if it.user.is_empty() { usual_user } else { &it.user };
        // Anything else could end the option and begin another.
        let is_plain =
            |text: &str, marks: &str| text.chars().all(|it| it.is_ascii_alphanumeric() || marks.contains(it));
        let is_sound = !it.level.is_empty() && is_plain(user, "_.-") && is_plain(&it.level, ".,:-");
        is_sound.then(|| format!("{user}:{role}:{kind}:{}", it.level))
    };
    let lasting = pod.spec.init_containers.iter().chain(&pod.spec.containers);
    let mut labels = lasting.filter(|it| it.volume_mounts.iter().any(|mount| mount.name == volume)).map(label_of);
    let first = labels.next()??;
    let is_agreed = labels.all(|it| it.as_ref() == Some(&first));
    (is_agreed && shared.se_linux_change_policy == LabelPolicy::MountOption).then_some(first)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::pod::fixture::pod;

    #[test]
    fn a_volume_has_a_label_where_its_containers_agree_on_a_plain_level() {
        let files =
            file_context("# policy\nprocess = \"u:r:p:s0\"\nro_file=\"u:o:r:s0\"\nfile = \"u:o:f:s0\"\n").unwrap();
        let level = |level: &str| json!({"seLinuxOptions": {"level": level}});
        let recursive = json!({"seLinuxOptions": {"level": "s0"}, "seLinuxChangePolicy": "Recursive"});
        for (shared, own, expected) in [
            (level("s0:c1,c2"), json!({}), Some("u:o:f:s0:c1,c2")),
            (json!({"seLinuxOptions": {"user": "x_u", "type": "t", "level": "s0"}}), json!({}), Some("x_u:o:f:s0")),
            (level("s0:c1"), level("s0:c2"), None),
            (json!({}), level("s0:c2"), None),
            (json!({"seLinuxOptions": {"type": "spc_t"}}), json!({}), None),
            (level("s0\",suid,x=\""), json!({}), None),
            (recursive, json!({}), None),
        ] {
            let container = |name, security: &Value| json!({"name": name, "image": "a", "securityContext": security, "volumeMounts": [{"name": "v", "mountPath": "/v"}]});
            let containers = [container("a", &json!({})), container("b", &own)];
            let pod = pod(
                json!({"securityContext": shared, "containers": containers, "volumes": [{"name": "v", "emptyDir": {}}]}),
            );
            assert_eq!(label(&pod, "v", files).as_deref(), expected, "{shared} {own}");
        }
    }
}
