//! Callers of the local API and of DNS, while the agent restarts.

use holdfast_tests::node::Process;

use super::*;

suite!(; holdfast_only: no_query_is_dropped_across_restarts_with_an_uplink_or_without, what_is_asked_after_a_crash_is_answered, pods_go_directly_while_the_agent_cannot_start);

/// Each asks once, and prints a line that ends in `ok` for the right answer.
fn questions(t: &Scope) -> [String; 4] {
    let name = "kubernetes.default.svc.cluster.local";
    let dig =
        |transport| format!("dig @169.254.53.53 {transport} +tries=1 +time=60 +short {name} | sed s/^10.203.0.1$/ok/");
    let url = format!("{SERVICE}{}", path(t, "configmaps/prices"));
    let curl = |version| {
        format!(
            "curl -sS {version} --max-time 60 --cacert $bundle --oauth2-bearer $token -o /dev/null -w '%{{http_code}}\\n' {url} | sed s/^200$/ok/"
        )
    };
    [dig("+notcp"), dig("+tcp"), curl("--http1.1"), curl("--http2")]
}

fn open(t: &Scope) -> (Arc<Node>, Value) {
    let node = t.prepare(t.spec().own(json!({"localApi": {"enabled": true}, "dns": {"enabled": true}})));
    t.grant(&node, "dns");
    node.start_agent();
    t.await_node(&node, "Ready", is_ready);
    account(t, "reader", &["get"], &["configmaps"]);
    t.create(config_map("prices", json!({})));
    let pod = t.start(&node, pod_of("till", "reader"));
    for question in questions(t) {
        until(&question, || Inside::of(&node, &pod).run(&question).stdout == "ok\n");
    }
    (node, pod)
}

fn no_query_is_dropped_across_restarts_with_an_uplink_or_without(t: &Scope) {
    let (node, pod) = open(t);
    let inside = Inside::of(&node, &pod);
    let mut callers = Vec::from_iter(questions(t).iter().enumerate().map(|(number, question)| {
        let script = format!("until [ -e /run/enough ]; do {question}; done >/run/answers-{number} 2>&1");
        node.spawn("caller", &["sh", "-c", &inside.script(&script)])
    }));
    let answers = || [0, 1, 2, 3].map(|it| node.read(&format!("/run/answers-{it}")));
    let await_more = || {
        let before = answers().map(|it| it.lines().count());
        until("more answers", || answers().iter().zip(before).all(|(all, before)| all.lines().count() > before + 2));
    };
    for round in 0..6 {
        if round == 3 {
            inside.go_offline();
        }
        await_more();
        stop_agent(&node);
        node.start_agent();
    }
    await_more();
    node.write("/run/enough", "");
    until("the callers to end", || callers.iter_mut().all(|it| !it.is_running()));
    assert_eq!(Vec::from_iter(answers().concat().lines().filter(|it| *it != "ok")), [""; 0]);
    assert_eq!(node.sh("pgrep --count holdfast-keeper"), "1");
}

fn what_is_asked_after_a_crash_is_answered(t: &Scope) {
    let (node, pod) = open(t);
    let inside = Inside::of(&node, &pod);
    let all = questions(t).map(|it| format!("{it} &")).join("\n");
    let script = inside.script(&format!("({all}\nwait) >/run/answers 2>&1"));
    node.kill_agent();
    let mut caller = node.spawn("caller", &["sh", "-c", &script]);
    // Each has a queue that is not empty.
    until("the questions to wait", || node.sh("ss -Hlntu '( src 169.254.0.0/16 )' | awk '$3 > 0' | wc -l") == "3");
    node.start_agent();
    until("the answers", || !caller.is_running());
    assert_eq!(node.read("/run/answers"), "ok\n".repeat(4));
}

fn pods_go_directly_while_the_agent_cannot_start(t: &Scope) {
    let (node, pod) = open(t);
    let inside = Inside::of(&node, &pod);
    stop_agent(&node);
    node.write("/run/credentials/holdfast-store-key", "short");
    node.configure(|spec| spec.env.push(("CREDENTIALS_DIRECTORY".into(), "/run/credentials".into())));
    // As systemd would, sooner than the keeper's time is up.
    until("the rules to go", || {
        node.start_agent();
        until("the start to fail", || !node.with_agent(Process::is_running));
        !node.sh("nft list tables").contains("holdfast-api")
    });
    assert!(inside.is_direct(CONTROL_PLANE));
    node.configure(|spec| spec.env.clear());
    node.start_agent();
    until("the pod to be steered again", || inside.is_steered(SERVICE));
}
