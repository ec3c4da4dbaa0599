//! Who a caller is, and what it asks for: the same as with no gateway.

use super::*;
use holdfast_tests::parts::kubernetes;

suite!(; holdfast_only:
    whoami_and_can_i_are_the_same_directly_and_through_it,
    no_caller_gains_the_gateways_rights_or_another_clusters,
    requests_are_read_as_the_api_server_reads_them,
    anonymous_callers_and_revoked_tokens_get_no_further_than_at_the_api_server,
);

fn grant(t: &Scope, suffix: &str, rules: Value, subject: &str) {
    let name = format!("{}-{suffix}", t.namespace());
    t.api().create(&json!({"apiVersion": "rbac.authorization.k8s.io/v1", "kind": "ClusterRole", "metadata": {"name": name}, "rules": rules}));
    sh(&format!("{} create clusterrolebinding {name} --clusterrole {name} {subject}", rig::kubectl(t)));
}

fn whoami_and_can_i_are_the_same_directly_and_through_it(t: &Scope) {
    let gateway = Gateway::start(&[shipped(t, &[6443])], &[]);
    let own = t.namespace();
    let reviews = json!({"apiGroups": ["*"], "resources": ["selfsubjectreviews", "selfsubjectrulesreviews"], "verbs": ["create"]});
    grant(t, "anonymous", json!([reviews]), "--user system:anonymous");
    let named = |group: &str, resource: &str, name: &str| json!({"apiGroups": [group], "resources": [resource], "resourceNames": [name], "verbs": ["impersonate"]});
    let rights = [
        named("", "users", "bob"),
        named("", "groups", own),
        named("", "serviceaccounts", "default"),
        named("authentication.k8s.io", "uids", "7"),
    ];
    grant(t, "alice", json!(rights), &format!("--user {own}"));
    grant(t, "group", json!([{"apiGroups": [""], "resources": ["pods"], "verbs": ["get"]}]), &format!("--group {own}"));
    let alice = certified(own, &format!("/CN={own}/O={own}/O=two, words/1.3.6.1.4.1.57683.2=42"));
    let bound = t.create(idle_pod("bound"));
    let token = sh(&format!(
        "{} create token default --bound-object-kind Pod --bound-object-name {}",
        rig::kubectl(t),
        text(&bound["metadata"]["name"])
    ));
    let as_other = |more: Value| merge(alice.clone(), more);
    let admin = certified(&format!("{own}-admin"), "/O=system:masters/CN=admin");
    for (user, words) in [
        (alice.clone(), "X509SHA256="),
        (json!({"token": token}), "pod-uid"),
        // kubectl asks for a password unless it has some credentials. The API server passes over these.
        (json!({"username": "nobody", "password": "none"}), "system:unauthenticated"),
        (as_other(json!({"as": "bob", "as-groups": [own], "as-uid": "7"})), "\"bob\""),
        (as_other(json!({"as": format!("system:serviceaccount:{own}:default")})), "system:serviceaccounts:"),
        (merge(admin, json!({"as": "zoë", "as-user-extra": {"acme.example/scope": ["a", "b"]}})), "acme.example/scope"),
    ] {
        let ways = [rig::kubeconfig(t, json!({}), user.clone(), own), gateway.kubeconfig(t, user.clone())]
            .map(|it| kubectl_with(&it));
        let ask = |kubectl: &String| {
            run(&format!("{kubectl} auth whoami -o jsonpath={{.status}}; {kubectl} auth can-i --list | sort"))
        };
        // Roles reach the authorizer a moment after they are made.
        let direct = find(words, || {
            Some(ask(&ways[0]).stdout).filter(|it| it.contains(words) && it.contains("selfsubjectreviews"))
        });
        assert_eq!(ask(&ways[1]).checked("kubectl auth"), direct.trim(), "{user}");
    }
    for (more, cause) in [
        (json!({"as": "admin"}), "users \"admin\" is forbidden"),
        (json!({"as": "bob", "as-groups": [own, "system:masters"]}), "groups \"system:masters\" is forbidden"),
        (json!({"as": "bob", "as-uid": "8"}), "uids \"8\" is forbidden"),
        (json!({"as": "bob", "as-user-extra": {"scope": ["all"]}}), "userextras \"all\" is forbidden"),
    ] {
        let refused =
            run(&format!("{} get --raw /version", kubectl_with(&gateway.kubeconfig(t, as_other(more))))).stderr;
        assert!(refused.contains(cause), "{refused}");
    }
}

fn no_caller_gains_the_gateways_rights_or_another_clusters(t: &Scope) {
    let east = shipped(t, &[6443]);
    let echo = Echo::start();
    let own = t.namespace();
    let make = format!(
        "openssl req -x509 -noenc -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -subj /O=system:masters/CN={own}"
    );
    let sign = format!(
        "-CA {own}-ca.crt -CAkey {own}-ca.key -addext basicConstraints=CA:FALSE -addext subjectAltName=DNS:west.example"
    );
    run(&format!("{make}-ca -keyout {own}-ca.key -out {own}-ca.crt; {make} {sign} -keyout {own}.key -out {own}.crt"))
        .checked("openssl");
    let [certificate, key, authority] = [".crt", ".key", "-ca.crt"].map(|it| fleet::encoded(&format!("{own}{it}")));
    let spec = json!({
        "servers": [{"endpoint": endpoint(&echo)}], "clientConfig": null,
        "secureServing": {"certData": certificate, "keyData": key, "clientCAData": authority},
    });
    let west = merge(east.clone(), json!({"metadata": {"name": "west.example"}, "spec": spec}));
    let gateway = Gateway::start(&[merge(east, json!({"spec": {"logging": {"mode": "on"}}})), west], &[]);
    let westerner = format!("--cert {own}.crt --key {own}.key");
    let token = sh(&format!("{} create token default", rig::kubectl(t)));
    let in_west = |arguments: &str| {
        run(&format!("curl -s {} --cacert {own}-ca.crt {arguments}", gateway.at("west.example", "/api"))).stdout
    };
    let bearer = format!("--oauth2-bearer {token}");
    assert_eq!(
        [ADMIN, &bearer, &westerner, "--oauth2-bearer wrong"].map(|it| gateway.call(it, "/api?token=hidden").0),
        [200, 200, 401, 401]
    );
    assert!([ADMIN, &bearer, &bearer].iter().all(|it| in_west(it).contains("Unauthorized")));
    assert_eq!(
        Vec::from_iter(echo.take().iter().map(|it| it["line"].clone())),
        ["POST /apis/authentication.k8s.io/v1/tokenreviews HTTP/1.1"]
    );
    assert_eq!(gateway.call(&format!("{ADMIN} -H 'Host: west.example'"), "/api").0, 421);
    assert_eq!(gateway.call("-H 'Host: north.example'", "/api").0, 503);
    assert_eq!(
        run(&format!("curl -sko /dev/null -w '%{{http_code}}' https://{}/api", gateway.replica.address)).stdout,
        "503"
    );

    let tricks = "--http1.1 -H 'Connection: impersonate-user, impersonate-group' -H 'X-Remote-User: admin' -H 'Authorization: Basic eDp5'";
    let sent: Value = serde_json::from_str(&in_west(&format!("{westerner} {tricks} -H 'Impersonate-User;'"))).unwrap();
    assert_eq!([&sent["headers"]["impersonate-user"], &sent["headers"]["impersonate-group"]], [own, "system:masters"]);
    assert!(sent["headers"]["x-remote-user"].is_null() && sent["headers"]["authorization"].is_null(), "{sent}");
    // The gateway's own account may ask for reviews.
    let review = "-H 'Content-Type: application/json' -d '{\"spec\": {\"token\": \"x\"}}'";
    let nameless = format!("{own}-nameless");
    certified(&nameless, "/O=system:masters");
    run(&format!("head -c 3000000 /dev/zero >{own}-large")).checked("head");
    for (arguments, status) in [
        (tricks.into(), 403),
        ("-H 'Impersonate-User;'".into(), 403),
        ("-H 'Impersonate-Group: system:masters'".into(), 400),
        ("-H 'Impersonate-User: system:serviceaccount:holdfast-gateway:holdfast-gateway-upstream'".into(), 403),
        (format!("--cert {nameless}.crt --key {nameless}.key"), 401),
        (format!("--http1.1 -H 'X-Large: {}'", "x".repeat(70_000)), 431),
        // It is refused while its body is still on the way.
        (format!("--oauth2-bearer wrong --data-binary @{own}-large"), 401),
        (ADMIN.into(), 201),
    ] {
        assert_eq!(
            gateway.call(&format!("{review} {arguments}"), "/apis/authentication.k8s.io/v1/tokenreviews").0,
            status,
            "{arguments:.200}"
        );
    }
    let log = gateway.replica.log();
    assert!(
        log.contains(&format!("user=\"system:serviceaccount:{own}:default\""))
            && !log.contains(&token)
            && !log.contains("hidden"),
        "{log}"
    );
}

/// The API server's refusal says how it read a request, and so does the gateway's log.
fn requests_are_read_as_the_api_server_reads_them(t: &Scope) {
    let gateway = Gateway::start(&[merge(shipped(t, &[6443]), json!({"spec": {"logging": {"mode": "on"}}}))], &[]);
    let reads = [
        "/api/v1",
        "/apis/apps/v1",
        "/apis/apps/v1/deployments/",
        "//api/v1/pods",
        "/api/v1//pods",
        "/api/v1/%70ods/a%2Flog",
        "/api/v1/namespaces",
        "/api/v1/namespaces/a",
        "/api/v1/namespaces/a/status",
        "/api/v1/namespaces/a/pods/b/proxy/c/d",
        "/api/v1/watch/namespaces/a/pods/b",
        "/api/v1/watch/pods?fieldSelector=metadata.name=a",
        "/api/v1/proxy/nodes/a/b",
        "/api/v1/pods/../secrets",
        "/api/v1/pods/a?watch=1",
        "/api/v1/pods?watch",
        "/api/v1/pods?watch=FALSE&watch=1",
        "/api/v1/pods?watch=1;a",
        "/api/v1/pods?watch=%zz&w%61tch=0",
        "/api/v1/pods?fieldSelector=metadata.name%3Da&watch=no",
        "/api/v1/pods?fieldSelector=metadata.name=b,a!=c,metadata.name==z",
        "/api/v1/pods?fieldSelector=metadata.name!=a",
        "/api/v1/pods?fieldSelector=metadata.name=a\\,b+c",
        "/api/v1/pods?fieldSelector=metadata.name=a,b",
        "/api/v1/pods?fieldSelector=metadata.name=..",
        "/api/v1/pods?fieldSelector=metadata.name=a&limit=x",
        "/api/v1/pods?fieldSelector=metadata.name=a&limit=",
        "/api/v1/pods?fieldSelector=metadata.name=a&timeoutSeconds=",
        "/api/v1/pods?fieldSelector=metadata.name=a=b",
    ];
    let others = ["POST", "PUT", "PATCH", "DELETE", "OPTIONS"]
        .into_iter()
        .flat_map(|it| [(it, "/api/v1/pods"), (it, "/api/v1/pods/a/status"), (it, "/logs")]);
    for (method, path) in reads.map(|it| ("GET", it)).into_iter().chain(others) {
        let (status, refusal) = gateway.call(&format!("-X {method}"), path);
        let log = gateway.replica.log();
        let field =
            |name: &str| Some(log.lines().last()?.split(&format!(" {name}=\"")).nth(1)?.split('"').next()?.to_owned());
        let [verb, group, namespace, name] =
            ["verb", "group", "namespace", "name"].map(|it| field(it).unwrap_or_default());
        let scope = if namespace.is_empty() {
            "at the cluster scope".into()
        } else {
            format!("in the namespace \"{namespace}\"")
        };
        let expected = match field("resource") {
            Some(resource) => format!("cannot {verb} resource \"{resource}\" in API group \"{group}\" {scope}"),
            None => format!("cannot {verb} path \"{}\"", field("path").unwrap()),
        };
        assert!(
            status == 403
                && text(&refusal["message"]).ends_with(&expected)
                && text(&refusal["details"]["name"]) == name,
            "{method} {path}: {expected} {name:?}: {refusal}"
        );
    }
}

fn anonymous_callers_and_revoked_tokens_get_no_further_than_at_the_api_server(t: &Scope) {
    let open = Gateway::start(&[shipped(t, &[6443])], &[]);
    let port = fleet::port();
    let own =
        [format!("--secure-port={port}"), "--endpoint-reconciler-type=none".into(), "--anonymous-auth=false".into()];
    let program = kubernetes("kube-apiserver");
    let _closed = Replica::of(&program, &[&t.cluster().server_flags[..], &own].concat());
    let [certificate, key] = ["admin.crt", "admin.key"].map(fleet::encoded);
    for client in [json!({}), json!({"bearerToken": null, "certData": certificate, "keyData": key})] {
        let gateway = Gateway::start(&[merge(shipped(t, &[port]), json!({"spec": {"clientConfig": client}}))], &[]);
        // A server that is starting answers some requests before it is healthy.
        until("the second server", || gateway.replica.metric("holdfast_gateway_server_healthy") == 1.0);
        assert_eq!(gateway.call(ADMIN, "/version").0, 200);
        assert_eq!([&open, &gateway].map(|it| it.call("", "/version").0), [200, 401]);
    }

    let account = t.create(json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "leaver"}}));
    let bearer = format!("--oauth2-bearer {}", sh(&format!("{} create token leaver", rig::kubectl(t))));
    assert_eq!(open.call(&bearer, "/api").0, 200);
    t.delete(&account);
    until("the token to be refused", || open.call(&bearer, "/api").0 == 401);
}
