//! Where pods come from: the API server, a folder and a URL.

use holdfast_tests::doubles::WebServer;
use holdfast_tests::prelude::*;

suite!(
    a_pod_that_the_scheduler_places_runs,
    a_pod_removed_by_force_is_stopped,
    a_pod_deleted_while_the_agent_was_down_is_stopped,
    a_standalone_node_follows_its_manifest_folder,
    a_standalone_node_follows_its_manifest_url_and_outlasts_its_errors,
    a_static_pod_has_a_mirror_that_follows_its_manifest,
    a_deleted_mirror_comes_back_and_its_pod_runs_on;
    holdfast_only:
    a_manifest_that_is_deleted_and_put_back_restarts_its_pod_and_an_editors_save_does_not,
);

fn site(name: &str, word: &str) -> Value {
    pod(name, &serving(&format!("echo {word}")), json!({}), json!({}))
}

fn await_word(node: &Node, pod: &Value, word: &str) {
    until(word, || node.page_of(pod).as_deref() == Some(word));
}

fn a_pod_that_the_scheduler_places_runs(t: &Scope) {
    let node = t.node();
    let selector = json!({"nodeSelector": {"kubernetes.io/hostname": node.name}});
    let placed = t.await_ready(&t.create(pod("placed", IDLE, json!({}), selector)));
    assert_eq!(placed["spec"]["nodeName"], node.name);
}

fn a_pod_removed_by_force_is_stopped(t: &Scope) {
    let node = t.node();
    let pod = t.start(&node, idle_pod("forced"));
    t.api().delete(&format!("{}?gracePeriodSeconds=0", path_of(&pod)));
    until("the container's end", || node.running(&pod).is_none());
}

fn a_pod_deleted_while_the_agent_was_down_is_stopped(t: &Scope) {
    let node = t.boot(t.spec());
    let [kept, dropped] =
        ["kept", "dropped"].map(|name| t.assign(&node, idle_pod(name))).map(|pod| t.await_ready(&pod));
    let container = node.running(&kept);
    node.kill_agent();
    t.api().delete(&format!("{}?gracePeriodSeconds=0", path_of(&dropped)));
    node.start_agent();
    until("the container's end", || node.running(&dropped).is_none());
    assert_eq!(node.running(&kept), container);
}

fn a_standalone_node_follows_its_manifest_folder(t: &Scope) {
    let node = t.standalone(t.spec());
    let early = node.add_manifest(&site("early", "one"));
    node.write(&format!("{MANIFESTS}/.hidden.yaml"), idle_pod("hidden").to_string());
    node.start_agent();
    await_word(&node, &early, "one");
    await_word(&node, &node.add_manifest(&site("late", "two")), "two");
    await_word(&node, &node.add_manifest(&site("early", "three")), "three");
    node.sh(&format!("rm {MANIFESTS}/early.yaml"));
    until("the removed pod's end", || node.running(&early).is_none());
    assert!(node.running(&node.static_pod("late")).is_some());
    assert!(node.sandboxes(&node.static_pod("hidden")).is_empty());
}

fn a_standalone_node_follows_its_manifest_url_and_outlasts_its_errors(t: &Scope) {
    let server = WebServer::start(&site("remote", "one").to_string());
    let source = json!({
        "staticPodURL": server.url().replace("//", "//clerk:ot%40ter@") + "/pods",
        "staticPodURLHeader": {"X-Site": ["north"]},
        "httpCheckFrequency": "1s",
    });
    let node = t.standalone(t.spec().config(source));
    node.start_agent();
    let remote = node.static_pod("remote");
    await_word(&node, &remote, "one");
    let request = &server.requests()[0];
    assert!(request.starts_with("get /pods ") && request.contains("x-site: north"), "{request}");
    assert!(request.contains(&"authorization: Basic Y2xlcms6b3RAdGVy".to_lowercase()), "{request}");

    let container = node.running(&remote);
    server.answer(500, "");
    let asked = server.requests().len();
    until("three failed requests", || server.requests().len() > asked + 3);
    assert_eq!((node.logged("answered 500").len(), node.logged("clerk").len()), (1, 0));
    assert_eq!(node.running(&remote), container);

    server.answer(200, &json!({"apiVersion": "v1", "kind": "PodList", "items": [site("other", "two")]}).to_string());
    await_word(&node, &node.static_pod("other"), "two");
    until("the dropped pod's end", || node.running(&remote).is_none());
}

fn a_static_pod_has_a_mirror_that_follows_its_manifest(t: &Scope) {
    let node = t.node();
    let mirror = t.await_ready(&node.add_manifest(&site("mirrored", "one")));
    let annotation =
        |pod: &Value, key: &str| pod["metadata"]["annotations"][format!("kubernetes.io/config.{key}")].clone();
    let hash = annotation(&mirror, "hash");
    assert!(hash.is_string());
    assert_eq!(annotation(&mirror, "mirror"), hash);
    assert_eq!(annotation(&mirror, "source"), "file");
    assert_eq!(mirror["metadata"]["ownerReferences"][0]["uid"], t.node_object(&node)["metadata"]["uid"]);

    node.add_manifest(&site("mirrored", "two"));
    t.await_that(&mirror, "a new hash", |pod| is_ready(pod) && annotation(pod, "hash") != hash);
    node.sh(&format!("rm {MANIFESTS}/mirrored.yaml"));
    t.await_that(&mirror, "gone", Value::is_null);
}

fn a_deleted_mirror_comes_back_and_its_pod_runs_on(t: &Scope) {
    let node = t.node();
    let mirror = t.await_ready(&node.add_manifest(&idle_pod("stubborn")));
    let container = node.running(&mirror);
    t.api().delete(&path_of(&mirror));
    t.await_that(&mirror, "made again", |pod| is_ready(pod) && pod["metadata"]["uid"] != mirror["metadata"]["uid"]);
    assert_eq!(node.running(&mirror), container);
    node.sh(&format!("rm {MANIFESTS}/stubborn.yaml"));
}

fn a_manifest_that_is_deleted_and_put_back_restarts_its_pod_and_an_editors_save_does_not(t: &Scope) {
    let node = t.node();
    let manifest = idle_pod("reissued");
    let mirror = t.await_ready(&node.add_manifest(&manifest));
    let file = node.path(&format!("{MANIFESTS}/reissued.yaml"));
    let container = node.running(&mirror);
    let backup = file.with_extension("yaml~");
    std::fs::rename(&file, &backup).unwrap();
    std::fs::write(&file, manifest.to_string()).unwrap();
    std::fs::remove_file(&backup).unwrap();
    throughout(3, "it runs on", || node.running(&mirror) == container);

    std::fs::remove_file(&file).unwrap();
    std::fs::write(&file, manifest.to_string()).unwrap();
    assert_eq!(main_status(&t.await_restart(&mirror))["restartCount"], 1);
    std::fs::remove_file(&file).unwrap();
}
