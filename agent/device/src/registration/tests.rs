use std::fs;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use holdfast_host::grpc::listen;
use holdfast_proto::csi::node_server::{Node, NodeServer};
use holdfast_proto::csi::node_service_capability::{Rpc, Type, rpc};
use holdfast_proto::csi::*;
use holdfast_proto::registration::registration_server::{Registration, RegistrationServer};
use holdfast_proto::registration::{InfoRequest, PluginInfo, RegistrationStatus, RegistrationStatusResponse};
use tempfile::TempDir;
use tonic::transport::Server;
use tonic::{Request, Response, Status};

use super::*;
use crate::double::{Double, until};

type Answer<T> = Result<Response<T>, Status>;

/// Fails a call until its count of failures is used up.
fn stumble(failures: &AtomicUsize) -> Result<(), Status> {
    match failures.fetch_update(Ordering::Relaxed, Ordering::Relaxed, |left| left.checked_sub(1)) {
        Ok(_) => Err(Status::internal("not yet")),
        Err(_) => Ok(()),
    }
}

#[derive(Default)]
struct Registrar {
    info: PluginInfo,
    deaf: AtomicUsize,
    /// Each call: "?" for GetInfo, then "yes" or the error that it was told.
    calls: Mutex<Vec<String>>,
}

impl Registrar {
    fn calls(&self) -> Vec<String> {
        self.calls.lock().unwrap().clone()
    }
}

#[tonic::async_trait]
impl Registration for Registrar {
    async fn get_info(&self, _: Request<InfoRequest>) -> Answer<PluginInfo> {
        self.calls.lock().unwrap().push("?".into());
        Ok(Response::new(self.info.clone()))
    }

    async fn notify_registration_status(
        &self,
        told: Request<RegistrationStatus>,
    ) -> Answer<RegistrationStatusResponse> {
        stumble(&self.deaf)?;
        let told = told.into_inner();
        self.calls.lock().unwrap().push(if told.plugin_registered { "yes".into() } else { told.error });
        Ok(Response::new(RegistrationStatusResponse {}))
    }
}

struct Driver {
    node_id: String,
    failures: AtomicUsize,
}

macro_rules! driver_without {
    ($($call:ident($request:ty) -> $response:ty),+) => {
        #[tonic::async_trait]
        impl Node for Driver {
            async fn node_get_info(&self, _: Request<NodeGetInfoRequest>) -> Answer<NodeGetInfoResponse> {
                stumble(&self.failures)?;
                let accessible_topology = Some(Topology { segments: [("zone".into(), "north".into())].into() });
                let node_id = self.node_id.clone();
                Ok(Response::new(NodeGetInfoResponse { node_id, max_volumes_per_node: 7, accessible_topology }))
            }

            async fn node_get_capabilities(
                &self,
                _: Request<NodeGetCapabilitiesRequest>,
            ) -> Answer<NodeGetCapabilitiesResponse> {
                let offered = [rpc::Type::StageUnstageVolume as i32, rpc::Type::VolumeMountGroup as i32, 999];
                let offered = offered.map(|r#type| NodeServiceCapability { r#type: Some(Type::Rpc(Rpc { r#type })) });
                Ok(Response::new(NodeGetCapabilitiesResponse { capabilities: offered.into() }))
            }

            $(async fn $call(&self, _: Request<$request>) -> Answer<$response> {
                Err(Status::unimplemented(stringify!($call)))
            })+
        }
    };
}

driver_without!(
    node_stage_volume(NodeStageVolumeRequest) -> NodeStageVolumeResponse,
    node_unstage_volume(NodeUnstageVolumeRequest) -> NodeUnstageVolumeResponse,
    node_publish_volume(NodePublishVolumeRequest) -> NodePublishVolumeResponse,
    node_unpublish_volume(NodeUnpublishVolumeRequest) -> NodeUnpublishVolumeResponse,
    node_get_volume_stats(NodeGetVolumeStatsRequest) -> NodeGetVolumeStatsResponse,
    node_expand_volume(NodeExpandVolumeRequest) -> NodeExpandVolumeResponse
);

struct Host(TempDir);

impl Host {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    async fn start(&self) -> (CsiDrivers, Devices) {
        let devices = Devices::start_in_boot(self.0.path(), "boot".into()).await.unwrap();
        (start(self.0.path(), devices.clone()).0, devices)
    }

    fn socket(&self, name: &str) -> PathBuf {
        let path = self.0.path().join("plugins_registry").join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        path
    }

    fn announce(&self, socket: &str, [kind, name, endpoint, version]: [&str; 4]) -> Arc<Registrar> {
        let endpoint = self.0.path().join(endpoint).display().to_string();
        let info =
            PluginInfo { r#type: kind.into(), name: name.into(), endpoint, supported_versions: vec![version.into()] };
        let registrar = Arc::new(Registrar { info, ..Default::default() });
        let service = RegistrationServer::from_arc(registrar.clone());
        tokio::spawn(Server::builder().serve_with_incoming(service, listen(&self.socket(socket))));
        registrar
    }

    fn driver(&self, node_id: &str, failures: usize) {
        let service = NodeServer::new(Driver { node_id: node_id.into(), failures: failures.into() });
        tokio::spawn(Server::builder().serve_with_incoming(service, listen(&self.0.path().join(node_id))));
    }

    fn csi(&self, socket: &str, name: &str, node_id: &str) -> Arc<Registrar> {
        self.driver(node_id, 0);
        self.announce(socket, ["CSIPlugin", name, node_id, "1.0.0"])
    }
}

/// Waits until the registered drivers' node ids are just these.
async fn lists(drivers: &CsiDrivers, ids: &[&str]) {
    until(&format!("drivers {ids:?}"), || drivers.borrow().values().map(|one| &one.node_id).eq(ids)).await;
}

#[tokio::test]
async fn a_driver_from_before_the_start_is_registered_and_goes_with_its_socket_uncalled() {
    let host = Host::new();
    let registrar = host.csi("disk.sock", "disk.example", "one");
    let (drivers, _) = host.start().await;
    until("the confirmation", || registrar.calls() == ["?", "yes"]).await;
    let driver = drivers.borrow()["disk.example"].clone();
    assert_eq!((&*driver.node_id, driver.max_volumes, &*driver.topology["zone"]), ("one", 7, "north"));
    assert!(driver.stages && driver.mount_group && !driver.volume_stats && !driver.single_node_multi_writer);
    fs::remove_file(host.socket("disk.sock")).unwrap();
    lists(&drivers, &[]).await;
    assert_eq!(registrar.calls(), ["?", "yes"]);
}

#[tokio::test]
async fn sockets_are_found_in_nested_folders_and_in_a_registry_made_again() {
    let host = Host::new();
    let (drivers, _) = host.start().await;
    for id in ["one", "two"] {
        let hidden = host.csi(".hidden.sock", "hidden.example", "hidden");
        fs::write(host.socket("notes.txt"), "").unwrap();
        host.csi("a/b/disk.sock", "disk.example", id);
        lists(&drivers, &[id]).await;
        fs::remove_dir_all(host.0.path().join("plugins_registry")).unwrap();
        lists(&drivers, &[]).await;
        assert_eq!(hidden.calls(), [""; 0]);
    }
}

#[tokio::test]
async fn a_socket_bound_again_is_a_new_plugin() {
    let host = Host::new();
    drop(std::os::unix::net::UnixListener::bind(host.socket("disk.sock")).unwrap());
    let (drivers, _) = host.start().await;
    for id in ["one", "two", "three"] {
        let registrar = host.csi("disk.sock", "disk.example", id);
        lists(&drivers, &[id]).await;
        until("the confirmation", || registrar.calls().ends_with(&["yes".into()])).await;
    }
}

#[tokio::test]
async fn a_silent_socket_delays_no_other_and_a_late_listener_is_registered() {
    let host = Host::new();
    let _silent = std::os::unix::net::UnixListener::bind(host.socket("a.sock")).unwrap();
    let late = tokio::net::UnixSocket::new_stream().unwrap();
    late.bind(host.socket("b.sock")).unwrap();
    host.csi("c.sock", "prompt.example", "prompt");
    let (drivers, _) = host.start().await;
    lists(&drivers, &["prompt"]).await;

    // Listening raises no event in the folder, so only a retry can find it.
    let info = host.csi(".spare.sock", "late.example", "late").info.clone();
    let incoming = futures_util::stream::unfold(late.listen(8).unwrap(), |listener| async {
        Some((listener.accept().await.map(|(stream, _)| stream), listener))
    });
    let service = RegistrationServer::new(Registrar { info, ..Default::default() });
    tokio::spawn(Server::builder().serve_with_incoming(service, incoming));
    lists(&drivers, &["late", "prompt"]).await;
}

#[tokio::test]
async fn a_driver_that_fails_at_first_is_told_and_tried_again() {
    let host = Host::new();
    host.driver("one", 1);
    let registrar = host.announce("disk.sock", ["CSIPlugin", "disk.example", "one", "1.0.0"]);
    let (drivers, _) = host.start().await;
    until("both verdicts", || registrar.calls() == ["?", "NodeGetInfo failed: not yet", "?", "yes"]).await;
    lists(&drivers, &["one"]).await;
}

#[tokio::test]
async fn a_confirmation_is_repeated_without_registering_again() {
    let host = Host::new();
    let registrar = host.csi("disk.sock", "disk.example", "one");
    registrar.deaf.store(2, Ordering::Relaxed);
    let (drivers, _) = host.start().await;
    until("the confirmation", || registrar.calls() == ["?", "yes"]).await;
    lists(&drivers, &["one"]).await;
}

#[tokio::test]
async fn an_unacceptable_plugin_is_told_why() {
    let host = Host::new();
    let (drivers, _) = host.start().await;
    host.driver("one", 0);
    for (info, cause) in [
        (["CSIPlugin", "disk.example", "one", "0.3.0"], "needs 1.x"),
        (["NetworkPlugin", "net.example", "one", "v1"], "of type \"NetworkPlugin\""),
    ] {
        let registrar = host.announce(info[1], info);
        until(cause, || registrar.calls().last().is_some_and(|told| told.contains(cause))).await;
    }
    assert!(drivers.borrow().is_empty());
}

#[tokio::test]
async fn of_two_sockets_for_one_driver_the_newer_stands_and_either_may_go() {
    let host = Host::new();
    let (drivers, _) = host.start().await;
    for (socket, id) in [("c.sock", "one"), ("b.sock", "two"), ("a.sock", "three")] {
        host.csi(socket, "disk.example", id);
        lists(&drivers, &[id]).await;
    }
    let mut changes = drivers.clone();
    changes.mark_unchanged();
    fs::remove_file(host.socket("c.sock")).unwrap();
    until("the removal", || changes.has_changed().unwrap()).await;
    lists(&drivers, &["three"]).await;
    fs::remove_file(host.socket("a.sock")).unwrap();
    lists(&drivers, &["two"]).await;
}

#[tokio::test]
async fn a_device_plugin_counts_while_its_socket_is_there_and_is_followed_again_after_a_break() {
    let host = Host::new();
    let (_drivers, devices) = host.start().await;
    let capacity = devices.capacity();
    let counts =
        async |expected| until("the capacity", || capacity.borrow().get("a.example/gpu") == Some(&expected)).await;
    let plugin = Double::serve(&host.0.path().join("gpu"), "abC");
    host.announce("gpu.sock", ["DevicePlugin", "a.example/gpu", "gpu", "v1beta1"]);
    counts((3, 2)).await;
    plugin.list.send_replace(None);
    counts((3, 0)).await;
    plugin.list.send_replace(Some("abc"));
    counts((3, 3)).await;
    fs::remove_file(host.socket("gpu.sock")).unwrap();
    counts((3, 0)).await;
    until("the stream's end", || plugin.list.receiver_count() == 0).await;
}
