//! TLS on both sides, and sets of certificates. The API server is the backend that speaks TLS.

use std::fs;

use super::*;

suite!(; holdfast_only:
    tls_ends_here_or_passes_through_and_a_backend_is_verified,
    a_half_published_set_is_withheld_also_after_a_restart,
    secrets_come_only_from_namespaces_that_opt_in_and_https_is_demanded_without_them,
);

fn tls_ends_here_or_passes_through_and_a_backend_is_verified(t: &Scope) {
    let ingress = Ingress::start(t, &[]);
    let echo = Echo::start();
    let lender = Scope::default();
    backend(t, "web", json!({}), &[(echo.port, "a")]);
    backend(
        t,
        "api",
        json!({"metadata": {"annotations": {"contour.heptio.com/upstream-protocol.h2": "80"}}}),
        &[(6443, "a")],
    );
    [t, &lender].into_iter().for_each(opt_in);
    lender.create(tls_secret(&lender, "tls", "*.shop.example"));
    let lent = |more: Value| json!({"tls": merge(json!({"secretName": format!("{}/tls", lender.namespace())}), more)});
    let www = root(
        t,
        "www.shop",
        json!({"virtualhost": lent(json!({})), "routes": [to("/", "web"), merge(to("/open", "web"), json!({"permitInsecure": true}))]}),
    );
    await_verdict(t, &www, "invalid", "is not delegated");
    let spec = json!({"delegations": [{"secretName": "tls", "targetNamespaces": [t.namespace()]}]});
    lender.create(json!({"apiVersion": "contour.heptio.com/v1beta1", "kind": "TLSCertificateDelegation", "metadata": {"name": "lend"}, "spec": spec}));
    root(
        t,
        "new.shop",
        json!({"virtualhost": lent(json!({"minimumProtocolVersion": "1.3"})), "routes": [to("/", "web")]}),
    );
    assert_eq!(ingress.await_status("https://new.shop.example/", 200)["headers"]["x-forwarded-proto"], "https");
    for (arguments, url, status) in [
        ("--http1.1 --tls-max 1.2", "https://www.shop.example/", 200),
        ("--tls-max 1.1 --ciphers DEFAULT:@SECLEVEL=0", "https://www.shop.example/", 0),
        ("--tls-max 1.2", "https://new.shop.example/", 0),
        ("--tls-max 1.2 -H 'Host: new.shop.example'", "https://www.shop.example/", 421),
        ("-k", "https://other.example/", 0),
        ("", "http://www.shop.example/open", 200),
    ] {
        assert_eq!(ingress.call(arguments, url).0, status, "{arguments} {url}");
    }
    let told = |format: &str, url: &str| format!("curl -so /dev/null -w '{format}' {}", ingress.at(url));
    await_output(
        &told("%{http_code} %{redirect_url}", "http://www.shop.example:81/a?b"),
        "301 https://www.shop.example/a?b",
    );
    await_output(&told("%{http_version}", "https://www.shop.example/"), "2");
    let uncovered = root(t, "deep.www.shop", json!({"virtualhost": lent(json!({})), "routes": [to("/", "web")]}));
    await_verdict(t, &uncovered, "valid", "does not cover deep.www.shop.example");
    assert_eq!(ingress.replica.metric("holdfast_ingress_uncovered_hosts"), 1.0);

    for (name, file) in [("good", "ca.crt"), ("other", "admin.crt")] {
        t.create(secret(name, json!({"ca.crt": fs::read_to_string(world::folder().join(file)).unwrap()})));
    }
    let verified = |prefix: &str, secret: &str, name: &str| {
        let service = json!({"name": "api", "port": 80, "validation": {"caSecret": secret, "subjectName": name}});
        json!({"match": prefix, "prefixRewrite": "/version", "services": [service]})
    };
    let name = "kubernetes.default.svc";
    root(
        t,
        "api",
        json!({"routes": [verified("/a", "good", name), verified("/b", "good", "other.svc"), verified("/c", "other", name), to("/", "api")]}),
    );
    assert_eq!(ingress.await_status("http://api.example/a", 200)["major"], "1");
    assert_eq!(
        ["b", "c", "version"].map(|it| ingress.call("", &format!("http://api.example/{it}")).0),
        [503, 503, 200]
    );

    let services = |name: &str| json!({"services": [{"name": name, "port": 80}]});
    t.create(route_object(t.namespace(), "stream", json!({"tcpproxy": services("api")})));
    root(
        t,
        "through",
        json!({"virtualhost": {"fqdn": name, "tls": {"passthrough": true}}, "tcpproxy": {"delegate": {"name": "stream"}}}),
    );
    root(t, "ended.shop", json!({"virtualhost": lent(json!({})), "tcpproxy": services("web")}));
    assert!(ingress.await_status("https://ended.shop.example/a/../b", 200)["line"] == "GET /a/../b HTTP/1.1");
    // The API server sees the caller's own certificate.
    until("passthrough", || {
        ingress.call("--cert admin.crt --key admin.key", &format!("https://{name}/api/v1/namespaces/default")).0 == 200
    });
}

fn a_half_published_set_is_withheld_also_after_a_restart(t: &Scope) {
    rig::cloud(t);
    let own = t.namespace();
    let echo = Echo::start();
    let kubectl = rig::kubectl(t);
    opt_in(t);
    let mut ingress = Ingress::start(t, &["--use-secret-checksum", &format!("--checksum-namespace={own}")]);
    backend(t, "web", json!({}), &[(echo.port, "a")]);
    let names = ["a-1", "b-2", "skipped"];
    let roots =
        names.map(|it| root(t, it, json!({"virtualhost": {"tls": {"secretName": it}}, "routes": [to("/", "web")]})));
    // Writes a version of the set, and returns its files and its certificates.
    let make = |version: &str| {
        let one = |(name, key): (&str, &str)| {
            let secret = merge(
                tls_secret(t, name, &format!("{name}.example")),
                json!({"metadata": {"annotations": {key: version}}}),
            );
            let file = world::folder().join(format!("{own}-{name}-{version}.json"));
            fs::write(&file, secret.to_string()).unwrap();
            (quote(file), fs::read_to_string(world::folder().join(format!("{own}-{name}.crt"))).unwrap())
        };
        let keys = ["nginx.ingress.kubernetes.io/version", "fs.ingress.alibaba/version", "fs.ingress.alibaba/version"];
        names.into_iter().zip(keys).map(one).unzip::<_, _, Vec<_>, Vec<_>>()
    };
    let [(old_files, old), (new_files, new)] = ["1", "2"].map(make);
    let address = format!("{CLOUD_IP}:{}", ingress.ports[1]);
    let shown = || {
        names.map(|it| {
            run(&format!("openssl s_client -connect {address} -servername {it}.example | openssl x509")).stdout
        })
    };
    let apply = |file: &String| sh(&format!("{kubectl} apply -f {file}"));
    let checksum = format!("{} checksum", quote(fleet::program("ingress")));
    old_files.iter().for_each(|it| drop(apply(it)));
    await_verdict(t, &roots[1], "invalid", "is withheld");
    sh(&format!(
        "{checksum} -n {own} --kubeconfig {} | sed s,/v1,/v1alpha1, | {kubectl} apply -f -",
        quote(&t.cluster().admin)
    ));
    until("the first set", || shown() == [&*old[0], &old[1], ""]);
    await_verdict(t, &roots[2], "invalid", "its name does not end in a number");

    // The checksum is changed in place, and one Secret of two follows.
    let sum: Value = serde_json::from_str(&sh(&format!("{checksum} {}", new_files.join(" ")))).unwrap();
    let by_hand = format!("openssl x509 -in {own}-b-2.crt -outform DER | sha1sum | cut -c -40");
    let lacking = format!("2-2-{}", run(&by_hand).checked("sha1sum"));
    assert_eq!(sum["spec"]["ids"][1], lacking);
    let told = sh(&format!("{checksum} {} /dev/null 2>&1", new_files[0]));
    assert!(told.starts_with("skipping /dev/null: it has no object of kind Secret"), "{told}");
    t.patch(&sum, json!({"spec": sum["spec"]}));
    apply(&new_files[0]);
    let missing = format!("IDs with no Secret: [\"{lacking}\"]");
    until("an event", || t.events(&sum).iter().any(|it| text(&it["message"]).contains(&missing)));
    let assert_withheld = |ingress: &Ingress| {
        until("a metric", || {
            ingress.replica.metric(&format!("holdfast_ingress_checksum_differing_id{{id=\"{lacking}\"")) == 1.0
        });
        assert!(
            ingress.replica.log().contains(&missing)
                && ingress.replica.metric("nginx_ingress_controller_secret_checksum_errors") > 0.0
        );
        assert_eq!(shown(), [&*old[0], &old[1], ""]);
    };
    assert_withheld(&ingress);
    ingress.replica.stop();
    ingress.replica.revive();
    assert_withheld(&ingress);

    apply(&new_files[1]);
    until("the second set", || shown() == [&*new[0], &new[1], ""]);
    let figures = ["errors", "success"]
        .map(|it| ingress.replica.metric(&format!("nginx_ingress_controller_secret_checksum_{it}")));
    assert_eq!(figures, [0.0, 1.0]);
}

fn secrets_come_only_from_namespaces_that_opt_in_and_https_is_demanded_without_them(t: &Scope) {
    let mut ingress = Ingress::start(t, &[]);
    let echo = Echo::start();
    let account = quote(rig::account_of(t, "ingress"));
    for place in ["--all-namespaces", "-n holdfast-gateway", &format!("-n {}", t.namespace())] {
        let said = run(&format!("{} --kubeconfig {account} get secrets {place}", t.cluster().kubectl()));
        assert!(said.stderr.contains("Forbidden"), "{said:?}");
    }
    backend(t, "web", json!({}), &[(echo.port, "a")]);
    let secret = t.create(tls_secret(t, "tls", "*.bank.example"));
    let secured = json!({
        "metadata": {"annotations": {"ingress.kubernetes.io/force-ssl-redirect": "true"}},
        "spec": {"tls": [{"hosts": ["*.bank.example"], "secretName": "tls"}]},
    });
    t.create(merge(ingress_object(t.namespace(), "www.bank.example", "/"), secured));
    ingress.await_status("http://www.bank.example/", 301);
    until("the remedy", || ingress.replica.log().contains("has no RoleBinding that gives the ingress the ClusterRole"));
    assert_eq!(ingress.call("", "https://www.bank.example/").0, 0);

    opt_in(t);
    ingress.await_status("https://www.bank.example/", 200);
    t.patch(&secret, json!({"data": {"tls.key": "bm9uZQ=="}}));
    ingress.await_status("https://www.bank.example/", 0);
    assert_eq!(ingress.call("", "http://www.bank.example/").0, 301);

    t.patch(&secret, json!({"data": secret["data"]}));
    ingress.await_status("https://www.bank.example/", 200);
    sh(&format!("{} delete rolebinding holdfast-ingress", rig::kubectl(t)));
    ingress.replica.stop();
    ingress.replica.revive();
    until("the note", || ingress.replica.log().contains("is served as it last was"));
    assert_eq!(ingress.call("", "https://www.bank.example/").0, 200);
}
