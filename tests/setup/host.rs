//! What `holdfast setup` writes, leaves alone and takes back.

use holdfast_tests::node::NETWORK_FILE;
use holdfast_tests::prelude::*;

suite!(; holdfast_only:
    it_can_be_tried_repeated_and_undone_and_leaves_rivals_and_the_operators_settings_alone,
    containerd_1_6_gets_the_driver_of_the_agent,
    containerd_1_7_gets_the_driver_of_the_agent,
    containerd_2_gets_the_driver_of_the_host,
    it_turns_cri_on_before_the_runtimes_first_start_and_keeps_the_driver_under_pods,
);

pub const RUNTIME: &str = "/etc/containerd/config.toml";
const OWN: &str = "/etc/holdfast/holdfast.yaml";
/// Stands in for systemd, which `hack/vm-test` has.
const SYSTEMCTL: &str = r#"#!/bin/sh
case $* in
*LoadState*) [ -e /etc/systemd/system/holdfast.service ] && echo loaded || echo not-found ;;
*ActiveState*containerd*) echo active ;;
show*) echo inactive ;;
*) echo "$*" >>/run/calls ;;
esac"#;

fn files(node: &Node) -> String {
    node.sh("find /etc/containerd /etc/holdfast /etc/cni /etc/systemd/system/holdfast* -type f -exec sha256sum {} + 2>/dev/null | sort")
}

#[track_caller]
pub fn standing<'a>(said: &'a str, part: &str) -> &'a str {
    said.lines().find_map(|it| it.strip_prefix(&format!("{part}  "))).expect(said).trim()
}

fn pretend_systemd(node: &Node) {
    node.sh("mkdir -p /run/systemd/system /etc/systemd/system");
    node.write("/opt/double/systemctl", SYSTEMCTL);
}

fn managed(node: &Node, arguments: &str) -> String {
    node.sh(&format!("PATH=/opt/double:$PATH {} {arguments}", quote(node.cli_program())))
}

fn it_can_be_tried_repeated_and_undone_and_leaves_rivals_and_the_operators_settings_alone(t: &Scope) {
    let node = t.standalone(t.spec());
    node.write(OWN, "\u{feff}# The shop's own.\r\nlocalApi: {enabled: false}\r\nsites: {enabled: true}\r\n");
    node.write("/opt/node-cache", "#!/bin/sh\nsleep 1d");
    let rival = node.spawn("rival", &["/opt/node-cache"]);
    until("the rival", || node.run("pgrep -x node-cache").code == Some(0));
    let before = files(&node);
    let setup = |arguments: &str| node.cli(&format!("setup {arguments}")).checked("setup");
    let tried = setup("--dry-run");
    assert!(tried.contains("To do: write /etc/holdfast/setup.yaml") && files(&node) == before, "{tried}");

    let said = setup("");
    assert_eq!(said, tried.replace("To do:", "Done:"));
    assert_eq!(
        ["network", "services", "network policy", "dns", "local API", "storage"].map(|it| standing(&said, it)),
        [
            &format!("off: left to {NETWORK_FILE}"),
            "on",
            "off: it needs the built-in network",
            "off: left to node-cache",
            "off, as your own settings say",
            "on"
        ]
    );
    let once = files(&node);
    assert!(!setup("").contains("Done:") && files(&node) == once);
    // The agent's own driver is no rival.
    node.start_agent();
    until("the driver", || item(&node.cli_json("plugins")["items"], "name", "csi.holdfast.local")["actual"] == "Ready");
    drop(rival);
    let said = setup("");
    assert_eq!(["dns", "storage"].map(|it| standing(&said, it)), ["on"; 2]);
    node.kill_agent();

    // They count on a part that would go.
    assert!(node.cli("setup --undo").stderr.contains("would not start"));
    let own = node.read(OWN);
    node.write(OWN, "");
    let set_up = files(&node);
    assert!(setup("--undo --dry-run").contains("To do: remove") && files(&node) == set_up);
    setup("--undo");
    assert!(setup("--undo").contains("Nothing has to change"));
    node.write(OWN, own);
    assert_eq!(Vec::from_iter(files(&node).lines().filter(|it| !it.contains("/etc/cni/net.d/0"))).join("\n"), before);

    node.write(OWN, "dns: {enabeld: true}");
    let refused = node.cli("setup");
    assert!(refused.code == Some(1) && refused.stderr.contains("holdfast.yaml: dns.enabeld"), "{refused:?}");
    assert!(!node.path("/etc/holdfast/setup.yaml").exists());
}

/// containerd itself says what each form of its file comes to.
fn gets_systemd(t: &Scope, runtime: Runtime, flags: &str) {
    let node = t.standalone(NodeSpec { runtime, ..t.spec() });
    pretend_systemd(&node);
    let uses_systemd = || node.sh("containerd config dump 2>/dev/null").contains("SystemdCgroup = true");
    let usual = node.read(RUNTIME);
    for text in [Some(usual), Some(node.sh("containerd config default") + "\n"), Some("oom_score = 0\n".into()), None] {
        node.sh(&format!("rm -f {RUNTIME} /run/calls"));
        text.iter().for_each(|it| node.write(RUNTIME, it));
        let said = managed(&node, &format!("setup {flags}"));
        assert!(uses_systemd() && said.contains("set the cgroup driver to systemd"), "{said}");
        assert!(node.read("/run/calls").starts_with("restart containerd.service\n"));
        assert!(node.read("/run/calls").ends_with("enable --now holdfast.service\n"));
        let again = managed(&node, &format!("setup {flags}"));
        assert!(!again.lines().any(|it| it.starts_with("Done:") && it.contains("containerd")), "{again}");
        managed(&node, "setup --undo");
        assert_eq!(node.path(RUNTIME).exists().then(|| node.read(RUNTIME)), text);
    }
    // A run that was cut short before the restart is finished by the next.
    node.write("/opt/double/systemctl", SYSTEMCTL.replace("case $* in", "case $* in restart*) exit 1 ;;"));
    assert_eq!(node.run(&format!("PATH=/opt/double:$PATH {} setup {flags}", quote(node.cli_program()))).code, Some(1));
    pretend_systemd(&node);
    assert!(managed(&node, &format!("setup {flags}")).contains("restart containerd"));
    let start = format!("\nExecStart={} agent $HOLDFAST_FLAGS\n", node.cli_program().display());
    assert!(node.read("/etc/systemd/system/holdfast.service").contains(&start));
}

fn containerd_1_6_gets_the_driver_of_the_agent(t: &Scope) {
    gets_systemd(t, Runtime::System, "-- --cgroup-driver=systemd");
}

fn containerd_1_7_gets_the_driver_of_the_agent(t: &Scope) {
    gets_systemd(t, Runtime::V1_7, "-- --cgroup-driver=systemd");
}

fn containerd_2_gets_the_driver_of_the_host(t: &Scope) {
    gets_systemd(t, Runtime::V2, "");
}

fn it_turns_cri_on_before_the_runtimes_first_start_and_keeps_the_driver_under_pods(t: &Scope) {
    let node = t.standalone(t.spec().recent());
    node.remove_network();
    node.kill_runtime();
    let systemd = "[plugins.\"io.containerd.grpc.v1.cri\".containerd.runtimes.runc]\nruntime_type = \"io.containerd.runc.v2\"\noptions = {SystemdCgroup = true}\n";
    node.write(RUNTIME, format!("disabled_plugins = [\"io.containerd.grpc.v1.cri\"]\n{}{systemd}", node.read(RUNTIME)));
    let said = node.cli("setup").checked("setup");
    assert!(
        said.contains("turn CRI on and set the cgroup driver to cgroupfs") && said.contains("restart it"),
        "{said}"
    );
    node.start_runtime();
    node.start_agent();
    let till = node.add_manifest(&pod("till", &serving("echo open"), json!({}), json!({})));
    until("the page", || node.page_of(&till).as_deref() == Some("open"));

    let written = node.read(RUNTIME);
    pretend_systemd(&node);
    assert!(managed(&node, "setup").contains("Warning: the cgroup driver should be systemd"));
    assert!(managed(&node, "setup --undo").contains("Pods depend on the changes"));
    assert_eq!(node.read(RUNTIME), written);
}
