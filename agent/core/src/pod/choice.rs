//! Which of a pod's containers a command means.

use crate::model::{ContainerStatus, Pod, PodStatus, RestartPolicy};

const DEFAULT_CONTAINER: &str = "kubectl.kubernetes.io/default-container";

/// The one that is named, or else the one that kubectl would take.
pub fn container<'a>(pod: &'a Pod, named: Option<&str>) -> Result<&'a str, String> {
    let annotated = || pod.container(pod.metadata.annotations.get(DEFAULT_CONTAINER)?);
    let found = named.map_or_else(|| annotated().or(pod.spec.containers.first()), |name| pod.container(name));
    found.map(|it| it.name.as_str()).ok_or_else(|| {
        let all: Vec<_> = pod.all_containers().map(|it| it.name.as_str()).collect();
        format!("pod {} has no container {:?}; it has {}", pod.title(), named.unwrap_or_default(), all.join(", "))
    })
}

/// The containers that a restart applies to: those that run, or wait to run again.
pub fn to_restart<'a>(
    pod: &Pod,
    status: &'a PodStatus,
    named: Option<&str>,
) -> Result<Vec<&'a ContainerStatus>, String> {
    let title = pod.title();
    if status.phase.is_terminal() {
        return Err(format!("pod {title} has ended, and a pod that has ended never runs again"));
    }
    if pod.spec.restart_policy == RestartPolicy::Never {
        return Err(format!("pod {title} has the restartPolicy Never, so its containers would not start again"));
    }
    let is_ephemeral = |name: &str| pod.spec.ephemeral_containers.iter().any(|it| it.name == name);
    let is_meant = |it: &&ContainerStatus| {
        let has_run = !it.container_id.is_empty() && it.state.terminated.is_none();
        has_run && !is_ephemeral(&it.name) && named.is_none_or(|name| name == it.name)
    };
    match (status.all_containers().filter(is_meant).collect::<Vec<_>>(), named) {
        (all, _) if !all.is_empty() => Ok(all),
        (_, Some(name)) if is_ephemeral(name) => Err(format!("container {name:?} is ephemeral, and runs only once")),
        (_, Some(name)) => Err(format!("container {name:?} has not started, or has done its work")),
        (_, None) => Err(format!("no container of pod {title} has started; `holdfast why {title}` says why")),
    }
}
