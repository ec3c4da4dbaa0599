//! Which of a pod's containers a command means.

use holdfast_formats::{Invalid, invalid};

use crate::model::{ContainerStatus, Pod, PodStatus, RestartPolicy};

const DEFAULT_CONTAINER: &str = "kubectl.kubernetes.io/default-container";

/// The one that is named, or else the one that kubectl would take.
pub fn container<'a>(pod: &'a Pod, named: Option<&str>) -> Result<&'a str, Invalid> {
    let annotated = || pod.container(pod.metadata.annotations.get(DEFAULT_CONTAINER)?);
    let found = named.map_or_else(|| annotated().or(pod.spec.containers.first()), |name| pod.container(name));
    found.map(|it| it.name.as_str()).ok_or_else(|| {
        let all: Vec<_> = pod.all_containers().map(|it| it.name.as_str()).collect();
        invalid!("pod {} has no container {:?}; it has {}", pod.title(), named.unwrap_or_default(), all.join(", "))
    })
}

/// The containers that a restart applies to: those that run, or wait to run again.
pub fn to_restart<'a>(
    pod: &Pod,
    status: &'a PodStatus,
    named: Option<&str>,
) -> Result<Vec<&'a ContainerStatus>, Invalid> {
    let title = pod.title();
    if status.phase.is_terminal() {
        return Err(invalid!("pod {title} has ended, and a pod that has ended never runs again"));
    }
    let is_done = |name: &str| status.container(name).is_some_and(|it| it.state.terminated.is_some());
    let mut meant = pod.all_containers().filter(|it| named.is_none_or(|name| name == it.name));
    if let Some(it) = meant.find(|it| it.restart_policy == Some(RestartPolicy::Never) && !is_done(&it.name)) {
        return Err(invalid!("container {:?} has the restartPolicy Never, so it would not start again", it.name));
    }
    if pod.spec.restart_policy == RestartPolicy::Never
        && pod.spec.containers.iter().any(|it| it.restart_policy.is_none())
    {
        return Err(invalid!("pod {title} has the restartPolicy Never, so its containers would not start again"));
    }
    let is_ephemeral = |name: &str| pod.spec.ephemeral_containers.iter().any(|it| it.name == name);
    let policy = |name: &str| Some(pod.restart_policy_of(pod.serving_containers().find(|it| it.name == name)?));
    let serves_on = |name: &str| policy(name) == Some(RestartPolicy::Always);
    let is_meant = |it: &&ContainerStatus| {
        // An ended run shows as such while its successor is being made.
        let has_finished = it.state.terminated.as_ref().is_some_and(|end| end.exit_code == 0) && !serves_on(&it.name);
        let is_over = is_done(&it.name) && policy(&it.name) == Some(RestartPolicy::Never);
        let has_run = !it.container_id.is_empty() && !has_finished && !is_over;
        has_run && !is_ephemeral(&it.name) && named.is_none_or(|name| name == it.name)
    };
    match (status.all_containers().filter(is_meant).collect::<Vec<_>>(), named) {
        (all, _) if !all.is_empty() => Ok(all),
        (_, Some(name)) if is_ephemeral(name) => Err(invalid!("container {name:?} is ephemeral, and runs only once")),
        (_, Some(name)) => Err(invalid!("container {name:?} has not started, or has done its work")),
        (_, None) => Err(invalid!("no container of pod {title} has started; `holdfast why {title}` says why")),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::pod::fixture::pod;

    #[test]
    fn a_container_that_has_just_ended_is_restarted_unless_its_work_is_done() {
        let ended =
            |name, code| json!({"name": name, "containerID": "c://1", "state": {"terminated": {"exitCode": code}}});
        for (policy, code, expected) in
            [("Always", 0, &["main"][..]), ("OnFailure", 1, &["main"]), ("OnFailure", 0, &[])]
        {
            let pod = pod(json!({"restartPolicy": policy, "initContainers": [{"name": "setup", "image": "i"}]}));
            let status =
                json!({"initContainerStatuses": [ended("setup", 0)], "containerStatuses": [ended("main", code)]});
            let status = serde_json::from_value(status).unwrap();
            let picked = to_restart(&pod, &status, None).unwrap_or_default();
            assert_eq!(Vec::from_iter(picked.iter().map(|it| it.name.as_str())), expected, "{policy} {code}");
        }
    }
}
