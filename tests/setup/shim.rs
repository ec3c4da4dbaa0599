//! How `holdfast setup` brings its shim to a node that has pods, and how that is upgraded and taken away.

use std::sync::Arc;

use holdfast_tests::node::HANDLER;
use holdfast_tests::parts::tool;
use holdfast_tests::prelude::*;

use crate::host::{RUNTIME, standing};

suite!(; holdfast_only:
    it_comes_is_upgraded_and_goes_under_running_pods_on_containerd_1_7,
    it_comes_is_upgraded_and_goes_under_running_pods_on_containerd_2_3,
    it_comes_is_upgraded_and_goes_under_running_pods_on_containerd_2_4,
    a_runtime_that_cannot_have_it_or_crun_is_told_so,
);

const INSTALLED: &str = "/opt/holdfast/bin/containerd-shim-holdfast-v2";
const CRUN: &str = "/opt/holdfast/bin/crun";

fn prepare(t: &Scope, runtime: Runtime) -> Arc<Node> {
    t.standalone(NodeSpec { runtime, shim: Shim::Stock, ..t.spec() })
}

fn set_up(node: &Node, crun: &str, arguments: &str) -> String {
    node.sh(&format!("PATH={crun}:$PATH {} setup {arguments}", quote(node.cli_program())))
}

fn restart_runtime(node: &Node) {
    node.kill_runtime();
    node.start_runtime();
}

/// The id and the program of the parent of a container's process.
fn shim_of(node: &Node, container: &str) -> (String, String) {
    let parent = node.sh(&format!("ps -o ppid= $(cat /run/containerd/*.task/k8s.io/{container}/init.pid)"));
    (parent.clone(), node.sh(&format!("readlink /proc/{parent}/exe")))
}

fn finding(node: &Node) -> String {
    text(&item(&node.cli_json("doctor")["checks"], "area", "shim")["finding"]).into()
}

fn comes_and_goes(t: &Scope, runtime: Runtime) {
    let node = prepare(t, runtime);
    let written = node.read(RUNTIME);
    let crun = quote(tool("crun/bin"));
    node.start_agent();
    let mut all = Vec::new();
    let mut start = |name: &str| {
        let pod = node.add_manifest(&idle_pod(name));
        let container = node.await_running(&pod);
        let shim = shim_of(&node, &container);
        all.push((pod, container));
        shim
    };
    let is_stock = |shim: (String, String)| shim.1.ends_with("containerd-shim-runc-v2");
    assert!(is_stock(start("before")));
    assert!(finding(&node).starts_with("1 pod has a stock shim; the one that `holdfast setup` installs would save"));

    let said = set_up(&node, &crun, "");
    assert!(standing(&said, "shim") == "on" && said.contains("name the shim") && said.contains("bin/crun"), "{said}");
    assert_eq!(said.contains("once a minute"), runtime != Runtime::V1_7, "{said}");
    assert!(!set_up(&node, &crun, "").contains("Done:"));
    restart_runtime(&node);
    let first = start("first");
    assert_eq!(first.1, INSTALLED);
    assert!(finding(&node).starts_with("new pods share holdfast's shim; 1 pod has a stock one"));

    // To the agent, this is a copy from an earlier release.
    node.sh(&format!("cd /opt/holdfast/bin; cp {INSTALLED} old; echo >>old; mv old {INSTALLED}"));
    node.swap_agent(Agent::chosen());
    until("the upgrade", || node.run(&format!("cmp {INSTALLED} {}", quote(Shim::program()))).code == Some(0));
    let second = start("second");
    assert!(second.1 == INSTALLED && second.0 != first.0, "{second:?}");

    let said = set_up(&node, &crun, "--undo");
    assert!(said.contains("send new pods to the stock shim") && said.contains("Pods depend on"), "{said}");
    assert!(is_stock(start("after")));
    for (pod, container) in &all {
        assert_eq!(node.running(pod).as_ref(), Some(container));
        let shim = shim_of(&node, container);
        node.kill(container);
        let next = find("another container", || node.running(pod).filter(|it| it != container));
        assert_eq!(shim_of(&node, &next), shim);
    }

    node.sh("rm /etc/kubernetes/manifests/*");
    until("the shims to end", || node.run("pgrep ^containerd-shim").code == Some(1));
    until("the file to be given back", || !set_up(&node, &crun, "--undo").contains("Pods depend on"));
    assert!(node.read(RUNTIME) == written && node.path(INSTALLED).exists());
    restart_runtime(&node);
    set_up(&node, &crun, "--undo");
    assert!(!node.path("/opt/holdfast").exists());
}

fn it_comes_is_upgraded_and_goes_under_running_pods_on_containerd_1_7(t: &Scope) {
    comes_and_goes(t, Runtime::V1_7);
}

fn it_comes_is_upgraded_and_goes_under_running_pods_on_containerd_2_3(t: &Scope) {
    comes_and_goes(t, Runtime::V2);
}

fn it_comes_is_upgraded_and_goes_under_running_pods_on_containerd_2_4(t: &Scope) {
    comes_and_goes(t, Runtime::V2_4);
}

fn a_runtime_that_cannot_have_it_or_crun_is_told_so(t: &Scope) {
    let said = set_up(&prepare(t, Runtime::System), "/none", "");
    assert_eq!(standing(&said, "shim"), "off: it needs containerd 1.7.1 or later");

    let node = prepare(t, Runtime::V1_7);
    let usual = node.read(RUNTIME);
    let crun = quote(tool("crun/bin"));
    let handler = |keys: &str| format!("[{HANDLER}]\n{keys}\n");
    node.write(
        "/etc/containerd/other.toml",
        format!("version = 2\n{}", handler("runtime_type = 'io.containerd.runc.v2'")),
    );
    for (text, why) in [
        (
            usual.clone() + &handler("runtime_type = 'io.containerd.kata.v2'"),
            "off: containerd's handler runc has runtime_type",
        ),
        (format!("imports = ['other.toml']\n{usual}"), "off: containerd would not heed it"),
    ] {
        node.write(RUNTIME, &text);
        let said = set_up(&node, &crun, "");
        assert!(standing(&said, "shim").starts_with(why), "{said}");
        assert!(node.read(RUNTIME) == text && !node.path(INSTALLED).exists());
    }

    node.write(RUNTIME, &usual);
    node.sh("mount --mkdir -t tmpfs -o noexec none /opt/holdfast");
    assert_eq!(standing(&set_up(&node, &crun, ""), "shim"), "off: /opt/holdfast is mounted with noexec");
    node.sh("umount /opt/holdfast");
    set_up(&node, &crun, "");
    assert!(node.path(CRUN).is_symlink());
    node.write("/opt/old/crun", "#!/bin/sh\necho unknown version specified >&2; exit 1");
    let said = set_up(&node, "/opt/old", "");
    assert!(said.contains("unknown version specified") && said.contains("have the shim use runc"), "{said}");
    assert!(!node.path(CRUN).is_symlink() && node.read(RUNTIME).contains(INSTALLED));
    assert_eq!(node.sh("find /run /sys/fs/cgroup -name '*crun-trial*'"), "");

    node.write(RUNTIME, usual + &handler("runtime_type = 'io.containerd.runc.v2'\noptions.BinaryName = 'runc'"));
    assert!(!set_up(&node, &crun, "").contains("crun"));
}
