//! Judging configuration files with nothing installed.

use std::path::Path;

use crate::host::assert_says;

fn judge(name: &str, text: &str) -> Result<Vec<String>, String> {
    holdfast_cni::judge(Path::new(name), text.as_bytes()).map_err(|error| error.to_string())
}

#[test]
fn a_clean_file_has_no_warnings_however_it_was_saved() {
    let text = "\u{feff}// ours\r\n{\"cniVersion\": \"1.0.0\", \"name\": \"n\",\r\n\"plugins\": [{\"type\": \"a\", \"ipam\": {}}]}";
    assert_eq!(judge("n.conflist", text), Ok(vec![]));
}

#[test]
fn what_some_runtime_accepts_is_usable_with_one_warning() {
    for (name, text, warning) in [
        ("my net.conf", r#"{"cniVersion": "0.2.0", "type": "a"}"#, r#"named "my-net.conf""#),
        ("n.conf", r#"{"name": "n", "type": "a"}"#, "run at 0.1.0"),
        ("n.conf", r#"{"cniVersion": "1.0.0", "name": "n", "plugins": [{"type": "a"}]}"#, "read as a list"),
        ("n.conflist", r#"{"cniVersion": "1.0.0", "name": "n", "type": "a"}"#, "read as one plugin"),
        ("n.conf", r#"{"cniVersions": ["1.0.0", "3.0.0"], "name": "n", "type": "a"}"#, "passed over"),
        ("n.txt", r#"{"cniVersion": "1.0.0", "name": "n", "type": "a"}"#, "ignored"),
        ("n.conf", r#"{"cniVersion": "1.0.0", "name": "n", "type": "loopback"}"#, "no address"),
    ] {
        let warnings = judge(name, text).unwrap();
        assert_eq!(warnings.len(), 1, "{warnings:?}");
        assert_says(&warnings[0], &[warning]);
    }
}

#[test]
fn what_a_bundled_plugin_would_ignore_or_refuse_is_a_warning() {
    let text = r#"{"cniVersion": "0.3.1", "name": "n", "plugins": [
        {"type": "bridge", "addIf": "true", "vlan": 5, "ipam": {"type": "host-local", "gateway": "10.9.0.1",
            "ranges": [[{"subnet": "10.9.0.0/24"}]], "routes": [{"dst": "::/0", "via": "x"}]}},
        {"type": "ptp", "ipam": {"type": "dhcp", "request": []}},
        {"type": "calico", "own": 1, "ipam": {"type": "host-local", "subnet": "usePodCidr"}},
        {"type": "portmap", "noSnat": true, "dns": {}}, {"type": "portmap", "conditionsV4": ["-s"]}]}"#;
    let warnings = judge("n.conflist", text).unwrap();
    let keys = Vec::from_iter(warnings.iter().map(|it| it.split_once(": ").unwrap().0));
    assert_eq!(keys, ["addIf", "ipam.gateway", "ipam.routes[0].via", "noSnat", "conditionsV4"]);
    assert_says(warnings.concat(), &["addIf: bridge ignores this key", "the bundled portmap refuses it"]);
}

#[test]
fn an_unusable_file_is_refused_with_its_field_and_cause() {
    let crowd = format!(r#"{{"plugins": [{}]}}"#, [r#"{"type": "a"}"#; 65].join(","));
    for (text, error) in [
        (r#"{"name": "n"}"#, "type: missing"),
        (r#"{"name": "../n", "type": "a"}"#, "name: must be a letter or digit"),
        (r#"{"cniVersion": 1.0, "type": "a"}"#, "cniVersion: must be a string"),
        (r#"{"cniVersion": "2.0.0", "type": "a"}"#, r#"cniVersion: "2.0.0" is not one of"#),
        (r#"{"cniVersions": "1.0.0", "type": "a"}"#, "cniVersions: must be a list"),
        (r#"{"type": "a", "disableGC": "maybe"}"#, "disableGC: must be true or false"),
        (r#"{"type": "a", "pluginTimeoutSeconds": 0}"#, "pluginTimeoutSeconds: must be from 1"),
        (r#"{"type": "holdfast-cni"}"#, "type: holdfast-cni runs the chain"),
        (r#"{"plugins": []}"#, "plugins: must hold from 1 to 64"),
        (&crowd, "plugins: must hold from 1 to 64"),
        (r#"{"plugins": [{"type": "a"}, {"type": "/bin/true"}]}"#, "plugins[1].type: must be the name of a program"),
        (r#"{"plugins": [{"type": "a", "ipam": {"type": "../b"}}]}"#, "plugins[0].ipam.type: must be the name"),
        (r#"{"plugins": [{"type": "a", "capabilities": {"ips": 1}}]}"#, "plugins[0].capabilities.ips: must be true"),
    ] {
        assert_says(judge("n.conf", text).unwrap_err(), &[error]);
    }
}
