use std::fs;

use clap::Command;
use serde_json::json;
use tempfile::TempDir;

use super::*;

const HEAD: &str = "kind: KubeletConfiguration\napiVersion: kubelet.config.k8s.io/v1beta1\n";

fn command() -> Command {
    Command::new("kubelet").no_binary_name(true).args(flags())
}

/// Loads a command line in which `@` stands for a folder that holds these files.
fn start(files: &[(&str, &str)], line: &str) -> Result<(Settings, Vec<String>), String> {
    let folder = TempDir::new().unwrap();
    let root = folder.path().to_str().unwrap();
    // An own file is always named, to keep the host's out of the test.
    for (name, text) in [("own", "")].iter().chain(files) {
        let path = folder.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text.replace("HEAD ", HEAD)).unwrap();
    }
    let line = format!("--holdfast-config @/own {line}");
    let matches = command().try_get_matches_from(line.split_whitespace().map(|word| word.replace('@', root)));
    let (settings, warnings) = load(&matches.unwrap()).map_err(|error| error.to_string().replace(root, "@"))?;
    Ok((settings, warnings.iter().map(|warning| warning.replace(root, "@")).collect()))
}

#[test]
fn flags_are_taken_in_each_of_pflags_forms() {
    for (line, pointer, value) in [
        ("--max-pods=7", "/maxPods", json!(7)),
        ("--max-pods 7", "/maxPods", json!(7)),
        ("--max-pods 1 --max_pods 7", "/maxPods", json!(7)),
        ("--node_status-max_images -1", "/nodeStatusMaxImages", json!(-1)),
        ("--provider-id --odd", "/providerID", json!("--odd")),
        ("--resolv-conf= --max-pods=7", "/resolvConf", json!("")),
        ("--seccomp-default --max-pods=7", "/seccompDefault", json!(true)),
        ("--seccomp-default --seccomp-default=0", "/seccompDefault", json!(false)),
        ("--fail-swap-on=False --fail-swap-on", "/failSwapOn", json!(true)),
        ("-v=2", "/logging/verbosity", json!(2)),
        ("-v2", "/logging/verbosity", json!(2)),
        ("-v 2", "/logging/verbosity", json!(2)),
        ("--v 2", "/logging/verbosity", json!(2)),
        ("--cluster-dns ::1,::2 --cluster-dns=::3", "/clusterDNS", json!(["::1", "::2", "::3"])),
        ("--kube-reserved=cpu=1 --kube-reserved memory=2", "/kubeReserved", json!({"cpu": "1", "memory": "2"})),
    ] {
        assert_eq!(start(&[], line).unwrap().0.effective.pointer(pointer), Some(&value), "{line}");
    }
    for line in ["--no-such-flag", "--max-pod=1", "--max-pods", "--fail-swap-on false"] {
        assert!(command().try_get_matches_from(line.split(' ')).is_err(), "{line}");
    }
}

#[test]
fn a_kubeadm_command_line_starts_with_a_warning_for_each_ignored_flag() {
    let line = "--bootstrap-kubeconfig=@/gone --kubeconfig=/etc/k.conf --config=@/config --pod-infra-container-image=p";
    let (settings, warnings) = start(&[("config", "HEAD staticPodPath: pods")], line).unwrap();
    assert_eq!(settings.kubeconfig, Some("/etc/k.conf".into()));
    assert!(settings.static_pod_path.is_some_and(|path| path.is_absolute() && path.ends_with("pods")));
    let named: Vec<_> = warnings.iter().map(|warning| warning.split_once(':').unwrap().0).collect();
    assert_eq!(named, ["--pod-infra-container-image"]);
}

#[test]
fn drop_ins_apply_in_name_order_through_nested_folders() {
    let files = [
        ("config", "HEAD maxPods: 1\nclusterDomain: kept"),
        ("d/9.conf", "HEAD maxPods: 9"),
        ("d/10.conf", "HEAD maxPods: 10\npodsPerCore: 10\noomScoreAdj: 10"),
        ("d/5/a.conf", "HEAD maxPods: 5\npodsPerCore: 5"),
        ("d/99.yaml", "HEAD maxPods: 99"),
        ("d/99.conf~", "rubbish"),
        ("own", "cni: {network: shop}"),
    ];
    let (settings, warnings) = start(&files, "--config @/config --config-dir @/d").unwrap();
    assert_eq!((settings.max_pods, settings.pods_per_core, settings.oom_score_adj), (9, 5, 10));
    assert_eq!((&*settings.cluster_domain, settings.own.cni.network.as_deref()), ("kept", Some("shop")));
    assert_eq!(warnings, ["@/d/99.yaml: not read, as a drop-in's name must end in .conf"]);
}

#[test]
fn a_file_that_cannot_be_used_is_named() {
    let huge = "#".repeat(4 << 20);
    let files = [("empty", ""), ("huge", &huge), ("twice", "HEAD port: 1\nport: 2"), ("d/a.conf", "maxPods: 1")];
    for (line, expected) in [
        ("--config @/gone", "@/gone: No such file"),
        ("--config-dir @/gone", "@/gone: No such file"),
        ("--holdfast-config @/gone", "@/gone: No such file"),
        ("--config @/d", "@/d: Is a directory"),
        ("--config @/empty", "@/empty: is empty"),
        ("--config @/huge", "@/huge: larger than the limit"),
        ("--config @/twice", "@/twice: line 4: duplicate key \"port\""),
        ("--config-dir @/d", "@/d/a.conf: kind: expected KubeletConfiguration"),
    ] {
        let error = start(&files, line).unwrap_err();
        assert!(error.starts_with(expected), "{error}");
    }
}

#[test]
fn the_default_own_file_may_be_absent_but_not_unreadable() {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("own");
    assert!(files::read_if_present(&path).unwrap().is_none());
    std::os::unix::fs::symlink("gone", &path).unwrap();
    assert!(files::read_if_present(&path).is_err());
}

#[test]
fn the_root_folder_is_made_absolute() {
    let root = start(&[], "--root-dir ./state/").unwrap().0.root_dir;
    assert_eq!(root.as_os_str(), std::env::current_dir().unwrap().join("state"));
}
