//! Ways for a pod to be stuck, each staged on a real node, and what `holdfast why` must say of it.

use std::time::Instant;

use holdfast_tests::doubles::{CsiDriver, DevicePlugin, Fault, Offer, Registrar, Script, Staging};
use holdfast_tests::node::NETWORK_FILE;
use holdfast_tests::prelude::*;
use holdfast_tests::shell::PATIENCE;

use super::{await_well, mounting, probe, with, wrap_plugin};
use crate::csi_driver::rig::Rig;

suite!(; holdfast_only:
    why_names_what_a_pod_lacks,
    why_names_what_is_wrong_with_a_container,
    why_names_what_is_wrong_with_the_node,
);

/// A pod, the cause that must come first, and words that `why` must print.
struct Case(Value, &'static str, &'static [&'static str]);

/// Fails with every case that is left, once none has been explained for long.
#[track_caller]
fn explained(node: &Node, mut cases: Vec<Case>) {
    let mut moved = Instant::now();
    while !cases.is_empty() {
        node.assert_no_crash();
        let pods = node.cli_json("pods");
        let mut wrong = String::new();
        let is_late = moved.elapsed() > PATIENCE;
        cases.retain(|Case(pod, cause, words)| {
            let name = text(&pod["metadata"]["name"]);
            let rows = [name, &format!("{name}-{}", node.name)].map(|name| item(&pods["items"], "name", name));
            let is_named = rows.iter().any(|it| it["cause"] == *cause);
            if !is_named && !is_late {
                return true;
            }
            let shown = node.cli(&format!("why {name}"));
            let mut words = words.iter().chain(&["Waits for", "Because", "Since", "What to do"]);
            let is_explained = is_named && shown.code == Some(1) && words.all(|it| shown.stdout.contains(it));
            if is_explained {
                node.note(&shown.stdout);
                moved = Instant::now();
            } else {
                wrong += &format!("\nexpected {cause}:\n{}{}", shown.stdout, shown.stderr);
            }
            !is_explained
        });
        assert!(moved.elapsed() < PATIENCE || !is_late, "{wrong}");
        std::thread::sleep(std::time::Duration::from_millis(400));
    }
}

fn assign_and_explain(t: &Scope, node: &Node, cases: Vec<Case>) {
    cases.iter().for_each(|Case(pod, ..)| drop(t.assign(node, pod.clone())));
    explained(node, cases);
}

fn why_names_what_a_pod_lacks(t: &Scope) {
    let node = t.boot(t.spec());
    let driver = |name: &str| CsiDriver::start(&node, &format!("{name}.{}.example", t.namespace()), Staging::Stages);
    let [absent, outdated, failing, hanging] = ["absent", "outdated", "failing", "hanging"].map(driver);
    let claim = |driver: &CsiDriver| {
        driver.declare(t, json!({}));
        driver.claim(t, driver.name.split('.').next().unwrap(), json!({}))
    };
    failing.script.inject("NodeStageVolume", Fault::Fail);
    hanging.script.inject("NodePublishVolume", Fault::Hang);
    let mut old = outdated.info();
    old.supported_versions = vec!["0.3.0".into()];
    let refused = Registrar::start(&node, &format!("{}-reg.sock", outdated.name), old, Script::default());
    let _registrars = [failing.register(), hanging.register(), refused];
    let [sick, scarce] =
        ["example.com/scale", "example.com/printer"].map(|it| DevicePlugin::start(&node, it, Offer::of(&["usb0"])));
    sick.set_healthy("usb0", false);
    [&sick, &scarce].iter().for_each(|it| it.register("v1beta1").unwrap());
    t.create(config_map("prices", json!({"tea": "2"})));
    let unbound = json!({"accessModes": ["ReadWriteOnce"], "storageClassName": "none", "resources": {"requests": {"storage": "1Gi"}}});
    t.create(
        json!({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": "ledger"}, "spec": unbound}),
    );
    let device = |name: &str| json!({"resources": {"limits": {name: 1}}});
    let port = json!({"ports": [{"containerPort": 80, "hostPort": 8080}]});
    t.start(&node, with("holder", merge(port.clone(), device("example.com/printer"))));
    let spec = |name, spec| pod(name, IDLE, json!({}), spec);
    let variable = json!({"env": [{"name": "A", "valueFrom": {"configMapKeyRef": {"name": "prices", "key": "milk"}}}]});
    let items = json!({"configMap": {"name": "prices", "items": [{"key": "rice", "path": "rice"}]}});
    let claimed = |name| json!({"persistentVolumeClaim": {"claimName": name}});
    #[rustfmt::skip]
    let cases = vec![
        Case(mounting("no-map", json!({"configMap": {"name": "menu"}})), "ObjectMissing", &["volume \"data\"", "configmap \"menu\" not found"]),
        Case(with("no-secret", json!({"envFrom": [{"secretRef": {"name": "pin"}}]})), "ObjectMissing", &["Create secret \"pin\""]),
        Case(with("no-variable", variable), "KeyMissing", &["key milk", "its keys are: tea"]),
        Case(mounting("no-file", items), "KeyMissing", &["no key \"rice\"", "its keys are: tea"]),
        Case(mounting("unbound", claimed("ledger")), "ClaimNotBound", &["\"ledger\" is not bound"]),
        Case(mounting("no-driver", claim(&absent)), "DriverNotRegistered", &["driver absent.", "no socket"]),
        Case(mounting("old-driver", claim(&outdated)), "DriverNotRegistered", &["was refused", "0.3.0"]),
        Case(mounting("bad-driver", claim(&failing)), "DriverFailed", &["NodeStageVolume", "failing on request"]),
        Case(mounting("hung-driver", claim(&hanging)), "DriverBusy", &["driver hanging."]),
        Case(mounting("no-path", json!({"hostPath": {"path": "/var/none", "type": "Directory"}})), "MountFailed", &["/var/none"]),
        Case(mounting("unbuilt", json!({"cephfs": {"monitors": ["files.test"]}})), "Unsupported", &["cephfs"]),
        Case(with("sick-device", device("example.com/scale")), "DeviceUnhealthy", &["example.com/scale", "unhealthy: usb0"]),
        Case(with("taken-device", device("example.com/printer")), "DevicesTaken", &["1 in use"]),
        Case(with("no-plugin", device("example.com/camera")), "DevicePluginMissing", &["example.com/camera"]),
        Case(with("taken-port", port), "PortTaken", &["host port 8080", "/holder"]),
        Case(with("greedy", json!({"resources": {"requests": {"memory": "1Pi"}}})), "DoesNotFit", &["resource: memory"]),
        Case(spec("misplaced", json!({"nodeSelector": {"shop": "other"}})), "WrongNode", &["selector"]),
        Case(spec("gated", json!({"readinessGates": [{"conditionType": "example.com/open"}]})), "ReadinessGate", &["example.com/open"]),
        Case(spec("late", json!({"activeDeadlineSeconds": 1})), "DeadlineExceeded", &["has failed"]),
    ];
    assign_and_explain(t, &node, cases);

    let row = |list: &str, key, value: &str| item(&node.cli_json(list)["items"], key, value).clone();
    assert_eq!(node.cli_json("volumes -n other")["items"], json!([]));
    let volume = row("volumes", "driver", &hanging.name);
    assert_eq!([&volume["wanted"], &volume["actual"]], ["Mounted", "Pending"]);
    for (name, actual) in [(&*absent.name, "Missing"), (&failing.name, "Ready"), (&sick.resource, "Degraded")] {
        let plugin = row("plugins", "name", name);
        assert_eq!((&plugin["actual"], &plugin["wantedBy"]), (&json!(actual), &json!(1)), "{name}");
    }
    ["status", "pods", "volumes", "plugins"].iter().for_each(|it| node.note(&node.cli(it).stdout));

    // The advice works.
    t.create(config_map("menu", json!({})));
    sick.set_healthy("usb0", true);
    hanging.script.heal("NodePublishVolume");
    ["sick-device", "hung-driver"].iter().for_each(|name| drop(await_well(&node, name)));
    assert!(await_well(&node, "no-map")["timeline"].to_string().contains("waited for its volumes"));
    assert_eq!(row("volumes", "driver", &hanging.name)["actual"], "Mounted");

    hanging.script.inject("NodeUnpublishVolume", Fault::Fail);
    t.api().delete(&format!("/api/v1/namespaces/{}/pods/hung-driver", t.namespace()));
    explained(&node, vec![Case(idle_pod("hung-driver"), "DriverFailed", &["being removed", "NodeUnpublishVolume"])]);

    node.set_uplink(false);
    node.kill_agent();
    node.sh("rm -r /var/lib/kubelet/holdfast/store/v1/secrets");
    node.start_agent();
    explained(&node, vec![Case(idle_pod("no-secret"), "UplinkDown", &["no copy of", "the uplink has been down"])]);
}

fn why_names_what_is_wrong_with_a_container(t: &Scope) {
    // The pauses between restarts are as long as they are in the field.
    let node = t.prepare(NodeSpec::default());
    wrap_plugin(&node, r#"no-vlan*) echo '{"code":100,"msg":"vlan 7 is gone"}'; exit 1;; hung-network*) sleep 600;;"#);
    node.write(NETWORK_FILE, merge(node.network(), json!({"pluginTimeoutSeconds": 600})).to_string());
    holdfast_tests::image::start_registry();
    node.name_registry("far.test", "http://127.0.0.1:1");
    node.start_agent();
    let busybox = holdfast_tests::image::busybox();
    let _squatter = node.spawn("squatter", &[busybox.to_str().unwrap(), "httpd", "-f", "-p", "8081"]);
    until("the port to be taken", || !node.sh("ss -Hlnt sport = 8081").is_empty());
    t.await_node(&node, "Ready", is_ready);
    let run = |name, script| pod(name, script, json!({}), json!({}));
    let hook = |script| json!({"lifecycle": {"postStart": {"exec": {"command": ["sh", "-c", script]}}}});
    let init =
        |name, script| pod(name, IDLE, json!({}), json!({"initContainers": [container("prepare", script, json!({}))]}));
    let hog = "sleep 1; exec dd if=/dev/zero of=/dev/null bs=200M";
    let listener =
        pod("squatted", "httpd -f -p 8081", json!({"ports": [{"containerPort": 8081}]}), json!({"hostNetwork": true}));
    #[rustfmt::skip]
    let cases = vec![
        Case(with("no-image", json!({"image": "registry.test/till:9"})), "ImageAbsent", &["registry.test/till:9", "images import"]),
        Case(with("not-loaded", json!({"image": "till:1", "imagePullPolicy": "Never"})), "ImageAbsent", &["not present"]),
        Case(with("no-registry", json!({"image": "far.test/till:1"})), "RegistryUnreachable", &["connection refused"]),
        Case(with("bad-image", json!({"image": "TILL::1"})), "BadImageName", &["TILL::1"]),
        Case(idle_pod("no-vlan"), "NetworkPluginFailed", &["plugin portmap", "vlan 7 is gone"]),
        Case(idle_pod("hung-network"), "Starting", &["the CNI plugins have not answered"]),
        Case(with("root", json!({"securityContext": {"runAsNonRoot": true}})), "BadConfig", &["runAsNonRoot"]),
        Case(with("no-command", json!({"command": ["tilld"]})), "BadCommand", &["tilld"]),
        Case(run("crash", "echo no drawer >/dev/termination-log; exit 3"), "Crashed", &["code 3", "no drawer", "holdfast logs"]),
        Case(run("short", "true"), "Exited", &["restart policy is Always"]),
        Case(pod("once", "exit 4", json!({}), json!({"restartPolicy": "Never"})), "Crashed", &["has failed", "code 4"]),
        Case(pod("hog", hog, json!({"resources": {"limits": {"memory": "32Mi"}}}), json!({})), "OutOfMemory", &["limit is 32Mi"]),
        Case(listener, "PortTaken", &["port 8081"]),
        Case(with("unready", json!({"readinessProbe": probe("echo no paper; false")})), "ReadinessProbe", &["no paper"]),
        Case(with("dead", json!({"livenessProbe": probe("echo jammed; false")})), "LivenessProbe", &["jammed"]),
        Case(with("unborn", json!({"startupProbe": probe("echo cold; false")})), "StartupProbe", &["cold"]),
        Case(with("bad-hook", hook("echo no licence; false")), "PostStartHook", &["no licence"]),
        Case(with("hung-hook", hook("sleep 1d")), "PostStartHook", &["has not returned"]),
        Case(init("bad-init", "exit 5"), "Crashed", &["container \"prepare\"", "code 5"]),
        Case(init("slow-init", IDLE), "InitRunning", &["container \"prepare\""]),
    ];
    assign_and_explain(t, &node, cases);
}

fn why_names_what_is_wrong_with_the_node(t: &Scope) {
    let node = t.standalone(t.spec());
    let stuck = |pod: Value, cause, words| {
        node.add_manifest(&pod);
        explained(&node, vec![Case(pod, cause, words)]);
    };
    node.sh(&format!("rm {NETWORK_FILE}"));
    node.set_built_in_network(false);
    node.start_agent();
    stuck(idle_pod("first"), "NetworkNotReady", &["no network configuration"]);

    let mut network = node.network();
    let only = node.pod_subnet().replace(".0/24", ".9");
    network["plugins"][0]["ipam"]["ranges"] =
        json!([[{"subnet": node.pod_subnet(), "rangeStart": only, "rangeEnd": only}]]);
    node.write(NETWORK_FILE, network.to_string());
    await_well(&node, "first");
    stuck(idle_pod("second"), "AddressesExhausted", &["no IP addresses available"]);
    node.sh(&format!("rm {MANIFESTS}/second.yaml"));

    let rig = Rig::on(&node, "csi.holdfast.local", &[]);
    let _registrar = rig.registrar(&[]);
    let terms = json!({"accessModes": ["ReadWriteOnce"], "storageClassName": "holdfast", "resources": {"requests": {"storage": "1Ti"}}});
    let claim =
        json!({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": "vast"}, "spec": terms});
    let class = std::fs::read_to_string(holdfast_tests::parts::checkout("deploy/csi/class.yaml")).unwrap();
    node.write(&format!("{MANIFESTS}/storage.yaml"), format!("{class}\n---\n{claim}"));
    stuck(mounting("vast", json!({"persistentVolumeClaim": {"claimName": "vast"}})), "StorageExhausted", &["is full"]);

    node.write(&format!("{MANIFESTS}/typo.yaml"), "kind: Pod\n  name: [");
    until("the manifest to be named", || {
        let shown = node.cli("why typo");
        shown.code == Some(4) && shown.stderr.contains("typo.yaml")
    });

    // The manifest is on the disk that is to be full, so it is written first and moved afterwards.
    let late = pod("late", IDLE, json!({}), json!({"hostNetwork": true}));
    node.write("/etc/kubernetes/late.yaml", late.to_string());
    node.sh(&format!(
        "mkdir /var/full; n=0
         for size in 1G 64M 4M 256K 16K 4K; do while n=$((n + 1)); fallocate -l $size /var/full/$n; do :; done; done
         mv /etc/kubernetes/late.yaml {MANIFESTS}"
    ));
    explained(&node, vec![Case(late, "DiskFull", &["has 0 B free"])]);
    node.sh("rm -r /var/full");
    await_well(&node, "late");

    node.kill_runtime();
    stuck(idle_pod("last"), "RuntimeDown", &["container runtime is down"]);
}
