//! Whose rights count, online and offline.

use super::*;
use holdfast_tests::parts::kubernetes;

suite!(; holdfast_only:
    requests_pass_with_the_callers_own_rights,
    no_caller_reads_what_only_another_was_given,
);

fn requests_pass_with_the_callers_own_rights(t: &Scope) {
    let node = boot(t, json!({}));
    account(
        t,
        "clerk",
        &["get", "create", "impersonate"],
        &["configmaps", "pods", "pods/exec", "pods/log", "serviceaccounts"],
    );
    let own =
        t.start(&node, pod("till", &format!("echo said; {IDLE}"), json!({}), json!({"serviceAccountName": "clerk"})));
    let inside = Inside::of(&node, &own);
    inside.fetch(&path(t, "pods/till"));
    let post = |body: Value| format!("-H 'Content-Type: {JSON}' -d {}", quote(body.to_string()));
    let who = |arguments: &str| {
        let review = post(json!({"apiVersion": "authentication.k8s.io/v1", "kind": "SelfSubjectReview"}));
        let (_, answer) =
            inside.call(&format!("{review} {arguments}"), "/apis/authentication.k8s.io/v1/selfsubjectreviews");
        text(&answer["status"]["userInfo"]["username"]).to_owned()
    };
    let user = |name: &str| format!("system:serviceaccount:{}:{name}", t.namespace());
    assert_eq!([who("--http1.1"), who("--http2")], [user("clerk"), user("clerk")]);
    assert_eq!(who(&format!("-H 'Impersonate-User: {}'", user("default"))), user("default"));

    // The node may read its own Node.
    let own_node = format!("/api/v1/nodes/{}", node.name);
    assert_eq!(inside.get(&own_node).0, 403);
    assert_eq!(inside.call("-H 'Impersonate-User: admin'", &own_node).0, 403);
    assert_eq!(inside.curl(&bearer("wrong"), &own_node).0, 401);
    let (status, body) = inside.curl("", &own_node);
    assert!(status == 403 && body.contains("system:anonymous"), "{status} {body}");

    let large = "x".repeat(100_000);
    assert_eq!(inside.call(&post(config_map("made", json!({"a": large}))), &path(t, "configmaps")).0, 201);
    assert_eq!(t.api().get(&path(t, "configmaps/made"))["data"]["a"], large);
    assert_eq!(inside.get(&path(t, "pods/till/log")), (200, "said\n".into()));
    for websockets in [true, false] {
        let program = quote(kubernetes("kubectl"));
        let namespace = t.namespace();
        let access = format!("-s {SERVICE} --certificate-authority $bundle --token $token --cache-dir /run/kubectl");
        let exec =
            format!("KUBECTL_REMOTE_COMMAND_WEBSOCKETS={websockets} {program} {access} -n {namespace} exec -i till");
        assert_eq!(inside.sh(&format!("echo quiet | {exec} -- tr a-z A-Z")), "QUIET");
    }
}

fn no_caller_reads_what_only_another_was_given(t: &Scope) {
    let node = boot(t, json!({}));
    // Both may read the Secret, and only one asks while online.
    let binding = account(t, "keeper", &["get", "list", "watch", "impersonate"], &["secrets", "serviceaccounts"]);
    account(t, "other", &["get", "list", "watch"], &["secrets"]);
    let elsewhere = json!([{"serviceAccountToken": {"path": "token", "audience": "elsewhere"}}]);
    let spec = json!({"serviceAccountName": "keeper", "volumes": [{"name": "v", "projected": {"sources": elsewhere}}]});
    let keeper = t.start(&node, pod("keeper", IDLE, json!({"volumeMounts": [{"name": "v", "mountPath": "/v"}]}), spec));
    let spec = json!({"serviceAccountName": "keeper", "restartPolicy": "Never"});
    let brief = t.start(&node, pod("brief", IDLE, json!({}), spec));
    let inside = Inside::of(&node, &keeper);
    let other = Inside::of(&node, &t.start(&node, pod_of("other", "other")));
    let own_token = inside.sh("echo $token");
    let brief_token = Inside::of(&node, &brief).sh("echo $token");
    let mint = || {
        let request = json!({"apiVersion": "authentication.k8s.io/v1", "kind": "TokenRequest"});
        let (_, answer) = t.api().request("POST", &path(t, "serviceaccounts/keeper/token"), &request).unwrap();
        text(&answer["status"]["token"]).to_owned()
    };
    let used = mint();
    let unused = mint();
    for name in ["pin", "acted", "taken"] {
        t.create(secret(name, json!({"pin": "1234"})));
    }
    let pin = path(t, "secrets/pin");
    let acted = path(t, "secrets/acted");
    let taken = path(t, "secrets/taken");
    let list = path(t, "secrets?fieldSelector=metadata.name%3Dpin");
    let given = inside.fetch(&pin);
    let _ = inside.fetch(&list);
    let _ = inside.fetch(&taken);
    assert_eq!(inside.curl(&bearer(&used), &pin).0, 200);
    let acting = format!("-H 'Impersonate-User: system:serviceaccount:{}:other'", t.namespace());
    until("the other's role", || inside.call(&acting, &acted).0 == 200);
    t.delete(&binding);
    until("the right to go", || inside.get(&taken).0 == 403);

    inside.go_offline();
    assert_eq!((inside.get(&pin), inside.get(&list).0, inside.call(&acting, &acted).0), ((200, given), 200, 200));
    let strangers = [
        String::new(),
        bearer(&other.sh("echo $token")),
        bearer(&unused),
        bearer(&node.exec(&keeper, "cat /v/token")),
        bearer(&format!("{}.c2lnbmVk", own_token.rsplit_once('.').unwrap().0)),
        format!("{} {acting}", bearer(&own_token)),
        format!("{} --http1.1 -H 'Connection: authorization'", bearer(&own_token)),
    ];
    for (index, arguments) in strangers.iter().enumerate() {
        for path in [&pin, &list, &format!("{list}&watch=1&timeoutSeconds=1")] {
            let (status, body) = other.curl(arguments, path);
            assert!(status == 503 && !body.contains("MTIzNA"), "caller {index} of {path}: {status} {body}");
        }
    }
    assert_eq!([inside.get(&acted).0, other.get(&acted).0, inside.get(&taken).0], [503; 3]);

    // An account's answers are for each of its pods here, and a stranger's for that very token until it expires.
    let statuses = || [&own_token, &brief_token, &used].map(|token| inside.curl(&bearer(token), &pin).0);
    assert_eq!(statuses(), [200; 3]);
    stop_agent(&node);
    // The Service is steered from the store, with no help from the runtime.
    node.kill_runtime();
    let time = "\"2090-01-01T00:00:00Z\"";
    let sum = holdfast_tests::image::sha256(time.as_bytes()).replace("sha256:", "");
    node.write(
        &format!("{}/node/clock.json", crate::offline::STORE),
        format!(r#"{{"sha256":"{sum}","record":{time}}}"#),
    );
    node.start_agent();
    until("steering", || inside.is_steered(SERVICE));
    assert_eq!(statuses(), [200, 200, 401]);
    node.start_runtime();
    node.kill(&node.await_running(&brief));
    until("an ended pod's expired token to be refused", || statuses() == [200, 401, 401]);
}
