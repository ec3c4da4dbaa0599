//! Trust bundles, and pods' own certificates. The test is the signer.

use std::time::Duration;

use holdfast_tests::prelude::*;
use holdfast_tests::world;

use crate::clocks::with_clock;
use crate::offline::boot_offline;

suite!(
    a_volume_follows_the_trust_bundles_that_it_selects,
    a_pod_gets_a_certificate_for_a_key_of_each_type;
    holdfast_only:
    a_certificate_is_renewed_with_a_new_key_when_its_signer_says,
    a_denied_certificate_is_named,
    a_pod_has_its_certificate_and_its_bundle_after_an_offline_power_cut,
    the_local_apis_authority_joins_a_bundle_that_stands_for_the_clusters,
);

const API: &str = "/apis/certificates.k8s.io/v1";

fn signer(t: &Scope) -> String {
    format!("{}.example/tills", t.namespace())
}

fn projecting(name: &str, sources: Value) -> Value {
    let spec = json!({"volumes": [{"name": "v", "projected": {"sources": sources}}]});
    pod(name, IDLE, json!({"volumeMounts": [{"name": "v", "mountPath": "/v"}]}), spec)
}

/// Publishes a new authority, and returns the object.
fn publish(t: &Scope, signer: &str, name: &str, live: &str) -> Value {
    let key = "-noenc -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -keyout /dev/null";
    let pem = sh(&format!("openssl req -x509 {key} -subj /CN={name} 2>/dev/null")) + "\n";
    t.api().create(&json!({
        "apiVersion": "certificates.k8s.io/v1",
        "kind": "ClusterTrustBundle",
        "metadata": {"name": format!("{}:{name}", signer.replace('/', ":")), "labels": {"live": live}},
        "spec": {"signerName": signer, "trustBundle": pem},
    }))
}

fn pem(bundle: &Value) -> &str {
    text(&bundle["spec"]["trustBundle"]).trim()
}

fn a_volume_follows_the_trust_bundles_that_it_selects(t: &Scope) {
    let node = t.node();
    let signer = signer(t);
    let [first, spare] = [("first", "yes"), ("spare", "no")].map(|(name, live)| publish(t, &signer, name, live));
    let sources = json!([
        {"clusterTrustBundle": {"path": "live", "signerName": signer, "labelSelector": {"matchLabels": {"live": "yes"}}}},
        {"clusterTrustBundle": {"path": "named", "name": spare["metadata"]["name"]}},
        {"clusterTrustBundle": {"path": "none", "name": "absent", "optional": true}},
    ]);
    let pod = t.start(&node, projecting("truster", sources));
    let file = |name: &str| node.exec(&pod, &format!("cat /v/{name}"));
    assert_eq!([file("live"), file("named"), file("none")], [pem(&first), pem(&spare), ""]);
    let second = publish(t, &signer, "second", "yes");
    until("both authorities", || [&first, &second].iter().all(|it| file("live").contains(pem(it))));
    t.delete(&first);
    until("the second alone", || file("live") == pem(&second));
}

fn own_certificate(t: &Scope, kind: &str) -> Value {
    json!({"podCertificate": {
        "signerName": signer(t),
        "keyType": kind,
        "userAnnotations": {"shop.example/till": "7"},
        "credentialBundlePath": "both",
    }})
}

/// One that has no answer yet.
fn request_of(t: &Scope, pod: &Value) -> (String, Value) {
    let path = format!("{API}/namespaces/{}/podcertificaterequests", t.namespace());
    let is_its = |it: &&Value| it["spec"]["podUID"] == pod["metadata"]["uid"] && it["status"]["conditions"].is_null();
    let request = find("its request", || items(&t.api().get(&path)["items"]).iter().find(is_its).cloned());
    (format!("{path}/{}/status", text(&request["metadata"]["name"])), request)
}

fn answer(kind: &str) -> Value {
    json!([{"type": kind, "status": "True", "reason": "Tested", "message": "by the shop's rule", "lastTransitionTime": "2026-01-01T00:00:00Z"}])
}

/// Returns the chain.
fn issue(t: &Scope, pod: &Value) -> String {
    issue_dated(t, pod, Duration::ZERO, "12 hours")
}

/// The certificate's life began `age` ago, and its renewal is due `refresh` after that.
fn issue_dated(t: &Scope, pod: &Value, age: Duration, refresh: &str) -> String {
    let (path, request) = request_of(t, pod);
    assert_eq!(request["spec"]["unverifiedUserAnnotations"], json!({"shop.example/till": "7"}));
    let stub = text(&request["spec"]["stubPKCS10Request"]);
    let sign = "openssl x509 -req -inform DER -days 1 -subj /CN=till -CA ca.crt -CAkey ca.key 2>/dev/null";
    let dated = with_clock(&format!("-{}", age.as_secs()));
    let chain = sh(&format!("cd {}; echo {stub} | base64 -d | {dated} {sign}", quote(world::folder())));
    let time = |which: &str, shift: &str| {
        let date = format!("echo {} | openssl x509 -noout -{which} | cut -d= -f2", quote(&chain));
        sh(&format!("date -u +%FT%TZ -d \"$({date}) {shift}\""))
    };
    let status = json!({
        "conditions": answer("Issued"),
        "certificateChain": format!("{chain}\n"),
        "notBefore": time("startdate", ""),
        "beginRefreshAt": time("startdate", refresh),
        "notAfter": time("enddate", ""),
    });
    t.api().patch(&path, &json!({"status": status}));
    chain
}

fn a_pod_gets_a_certificate_for_a_key_of_each_type(t: &Scope) {
    let node = t.node();
    let curves = [("ECDSAP256", "P-256"), ("ECDSAP384", "P-384"), ("ECDSAP521", "P-521"), ("ED25519", "ED25519")];
    for (kind, shown) in curves.into_iter().chain([("RSA3072", "3072 bit"), ("RSA4096", "4096 bit")]) {
        let pod = t.assign(&node, projecting(&kind.to_lowercase(), json!([own_certificate(t, kind)])));
        let chain = issue(t, &pod);
        let both = node.exec(&t.await_ready(&pod), "cat /v/both");
        assert!(both.starts_with("-----BEGIN PRIVATE KEY-----") && both.ends_with(&chain), "{kind}");
        let openssl = |arguments: &str| sh(&format!("echo {} | openssl {arguments}", quote(&both)));
        assert_eq!(openssl("pkey -pubout"), openssl("x509 -noout -pubkey"));
        assert!(openssl("pkey -noout -text_pub").contains(shown));
    }
}

/// The API server lets a certificate be five minutes old, and wants ten before a renewal. So this takes six.
fn a_certificate_is_renewed_with_a_new_key_when_its_signer_says(t: &Scope) {
    let node = t.boot(t.spec());
    let pod = t.assign(&node, projecting("till", json!([own_certificate(t, "ECDSAP256")])));
    let first = issue_dated(t, &pod, Duration::from_secs(240), "10 minutes");
    let pod = t.await_ready(&pod);
    let container = node.running(&pod);
    let both = || node.exec(&pod, "cat /v/both");
    let key = both().strip_suffix(&first).unwrap().to_owned();
    std::thread::sleep(Duration::from_secs(330));
    request_of(t, &pod);
    assert_eq!(both(), format!("{key}{first}"));
    let second = issue(t, &pod);
    until("the new certificate", || both().ends_with(&second));
    assert!(!both().starts_with(&key));
    assert_eq!(node.running(&pod), container);
}

fn a_denied_certificate_is_named(t: &Scope) {
    let node = t.node();
    let denied = t.assign(&node, projecting("denied", json!([own_certificate(t, "ED25519")])));
    t.api().patch(&request_of(t, &denied).0, &json!({"status": {"conditions": answer("Denied")}}));
    t.await_complaint(&denied, &["denied", "by the shop's rule"]);
}

fn a_pod_has_its_certificate_and_its_bundle_after_an_offline_power_cut(t: &Scope) {
    let node = t.boot(t.spec());
    let bundle = publish(t, &signer(t), "first", "yes");
    let trusted = json!({"clusterTrustBundle": {"path": "ca", "name": bundle["metadata"]["name"]}});
    let pod = t.assign(&node, projecting("till", json!([own_certificate(t, "ECDSAP256"), trusted])));
    issue(t, &pod);
    let files = || node.exec(&pod, "cat /v/both /v/ca");
    t.await_ready(&pod);
    let before = files();
    boot_offline(&node);
    node.await_running(&pod);
    assert_eq!(files(), before);
    // Records hold bytes in base64, in which a key in the clear would begin so.
    let search = "grep -rlE 'BEGIN PRIVATE|LS0tLS1CRUdJTiBQUklWQVRF' /var/lib/kubelet/holdfast/store";
    assert_eq!(node.run(search).code, Some(1));
}

fn the_local_apis_authority_joins_a_bundle_that_stands_for_the_clusters(t: &Scope) {
    let node = t.boot(t.spec().own(json!({"localApi": {"enabled": true}})));
    // The controller manager publishes the cluster's authority under this name.
    let bundle = json!({"path": "ca.crt", "signerName": "kubernetes.io/kube-apiserver-serving", "labelSelector": {}});
    let sources = json!([{"serviceAccountToken": {"path": "token"}}, {"clusterTrustBundle": bundle}]);
    let pod = t.start(&node, projecting("client", sources));
    let clusters = std::fs::read_to_string(holdfast_tests::cluster::authority()).unwrap();
    let own = node.exec(&pod, "cat /v/ca.crt").strip_prefix(&clusters).unwrap().to_owned();
    assert!(own.starts_with("-----BEGIN CERTIFICATE-----"), "{own}");
    assert!(node.exec(&pod, "cat /var/run/secrets/kubernetes.io/serviceaccount/ca.crt").ends_with(&own));
}
