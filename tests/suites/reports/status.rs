//! `status`, the lists, and `why` of a pod that runs.

use holdfast_tests::prelude::*;

use super::{await_report, await_well, mounting, probe, with};

suite!(; holdfast_only:
    status_follows_an_outage_and_says_what_it_can_with_no_agent,
    a_running_pod_shows_its_last_start_and_why_it_last_restarted,
    only_root_reaches_the_agent_and_a_wrong_name_gets_suggestions,
);

fn check<'a>(status: &'a Value, name: &str) -> (&'a str, &'a str) {
    let check = item(&status["checks"], "name", name);
    (text(&check["health"]), text(&check["summary"]))
}

fn status_follows_an_outage_and_says_what_it_can_with_no_agent(t: &Scope) {
    let node = t.boot(t.spec());
    let till = t.start(&node, idle_pod("till"));
    node.write("/etc/drawer.yaml", idle_pod("drawer").to_string());
    node.cli("apply -f /etc/drawer.yaml").checked("apply");
    node.await_running(&node.add_manifest(&idle_pod("static")));
    let status = await_report(&node, "status", |it| {
        let is_well = |it: &Value| it["health"] == "ok" || it["name"] == "outage";
        check(it, "pods").1 == "3 of 3 ready" && items(&it["checks"]).iter().all(is_well)
    });
    // A node that is only dropped in for a kubelet is told what it lacks.
    assert!(check(&status, "outage").1.contains("(eviction, services, names)"), "{status}");
    let end = node.sh(
        "grep -A99 -m1 BEGIN.CERT /var/lib/kubelet/pki/kubelet.crt | openssl x509 -noout -enddate -dateopt iso_8601",
    );
    assert_eq!(
        item(&status["certificates"], "purpose", "server")["notAfter"],
        end["notAfter=".len()..].replace(' ', "T")
    );
    assert_eq!(item(&status["certificates"], "purpose", "client").get("problem"), Some(&Value::Null));
    assert_eq!(status["disks"][0]["capacityBytes"].to_string(), node.sh("df -B1 --output=size /var | tail -n 1"));
    node.cli("hold 1h --reason moving").checked("hold");
    assert!(check(&node.cli_json("status"), "hold").1.contains("moving"));
    assert_eq!((node.cli("status").code, node.cli("release").code), (Some(0), Some(0)));

    let _watch = node.spawn("watch", &[&node.cli_program().to_string_lossy(), "status", "--watch"]);
    let watched = || std::fs::read_to_string(node.log_path("watch")).unwrap();
    until("the first page", || watched().contains("3 of 3 ready"));
    t.assign(&node, mounting("scale", json!({"configMap": {"name": "prices"}})));
    until("the watch to name the pod", || watched().contains("ObjectMissing"));
    let shown = node.cli("status");
    assert!(
        shown.code == Some(1) && shown.stdout.contains(&format!("holdfast why {}/scale", t.namespace())),
        "{shown:?}"
    );

    node.set_uplink(false);
    node.kill_agent();
    node.write("/var/lib/kubelet/holdfast/store/v1/pods/torn.json", "{");
    let files = || node.sh("find /var/lib/kubelet/holdfast -printf '%p %T@\\n'");
    let before = files();
    let status = node.cli_json("status");
    assert_eq!((node.cli("status").code, node.cli("pods").code, files()), (Some(3), Some(3), before));
    assert!(
        check(&status, "agent").1.contains("not running") && check(&status, "runtime").1.contains('.'),
        "{status:#}"
    );
    assert_eq!([check(&status, "runtime").0, check(&status, "certificates").0, check(&status, "disk").0], ["ok"; 3]);
    assert_eq!(check(&status, "pods").1, format!("3 of 4 have running containers; not {}/scale", t.namespace()));
    assert!(status["uplink"]["lastSync"].is_string() && status["node"] == *node.name, "{status:#}");
    until("the watch to go on", || watched().contains("the agent is not running"));
    let frozen = node.freeze_runtime();
    let status = node.cli_json("status");
    assert_eq!((check(&status, "runtime").0, check(&status, "pods")), ("failing", ("unknown", "4 on record")));
    drop(frozen);

    node.start_agent();
    let status = await_report(&node, "status", |it| it["uplink"]["state"] == "Down");
    assert!(check(&status, "uplink").0 == "warning" && check(&status, "uplink").1.contains("or later"), "{status:#}");
    await_report(&node, "why scale", |it| text(&it["findings"][0]["because"][1]).contains("uplink has been down"));
    node.kill(&node.await_running(&till));
    await_report(&node, "events till", |it| item(&it["items"], "reason", "Started")["container"] == "main");
    ["status", "why scale", "events"].iter().for_each(|it| node.note(&node.cli(it).stdout));
    node.set_uplink(true);
    let status = await_report(&node, "status", |it| check(it, "uplink").0 == "ok");
    assert_eq!(status["uplink"]["lastSyncIsStored"], false);
}

fn a_running_pod_shows_its_last_start_and_why_it_last_restarted(t: &Scope) {
    let node = t.standalone(t.spec());
    node.start_agent();
    let till = with("till", json!({"livenessProbe": probe("! cat /jam")}));
    let till =
        node.add_manifest(&merge(till, json!({"spec": {"initContainers": [container("prepare", "true", json!({}))]}})));
    let steps = |why: &Value| {
        let all = items(&why["timeline"]).iter().map(|it| text(&it["what"]).to_owned());
        Vec::from_iter(all.filter(|it| !it.starts_with("waited")))
    };
    let why = await_well(&node, "till");
    let [init, main] = ["container \"prepare\" started", "container \"main\" started"];
    let sandbox = format!("sandbox ready at {}", node.pod_ip(&till).unwrap());
    let first =
        ["the node took the pod up", "admitted, with volumes and devices in place", &sandbox, init, main, "ready"];
    assert_eq!((steps(&why), &why["lastRestart"]), (first.map(String::from).to_vec(), &Value::Null));
    node.note(&node.cli("why till").stdout);

    let await_restart = |count: u32| {
        await_report(&node, "why till", |it| {
            it["pod"]["restarts"].as_u64() >= Some(count.into()) && it["findings"] == json!([])
        })
    };
    node.exec(&till, "echo drawer jammed >/jam");
    assert_eq!(steps(&await_restart(1)), ["a new start was due", main, "ready"]);
    let shown = node.cli("why till");
    assert!(
        shown.code == Some(0) && shown.stdout.contains("liveness") && shown.stdout.contains("drawer jammed"),
        "{shown:?}"
    );
    node.note(&shown.stdout);
    let events = node.cli_json("events till");
    assert_eq!(
        items(&events["items"])
            .iter()
            .filter(|it| it["message"] == "Started container main")
            .map(|it| &it["count"])
            .collect::<Vec<_>>(),
        [2]
    );

    node.kill_agent();
    node.start_agent();
    let why = await_restart(1);
    assert_eq!((&why["adopted"], &why["lastRestart"]["cause"]), (&json!(true), &json!("LivenessProbe")));
    assert_eq!(steps(&why), [init, main, "ready"]);

    node.cli("restart till").checked("restart");
    assert_eq!(await_restart(2)["lastRestart"]["cause"], "Requested");

    node.sh("sync -f /var");
    node.cut_power();
    node.power_on();
    node.start_runtime();
    node.start_agent();
    assert_eq!(await_restart(4)["lastRestart"]["cause"], "SandboxLost");
}

fn only_root_reaches_the_agent_and_a_wrong_name_gets_suggestions(t: &Scope) {
    // Deeper than a socket's address is long.
    let root = format!("/var/lib/{}", "deep".repeat(20));
    let node = t.standalone(t.spec().flag(&format!("--root-dir={root}")));
    let in_namespace = |name| {
        merge(pod("db", IDLE, json!({}), json!({"hostNetwork": true})), json!({"metadata": {"namespace": name}}))
    };
    node.write(&format!("{MANIFESTS}/db.yaml"), format!("{}\n---\n{}", in_namespace("shop"), in_namespace("lab")));
    node.start_agent();
    ["shop/db", "db -n lab"].iter().for_each(|name| drop(await_well(&node, &format!("{name} --root-dir {root}"))));
    let program = quote(node.cli_program());
    let socket = format!("{root}/holdfast/control.sock");
    let fails = |script: String, code, words: &str| {
        let done = node.run(&format!("export HOLDFAST_ROOT_DIR={root}; {script}"));
        assert!(done.code == Some(code) && done.stdout.is_empty() && done.stderr.contains(words), "{script}: {done:?}");
    };
    fails(format!("{program} why db"), 4, &format!("say which: lab/db-{0} or shop/db-{0}", node.name));
    fails(format!("{program} events lab/bd"), 4, "did you mean lab/db-");
    fails(format!("{program} why"), 2, "<POD>");
    fails(format!("{program} pods -o yaml"), 2, "json");
    fails(format!("{program} pods --root-dir /var/none"), 3, "there is no /var/none/holdfast/control.sock");
    fails(format!("{program} pods >/dev/full"), 1, "cannot write");

    assert_eq!(node.sh(&format!("stat -c %a:%U {socket}")), "600:root");
    // The copy is where any user may run it.
    node.sh(&format!("install -m 755 {program} /var/holdfast"));
    let as_nobody = || "setpriv --reuid=65534 --regid=65534 --clear-groups /var/holdfast status".to_owned();
    fails(as_nobody(), 3, "only root");
    node.sh(&format!("chmod 777 {root} {root}/holdfast {socket}"));
    fails(as_nobody(), 3, "only root");
}
