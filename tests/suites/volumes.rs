//! The volumes that the agent provides itself.

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use holdfast_tests::prelude::*;

suite!(
    a_volume_can_be_mounted_inside_a_read_only_one,
    an_empty_dir_is_on_disk_or_in_memory_and_goes_with_its_pod,
    a_host_path_is_the_nodes_own_and_outlives_the_pod,
    a_host_path_of_the_wrong_type_holds_the_pod_back,
    a_config_map_gives_its_items_with_their_modes,
    a_pod_waits_for_a_config_map_unless_it_is_optional,
    updates_are_atomic_and_follow_the_api,
    a_secret_is_in_memory_and_read_only,
    the_downward_api_gives_fields_and_follows_labels,
    a_projected_volume_joins_its_sources_and_a_token_bound_to_the_pod,
    a_sub_path_shows_one_part_of_its_volume,
    a_sub_path_cannot_leave_its_volume;
    holdfast_only:
    the_end_of_a_sub_path_leaves_the_hosts_mounts_below_it_alone,
    a_tree_of_any_depth_is_measured_and_removed,
);

/// A pod with this one volume at `/v`.
fn with(name: &str, source: Value) -> Value {
    let mounts = json!({"volumeMounts": [{"name": "v", "mountPath": "/v"}]});
    pod(name, IDLE, mounts, json!({"volumes": [merge(json!({"name": "v"}), source)]}))
}

const FILESYSTEM: &str = "awk '$2 == \"/v\" { print $3 }' /proc/mounts";

fn an_empty_dir_is_on_disk_or_in_memory_and_goes_with_its_pod(t: &Scope) {
    let node = t.node();
    for (medium, filesystem) in [("", "ext4"), ("Memory", "tmpfs")] {
        let pod = t.start(&node, with(filesystem, json!({"emptyDir": {"medium": medium}})));
        assert_eq!(
            node.exec(&pod, &format!("{FILESYSTEM}; stat -c %a /v | tail -c 4; ls -A /v; >/v/note")),
            format!("{filesystem}\n777")
        );
        let folder =
            format!("/var/lib/kubelet/pods/{}/volumes/kubernetes.io~empty-dir/v", text(&pod["metadata"]["uid"]));
        assert!(node.path(&folder).join("note").exists());
        t.delete(&pod);
        node.await_no_remains(&pod);
    }
}

fn a_host_path_is_the_nodes_own_and_outlives_the_pod(t: &Scope) {
    let node = t.node();
    let folder = format!("/var/lib/{}/with space", t.namespace());
    let pod = t.start(&node, with("writer", json!({"hostPath": {"path": folder, "type": "DirectoryOrCreate"}})));
    node.exec(&pod, "echo kept >/v/note");
    t.delete(&pod);
    node.await_no_remains(&pod);
    assert_eq!(node.read(&format!("{folder}/note")), "kept\n");
}

fn a_host_path_of_the_wrong_type_holds_the_pod_back(t: &Scope) {
    let node = t.node();
    let path = format!("/var/lib/{}", t.namespace());
    node.write(&path, "a file");
    let pod = t.assign(&node, with("picky", json!({"hostPath": {"path": path, "type": "Directory"}})));
    t.await_complaint(&pod, &[&path]);
    assert!(node.containers(&pod).is_empty());
    node.sh(&format!("rm {path}; mkdir {path}"));
    t.await_ready(&pod);
}

fn a_config_map_gives_its_items_with_their_modes(t: &Scope) {
    let node = t.node();
    t.create(merge(
        config_map("settings", json!({"shop": "north", "unused": "x"})),
        json!({"binaryData": {"raw": "AP8="}}),
    ));
    let items = json!([{"key": "shop", "path": "deep/name", "mode": 0o400}, {"key": "raw", "path": "raw"}]);
    let pod = t.start(&node, with("reader", json!({"configMap": {"name": "settings", "items": items}})));
    let seen = node.exec(&pod, "cd /v; echo * $(cat deep/name) $(stat -Lc %a deep/name raw) $(od -An -tx1 raw)");
    assert_eq!(seen, "deep raw north 400 644 00 ff");
}

fn a_pod_waits_for_a_config_map_unless_it_is_optional(t: &Scope) {
    let node = t.node();
    let strict = t.assign(&node, with("strict", json!({"configMap": {"name": "belated"}})));
    let lenient = t.start(&node, with("lenient", json!({"configMap": {"name": "belated", "optional": true}})));
    assert_eq!(node.exec(&lenient, "ls /v"), "");
    t.await_complaint(&strict, &["belated"]);
    t.create(config_map("belated", json!({"shop": "north"})));
    assert_eq!(node.exec(&t.await_ready(&strict), "cat /v/shop"), "north");
    until("the optional file", || node.try_exec(&lenient, "cat /v/shop").stdout == "north");
}

fn updates_are_atomic_and_follow_the_api(t: &Scope) {
    let node = t.node();
    let settings = t.create(config_map("settings", json!({"a": "1", "b": "1", "old": "x"})));
    let pod = t.start(&node, with("reader", json!({"configMap": {"name": "settings"}})));
    // Readers depend on this shape: every file is reached through one link, which is replaced in one step.
    assert_eq!(node.exec(&pod, "readlink /v/a"), "..data/a");
    let first = node.exec(&pod, "readlink /v/..data");
    t.patch(&settings, json!({"data": {"a": "2", "b": "2", "old": null, "new": "x"}}));
    until("the update", || {
        let pair = node.try_exec(&pod, "cd /v/..data/; cat a b").stdout;
        assert!(pair != "12" && pair != "21", "a reader saw half an update");
        pair == "22" && node.exec(&pod, "cd /v; echo *") == "a b new"
    });
    until("the old version to go", || node.try_exec(&pod, &format!("test -e /v/{first}")).code != Some(0));
    assert_eq!(main_status(&t.current(&pod))["restartCount"], 0);
}

fn a_secret_is_in_memory_and_read_only(t: &Scope) {
    let node = t.node();
    let login = t.create(secret("login", json!({"word": "marten"})));
    let pod = t.start(&node, with("reader", json!({"secret": {"secretName": "login", "defaultMode": 0o440}})));
    assert_eq!(node.exec(&pod, &format!("{FILESYSTEM}; stat -Lc %a /v/word; cat /v/word")), "tmpfs\n440\nmarten");
    assert!(node.try_exec(&pod, "touch /v/new").stderr.contains("Read-only"));
    t.patch(&login, json!({"stringData": {"word": "stoat"}}));
    until("the new word", || node.try_exec(&pod, "cat /v/word").stdout == "stoat");
    assert!(!node.agent_log().contains("marten"));
}

fn the_downward_api_gives_fields_and_follows_labels(t: &Scope) {
    let node = t.node();
    let items = json!([
        {"path": "name", "fieldRef": {"fieldPath": "metadata.name"}},
        {"path": "labels", "fieldRef": {"fieldPath": "metadata.labels"}},
        {"path": "memory", "resourceFieldRef": {"containerName": "main", "resource": "limits.memory", "divisor": "1Mi"}},
    ]);
    let mut pod = merge(
        with("aware", json!({"downwardAPI": {"items": items}})),
        json!({"metadata": {"labels": {"tier": "front"}}}),
    );
    pod["spec"]["containers"][0]["resources"] = json!({"limits": {"memory": "64Mi"}});
    let pod = t.start(&node, pod);
    assert_eq!(node.exec(&pod, "cd /v; echo $(cat name) $(cat labels) $(cat memory)"), "aware tier=\"front\" 64");
    t.patch(&pod, json!({"metadata": {"labels": {"age": "new"}}}));
    until("the new label", || node.try_exec(&pod, "cat /v/labels").stdout == "age=\"new\"\ntier=\"front\"");
}

fn a_projected_volume_joins_its_sources_and_a_token_bound_to_the_pod(t: &Scope) {
    let node = t.node();
    t.create(config_map("settings", json!({"shop": "north"})));
    t.create(secret("login", json!({"word": "ferret"})));
    let sources = json!([
        {"configMap": {"name": "settings"}},
        {"secret": {"name": "login"}},
        {"downwardAPI": {"items": [{"path": "name", "fieldRef": {"fieldPath": "metadata.name"}}]}},
        {"serviceAccountToken": {"path": "token", "audience": "vault", "expirationSeconds": 600}},
    ]);
    let pod = t.start(&node, with("joined", json!({"projected": {"sources": sources}})));
    assert_eq!(node.exec(&pod, &format!("{FILESYSTEM}; cd /v; cat shop word name")), "tmpfs\nnorthferretjoined");

    let token = node.exec(&pod, "cat /v/token");
    let spec = json!({"token": token, "audiences": ["vault"]});
    let review =
        t.api().create(&json!({"apiVersion": "authentication.k8s.io/v1", "kind": "TokenReview", "spec": spec}));
    let user = &review["status"]["user"];
    assert_eq!(user["username"], format!("system:serviceaccount:{}:default", t.namespace()));
    assert_eq!(user["extra"]["authentication.kubernetes.io/pod-uid"][0], pod["metadata"]["uid"]);
    let claims = BASE64_URL_SAFE_NO_PAD.decode(token.split('.').nth(1).unwrap()).unwrap();
    let claims: Value = serde_json::from_slice(&claims).unwrap();
    assert_eq!(claims["exp"].as_u64().unwrap() - claims["iat"].as_u64().unwrap(), 600);
    assert_eq!(node.exec(&pod, "cd /var/run/secrets/kubernetes.io/serviceaccount; echo *"), "ca.crt namespace token");
}

fn a_sub_path_shows_one_part_of_its_volume(t: &Scope) {
    let node = t.node();
    t.create(config_map("settings", json!({"shop": "north"})));
    let mounts = json!({"volumeMounts": [
        {"name": "scratch", "mountPath": "/whole"},
        {"name": "scratch", "mountPath": "/part", "subPath": "made/here"},
        {"name": "settings", "mountPath": "/etc/shop", "subPath": "shop"},
    ]});
    let volumes = json!([{"name": "scratch", "emptyDir": {}}, {"name": "settings", "configMap": {"name": "settings"}}]);
    let pod = t.start(&node, pod("partial", IDLE, mounts, json!({"volumes": volumes})));
    assert_eq!(node.exec(&pod, "cp /etc/shop /part/copy; cat /whole/made/here/copy"), "north");
    t.delete(&pod);
    node.await_no_remains(&pod);
}

fn a_sub_path_cannot_leave_its_volume(t: &Scope) {
    let node = t.node();
    let outside = format!("/var/lib/{}", t.namespace());
    node.write(&format!("{outside}/private"), "the node's own");
    let climb = format!("../../../../../../../..{outside}");
    for (name, target, sub_path) in
        [("absolute", &outside, "link"), ("relative", &climb, "link"), ("creating", &outside, "link/new")]
    {
        let whole = json!({"volumeMounts": [{"name": "v", "mountPath": "/v"}]});
        let init = container("plant", &format!("ln -s {target} /v/link"), whole);
        let part = json!({"volumeMounts": [{"name": "v", "mountPath": "/v", "subPath": sub_path}]});
        let spec = json!({"initContainers": [init], "volumes": [{"name": "v", "emptyDir": {}}]});
        let pod = t.assign(&node, pod(name, IDLE, part, spec));
        t.await_that(&pod, "held back", |pod| waiting(pod, "message").contains("subPath"));
        assert_eq!(node.running(&pod), None);
        t.delete(&pod);
    }
    assert_eq!(node.sh(&format!("ls {outside}")), "private");
}

fn a_volume_can_be_mounted_inside_a_read_only_one(t: &Scope) {
    let node = t.node();
    t.create(config_map("settings", json!({"shop": "north"})));
    t.create(secret("login", json!({"word": "stoat"})));
    let mounts = json!([{"name": "outer", "mountPath": "/app"}, {"name": "inner", "mountPath": "/app/deep/login"}]);
    let volumes = json!([{"name": "outer", "configMap": {"name": "settings"}}, {"name": "inner", "secret": {"secretName": "login"}}]);
    let pod = t.start(&node, pod("nested", IDLE, json!({"volumeMounts": mounts}), json!({"volumes": volumes})));
    assert_eq!(node.exec(&pod, "cat /app/shop /app/deep/login/word"), "northstoat");
}

fn the_end_of_a_sub_path_leaves_the_hosts_mounts_below_it_alone(t: &Scope) {
    let node = t.node();
    let top = format!("/var/tmp/{}", t.namespace());
    node.sh(&format!("mkdir -p {top}/media/disk"));
    let mounts = json!({"volumeMounts": [{"name": "v", "mountPath": "/v", "subPath": "media"}]});
    let pod =
        t.start(&node, pod("viewer", IDLE, mounts, json!({"volumes": [{"name": "v", "hostPath": {"path": top}}]})));
    node.sh(&format!("mount -t tmpfs disk {top}/media/disk; printf kept >{top}/media/disk/file"));
    t.delete(&pod);
    node.await_no_remains(&pod);
    assert_eq!(node.read(&format!("{top}/media/disk/file")), "kept");
}

fn a_tree_of_any_depth_is_measured_and_removed(t: &Scope) {
    let node = t.boot(crate::eviction::watchful(t));
    let pod = t.start(&node, with("deep", json!({"emptyDir": {"sizeLimit": "150Mi"}})));
    // Moving the tree nests it a hundred levels at a time, so that no path is long.
    let nest = "cd /v; p=$(printf 'd/%.0s' $(seq 99)); mkdir t; head -c 100000000 /dev/zero >t/file
        for _ in $(seq 150); do mkdir -p n/$p; mv t n/$p; mv n t; done";
    node.try_exec(&pod, nest);
    assert_eq!(t.await_phase(&pod, "Failed")["status"]["reason"], "Evicted");
    t.delete(&pod);
    node.await_no_remains(&pod);
}
