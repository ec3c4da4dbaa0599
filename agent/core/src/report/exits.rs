//! Why a container's run ended.

use super::why::{Reading, Surroundings};
use super::words::clip;
use super::worklog::{End, Worklog};
use crate::blocker::{Blocker, Symptom};
use crate::model::Pod;
use crate::pod::probe::{Failure, Kind};

pub(super) fn read(pod: &Pod, end: &End, worklog: &Worklog, around: &Surroundings) -> Reading {
    let logs = format!("holdfast logs {} -c {}", pod.title(), end.container);
    let logs = if end.is_followed { format!("`{logs} --previous`") } else { format!("`{logs}`") };
    let told = |cause, what: &str, kind| {
        let output = worklog.output(end.id.as_str(), kind).map(String::from);
        let advice =
            format!("Read what the program said with {logs}. If it is only slow, give it more time in the spec.");
        Reading::new(cause, &advice).because(what).because_of(output)
    };
    let planned = |cause, what| Reading::new(cause, "Nothing: it starts again by itself.").because(what);
    match end.failure {
        Some(Failure::LivenessProbe) => told("LivenessProbe", "it failed its liveness probe", Some(Kind::Liveness)),
        Some(Failure::StartupProbe) => told("StartupProbe", "it failed its startup probe", Some(Kind::Startup)),
        Some(Failure::PostStartHook) => told("PostStartHook", "its postStart hook failed", None),
        Some(Failure::Outdated) => planned("SpecChanged", "its image was changed"),
        Some(Failure::Resize) => planned("SpecChanged", "a change of its resources needed a restart"),
        Some(Failure::Interrupted) => planned("StoppedByNode", "the node stopped it, for a shutdown or a shortage"),
        Some(Failure::Requested) => planned("Requested", "`holdfast restart` asked for it"),
        None if end.with_sandbox => planned("SandboxLost", "its sandbox ended, as in a reboot or a power cut"),
        None => by_itself(pod, end, &logs, around),
    }
}

fn by_itself(pod: &Pod, end: &End, logs: &str, around: &Surroundings) -> Reading {
    let exit = end.exit.clone().unwrap_or_default();
    let container = pod.container(&end.container);
    let message = Some(clip(&exit.message)).filter(|it| !it.is_empty());
    let signal = match exit.code {
        132 => " (SIGILL: the program may be for another processor)",
        134 => " (SIGABRT)",
        137 => " (SIGKILL)",
        139 => " (SIGSEGV)",
        143 => " (SIGTERM)",
        _ => "",
    };
    let exited = format!("it exited with code {}{signal}", exit.code);
    let ports = container.iter().flat_map(|it| &it.ports).map(|it| it.container_port);
    let taken = ports.filter(|_| pod.spec.host_network && !end.is_followed).find(|it| around.listening.contains(it));
    match (exit.reason.as_str(), taken) {
        ("OOMKilled", _) => {
            let limit = container.map(|it| pod.limit_of(it, "memory")).filter(|it| it.value() > 0);
            let (why, advice) = match limit {
                Some(limit) => {
                    (format!("its memory limit is {limit}"), "Raise the limit, or have the program use less.")
                }
                None => ("it has no memory limit, so the node ran short".into(), "Give the node's pods memory limits."),
            };
            Reading::new("OutOfMemory", advice).because("the kernel killed it for lack of memory").because(&why)
        }
        ("StartError", _) => {
            let blocker = Blocker::Failed(Symptom::of_start(&exit.message), exit.message.clone());
            super::causes::of_start(pod, &blocker, around).after("it could not be started")
        }
        ("ContainerStatusUnknown" | "Unknown", _) => Reading::new("SandboxLost", "Nothing, unless it happens again.")
            .because("the runtime lost it, as in a reboot or a power cut"),
        (_, Some(port)) if exit.code != 0 => {
            let advice =
                format!("`ss -ltnp 'sport = :{port}'` names the holder. Stop it, or give the pod another port.");
            let why = format!("it declares port {port} on the host's network, where another process listens");
            Reading::new("PortTaken", &advice).because(&exited).because_of(message).because(&why)
        }
        _ if exit.code == 0 => {
            let advice = format!("Keep the program in the foreground, or use the policy OnFailure. See {logs}.");
            Reading::new("Exited", &advice).because(&format!("{exited}, and its restart policy is Always"))
        }
        _ => Reading::new("Crashed", &format!("Read what the program said with {logs}."))
            .because(&exited)
            .because_of(message.map(|it| format!("its last words: {it}"))),
    }
}
