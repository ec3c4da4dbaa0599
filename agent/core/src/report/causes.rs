//! From one obstacle down to its root cause, and what to do about that.
//!
//! A blocker that names its own cause has the first word. For any other, the cause is the step that it holds up. What a pod
//! itself has written is shown, and never read for a cause.

use super::remedies::{self, DOCTOR, IMPORT, WAIT};
use super::why::{Reading, Surroundings};
use super::worklog::{Obstacle, Topic, Worklog};
use super::{VolumeRow, exits};
use crate::blocker::{Blocker, Flaw, Stage};
use crate::model::{Pod, PodStatus};
use crate::pod::needs;
use crate::pod::probe::Kind;

const DRIVER: &str = "Read the driver's own log. The call is tried again by itself.";

pub(super) fn read(pod: &Pod, status: &PodStatus, worklog: &Worklog, it: &Obstacle, around: &Surroundings) -> Reading {
    let message = it.blocker.to_string();
    let name = it.container.as_deref().unwrap_or_default();
    let said = |cause, advice: &str| Reading::new(cause, advice).because(&message);
    let known = || remedies::of(pod, &it.blocker, around);
    let or_said = |cause, advice| known().unwrap_or_else(|| said(cause, advice));
    let under_way = |what| Reading::new("Starting", &format!("If this lasts: {DOCTOR}")).because(what);
    let logs = format!("`holdfast logs {} -c {name}`", pod.title());
    match it.topic {
        Topic::Exit | Topic::FinalExit => {
            let end = worklog.ends.iter().find(|end| end.container == name);
            end.map_or(Reading::new("Crashed", WAIT), |end| exits::read(pod, end, worklog, around)).after(&message)
        }
        Topic::Probe(kind) => {
            let id = status.container(name).and_then(|it| it.container_id.rsplit('/').next()).unwrap_or_default();
            let cause = if kind == Kind::Startup { "StartupProbe" } else { "ReadinessProbe" };
            match worklog.output(id, Some(kind)) {
                Some(output) if worklog.lacks_cipher(id, kind).is_some() => {
                    Reading::new("ProbeCipher", "Let the server offer one of those, or probe it by tcpSocket or exec.")
                        .because("the probe cannot be made, so it neither passes nor fails")
                        .because(output)
                }
                Some(output) => Reading::new(cause, &format!("See why the program does not pass it, with {logs}."))
                    .because("it runs, and the probe fails")
                    .because(output),
                None => Reading::new("Starting", WAIT).because("it runs, and the probe has not passed yet"),
            }
        }
        Topic::Init => Reading::new("InitRunning", &format!("See what it is doing with {logs}."))
            .because("it still runs, and the later containers start only when it has finished"),
        Topic::Hook => Reading::new("PostStartHook", &format!("See what holds the hook up with {logs}."))
            .because("the hook has not returned, and the container counts as started only then"),
        Topic::Gate => said("ReadinessGate", "A controller in the cluster sets this condition: check that it runs.")
            .because_of(around.uplink.outage(around.now)),
        Topic::Refusal => said("Unsupported", "Remove or change the field that is named, in the pod's spec."),
        Topic::Runtime => said("RuntimeDown", "Start it with `systemctl restart containerd`. Pods need no restart."),
        Topic::Verdict => of_verdict(pod, &it.blocker, around),
        Topic::Pause => or_said("StoppedByNode", WAIT),
        Topic::Stopping => {
            Reading::new("Stopping", WAIT).because(&format!("they have up to {}s to end", pod.grace_seconds()))
        }
        Topic::DeadSandbox => Reading::new("Stopping", WAIT).because("its sandbox has died, and is being replaced"),
        Topic::Image => known().unwrap_or_else(|| of_image(it, around)),
        Topic::Network => {
            or_said("NetworkNotReady", "Install or mend the CNI plugin. `holdfast doctor` checks its files.")
        }
        Topic::Sandbox if it.is_under_way() => {
            under_way("other new pods are ahead of it, or the runtime and the CNI plugins have not answered yet")
        }
        Topic::Sandbox => or_said("SandboxFailed", DOCTOR),
        Topic::Allocation if it.is_under_way() => under_way("a device plugin or a host path has not answered yet"),
        Topic::Allocation | Topic::Admission => {
            or_said("AllocationFailed", "Stop a pod that holds what this one needs.")
        }
        Topic::Volumes if it.is_under_way() => under_way("they are being mounted"),
        Topic::Volumes => {
            or_said("MountFailed", "Make the path on this node, or correct the volume in the pod's spec.")
        }
        Topic::Claims => or_said("DriverFailed", DRIVER),
        Topic::Config => or_said("BadConfig", "Correct the container's spec, or its image."),
        Topic::Cleanup if it.is_under_way() => Reading::new("Stopping", WAIT).because("its volumes are being released"),
        Topic::Cleanup => or_said("CleanupFailed", DOCTOR),
        Topic::Creation if it.is_under_way() => {
            let unheard = needs::keys(pod, around.objects).into_iter().find(|key| !around.objects.0.contains_key(key));
            let unheard = unheard.and_then(|key| remedies::of(pod, &Blocker::object(&key, Flaw::Unheard), around));
            unheard.unwrap_or_else(|| under_way("the runtime is making it"))
        }
        Topic::Creation => of_start(pod, &it.blocker, around),
    }
}

pub(super) fn of_volume(pod: &Pod, volume: &VolumeRow, around: &Surroundings) -> Reading {
    let known = volume.problem.as_ref().and_then(|it| remedies::of(pod, it, around));
    known.unwrap_or_else(|| match (&volume.problem, &volume.driver) {
        (None, Some(name)) => Reading::new("DriverBusy", "If this lasts, read the driver's own log, and restart it.")
            .because(&format!("driver {name} has not answered yet")),
        (None, None) => Reading::new("Starting", WAIT).because("the node is still at work on it"),
        (Some(why), Some(name)) => {
            Reading::new("DriverFailed", DRIVER).because(&format!("driver {name} fails")).because(&why.to_string())
        }
        (Some(why), None) => {
            Reading::new("MountFailed", "Check the volume's path or server, and its spec.").because(&why.to_string())
        }
    })
}

pub(super) fn of_start(pod: &Pod, blocker: &Blocker, around: &Surroundings) -> Reading {
    let unknown = || Reading::new("StartFailed", DOCTOR).because(&blocker.to_string());
    remedies::of(pod, blocker, around).unwrap_or_else(unknown)
}

fn of_image(it: &Obstacle, around: &Surroundings) -> Reading {
    let said = |cause, advice: &str| Reading::new(cause, advice).because(&it.blocker.to_string());
    let outage = around.uplink.outage(around.now);
    match it.stage {
        None => said("Pulling", &format!("Wait, or on a slow link {IMPORT}.")).because_of(outage),
        Some(Stage::ImageName) => said("BadImageName", "Correct the image's name in the pod's spec."),
        Some(Stage::ImageAbsent) => said("ImageAbsent", &format!("Correct its name, or {IMPORT}.")),
        Some(Stage::ImageLookup) => said("StartFailed", DOCTOR),
        Some(_) => {
            said("RegistryUnreachable", &format!("Restore the way to the registry, or {IMPORT}.")).because_of(outage)
        }
    }
}

/// For a pod that has failed for good.
fn of_verdict(pod: &Pod, blocker: &Blocker, around: &Surroundings) -> Reading {
    let reading = remedies::of(pod, blocker, around).unwrap_or_else(|| Reading::new("Rejected", remedies::CHANGE));
    let is_unexplained = blocker.to_string().is_empty();
    reading.because_of(is_unexplained.then(|| "the cluster has marked it as failed".into())).then(
        match pod.is_static() {
            true => "Then change its manifest, which makes a new pod.",
            false => "Then delete the pod, so that a new one is made.",
        },
    )
}
