//! The node-local API. Each test has a node of its own, since nearly all pull its uplink.

use std::sync::Arc;

use holdfast_tests::addons::{self, Addon};
use holdfast_tests::cluster;
use holdfast_tests::parts::tool;
use holdfast_tests::prelude::*;
use holdfast_tests::shell::Output;
use nix::sys::signal::Signal;

suite! {
    ;
    holdfast_only:
    a_service_works_after_an_offline_power_cut_and_a_clean_offline_reboot,
    informers_work_through_an_outage_and_see_what_the_node_observes,
    only_pods_that_trust_it_are_steered_and_only_while_it_is_on,
    steering_wins_over_kube_proxy_in_either_mode_and_needs_no_route,
    requests_pass_with_the_callers_own_rights,
    no_caller_reads_what_only_another_was_given,
    lists_follow_their_watches_and_a_miss_is_an_error,
    the_cache_is_sealed_bounded_and_written_only_on_change,
}

const SERVICE: &str = "https://10.203.0.1";
const CONTROL_PLANE: &str = "https://10.201.0.1:6443";
const SETTINGS: &str = "/etc/holdfast/holdfast.yaml";
const OWN_AUTHORITY: &str = "/run/holdfast/local-api/ca.crt";
const CACHE: &str = "/var/lib/kubelet/holdfast/local-api/v1";
const JSON: &str = "application/json";
const PROTOBUF: &str = "application/vnd.kubernetes.protobuf";

fn configure(node: &Node, settings: Value) {
    node.write(SETTINGS, json!({"localApi": merge(json!({"enabled": true}), settings)}).to_string());
    node.sh("sync -f /var");
}

fn boot(t: &Scope, settings: Value) -> Arc<Node> {
    let node = t.prepare(t.spec());
    configure(&node, settings);
    node.start_agent();
    t.await_node(&node, "Ready", is_ready);
    node
}

fn stop_agent(node: &Node) {
    assert_eq!(node.with_agent(|agent| agent.stop(Signal::SIGTERM)), Some(0));
}

/// Makes an account that may do these things in the test's namespace.
fn account(t: &Scope, name: &str, verbs: &[&str], resources: &[&str]) -> Value {
    let (rbac, metadata) = ("rbac.authorization.k8s.io/v1", json!({"name": name}));
    t.create(json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": metadata}));
    let rules = json!([{"apiGroups": [""], "verbs": verbs, "resources": resources}]);
    t.create(json!({"apiVersion": rbac, "kind": "Role", "metadata": metadata, "rules": rules}));
    t.create(json!({
        "apiVersion": rbac, "kind": "RoleBinding", "metadata": metadata,
        "roleRef": {"kind": "Role", "name": name},
        "subjects": [{"kind": "ServiceAccount", "name": name, "namespace": t.namespace()}],
    }))
}

fn pod_of(name: &str, account: &str) -> Value {
    pod(name, IDLE, json!({}), json!({"serviceAccountName": account}))
}

fn host_pod(name: &str) -> Value {
    pod(name, IDLE, json!({}), json!({"hostNetwork": true}))
}

fn path(t: &Scope, rest: &str) -> String {
    format!("/api/v1/namespaces/{}/{rest}", t.namespace())
}

/// The machine's own programs, run in a pod's network and cgroup.
struct Inside<'a> {
    node: &'a Node,
    pid: String,
}

impl<'a> Inside<'a> {
    fn of(node: &'a Node, pod: &Value) -> Self {
        let pid =
            node.sh(&format!("ctr -n k8s.io task list | awk '$1 == \"{}\" {{print $2}}'", node.await_running(pod)));
        Self { node, pid }
    }

    /// The script finds the pod's `$bundle` and `$token`.
    fn script(&self, script: &str) -> String {
        format!(
            "root=/sys/fs/cgroup; [ ! -d $root/unified ] || root=$root/unified
             echo $$ >$root$(sed -n 's/^0:://p' /proc/{0}/cgroup)/cgroup.procs
             own=/proc/{0}/root/var/run/secrets/kubernetes.io/serviceaccount
             export bundle=$own/ca.crt token=$(cat $own/token)
             exec nsenter -t {0} --net sh -ec {1}",
            self.pid,
            quote(script)
        )
    }

    fn run(&self, script: &str) -> Output {
        self.node.run(&self.script(script))
    }

    #[track_caller]
    fn sh(&self, script: &str) -> String {
        self.run(script).checked(script)
    }

    /// Whether the server at this URL has a certificate from that authority.
    fn meets(&self, url: &str, authority: &str) -> bool {
        self.run(&format!("curl -s --max-time 40 --cacert {authority} --capath /none {url}/version")).code == Some(0)
    }

    fn is_steered(&self, url: &str) -> bool {
        self.meets(url, OWN_AUTHORITY)
    }

    fn is_direct(&self, url: &str) -> bool {
        self.meets(url, &quote(cluster::authority()))
    }

    /// The status and the body of a request to the Service, with only these arguments of curl.
    #[track_caller]
    fn curl(&self, arguments: &str, path: &str) -> (u16, String) {
        let url = quote(format!("{SERVICE}{path}"));
        let output =
            self.sh(&format!("curl -sS --compressed --cacert $bundle -w '\\n%{{http_code}}' {arguments} {url}"));
        let (body, status) = output.rsplit_once('\n').unwrap_or(("", &output));
        (status.parse().unwrap(), body.into())
    }

    #[track_caller]
    fn call(&self, arguments: &str, path: &str) -> (u16, Value) {
        let (status, body) = self.curl(&format!("-H \"Authorization: Bearer $token\" {arguments}"), path);
        (status, serde_json::from_str(&body).unwrap_or(body.into()))
    }

    #[track_caller]
    fn get(&self, path: &str) -> (u16, Value) {
        self.call("", path)
    }

    /// Waits until the API server's authorizer has heard of the caller's role.
    #[track_caller]
    fn fetch(&self, path: &str) -> Value {
        find(path, || Some(self.get(path)).filter(|(status, _)| *status == 200)).1
    }

    fn kubectl(&self, arguments: &str) -> Output {
        let (program, home) = (quote(tool("k8s/bin/kubectl")), "HOME=$(mktemp -d -p /run)");
        self.run(&format!("{home} {program} -s {SERVICE} --certificate-authority $bundle --token $token {arguments}"))
    }

    /// Pulls the uplink, and waits until the node-local API knows.
    fn go_offline(&self) {
        self.node.set_uplink(false);
        let ask =
            format!("curl -so /dev/null -w '%{{http_code}}' --cacert $bundle --oauth2-bearer $token {SERVICE}/healthz");
        until("an answer from the cache", || self.run(&ask).stdout == "503");
    }
}

fn bearer(token: &str) -> String {
    format!("-H 'Authorization: Bearer {token}'")
}

fn names(list: &Value) -> Vec<&str> {
    items(&list["items"]).iter().map(|it| text(&it["metadata"]["name"])).collect()
}

/// Each of the cache's files with its inode and time, once they have been the same for longer than a write is put off.
fn settled_files(node: &Node) -> String {
    let look = || node.sh(&format!("find {CACHE} -type f -printf '%f %i %T@\\n' | sort"));
    find("the cache to be written", || {
        let before = node.path(CACHE).exists().then(look)?;
        std::thread::sleep(std::time::Duration::from_secs(3));
        Some(before).filter(|it| *it == look())
    })
}

fn a_service_works_after_an_offline_power_cut_and_a_clean_offline_reboot(t: &Scope) {
    let node = t.prepare(t.spec().config(json!({"clusterDomain": "cluster.local"})));
    node.write(SETTINGS, "localApi: {enabled: true}\ndns: {enabled: true}");
    node.sh("sync -f /var");
    crate::dns::grant(t, &node);
    node.start_agent();
    t.await_node(&node, "Ready", is_ready);
    let proxy = Addon::KubeProxy.start(t, &node);
    // The control plane must not take the pods out of the Service while the node is away.
    let spec = json!({"selector": {"app": "web"}, "ports": [{"port": 80}], "publishNotReadyAddresses": true});
    t.create(json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": "web"}, "spec": spec}));
    let web = pod("web", &serving("echo open"), json!({}), json!({}));
    t.start(&node, merge(web, json!({"metadata": {"labels": {"app": "web"}}})));
    let client = t.start(&node, idle_pod("client"));
    let await_service = || {
        find_within(addons::PATIENCE, "the Service", || {
            (node.try_exec(&client, "timeout 3 wget -qO- http://web").stdout == "open\n").then_some(())
        });
    };
    await_service();
    // The cache is written when an outage is noticed, however busy other tests keep kube-proxy's lists.
    Inside::of(&node, &client).go_offline();
    settled_files(&node);

    for is_clean in [false, true] {
        if is_clean {
            stop_agent(&node);
            node.sh("for id in $(ctr -n k8s.io task list -q); do ctr -n k8s.io task kill -s KILL $id || :; done");
            node.kill_runtime();
            node.sh("sync -f /var");
        }
        node.cut_power();
        node.power_on();
        assert!(!node.sh("iptables-save").contains("KUBE-SVC"));
        node.start_runtime();
        node.start_agent();
        await_service();
    }

    let runs = node.containers(&proxy).len();
    node.set_uplink(true);
    let spec = json!({"selector": {"app": "web"}, "ports": [{"port": 80}], "publishNotReadyAddresses": true});
    let later = t.create(json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": "later"}, "spec": spec}));
    until("kube-proxy to hear of a new Service", || node.fetch(text(&later["spec"]["clusterIP"])).is_some());
    assert!(node.containers(&proxy).len() <= runs);
}

fn informers_work_through_an_outage_and_see_what_the_node_observes(t: &Scope) {
    let node = boot(t, json!({}));
    account(t, "reader", &["list", "watch"], &["configmaps", "pods"]);
    let labelled = |object| merge(object, json!({"metadata": {"labels": {"seen": "yes"}}}));
    let maps = ["a", "b", "c"].map(|name| t.create(labelled(config_map(name, json!({"n": "1"})))));
    let probe = json!({"exec": {"command": ["test", "!", "-e", "/tmp/unready"]}, "periodSeconds": 1, "failureThreshold": 1, "timeoutSeconds": 20});
    let main =
        json!({"readinessProbe": probe, "resources": {"requests": {"cpu": "10m"}, "limits": {"memory": "64Mi"}}});
    let watched = t.start(&node, labelled(pod("watched", IDLE, main, json!({}))));

    // Each has a selector of its own that means the same, so that none is served another's list.
    let start = |name: &str, resource: &str, accept: &str, extra: &str, streams: bool| {
        let script = format!(
            "KUBE_FEATURE_WatchListClient={streams} /informer -resource {resource} -accept {accept} -labels 'seen,!{name}' {extra} 2>/tmp/log"
        );
        let mount = json!({"volumeMounts": [{"name": "program", "mountPath": "/informer"}]});
        let volumes = json!([{"name": "program", "hostPath": {"path": tool("bin/informer")}}]);
        t.assign(&node, pod(name, &script, mount, json!({"serviceAccountName": "reader", "volumes": volumes})))
    };
    let of_maps = [
        start("json-pages", "configmaps", JSON, "-page 2", false),
        start("proto-pages", "configmaps", PROTOBUF, "-page 2", false),
        start("json-stream", "configmaps", JSON, "", true),
        start("proto-stream", "configmaps", PROTOBUF, "", true),
    ];
    let of_pods = [start("json-pods", "pods", JSON, "", false), start("proto-pods", "pods", PROTOBUF, "", false)];
    let await_lines = |attempt, expected: &[&str]| {
        for pod in &of_maps {
            let lines = find("an informer's lines", || {
                Some(node.output(pod, "main", attempt)).filter(|it| it.len() >= expected.len())
            });
            let sorted = |lines: Vec<&str>| std::collections::BTreeSet::from_iter(lines.into_iter().map(String::from));
            assert_eq!(
                sorted(lines.iter().map(String::as_str).collect()),
                sorted(expected.to_vec()),
                "{}",
                pod["metadata"]["name"]
            );
        }
    };
    let await_status = |attempt, what: &str, is_so: &dyn Fn(&Value) -> bool| {
        of_pods.each_ref().map(|pod| {
            find(what, || {
                let line = node.output(pod, "main", attempt).into_iter().rfind(|it| it != "synced")?;
                let status: Value = serde_json::from_str(line.splitn(3, ' ').nth(2)?).ok()?;
                Some(json!({"status": status})).filter(is_so)
            })
        })
    };
    let first = [r#"add a {"n":"1"}"#, r#"add b {"n":"1"}"#, r#"add c {"n":"1"}"#, "synced"];
    await_lines(0, &first);
    let [online, _] = await_status(0, "a ready pod", &is_ready);
    t.patch(&maps[0], json!({"data": {"n": "2"}}));
    t.delete(&maps[1]);
    await_lines(0, &[&first[..], &[r#"update a {"n":"2"}"#, r#"delete b {"n":"1"}"#]].concat());

    Inside::of(&node, &watched).go_offline();
    t.patch(&maps[2], json!({"data": {"n": "3"}}));
    node.exec(&watched, "touch /tmp/unready");
    await_status(0, "a pod that turned unready offline", &|pod| !is_ready(pod));
    node.exec(&watched, "rm /tmp/unready");
    for again in await_status(0, "a pod that is ready again", &is_ready) {
        assert_eq!(again["status"]["containerStatuses"], online["status"]["containerStatuses"]);
        assert_eq!(items(&again["status"]["conditions"]).len(), items(&online["status"]["conditions"]).len());
    }
    node.kill(&node.await_running(&watched));
    of_maps.iter().chain(&of_pods).for_each(|pod| node.kill(&node.await_running(pod)));
    let offline = [r#"add a {"n":"2"}"#, r#"add c {"n":"1"}"#, "synced"];
    await_lines(1, &offline);
    let has_restarted = |pod: &Value| main_status(pod)["restartCount"] == 1 && is_ready(pod);
    until("both encodings to agree", || {
        let [from_json, from_protobuf] = await_status(1, "a pod that restarted offline", &has_restarted);
        from_json == from_protobuf
    });
    assert_eq!(main_status(&t.current(&watched))["restartCount"], 0);

    node.set_uplink(true);
    await_lines(1, &[&offline[..], &[r#"update c {"n":"3"}"#]].concat());
    t.delete(&watched);
    for pod in &of_pods {
        until("the pod's deletion", || node.output(pod, "main", 1).iter().any(|it| it.starts_with("delete watched")));
    }
}

fn only_pods_that_trust_it_are_steered_and_only_while_it_is_on(t: &Scope) {
    let node = t.boot(t.spec());
    let host = || node.sh("nft list tables | grep holdfast || :; ip -brief address show lo; ip rule; ip -6 rule");
    let untouched = host();
    let earlier = [idle_pod("earlier"), host_pod("earlier-host")].map(|it| t.start(&node, it));
    node.kill_agent();
    configure(&node, json!({}));
    node.start_agent();
    let unwilling = merge(idle_pod("unwilling"), json!({"metadata": {"annotations": {"holdfast/local-api": "false"}}}));
    let tokenless = pod("tokenless", IDLE, json!({}), json!({"automountServiceAccountToken": false}));
    let [own, hosted, unwilling, tokenless] =
        [idle_pod("own"), host_pod("hosted"), unwilling, tokenless].map(|it| t.start(&node, it));
    let steered = [&own, &hosted].map(|pod| Inside::of(&node, pod));
    let assert_steered =
        || steered.iter().for_each(|it| assert!(it.is_steered(SERVICE) && it.is_steered(CONTROL_PLANE)));
    assert_steered();
    for pod in earlier.iter().chain([&unwilling, &tokenless]) {
        assert!(Inside::of(&node, pod).is_direct(CONTROL_PLANE), "{}", pod["metadata"]["name"]);
    }
    node.sh(&format!("curl -s --cacert {} {CONTROL_PLANE}/version", quote(cluster::authority())));
    assert_eq!(node.run("curl -sk https://169.254.20.11:10261/version").code, Some(7));

    // The bundle holds both authorities, and the node's is good in 1970 and in 2999.
    for time in [0_u64, 32_500_000_000] {
        let verify =
            format!("-CAfile $bundle -verify_return_error -verify_hostname kubernetes.default.svc -attime {time}");
        steered[0].sh(&format!("openssl s_client -connect 10.203.0.1:443 {verify} </dev/null"));
    }
    let cluster = std::fs::read_to_string(cluster::authority()).unwrap();
    assert_eq!(steered[0].sh("cat $bundle"), (cluster.clone() + &node.read(OWN_AUTHORITY)).trim());
    assert_eq!(Inside::of(&node, &unwilling).sh("cat $bundle"), cluster.trim());

    node.kill(&node.await_running(&earlier[0]));
    assert!(Inside::of(&node, &t.await_restart(&earlier[0])).is_steered(SERVICE));

    // While the agent is stopped pods go directly, and what they open then is cut when it is back.
    stop_agent(&node);
    assert_eq!(host(), untouched);
    let mut talks = steered.each_ref().map(|it| {
        let ask = "while printf 'GET /version HTTP/1.1\\r\\nHost: a\\r\\n\\r\\n'; do sleep 1; done";
        let script = it.script(&format!("{ask} | openssl s_client -quiet -alpn http/1.1 -connect 10.201.0.1:6443"));
        let talk = node.spawn(&it.pid, &["sh", "-ec", &script]);
        until("a direct answer", || std::fs::read_to_string(node.log_path(&it.pid)).unwrap().contains("gitVersion"));
        talk
    });
    assert!(talks.iter_mut().all(|it| it.is_running()));
    node.start_agent();
    until("direct connections to be cut", || talks.iter_mut().all(|it| !it.is_running()));
    assert_steered();
    assert!(Inside::of(&node, &earlier[1]).is_direct(CONTROL_PLANE));

    settled_files(&node);
    node.kill_agent();
    configure(&node, json!({"enabled": false}));
    node.start_agent();
    until("the bundle to be the cluster's", || steered[0].sh("cat $bundle") == cluster.trim());
    assert_eq!(host(), untouched);
    assert!(steered.iter().all(|it| it.is_direct(CONTROL_PLANE)));
    assert!(!node.path(CACHE).exists() && !node.path(OWN_AUTHORITY).exists());
}

fn steering_wins_over_kube_proxy_in_either_mode_and_needs_no_route(t: &Scope) {
    let node = boot(t, json!({"addresses": ["[fd00:201::1]:6443"]}));
    let tokenless = pod("direct", IDLE, json!({}), json!({"automountServiceAccountToken": false}));
    let [own, hosted, direct] =
        [idle_pod("own"), host_pod("hosted"), tokenless].map(|it| Inside::of(&node, &t.start(&node, it)));
    let (program, admin) = (tool("k8s/bin/kube-proxy"), t.cluster().admin.display());
    for mode in ["iptables", "nftables"] {
        until("no rule for the Service", || direct.run(&format!("curl -sk --max-time 1 {SERVICE}")).code != Some(0));
        let flags = format!("--kubeconfig={admin} --proxy-mode={mode} --conntrack-max-per-core=0 --oom-score-adj=0");
        let proxy = node.spawn("kube-proxy", &["sh", "-c", &format!("exec {} {flags}", quote(&program))]);
        until("kube-proxy's rule", || direct.run(&format!("curl -sk --max-time 2 {SERVICE}")).code == Some(0));
        assert!(direct.is_direct(SERVICE) && own.is_steered(SERVICE) && hosted.is_steered(SERVICE), "{mode}");
        drop(proxy);
        node.sh(&format!("{} --cleanup", quote(&program)));
    }
    let given = hosted.fetch("/api");
    node.sh("ip address flush dev eth0");
    for url in [SERVICE, CONTROL_PLANE, "https://[fd00:201::1]:6443"] {
        assert!(hosted.is_steered(url), "{url}");
    }
    assert_eq!((hosted.get("/api"), own.get("/api")), ((200, given.clone()), (200, given)));
}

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
        let (program, namespace) = (quote(tool("k8s/bin/kubectl")), t.namespace());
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
    let (inside, other) = (Inside::of(&node, &keeper), Inside::of(&node, &t.start(&node, pod_of("other", "other"))));
    let (own_token, brief_token) = (inside.sh("echo $token"), Inside::of(&node, &brief).sh("echo $token"));
    let mint = || {
        let request = json!({"apiVersion": "authentication.k8s.io/v1", "kind": "TokenRequest"});
        let (_, answer) = t.api().request("POST", &path(t, "serviceaccounts/keeper/token"), &request).unwrap();
        text(&answer["status"]["token"]).to_owned()
    };
    let (used, unused) = (mint(), mint());
    for name in ["pin", "acted", "taken"] {
        t.create(secret(name, json!({"pin": "1234"})));
    }
    let (pin, acted, taken) = (path(t, "secrets/pin"), path(t, "secrets/acted"), path(t, "secrets/taken"));
    let list = path(t, "secrets?fieldSelector=metadata.name%3Dpin");
    let (given, _, _) = (inside.fetch(&pin), inside.fetch(&list), inside.fetch(&taken));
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

fn lists_follow_their_watches_and_a_miss_is_an_error(t: &Scope) {
    let node = boot(t, json!({}));
    account(t, "reader", &["get", "list", "watch", "create"], &["configmaps", "pods", "pods/log"]);
    let inside = Inside::of(&node, &t.start(&node, pod_of("reader", "reader")));
    let map = |name, shelf, size| {
        t.create(merge(
            config_map(name, json!({"a": "x".repeat(size)})),
            json!({"metadata": {"labels": {"shelf": shelf}}}),
        ))
    };
    // The API server compresses an answer of this size.
    let (a, _, _) = (map("a", "top", 1), map("b", "top", 200_000), map("c", "low", 1));
    let [top, low, any] =
        ["shelf%3Dtop", "shelf%3Dlow", "shelf"].map(|it| path(t, &format!("configmaps?labelSelector={it}")));
    let version = text(&inside.fetch(&top)["metadata"]["resourceVersion"]).to_owned();
    let page = inside.fetch(&format!("{any}&limit=1"));
    assert_eq!(inside.get(&path(t, "configmaps/none")).0, 404);
    inside.fetch(&path(t, "pods"));
    assert_eq!(inside.get(&path(t, "pods/reader/log")).0, 200);
    let through_kubectl = || {
        let commands = [
            "api-resources --api-group=apps -o name",
            &format!("-n {} get configmaps -l shelf=low -o wide --no-headers", t.namespace()),
        ];
        commands.map(|it| inside.kubectl(it).checked(it).split(' ').next().unwrap().to_owned())
    };
    let online = through_kubectl();
    t.delete(&a);
    map("d", "top", 1);
    let watch = |list: &str, query: &str| {
        let (status, events) =
            inside.curl("-H \"Authorization: Bearer $token\"", &format!("{list}&watch=1&timeoutSeconds=2&{query}"));
        let word = |line| {
            serde_json::from_str::<Value>(line)
                .ok()
                .map(|it| format!("{} {}", text(&it["type"]), text(&it["object"]["metadata"]["name"])))
        };
        (status, events.lines().filter(|_| status == 200).filter_map(word).collect::<Vec<_>>().join(", "))
    };
    until("the events", || watch(&top, &format!("resourceVersion={version}")).1 == "DELETED a, ADDED d");
    // This one's list is never asked for.
    assert_eq!(watch(&low, "").1, "ADDED c");

    inside.go_offline();
    let (_, listed) = inside.get(&format!("{top}&limit=1"));
    assert_eq!((names(&listed), names(&inside.get(&low).1)), (vec!["b", "d"], vec!["c"]));
    assert_eq!(watch(&top, ""), (200, "ADDED b, ADDED d".into()));
    assert_eq!(
        watch(&top, &format!("resourceVersion={}", text(&listed["metadata"]["resourceVersion"]))),
        (200, String::new())
    );
    assert_eq!(watch(&top, &format!("resourceVersion={version}")).0, 410);
    assert_eq!(through_kubectl(), online);
    assert_eq!(inside.get(&path(t, "configmaps/none")).0, 404);
    assert_eq!(inside.get(&path(t, "pods/reader")).1["kind"], "Pod");
    let next = format!("{any}&limit=1&continue={}", text(&page["metadata"]["continue"]));
    let other_group = format!("/apis/metrics.k8s.io/v1/namespaces/{}/pods", t.namespace());
    let unknown = [path(t, "configmaps"), path(t, "configmaps/a"), path(t, "pods/none"), path(t, "pods/reader/log")];
    for path in unknown.iter().chain([&any, &next, &other_group, &format!("{any}&watch=1")]) {
        let (status, body) = inside.get(path);
        assert!(
            status == 503 && body["kind"] == "Status" && text(&body["message"]).contains("not given"),
            "{path}: {body}"
        );
    }
    assert_eq!(inside.call(&format!("-H 'Accept: {PROTOBUF}'"), &top).0, 503);
    for method in ["POST", "PUT", "PATCH", "DELETE"] {
        assert_eq!(inside.call(&format!("-X {method} -d '{{}}'"), &path(t, "configmaps/b")).0, 503);
    }
    node.set_uplink(true);
    assert_eq!(names(&inside.fetch(&any)), ["b", "c", "d"]);
}

fn the_cache_is_sealed_bounded_and_written_only_on_change(t: &Scope) {
    let node = boot(t, json!({"cacheMemory": "128Ki", "cacheDisk": "256Ki"}));
    let [modest, greedy] = ["modest", "greedy"].map(|name| {
        account(t, name, &["get", "list", "watch"], &["configmaps"]);
        Inside::of(&node, &t.start(&node, pod_of(name, name)))
    });
    let small = t.create(config_map("small", json!({"word": "swordfish"})));
    let (one, list) = (path(t, "configmaps/small"), path(t, "configmaps?fieldSelector=metadata.name%3Dsmall"));
    let ask = || (modest.fetch(&one), modest.fetch(&list), modest.get(&format!("{list}&watch=1&timeoutSeconds=1")));
    ask();
    assert!(modest.is_steered(SERVICE));
    let files = settled_files(&node);
    assert_eq!(files.lines().count(), 3);
    assert_eq!(node.run(&format!("grep -r -e swordfish -e small {CACHE}")).code, Some(1));
    assert_eq!(node.sh(&format!("stat -c %a {CACHE} {CACHE}/*")), "700\n600\n600\n600");
    // The list's version moves on with any write to the resource.
    t.create(config_map("huge", json!({"a": "x".repeat(70_000)})));
    ask();
    stop_agent(&node);
    node.start_agent();
    until("steering", || modest.is_steered(SERVICE));
    ask();
    assert_eq!(settled_files(&node), files);
    t.patch(&small, json!({"data": {"word": "marlin"}}));
    modest.fetch(&one);
    assert_eq!(settled_files(&node).lines().filter(|it| !files.contains(it)).count(), 1);

    let many: Vec<_> =
        (0..20).map(|it| path_of(&t.create(config_map(&format!("m{it}"), json!({"a": "x".repeat(30_000)}))))).collect();
    let huge = path(t, "configmaps/huge");
    for path in many.iter().chain([&huge]) {
        assert!(text(&greedy.fetch(path)["data"]["a"]).len() >= 30_000);
    }
    modest.go_offline();
    settled_files(&node);
    let used: usize = node.sh(&format!("cat {CACHE}/* | wc -c")).parse().unwrap();
    assert!((128 << 10..=256 << 10).contains(&used), "{used}");
    assert_eq!([&many[0], &many[14], &many[19], &huge].map(|it| greedy.get(it).0), [503, 200, 200, 503]);
    assert_eq!(modest.get(&one).1["data"]["word"], "marlin");
    assert_eq!(node.logged("does not keep an answer of more than 65536 bytes").len(), 1);

    node.kill_agent();
    let mut own = files.lines().map(|it| format!("{CACHE}/{}", it.split(' ').next().unwrap()));
    node.sh(&format!("truncate -s 0 {}; truncate -s -1 {}", own.next().unwrap(), own.next().unwrap()));
    node.start_agent();
    until("steering", || modest.is_steered(SERVICE));
    assert_eq!([modest.get(&one).0, modest.get(&list).0, greedy.get(&many[19]).0], [503, 503, 200]);
    assert!(
        node.logged("setting a cached answer aside").len() == 2 && node.path(&format!("{CACHE}/last.damaged")).exists()
    );
    node.set_uplink(true);
    modest.fetch(&one);
    modest.go_offline();
    assert_eq!(modest.get(&one).0, 200);
}
