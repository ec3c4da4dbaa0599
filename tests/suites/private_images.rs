//! Who may run a private image that is already on the node.

use holdfast_tests::image::private_registry;
use holdfast_tests::prelude::*;

use crate::offline::boot_offline;

suite!(
    a_cached_private_image_is_only_for_pods_with_its_credentials,
    a_credential_provider_gets_a_token_of_the_pod_and_its_login_serves_no_other_account;
    holdfast_only:
    each_agent_honours_the_others_records_of_pulls,
    a_pod_that_has_run_an_image_keeps_its_right_offline_and_without_its_secret,
    an_image_whose_pull_was_not_seen_to_end_does_not_pass_for_preloaded,
);

const RECORDS: &str = "/var/lib/kubelet/image_manager";

fn login() -> Value {
    json!({"username": "clerk", "password": "otter"})
}

/// Pushes an image, and returns its name behind the private registry.
fn push(t: &Scope, node: &Node, name: &str) -> String {
    let path = format!("{}-{name}:1", t.namespace());
    Image::new(&format!("registry.test/{path}"), json!({"Env": ["PATH=/bin"], "Labels": {"name": path}})).push();
    node.name_registry("secret.test", &private_registry());
    format!("secret.test/{path}")
}

fn add_secret(t: &Scope, name: &str) -> Value {
    let entry = merge(login(), json!({"email": "a&b@shop.test"}));
    let file = json!({".dockerconfigjson": json!({"auths": {"secret.test": entry}}).to_string()});
    t.create(merge(secret(name, file), json!({"type": "kubernetes.io/dockerconfigjson"})))
}

fn using(name: &str, image: &str, policy: &str, secret: Option<&str>) -> Value {
    let secrets = Value::from_iter(secret.map(|name| json!({"name": name})));
    pod(name, IDLE, json!({"image": image, "imagePullPolicy": policy}), json!({"imagePullSecrets": secrets}))
}

/// With the policy `Never`, only the records can let a pod in. `copy` is a Secret with the same login as the one that pulled.
fn assert_private(t: &Scope, node: &Node, image: &str, round: &str) {
    let stranger = t.assign(node, using(&format!("stranger-{round}"), image, "Never", None));
    t.await_that(&stranger, "turned away", |pod| waiting(pod, "reason") == "ErrImageNeverPull");
    t.start(node, using(&format!("copy-{round}"), image, "Never", Some("copy")));
}

fn a_cached_private_image_is_only_for_pods_with_its_credentials(t: &Scope) {
    let node = t.node();
    let image = push(t, &node, "a");
    ["pull", "copy"].iter().for_each(|name| drop(add_secret(t, name)));
    t.start(&node, using("member", &image, "IfNotPresent", Some("pull")));
    assert_private(t, &node, &image, "a");
    let guesser = t.assign(&node, using("guesser", &image, "IfNotPresent", None));
    t.await_that(&guesser, "sent to the registry", |pod| waiting(pod, "message").contains("authorization failed"));
}

fn each_agent_honours_the_others_records_of_pulls(t: &Scope) {
    let node = t.boot(NodeSpec { agent: Agent::Kubelet, ..t.spec() });
    ["pull", "copy"].iter().for_each(|name| drop(add_secret(t, name)));
    for (round, next) in [("a", Agent::chosen()), ("b", Agent::Kubelet)] {
        let image = push(t, &node, round);
        t.start(&node, using(&format!("member-{round}"), &image, "IfNotPresent", Some("pull")));
        node.swap_agent(next);
        assert_private(t, &node, &image, round);
    }
}

fn a_pod_that_has_run_an_image_keeps_its_right_offline_and_without_its_secret(t: &Scope) {
    let node = t.boot(t.spec());
    let image = push(t, &node, "a");
    let secret = add_secret(t, "pull");
    let pod = t.start(&node, using("member", &image, "IfNotPresent", Some("pull")));
    t.delete(&secret);
    t.start(&node, idle_pod("witness"));
    boot_offline(&node);
    node.await_running(&pod);
}

fn an_image_whose_pull_was_not_seen_to_end_does_not_pass_for_preloaded(t: &Scope) {
    let node = t.boot(t.spec());
    let image = push(t, &node, "a");
    add_secret(t, "pull");
    t.start(&node, using("member", &image, "IfNotPresent", Some("pull")));
    assert_eq!(node.sh(&format!("ls -A {RECORDS}/pulling")), "");
    // As a kill leaves them, just after the runtime has finished.
    node.sh(&format!("rm {RECORDS}/pulled/*"));
    let name = sh(&format!("printf %s {image} | sha256sum | cut -c-64"));
    node.write(&format!("{RECORDS}/pulling/sha256-{name}"), json!({"image": image}).to_string());
    let stranger = t.assign(&node, using("stranger", &image, "Never", None));
    t.await_that(&stranger, "turned away", |pod| waiting(pod, "reason") == "ErrImageNeverPull");
    t.start(&node, using("second", &image, "IfNotPresent", Some("pull")));
    assert_eq!(node.sh(&format!("ls -A {RECORDS}/pulling")), "");
    assert!(node.containers(&stranger).is_empty());
}

fn a_credential_provider_gets_a_token_of_the_pod_and_its_login_serves_no_other_account(t: &Scope) {
    let flags = [
        "--image-credential-provider-config=/etc/providers.json",
        "--image-credential-provider-bin-dir=/opt/providers",
    ];
    let node = t.prepare(flags.into_iter().fold(t.spec(), NodeSpec::flag));
    let version = "credentialprovider.kubelet.k8s.io/v1";
    let attributes = json!({
        "serviceAccountTokenAudience": "secret.test",
        "cacheType": "ServiceAccount",
        "requireServiceAccount": true,
        "requiredServiceAccountAnnotationKeys": ["shop.example/role"],
    });
    let provider = json!({"name": "login", "matchImages": ["secret.test"], "defaultCacheDuration": "1h",
        "apiVersion": version, "tokenAttributes": attributes});
    let config =
        json!({"apiVersion": "kubelet.config.k8s.io/v1", "kind": "CredentialProviderConfig", "providers": [provider]});
    let answer = json!({"apiVersion": version, "kind": "CredentialProviderResponse", "cacheKeyType": "Registry",
        "auth": {"secret.test": login()}});
    node.write("/etc/providers.json", config.to_string());
    node.write("/opt/providers/login", format!("#!/bin/sh\ncat >/run/asked\necho '{answer}'\n"));
    node.sh("chmod +x /opt/providers/login");
    let image = push(t, &node, "a");
    // A node gets a token for an audience that no volume of the pod names only by such a rule.
    let rbac = |kind: &str| json!({"apiVersion": "rbac.authorization.k8s.io/v1", "kind": kind, "metadata": {"name": "audience"}});
    let rule =
        json!({"apiGroups": [""], "verbs": ["request-serviceaccounts-token-audience"], "resources": ["secret.test"]});
    t.create(merge(rbac("Role"), json!({"rules": [rule]})));
    let binding = json!({"roleRef": {"kind": "Role", "name": "audience"}, "subjects": [{"kind": "Group", "name": "system:nodes"}]});
    t.create(merge(rbac("RoleBinding"), binding));
    let metadata = json!({"name": "puller", "annotations": {"shop.example/role": "reader"}});
    t.create(json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": metadata}));
    node.start_agent();
    t.await_node(&node, "ready", is_ready);

    t.start(
        &node,
        merge(using("member", &image, "IfNotPresent", None), json!({"spec": {"serviceAccountName": "puller"}})),
    );
    let asked: Value = serde_json::from_str(&node.read("/run/asked")).unwrap();
    assert_eq!(asked["serviceAccountAnnotations"], json!({"shop.example/role": "reader"}));
    let spec = json!({"token": asked["serviceAccountToken"], "audiences": ["secret.test"]});
    let review =
        t.api().create(&json!({"apiVersion": "authentication.k8s.io/v1", "kind": "TokenReview", "spec": spec}));
    assert_eq!(review["status"]["user"]["extra"]["authentication.kubernetes.io/pod-name"], json!(["member"]));
    let stranger = t.assign(&node, using("stranger", &image, "IfNotPresent", None));
    t.await_that(&stranger, "turned away", |pod| waiting(pod, "message").contains("authorization failed"));
}
