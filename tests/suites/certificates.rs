//! Enrolment from a token, and rotation. The cluster's controller manager signs for a minute.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use holdfast_tests::node::KUBECONFIG;
use holdfast_tests::parts::checkout;
use holdfast_tests::prelude::*;
use holdfast_tests::shell::Output;
use holdfast_tests::{api, cluster, world};

// The kubelet counts the five minutes by which a certificate is dated back, and renews such short ones without end.
suite!(; holdfast_only:
    a_node_enrols_from_a_token_and_renews_both_certificates_with_no_restart,
    a_node_whose_certificate_has_run_out_runs_its_pods_and_enrols_again,
    a_certificate_within_the_kubeconfig_is_stored_where_kubeadm_looks,
);

const BOOTSTRAP: &str = "/etc/kubernetes/bootstrap-kubelet.conf";
const CLIENT: &str = "/var/lib/kubelet/pki/kubelet-client-current.pem";
const REQUESTS: &str = "/apis/certificates.k8s.io/v1/certificatesigningrequests";

fn rotating(t: &Scope) -> NodeSpec {
    t.spec().flag(&format!("--bootstrap-kubeconfig={BOOTSTRAP}")).config(json!({"rotateCertificates": true}))
}

/// Lets a subject do what one of the cluster's stock roles allows.
fn bind(t: &Scope, role: &str, user: &str) {
    t.api().create(&json!({
        "apiVersion": "rbac.authorization.k8s.io/v1", "kind": "ClusterRoleBinding", "metadata": {"generateName": "enrol-"},
        "roleRef": {"kind": "ClusterRole", "name": role}, "subjects": [{"kind": "User", "name": user}],
    }));
}

fn kubeconfig(user: Value) -> String {
    let cluster = json!({"server": api::server(), "certificate-authority-data": base64(&cluster::authority())});
    let config = json!({
        "apiVersion": "v1", "kind": "Config", "current-context": "c", "users": [{"name": "u", "user": user}],
        "clusters": [{"name": "c", "cluster": cluster}], "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
    });
    config.to_string()
}

fn base64(file: &std::path::Path) -> String {
    sh(&format!("base64 -w0 {}", quote(file)))
}

/// Makes a token with further fields, and gives it to the node. Returns its id and its Secret.
fn give_token(t: &Scope, node: &Node, fields: Value) -> (String, Value) {
    let id = sh("openssl rand -hex 3");
    let key = sh("openssl rand -hex 8");
    let data = merge(json!({"token-id": id, "token-secret": key, "usage-bootstrap-authentication": "true"}), fields);
    let kind = json!({"type": "bootstrap.kubernetes.io/token", "metadata": {"namespace": "kube-system"}});
    let stored = t.api().create(&merge(secret(&format!("bootstrap-token-{id}"), data), kind));
    node.write(BOOTSTRAP, kubeconfig(json!({"token": format!("{id}.{key}")})));
    (id, stored)
}

/// Gives the node a token, with the rights that kubeadm gives.
fn invite(t: &Scope, node: &Node) {
    let (id, _) = give_token(t, node, json!({}));
    let holder = format!("system:bootstrap:{id}");
    let approved = "system:certificates.k8s.io:certificatesigningrequests";
    bind(t, "system:node-bootstrapper", &holder);
    bind(t, &format!("{approved}:nodeclient"), &holder);
    bind(t, &format!("{approved}:selfnodeclient"), &format!("system:node:{}", node.name));
}

/// The requests that the node has made in its own name.
fn requests(t: &Scope, node: &Node, signer: &str) -> Vec<Value> {
    let all = t.api().get(&format!("{REQUESTS}?fieldSelector=spec.signerName%3Dkubernetes.io/{signer}"));
    let own = items(&all["items"]).iter().filter(|it| it["spec"]["username"] == format!("system:node:{}", node.name));
    own.cloned().collect()
}

/// Gives a verdict on the open requests for a serving certificate, and says whether there was one.
pub fn settle(t: &Scope, node: &Node, verdict: &str) -> bool {
    let open: Vec<_> =
        requests(t, node, "kubelet-serving").into_iter().filter(|it| it["status"] == json!({})).collect();
    for request in &open {
        let status = json!({"status": {"conditions": [{"type": verdict, "status": "True", "reason": "ByTheTest"}]}});
        t.api().patch(&format!("{REQUESTS}/{}/approval", text(&request["metadata"]["name"])), &status);
    }
    !open.is_empty()
}

/// The key that the server shows, if the cluster's authority vouches for it at the node's address.
fn served_key(node: &Node) -> Option<String> {
    let ip = &node.ip;
    let authority = quote(cluster::authority());
    let script = format!(
        "shown=$(openssl s_client -connect {ip}:10250 -CAfile {authority} -verify_ip {ip} -verify_return_error)
         echo \"$shown\" | openssl x509 -noout -pubkey"
    );
    Some(Output::of(Command::new("sh").args(["-ec", &script]))).filter(|it| it.code == Some(0)).map(|it| it.stdout)
}

fn a_node_enrols_from_a_token_and_renews_both_certificates_with_no_restart(t: &Scope) {
    let node = t.prepare(rotating(t).config(json!({"serverTLSBootstrap": true})));
    node.sh(&format!("rm {KUBECONFIG}"));
    invite(t, &node);
    node.start_agent();
    t.await_node(&node, "Ready", is_ready);
    assert!(node.read(KUBECONFIG).contains(&format!("client-key: {CLIENT}\n")), "{}", node.read(KUBECONFIG));
    assert_eq!(fs::metadata(node.path(KUBECONFIG)).unwrap().permissions().mode() & 0o777, 0o600);
    assert_eq!(node.sh(&format!("test -L {CLIENT}; stat -L -c %a {CLIENT}")), "600");
    // kubeadm removes the file, and leaves the flag.
    node.sh(&format!("rm {BOOTSTRAP}; cp {CLIENT} /var/first.pem"));

    until("a request to deny", || settle(t, &node, "Denied"));
    until("the denial to be logged", || !node.logged("Denied: ByTheTest").is_empty());
    assert_eq!(served_key(&node), None);
    let mut keys = BTreeSet::new();
    until("a second serving certificate", || {
        settle(t, &node, "Approved");
        keys.extend(served_key(&node));
        keys.len() == 2
    });

    until("the first client certificate to run out", || {
        node.run("openssl x509 -checkend 0 -in /var/first.pem").code == Some(1)
    });
    assert!(!requests(t, &node, "kube-apiserver-client-kubelet").is_empty());
    let pod = t.start(&node, pod("later", &format!("echo heard; {IDLE}"), json!({}), json!({})));
    until("its log", || t.api().get(&format!("{}/log", path_of(&pod))) == "heard\n");
    assert_eq!(node.logged("Starting holdfast").len(), 1);
}

/// Gives the node a certificate that has just run out.
pub fn let_run_out(node: &Node) {
    let name = &node.name;
    sh(&format!(
        "cd {}
         openssl req -new -key {name}.key -subj /O=system:nodes/CN=system:node:{name} -addext keyUsage=digitalSignature |
         openssl x509 -req -copy_extensions copy -CA ca.crt -CAkey ca.key -days 0 -out {name}.crt
         sleep 1",
        quote(world::folder())
    ));
}

fn a_node_whose_certificate_has_run_out_runs_its_pods_and_enrols_again(t: &Scope) {
    let node = t.prepare(t.spec().flag(&format!("--bootstrap-kubeconfig={BOOTSTRAP}")));
    let_run_out(&node);
    let resident = node.add_manifest(&idle_pod("resident"));
    node.start_agent();
    let container = node.await_running(&resident);
    until("the remedy to be logged", || !node.logged(&format!("a bootstrap token to {BOOTSTRAP}")).is_empty());
    assert_eq!(t.node_object(&node), Value::Null);

    sh(&format!("{} apply -f {}", t.cluster().kubectl(), quote(checkout("deploy/reenrol.yaml"))));
    let group = json!({"auth-extra-groups": "system:bootstrappers:holdfast:reenrol"});
    node.kill_agent();
    t.delete(&give_token(t, &node, group.clone()).1);
    node.start_agent();
    until("the revoked token to be refused", || {
        node.logged("Unauthorized").iter().any(|it| it.contains("certificate"))
    });
    assert_eq!(t.node_object(&node), Value::Null);

    give_token(t, &node, group);
    t.await_node(&node, "Ready", is_ready);
    assert_eq!(node.running(&resident), Some(container));
}

fn a_certificate_within_the_kubeconfig_is_stored_where_kubeadm_looks(t: &Scope) {
    let node = t.prepare(rotating(t));
    let [certificate, key] = ["crt", "key"].map(|kind| world::folder().join(&node.name).with_extension(kind));
    let user = json!({"client-certificate-data": base64(&certificate), "client-key-data": base64(&key)});
    node.write(KUBECONFIG, kubeconfig(user));
    node.start_agent();
    t.await_node(&node, "Ready", is_ready);
    assert_eq!(node.sh(&format!("cat {CLIENT}")), sh(&format!("cat {} {}", quote(certificate), quote(key))));
    assert_eq!(node.logged("bootstrap"), [""; 0]);
    assert_eq!(requests(t, &node, "kube-apiserver-client-kubelet").len(), 0);
}
