//! A throwaway host, a runtime's way of calling the first list, and plugins that follow a script.

use std::fmt::Display;
use std::fs;
use std::io::{ErrorKind, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use holdfast_cni::{Layout, Readiness};
use nix::sched::{CloneFlags, unshare};
use serde_json::{Value, json};

pub const BINARY: &str = env!("CARGO_BIN_EXE_holdfast-cni");
pub const LIST: &str = "/run/net.d/00-holdfast.conflist";

/// Logs each call, runs the hook `/run/hooks/NAME.VERB`, and on ADD names itself in `dns.domain`.
const PLUGIN: &str = r#"#!/bin/sh
name=${0##*/}
input=$(cat)
[ "$CNI_COMMAND" = VERSION ] ||
    printf '{"call":"%s %s","id":"%s","netns":"%s","ifname":"%s","args":"%s","path":"%s","input":%s}\n' "$CNI_COMMAND" \
        "$name" "$CNI_CONTAINERID" "$CNI_NETNS" "$CNI_IFNAME" "$CNI_ARGS" "$CNI_PATH" "$input" >>/run/calls
[ ! -e "/run/hooks/$name.$CNI_COMMAND" ] || . "/run/hooks/$name.$CNI_COMMAND"
case $CNI_COMMAND in
VERSION) echo '{"supportedVersions":["0.1.0","0.2.0","0.3.0","0.3.1","0.4.0","1.0.0","1.1.0"]}' ;;
ADD) printf '{"cniVersion":"1.0.0","ips":[{"address":"10.9.0.2/24"}],"dns":{"domain":"%s"}}' "$name" ;;
esac
"#;

pub struct Host {
    pub layout: Layout,
}

impl Host {
    /// Moves this thread, and so all that it starts, to a new network and an empty `/run`.
    pub fn new() -> Host {
        unshare(CloneFlags::CLONE_NEWNET | CloneFlags::CLONE_NEWNS).expect("these tests need root");
        sh("mount --make-rprivate /; mount -t tmpfs tmpfs /run; ip link set lo up");
        sh("cd /run; mkdir net.d bin hooks; touch calls; ip netns add a");
        for name in ["one", "two", "three"] {
            let path = Path::new("/run/bin").join(name);
            fs::write(&path, PLUGIN).unwrap();
            fs::set_permissions(&path, fs::Permissions::from_mode(0o755)).unwrap();
        }
        let conf_dir = "/run/net.d".into();
        let state_dir = "/run/state".into();
        Host { layout: Layout { conf_dir, bin_dirs: vec!["/run/bin".into()], state_dir, network: None } }
    }

    /// A ready host whose network is `list`.
    pub fn running(list: Value) -> Host {
        let host = Host::new();
        host.select(list);
        host
    }

    pub fn write(&self, file: &str, content: impl Display) {
        fs::write(self.layout.conf_dir.join(file), content.to_string()).unwrap();
    }

    pub fn select(&self, list: Value) {
        self.write("10-net.conflist", &list);
        assert_eq!(self.prepare(), Readiness::Ready { network: list["name"].as_str().unwrap().into() });
        self.calls();
    }

    pub fn prepare(&self) -> Readiness {
        holdfast_cni::prepare(&self.layout, Path::new(BINARY), None)
    }

    pub fn not_ready(&self) -> String {
        match self.prepare() {
            Readiness::NotReady { reason } => reason,
            other => panic!("{other:?}"),
        }
    }

    pub fn hook(&self, name_and_verb: &str, script: &str) {
        fs::write(Path::new("/run/hooks").join(name_and_verb), script).unwrap();
    }

    /// What the scripted plugins were asked since the last look.
    pub fn calls(&self) -> Vec<Value> {
        let calls = fs::read_to_string("/run/calls").unwrap();
        fs::write("/run/calls", "").unwrap();
        calls.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    pub fn records(&self) -> Vec<String> {
        let paths = holdfast_sys::file::children(&self.layout.state_dir.join("records")).unwrap();
        paths.iter().map(|path| path.file_name().unwrap().to_str().unwrap().replace("@eth0", "")).collect()
    }

    pub fn record(&self, id: &str) -> PathBuf {
        self.layout.state_dir.join(format!("records/{id}@eth0"))
    }

    pub fn collect(&self, live: &[&str]) -> Result<(), holdfast_cni::Error> {
        holdfast_cni::collect(&self.layout, &|| Ok(live.iter().map(|id| id.to_string()).collect()))
    }

    /// Makes a record look as it would after a reboot.
    pub fn backdate(&self, id: &str) {
        let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap();
        let record = fs::read_to_string(self.record(id)).unwrap();
        fs::write(self.record(id), record.replace(boot.trim(), "an earlier boot")).unwrap();
    }

    /// Starts the first plugin of the first list as libcni does, with `extra` added to its input.
    pub fn start(&self, verb: &str, id: &str, extra: Value) -> Child {
        let first = holdfast_sys::file::children(&self.layout.conf_dir).unwrap().remove(0);
        let list: Value = serde_json::from_slice(&fs::read(first).unwrap()).unwrap();
        let mut input = list["plugins"][0].as_object().unwrap().clone();
        input.extend(["name", "cniVersion"].map(|key| (key.to_owned(), list[key].clone())));
        input.extend(extra.as_object().cloned().unwrap_or_default());
        // The sandbox `till.2` is one of the pod `till`.
        let pod = id.split_once('.').map(|(pod, _)| format!(";K8S_POD_UID={pod}")).unwrap_or_default();
        let mut command = Command::new(self.layout.bin_dirs[0].join(input["type"].as_str().unwrap()));
        command
            .envs([("CNI_COMMAND", verb), ("CNI_CONTAINERID", id), ("CNI_IFNAME", "eth0"), ("CNI_PATH", "/run/bin")])
            .envs([
                ("CNI_NETNS", format!("/run/netns/{id}")),
                ("CNI_ARGS", format!("IgnoreUnknown=1;K8S_POD_NAME={id}{pod}")),
            ])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped());
        // Another test's child, between fork and exec, can hold the fresh binary open. libcni waits too.
        let mut child = loop {
            match command.spawn() {
                Err(error) if error.kind() == ErrorKind::ExecutableFileBusy => std::thread::yield_now(),
                other => break other.unwrap(),
            }
        };
        child.stdin.take().unwrap().write_all(Value::from(input).to_string().as_bytes()).unwrap();
        child
    }

    pub fn call(&self, verb: &str, id: &str) -> Result<Value, Value> {
        self.call_with(verb, id, Value::Null)
    }

    pub fn call_with(&self, verb: &str, id: &str, extra: Value) -> Result<Value, Value> {
        finish(self.start(verb, id, extra))
    }
}

pub fn finish(child: Child) -> Result<Value, Value> {
    let output = child.wait_with_output().unwrap();
    let printed = if output.stdout.is_empty() { Value::Null } else { serde_json::from_slice(&output.stdout).unwrap() };
    if output.status.success() { Ok(printed) } else { Err(printed) }
}

/// A list of the scripted plugins with these names.
pub fn list(version: &str, names: &[&str]) -> Value {
    let plugins: Vec<_> = names.iter().map(|name| json!({"type": name})).collect();
    json!({"cniVersion": version, "name": "net", "plugins": plugins})
}

pub fn names(calls: &[Value]) -> Vec<&str> {
    calls.iter().map(|call| call["call"].as_str().unwrap()).collect()
}

#[track_caller]
pub fn sh(script: &str) -> String {
    let output = Command::new("sh").args(["-ec", script]).output().unwrap();
    assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[track_caller]
pub fn assert_says(text: impl Display, parts: &[&str]) {
    let text = text.to_string();
    for part in parts {
        assert!(text.contains(part), "{text} lacks {part}");
    }
}

#[track_caller]
pub fn until(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !holds() {
        assert!(Instant::now() < deadline, "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// Waits for a hook to write a process id to `file`.
pub fn pid_in(file: &str) -> String {
    until(file, || fs::read_to_string(file).is_ok_and(|text| text.ends_with('\n')));
    fs::read_to_string(file).unwrap().trim().into()
}

pub fn has_ended(pid: &str) -> bool {
    fs::read_to_string(format!("/proc/{pid}/stat")).map_or(true, |stat| stat.contains(") Z "))
}
