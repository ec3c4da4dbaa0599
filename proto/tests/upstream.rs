//! Holds our contracts against their owners' own, which `hack/tools/protos` pins. Needs `go`.
#![cfg(test)]

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use prost::Message;
use protox::file::{ChainFileResolver, File, FileResolver, GoogleFileResolver};
use protox::prost_reflect::{DescriptorPool, Kind};

const UPSTREAM: [&str; 9] = [
    "k8s.io/cri-api/pkg/apis/runtime/v1/api.proto",
    "k8s.io/kubelet/pkg/apis/pluginregistration/v1/api.proto",
    "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1/api.proto",
    "k8s.io/kubelet/pkg/apis/dra/v1/api.proto",
    "k8s.io/kubelet/pkg/apis/podresources/v1/api.proto",
    "github.com/container-storage-interface/spec/csi.proto",
    "github.com/containerd/containerd/api/services/events/v1/events.proto",
    "github.com/containerd/containerd/api/services/leases/v1/leases.proto",
    "github.com/containerd/containerd/api/events/task.proto",
];

/// Opens a file by its Go import path, which is how containerd's files name each other.
struct GoModule {
    path: String,
    folder: PathBuf,
}

impl FileResolver for GoModule {
    fn open_file(&self, name: &str) -> Result<File, protox::Error> {
        match Path::new(name).strip_prefix(&self.path) {
            Ok(inside) => File::open(name, &self.folder.join(inside)),
            Err(_) => Err(protox::Error::file_not_found(name)),
        }
    }
}

fn upstream() -> DescriptorPool {
    let pins = Path::new(env!("CARGO_MANIFEST_DIR")).join("../hack/tools/protos");
    let mut resolver = ChainFileResolver::new();
    resolver.add(GoogleFileResolver::new());
    // Naming the modules keeps Go from fetching all that they depend on.
    let sums = fs::read_to_string(pins.join("go.sum")).unwrap();
    let modules: BTreeSet<_> = sums.lines().filter_map(|line| line.split(' ').next()).collect();
    let go = Command::new("go").args(["mod", "download", "-json"]).args(modules).current_dir(pins).output();
    let go = go.expect("this test needs `go` on the PATH");
    assert!(go.status.success(), "{}{}", String::from_utf8_lossy(&go.stdout), String::from_utf8_lossy(&go.stderr));
    for module in serde_json::Deserializer::from_slice(&go.stdout).into_iter::<serde_json::Value>() {
        let module = module.unwrap();
        let text = |key: &str| module[key].as_str().unwrap().to_owned();
        resolver.add(GoModule { path: text("Path"), folder: text("Dir").into() });
    }
    let mut pool = protox::Compiler::with_file_resolver(resolver).open_files(UPSTREAM).unwrap().descriptor_pool();
    // gRPC's Go module ships no .proto file for this one; its Rust crate ships the descriptor.
    let health = prost_types::FileDescriptorSet::decode(tonic_health::pb::FILE_DESCRIPTOR_SET).unwrap();
    pool.add_file_descriptor_set(health).unwrap();
    pool
}

fn compile(folder: &Path) -> DescriptorPool {
    fn files(path: &Path) -> Vec<PathBuf> {
        match fs::read_dir(path) {
            Ok(entries) => entries.flat_map(|entry| files(&entry.unwrap().path())).collect(),
            Err(_) => vec![path.to_owned()],
        }
    }
    protox::Compiler::new([folder]).unwrap().open_files(files(folder)).unwrap().descriptor_pool()
}

/// Everything that the two ends of a call must agree on, one statement each.
fn facts(pool: &DescriptorPool) -> BTreeSet<String> {
    let mut facts = BTreeSet::new();
    for message in pool.all_messages() {
        facts.insert(format!("message {}", message.full_name()));
        for field in message.fields() {
            let kind = match field.kind() {
                Kind::Message(message) => message.full_name().to_owned(),
                Kind::Enum(choices) => choices.full_name().to_owned(),
                scalar => format!("{scalar:?}"),
            };
            let oneof = field.containing_oneof().map(|oneof| format!(" in {}", oneof.name())).unwrap_or_default();
            facts.insert(format!(
                "{} = {}: {:?} {kind}{oneof}",
                field.full_name(),
                field.number(),
                field.cardinality()
            ));
        }
    }
    for choices in pool.all_enums() {
        facts.extend(choices.values().map(|v| format!("{}.{} = {}", choices.full_name(), v.name(), v.number())));
    }
    for service in pool.services() {
        for call in service.methods() {
            let input = call.input();
            let output = call.output();
            let streams = (call.is_client_streaming(), call.is_server_streaming());
            facts.insert(format!("{}({}) -> {} {streams:?}", call.full_name(), input.full_name(), output.full_name()));
        }
    }
    facts
}

fn contracts() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("contracts")
}

#[test]
fn every_name_number_type_and_label_is_upstreams() {
    let ours = facts(&compile(&contracts()));
    let theirs = facts(&upstream());
    assert!(ours.contains("runtime.v1.Mount.host_path = 2: Optional string"));
    assert_eq!(ours.difference(&theirs).collect::<Vec<_>>(), [""; 0]);
}

#[test]
fn a_slip_of_any_kind_is_noticed() {
    let theirs = facts(&upstream());
    for (file, right, wrong, culprit) in [
        ("device.proto", "string health = 2", "string health = 9", "Device.health"),
        ("device.proto", "string health = 2", "string state = 2", "Device.state"),
        ("device.proto", "string health = 2", "bytes health = 2", "Device.health"),
        ("device.proto", "string health = 2", "repeated string health = 2", "Device.health"),
        ("device.proto", "string> envs", "bytes> envs", "EnvsEntry.value"),
        ("device.proto", "(stream List", "(List", "ListAndWatch"),
        ("device.proto", "rpc Allocate(", "rpc Assign(", "Assign"),
        ("health.proto", "SERVICE_UNKNOWN = 3", "SERVICE_UNKNOWN = 4", "SERVICE_UNKNOWN"),
    ] {
        let folder = tempfile::tempdir().unwrap();
        let text = fs::read_to_string(contracts().join(file)).unwrap();
        fs::write(folder.path().join(file), text.replace(right, wrong)).unwrap();
        let ours = facts(&compile(folder.path()));
        let found: Vec<_> = ours.difference(&theirs).collect();
        assert!(matches!(found[..], [only] if only.contains(culprit)), "{wrong}: {found:?}");
    }
}
