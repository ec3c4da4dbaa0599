//! Settings of the node that upstream's NodeConformance tests leave at their defaults.

use std::sync::Arc;

use holdfast_tests::doubles::{DevicePlugin, Offer};
use holdfast_tests::prelude::*;

use crate::cgroups::figure;
use crate::eviction::{await_pressure, watchful};

suite!(
    the_nodes_name_folders_resolver_and_health_port_follow_the_settings,
    a_host_with_swap_or_other_kernel_settings_stops_the_start_where_that_is_asked_for,
    an_anonymous_caller_is_known_and_still_needs_a_right,
    metrics_are_compressed_for_a_caller_who_accepts_that,
    the_pod_resources_socket_is_closed_to_other_users,
    the_topology_policy_decides_about_a_cpu_and_a_device_that_lie_apart,
    the_pod_scope_aligns_all_containers_as_one;
    holdfast_only:
    systemd_hears_that_the_agent_is_up_and_its_watchdog_is_fed,
    the_cgroup_root_and_the_quota_settings_reach_the_kernel,
    a_full_image_disk_evicts_a_pod_and_turns_new_ones_away,
    a_device_that_one_agent_gave_is_not_given_again_by_the_other,
);

const SENSOR: &str = "options.example/sensor";

fn the_nodes_name_folders_resolver_and_health_port_follow_the_settings(t: &Scope) {
    let settings = json!({
        "podLogsDir": "/var/log/moved",
        "resolvConf": "/etc/other.conf",
        "healthzPort": 10270,
        "oomScoreAdj": 500,
    });
    let node =
        t.standalone(t.spec().config(settings).flag("--root-dir=/var/lib/moved").flag("--hostname-override=till"));
    node.write("/etc/other.conf", "nameserver 10.201.0.253\n");
    let main = json!({"volumeMounts": [{"name": "v", "mountPath": "/v"}]});
    let manifest = pod("own", IDLE, main, json!({"volumes": [{"name": "v", "emptyDir": {}}]}));
    let own = merge(node.add_manifest(&manifest), json!({"metadata": {"name": "own-till"}}));
    node.start_agent();
    assert_eq!(node.exec(&own, "touch /v/a; cat /etc/resolv.conf"), "nameserver 10.201.0.253");
    node.sh(
        "ls /var/lib/moved/pods/*/volumes/kubernetes.io~empty-dir/v/a /var/log/moved/default_own-till_*/main/0.log",
    );
    DevicePlugin::start(&node, SENSOR, Offer::of(&["a"])).register("v1beta1").unwrap();
    until("the health port", || node.fetch("127.0.0.1:10270/healthz").is_some());
    assert_eq!(node.fetch("127.0.0.1:10248/healthz"), None);
    assert_eq!(sh(&format!("cat /proc/{}/oom_score_adj", node.with_agent(|agent| agent.pid()))), "500");
}

fn a_host_with_swap_or_other_kernel_settings_stops_the_start_where_that_is_asked_for(t: &Scope) {
    let node = t.standalone(t.spec());
    // Both are plain files that only this node sees.
    node.write("/run/swaps", "Filename Type Size Used Priority\n/var/swap file 1024 0 -2\n");
    node.sh("mount --bind /run/swaps /proc/swaps; echo 0 >/run/masks/overcommit_memory");
    for (setting, named) in [("failSwapOn", "swap"), ("protectKernelDefaults", "vm/overcommit_memory")] {
        let earlier = node.agent_log().len();
        node.configure(|spec| *spec = t.spec().config(json!({setting: true})));
        node.start_agent();
        assert_eq!(node.with_agent(|agent| agent.wait()), Some(1), "{setting}");
        assert!(node.agent_log()[earlier..].contains(named), "{setting}");
    }
}

fn an_anonymous_caller_is_known_and_still_needs_a_right(t: &Scope) {
    let open = t.boot(t.spec().config(json!({"authentication": {"anonymous": {"enabled": true}}})));
    let paths = ["healthz/log", "healthz/syncloop", "pods", "metrics", "exec/a/b/c", "logs/", "debug/pprof/"];
    for (node, status) in [(t.node(), "401"), (open, "403")] {
        for path in paths {
            let ask = format!("curl -sk -o /dev/null -w '%{{http_code}}' https://127.0.0.1:10250/{path}");
            assert_eq!(node.sh(&ask), status, "{path}");
        }
    }
}

fn metrics_are_compressed_for_a_caller_who_accepts_that(t: &Scope) {
    let node = t.boot(t.spec().config(json!({"readOnlyPort": 10255})));
    for (accepted, is_zipped) in [("deflate, gzip;q=0.5", true), ("identity", false), ("gzip;q=0", false)] {
        let head =
            node.sh(&format!("curl -sf -D - -o /run/page -H 'Accept-Encoding: {accepted}' 127.0.0.1:10255/metrics"));
        assert_eq!(head.to_lowercase().contains("content-encoding: gzip"), is_zipped, "{accepted}");
        let page = node.sh(if is_zipped { "gunzip </run/page" } else { "cat /run/page" });
        assert!(page.contains("\nprocess_resident_memory_bytes "), "{accepted}");
    }
}

fn the_pod_resources_socket_is_closed_to_other_users(t: &Scope) {
    let node = t.node();
    let reach = "test -w /var/lib/kubelet/pod-resources/kubelet.sock";
    until("the socket", || node.run(reach).code == Some(0));
    let answer = node.sh(&format!("setpriv --reuid=65534 --regid=65534 --clear-groups sh -c '{reach} || echo closed'"));
    assert_eq!(answer, "closed");
}

fn last_cpu() -> u32 {
    sh("getconf _NPROCESSORS_ONLN").parse::<u32>().unwrap() - 1
}

/// The second has only the last CPU.
pub fn start_with_two_numa_nodes(t: &Scope, node: &Node) {
    let last = last_cpu();
    node.sh(&format!(
        "cd /sys/devices/system; figures=$(cat node/node0/meminfo); mount -t tmpfs tmpfs node
        mkdir node/node0 node/node1
        echo 0-1 >node/online; seq -s , 0 $(({last} - 1)) >node/node0/cpulist; echo {last} >node/node1/cpulist
        echo 10 20 >node/node0/distance; echo 20 10 >node/node1/distance
        for n in 0 1; do echo \"$figures\" >node/node$n/meminfo; mkdir node/node$n/hugepages; done
        for n in $(seq 0 {last}); do ln -s ../../cpu/cpu$n node/node$((n == {last}))/cpu$n; done"
    ));
    node.start_agent();
    t.await_node(node, "Ready", is_ready);
}

/// The nth device is on the nth of them.
fn with_two_numa_nodes(t: &Scope, settings: Value, devices: &[&'static str]) -> (Arc<Node>, DevicePlugin) {
    let node = t.prepare(t.spec().config(settings));
    start_with_two_numa_nodes(t, &node);
    let plugin = DevicePlugin::start(&node, SENSOR, Offer::of(devices));
    (0_i64..).zip(devices).for_each(|(numa_node, id)| plugin.set_numa_node(id, numa_node));
    plugin.register("v1beta1").unwrap();
    await_sensors(t, &node, devices.len());
    (node, plugin)
}

fn await_sensors(t: &Scope, node: &Node, count: usize) {
    let count = count.to_string();
    t.await_node(node, "its sensors", |it| is_ready(it) && text(&it["status"]["allocatable"][SENSOR]) == count);
}

fn one_sensor() -> Value {
    json!({"resources": {"limits": {SENSOR: 1}}})
}

fn the_topology_policy_decides_about_a_cpu_and_a_device_that_lie_apart(t: &Scope) {
    let reserved = sh(&format!("seq -s , 0 {}", last_cpu() - 1));
    for (policy, reason) in [("best-effort", ""), ("restricted", "TopologyAffinityError")] {
        let settings =
            json!({"cpuManagerPolicy": "static", "reservedSystemCPUs": reserved, "topologyManagerPolicy": policy});
        let (node, _plugin) = with_two_numa_nodes(t, settings, &["a"]);
        let main = merge(one_sensor(), json!({"resources": {"limits": {"cpu": "1", "memory": "64Mi"}}}));
        let apart = t.assign(&node, pod(policy, IDLE, main, json!({})));
        let judged = t.await_that(&apart, "judged", |it| is_ready(it) || it["status"]["phase"] == "Failed");
        assert_eq!(text(&judged["status"]["reason"]), reason, "{policy}");
    }
}

fn the_pod_scope_aligns_all_containers_as_one(t: &Scope) {
    let settings = json!({"topologyManagerPolicy": "single-numa-node", "topologyManagerScope": "pod"});
    let (node, _plugin) = with_two_numa_nodes(t, settings, &["a", "b"]);
    let both = json!({"containers": [container("main", IDLE, one_sensor()), container("other", IDLE, one_sensor())]});
    let refused = t.await_phase(&t.assign(&node, pod("both", IDLE, json!({}), both)), "Failed");
    assert_eq!(refused["status"]["reason"], "TopologyAffinityError");
    t.start(&node, pod("one", IDLE, one_sensor(), json!({})));
}

fn the_cgroup_root_and_the_quota_settings_reach_the_kernel(t: &Scope) {
    let node = t.prepare(t.spec());
    let cases = [
        ("brief", json!({"cpuCFSQuotaPeriod": "50ms"}), Some(25_000)),
        ("unbounded", json!({"cpuCFSQuota": false}), None),
    ];
    for (name, settings, quota) in cases {
        node.configure(|spec| *spec = t.spec().config(settings).config(json!({"cgroupRoot": "/edge"})));
        node.start_agent();
        let limits = json!({"resources": {"limits": {"cpu": "500m", "memory": "48Mi"}}});
        let limited = t.start(&node, pod(name, IDLE, limits, json!({})));
        let path = format!("/edge/kubepods/pod{}", text(&limited["metadata"]["uid"]));
        for path in [format!("{path}/{}", node.await_running(&limited)), path] {
            assert_eq!(figure(&node, &path, "memory.limit_in_bytes", "memory.max"), Some(48 << 20), "{path}");
            assert_eq!(figure(&node, &path, "cpu.cfs_quota_us", "cpu.max"), quota, "{path}");
        }
        node.kill_agent();
    }
}

fn a_full_image_disk_evicts_a_pod_and_turns_new_ones_away(t: &Scope) {
    let node = t.boot(watchful(t));
    let tenant = t.start(&node, idle_pod("tenant"));
    node.kill_agent();
    // More than the whole disk, so that no reclaim can be enough.
    node.configure(|spec| *spec = watchful(t).config(json!({"evictionHard": {"imagefs.available": "1Ti"}})));
    node.start_agent();
    await_pressure(t, &node, "DiskPressure", "True");
    let newcomer = t.assign(&node, idle_pod("newcomer"));
    for (victim, words) in [(tenant, "low on resource: ephemeral-storage"), (newcomer, "[DiskPressure]")] {
        let status = t.await_phase(&victim, "Failed")["status"].take();
        assert!(status["reason"] == "Evicted" && text(&status["message"]).contains(words), "{status}");
    }
}

fn a_device_that_one_agent_gave_is_not_given_again_by_the_other(t: &Scope) {
    let node = t.boot(NodeSpec { agent: Agent::Kubelet, ..t.spec() });
    let offer = Offer { preferred: vec!["b", "c", "a"], ..Offer::of(&["a", "b", "c", "x", "y"]) };
    // Each turn has its own count of healthy devices, which tells the new agent's report from the last one's.
    let register = |unhealthy: &[&str]| {
        let plugin = DevicePlugin::start(&node, SENSOR, offer.clone());
        unhealthy.iter().for_each(|id| plugin.set_healthy(id, false));
        plugin.register("v1beta1").unwrap();
        await_sensors(t, &node, offer.devices.len() - unhealthy.len());
        plugin
    };
    let swap = |agent: Agent, plugin: DevicePlugin| {
        node.swap_agent(agent);
        until("the plugin's socket to be removed", || {
            !node.sh("ls /var/lib/kubelet/device-plugins").contains("sensor")
        });
        drop(plugin);
    };
    let start = |name: &str| t.start(&node, pod(name, IDLE, one_sensor(), json!({})));
    let device_of = |holder: &Value| node.exec(holder, "echo $DEVICES");

    let plugin = register(&[]);
    let first = start("first");
    swap(Agent::chosen(), plugin);
    let plugin = register(&["x"]);
    assert_eq!(device_of(&start("second")), "c");
    node.kill(&node.await_running(&first));
    assert_eq!(device_of(&t.await_restart(&first)), "b");

    swap(Agent::Kubelet, plugin);
    let _plugin = register(&["x", "y"]);
    assert_eq!(device_of(&start("third")), "a");
}

fn systemd_hears_that_the_agent_is_up_and_its_watchdog_is_fed(t: &Scope) {
    let node = t.standalone(t.spec().env("NOTIFY_SOCKET", "/run/notify").env("WATCHDOG_USEC", "400000"));
    let socket = std::os::unix::net::UnixDatagram::bind(node.path("/run/notify")).unwrap();
    let mut buffer = [0; 64];
    socket.set_read_timeout(Some(holdfast_tests::shell::PATIENCE)).unwrap();
    node.start_agent();
    for expected in ["READY=1", "WATCHDOG=1", "WATCHDOG=1"] {
        let length = socket.recv(&mut buffer).unwrap();
        assert_eq!(&buffer[..length], expected.as_bytes());
    }
}
