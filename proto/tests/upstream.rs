//! Holds our contracts against their owners' own, which `hack/tools/protos` pins. Needs `go`.
#![cfg(test)]

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use holdfast_proto::pod::Schema;
use prost::Message;
use protox::file::{ChainFileResolver, File, FileResolver, GoogleFileResolver};
use protox::prost_reflect::{DescriptorPool, DynamicMessage, Kind};
use serde_json::json;

const UPSTREAM: [&str; 12] = [
    "k8s.io/api/core/v1/generated.proto",
    "k8s.io/cri-api/pkg/apis/runtime/v1/api.proto",
    "k8s.io/kubelet/pkg/apis/pluginregistration/v1/api.proto",
    "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1/api.proto",
    "k8s.io/kubelet/pkg/apis/dra/v1/api.proto",
    "k8s.io/kubelet/pkg/apis/dra-health/v1/api.proto",
    "k8s.io/kubelet/pkg/apis/pods/v1alpha1/api.proto",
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

const POD: &str = "k8s.io.api.core.v1.Pod";

#[test]
fn the_table_of_a_pods_fields_is_upstreams_whole() {
    let mut ours = Schema::read().0;
    let mut left = vec![upstream().get_message_by_name(POD).unwrap()];
    let mut seen = BTreeSet::from(["FieldsV1", "IntOrString", "Quantity", "Time"].map(String::from));
    while let Some(message) = left.pop() {
        if !seen.insert(message.name().into()) {
            continue;
        }
        let fields = ours.remove(message.name()).unwrap();
        assert_eq!(fields.len(), message.fields().len(), "{}", message.name());
        for field in fields {
            let theirs = message.get_field(field.number).unwrap();
            let entry = theirs.kind().as_message().filter(|_| theirs.is_map()).map(|it| it.map_entry_value_field());
            let inner = entry.as_ref().unwrap_or(&theirs).kind().as_message().cloned();
            let kind = inner.as_ref().map_or("", |it| it.name());
            assert_eq!(field.kind, if theirs.is_map() { format!("{{{kind}}}") } else { kind.into() });
            assert!(["-", theirs.name()].contains(&field.name), "{}", theirs.full_name());
            left.extend(inner);
        }
    }
    assert!(ours.is_empty());
}

#[test]
fn upstreams_descriptor_reads_a_pod_as_it_was_meant() {
    let container = json!({
        "resources": {"limits": {"cpu": 2, "memory": "1Gi"}},
        "livenessProbe": {"httpGet": {"port": "web"}},
        "readinessProbe": {"tcpSocket": {"port": 80}},
        "args": ["a", ""],
        "novel": true,
    });
    let metadata =
        json!({"labels": {"a": "b"}, "creationTimestamp": "1970-01-01T00:01:00Z", "deletionTimestamp": null});
    let pod = json!({"metadata": metadata, "spec": {"containers": [container], "priority": -1, "hostPID": false}});
    let bytes = Schema::read().encode(&pod);
    let read = DynamicMessage::decode(upstream().get_message_by_name(POD).unwrap(), &*bytes).unwrap();
    let expected =
        r#"metadata{creationTimestamp{seconds:60},labels:[{key:"a",value:"b"}]},spec{containers:[{args:["a",""],"#;
    let text = read.to_text_format();
    assert!(text.starts_with(expected), "{text}");
    for part in [
        r#"{key:"cpu",value{string:"2"}}"#,
        r#"{key:"memory",value{string:"1Gi"}}"#,
        r#"livenessProbe{handler{httpGet{port{type:1,strVal:"web"}}}}"#,
        "readinessProbe{handler{tcpSocket{port{type:0,intVal:80}}}}",
        "hostPID:false,priority:-1",
    ] {
        assert!(text.contains(part), "{part} in {text}");
    }
}
