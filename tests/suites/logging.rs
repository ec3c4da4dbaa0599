//! The agent's own log.

use holdfast_tests::node::{CONFIG_FILE, Process};
use holdfast_tests::prelude::*;
use nix::sys::signal::Signal;

suite!(; holdfast_only:
    a_line_for_the_journal_has_a_priority_and_no_time_and_cannot_be_forged,
    the_level_changes_with_no_restart,
    a_repeated_error_is_logged_once_and_then_counted,
    the_events_that_a_deleted_namespace_refuses_are_no_warning,
);

/// Starts the agent as systemd would, with `JOURNAL_STREAM` naming this file.
fn start(node: &Node, stream: &str, flags: &str) -> Process {
    let variable = format!("JOURNAL_STREAM=$(stat -L -c %d:%i {stream})");
    let program = quote(node.cli_program());
    node.spawn("agent", &["sh", "-c", &format!("exec env {variable} {program} agent --config {CONFIG_FILE} {flags}")])
}

fn a_line_for_the_journal_has_a_priority_and_no_time_and_cannot_be_forged(t: &Scope) {
    let node = t.standalone(t.spec());
    node.write(&format!("{MANIFESTS}/a\n<0>forged\r\x1b[2J.yaml"), "{");
    let long = json!({"hostPath": {"path": format!("/{}", "<0>".repeat(30_000)), "type": "Directory"}, "name": "long"});
    let main = json!({"volumeMounts": [{"name": "long", "mountPath": "/long"}]});
    node.add_manifest(&pod("long", IDLE, main, json!({"volumes": [long]})));
    let mut agent = start(&node, "/proc/$$/fd/2", "");
    until("both lines", || ["forged", "<0><0>"].iter().all(|it| !node.logged(it).is_empty()));
    assert_eq!(agent.stop(Signal::SIGTERM), Some(0));
    assert_eq!(start(&node, "/proc/$$/fd/2", "--max-pods=many").wait(), Some(1));
    let log = node.agent_log();
    let is_sound =
        |it: &str| ["<3>", "<4>", "<6>"].contains(&&it[..3]) && it.len() < 48 << 10 && !it.contains(char::is_control);
    assert!(log.lines().all(is_sound), "{log}");
    assert!(node.logged(r"a\n<0>forged\r\u{1b}[2J.yaml")[0].starts_with("<4>"));
    assert_eq!(node.logged("pods keep running"), ["<6>stopping; pods keep running"]);
    assert!(node.logged("max-pods")[0].starts_with("<3>--max-pods"), "{log}");

    // The variable is inherited by programs whose output goes elsewhere.
    let _agent = start(&node, "/dev/null", "");
    let line = find("the second start", || node.logged("Starting holdfast").into_iter().nth(1));
    assert!(line.starts_with("20") && line.contains("Z  INFO node "), "{line}");
}

fn the_level_changes_with_no_restart(t: &Scope) {
    let node = t.standalone(t.spec());
    assert_eq!(node.cli("log-level").code, Some(3));
    node.start_agent();
    until("the agent", || node.cli("log-level").stdout == "info\n");
    let is_refusal_logged = || {
        until("a refusal", || node.run("curl -sk https://127.0.0.1:10250/pods").stdout.contains("Unauthorized"));
        !node.logged("DEBUG refused a caller").is_empty()
    };
    assert!(!is_refusal_logged());
    assert_eq!(node.cli_json("log-level debug"), json!({"level": "debug"}));
    assert!(is_refusal_logged());
    assert_eq!((node.cli("log-level loud").code, node.cli("log-level warn").stdout), (Some(2), "warn\n".into()));
    node.await_running(&node.add_manifest(&idle_pod("quiet")));
    node.write(&format!("{MANIFESTS}/broken.yaml"), "{");
    until("a warning", || !node.logged("broken.yaml").is_empty());
    assert_eq!((node.logged("pod default/quiet").len(), node.logged("Starting holdfast").len()), (0, 1));
}

fn a_repeated_error_is_logged_once_and_then_counted(t: &Scope) {
    let node = t.standalone(t.spec());
    let probe = json!({"exec": {"command": ["sh", "-c", "echo >>/shop/tries; echo jammed; exit 1"]}, "periodSeconds": 1, "timeoutSeconds": 60});
    let main = json!({"readinessProbe": probe, "volumeMounts": [{"name": "shop", "mountPath": "/shop"}]});
    let volume = json!({"name": "shop", "hostPath": {"path": "/var/shop", "type": "DirectoryOrCreate"}});
    node.add_manifest(&pod("till", IDLE, main, json!({"volumes": [volume]})));
    node.start_agent();
    until("a count", || !node.logged("WARN repeated").is_empty());
    let tries = || u32::try_from(node.read("/var/shop/tries").len()).unwrap();
    let before = tries();
    until("further failures", || tries() > before + 2);
    assert_eq!(node.with_agent(|agent| agent.stop(Signal::SIGTERM)), Some(0));
    let lines = node.logged("jammed");
    let count = |line: &String| line.split_once("repeated ")?.1.split(' ').next()?.parse::<u32>().ok();
    assert_eq!(lines.iter().filter(|it| count(it).is_none()).count(), 1, "{lines:?}");
    // One count came by the timer, and the last as the agent stopped.
    assert!(lines.len() >= 3 && count(lines.last().unwrap()).is_some(), "{lines:?}");
    assert!((before / 2..tries()).contains(&lines.iter().filter_map(count).sum()), "{before} {lines:?}");
}

fn the_events_that_a_deleted_namespace_refuses_are_no_warning(t: &Scope) {
    let node = t.boot(t.spec());
    let doomed = format!("{}-doomed", t.namespace());
    t.cluster().add_namespace(&doomed);
    let place = json!({"metadata": {"namespace": doomed}, "spec": {"nodeName": node.name}});
    t.await_ready(&t.api().create(&merge(idle_pod("last"), place)));
    t.api().delete(&format!("/api/v1/namespaces/{doomed}"));
    until("the pod's stop", || !node.logged("Killing").is_empty());
    // Events are sent in order.
    t.await_event(&t.start(&node, idle_pod("later")), "Started");
    assert_eq!(node.logged("cannot record an event"), [""; 0]);
}
