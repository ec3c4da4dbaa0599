//! The time that the runtime needs to start pods with no agent: three calls each, and the CNI chain.

use std::time::{Duration, Instant};

use holdfast_proto::cri;
use holdfast_tests::prelude::*;

/// Starts this many pods at once, and returns the time until the last ran. It removes them again.
pub fn time(node: &Node, prefix: &str, count: usize) -> Duration {
    let began = Instant::now();
    let sandboxes: Vec<String> = std::thread::scope(|scope| {
        let begin = |n| scope.spawn(move || start(node, configs(&format!("{prefix}-{n}"))));
        Vec::from_iter((0..count).map(begin)).into_iter().map(|it| it.join().unwrap()).collect()
    });
    let took = began.elapsed();
    for pod_sandbox_id in sandboxes {
        node.cri(async |runtime| runtime.remove_pod_sandbox(cri::RemovePodSandboxRequest { pod_sandbox_id }).await)
            .unwrap();
    }
    took
}

/// With no more than it takes to run.
fn configs(name: &str) -> (cri::PodSandboxConfig, cri::ContainerConfig) {
    let namespace_options =
        Some(cri::NamespaceOption { pid: cri::NamespaceMode::Container.into(), ..Default::default() });
    let security_context =
        cri::LinuxSandboxSecurityContext { namespace_options: namespace_options.clone(), ..Default::default() };
    let sandbox = cri::PodSandboxConfig {
        metadata: Some(cri::PodSandboxMetadata {
            name: name.into(),
            uid: name.into(),
            namespace: "floor".into(),
            attempt: 0,
        }),
        linux: Some(cri::LinuxPodSandboxConfig {
            cgroup_parent: "/floor".into(),
            security_context: Some(security_context),
            ..Default::default()
        }),
        ..Default::default()
    };
    let security_context = Some(cri::LinuxContainerSecurityContext { namespace_options, ..Default::default() });
    let container = cri::ContainerConfig {
        metadata: Some(cri::ContainerMetadata { name: "main".into(), attempt: 0 }),
        image: Some(cri::ImageSpec { image: BUSYBOX.into(), ..Default::default() }),
        command: vec!["sh".into(), "-c".into(), crate::pods::script()],
        linux: Some(cri::LinuxContainerConfig { security_context, ..Default::default() }),
        ..Default::default()
    };
    (sandbox, container)
}

/// Returns the sandbox's ID.
fn start(node: &Node, (sandbox, container): (cri::PodSandboxConfig, cri::ContainerConfig)) -> String {
    let started = node.cri(async |runtime| {
        let config = Some(sandbox);
        let request = cri::RunPodSandboxRequest { config: config.clone(), ..Default::default() };
        let pod_sandbox_id = runtime.run_pod_sandbox(request).await?.into_inner().pod_sandbox_id;
        let request = cri::CreateContainerRequest {
            pod_sandbox_id: pod_sandbox_id.clone(),
            config: Some(container),
            sandbox_config: config,
        };
        let container_id = runtime.create_container(request).await?.into_inner().container_id;
        runtime.start_container(cri::StartContainerRequest { container_id }).await?;
        Ok(pod_sandbox_id.into())
    });
    started.unwrap()
}
