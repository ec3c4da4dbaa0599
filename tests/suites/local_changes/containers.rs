//! `logs`, `exec` and `restart`.

use holdfast_tests::prelude::*;

use super::{assert_refused, done};
use crate::offline::STORE;

suite!(; holdfast_only:
    logs_takes_kubectls_options_and_keeps_escapes_off_a_terminal,
    exec_passes_input_output_a_terminal_and_the_exit_code_on_each_runtime,
    restart_replaces_containers_with_no_back_off_and_keeps_the_address,
);

/// Runs a script with a terminal of its own, to which the output of `keys` is typed.
fn on_terminal(node: &Node, keys: &str, script: &str) -> String {
    node.write("/run/session", format!("holdfast={}\n{script}", quote(node.cli_program())));
    node.sh(&format!(
        "rm -f /run/screen; shown() {{ until grep -qs \"$1\" /run/screen; do sleep 0.05; done; }}
         ({keys}; shown THE-END) | script -qec 'sh /run/session; echo THE-END' /dev/null >/run/screen; cat /run/screen"
    ))
}

fn logs_takes_kubectls_options_and_keeps_escapes_off_a_terminal(t: &Scope) {
    let node = t.boot(t.spec());
    let script = format!(r"printf 'one\ntwo\n\033[2Jthree\tcells\n'; {IDLE}");
    let containers =
        [container("main", &script, json!({})), container("side", &format!("echo beside; {IDLE}"), json!({}))];
    let pod = t.start(&node, pod("talker", "", json!({}), json!({"containers": containers})));
    node.set_uplink(false);
    let whole = "one\ntwo\n\x1b[2Jthree\tcells";
    until("the log", || done(&node, "logs talker") == whole && done(&node, "logs talker side") == "beside");
    assert_eq!(node.cli("logs talker").stderr, "Defaulted container \"main\" out of: main, side\n");
    assert_eq!(done(&node, "logs talker --tail 2 --since 1h --limit-bytes 3"), "two");
    assert_eq!(done(&node, "logs talker --since-time 2999-01-01T00:00:00Z"), "");
    assert!(done(&node, "logs talker -c side --timestamps").ends_with("Z beside"));
    let all = done(&node, "logs talker --all-containers --prefix --tail=-1");
    assert!(all.ends_with(&format!("cells\n[pod/{}/talker/side] beside", t.namespace())), "{all}");
    let screen = on_terminal(&node, ":", "$holdfast logs talker");
    assert!(screen.contains("\\u{1b}[2Jthree\tcells") && !screen.contains('\x1b'), "{screen:?}");
    assert!(on_terminal(&node, ":", "$holdfast logs talker --raw").contains("\x1b[2J"));
    assert_refused(&node, "logs talkr", 4, "did you mean");
    assert_refused(&node, "logs talker -c mian", 4, "it has main, side");
    assert_refused(&node, "logs talker -p", 1, "previous terminated container");
    assert_refused(&node, "logs talker --since-time noon", 1, "sinceTime");

    let mut follower = node.spawn("follower", &[&node.cli_program().to_string_lossy(), "logs", "-f", "talker"]);
    let followed = || std::fs::read_to_string(node.log_path("follower")).unwrap();
    until("the old lines", || followed().contains("three"));
    node.exec(&pod, "echo later >/proc/1/fd/1");
    until("the new line", || followed().ends_with("later\n"));
    done(&node, "restart talker -c main");
    assert_eq!(follower.wait(), Some(0));
    assert_eq!(done(&node, "logs talker -p --tail 1"), "later");
}

fn exec_passes_input_output_a_terminal_and_the_exit_code_on_each_runtime(t: &Scope) {
    for runtime in [Runtime::System, Runtime::V1_7, Runtime::V2] {
        let node = t.standalone(NodeSpec { runtime, ..t.spec() });
        node.add_manifest(&idle_pod("till"));
        node.set_uplink(false);
        node.start_agent();
        until("a first command", || node.cli("exec till -- true").code == Some(0));
        let both = node.cli(r#"exec till -- sh -c 'echo "$1"; echo bad >&2; exit 7' - 'a b&c=%41 $x'"#);
        assert_eq!((both.code, &*both.stdout, &*both.stderr), (Some(7), "a b&c=%41 $x\n", "bad\n"));
        node.sh("head -c 5000000 /dev/urandom >/run/noise");
        done(&node, "exec -i till -- cat </run/noise >/run/echo; cmp /run/noise /run/echo");
        assert_eq!(done(&node, "exec till -- cat </run/noise"), "");
        // This input never ends. A flood of it would make containerd wait for ever, once its pipes are full.
        node.sh("mkfifo /run/silence");
        assert_eq!(done(&node, "exec -i till -- echo early <>/run/silence"), "early");
        assert_refused(&node, "exec till -- absent", 1, "executable file not found");
        assert_refused(&node, "exec -it till -- tty", 1, "going on without a terminal");
        assert_refused(&node, "exec till true", 2, "-- <COMMAND>");

        let inside = r#"is() { until [ "$(stty size 2>&1)" = "$1" ]; do sleep 0.05; done; echo "is $1"; }
            is "30 100"; is "20 90"; trap "exit 9" INT; echo armed; sleep 1000"#;
        let script = format!(
            r#"stty rows 30 cols 100; before=$(stty -g)
               (until grep -q 'is 30' /run/screen; do sleep 0.05; done; stty rows 20 cols 90 </dev/tty) &
               $holdfast exec -it till -- sh -c '{inside}'; echo "code $?"; [ $before = $(stty -g) ] && echo restored"#
        );
        let screen = on_terminal(&node, r"shown armed; printf '\003'", &script);
        assert!(["is 20 90", "code 9", "restored"].iter().all(|it| screen.contains(it)), "{runtime:?}: {screen}");
    }
}

fn restart_replaces_containers_with_no_back_off_and_keeps_the_address(t: &Scope) {
    let node = t.boot(t.spec());
    let shared = json!({"volumeMounts": [{"name": "v", "mountPath": "/v"}]});
    let hooked = merge(
        shared.clone(),
        json!({"lifecycle": {"preStop": {"exec": {"command": ["sh", "-c", "echo stop >>/v/log"]}}}}),
    );
    let spec = json!({
        "restartPolicy": "OnFailure",
        "terminationGracePeriodSeconds": 30,
        "volumes": [{"name": "v", "emptyDir": {}}],
        "initContainers": [container("setup", "echo init >>/v/log", shared)],
        "containers": [container("main", IDLE, hooked), container("side", IDLE, json!({}))],
    });
    let till = t.start(&node, pod("till", "", json!({}), spec));
    t.start(&node, pod("once", IDLE, json!({}), json!({"restartPolicy": "Never"})));
    let crasher = t.assign(&node, pod("crasher", "exit 1", json!({}), json!({})));
    let attempts = |pod: &Value, name: &str| {
        node.containers(pod)
            .into_iter()
            .filter_map(|it| it.metadata)
            .filter(|it| it.name == name)
            .map(|it| it.attempt)
            .max()
    };
    t.await_that(&crasher, "backing off", |pod| waiting(pod, "reason") == "CrashLoopBackOff");
    let prices = t.create(config_map("prices", json!({})));
    t.start(&node, pod("bereft", IDLE, json!({"envFrom": [{"configMapRef": {"name": "prices"}}]}), json!({})));
    t.delete(&prices);
    until("the node to hear of it", || node.sh(&format!("cat {STORE}/objects/*.json")).contains(r#""prices"}},null]"#));
    node.set_uplink(false);
    assert_refused(&node, "restart bereft", 1, "could not start again");

    // A back-off would make the last of these take over two minutes.
    for _ in 0..5 {
        done(&node, "restart crasher");
        done(&node, "restart till -c main");
    }
    let address = node.pod_ip(&till);
    let sandbox = node.sandboxes(&till)[0].id.clone();
    assert_eq!([attempts(&till, "main"), attempts(&till, "side")], [Some(5), Some(0)]);
    assert_eq!(done(&node, "restart till"), format!("pod {}/till restarted: main, side", t.namespace()));
    assert_eq!(Vec::from_iter(node.sandboxes(&till).into_iter().map(|it| it.id)), std::slice::from_ref(&sandbox));
    done(&node, "restart till --sandbox");
    assert_eq!(node.exec(&till, "echo $(cat /v/log)"), format!("init{} init", " stop".repeat(7)));
    assert!(node.sandboxes(&till).iter().any(|it| it.id != sandbox) && node.pod_ip(&till) == address);
    assert_refused(&node, "restart once", 1, "restartPolicy Never");
    assert_refused(&node, "restart till -c setup", 1, "has done its work");
    node.set_uplink(true);
    t.await_that(&till, "reported", |pod| is_ready(pod) && main_status(pod)["restartCount"] == 7);
}
