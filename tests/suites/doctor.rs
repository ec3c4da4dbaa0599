//! `holdfast doctor`, on nodes with real faults, and its support archive.

use holdfast_tests::image::private_registry;
use holdfast_tests::node::{CONFIG_FILE, KUBECONFIG, NETWORK_FILE};
use holdfast_tests::prelude::*;
use holdfast_tests::shell::Output;
use holdfast_tests::world;

use crate::joining::shifted;

suite!(; holdfast_only:
    the_doctor_names_each_fault_of_a_host_whose_agent_is_down,
    the_doctor_judges_the_clock_and_the_certificates_with_and_without_an_uplink,
    the_doctor_names_what_would_not_come_through_an_outage,
    a_support_archive_holds_none_of_the_nodes_secrets,
);

fn checks(done: &Output) -> Vec<Value> {
    items(&serde_json::from_str::<Value>(&done.stdout).unwrap_or_else(|_| panic!("{done:?}"))["checks"]).to_vec()
}

#[track_caller]
fn assert_finds(done: &Output, area: &str, verdict: &str, words: &str) {
    let is_it = |it: &Value| it["area"] == area && it["verdict"] == verdict && text(&it["finding"]).contains(words);
    let found = checks(done).into_iter().find(is_it).unwrap_or_else(|| panic!("no {words:?} in {}", done.stdout));
    assert_eq!(text(&found["fix"]).is_empty(), verdict == "ok");
}

fn the_doctor_names_what_would_not_come_through_an_outage(t: &Scope) {
    let node = t.boot(t.spec());
    let doctor = || node.cli("doctor -o json");
    assert_finds(&doctor(), "outage", "ok", "would come through");
    let staying = json!({"tolerations": [{"operator": "Exists"}], "hostNetwork": true});
    t.start(&node, pod("staying", IDLE, json!({}), staying));
    let absent = t.assign(&node, pod("till", IDLE, json!({"image": "registry.test/absent:1"}), json!({})));
    t.await_complaint(&absent, &["absent"]);
    let till = format!(": {}/till", t.namespace());
    let found = doctor();
    for words in ["evict these pods", "would reach no Service", "could not look up Services by name"] {
        assert_finds(&found, "outage", "warning", &format!("{words}{till}"));
    }
    assert_finds(&found, "outage", "warning", "not on the node: registry.test/absent:1");
    assert!(!found.stdout.contains("/staying") && found.code == Some(0), "{}", found.stdout);
}

fn the_doctor_names_each_fault_of_a_host_whose_agent_is_down(t: &Scope) {
    // Later ones tell the agent their cgroup driver.
    let node = t.standalone(NodeSpec { runtime: Runtime::System, ..t.spec() });
    node.write("/etc/default/holdfast", format!("HOLDFAST_FLAGS=--config={CONFIG_FILE}\n"));
    let doctor = || node.cli("doctor -o json");
    let healthy = doctor();
    assert_eq!(healthy.code, Some(0), "{}", healthy.stdout);
    assert_finds(&healthy, "agent", "warning", "has not run on /var/lib/kubelet yet");
    assert!(!node.path("/var/lib/kubelet").exists());

    // Each lasts for one command, which has a mount namespace of its own.
    let faults = [
        ("umount --lazy /sys/fs/cgroup", "cgroups", "failure", "lacks the controllers: cpu, cpuset, memory, pids"),
        ("echo 4.19.0 >/run/old; mount --bind /run/old /proc/sys/kernel/osrelease", "kernel", "warning", "Linux 4.19"),
        ("mount -t tmpfs - /var/lib", "disk", "warning", "/var/lib/kubelet is in memory"),
        ("mount -t tmpfs -o size=10M - /var/lib; fallocate -l 9500K /var/lib/a", "disk", "failure", "nodefs.available"),
        ("mount -t tmpfs -o nr_inodes=1 - /var/log", "disk", "failure", "/var/log/pods has 0 inodes free"),
        ("mount -o bind,ro /var/lib /var/lib", "disk", "failure", "/var/lib/kubelet is read-only"),
        ("mount -t tmpfs - /opt/cni/bin", "network", "warning", "needs the plugin host-local"),
        (&format!("echo [ >/run/bad; mount --bind /run/bad {NETWORK_FILE}"), "network", "failure", NETWORK_FILE),
        (&format!("mount --bind /dev/null {CONFIG_FILE}"), "settings", "failure", "is empty"),
        (
            "sed 's/^/export /' /etc/default/holdfast >/run/sh; mount --bind /run/sh /etc/default/holdfast",
            "settings",
            "failure",
            "`export`",
        ),
        ("mount -t tmpfs - /run/containerd", "runtime", "failure", "there is no /run/containerd/containerd.sock"),
    ];
    for (fault, area, verdict, words) in faults {
        let script = format!("{fault}; exec {} doctor -o json", quote(node.cli_program()));
        assert_finds(&node.run(&format!("unshare --mount sh -ec {}", quote(script))), area, verdict, words);
    }
    let with = |flags: &str| node.cli(&format!("doctor -o json -- --config={CONFIG_FILE} {flags}"));
    assert_finds(&with("--cgroup-driver=systemd"), "cgroups", "failure", "is systemd, and containerd's is cgroupfs");
    node.sh("echo 0 >/run/masks/panic");
    assert_finds(&with("--protect-kernel-defaults"), "kernel", "failure", "kernel/panic is \"0\"");
    node.remove_network();
    assert_finds(&doctor(), "network", "ok", "the built-in network");
    let clustered = with(&format!("--kubeconfig={KUBECONFIG}"));
    assert_finds(&clustered, "network", "failure", "there is no network in /etc/cni/net.d");
    assert_finds(&clustered, "certificates", "failure", &format!("there is no {KUBECONFIG}"));
    node.sh("ctr -n k8s.io images remove --sync $(ctr -n k8s.io images list --quiet)");
    until("word of the sandbox image", || doctor().stdout.contains("the sandbox image"));

    node.kill_runtime();
    assert_finds(&doctor(), "runtime", "failure", "Connection refused");
    node.sh("sed -i '1a disabled_plugins = [\"io.containerd.grpc.v1.cri\"]' /etc/containerd/config.toml");
    let _as_dockers = node.spawn("containerd", &["containerd"]);
    until("word of the plugin", || node.cli("doctor").stdout.contains("fix: take \"cri\" out of disabled_plugins"));
}

fn the_doctor_judges_the_clock_and_the_certificates_with_and_without_an_uplink(t: &Scope) {
    let node = t.boot(t.spec());
    let done = node.cli("doctor -o json");
    assert_eq!(done.code, Some(0), "{done:?}");
    assert_finds(&done, "settings", "ok", "a node of a cluster, by the flags from the running agent");
    assert_finds(&done, "clock", "ok", "agrees with the API server");
    assert_finds(&done, "certificates", "ok", "the node's certificate is valid");
    let ahead = shifted(&node, "+20y", "doctor -o json");
    assert_finds(&ahead, "clock", "warning", "and the API server's");
    assert_finds(&ahead, "certificates", "ok", "the node's certificate is valid");
    let with =
        |flags: &str| node.cli(&format!("doctor -o json -- --config={CONFIG_FILE} --kubeconfig={KUBECONFIG} {flags}"));
    assert_finds(&with("--hostname-override=other"), "certificates", "failure", "and this one is named other");
    assert_finds(&with("--rotate-server-certificates"), "certificates", "warning", "the server has no certificate");
    node.write("/opt/cni/bin/portmap", "#!/bin/sh\necho broken >&2; exit 1\n");
    until("the agent's word on the plugin", || {
        node.cli("doctor").stdout.lines().any(|it| it.starts_with("FAIL  network") && it.contains("portmap"))
    });

    node.kill_agent();
    crate::certificates::let_run_out(&node);
    node.sh("chmod 644 /var/lib/kubelet/pki/kubelet.key");
    let done = with("");
    assert_finds(&done, "agent", "failure", "the agent is not running");
    assert_finds(&done, "certificates", "failure", "the node's certificate ran out");
    assert_finds(&done, "certificates", "warning", "others than root may read /var/lib/kubelet/pki/kubelet.key");
    assert_finds(&done, "uplink", "failure", "refuses the node's credentials");
    node.sh("ip address flush dev eth0");
    let behind = shifted(&node, "-20y", &format!("doctor -o json -- --kubeconfig={KUBECONFIG}"));
    assert_finds(&behind, "uplink", "warning", "cannot be reached");
    assert_finds(&behind, "clock", "warning", "which is before");
}

fn a_support_archive_holds_none_of_the_nodes_secrets(t: &Scope) {
    let flags = ["--manifest-url=http://me:badger@127.0.0.1:1/pods?key=ermine", "--manifest_url_header=X-Key:polecat"];
    let node = t.prepare(flags.into_iter().fold(t.spec(), NodeSpec::flag));
    let mut network = node.network();
    network["plugins"][1]["password"] = "ferret".into();
    node.write(NETWORK_FILE, network.to_string());
    node.name_registry("secret.test", &private_registry());
    Image::new("registry.test/discreet:1", json!({"Env": ["PATH=/bin"]})).push();
    node.start_agent();
    let login = json!({"auths": {"secret.test": {"username": "clerk", "password": "otter"}}});
    let kind = json!({"type": "kubernetes.io/dockerconfigjson"});
    t.create(merge(secret("pull", json!({".dockerconfigjson": login.to_string()})), kind));
    t.create(secret("keys", json!({"file": "marten", "variable": "weasel", "short": "yak"})));
    node.write("/run/local.yaml", secret("own", json!({"key": "stoat"})).to_string());
    until("a local Secret", || node.cli("apply -f /run/local.yaml").code == Some(0));
    // The probe tells all that the pod knows, and one thing backwards.
    let tell = "echo $KEY $PLAIN; echo $PLAIN | rev; cat /keys/file /var/run/secrets/*/*/token; exit 1";
    let main = json!({
        "image": "secret.test/discreet:1", "readinessProbe": {"exec": {"command": ["sh", "-c", tell]}, "timeoutSeconds": 60},
        "env": [{"name": "PLAIN", "value": "wolverine"}, {"name": "KEY", "valueFrom": {"secretKeyRef": {"name": "keys", "key": "variable"}}}],
        "volumeMounts": [{"name": "keys", "mountPath": "/keys"}],
    });
    let spec = json!({"imagePullSecrets": [{"name": "pull"}], "volumes": [{"name": "keys", "secret": {"secretName": "keys"}}]});
    let till = t.assign(&node, pod("till", IDLE, main, spec));
    t.await_complaint(&till, &["marten", "wolverine", "enirevlow"]);
    let token = node.exec(&till, "cat /var/run/secrets/*/*/token");
    let own_key = |file: &str| node.sh(&format!("sed -n 2p {}", quote(file)));
    let keys = [
        own_key("/var/lib/kubelet/pki/kubelet.key"),
        own_key(&format!("{}/{}.key", world::folder().display(), node.name)),
    ];
    // The runtime's error quotes the command, as any plugin's may quote what it was given.
    let command = format!("otter stoat marten weasel wolverine yak {} {} {token}", keys[0], keys[1]);
    t.await_complaint(
        &t.assign(&node, pod("leak", "", json!({"command": [command]}), json!({"restartPolicy": "Never"}))),
        &["otter"],
    );
    // Nothing on the node knows this one's secret once it has gone.
    let main = json!({"command": ["$(KEY)"], "env": [{"name": "KEY", "value": "mongoose"}]});
    let gone = t.assign(&node, pod("gone", "", main, json!({"restartPolicy": "Never"})));
    t.await_complaint(&gone, &["mongoose"]);
    t.delete(&gone);
    until("the pod to leave", || node.sandboxes(&gone).is_empty() && !node.cli("pods").stdout.contains("gone"));
    let cut_short = "printf 'and so wolver'";
    node.write("/opt/double/journalctl", format!("#!/bin/sh\ntac {}; {cut_short}\n", quote(node.log_path("agent"))));

    let secrets = [
        "badger",
        "ermine",
        "polecat",
        "ferret",
        "stoat",
        "otter",
        "marten",
        "weasel",
        "wolver",
        "enirevlow",
        " yak ",
        "mongoose",
    ];
    let secrets = Vec::from_iter(secrets.into_iter().chain(keys.iter().map(String::as_str)).chain(token.split('.')));
    let archive = |name: &str, arguments: &str| {
        let done = node.run(&format!(
            "cd /run; PATH=/opt/double:$PATH {} doctor --bundle {name} {arguments}",
            quote(node.cli_program())
        ));
        assert!(done.stdout.contains(&format!("Wrote /run/{name}")), "{done:?}");
        assert_eq!(node.sh(&format!("stat -c %a /run/{name}")), "600");
        let all = node.sh(&format!("tar -xOf /run/{name}"));
        secrets.iter().for_each(|it| assert_eq!(all.lines().find(|line| line.contains(it)), None));
        for useful in [
            &format!("pod {}/till: Unhealthy: Readiness", t.namespace()),
            "/gone: Failed: [redacted]",
            "\"bridge\": \"pods0\"",
            "containerd",
            "MemTotal",
        ] {
            assert!(all.contains(useful), "no {useful} in {all}");
        }
        node.sh(&format!("tar -tf /run/{name}"))
    };
    let names = archive("up.tar.gz", "");
    node.kill_agent();
    archive(
        "down.tar.gz",
        &format!("-- --config={CONFIG_FILE} --kubeconfig={KUBECONFIG} {}", flags.map(quote).join(" ")),
    );
    let again = node.cli("doctor --bundle /run/up.tar.gz");
    assert!(again.code == Some(1) && again.stderr.contains("File exists"), "{again:?}");
    assert!(
        ["status", "pods", "volumes", "plugins", "events"].iter().all(|it| names.contains(&format!("/{it}.json"))),
        "{names}"
    );
}
