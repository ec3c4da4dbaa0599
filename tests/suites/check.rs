//! `holdfast check`, where there is no runtime, cluster or plugin to ask.

use std::process::Command;

use holdfast_tests::parts::checkout;
use holdfast_tests::prelude::*;
use holdfast_tests::shell::Output;

suite!(;
    holdfast_only:
    usable_files_of_each_kind_pass,
    the_example_pod_passes_as_a_static_pod,
    a_warning_is_printed_and_does_not_fail,
    every_bad_file_is_named_with_its_field,
    a_static_pod_is_judged_as_one,
    the_agents_own_settings_and_all_that_apply_takes_are_judged,
    claims_and_volumes_pass_only_for_a_standalone_node,
);

const KUBELET: &str = "apiVersion: kubelet.config.k8s.io/v1beta1\nkind: KubeletConfiguration\n";

/// The exit code, and all that was printed.
fn check(flags: &[&str], files: &[(&str, String)]) -> (Option<i32>, String) {
    let folder = tempfile::tempdir_in(holdfast_tests::world::folder()).unwrap();
    let mut command = Command::new(Agent::chosen().program());
    command.arg("check").args(flags).current_dir(&folder);
    for (name, content) in files {
        std::fs::write(folder.path().join(name), content).unwrap();
        command.arg(name);
    }
    let done = Output::of(&mut command);
    (done.code, done.stdout + &done.stderr)
}

fn with_volume(volume: Value) -> String {
    pod("till", IDLE, json!({}), json!({"volumes": [merge(json!({"name": "v"}), volume)]})).to_string()
}

fn usable_files_of_each_kind_pass(_: &Scope) {
    let list = json!({"cniVersion": "1.0.0", "name": "pods", "plugins": [{"type": "not-installed"}]});
    let (code, printed) = check(
        &[],
        &[
            ("pod.json", idle_pod("till").to_string()),
            ("10-pods.conflist", format!("\u{feff}{list:#}").replace('\n', "\r\n")),
            ("20-old.conf", json!({"cniVersion": "0.2.0", "name": "old", "type": "bridge"}).to_string()),
            ("kubelet.yaml", format!("# ours\n{KUBELET}maxPods: 20\n")),
        ],
    );
    assert_eq!(code, Some(0), "{printed}");
}

fn the_example_pod_passes_as_a_static_pod(_: &Scope) {
    let example = std::fs::read_to_string(checkout("deploy/example-pod.yaml")).unwrap();
    let (code, printed) = check(&["--static"], &[("example.yaml", example)]);
    assert_eq!(code, Some(0), "{printed}");
}

fn a_warning_is_printed_and_does_not_fail(_: &Scope) {
    let (code, printed) = check(&[], &[("kubelet.yaml", format!("{KUBELET}enableContentionProfiling: true\n"))]);
    assert!(code == Some(0) && printed.contains("enableContentionProfiling"), "{code:?}: {printed}");
}

fn every_bad_file_is_named_with_its_field(_: &Scope) {
    let typeless = json!({"cniVersion": "1.0.0", "name": "pods", "plugins": [{"bridge": "pods0"}]});
    let greedy = pod("till", IDLE, json!({"resources": {"limits": {"memory": "lots"}}}), json!({}));
    let cases = [
        ("share.json", with_volume(json!({"cephfs": {"monitors": ["files.test"]}})), "spec.volumes[0].cephfs"),
        ("greedy.json", greedy.to_string(), "memory"),
        ("typeless.conflist", typeless.to_string(), "type"),
        ("kubelet.yaml", format!("{KUBELET}maxPods: many\n"), "maxPods"),
        ("deep.yaml", "[".repeat(100_000), "64"),
    ];
    let mut files: Vec<_> = cases.iter().map(|(name, content, _)| (*name, content.clone())).collect();
    files.push(("good.json", idle_pod("till").to_string()));
    let (code, printed) = check(&["absent.yaml"], &files);
    assert_eq!(code, Some(1), "{printed}");
    assert!(printed.contains("absent.yaml"), "{printed}");
    for (name, _, field) in cases {
        let is_named = printed.lines().any(|line| line.split_once(name).is_some_and(|(_, rest)| rest.contains(field)));
        assert!(is_named, "no {name} with {field} in {printed}");
    }
}

fn a_static_pod_is_judged_as_one(_: &Scope) {
    let files = [("pod.json", with_volume(json!({"configMap": {"name": "settings"}})))];
    assert_eq!(check(&[], &files).0, Some(0));
    let (code, printed) = check(&["--static"], &files);
    assert!(code == Some(1) && printed.contains("spec.volumes[0]"), "{code:?}: {printed}");
}

fn claims_and_volumes_pass_only_for_a_standalone_node(_: &Scope) {
    let volume =
        |path| json!({"kind": "PersistentVolume", "metadata": {"name": "v"}, "spec": {"local": {"path": path}}});
    let pod = with_volume(json!({"persistentVolumeClaim": {"claimName": "ledger"}}));
    let files = |path| [("pod.json", pod.clone()), ("volume.json", volume(path).to_string())];
    assert_eq!(check(&["--standalone"], &files("/data")).0, Some(0));
    assert_eq!(check(&["--static"], &files("/data")).1.matches("error").count(), 2);
    assert!(check(&["--standalone"], &files("data")).1.contains("spec.local.path"));
}

fn the_agents_own_settings_and_all_that_apply_takes_are_judged(_: &Scope) {
    let object =
        |kind: &str, fields: Value| merge(json!({"kind": kind, "metadata": {"name": "a"}}), fields).to_string();
    let claim = json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}});
    let good = [
        ("holdfast.yaml", "# nothing yet\n".to_owned()),
        ("shop.yaml", "\u{feff}localApi:\r\n  enabled: true\r\n".into()),
        ("map.json", config_map("a", json!({"k": "v"})).to_string()),
        ("secret.json", secret("a", json!({"k": "v"})).to_string()),
        ("claim.json", object("PersistentVolumeClaim", json!({"spec": claim}))),
        ("class.json", object("StorageClass", json!({"provisioner": "local.example"}))),
        ("runtime.json", object("RuntimeClass", json!({"handler": "runc"}))),
    ];
    let (code, printed) = check(&[], &good);
    assert_eq!(code, Some(0), "{printed}");
    for (name, content, cause) in [
        ("holdfast.yaml", "tunel: {enabled: true}".to_owned(), "unknown field `tunel`"),
        ("shop.yaml", "localAPI: {enabled: true}".into(), "unknown field `localAPI`"),
        ("secret.json", object("Secret", json!({"data": {"k": "?"}})), "data.k: is not base64"),
        ("app.json", object("Deployment", json!({})), "a node can keep only these"),
    ] {
        let (code, printed) = check(&[], &[(name, content)]);
        assert!(code == Some(1) && printed.contains(cause), "{printed}");
    }
    let (code, printed) = check(&["."], &good[2..4]);
    assert_eq!((code, printed.matches("./map.json: ok").count()), (Some(0), 1), "{printed}");
}
