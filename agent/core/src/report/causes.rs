//! From one obstacle down to its root cause, and what to do about that.
//!
//! Where the node knows a cause as a fact, the fact is used. CRI and CNI give only text, and that is read for
//! well-known words. What a pod itself has written is shown, and never read for a cause.

use super::why::{Reading, Surroundings};
use super::worklog::{Obstacle, Topic, Worklog};
use super::{VolumeRow, exits};
use crate::model::{Entry, Key, Object, Origin, Pod, PodStatus};
use crate::pod::probe::Kind;
use crate::pod::{image, needs};
use crate::volume::custody;

const DOCTOR: &str = "`holdfast doctor` checks the host, and `journalctl -u containerd` has the runtime's side.";
const WAIT: &str = "Wait a moment, and ask again.";
const FREE_SPACE: &str = "Free some space: look for large files with `du -xh --max-depth=2 /var | sort -h`.";

pub(super) fn read(pod: &Pod, status: &PodStatus, worklog: &Worklog, it: &Obstacle, around: &Surroundings) -> Reading {
    let (message, name) = (it.message.as_str(), it.container.as_deref().unwrap_or_default());
    let said = |cause, advice: &str| Reading::new(cause, advice).because(message);
    let logs = format!("`holdfast logs {} -c {name}`", pod.title());
    match it.topic {
        Topic::Exit => {
            let end = worklog.ends.iter().find(|end| end.container == name);
            end.map_or(Reading::new("Crashed", WAIT), |end| exits::read(pod, end, worklog, around)).after(message)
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
        Topic::Verdict | Topic::Admission | Topic::Pause => of_node(pod, it, around),
        Topic::Stopping if it.reason.is_empty() => {
            Reading::new("Stopping", WAIT).because(&format!("they have up to {}s to end", pod.grace_seconds()))
        }
        Topic::Stopping => Reading::new("Stopping", WAIT).because("its sandbox has died, and is being replaced"),
        _ => of_host(message, around)
            .or_else(|| of_object(pod, message, around))
            .unwrap_or_else(|| of_call(pod, it, around)),
    }
}

/// For a step that has failed in its own way, or is under way.
fn of_call(pod: &Pod, it: &Obstacle, around: &Surroundings) -> Reading {
    let message = it.message.as_str();
    let said = |cause, advice: &str| Reading::new(cause, advice).because(message);
    let under_way = |what| Reading::new("Starting", &format!("If this lasts: {DOCTOR}")).because(what);
    match it.topic {
        Topic::Image => of_image(it, around),
        Topic::Network => {
            said("NetworkNotReady", "Install or mend the CNI plugin. `holdfast doctor` checks its files.")
        }
        Topic::Sandbox if message.is_empty() => {
            under_way("other new pods are ahead of it, or the runtime and the CNI plugins have not answered yet")
        }
        Topic::Sandbox if message.contains("no IP addresses available") => {
            said("AddressesExhausted", "Remove a pod that is not needed, or give the node a larger pod range.")
        }
        Topic::Sandbox if message.contains("sandbox image") => {
            said("ImageAbsent", "Load the runtime's sandbox image with `holdfast images import FILE`.")
        }
        Topic::Sandbox if message.contains("network for sandbox") || message.contains("network sandbox") => {
            said("NetworkPluginFailed", "Mend the plugin that is named, or its list. `holdfast doctor` checks both.")
        }
        Topic::Sandbox => said("SandboxFailed", DOCTOR),
        Topic::Allocation if message.is_empty() => under_way("a device plugin or a host path has not answered yet"),
        Topic::Allocation => of_devices(pod, message, around),
        Topic::Volumes if message.is_empty() => under_way("they are being mounted"),
        Topic::Volumes if message.contains("hostPath") || !message.contains("driver") => {
            said("MountFailed", "Make the path on this node, or correct the volume in the pod's spec.")
        }
        Topic::Volumes | Topic::Claims => of_driver(message, around).unwrap_or_else(|| said("DriverFailed", DRIVER)),
        Topic::Config => said("BadConfig", "Correct the container's spec, or its image."),
        Topic::Cleanup if message.is_empty() => {
            Reading::new("Stopping", WAIT).because("its volumes are being released")
        }
        Topic::Cleanup => of_driver(message, around).unwrap_or_else(|| said("CleanupFailed", DOCTOR)),
        _ if message.is_empty() => {
            let unheard = needs::keys(pod, around.objects).into_iter().find(|key| !around.objects.0.contains_key(key));
            let unheard = unheard.and_then(|key| of_object(pod, &format!("waiting for {key}"), around));
            unheard.unwrap_or_else(|| under_way("the runtime is making it"))
        }
        _ => of_start(message, around),
    }
}

const DRIVER: &str = "Read the driver's own log. The call is tried again by itself.";

pub(super) fn of_volume(pod: &Pod, volume: &VolumeRow, around: &Surroundings) -> Reading {
    let Some(why) = volume.problem.as_deref() else {
        return match &volume.driver {
            Some(name) => Reading::new("DriverBusy", "If this lasts, read the driver's own log, and restart it.")
                .because(&format!("driver {name} has not answered yet")),
            None => Reading::new("Starting", WAIT).because("the node is still at work on it"),
        };
    };
    if why == custody::RULE {
        let advice = format!("Restore the uplink. {}", custody::advice());
        return Reading::new("VolumeMayHaveMoved", &advice).because(why).because_of(around.uplink.outage(around.now));
    }
    let known = of_host(why, around).or_else(|| of_driver(why, around)).or_else(|| of_object(pod, why, around));
    known.unwrap_or_else(|| {
        let (cause, advice) = match &volume.driver {
            _ if why.contains("ReadWriteOncePod") => ("VolumeInUse", "`holdfast volumes` shows which pod has it."),
            _ if why.contains("attach") => ("NotAttached", "Check the driver's controller, and its limit for a node."),
            Some(name) => {
                return Reading::new("DriverFailed", DRIVER).because(&format!("driver {name} fails")).because(why);
            }
            None => ("MountFailed", "Check the volume's path or server, and its spec."),
        };
        Reading::new(cause, advice).because(why)
    })
}

pub(super) fn of_start(message: &str, around: &Surroundings) -> Reading {
    let has = |words: &[&str]| words.iter().any(|it| message.contains(it));
    let is_command = has(&["executable file not found", "exec format error", "exec: \"", "no command specified"]);
    let (cause, advice) = match is_command {
        true => ("BadCommand", "Correct the container's command, or use an image that has it for this processor."),
        false if has(&["PreStartContainer"]) => ("DevicePluginFailed", "Read the device plugin's own log."),
        false => ("StartFailed", DOCTOR),
    };
    of_host(message, around).unwrap_or_else(|| Reading::new(cause, advice).because(message))
}

/// Faults of a disk, which show in any step.
fn of_host(message: &str, around: &Surroundings) -> Option<Reading> {
    let words = message.to_lowercase();
    if words.contains("no space left on device") || words.contains("disk quota exceeded") {
        return Some(with_disks(Reading::new("DiskFull", FREE_SPACE).because(message), around));
    }
    let advice = "Look in `dmesg` for errors of the disk, then check the filesystem and mount it for writing.";
    words.contains("read-only file system").then(|| Reading::new("DiskReadOnly", advice).because(message))
}

fn with_disks(reading: Reading, around: &Surroundings) -> Reading {
    reading.because_of(around.disks.iter().min_by_key(|it| (!it.is_full(), it.available_bytes)).map(|it| it.describe()))
}

fn of_driver(message: &str, around: &Surroundings) -> Option<Reading> {
    if message.contains("the pool") && message.contains("is full") {
        return Some(
            Reading::new("StorageExhausted", "Ask for less, or delete a volume that is not needed.").because(message),
        );
    }
    let (before, _) = message.split_once(" is not registered")?;
    let name = before.rsplit(' ').next().unwrap_or_default();
    let socket =
        around.plugins.iter().find(|it| it.kind == "socket" && (it.name.contains(name) || it.detail.contains(name)));
    Some(match socket {
        Some(it) => Reading::new("DriverNotRegistered", "Restart the driver and its registrar, and read their logs.")
            .because(&format!("{before} is not registered"))
            .because(&format!("its socket {} is there, but: {}", it.name, it.detail)),
        None => {
            Reading::new("DriverNotRegistered", "Start the driver on this node. If it is a pod, ask why of that pod.")
                .because(message)
        }
    })
}

/// For a message that names one of the objects that the pod needs.
fn of_object(pod: &Pod, message: &str, around: &Surroundings) -> Option<Reading> {
    let keys = needs::keys(pod, around.objects);
    let key = keys.iter().find(|key| message.contains(&key.to_string()))?;
    // The other pods' objects do not come over the uplink.
    let outage = around.uplink.outage(around.now).filter(|_| !pod.is_static());
    let place = match pod.origin {
        Origin::Api => format!("in the cluster, for namespace {}", pod.metadata.namespace),
        Origin::Local => "with `holdfast apply -f FILE`".into(),
        Origin::File | Origin::Http => "beside the pod's manifest".into(),
    };
    Some(match around.objects.0.get(key) {
        Some(Entry::Absent | Entry::Found(_)) if matches!(key, Key::Attachment(_) | Key::Attached(_)) => Reading::new(
            "NotAttached",
            "Check the driver's attacher in the cluster, and that no other node has the volume.",
        )
        .because(message)
        .behind(outage.as_deref()),
        Some(Entry::Absent) => {
            let advice = format!("Create {key} {place}.");
            Reading::new("ObjectMissing", &advice).because(message).behind(outage.as_deref())
        }
        Some(Entry::Found(Object::Data(data))) => {
            let has: Vec<&str> = data.values.keys().map(String::as_str).take(20).collect();
            let has =
                if has.is_empty() { "it has no keys".into() } else { format!("its keys are: {}", has.join(", ")) };
            let advice = format!("Add the key to {key}, or correct its name in the pod's spec.");
            message
                .contains("key")
                .then(|| Reading::new("KeyMissing", &advice).because(message).because(&has))?
                .behind(outage.as_deref())
        }
        Some(Entry::Found(_)) => {
            let (cause, advice) = match key {
                Key::Claim(_) => {
                    ("ClaimNotBound", "Check that the claim's class has a provisioner, or make a volume for it.")
                }
                _ => ("ObjectUnfit", "Correct that object, or wait for its controller in the cluster."),
            };
            Reading::new(cause, advice).because(message).behind(outage.as_deref())
        }
        _ if outage.is_some() => Reading::new("UplinkDown", "Restore the uplink. The node keeps a copy from then on.")
            .because(&format!("the node has no copy of {key}"))
            .because_of(outage),
        None => Reading::new("Starting", WAIT).because(message),
        Some(Entry::Unknown(_)) => of_driver(message, around).unwrap_or_else(|| {
            Reading::new("ObjectUnreadable", &format!("Check {key} {place}, and that the node may read it."))
                .because(message)
        }),
    })
}

fn of_image(it: &Obstacle, around: &Surroundings) -> Reading {
    const IMPORT: &str = "load the image with `holdfast images import FILE`";
    // The pause between pulls is no cause.
    let message = it.message.find("Failed to pull").map_or(it.message.as_str(), |start| &it.message[start..]);
    let said = |cause, advice: &str| Reading::new(cause, advice).because(message);
    match it.reason.as_str() {
        "Pulling" => {
            said("Pulling", &format!("Wait, or on a slow link {IMPORT}.")).because_of(around.uplink.outage(around.now))
        }
        "InvalidImageName" => said("BadImageName", "Correct the image's name in the pod's spec."),
        "ErrImageNeverPull" => said("ImageAbsent", &format!("Correct its name, or {IMPORT}.")),
        "ImageInspectError" => said("StartFailed", DOCTOR),
        _ if image::is_refusal(message) => {
            said("ImageAbsent", &format!("Check the image's name, its tag and the pull secret, or {IMPORT}."))
        }
        _ => said("RegistryUnreachable", &format!("Restore the way to the registry, or {IMPORT}."))
            .because_of(around.uplink.outage(around.now)),
    }
}

fn of_devices(pod: &Pod, message: &str, around: &Surroundings) -> Reading {
    let requests = crate::device::requests(pod);
    let named = requests.iter().map(|it| &it.resource).filter(|it| message.contains(*it)).max_by_key(|it| it.len());
    let plugin = around.plugins.iter().find(|it| it.kind == "device" && Some(&it.name) == named);
    let is_short = message.contains("healthy");
    let (cause, advice) = match plugin.map(|it| it.actual.as_str()) {
        None => return Reading::new("AllocationFailed", "Stop a pod that holds what this one needs.").because(message),
        Some("Missing") => {
            ("DevicePluginMissing", "Start the plugin on this node. If it is a pod, ask why of that pod.")
        }
        Some("Ready") if is_short => ("DevicesTaken", "Stop a pod that holds one, or ask for fewer."),
        Some(_) if is_short => ("DeviceUnhealthy", "Check the device's cable and power, and read its plugin's log."),
        Some(_) => ("DevicePluginFailed", "Read the device plugin's own log."),
    };
    let detail = plugin.filter(|_| is_short).map(|it| format!("its plugin lists {}", it.detail));
    Reading::new(cause, advice).because(message).because_of(detail)
}

/// For what the node itself has decided, in its own words.
fn of_node(pod: &Pod, it: &Obstacle, around: &Surroundings) -> Reading {
    let has = |words: &[&str]| words.iter().any(|word| it.message.contains(word) || it.reason.starts_with(word));
    let (cause, advice) = match () {
        () if has(&["waiting for other pods to stop"]) => ("Starting", WAIT),
        () if has(&["waiting for the hold"]) => {
            ("Held", "Wait for the hold to end, or end it with `holdfast release`.")
        }
        () if has(&["NodePorts"]) => ("PortTaken", "Remove the pod that holds the port, or give this one another."),
        () if has(&["DiskPressure", "resource: ephemeral-storage", "resource: inodes"]) => ("DiskFull", FREE_SPACE),
        () if has(&["MemoryPressure", "resource: memory."]) => {
            ("NodeOutOfMemory", "Give the node's pods memory limits.")
        }
        () if has(&["PIDPressure", "resource: pids"]) => {
            ("NodeOutOfPids", "Stop the program that makes so many processes.")
        }
        () if has(&["OutOf", "enough resource"]) => ("DoesNotFit", "Lower the pod's requests, or remove another pod."),
        () if has(&["NodeAffinity", "TaintToleration", "PodOS"]) => {
            ("WrongNode", "Match the pod's selector and tolerations to the node's labels and taints.")
        }
        () if has(&["DeadlineExceeded"]) => {
            ("DeadlineExceeded", "Raise activeDeadlineSeconds, or make the work shorter.")
        }
        () if has(&["Preempt"]) => ("Preempted", "Make room on the node for both pods."),
        () if has(&["shutdown", "shutting down"]) => ("NodeShutdown", "Let the node finish its shutdown and boot."),
        () if has(&["Evicted", "exceed"]) => ("Evicted", "Raise the limit that is named, or have the pod use less."),
        () if it.topic == Topic::Pause => ("StoppedByNode", WAIT),
        () if it.topic == Topic::Admission => return of_devices(pod, &it.message, around),
        () => ("Rejected", "Change what is named in the pod's spec, or in the node's settings."),
    };
    let then = match (it.topic, pod.is_static()) {
        (Topic::Verdict, true) => " Then change its manifest, which makes a new pod.",
        (Topic::Verdict, false) => " Then delete the pod, so that a new one is made.",
        _ => "",
    };
    let message = if it.message.is_empty() { "the cluster has marked it as failed" } else { &it.message };
    let reading = Reading::new(cause, &format!("{advice}{then}")).because(message);
    if cause == "DiskFull" { with_disks(reading, around) } else { reading }
}
