//! Fields of the pod spec that upstream's NodeConformance tests leave out.

use std::time::{Duration, Instant};

use holdfast_tests::prelude::*;

use crate::admission::resize;

suite!(
    a_containers_user_overrides_its_pods_and_the_pods_overrides_the_images,
    a_hardened_container_keeps_only_what_it_adds_back,
    a_runtime_class_gives_the_sandbox_its_handler,
    the_oom_score_follows_the_class,
    without_a_clusters_resolver_a_pod_gets_the_hosts_beside_its_own,
    a_pod_on_the_hosts_network_gets_the_hosts_file_and_its_aliases,
    a_sidecar_restarts_whatever_the_pods_policy_and_sidecars_stop_in_reverse,
    a_sleep_hook_puts_off_the_stop,
    a_resize_reaches_the_containers_cpu_quota,
    a_memory_limit_is_not_lowered_below_what_is_in_use,
    a_pod_must_match_the_node_by_affinity_and_fit_its_memory,
    a_digest_wins_over_the_tag_beside_it,
);

fn with_spec(name: &str, spec: Value) -> Value {
    pod(name, IDLE, json!({}), spec)
}

fn with_resources(name: &str, resources: Value) -> Value {
    pod(name, IDLE, json!({"resources": resources}), json!({}))
}

fn a_containers_user_overrides_its_pods_and_the_pods_overrides_the_images(t: &Scope) {
    let node = t.node();
    let image = "registry.test/nobodys:1";
    node.import(&Image::new(image, json!({"User": "nobody"})).archive());
    let secured = |name: &str, own: Value, shared: Value| {
        pod(name, IDLE, json!({"image": image, "securityContext": own}), json!({"securityContext": shared}))
    };
    let shared = json!({"runAsUser": 5, "runAsGroup": 6, "runAsNonRoot": true});
    for (name, own, shared, ids) in [
        ("images", json!({}), json!({"runAsGroup": 6}), "65534 6"),
        ("pods", json!({}), shared.clone(), "5 6"),
        ("own", json!({"runAsUser": 0, "runAsGroup": 8, "runAsNonRoot": false}), shared, "0 8"),
    ] {
        assert_eq!(node.exec(&t.start(&node, secured(name, own, shared)), "echo $(id -u) $(id -g)"), ids, "{name}");
    }
    let unproven = t.assign(&node, secured("unproven", json!({}), json!({"runAsNonRoot": true})));
    t.await_complaint(&unproven, &["runAsNonRoot", "non-numeric user"]);
    assert!(node.containers(&unproven).is_empty());
}

fn a_hardened_container_keeps_only_what_it_adds_back(t: &Scope) {
    let node = t.node();
    let context = json!({
        "capabilities": {"drop": ["ALL"], "add": ["NET_BIND_SERVICE"]},
        "readOnlyRootFilesystem": true,
        "allowPrivilegeEscalation": false,
    });
    let hardened = t.start(&node, pod("hardened", IDLE, json!({"securityContext": context}), json!({})));
    let powers = "awk '/^(CapBnd|NoNewPrivs)/ {print $2}' /proc/1/status";
    assert_eq!(node.exec(&hardened, powers), "0000000000000400\n1");
    assert!(node.try_exec(&hardened, "touch /tmp/a").stderr.contains("Read-only file system"));
    // A masked file has /dev/null in its place.
    node.exec(&hardened, "test -c /proc/keys; grep -q ' /proc/sys proc ro' /proc/mounts");
}

fn a_runtime_class_gives_the_sandbox_its_handler(t: &Scope) {
    let node = t.node();
    let name = t.namespace();
    let class = json!({"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": {"name": name}});
    t.api().create(&merge(class, json!({"handler": "runc"})));
    let classed = t.start(&node, with_spec("classed", json!({"runtimeClassName": name})));
    assert_eq!(node.sandboxes(&classed)[0].runtime_handler, "runc");
}

fn the_oom_score_follows_the_class(t: &Scope) {
    let node = t.node();
    let score = |name: &str, resources: Value| -> i64 {
        node.exec(&t.start(&node, with_resources(name, resources)), "cat /proc/1/oom_score_adj").parse().unwrap()
    };
    let kibibytes: u64 = node.sh("awk '/^MemTotal/ {print $2}' /proc/meminfo").parse().unwrap();
    assert_eq!(score("best-effort", json!({})), 1000);
    assert_eq!(score("burstable", json!({"requests": {"memory": format!("{}Ki", kibibytes / 100 + 1)}})), 990);
    // The node's runtime gives no container a score below its own, so -997 cannot show.
    let least: i64 = node.sh("cat /proc/self/oom_score_adj").parse().unwrap();
    assert!(score("guaranteed", json!({"limits": {"cpu": "100m", "memory": "32Mi"}})) <= least.max(0));
}

fn without_a_clusters_resolver_a_pod_gets_the_hosts_beside_its_own(t: &Scope) {
    let node = t.node();
    let own = json!({"nameservers": ["10.201.0.253"], "searches": ["own.test"], "options": [{"name": "rotate"}]});
    let client = t.start(&node, with_spec("client", json!({"dnsPolicy": "ClusterFirst", "dnsConfig": own})));
    let lines = "nameserver 10.201.0.1\nnameserver 10.201.0.253\noptions rotate\nsearch site.test own.test";
    assert_eq!(node.exec(&client, "sort /etc/resolv.conf"), lines);
}

fn a_pod_on_the_hosts_network_gets_the_hosts_file_and_its_aliases(t: &Scope) {
    let node = t.node();
    let aliases = json!([{"ip": "10.201.0.252", "hostnames": ["printer"]}]);
    let spec = json!({"hostNetwork": true, "hostname": "till", "hostAliases": aliases});
    let on_host = t.start(&node, with_spec("on-host", spec));
    assert_eq!(node.exec(&on_host, "hostname"), node.name);
    let hosts = node.exec(&on_host, "cat /etc/hosts");
    assert!(hosts.contains(&node.read("/etc/hosts")) && hosts.ends_with("10.201.0.252\tprinter"), "{hosts}");
}

fn a_sidecar_restarts_whatever_the_pods_policy_and_sidecars_stop_in_reverse(t: &Scope) {
    let node = t.node();
    let path = format!("/var/tmp/{}", t.namespace());
    let noting = |turn: u32| format!("trap 'printf {turn} >>/v/log; exit' TERM; touch /v/{turn}; sleep 1d & wait");
    let mounts = json!({"volumeMounts": [{"name": "v", "mountPath": "/v"}]});
    let sidecar = merge(mounts.clone(), json!({"restartPolicy": "Always"}));
    let quitting = format!("until test -e /v/1; do sleep 0.1; done; mkdir /v/ran && exit; {}", noting(3));
    let spec = json!({
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": 60,
        "initContainers": [container("first", &quitting, sidecar.clone()), container("second", &noting(2), sidecar)],
        "volumes": [{"name": "v", "hostPath": {"path": path, "type": "DirectoryOrCreate"}}],
    });
    let convoy = t.assign(&node, pod("convoy", &noting(1), mounts, spec));
    t.await_that(&convoy, "a restarted sidecar", |it| {
        is_ready(it) && it["status"]["initContainerStatuses"][0]["restartCount"] == 1
    });
    until("the traps", || (1..=3).all(|turn| node.path(&format!("{path}/{turn}")).exists()));
    t.delete(&convoy);
    assert_eq!(node.read(&format!("{path}/log")), "123");
}

fn a_sleep_hook_puts_off_the_stop(t: &Scope) {
    let node = t.node();
    let main = json!({"lifecycle": {"preStop": {"sleep": {"seconds": 6}}}});
    let drowsy = t.start(&node, pod("drowsy", IDLE, main, json!({"terminationGracePeriodSeconds": 3600})));
    let began = Instant::now();
    t.api().delete(&path_of(&drowsy));
    until("the stop", || node.running(&drowsy).is_none());
    assert!(began.elapsed() >= Duration::from_secs(6), "{:?}", began.elapsed());
}

fn a_resize_reaches_the_containers_cpu_quota(t: &Scope) {
    let node = t.node();
    let limited = |cpu: &str| json!({"requests": {"cpu": "10m"}, "limits": {"cpu": cpu}});
    let elastic = t.start(&node, with_resources("elastic", limited("500m")));
    let running = node.running(&elastic);
    let read = "cut -d ' ' -f 1 /sys/fs/cgroup/cpu.max 2>/dev/null || cat /sys/fs/cgroup/cpu/cpu.cfs_quota_us";
    for (cpu, quota) in [("800m", "80000"), ("300m", "30000")] {
        resize(t, &elastic, limited(cpu));
        t.await_that(&elastic, "resized", |it| main_status(it)["resources"]["limits"]["cpu"] == cpu);
        assert_eq!(node.exec(&elastic, read), quota);
    }
    assert_eq!(node.running(&elastic), running);
}

fn a_memory_limit_is_not_lowered_below_what_is_in_use(t: &Scope) {
    let node = t.node();
    let limited = |memory: &str| json!({"requests": {"memory": "16Mi"}, "limits": {"memory": memory}});
    let full = t.start(&node, with_resources("full", limited("96Mi")));
    let running = node.running(&full);
    node.exec(&full, "head -c 48m /dev/zero >/dev/shm/held");
    resize(t, &full, limited("32Mi"));
    let held = t.await_that(&full, "held back", |it| condition(it, "PodResizeInProgress")["reason"] == "Error");
    assert_eq!(main_status(&held)["resources"]["limits"]["memory"], "96Mi");
    node.exec(&full, "rm /dev/shm/held");
    t.await_that(&full, "resized", |it| main_status(it)["resources"]["limits"]["memory"] == "32Mi");
    assert_eq!(node.running(&full), running);
}

fn a_pod_must_match_the_node_by_affinity_and_fit_its_memory(t: &Scope) {
    let node = t.node();
    let placed = |name: &str, operator: &str| {
        let rule = json!({"key": "kubernetes.io/hostname", "operator": operator, "values": [node.name]});
        let required = json!({"nodeSelectorTerms": [{"matchExpressions": [rule]}]});
        let affinity = json!({"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": required}});
        with_spec(name, json!({"affinity": affinity}))
    };
    t.start(&node, placed("here", "In"));
    let vast = with_resources("vast", json!({"requests": {"memory": "1Pi"}}));
    for (unfit, reason) in [(placed("elsewhere", "NotIn"), "NodeAffinity"), (vast, "OutOfmemory")] {
        let refused = t.await_phase(&t.assign(&node, unfit), "Failed");
        assert_eq!(refused["status"]["reason"], reason);
        assert!(node.sandboxes(&refused).is_empty());
    }
}

fn a_digest_wins_over_the_tag_beside_it(t: &Scope) {
    let node = t.node();
    let tag = "registry.test/digested:1";
    let start = |name: &str, image: &str| {
        t.start(&node, pod(name, IDLE, json!({"image": image, "imagePullPolicy": "Always"}), json!({})))
    };
    Image::with_file(tag, "digested", "first").push();
    let by_tag = start("by-tag", tag);
    let (_, digest) = text(&main_status(&by_tag)["imageID"]).split_once('@').unwrap();
    Image::with_file(tag, "digested", "second").push();
    assert_eq!(node.exec(&start("by-both", &format!("{tag}@{digest}")), "cat /digested"), "first");
}
