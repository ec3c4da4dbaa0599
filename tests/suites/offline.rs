//! Pods come back after a power cut with no uplink.

use std::sync::Arc;

use holdfast_tests::doubles::{CsiDriver, DevicePlugin, Offer, Staging};
use holdfast_tests::image::sha256;
use holdfast_tests::parts::tool;
use holdfast_tests::prelude::*;

use crate::eviction::{begin, boot_with, with_scratch};

suite!(; holdfast_only:
    a_pod_that_has_just_started_comes_back_whole_on_containerd_1_6,
    a_pod_that_has_just_started_comes_back_whole_on_containerd_1_7,
    a_pod_that_has_just_started_comes_back_whole,
    what_finished_or_was_deleted_stays_so_and_restart_counts_rise_though_the_runtime_forgets,
    a_pod_evicted_offline_starts_again_when_the_pressure_ends,
    a_device_plugin_and_a_registrar_that_are_pods_come_back_before_those_that_need_them,
    secrets_are_sealed_under_the_credential_and_go_with_their_last_pod,
    a_node_that_boots_with_no_address_gives_pods_its_last,
);

pub const STORE: &str = "/var/lib/kubelet/holdfast/store/v1";
const SCALE: &str = "devices.example/scale";

/// Loses the uplink and then the power, and boots with nothing started.
pub fn black_out(node: &Node) {
    node.set_uplink(false);
    node.cut_power();
    node.power_on();
}

/// The same, with the runtime and the agent started.
pub fn boot_offline(node: &Node) {
    black_out(node);
    node.start_runtime();
    node.start_agent();
}

/// A pod that serves the Secret `login`, which this makes.
pub fn with_secret(t: &Scope, name: &str) -> Value {
    t.create(secret("login", json!({"word": "beaver"})));
    let main = json!({"volumeMounts": [{"name": "login", "mountPath": "/login"}]});
    pod(
        name,
        &serving("cat /login/word"),
        main,
        json!({"volumes": [{"name": "login", "secret": {"secretName": "login"}}]}),
    )
}

#[track_caller]
pub fn await_page(node: &Node, pod: &Value, page: &str) {
    until(&format!("the page {page:?}"), || {
        node.assert_no_crash();
        node.page_of(pod).as_deref() == Some(page)
    });
}

/// Brings the uplink back, and holds that the pod is reported Ready in the container that it has now.
#[track_caller]
pub fn reconnect(t: &Scope, node: &Node, pod: &Value) -> Value {
    let container = node.await_running(pod);
    node.set_uplink(true);
    let is_told = |pod: &Value| is_ready(pod) && text(&main_status(pod)["containerID"]).ends_with(&container);
    let told = t.await_that(pod, "reported", is_told);
    throughout(3, "nothing restarts", || node.running(pod).as_ref() == Some(&container));
    told
}

fn a_pod_that_has_just_started_comes_back_whole_on_containerd_1_6(t: &Scope) {
    come_back_whole(t, Runtime::System);
}

fn a_pod_that_has_just_started_comes_back_whole_on_containerd_1_7(t: &Scope) {
    come_back_whole(t, Runtime::V1_7);
}

fn a_pod_that_has_just_started_comes_back_whole(t: &Scope) {
    come_back_whole(t, t.spec().recent().runtime);
}

fn scale(node: &Arc<Node>) -> DevicePlugin {
    let plugin = DevicePlugin::start(node, SCALE, Offer::of(&["left", "right"]));
    plugin.register("v1beta1").unwrap();
    plugin
}

fn come_back_whole(t: &Scope, runtime: Runtime) {
    let node = t.boot(NodeSpec { runtime, ..t.spec() });
    let name = format!("{}.example", t.namespace());
    let driver = CsiDriver::start(&node, &name, Staging::Stages);
    driver.declare(t, json!({"attachRequired": true}));
    let plugins = (driver.register(), scale(&node));
    t.await_node(&node, "scales", |node| node["status"]["allocatable"][SCALE] == "2");
    let image = format!("registry.test/{}:1", t.namespace());
    Image::with_file(&image, "edition", "fresh").push();
    t.create(config_map("settings", json!({"SHOP": "north"})));
    t.create(secret("login", json!({"word": "beaver"})));
    let ports = json!({"ports": [{"port": 80}]});
    let service =
        t.create(json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": "stock"}, "spec": ports}));
    let key = json!({"name": "login", "namespace": t.namespace()});
    let claim = driver.claim(t, "ledger", merge(json!({"csi": {"nodePublishSecretRef": key}}), pinned_to(&node.name)));

    let mounts = ["ledger", "login"].map(|name| json!({"name": name, "mountPath": format!("/{name}")}));
    let main = json!({
        "image": image, "imagePullPolicy": "Always", "volumeMounts": mounts,
        "envFrom": [{"configMapRef": {"name": "settings"}}], "resources": {"limits": {SCALE: 1}},
    });
    let spec = json!({
        "initContainers": [container("count", "printf + >>/ledger/starts; sync /ledger/starts /ledger", json!({"volumeMounts": mounts}))],
        "volumes": [claim, {"name": "login", "secret": {"secretName": "login"}}],
    });
    let token = "$(md5sum </var/run/secrets/kubernetes.io/serviceaccount/token)";
    let words = format!("echo $(cat /edition /login/word) $SHOP $STOCK_SERVICE_HOST $DEVICES {token}");
    let pod = t.assign(&node, pod("shop", &serving(&words), main, spec));
    let attachment = sha256(format!("ledger{name}{}", node.name).as_bytes()).replace("sha256:", "csi-");
    let attachment =
        json!({"apiVersion": "storage.k8s.io/v1", "kind": "VolumeAttachment", "metadata": {"name": attachment}});
    t.await_that(&attachment, "made by the controller", Value::is_object);
    let attached = json!({"status": {"attached": true, "attachmentMetadata": {"lun": "7"}}});
    t.api().patch(&format!("{}/status", path_of(&attachment)), &attached);
    let page = find("the page", || node.page_of(&pod));
    assert!(page.starts_with(&format!("freshbeaver north {} left ", text(&service["spec"]["clusterIP"]))), "{page}");

    drop((driver, plugins));
    black_out(&node);
    // Everything comes in the wrong order.
    node.start_agent();
    let driver = CsiDriver::start(&node, &name, Staging::Stages);
    until("the agent to miss the runtime", || !node.logged("waiting for the container runtime").is_empty());
    node.start_runtime();
    let _registrar = driver.register();
    let published = driver.script.await_call("NodePublishVolume", 1);
    assert_eq!((&published["publishContext"]["lun"], &published["secrets"]["word"]), (&json!("7"), &json!("beaver")));
    throughout(2, "nothing starts before its device plugin is back", || node.running(&pod).is_none());
    let _plugin = scale(&node);
    await_page(&node, &pod, &page);
    assert_eq!(node.read(&format!("{}/starts", driver.data("ledger"))), "++");
    assert_eq!(main_status(&reconnect(t, &node, &pod))["restartCount"], 1);
}

fn a_device_plugin_and_a_registrar_that_are_pods_come_back_before_those_that_need_them(t: &Scope) {
    let node = t.boot(t.spec());
    let name = format!("{}.example", t.namespace());
    let driver = CsiDriver::start(&node, &name, Staging::Stages);
    driver.declare(t, json!({}));
    let device = json!({"name": "scale", "groups": [{"paths": [{"path": "/dev/zero", "mountPath": "/dev/scale"}]}]});
    let socket = driver.info().endpoint;
    for (program, flags) in [
        ("generic-device-plugin", format!("--domain=devices.example --device='{device}'")),
        (
            "csi-node-driver-registrar",
            format!(
                "--csi-address={socket} --kubelet-registration-path={socket} --plugin-registration-path=/var/lib/kubelet/plugins_registry"
            ),
        ),
    ] {
        let paths = [("tools", tool("bin"), "/tools"), ("root", "/var/lib/kubelet".into(), "/var/lib/kubelet")];
        let mounts = paths.each_ref().map(|(name, _, inside)| json!({"name": name, "mountPath": inside}));
        let volumes = paths.map(|(name, path, _)| json!({"name": name, "hostPath": {"path": path}}));
        let script = format!("exec /tools/{program} {flags}");
        t.start(&node, pod(program, &script, json!({"volumeMounts": mounts}), json!({"volumes": volumes})));
    }
    t.await_node(&node, "a scale", |node| node["status"]["allocatable"][SCALE] == "1");
    let main =
        json!({"resources": {"limits": {SCALE: 1}}, "volumeMounts": [{"name": "ledger", "mountPath": "/ledger"}]});
    let spec = json!({"volumes": [driver.claim(t, "ledger", pinned_to(&node.name))]});
    let pod = t.start(&node, pod("shop", &serving("stat -c %t:%T /dev/scale; cat /ledger/line"), main, spec));
    node.exec(&pod, "echo sold >/ledger/line; sync /ledger/line /ledger");

    drop(driver);
    boot_offline(&node);
    let _driver = CsiDriver::start(&node, &name, Staging::Stages);
    await_page(&node, &pod, "1:5\nsold");
}

fn what_finished_or_was_deleted_stays_so_and_restart_counts_rise_though_the_runtime_forgets(t: &Scope) {
    let node = t.boot(t.spec());
    let counted = |name: &str, then: &str, policy: &str| {
        let volumes = json!([{"name": "runs", "hostPath": {"path": "/var/runs", "type": "DirectoryOrCreate"}}]);
        let main = json!({"volumeMounts": [{"name": "runs", "mountPath": "/runs"}]});
        let script = format!("printf + >>/runs/{name}; sync /runs/{name} /runs; {then}");
        t.start(&node, pod(name, &script, main, json!({"volumes": volumes, "restartPolicy": policy})))
    };
    let job = counted("job", "until [ -e /tmp/go ]; do sleep 0.1; done", "OnFailure");
    let lasting = counted("lasting", IDLE, "Always");
    let deleted = counted("deleted", "trap 'touch /runs/told' TERM; while :; do sleep 0.1; done", "Always");
    t.api().delete(&format!("{}?gracePeriodSeconds=600", path_of(&deleted)));
    until("the stop signal", || node.path("/var/runs/told").exists());

    node.set_uplink(false);
    node.try_exec(&job, "touch /tmp/go");
    let is_ready = |sandbox: &holdfast_proto::cri::PodSandbox| sandbox.state().as_str_name() == "SANDBOX_READY";
    until("the job's end", || !node.sandboxes(&job).iter().any(is_ready));
    let first = node.await_running(&lasting);
    node.kill(&first);
    until("a restart", || node.running(&lasting).is_some_and(|id| id != first));
    until("both runs to be counted", || node.read("/var/runs/lasting") == "++");
    let second = format!("{}\"", node.await_running(&lasting));
    until("the store to hold it", || node.run(&format!("grep -qrF '{second}' {STORE}/statuses")).code == Some(0));

    black_out(&node);
    node.sh("rm -rf /var/lib/containerd");
    node.start_runtime();
    node.import_preloaded();
    node.start_agent();
    node.await_running(&lasting);
    until("the third run", || node.read("/var/runs/lasting") == "+++");
    throughout(3, "neither runs again", || node.sandboxes(&job).is_empty() && node.sandboxes(&deleted).is_empty());
    assert_eq!(main_status(&reconnect(t, &node, &lasting))["restartCount"], 2);
    assert_eq!(main_status(&t.await_phase(&job, "Succeeded"))["state"]["terminated"]["exitCode"], 0);
    t.await_that(&deleted, "gone", Value::is_null);
    assert_eq!(node.sh("cat /var/runs/job /var/runs/deleted"), "++");
}

fn a_pod_evicted_offline_starts_again_when_the_pressure_ends(t: &Scope) {
    let free = "df --output=iavail /var | tail -n 1";
    let node = boot_with(t, free, |free| json!({"evictionHard": {"nodefs.inodesFree": (free - 3000).to_string()}}));
    // It ends with 0 when it is told to stop, which must not count as having finished.
    let pod = t.start(
        &node,
        merge(with_scratch("job", json!({}), json!({})), json!({"spec": {"restartPolicy": "OnFailure"}})),
    );
    let scratch =
        format!("/var/lib/kubelet/pods/{}/volumes/kubernetes.io~empty-dir/scratch", text(&pod["metadata"]["uid"]));
    for attempt in [1, 2] {
        node.set_uplink(false);
        begin(&node, &pod, "touch /scratch/file");
        node.sh("mkdir /var/hoard; cd /var/hoard; seq 4000 | xargs touch");
        until("it to give its disk back", || node.containers(&pod).is_empty() && !node.path(&scratch).exists());
        throughout(12, "it waits", || node.running(&pod).is_none());
        node.sh("rm -r /var/hoard");
        node.await_running(&pod);
        assert_eq!(main_status(&reconnect(t, &node, &pod))["restartCount"], attempt);
    }
    t.await_event(&pod, "Evicted");
}

fn secrets_are_sealed_under_the_credential_and_go_with_their_last_pod(t: &Scope) {
    let node = t.prepare(t.spec().env("CREDENTIALS_DIRECTORY", "/run/credentials"));
    let supply = || node.write("/run/credentials/holdfast-store-key", "k".repeat(32));
    supply();
    node.start_agent();
    let pod = t.start(&node, with_secret(t, "till"));
    let token = node.exec(&pod, "cat /var/run/secrets/kubernetes.io/serviceaccount/token");
    let encoded = sh(&format!("printf %s {} | base64 -w0", &token[..60]));
    let search = format!("grep -rlF -e beaver -e YmVhdmVy -e {token} -e {encoded} /var/lib/kubelet/holdfast");
    assert_eq!(node.run(&search).code, Some(1));
    assert_eq!(node.sh("find /var/lib/kubelet/holdfast -perm /077 -o ! -user root"), "");
    assert_eq!(node.sh(&format!("ls {STORE}/secrets | wc -l")), "2");

    boot_offline(&node);
    until("the remedy", || node.logged("needs the systemd credential holdfast-store-key; supply it").len() == 1);
    throughout(3, "the disk alone opens nothing", || node.running(&pod).is_none());
    node.kill_agent();
    supply();
    node.start_agent();
    await_page(&node, &pod, "beaver");

    node.set_uplink(true);
    t.delete(&pod);
    until("the sealed records to go", || node.sh(&format!("ls {STORE}/secrets")).is_empty());
}

fn a_node_that_boots_with_no_address_gives_pods_its_last(t: &Scope) {
    let node = t.boot(t.spec().flag("--node-ip="));
    node.sh("printf '127.0.0.1 localhost\\n' >/etc/hosts; sync /etc/hosts");
    let main = json!({
        "env": [{"name": "HOST", "valueFrom": {"fieldRef": {"fieldPath": "status.hostIP"}}}],
        "livenessProbe": {"tcpSocket": {"port": 80}, "initialDelaySeconds": 3, "periodSeconds": 1, "timeoutSeconds": 20},
    });
    let pod = t.start(&node, pod("agent", &serving("echo $HOST"), main, json!({"hostNetwork": true})));
    black_out(&node);
    node.sh("ip address flush dev eth0");
    node.start_runtime();
    node.start_agent();
    until("the old address", || node.fetch("127.0.0.1").as_ref() == Some(&node.ip));
    let container = node.running(&pod);
    throughout(10, "its probe finds it", || node.running(&pod) == container);
}
