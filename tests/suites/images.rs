//! Pulling from a real registry.

use holdfast_tests::doubles::SlowRegistry;
use holdfast_tests::image::{layer, private_registry, sha256, start_registry};
use holdfast_tests::prelude::*;

suite!(
    a_missing_image_is_pulled_and_the_policy_decides_about_the_next_time,
    the_policy_never_pulls_nothing,
    a_failed_pull_backs_off_and_succeeds_once_the_image_exists,
    an_image_name_that_cannot_be_parsed_is_reported,
    a_private_image_needs_a_pull_secret_or_a_credential_provider,
    as_many_pulls_run_at_once_as_the_settings_allow,
    a_slow_pull_outlasts_the_request_timeout;
    holdfast_only:
    the_pull_of_a_deleted_pod_makes_way_for_the_next,
    images_come_from_a_separate_service_which_may_start_late,
);

fn push(image: &str, edition: u32) {
    Image::new(image, json!({"Env": ["PATH=/bin", format!("EDITION={edition}")], "Labels": {"name": image}})).push();
}

fn using(name: &str, image: &str, policy: &str) -> Value {
    pod(name, IDLE, json!({"image": image, "imagePullPolicy": policy}), json!({}))
}

fn a_missing_image_is_pulled_and_the_policy_decides_about_the_next_time(t: &Scope) {
    let node = t.node();
    let image = "registry.test/moving:1";
    let edition = |pod: &Value| node.exec(pod, "echo $EDITION");
    push(image, 1);
    let first = t.start(&node, using("first", image, "IfNotPresent"));
    assert_eq!(edition(&first), "1");
    t.await_event(&first, "Pulling");
    t.await_event(&first, "Pulled");
    push(image, 2);
    assert_eq!(edition(&t.start(&node, using("content", image, "IfNotPresent"))), "1");
    assert_eq!(edition(&t.start(&node, using("eager", image, "Always"))), "2");
}

fn the_policy_never_pulls_nothing(t: &Scope) {
    let node = t.node();
    let image = "registry.test/unwanted:1";
    push(image, 1);
    let pod = t.assign(&node, using("abstinent", image, "Never"));
    t.await_that(&pod, "refused", |pod| waiting(pod, "reason") == "ErrImageNeverPull");
    assert!(!node.images().contains(&image.into()));
}

fn a_failed_pull_backs_off_and_succeeds_once_the_image_exists(t: &Scope) {
    start_registry();
    let image = "registry.test/belated:1";
    let pod = t.assign(&t.node(), using("hopeful", image, "IfNotPresent"));
    let held = t.await_that(&pod, "backing off", |pod| waiting(pod, "reason") == "ImagePullBackOff");
    assert!(waiting(&held, "message").contains(image));
    assert_eq!(held["status"]["phase"], "Pending");
    push(image, 1);
    t.await_ready(&pod);
}

fn an_image_name_that_cannot_be_parsed_is_reported(t: &Scope) {
    let pod = t.assign(&t.node(), using("garbled", "registry.test/UPPER::", "IfNotPresent"));
    t.await_that(&pod, "reported", |pod| waiting(pod, "reason") == "InvalidImageName");
}

fn a_private_image_needs_a_pull_secret_or_a_credential_provider(t: &Scope) {
    let flags = [
        "--image-credential-provider-config=/etc/providers.json",
        "--image-credential-provider-bin-dir=/opt/providers",
    ];
    let node = t.prepare(flags.into_iter().fold(t.spec(), NodeSpec::flag));
    let version = "credentialprovider.kubelet.k8s.io/v1";
    let login = json!({"username": "clerk", "password": "otter"});
    let provider =
        json!({"name": "login", "matchImages": ["plugged.test"], "defaultCacheDuration": "1h", "apiVersion": version});
    let config =
        json!({"apiVersion": "kubelet.config.k8s.io/v1", "kind": "CredentialProviderConfig", "providers": [provider]});
    let answer = json!({"apiVersion": version, "kind": "CredentialProviderResponse", "cacheKeyType": "Registry", "auth": {"plugged.test": login}});
    node.write("/etc/providers.json", config.to_string());
    node.write("/opt/providers/login", format!("#!/bin/sh\ncat >>/run/asked\necho '{answer}'\n"));
    node.sh("chmod +x /opt/providers/login");
    for host in ["secret.test", "plugged.test"] {
        node.name_registry(host, &private_registry());
    }
    node.start_agent();
    t.await_node(&node, "ready", is_ready);
    push("registry.test/private:1", 1);

    let stranger = t.assign(&node, using("stranger", "secret.test/private:1", "Always"));
    t.await_that(&stranger, "turned away", |pod| waiting(pod, "message").contains("authorization failed"));
    let file = json!({".dockerconfigjson": json!({"auths": {"secret.test": login}}).to_string()});
    t.create(merge(secret("pull", file), json!({"type": "kubernetes.io/dockerconfigjson"})));
    let with_secret = json!({"spec": {"imagePullSecrets": [{"name": "pull"}]}});
    t.start(&node, merge(using("member", "secret.test/private:1", "Always"), with_secret));
    for name in ["one", "two"] {
        t.start(&node, using(name, "plugged.test/private:1", "Always"));
    }
    assert_eq!(node.read("/run/asked").matches("plugged.test/private").count(), 1, "the answer is reused");
}

/// Pushes an image with a layer of its own, which a slow registry takes minutes to serve. Returns that layer's digest.
fn push_bulky(repository: &str) -> String {
    let bulk = layer("head -c 4M /dev/urandom >bulk");
    let digest = sha256(&bulk);
    Image::layered(&format!("registry.test/{repository}:1"), json!({}), vec![bulk]).push();
    digest
}

/// Makes a pod that pulls such an image through `slow.test`, and returns once its pull is under way or queued.
fn pulling(t: &Scope, node: &Node, repository: &str) -> Value {
    let pod = t.assign(node, using(repository, &format!("slow.test/{repository}:1"), "IfNotPresent"));
    t.await_event(&pod, "Pulling");
    pod
}

fn slow_registry(node: &Node) -> SlowRegistry {
    let registry = SlowRegistry::start();
    node.name_registry("slow.test", &registry.url());
    registry
}

fn as_many_pulls_run_at_once_as_the_settings_allow(t: &Scope) {
    let node = t.prepare(t.spec());
    let cases = [
        (json!({}), 1),
        (json!({"serializeImagePulls": false, "maxParallelImagePulls": 2}), 2),
        (json!({"serializeImagePulls": false}), 3),
    ];
    for (settings, allowed) in cases {
        node.configure(|spec| *spec = t.spec().config(settings));
        node.start_agent();
        let registry = slow_registry(&node);
        let names = ["a", "b", "c"].map(|name| format!("crowd-{allowed}{name}"));
        let pods = names.each_ref().map(|name| {
            push_bulky(name);
            pulling(t, &node, name)
        });
        let begun = || names.iter().filter(|name| registry.asked_for(name) > 0).count();
        until(&format!("{allowed} pulls to begin"), || begun() >= allowed);
        throughout(2, &format!("only {allowed} pulls have begun"), || begun() == allowed);
        registry.hurry();
        pods.iter().for_each(|pod| drop(t.await_ready(pod)));
        node.kill_agent();
    }
}

fn a_slow_pull_outlasts_the_request_timeout(t: &Scope) {
    let node = t.boot(t.spec().config(json!({"runtimeRequestTimeout": "10s"})));
    let registry = slow_registry(&node);
    let bulk = push_bulky("sluggish");
    let pod = pulling(t, &node, "sluggish");
    until("the layer to be asked for", || registry.asked_for(&bulk) > 0);
    t.start(&node, idle_pod("bystander"));
    let is_being_made = |pod: &Value| waiting(pod, "reason") == "ContainerCreating";
    t.await_that(&pod, "reported", is_being_made);
    throughout(25, "the pod waits for its pull", || is_being_made(&t.current(&pod)));
    registry.hurry();
    assert_eq!(node.exec(&t.await_ready(&pod), "stat -c %s /bulk"), (4 << 20).to_string());
    assert_eq!(registry.asked_for(&bulk), 1);
}

fn the_pull_of_a_deleted_pod_makes_way_for_the_next(t: &Scope) {
    let node = t.boot(t.spec());
    let registry = slow_registry(&node);
    let [first, second] = ["forsaken", "queued"].map(push_bulky);
    let forsaken = pulling(t, &node, "forsaken");
    until("the first pull", || registry.asked_for(&first) > 0);
    pulling(t, &node, "queued");
    t.delete(&forsaken);
    until("the second pull", || registry.asked_for(&second) > 0);
}

fn images_come_from_a_separate_service_which_may_start_late(t: &Scope) {
    let socket = "/run/images/images.sock";
    let image = "registry.test/apart:1";
    let node = t.boot(t.spec().config(json!({"imageServiceEndpoint": format!("unix://{socket}")})));
    let settings = json!({"Labels": {"name": image}});
    Image::new(image, settings.clone()).push();
    // The service is a second containerd with a store of its own, so the runtime gets the same image by another name.
    node.import(&Image::new("registry.test/twin:1", settings).archive());
    let pod = t.assign(&node, using("apart", image, "IfNotPresent"));
    t.await_complaint(&pod, &["ImageStatus", socket]);

    let places = ["--root=/var/lib/images", "--state=/run/images", &format!("--address={socket}")];
    let _service =
        node.spawn("images", &[&["containerd", "--config=/etc/containerd/config.toml"], &places[..]].concat());
    t.await_ready(&pod);
    assert!(node.sh(&format!("ctr --address {socket} -n k8s.io images list --quiet")).contains(image));
    assert!(!node.images().contains(&image.into()));
    let listed = t.await_node(&node, "the image listed", |node| node["status"]["images"].to_string().contains(image));
    assert_eq!(items(&listed["status"]["images"]).len(), 1);
    let summary = t.api().get(&format!("/api/v1/nodes/{}/proxy/stats/summary", node.name));
    assert!(summary["node"]["runtime"]["imageFs"]["capacityBytes"].as_u64() > Some(0), "{}", summary["node"]);
}
