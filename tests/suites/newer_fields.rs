//! The fields of a pod that Kubernetes has turned on since 1.34, but for restart rules and certificates.

use holdfast_proto::pods::pods_client::PodsClient;
use holdfast_proto::pods::{EventType, GetPodRequest, WatchPodsRequest};
use holdfast_tests::dial;
use holdfast_tests::doubles::HealthServer;
use holdfast_tests::parts::tool;
use holdfast_tests::prelude::*;
use holdfast_tests::shell::PATIENCE;

suite!(
    a_container_takes_variables_from_a_file_that_an_init_container_wrote,
    a_pod_names_its_own_host_and_sets_the_newer_safe_sysctls,
    a_running_init_container_is_resized,
    a_pods_own_resources_are_resized_once_there_is_room,
    the_pods_socket_tells_of_a_pods_life;
    holdfast_only:
    a_file_of_variables_cannot_be_a_link_out_of_its_volume_or_a_pipe,
    a_container_is_stopped_with_the_signal_that_it_names,
    a_volume_has_its_own_mode_and_its_files_their_users,
    a_probe_speaks_http2_in_the_clear_when_it_is_told_to,
    a_grpc_probe_speaks_tls_when_it_is_told_to,
);

/// Its init container runs `writer` in the volume, and `main` has a variable for each (name, file, optional).
fn reading(name: &str, writer: &str, wanted: &[(&str, &str, bool)]) -> Value {
    let variable = |(key, path, optional): &(&str, &str, bool)| {
        let source = json!({"volumeName": "v", "path": path, "key": key, "optional": optional});
        json!({"name": key, "valueFrom": {"fileKeyRef": source}})
    };
    let first =
        container("first", &format!("cd /v; {writer}"), json!({"volumeMounts": [{"name": "v", "mountPath": "/v"}]}));
    let spec = json!({"initContainers": [first], "volumes": [{"name": "v", "emptyDir": {}}]});
    pod(name, IDLE, json!({"env": Value::from_iter(wanted.iter().map(variable))}), spec)
}

fn a_container_takes_variables_from_a_file_that_an_init_container_wrote(t: &Scope) {
    let node = t.node();
    let writer = r#"printf "SHOP='north \$x'\nTILL='7' # note\n" >all.env"#;
    let wanted = [("SHOP", "all.env", false), ("TILL", "all.env", false), ("NONE", "all.env", true)];
    let pod = t.start(&node, reading("reader", writer, &wanted));
    assert_eq!(node.exec(&pod, "echo $SHOP/$TILL/${NONE-unset}"), "north $x/7/unset");
    let lacking = t.assign(&node, reading("lacking", writer, &[("NONE", "all.env", false)]));
    t.await_complaint(&lacking, &["NONE", "all.env"]);
}

fn a_file_of_variables_cannot_be_a_link_out_of_its_volume_or_a_pipe(t: &Scope) {
    let node = t.node();
    node.write("/run/private.env", "KEY='of the host'\n");
    for (name, writer, cause) in [
        ("link", "ln -s /run/private.env f", "leads out of the volume"),
        ("pipe", "mkfifo f", "not a regular file"),
        ("huge", "dd if=/dev/zero of=f bs=1024 count=2048", "larger than the limit"),
    ] {
        let pod = t.assign(&node, reading(name, writer, &[("KEY", "f", true)]));
        t.await_complaint(&pod, &[cause]);
    }
}

fn a_pod_names_its_own_host_and_sets_the_newer_safe_sysctls(t: &Scope) {
    let node = t.node();
    let sysctls = [("tcp_slow_start_after_idle", "0"), ("tcp_notsent_lowat", "4096")];
    let sysctls = sysctls.map(|(name, value)| json!({"name": format!("net.ipv4.{name}"), "value": value}));
    let spec =
        json!({"hostnameOverride": "till.shop.test", "subdomain": "unused", "securityContext": {"sysctls": sysctls}});
    let pod = t.start(&node, pod("named", IDLE, json!({}), spec));
    let script =
        "cd /proc/sys; echo $(cat kernel/hostname net/ipv4/tcp_slow_start_after_idle net/ipv4/tcp_notsent_lowat)";
    assert_eq!(node.exec(&pod, script), "till.shop.test 0 4096");
    assert_eq!(node.exec(&pod, "tail -1 /etc/hosts"), format!("{}\ttill.shop.test", text(&pod["status"]["podIP"])));
}

fn a_running_init_container_is_resized(t: &Scope) {
    let node = t.node();
    let memory = |amount: &str| json!({"requests": {"memory": amount}, "limits": {"memory": amount}});
    let limit = "cat /sys/fs/cgroup/memory.max /sys/fs/cgroup/memory/memory.limit_in_bytes 2>/dev/null";
    let script = format!("until [ $({limit}) = {} ]; do sleep 0.2; done", 48 << 20);
    let spec = json!({"initContainers": [container("first", &script, json!({"resources": memory("32Mi")}))]});
    let pod = t.assign(&node, pod("growing", IDLE, json!({}), spec));
    let running =
        t.await_that(&pod, "begun", |pod| pod["status"]["initContainerStatuses"][0]["state"]["running"].is_object());
    let mut all = running["spec"]["initContainers"].clone();
    all[0]["resources"] = memory("48Mi");
    t.api().patch(&format!("{}/resize", path_of(&pod)), &json!({"spec": {"initContainers": all}}));
    assert_eq!(t.await_ready(&pod)["status"]["initContainerStatuses"][0]["restartCount"], 0);
}

fn a_pods_own_resources_are_resized_once_there_is_room(t: &Scope) {
    let node = t.boot(t.spec());
    let own = |cpu: &str, memory: &str| json!({"resources": {"requests": {"cpu": cpu}, "limits": {"memory": memory}}});
    let cores = t.node_object(&node)["status"]["allocatable"]["cpu"].take();
    let other = t.start(&node, pod("other", IDLE, json!({}), own("100m", "32Mi")));
    let pod = t.start(&node, pod("whole", IDLE, json!({}), own("100m", "32Mi")));
    let running = node.running(&pod);
    let resize = |spec: Value| t.api().patch(&format!("{}/resize", path_of(&pod)), &json!({"spec": spec}));
    let limit = || {
        node.exec(&pod, "cat /sys/fs/cgroup/memory.max 2>/dev/null || cat /sys/fs/cgroup/memory/memory.limit_in_bytes")
    };

    resize(own(text(&cores), "48Mi"));
    t.await_event(&pod, "ResizeDeferred");
    node.kill_agent();
    node.start_agent();
    throughout(2, "it keeps what it had", || {
        t.current(&pod)["status"]["allocatedResources"]["cpu"] == "100m" && limit() == (32 << 20).to_string()
    });
    t.api().delete(&path_of(&other));
    t.await_that(&pod, "resized", |pod| pod["status"]["resources"]["limits"]["memory"] == "48Mi");
    assert_eq!(t.current(&pod)["status"]["allocatedResources"]["cpu"], cores);
    assert_eq!(limit(), (48 << 20).to_string());
    t.await_event(&pod, "ResizeCompleted");
    assert_eq!(node.running(&pod), running);
}

fn a_container_is_stopped_with_the_signal_that_it_names(t: &Scope) {
    let node = t.node();
    let script = "trap 'exit 12' USR2; trap 'exit 15' TERM; touch /tmp/listening; sleep 1000 & wait";
    let main = json!({"lifecycle": {"stopSignal": "SIGUSR2"}});
    let pod = t.start(&node, pod("told", script, main, json!({"os": {"name": "linux"}})));
    node.exec(&pod, "until [ -e /tmp/listening ]; do sleep 0.1; done");
    t.api().patch(&path_of(&pod), &json!({"spec": {"activeDeadlineSeconds": 1}}));
    let ended = t.await_that(&pod, "ended", |pod| pod["status"]["phase"] == "Failed");
    let status = &ended["status"]["containerStatuses"][0];
    assert_eq!([&status["state"]["terminated"]["exitCode"], &status["stopSignal"]], [&json!(12), &json!("SIGUSR2")]);
}

fn the_pods_socket_tells_of_a_pods_life(t: &Scope) {
    let node = t.node();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let socket = node.path("/var/lib/kubelet/pods-api/pods-api.sock");
    let mut client = PodsClient::new(find("the socket", || runtime.block_on(dial(&socket)).ok()));
    let mut events = find("a watch", || runtime.block_on(client.watch_pods(WatchPodsRequest {})).ok()).into_inner();
    let pod = t.start(&node, idle_pod("watched"));
    let uid = text(&pod["metadata"]["uid"]);
    let has = |bytes: &[u8], word: &str| String::from_utf8_lossy(bytes).contains(word);
    let mut get =
        || runtime.block_on(client.get_pod(GetPodRequest { pod_uid: uid.into() })).map(|it| it.into_inner().pod);
    assert!(has(&get().unwrap(), text(&pod["status"]["podIP"])));
    t.delete(&pod);
    let mut kinds = Vec::new();
    while kinds.last() != Some(&EventType::Deleted) {
        let event = runtime
            .block_on(async { tokio::time::timeout(PATIENCE, events.message()).await })
            .unwrap()
            .unwrap()
            .unwrap();
        kinds.extend(has(&event.pod, uid).then(|| event.r#type()));
    }
    kinds.dedup();
    assert_eq!(kinds, [EventType::Added, EventType::Modified, EventType::Deleted]);
    assert_eq!(get().unwrap_err().code(), tonic::Code::NotFound);
}

fn a_volume_has_its_own_mode_and_its_files_their_users(t: &Scope) {
    let node = t.node();
    t.create(secret("login", json!({"a": "1", "b": "2"})));
    let files = json!([{"key": "a", "path": "a"}, {"key": "b", "path": "b", "user": 12}]);
    let volumes = json!([
        {"name": "disk", "emptyDir": {"mode": 0o1770}},
        {"name": "memory", "emptyDir": {"mode": 0o750, "medium": "Memory"}},
        {"name": "login", "secret": {"secretName": "login", "defaultUser": 11, "items": files}},
    ]);
    let mounts = ["disk", "memory", "login"].map(|name| json!({"name": name, "mountPath": format!("/{name}")}));
    let pod = t.start(&node, pod("owned", IDLE, json!({"volumeMounts": mounts}), json!({"volumes": volumes})));
    assert_eq!(node.exec(&pod, "echo $(stat -c %a /disk /memory; stat -Lc %u /login/a /login/b)"), "1770 750 11 12");
}

fn probed(name: &str, action: Value, spec: Value) -> Value {
    let probe = merge(action, json!({"periodSeconds": 1, "timeoutSeconds": 20}));
    pod(name, IDLE, json!({"readinessProbe": probe}), spec)
}

/// A gRPC server speaks nothing else.
fn a_probe_speaks_http2_in_the_clear_when_it_is_told_to(t: &Scope) {
    let node = t.node();
    let [old, new] = ["HTTP1", "HTTP2"].map(|protocol| {
        let action = json!({"httpGet": {"port": 9000, "protocol": protocol}});
        let pod = t.assign(&node, probed(&protocol.to_lowercase(), action, json!({})));
        (HealthServer::start(&node, &pod, 9000), pod)
    });
    t.await_ready(&new.1);
    throughout(3, "the other is not Ready", || !is_ready(&t.current(&old.1)));
}

/// etcd has the health service, and makes a certificate of its own.
fn a_grpc_probe_speaks_tls_when_it_is_told_to(t: &Scope) {
    let node = t.node();
    let etcd = tool("etcd/usr/bin/etcd").display().to_string();
    let urls = ["--listen-client-urls=https://0.0.0.0:9443", "--advertise-client-urls=https://127.0.0.1:9443"];
    let _server = node.spawn("etcd", &[&etcd, "--auto-tls", "--data-dir=/run/probed-etcd", urls[0], urls[1]]);
    let [plain, secure] = ["Plaintext", "TLS"].map(|mode| {
        let action = json!({"grpc": {"port": 9443, "mode": mode}});
        t.assign(&node, probed(&mode.to_lowercase(), action, json!({"hostNetwork": true})))
    });
    t.await_ready(&secure);
    t.await_event(&plain, "Unhealthy");
}
