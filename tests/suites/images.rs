//! Pulling from a real registry.

use holdfast_tests::image::{private_registry, start_registry};
use holdfast_tests::prelude::*;

suite!(
    a_missing_image_is_pulled_and_the_policy_decides_about_the_next_time,
    the_policy_never_pulls_nothing,
    a_failed_pull_backs_off_and_succeeds_once_the_image_exists,
    an_image_name_that_cannot_be_parsed_is_reported,
    a_private_image_needs_a_pull_secret_or_a_credential_provider,
);

fn push(image: &str, edition: u32) {
    Image::new(image, json!({"Env": ["PATH=/bin", format!("EDITION={edition}")], "Labels": {"name": image}})).push();
}

fn using(name: &str, image: &str, policy: &str) -> Value {
    pod(name, IDLE, json!({"image": image, "imagePullPolicy": policy}), json!({}))
}

fn a_missing_image_is_pulled_and_the_policy_decides_about_the_next_time(t: &Scope) {
    let (node, image) = (t.node(), "registry.test/moving:1");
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
    let (node, image) = (t.node(), "registry.test/unwanted:1");
    push(image, 1);
    let pod = t.assign(&node, using("abstinent", image, "Never"));
    t.await_that(&pod, "refused", |pod| waiting(pod, "reason") == "ErrImageNeverPull");
    assert!(!node.sh("ctr -n k8s.io images list --quiet").contains(image));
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
    let (version, login) = ("credentialprovider.kubelet.k8s.io/v1", json!({"username": "clerk", "password": "otter"}));
    let provider =
        json!({"name": "login", "matchImages": ["plugged.test"], "defaultCacheDuration": "1h", "apiVersion": version});
    let config =
        json!({"apiVersion": "kubelet.config.k8s.io/v1", "kind": "CredentialProviderConfig", "providers": [provider]});
    let answer = json!({"apiVersion": version, "kind": "CredentialProviderResponse", "cacheKeyType": "Registry", "auth": {"plugged.test": login}});
    node.write("/etc/providers.json", config.to_string());
    node.write("/opt/providers/login", format!("#!/bin/sh\ncat >>/run/asked\necho '{answer}'\n"));
    node.sh("chmod +x /opt/providers/login");
    for host in ["secret.test", "plugged.test"] {
        node.write(
            &format!("/etc/containerd/certs.d/{host}/hosts.toml"),
            format!("server = \"{0}\"\n[host.\"{0}\"]\n", private_registry()),
        );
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
