//! Compiles the contracts with protox, so that building needs no protoc.

use std::error::Error;
use std::path::Path;

/// Messages that can hold a secret; `src/redact.rs` prints them.
const SECRET: [&str; 7] = [
    ".csi.v1.ControllerPublishVolumeRequest",
    ".csi.v1.NodeStageVolumeRequest",
    ".csi.v1.NodePublishVolumeRequest",
    ".csi.v1.NodeExpandVolumeRequest",
    ".csi.v1.VolumeCapability.MountVolume",
    ".runtime.v1.AuthConfig",
    ".runtime.v1.KeyValue",
];

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=contracts");
    generate(
        &["cri/services.proto", "containerd/events.proto", "containerd/leases.proto", "containerd/task.proto"],
        false,
    )?;
    generate(
        &[
            "csi.proto",
            "csi_controller.proto",
            "registration.proto",
            "device.proto",
            "dra.proto",
            "dra_health.proto",
            "pod_resources.proto",
            "pods.proto",
            "health.proto",
        ],
        true,
    )
}

fn generate(files: &[&str], with_server: bool) -> Result<(), Box<dyn Error>> {
    tonic_prost_build::configure()
        .build_server(with_server)
        .build_transport(false)
        .btree_map(".")
        .skip_debug(SECRET)
        .compile_fds(protox::compile(files, [Path::new("contracts")])?)?;
    Ok(())
}
