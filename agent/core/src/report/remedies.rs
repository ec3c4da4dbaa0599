//! The cause and the remedy of each blocker. The matches here have no catch-all, so a new blocker must be given both.

use super::why::{Reading, Surroundings};
use crate::blocker::{Blocker, Flaw, Ground, Resource, Shortfall, Symptom};
use crate::model::{Entry, Key, Object, Origin, Pod};
use crate::volume::custody;

pub(super) const DOCTOR: &str =
    "`holdfast doctor` checks the host, and `journalctl -u containerd` has the runtime's side.";
pub(super) const WAIT: &str = "Wait a moment, and ask again.";
pub(super) const IMPORT: &str = "load the image with `holdfast images import FILE`";
pub(super) const CHANGE: &str = "Change what is named in the pod's spec, or in the node's settings.";

/// `None` for a blocker that says no more than that its step has failed.
pub(super) fn of(pod: &Pod, blocker: &Blocker, around: &Surroundings) -> Option<Reading> {
    of_cause(pod, blocker, &blocker.to_string(), around)
}

/// `message` is that of the whole blocker, of which `cause` is a part.
fn of_cause(pod: &Pod, cause: &Blocker, message: &str, around: &Surroundings) -> Option<Reading> {
    let said = |cause, advice: &str| Reading::new(cause, advice).because(message);
    let outage = around.uplink.outage(around.now);
    Some(match cause {
        Blocker::UnderWay | Blocker::Spec(_) => return None,
        Blocker::Within(_, cause) => return of_cause(pod, cause, message, around),
        Blocker::Failed(symptom, _) => return of_symptom(*symptom, message, around),
        Blocker::Object(key, flaw) => of_object(pod, key, flaw, message, around),
        Blocker::Node(ruling) => of_ground(&ruling.ground, message, around),
        Blocker::Device(resource, shortfall) => of_device(resource, shortfall, message, around),
        Blocker::OthersLeaving(_) | Blocker::ClaimsUnprepared => said("Starting", WAIT),
        Blocker::VolumeNotAnnounced | Blocker::ClaimNotMade(_) => said("Starting", WAIT).behind(outage.as_deref()),
        Blocker::Held(_) => said("Held", "Wait for the hold to end, or end it with `holdfast release`."),
        Blocker::VolumeMayHaveMoved => {
            said("VolumeMayHaveMoved", &format!("Restore the uplink. {}", custody::advice())).because_of(outage)
        }
        Blocker::VolumeHasOtherLabel => {
            said("VolumeInUse", "Give the pods that share it one SELinux level, or `seLinuxChangePolicy: Recursive`.")
        }
        Blocker::VolumeInUse => said("VolumeInUse", "`holdfast volumes` shows which pod has it."),
        Blocker::AttachLimit { .. } | Blocker::NeedsAttacher => {
            said("NotAttached", "Check the driver's controller, and its limit for a node.")
        }
        Blocker::DriverNotRegistered { driver, .. } => of_unregistered(driver, message, around),
    })
}

fn of_symptom(symptom: Symptom, message: &str, around: &Surroundings) -> Option<Reading> {
    let said = |cause, advice: &str| Reading::new(cause, advice).because(message);
    Some(match symptom {
        Symptom::Unknown => return None,
        Symptom::DiskFull => disk_full(message, around),
        Symptom::DiskReadOnly => said(
            "DiskReadOnly",
            "Look in `dmesg` for errors of the disk, then check the filesystem and mount it for writing.",
        ),
        Symptom::StorageExhausted => said("StorageExhausted", "Ask for less, or delete a volume that is not needed."),
        Symptom::NoAddresses => {
            said("AddressesExhausted", "Remove a pod that is not needed, or give the node a larger pod range.")
        }
        Symptom::NoSandboxImage => {
            said("ImageAbsent", "Load the runtime's sandbox image with `holdfast images import FILE`.")
        }
        Symptom::NetworkPlugin => {
            said("NetworkPluginFailed", "Mend the plugin that is named, or its list. `holdfast doctor` checks both.")
        }
        Symptom::BadCommand => {
            said("BadCommand", "Correct the container's command, or use an image that has it for this processor.")
        }
        Symptom::RegistryRefusal => {
            said("ImageAbsent", &format!("Check the image's name, its tag and the pull secret, or {IMPORT}."))
        }
    })
}

fn disk_full(message: &str, around: &Surroundings) -> Reading {
    let advice = "Free some space: look for large files with `du -xh --max-depth=2 /var | sort -h`.";
    let fullest = around.disks.iter().min_by_key(|it| (!it.is_full(), it.available_bytes));
    Reading::new("DiskFull", advice).because(message).because_of(fullest.map(|it| it.describe()))
}

fn of_unregistered(driver: &str, message: &str, around: &Surroundings) -> Reading {
    // A socket that was never asked its name is known only by its path.
    let mut sockets = around.plugins.iter().filter(|it| it.kind == "socket");
    match sockets.find(|it| it.name.contains(driver) || it.detail.contains(driver)) {
        Some(it) => Reading::new("DriverNotRegistered", "Restart the driver and its registrar, and read their logs.")
            .because(&format!("driver {driver} is not registered"))
            .because(&format!("its socket {} is there, but: {}", it.name, it.detail)),
        None => {
            Reading::new("DriverNotRegistered", "Start the driver on this node. If it is a pod, ask why of that pod.")
                .because(message)
        }
    }
}

fn of_object(pod: &Pod, key: &Key, flaw: &Flaw, message: &str, around: &Surroundings) -> Reading {
    let comes_over_uplink = !pod.is_static() && !matches!(key, Key::FlexDriver(_));
    let outage = around.uplink.outage(around.now).filter(|_| comes_over_uplink);
    let said = |cause, advice: &str| Reading::new(cause, advice).because(message);
    let place = match pod.origin {
        Origin::Api => format!("in the cluster, for namespace {}", pod.metadata.namespace),
        Origin::Local => "with `holdfast apply -f FILE`".into(),
        Origin::File | Origin::Http => "beside the pod's manifest".into(),
    };
    let unreadable = || said("ObjectUnreadable", &format!("Check {key} {place}, and that the node may read it."));
    let entry = around.objects.0.get(key);
    let has_copy = matches!(entry, Some(Entry::Absent | Entry::Found(_)));
    let reading = match flaw {
        Flaw::Unheard | Flaw::Unreadable(_) | Flaw::NotAttached(_) if !has_copy && outage.is_some() => {
            return Reading::new("UplinkDown", "Restore the uplink. The node keeps a copy from then on.")
                .because(&format!("the node has no copy of {key}"))
                .because_of(outage);
        }
        Flaw::Unheard => said("Starting", WAIT),
        Flaw::Unreadable(cause) => of_cause(pod, cause, message, around).unwrap_or_else(unreadable),
        Flaw::NotAttached(_) if entry.is_none() => said("Starting", WAIT),
        Flaw::NotAttached(_) if !has_copy => unreadable(),
        Flaw::NotAttached(_) | Flaw::AttachFailed(_) | Flaw::AttachLimit(_) => {
            said("NotAttached", "Check the driver's attacher in the cluster, and that no other node has the volume.")
        }
        Flaw::Missing | Flaw::NotMade => said("ObjectMissing", &format!("Create {key} {place}.")),
        Flaw::NoKeyForFile(_) | Flaw::NoKeyForVariable(_) => {
            said("KeyMissing", &format!("Add the key to {key}, or correct its name in the pod's spec."))
                .because(&keys_of(entry))
        }
        Flaw::Unfit(_) if matches!(key, Key::Claim(_)) => {
            said("ClaimNotBound", "Check that the claim's class has a provisioner, or make a volume for it.")
        }
        Flaw::Unfit(_) | Flaw::Invalid(_) | Flaw::WrongNode | Flaw::Damaged => {
            said("ObjectUnfit", "Correct that object, or wait for its controller in the cluster.")
        }
    };
    reading.behind(outage.as_deref())
}

fn keys_of(entry: Option<&Entry>) -> String {
    let Some(Entry::Found(Object::Data(data))) = entry else { return String::new() };
    let keys: Vec<&str> = data.values.keys().map(String::as_str).take(20).collect();
    if keys.is_empty() { "it has no keys".into() } else { format!("its keys are: {}", keys.join(", ")) }
}

fn of_device(resource: &str, shortfall: &Shortfall, message: &str, around: &Surroundings) -> Reading {
    let said = |cause, advice| Reading::new(cause, advice).because(message);
    let plugin = around.plugins.iter().find(|it| it.kind == "device" && it.name == resource);
    let listed = plugin.map(|it| format!("its plugin lists {}", it.detail));
    match shortfall {
        Shortfall::Unknown | Shortfall::PluginAway => {
            said("DevicePluginMissing", "Start the plugin on this node. If it is a pod, ask why of that pod.")
        }
        Shortfall::TooFew { .. } if plugin.is_some_and(|it| it.actual == "Ready") => {
            said("DevicesTaken", "Stop a pod that holds one, or ask for fewer.").because_of(listed)
        }
        Shortfall::TooFew { .. } | Shortfall::Unhealthy { .. } => {
            said("DeviceUnhealthy", "Check the device's cable and power, and read its plugin's log.").because_of(listed)
        }
        Shortfall::PluginFailed(_) => said("DevicePluginFailed", "Read the device plugin's own log."),
        Shortfall::CountChanged { .. } => said("AllocationFailed", CHANGE),
    }
}

fn of_ground(ground: &Ground, message: &str, around: &Surroundings) -> Reading {
    let (cause, advice) = match ground {
        Ground::UnderPressure(short) | Ground::NodeIsLow(short) => match short {
            Resource::Disk | Resource::Inodes => return disk_full(message, around),
            Resource::Memory => ("NodeOutOfMemory", "Give the node's pods memory limits."),
            Resource::Pids => ("NodeOutOfPids", "Stop the program that makes so many processes."),
        },
        Ground::PortTaken => ("PortTaken", "Remove the pod that holds the port, or give this one another."),
        Ground::OutOf(_) => ("DoesNotFit", "Lower the pod's requests, or remove another pod."),
        Ground::NodeAffinity | Ground::Taint | Ground::WrongOs => {
            ("WrongNode", "Match the pod's selector and tolerations to the node's labels and taints.")
        }
        Ground::Deadline => ("DeadlineExceeded", "Raise activeDeadlineSeconds, or make the work shorter."),
        Ground::Preemption => ("Preempted", "Make room on the node for both pods."),
        Ground::Shutdown | Ground::ShuttingDown => ("NodeShutdown", "Let the node finish its shutdown and boot."),
        Ground::PastOwnLimit => ("Evicted", "Raise the limit that is named, or have the pod use less."),
        Ground::Restart => ("StoppedByNode", WAIT),
        Ground::Other(_) => ("Rejected", CHANGE),
    };
    Reading::new(cause, advice).because(message)
}
