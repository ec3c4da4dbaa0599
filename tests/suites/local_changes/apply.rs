//! `apply` and `delete`.

use holdfast_tests::parts::checkout;
use holdfast_tests::prelude::*;

use super::{assert_refused, await_agent, content, done, file, local_pod, till};
use crate::csi_driver::rig::Rig;
use crate::offline::{STORE, black_out, boot_offline};

suite!(; holdfast_only:
    local_objects_and_the_clusters_of_the_same_names_never_meet,
    what_is_applied_offline_outlasts_a_power_cut_and_so_does_its_deletion,
    a_request_with_any_fault_changes_nothing,
    a_damaged_record_stops_no_pod_until_it_is_deleted,
);

fn local_objects_and_the_clusters_of_the_same_names_never_meet(t: &Scope) {
    let node = t.boot(t.spec());
    let namespace = t.namespace();
    let allocatable = |node: &Value| ["cpu", "pods"].map(|it| text(&node["status"]["allocatable"][it]).to_owned());
    let whole = allocatable(&t.node_object(&node));
    t.create(config_map("prices", json!({"tea": "dear"})));
    t.create(secret("login", json!({"word": "beaver"})));
    let theirs = t.start(&node, till(&format!("echo theirs; {IDLE}"), json!({})));
    let named = json!([{"name": "NS", "valueFrom": {"fieldRef": {"fieldPath": "metadata.namespace"}}}]);
    let main = json!({"resources": {"requests": {"cpu": "250m"}}, "env": named});
    let manifest = till(&format!("echo ours $NS; {IDLE}"), main);
    let ours = local_pod(namespace, "till");
    let apply = |documents: &[&Value]| format!("apply -n {namespace} {}", file(&node, documents));
    let prices = config_map("prices", json!({"tea": "cheap"}));
    let login = secret("login", json!({"word": "otter"}));

    assert_refused(&node, &apply(&[&manifest, &prices]), 1, "secret \"login\" not found among the local objects");
    assert_refused(&node, &format!("delete pod till -n {namespace}"), 4, "there is no local pod");
    done(&node, &apply(&[&manifest, &prices, &login]));
    assert_eq!([content(&node, &ours), content(&node, &theirs)], ["cheap otter", "dear beaver"]);
    let left = [
        format!("{}m", whole[0].parse::<u32>().unwrap() * 1000 - 250),
        (whole[1].parse::<u32>().unwrap() - 1).to_string(),
    ];
    t.await_node(&node, "less allocatable", |it| allocatable(it) == left);
    assert_refused(&node, "logs till", 4, "ambiguous");
    assert_eq!(done(&node, &format!("logs {namespace}.local/till")), format!("ours {namespace}"));
    assert_eq!(sh(&format!("{} logs -n {namespace} till", t.cluster().kubectl())), "theirs");
    assert_eq!(
        items(&t.api().get(&format!("/api/v1/pods?fieldSelector=spec.nodeName={}", node.name))["items"]).len(),
        1
    );

    done(&node, &apply(&[&config_map("prices", json!({"tea": "free"})), &secret("private", json!({"k": "v"}))]));
    until("the edit", || content(&node, &ours) == "free otter");
    assert_eq!(content(&node, &theirs), "dear beaver");
    let asking =
        t.assign(&node, pod("asking", IDLE, json!({"envFrom": [{"secretRef": {"name": "private"}}]}), json!({})));
    t.await_that(&asking, "kept waiting", |pod| waiting(pod, "message").contains("secret \"private\" not found"));

    let container = node.await_running(&theirs);
    assert_eq!(done(&node, "delete till"), format!("pod {namespace}.local/till deleted"));
    assert_eq!((node.sandboxes(&ours), node.running(&theirs)), (vec![], Some(container)));
    t.await_node(&node, "all allocatable", |it| allocatable(it) == whole);
    assert_eq!(node.logged("cannot"), [""; 0]);
}

fn what_is_applied_offline_outlasts_a_power_cut_and_so_does_its_deletion(t: &Scope) {
    let node = t.boot(t.spec());
    let mut rig = Rig::on(&node, "csi.holdfast.local", &[]);
    let registrar = rig.registrar(&[]);
    node.set_uplink(false);
    let terms = json!({"storageClassName": "holdfast", "resources": {"requests": {"storage": "16Mi"}}});
    let claim =
        json!({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": "ledger"}, "spec": terms});
    let mut manifest = till(IDLE, json!({}));
    let volume = json!({"name": "ledger", "persistentVolumeClaim": {"claimName": "ledger"}});
    manifest["spec"]["volumes"].as_array_mut().unwrap().push(volume);
    let mounts = manifest["spec"]["containers"][0]["volumeMounts"].as_array_mut().unwrap();
    mounts.push(json!({"name": "ledger", "mountPath": "/ledger"}));
    let prices = config_map("prices", json!({"tea": "2"}));
    let pod = local_pod("default", "till");
    let all = |manifest: &Value, word: &str| {
        file(&node, &[manifest, &prices, &secret("login", json!({"word": word})), &claim])
    };
    done(&node, &format!("apply -f {} {}", quote(checkout("deploy/csi/class.yaml")), all(&manifest, "beaver")));
    node.exec(&pod, "echo sold >/ledger/entry; sync /ledger/entry /ledger");
    let address = node.pod_ip(&pod);
    let said = done(&node, &format!("apply {}", all(&manifest, "capybara")));
    assert_eq!(
        Vec::from_iter(said.lines().filter_map(|it| it.rsplit(' ').next())),
        ["unchanged", "unchanged", "configured", "unchanged"]
    );

    boot_offline(&node);
    drop(registrar);
    rig.start();
    let _registrar = rig.registrar(&[]);
    assert_eq!([content(&node, &pod), node.exec(&pod, "cat /ledger/entry")], ["2 capybara", "sold"]);
    assert_eq!(node.pod_ip(&pod), address);
    assert_eq!(node.run("grep -rlE 'capybara|Y2FweWJhcm' /var/lib/kubelet/holdfast").stdout, "");
    assert_eq!(node.logged("capybara"), [""; 0]);

    assert_refused(&node, "delete pvc ledger", 1, "pod default.local/till could not start again");
    done(&node, &format!("delete {}", all(&manifest, "")));
    assert_eq!((node.sandboxes(&pod), rig.volumes().len()), (vec![], 1));
    done(&node, &format!("apply {}", all(&manifest, "")));
    let first = node.await_running(&pod);
    manifest["spec"]["containers"][0]["env"] = json!([{"name": "EDITION", "value": "second"}]);
    assert!(done(&node, &format!("apply {}", all(&manifest, ""))).starts_with("pod default.local/till replaced"));
    until("its successor", || node.running(&pod).is_some_and(|it| it != first));
    assert_eq!(node.exec(&pod, "echo $EDITION $(cat /ledger/entry)"), "second sold");

    done(&node, "delete pod/till --wait=false");
    boot_offline(&node);
    until("the pod to go", || node.cli_json("apply --list").as_array().is_some_and(|it| it.len() == 5));
    until("its sandbox to go", || node.sandboxes(&pod).is_empty());
}

fn a_request_with_any_fault_changes_nothing(t: &Scope) {
    let node = t.standalone(t.spec());
    assert_refused(&node, "apply --list", 3, "the agent is not running");
    node.start_agent();
    let port = json!({"ports": [{"containerPort": 80, "hostPort": 8080}]});
    node.await_running(&node.add_manifest(&pod("first", IDLE, port.clone(), json!({}))));
    let good = config_map("prices", json!({"tea": "2"}));
    let asking = |main| pod("till", IDLE, main, json!({}));
    let variable = json!({"env": [{"name": "A", "valueFrom": {"configMapKeyRef": {"name": "prices", "key": "cake"}}}]});
    let sysctl = json!({"securityContext": {"sysctls": [{"name": "kernel.msgmax", "value": "1"}]}});
    for (bad, words) in [
        (
            asking(json!({"imagePulPolicy": "Never"})),
            "document 2: pod default.local/till: spec.containers[0].imagePulPolicy",
        ),
        (asking(json!({"resources": {"requests": {"cpu": "4000"}}})), "didn't have enough resource: cpu"),
        (asking(port), "host port 8080 is held by pod default/first"),
        (asking(variable), "couldn't find key cake"),
        (pod("till", IDLE, json!({}), sysctl), "kernel.msgmax"),
        (good.clone(), "is given twice"),
        (json!({"kind": "Deploy\x1b[2Jment"}), "a node can keep only these"),
    ] {
        assert_refused(&node, &format!("apply {}", file(&node, &[&good, &bad])), 1, words);
    }
    assert_refused(&node, "apply -f /run/absent", 1, "/run/absent");
    assert_refused(&node, "apply -f - </dev/null", 1, "holds no document");
    assert_refused(&node, "apply -f - </dev/zero", 1, "larger than the limit");
    assert_refused(&node, "hold 1h", 1, "this node has no cluster");
    let trial =
        node.cli(&format!("apply --dry-run {}", file(&node, &[&asking(json!({"image": "registry.test/absent:1"}))])));
    assert!(trial.stdout.ends_with("created (dry run)\n") && trial.stderr.contains("is not on this node"), "{trial:?}");

    // A disk that takes no record.
    node.sh(&format!("mkdir {STORE}/local-objects; mount -t tmpfs -o ro none {STORE}/local-objects"));
    assert_refused(&node, &format!("apply {}", file(&node, &[&good])), 1, "Read-only file system");
    node.sh(&format!("umount {STORE}/local-objects"));
    done(&node, &format!("apply {}", file(&node, &[&config_map("other", json!({}))])));
    node.kill_agent();
    node.start_agent();
    await_agent(&node);
    assert_eq!(
        node.cli_json("apply --list"),
        json!([{"kind": "ConfigMap", "namespace": "default.local", "name": "other"}])
    );

    node.write(
        "/run/stick/prices.yaml",
        "\u{feff}kind: ConfigMap\r\nmetadata: {name: prices}\r\ndata:\r\n  tea: '2'\r\n",
    );
    node.write("/run/stick/._prices.yaml", "\0\u{5}");
    assert_eq!(done(&node, "apply -f /run/stick"), "configmap default.local/prices created");
    assert_refused(&node, "delete cm other price", 4, "did you mean configmap default.local/prices?");
    assert_eq!(done(&node, "delete cm other price --ignore-not-found"), "configmap default.local/other deleted");
}

fn a_damaged_record_stops_no_pod_until_it_is_deleted(t: &Scope) {
    let node = t.standalone(t.spec());
    let pod = local_pod("default", "till");
    node.start_agent();
    await_agent(&node);
    done(&node, &format!("apply {}", file(&node, &[&idle_pod("till")])));
    black_out(&node);
    node.start_runtime();
    node.start_agent();
    let container = node.await_running(&pod);
    node.kill_agent();
    node.sh(&format!("truncate -s 40 {STORE}/local-pods/*.json"));
    node.start_agent();
    until("the report", || !node.logged("setting the damaged record").is_empty());
    await_agent(&node);
    throughout(2, "it runs on", || node.running(&pod).as_ref() == Some(&container));
    done(&node, "delete till");
    until("it to go", || node.sandboxes(&pod).is_empty());
}
