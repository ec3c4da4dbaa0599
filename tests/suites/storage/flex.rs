//! FlexVolume drivers, which are shell scripts here as they mostly are.

use holdfast_tests::cluster::flex_folder;
use holdfast_tests::prelude::*;

use super::{Disk, boot_offline, claim, read, using, write};

suite!(
    drivers_that_come_late_mount_and_the_controller_or_the_node_attaches;
    holdfast_only:
    flex_volumes_keep_their_data_through_an_offline_power_cut_and_namesakes_stay_apart,
);

const FOLDER: &str = "/var/lib/flex";
const OPTION: &str = r#"option() { printf %s "$2" | sed -n "s|.*\"$1\":\"\([^\"]*\)\".*|\1|p"; }"#;

/// It mounts a folder, named by the option `id`.
const SHARE: &str = r#"
init) echo '{"status": "Success", "capabilities": {"attach": false}}' ;;
mount) from=/var/shares/$(option id "$3"); mkdir -p "$from"; printf %s "$3" >"$from/options"; sync -f /var
    mount --bind "$from" "$2" && echo '{"status": "Success"}' ;;
unmount) umount "$2"; echo '{"status": "Success"}' ;;"#;

/// It attaches the device of the option `device`, and leaves all mounting to the node.
const DISK: &str = r#"
init | detach) echo '{"status": "Success"}' ;;
attach) echo "{\"status\": \"Success\", \"device\": \"$(option device "$2")\"}" ;;"#;

fn script(cases: &str, log: &str) -> String {
    let unsupported = r#"*) echo '{"status": "Not supported"}'; exit 1 ;;"#;
    format!("#!/bin/sh\n{OPTION}\necho $1 >>{log}\ncase $1 in {cases}\n{unsupported}\nesac\n")
}

/// Installs both drivers on the node and beside the controller manager, whose log of calls is returned.
fn install(t: &Scope, node: &Node) -> std::path::PathBuf {
    let log = holdfast_tests::world::folder().join(format!("{}.log", t.namespace()));
    for (name, cases) in [("share", SHARE), ("disk", DISK)] {
        let path = format!("{}~{name}/{name}", t.namespace());
        node.write(&format!("{FOLDER}/{path}"), script(cases, "/var/calls"));
        let draft = tempfile::tempdir_in(holdfast_tests::world::folder()).unwrap().keep();
        let folder = flex_folder().join(&path);
        std::fs::write(draft.join(name), script(cases, &quote(&log))).unwrap();
        sh(&format!("chmod +x {0}/*; mv {0} {1}", quote(draft), quote(folder.parent().unwrap())));
    }
    node.sh("sync -f /var");
    log
}

fn source(t: &Scope, driver: &str, options: Value) -> Value {
    json!({"flexVolume": {"driver": format!("{}/{driver}", t.namespace()), "fsType": "ext4", "options": options}})
}

fn attachments(calls: &str) -> Vec<&str> {
    calls.lines().filter(|it| matches!(*it, "attach" | "detach")).collect()
}

fn drivers_that_come_late_mount_and_the_controller_or_the_node_attaches(t: &Scope) {
    let node = t.boot(t.spec().config(json!({"volumePluginDir": FOLDER})));
    let disk = Disk::new();
    t.create(merge(secret("key", json!({"word": "stoat"})), json!({"type": format!("{}/share", t.namespace())})));
    let share = merge(
        source(t, "share", json!({"id": "a"})),
        json!({"name": "share", "flexVolume": {"secretRef": {"name": "key"}}}),
    );
    let early = t.assign(&node, using("early", &[share], json!({"securityContext": {"fsGroup": 2000}})));
    throughout(1, "it waits for its driver", || node.containers(&early).is_empty());
    let log = install(t, &node);
    let options: Value = serde_json::from_str(&node.exec(&early, "cat /share/options")).unwrap();
    let told = ["secret/word", "pod.name", "readwrite", "mounterArgs.FsGroup"]
        .map(|key| options[format!("kubernetes.io/{key}")].clone());
    assert_eq!(
        (told, node.exec(&early, "stat -c %g /share")),
        (["c3RvYXQ=", "early", "rw", "2000"].map(Value::from), "2000".into())
    );
    t.delete(&early);

    let volume = [claim(t, "data", source(t, "disk", json!({"device": disk.0})))];
    let pod = t.start(&node, using("first", &volume, json!({})));
    write(&node, &pod, "data");
    assert_eq!(t.node_object(&node)["status"]["volumesInUse"], json!([format!("{0}/disk/{0}-data", t.namespace())]));
    t.delete(&pod);
    until("the controller to detach", || attachments(&std::fs::read_to_string(&log).unwrap()) == ["attach", "detach"]);
    assert!(node.mounts("/var/lib/kubelet/p").is_empty() && attachments(&node.read("/var/calls")).is_empty());

    node.configure(|spec| spec.config["enableControllerAttachDetach"] = false.into());
    node.swap_agent(Agent::chosen());
    let is_managed =
        |it: &Value| it["metadata"]["annotations"]["volumes.kubernetes.io/controller-managed-attach-detach"] == "true";
    t.await_node(&node, "left to itself", |it| !is_managed(it));
    let pod = t.start(&node, using("second", &volume, json!({})));
    assert_eq!(read(&node, &pod, "data"), "data");
    t.delete(&pod);
    until("the node to detach", || attachments(&node.read("/var/calls")) == ["attach", "detach"]);
}

fn flex_volumes_keep_their_data_through_an_offline_power_cut_and_namesakes_stay_apart(t: &Scope) {
    let node = t.boot(t.spec().config(json!({"volumePluginDir": FOLDER})));
    let disks = [(); 4].map(|()| Disk::new());
    install(t, &node);
    let on_disk = |index: usize| source(t, "disk", json!({"device": disks[index].0}));
    let named = |name: &str, source| merge(source, json!({"name": name}));
    let volumes = [
        named("share", source(t, "share", json!({"id": "a"}))),
        claim(t, "data", merge(on_disk(0), pinned_to(&node.name))),
    ];
    let pod = t.start(&node, merge(using("till", &volumes, json!({})), offline_mark()));
    let loose = t.start(&node, using("loose", &[claim(t, "loose", on_disk(3))], json!({})));
    let fixed = node.add_manifest(&using("fixed", &[named("own", on_disk(1))], json!({})));
    node.sh(&format!("sync -f {MANIFESTS}"));
    let all = [(&pod, "share"), (&pod, "data"), (&fixed, "own")];
    all.iter().for_each(|(pod, name)| write(&node, pod, name));
    boot_offline(&node, || ());
    assert_eq!(all.map(|(pod, name)| read(&node, pod, name)), ["share", "data", "own"]);
    until("the other to wait", || node.cli_json("why loose")["findings"][0]["cause"] == "VolumeMayHaveMoved");

    let namesake = node.add_manifest(&using("namesake", &[named("own", on_disk(2))], json!({})));
    let twin = node.add_manifest(&using("twin", &[named("own", on_disk(2))], json!({})));
    until("the clash to be named", || {
        ["namesake", "twin"].iter().all(|pod| node.logged("with other options").concat().contains(pod))
    });
    node.sh(&format!("rm {MANIFESTS}/fixed.yaml"));
    assert_eq!([&namesake, &twin].map(|pod| node.exec(pod, "ls /own")), ["lost+found"; 2]);
    node.sh(&format!("rm {MANIFESTS}/namesake.yaml {MANIFESTS}/twin.yaml"));

    // The pod is forced off while the power is out, and the device may by now be another node's.
    node.set_uplink(true);
    node.await_running(&loose);
    t.delete(&pod);
    let pod = loose;
    node.sh("sync -f /var");
    node.cut_power();
    t.api().delete(&format!("{}?gracePeriodSeconds=0", path_of(&pod)));
    let out = json!({"spec": {"taints": [{"key": "node.kubernetes.io/out-of-service", "effect": "NoExecute"}]}});
    t.api().patch(&format!("/api/v1/nodes/{}", node.name), &out);
    t.await_node(&node, "detached", |it| !it["status"]["volumesAttached"].to_string().contains("-loose"));
    node.power_on();
    node.sh(": >/var/calls");
    node.start_runtime();
    node.start_agent();
    until("the pod's folder to go", || !node.remains(&pod).contains(&"folder"));
    assert!(!node.read("/var/calls").contains("waitforattach"));
    until("every mount to go", || node.mounts("/var/lib/kubelet/p").is_empty());
}
