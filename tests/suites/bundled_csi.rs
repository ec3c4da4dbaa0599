//! Pods on the bundled CSI driver, which the bundled registrar introduces.

use holdfast_proto::registration::RegistrationStatus;
use holdfast_proto::registration::registration_client::RegistrationClient;
use holdfast_tests::parts::checkout;
use holdfast_tests::prelude::*;
use holdfast_tests::world::CLOUD_IP;
use holdfast_tests::{block_on, dial};
use nix::sys::signal::Signal;

use crate::csi_driver::rig::{POOL, Rig, order};

suite!(
    a_claim_is_bounded_and_keeps_its_data_through_a_power_cut,
    the_shipped_manifests_provision_copy_enlarge_and_delete_volumes;
    holdfast_only:
    the_registrar_waits_for_its_driver_tells_its_health_and_ends_when_refused,
    a_driver_on_the_host_provisions_and_removes_what_no_claim_came_to_own,
    the_kubelet_gets_an_inline_volume_that_its_pods_group_can_write,
);

fn using(name: &str, claim: &str) -> Value {
    let mounts = json!({"volumeMounts": [{"name": "data", "mountPath": "/data"}]});
    pod(name, IDLE, mounts, json!({"volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": claim}}]}))
}

fn claim(name: &str, size: &str, fields: Value) -> Value {
    let spec = merge(json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": size}}}), fields);
    json!({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": name}, "spec": spec})
}

fn cut_power(node: &Node) {
    // The kubelet starts no pod without its control plane, and does not sync the certificate that it needs to start.
    match Agent::chosen() {
        Agent::Kubelet => drop(node.sh("sync -f /var")),
        Agent::Holdfast(_) => node.set_uplink(false),
    }
    node.cut_power();
    node.power_on();
    node.start_runtime();
    node.start_agent();
}

fn a_claim_is_bounded_and_keeps_its_data_through_a_power_cut(t: &Scope) {
    let node = t.boot(t.spec());
    let name = format!("{}.example", t.namespace());
    let mut rig = Rig::on(&node, &name, &[]);
    let _registrar = rig.registrar(&[]);
    let handle = rig.create(order("ledger", "ext4", 32)).unwrap().volume_id;
    let metadata = json!({"name": name});
    let spec = json!({"attachRequired": false});
    t.api()
        .create(&json!({"apiVersion": "storage.k8s.io/v1", "kind": "CSIDriver", "metadata": metadata, "spec": spec}));
    let csi = json!({"driver": name, "volumeHandle": handle});
    let spec = json!({"accessModes": ["ReadWriteOnce"], "capacity": {"storage": "32Mi"}, "csi": csi, "mountOptions": ["noatime"]});
    let spec = merge(spec, pinned_to(&node.name));
    t.api().create(&json!({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": metadata, "spec": spec}));
    t.await_phase(&t.create(claim("ledger", "32Mi", json!({"volumeName": name, "storageClassName": ""}))), "Bound");

    let pod = t.start(&node, using("till", "ledger"));
    assert!(node.exec(&pod, "grep ' /data ' /proc/mounts").contains("noatime"));
    let filled = node.try_exec(&pod, "dd if=/dev/zero of=/data/fill bs=1M count=33");
    assert!(filled.stderr.contains("No space left"), "{filled:?}");
    node.exec(&pod, "rm /data/fill; sync -f /data; echo sold >/data/entry; sync /data/entry /data");

    cut_power(&node);
    rig.start();
    let _registrar = rig.registrar(&[]);
    assert_eq!(node.exec(&pod, "cat /data/entry"), "sold");
    node.set_uplink(true);
    t.delete(&pod);
    until("the volume's device to go", || rig.devices().is_empty());
    rig.delete(&handle).unwrap();
}

fn the_registrar_waits_for_its_driver_tells_its_health_and_ends_when_refused(t: &Scope) {
    let mut rig = Rig::alone(t, &[]);
    let node = rig.node.clone();
    let socket = "/var/lib/kubelet/plugins_registry/local.example-reg.sock";
    let log = || std::fs::read_to_string(node.log_path("registrar")).unwrap();
    let health = || node.run("curl --silent --output /dev/null --write-out %{http_code} 127.0.0.1:9809/healthz").stdout;
    rig.kill();
    let mut registrar = rig.registrar(&["-v=5", "--http-endpoint=:9809"]);
    until("the registrar to wait", || log().contains("waiting for the driver"));
    assert!(!node.path(socket).exists());
    rig.start();
    until("health", || health() == "200");
    assert_eq!(registrar.stop(Signal::SIGTERM), Some(0));
    assert!(!node.path(socket).exists());

    let mut registrar = rig.registrar(&["--health-port=9809"]);
    until("health", || health() == "200");
    node.sh(&format!("mv {socket} /var/lib/kubelet/aside.sock"));
    assert_eq!(health(), "404");
    node.sh(&format!("touch {socket}"));
    assert_eq!(health(), "500");
    let refusal = RegistrationStatus { plugin_registered: false, error: "not today".into() };
    // The registrar may end before it answers.
    let _ = block_on(async {
        let channel = dial(&node.path("/var/lib/kubelet/aside.sock")).await.unwrap();
        RegistrationClient::new(channel).notify_registration_status(refusal).await
    });
    assert_eq!(registrar.wait(), Some(1));
    assert!(log().contains("refused local.example: not today"), "{}", log());
}

/// Creates the objects of these files of `deploy/csi`, each after `adapt` has seen it.
fn deploy(t: &Scope, files: &[&str], mut adapt: impl FnMut(&mut Value)) {
    for file in files {
        for mut object in t.cluster().objects_in(&checkout("deploy/csi").join(file)) {
            adapt(&mut object);
            t.api().create(&object);
        }
    }
}

fn volume_of(t: &Scope, claim: &Value) -> Value {
    let name = t.await_phase(claim, "Bound")["spec"]["volumeName"].clone();
    t.api().get(&format!("/api/v1/persistentvolumes/{}", text(&name)))
}

/// Each attempt is a dry run, under the driver's account as a token from another node shows it.
fn assert_another_nodes_driver_is_kept_off(t: &Scope, claim: &Value, volume: &Value) {
    let stolen = format!("{}-stolen", t.namespace());
    let stolen_node = t.api().create(&json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": stolen}}));
    let kubectl = t.cluster().kubectl();
    let token = sh(&format!(
        "{kubectl} -n kube-system create token holdfast-csi --bound-object-kind Node --bound-object-name {stolen}"
    ));
    let api = holdfast_tests::api::Api::new(&holdfast_tests::cluster::authority(), &token);
    let status = |method, path: &str, body: Value| {
        let (status, answer) = api.request(method, &format!("{path}?dryRun=All"), &body).unwrap();
        assert!(status < 300 || text(&answer["message"]).contains("ValidatingAdmissionPolicy"), "{answer}");
        status
    };
    let of_volume = format!("/api/v1/persistentvolumes/{}", text(&volume["metadata"]["name"]));
    let of_claim = path_of(claim);
    let label = json!({"metadata": {"labels": {"csi.holdfast.local/node": stolen}}});
    let handed_back = json!({"metadata": {"annotations": {"volume.kubernetes.io/selected-node": null}}});
    assert_eq!(status("DELETE", &of_volume, Value::Null), 403);
    assert_eq!(status("PATCH", &of_volume, label.clone()), 403);
    assert_eq!(status("PATCH", &of_claim, handed_back), 403);
    assert_eq!(
        status("PATCH", &format!("{of_claim}/status"), json!({"status": {"capacity": {"storage": "1Gi"}}})),
        403
    );

    let term = json!({"matchExpressions": [{"key": "csi.holdfast.local/node", "operator": "In", "values": [stolen]}]});
    let spec = json!({"csi": {"volumeHandle": "pvc-1"}, "claimRef": {"uid": "1"}, "nodeAffinity": {"required": {"nodeSelectorTerms": [term]}}});
    let own = merge(json!({"metadata": {"name": "pvc-1"}, "spec": merge(volume["spec"].clone(), spec)}), label);
    for (change, expected) in [
        (json!({}), 201),
        (json!({"nodeAffinity": volume["spec"]["nodeAffinity"]}), 403),
        (json!({"csi": {"nodePublishSecretRef": {"namespace": "kube-system", "name": "key"}}}), 403),
        (json!({"csi": null, "hostPath": {"path": "/"}}), 403),
        (json!({"claimRef": null}), 403),
        (json!({"csi": {"volumeHandle": "of-another-driver"}}), 403),
    ] {
        assert_eq!(status("POST", "/api/v1/persistentvolumes", merge(own.clone(), json!({"spec": change}))), expected);
    }
    let foreign = json!({"metadata": {"annotations": {"pv.kubernetes.io/provisioned-by": "other.example"}}});
    assert_eq!(status("POST", "/api/v1/persistentvolumes", merge(own, foreign)), 403);
    t.delete(&stolen_node);
}

fn the_shipped_manifests_provision_copy_enlarge_and_delete_volumes(t: &Scope) {
    let node = t.boot(t.spec());
    let here = json!({"kubernetes.io/hostname": node.name});
    node.import(&crate::shipped::package("oci")[0]);
    node.sh("sync -f /var");
    deploy(t, &["role.yaml", "policy.yaml", "volume-policy.yaml", "class.yaml", "daemonset.yaml"], |object| {
        let Some(pod) = object.pointer_mut("/spec/template/spec") else { return };
        pod["nodeSelector"] = here.clone();
        // This node has no kube-proxy to serve the API's Service.
        let env = pod["containers"][0]["env"].as_array_mut().unwrap();
        env.push(json!({"name": "KUBERNETES_SERVICE_HOST", "value": CLOUD_IP}));
        env.push(json!({"name": "KUBERNETES_SERVICE_PORT", "value": "6443"}));
    });
    t.await_node(&node, "the driver's label", |it| it["metadata"]["labels"]["csi.holdfast.local/node"] == *node.name);
    let scheduled = |name: &str| t.create(merge(using(name, name), json!({"spec": {"nodeSelector": here}})));
    let of_class =
        |name, size, fields| t.create(claim(name, size, merge(json!({"storageClassName": "holdfast"}), fields)));

    let ledger = of_class("ledger", "32Mi", json!({}));
    let till = t.await_ready(&scheduled("ledger"));
    node.exec(&till, "echo sold >/data/entry");
    let volume = volume_of(t, &ledger);
    assert_eq!(
        json!([volume["spec"]["capacity"]["storage"], volume["spec"]["csi"]["fsType"]]),
        json!(["32Mi", "ext4"])
    );

    assert_another_nodes_driver_is_kept_off(t, &ledger, &volume);

    // A new container of the driver must find the devices and mounts that the old one made.
    let query = "labelSelector=k8s-app%3Dholdfast-csi";
    let driver = t.api().get(&format!("/api/v1/namespaces/kube-system/pods?{query}"))["items"][0].clone();
    t.delete(&merge(driver, json!({"apiVersion": "v1", "kind": "Pod"})));

    let copy = of_class("copy", "32Mi", json!({"dataSource": {"kind": "PersistentVolumeClaim", "name": "ledger"}}));
    let reader = t.await_ready(&scheduled("copy"));
    assert_eq!(node.exec(&reader, "cat /data/entry"), "sold");
    t.delete(&reader);
    t.patch(&copy, json!({"spec": {"resources": {"requests": {"storage": "64Mi"}}}}));
    t.await_that(&copy, "enlarged", |it| it["status"]["capacity"]["storage"] == "64Mi");
    let copied = volume_of(t, &copy);
    assert_eq!(copied["spec"]["capacity"]["storage"], "64Mi");
    let reader = t.await_ready(&scheduled("copy"));
    assert_eq!(node.exec(&reader, "head -c 40000000 /dev/zero >/data/fill; cat /data/entry"), "sold");

    // The PersistentVolume goes first, and its data must still go with it.
    t.api().delete(&path_of(&copied));
    [&reader, &copy, &copied].into_iter().for_each(|object| t.delete(object));
    assert_eq!(node.sh(&format!("ls {POOL}/volumes")), text(&volume["metadata"]["name"]));

    let huge = of_class("huge", "1Ti", json!({}));
    let waiting = scheduled("huge");
    t.await_complaint(&huge, &[&node.name, "is full"]);
    t.delete(&waiting);

    node.exec(&till, "sync /data/entry /data");
    cut_power(&node);
    assert_eq!(node.exec(&till, "cat /data/entry"), "sold");
    node.set_uplink(true);
    [&till, &ledger].into_iter().for_each(|object| t.delete(object));
    t.await_that(&volume, "deleted by the driver", Value::is_null);
    assert_eq!(node.sh(&format!("ls {POOL}/volumes")), "");
}

fn a_driver_on_the_host_provisions_and_removes_what_no_claim_came_to_own(t: &Scope) {
    let node = t.standalone(t.spec());
    let name = format!("{}.example", t.namespace());
    let rig = Rig::on(&node, &name, &["--provision", &format!("--kubeconfig={}", t.cluster().admin.display())]);
    let class = json!({"provisioner": name, "reclaimPolicy": "Retain", "volumeBindingMode": "WaitForFirstConsumer"});
    let head = json!({"apiVersion": "storage.k8s.io/v1", "kind": "StorageClass", "metadata": {"name": name}});
    t.api().create(&merge(head, class));
    let choose = |claim: &Value| {
        t.patch(claim, json!({"metadata": {"annotations": {"volume.kubernetes.io/selected-node": node.name}}}));
    };
    let kept = t.create(claim("kept", "16Mi", json!({"storageClassName": name, "volumeMode": "Block"})));
    choose(&kept);
    let volume = volume_of(t, &kept);
    let handle = text(&volume["spec"]["csi"]["volumeHandle"]);
    assert_eq!(volume["spec"]["volumeMode"], "Block");
    let record = format!("{POOL}/volumes/{handle}/record.json");
    until("the volume to be settled", || node.read(&record).contains(r#""provisional":false"#));
    [&kept, &volume].into_iter().for_each(|object| t.delete(object));

    // With its PersistentVolume's name taken, a volume stays as a crash between the two steps would leave it.
    let blocked = t.create(claim("blocked", "16Mi", json!({"storageClassName": name})));
    let taken = json!({"name": format!("pvc-{}", text(&blocked["metadata"]["uid"]))});
    let spec = json!({"accessModes": ["ReadOnlyMany"], "capacity": {"storage": "1"}, "hostPath": {"path": "/none"}});
    t.api().create(&json!({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": taken, "spec": spec}));
    choose(&blocked);
    t.await_complaint(&blocked, &["already exists"]);
    assert_eq!(rig.volumes().len(), 2);
    t.delete(&blocked);
    until("only the retained volume to be left", || rig.volumes() == [(handle.into(), 16)]);
}

fn the_kubelet_gets_an_inline_volume_that_its_pods_group_can_write(t: &Scope) {
    let node = t.boot(NodeSpec { agent: Agent::Kubelet, ..t.spec() });
    let name = format!("{}.example", t.namespace());
    let rig = Rig::on(&node, &name, &[]);
    let _registrar = rig.registrar(&[]);
    deploy(t, &["class.yaml"], |object| object["metadata"]["name"] = name.as_str().into());
    let volume = json!({"name": "data", "csi": {"driver": name, "volumeAttributes": {"size": "20Mi"}}});
    let spec = json!({"volumes": [volume], "securityContext": {"runAsUser": 1000, "fsGroup": 2000}});
    let pod = t.start(&node, merge(using("scratch", ""), json!({"spec": spec})));
    let filled = node.try_exec(&pod, "dd if=/dev/zero of=/data/fill bs=1M count=21");
    assert!(filled.stderr.contains("No space left"), "{filled:?}");
    t.delete(&pod);
    until("the volume to go", || node.sh(&format!("ls {POOL}/inline")).is_empty());
}
