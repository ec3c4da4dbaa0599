//! What reaches the terminal.

use holdfast_tests::doubles::{CsiDriver, DevicePlugin, Offer, Registrar, Script, Staging};
use holdfast_tests::prelude::*;

use super::{await_report, mounting, probe, with, wrap_plugin};

suite!(; holdfast_only:
    text_from_pods_and_plugins_puts_no_escape_sequence_on_the_terminal,
    a_watch_redraws_a_screen_and_writes_plain_pages_to_a_dumb_terminal,
);

/// A title, a cleared screen by its C1 control, a return, DEL, and an override and an isolate of direction.
const HOSTILE: &str = "MARK\x1b]0;owned\x07\u{9b}2J\r\x7f\u{202e}\u{2066}END";

fn is_active(it: char) -> bool {
    it != '\n' && (it.is_control() || HOSTILE.contains(it) && !it.is_ascii())
}

fn text_from_pods_and_plugins_puts_no_escape_sequence_on_the_terminal(t: &Scope) {
    let node = t.standalone(t.spec());
    let error = json!({"code": 100, "msg": HOSTILE});
    wrap_plugin(&node, &format!("network*) printf %s '{error}'; exit 1;;"));
    let init = r#"{"status":"Success","capabilities":{"attach":false}}"#;
    let failure = json!({"status": "Failure", "message": HOSTILE});
    let flex = format!("#!/bin/sh\ncase $1 in init) echo '{init}';; *) printf %s '{failure}'; exit 1;; esac");
    node.write("/var/flex/example~loud/loud", flex);
    node.configure(|spec| spec.flags.push("--volume-plugin-dir=/var/flex".into()));
    node.write(&format!("{MANIFESTS}/{HOSTILE}.yaml"), "kind: Toaster");
    let octal: String = HOSTILE.bytes().map(|it| format!("\\{it:03o}")).collect();
    let say = format!("printf '{octal}'");
    for pod in [
        idle_pod("network"),
        mounting("volume", json!({"flexVolume": {"driver": "example/loud"}})),
        with("probe", json!({"readinessProbe": probe(&format!("{say}; false"))})),
        pod("crash", &format!("{say} >/dev/termination-log; false"), json!({}), json!({"restartPolicy": "Never"})),
        with("device", json!({"resources": {"limits": {"example.com/scale": 1}}})),
    ] {
        node.add_manifest(&pod);
    }
    node.start_agent();
    await_report(&node, "status", |it| it["agent"]["problem"].is_null());
    let scale = DevicePlugin::start(&node, "example.com/scale", Offer::of(&[HOSTILE]));
    scale.set_healthy(HOSTILE, false);
    scale.register("v1beta1").unwrap();
    let info = CsiDriver::start(&node, "disk.example", Staging::Stages).info();
    let _registrar = Registrar::start(&node, &format!("{HOSTILE}.sock"), info, Script::default());

    // `script` gives the command a terminal, which turns each line feed into a return and a line feed.
    let on_terminal = |variables: &str, arguments: &str| {
        let command = format!("TERM=xterm {variables} {} {arguments}", quote(node.cli_program()));
        node.run(&format!("script --quiet --command {} /dev/null", quote(command))).stdout.replace("\r\n", "\n")
    };
    let whys = ["why network", "why volume", "why probe", "why crash", "why device"];
    for report in ["status", "volumes", "plugins", "events"].into_iter().chain(whys) {
        // Scripts get the text as it was.
        await_report(&node, report, |it| it.to_string().contains("\u{202e}\u{2066}END"));
        for arguments in [report.to_owned(), format!("{report} -o json")] {
            for shown in [node.cli(&arguments).stdout, on_terminal("NO_COLOR=1", &arguments)] {
                assert!(shown.contains("MARK") && !shown.contains(is_active), "{arguments}: {shown:?}");
            }
        }
        let coloured = on_terminal("NO_COLOR=", report);
        let plain = ["0", "1", "31", "32", "33"]
            .iter()
            .fold(coloured.clone(), |text, it| text.replace(&format!("\x1b[{it}m"), ""));
        assert!(plain != coloured && !plain.contains(is_active), "{report}: {coloured:?}");
    }
    let missed = node.cli("why printer").stderr;
    assert!(missed.contains("MARK") && !missed.contains(is_active), "{missed:?}");
}

fn a_watch_redraws_a_screen_and_writes_plain_pages_to_a_dumb_terminal(t: &Scope) {
    const CLEAR: &str = "\x1b[H\x1b[2J";
    let node = t.standalone(NodeSpec::default());
    let watch = |kind: &str| {
        let command = format!("TERM={kind} exec {} status --watch", quote(node.cli_program()));
        node.spawn(kind, &["script", "--quiet", "--flush", "--command", &command, "/dev/null"])
    };
    let _watches = ["xterm", "dumb"].map(watch);
    let shown = |kind| std::fs::read_to_string(node.log_path(kind)).unwrap();
    until("three pages", || shown("xterm").split(CLEAR).filter(|page| page.contains("runtime")).count() >= 3);
    until("a plain page", || shown("dumb").contains("runtime"));
    assert!(!shown("dumb").contains('\x1b'), "{:?}", shown("dumb"));
}
