//! `holdfast join` and `holdfast reset`. kubeadm itself prepares the cluster, and makes each token.

use std::sync::Arc;

use holdfast_tests::kubeadm::{invite, invite_anew};
use holdfast_tests::node::{CONFIG_FILE, KUBECONFIG};
use holdfast_tests::parts::checkout;
use holdfast_tests::prelude::*;
use holdfast_tests::shell::Output;
use holdfast_tests::world::CLOUD_IP;
use nix::sys::signal::Signal;

use crate::clocks::with_clock;
use crate::csi_driver::rig::{POOL, Rig, program};

suite!(; holdfast_only:
    a_join_that_cannot_succeed_names_the_cause_and_writes_nothing,
    a_node_joins_runs_a_pod_leaves_and_joins_again,
    a_join_seals_the_stores_key_in_the_tpm_and_a_node_without_it_loses_nothing,
    a_reset_keeps_the_data_of_volumes_unless_told_otherwise,
    a_reset_leaves_alone_what_another_agent_runs_and_what_the_operator_wrote,
    a_driver_that_is_a_pod_outlives_the_volumes_that_it_must_release,
);

const DEFAULTS: &str = "/etc/default/holdfast";
const BOOTSTRAP: &str = "/etc/kubernetes/bootstrap-kubelet.conf";
const CONFIG: &str = "/var/lib/kubelet/config.yaml";
const AUTHORITY: &str = "/etc/kubernetes/pki/ca.crt";

/// Stands in for systemd, which `hack/vm-test` has.
const SYSTEMCTL: &str = r#"#!/bin/sh
echo "$*" >>/run/calls
case $* in
*LoadState*holdfast.service) echo loaded ;;
show*) echo inactive ;;
restart*) . /etc/default/holdfast; $AGENT agent $HOLDFAST_FLAGS >>/run/agent.log 2>&1 & echo $! >/run/agent.pid ;;
disable*) kill $(cat /run/agent.pid); flock /var/lib/kubelet true ;;
esac"#;

/// A host with no credentials, and the arguments that kubeadm prints for it.
fn newcomer(t: &Scope) -> (Arc<Node>, String) {
    let node = t.prepare(t.spec());
    let arguments = invite_anew(t, &node);
    (node, arguments)
}

fn after<'a>(arguments: &'a str, flag: &str) -> &'a str {
    arguments.split(' ').skip_while(|it| *it != flag).nth(1).unwrap()
}

#[track_caller]
fn assert_fails(done: &Output, code: i32, words: &str) {
    assert!(done.code == Some(code) && done.stderr.contains(words), "expected {code} and {words:?}: {done:?}");
}

/// Runs the command with its wall clock shifted.
pub fn shifted(node: &Node, offset: &str, arguments: &str) -> Output {
    node.run(&format!("{} {} {arguments}", with_clock(offset), quote(node.cli_program())))
}

fn a_join_that_cannot_succeed_names_the_cause_and_writes_nothing(t: &Scope) {
    let (node, good) = newcomer(t);
    let hash = after(&good, "--discovery-token-ca-cert-hash");
    let token = after(&good, "--token");
    let files = || node.sh("find /etc/kubernetes /etc/default /var/lib/kubelet -type f 2>&1 | sort");
    let before = files();
    let taken = t.node();
    let for_signing = invite(t, &node);
    let stored =
        format!("/api/v1/namespaces/kube-system/secrets/bootstrap-token-{}", &after(&for_signing, "--token")[..6]);
    t.api().patch(&stored, &json!({"data": {"usage-bootstrap-authentication": null}}));
    let cases = [
        (good.replace(token, &format!("{}.0123456789abcdef", &token[..6])), 1, "the token is wrong"),
        (good.replace(token, "nobody.0123456789abcdef") + " --timeout 1s", 1, "knows no token with the id nobody"),
        (good.replace(token, &token[..22]), 2, "--token: a token is"),
        (good.replace(hash, &format!("sha256:{}", "0".repeat(64))), 1, "the CA hash is wrong"),
        (good.replace(hash, &hash[..60]), 2, "64 hexadecimal digits"),
        (good.replace(CLOUD_IP, "127.0.0.1") + " --timeout 1s", 1, "cannot reach https://127.0.0.1:6443"),
        (format!("{good} --node-name 'a b'"), 2, "--node-name"),
        (format!("{good} --node-name {}", taken.name), 1, "has a Ready node named"),
        (for_signing, 1, "refuses the token"),
    ];
    for (arguments, code, words) in cases {
        let done = node.cli(&arguments);
        assert_fails(&done, code, words);
        assert!(!format!("{done:?}").contains(&token[7..22]), "{done:?}");
    }
    assert_fails(&shifted(&node, "+20y", &good), 1, "the clock is wrong");
    node.write(DEFAULTS, format!("HOLDFAST_FLAGS=--kubeconfig={CONFIG_FILE}"));
    assert_fails(&node.cli(&good), 1, &format!("has joined a cluster already, as it has {CONFIG_FILE}"));
    node.sh(&format!("rm {DEFAULTS}"));
    assert_eq!(files(), before);

    // The operator's own files outlast a join that is made twice, and a reset.
    [CONFIG, AUTHORITY].into_iter().for_each(|it| node.write(it, "own"));
    let done = shifted(&node, "-20y", &good);
    assert!(done.code == Some(0) && done.stdout.contains("Warning: this host's clock says"), "{done:?}");
    node.sh(&format!("echo '# edited' >>{CONFIG}"));
    node.cli(&good).checked("join");
    node.cli("reset --force").checked("reset");
    assert_eq!(node.sh(&format!("cat {CONFIG} {AUTHORITY}; tail -n 1 {CONFIG}.old.1")), "ownown# edited");
}

fn a_node_joins_runs_a_pod_leaves_and_joins_again(t: &Scope) {
    let (node, arguments) = newcomer(t);
    let own =
        "# The shop's own.\nHOLDFAST_FLAGS=--node-labels=shop=17 --config /etc/absent.yaml --provider-id=\"it's $0\"\n";
    node.write(DEFAULTS, own);
    let said = node.cli(&arguments).checked("join");
    assert_eq!(node.sh(&format!("stat -c %a {BOOTSTRAP}")), "600");
    let flags = said.lines().find_map(|it| it.strip_prefix("  holdfast ")).expect(&said);
    let mut agent = node.spawn("agent", &["sh", "-c", &format!("exec {} {flags}", quote(node.cli_program()))]);
    let object = t.await_node(&node, "Ready", is_ready);
    assert_eq!([&object["metadata"]["labels"]["shop"], &object["status"]["capacity"]["pods"]], ["17", "42"]);
    assert_eq!(object["spec"]["providerID"], "it's $0");
    t.create(secret("key", json!({"key": "open"})));
    let main = json!({"volumeMounts": [{"name": "key", "mountPath": "/key"}], "ports": [{"containerPort": 80, "hostPort": 80}]});
    let pod =
        t.start(&node, pod("till", IDLE, main, json!({"volumes": [{"name": "key", "secret": {"secretName": "key"}}]})));
    assert_fails(&node.cli(&arguments), 1, "has joined a cluster already");

    assert_fails(&node.cli("reset"), 1, "nothing was changed");
    assert_fails(&node.cli("reset --force"), 1, "an agent is running");
    assert_eq!(agent.stop(Signal::SIGTERM), Some(0));
    node.kill_runtime();
    assert_fails(&node.cli("reset --force"), 1, "the runtime cannot stop the pods");
    node.start_runtime();
    assert!(node.running(&pod).is_some() && node.path(KUBECONFIG).exists());

    node.write("/var/lib/holdfast-ingress/accepted-v2.json", "keys");
    let said = node.sh(&format!("echo y | {} reset", quote(node.cli_program())));
    assert!(said.contains(&format!("kubectl delete node {}", node.name)) && !said.contains("Warning"), "{said}");
    assert_eq!(node.remains(&pod), [""; 0]);
    assert_eq!(condition(&t.node_object(&node), "Ready")["reason"], "NodeReset");
    let left = "find /etc/kubernetes /etc/cni /var/lib/kubelet /var/lib/holdfast-ingress /var/log/pods /var/log/containers -type f -o -type l
                find /sys/fs/cgroup -name 'kubepods*'";
    assert_eq!(node.sh(left), format!("{CONFIG_FILE}\n{}", holdfast_tests::node::NETWORK_FILE));
    assert_eq!(node.read(DEFAULTS), own);

    node.sh(&format!("rm {DEFAULTS}; mkdir -p /run/systemd/system"));
    node.write("/opt/double/systemctl", SYSTEMCTL);
    let cli = quote(node.cli_program());
    let managed = |arguments: &str| node.sh(&format!("PATH=/opt/double:$PATH AGENT={cli} {cli} {arguments}"));
    assert!(managed(&arguments).contains("has joined"));
    assert!(node.path(KUBECONFIG).exists() && !node.path(BOOTSTRAP).exists());
    node.await_running(&pod);
    node.set_uplink(false);
    assert!(managed("reset --force").contains("Could not tell the cluster"));
    assert!(node.sandboxes(&pod).is_empty() && !node.path(KUBECONFIG).exists());
    let orders = "enable holdfast.service\nrestart holdfast.service\ndisable --now holdfast.service";
    assert_eq!(node.sh("grep -v ^show /run/calls"), orders);
    assert!(managed("reset --force -- --root-dir /var/lib/kubelet").contains("Removed 0 pods"));
}

fn a_join_seals_the_stores_key_in_the_tpm_and_a_node_without_it_loses_nothing(t: &Scope) {
    let (node, arguments) = newcomer(t);
    let cli = format!("env SYSTEMD_TPM2_DEVICE=swtpm:host=127.0.0.1,port=2321 {}", quote(node.cli_program()));
    let start_tpm = || {
        let ports = "--server type=tcp,port=2321 --ctrl type=tcp,port=2322 --flags not-need-init,startup-clear";
        let script = format!("mkdir -p /var/tpm; exec swtpm socket --tpm2 --tpmstate dir=/var/tpm {ports}");
        let tpm = node.spawn("tpm", &["sh", "-c", &script]);
        until("the TPM", || node.sh("ss -Hltn sport = 2321").contains("2321"));
        tpm
    };
    let mut tpm = start_tpm();
    let said = node.sh(&format!("{cli} {arguments}"));
    assert!(said.contains("is sealed in the TPM"), "{said}");
    let flags = said.lines().find_map(|it| it.strip_prefix("  holdfast ")).expect(&said);
    let start_agent = || node.spawn("agent", &["sh", "-c", &format!("exec {cli} {flags}")]);
    let mut agent = start_agent();
    t.create(secret("key", json!({"key": "beaver"})));
    let main = json!({"env": [{"name": "KEY", "valueFrom": {"secretKeyRef": {"name": "key", "key": "key"}}}]});
    let pod = t.start(&node, pod("till", IDLE, main, json!({})));
    assert!(node.read("/var/lib/kubelet/holdfast/store/v1/node/key.json").contains("underCredential"));

    node.set_uplink(false);
    agent.stop(Signal::SIGTERM);
    tpm.stop(Signal::SIGTERM);
    node.kill(&node.await_running(&pod));
    let mut agent = start_agent();
    until("the fault", || node.cli("status").stdout.contains("needs the systemd credential"));
    throughout(3, "the disk alone opens nothing", || node.running(&pod).is_none());
    agent.stop(Signal::SIGTERM);

    let _tpm = start_tpm();
    let _agent = start_agent();
    node.await_running(&pod);
    assert_eq!(node.exec(&pod, "echo $KEY"), "beaver");
}

fn a_reset_keeps_the_data_of_volumes_unless_told_otherwise(t: &Scope) {
    let node = t.standalone(t.spec());
    let mut rig = Rig::on(&node, "csi.holdfast.local", &[]);
    let registrar = rig.registrar(&[]);
    node.write(&format!("{MANIFESTS}/class.yaml"), std::fs::read(checkout("deploy/csi/class.yaml")).unwrap());
    let terms = json!({"storageClassName": "holdfast", "accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "16Mi"}}});
    let claim =
        json!({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": "ledger"}, "spec": terms});
    node.write(&format!("{MANIFESTS}/claim.yaml"), claim.to_string());
    let volumes = json!([
        {"name": "ledger", "persistentVolumeClaim": {"claimName": "ledger"}},
        {"name": "host", "hostPath": {"path": "/var/shop"}},
        {"name": "scratch", "emptyDir": {}},
    ]);
    let mounts = json!([
        {"name": "ledger", "mountPath": "/ledger", "subPath": "part"},
        {"name": "host", "mountPath": "/host", "subPath": "part"},
        {"name": "scratch", "mountPath": "/scratch"},
    ]);
    let script = format!("trap 'echo told >/host/end; exit' TERM; {}", "sleep 1d & wait");
    let spec = json!({"volumes": volumes, "terminationGracePeriodSeconds": 30});
    let pod = node.add_manifest(&pod("till", &script, json!({"volumeMounts": mounts}), spec));
    node.sh("mkdir /var/shop");
    node.start_agent();
    node.exec(&pod, "echo sold >/ledger/entry; echo kept >/host/entry");
    let reset = |options: &str| node.cli(&format!("reset --force {options} -- --config {CONFIG_FILE}"));

    // Somebody's mount within a scratch volume, and a driver that wrote to the node's own disk.
    node.sh("cd /var/lib/kubelet/pods/*/volumes
             mkdir 'kubernetes.io~empty-dir/scratch/a b'; mount --bind /var/shop 'kubernetes.io~empty-dir/scratch/a b'
             mkdir -p kubernetes.io~fc/disk; echo stray >kubernetes.io~fc/disk/entry");
    node.kill_agent();
    assert_fails(&node.cli("reset --force -- --container-runtime-endpoint=unix:///run/other"), 1, "last ran with");
    let said = reset("").checked("reset");
    assert!(said.contains("Removed 1 pod.") && !said.contains("Warning"), "{said}");
    assert_eq!((node.mounts("/var/lib/kubelet/"), rig.devices()), (vec![], vec![]));
    assert_eq!(node.sh("cd /var/shop/part; cat entry end; ls /var/lib/kubelet/pods"), "kept\ntold");
    assert_eq!(node.sh("cat /var/lib/kubelet/kept-volumes/*/volumes/*/disk/entry"), "stray");
    node.start_agent();
    assert_eq!((node.exec(&pod, "cat /ledger/entry"), rig.volumes().len()), ("sold".into(), 1));

    node.kill_agent();
    drop(registrar);
    let done = reset("--delete-volumes");
    assert_fails(&done, 1, "holdfast-csi is running on this pool");
    assert!(done.stdout.contains("did not release it, so it is only unmounted"), "{done:?}");
    assert_eq!((node.mounts("/var/lib/kubelet/"), rig.volumes().len()), (vec![], 1));
    rig.kill();
    assert!(reset("--delete-volumes").checked("reset").contains("Deleted 1 of"));
    assert_eq!(node.sh(&format!("find {POOL} /var/lib/kubelet -name image -o -name entry -o -name volumes.json")), "");
    assert_eq!(node.read("/var/shop/part/entry"), "kept\n");
}

fn a_reset_leaves_alone_what_another_agent_runs_and_what_the_operator_wrote(t: &Scope) {
    let node = t.standalone(NodeSpec { agent: Agent::Kubelet, ..t.spec() });
    let pod = node.add_manifest(&idle_pod("till"));
    let holdfast = quote(Agent::chosen().program());
    let reset = |options: &str| node.run(&format!("{holdfast} reset --force {options} -- --config {CONFIG_FILE}"));
    node.start_agent();
    let container = node.await_running(&pod);
    assert_fails(&reset(""), 1, "a kubelet is running");
    node.kill_agent();
    assert_fails(&reset("--delete-volumes --pool /var/lib/typo"), 1, "/var/lib/typo is not a pool");
    assert_fails(&reset("--pool /var/lib/typo"), 2, "--delete-volumes");
    assert_eq!(node.running(&pod), Some(container));

    node.write(AUTHORITY, "for callers");
    for entry in ["first", "second"] {
        node.write("/var/lib/kubelet/pods/1/volumes/kubernetes.io~fc/disk/entry", entry);
        reset("").checked("reset");
    }
    assert_eq!(node.sh("cd /var/lib/kubelet/kept-volumes/1/volumes/*; cat disk/entry disk.1/entry"), "firstsecond");
    assert_eq!(node.read(AUTHORITY), "for callers");
}

fn a_driver_that_is_a_pod_outlives_the_volumes_that_it_must_release(t: &Scope) {
    let node = t.standalone(t.spec());
    let mut spec = t.cluster().objects_in(&checkout("deploy/csi/daemonset.yaml"))[0]["spec"]["template"]["spec"].take();
    spec["containers"][0]["command"] = json!(["holdfast-csi", "driver", format!("--node={}", node.name)]);
    let carried =
        format!("carry /usr/sbin/mkfs.ext4 {0}; mv .{0} usr/sbin; strip usr/sbin/holdfast-csi", quote(program()));
    let name = text(&spec["containers"][0]["image"]);
    let settings = json!({"Env": ["PATH=/usr/sbin:/bin"]});
    node.import(&Image::layered(name, settings, vec![holdfast_tests::image::layer(&carried)]).archive());
    let driver = node.add_manifest(&pod("driver", "", json!({}), merge(spec, json!({"serviceAccountName": null}))));
    node.write(&format!("{MANIFESTS}/class.yaml"), std::fs::read(checkout("deploy/csi/class.yaml")).unwrap());
    let volume = json!({"name": "data", "csi": {"driver": "csi.holdfast.local", "volumeAttributes": {"size": "16Mi"}}});
    let main = json!({"volumeMounts": [{"name": "data", "mountPath": "/data"}]});
    let till = node.add_manifest(&pod("till", IDLE, main, json!({"volumes": [volume]})));
    node.start_agent();
    node.await_running(&till);
    let images = || node.sh(&format!("find {POOL} -name image")).lines().count();
    assert_eq!(images(), 1);

    node.kill_agent();
    let said = node.cli(&format!("reset --force -- --config {CONFIG_FILE}")).checked("reset");
    assert!(said.contains("Removed 2 pods.") && !said.contains("Warning"), "{said}");
    // Only the driver deletes an inline volume.
    assert_eq!((images(), node.sandboxes(&driver).len(), node.mounts("/var/lib/kubelet/").len()), (0, 0, 0));
}
