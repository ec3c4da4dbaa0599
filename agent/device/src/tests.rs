use std::fs;
use std::path::PathBuf;

use holdfast_core::blocker::{Blocker, Shortfall};
use holdfast_core::device::Request;
use holdfast_core::device::checkpoint::Checkpoint;
use holdfast_proto::cri;
use holdfast_proto::device::RegisterRequest;
use holdfast_proto::device::registration_client::RegistrationClient;
use tempfile::TempDir;

use super::double::{Double, Mood, until};
use super::*;

const GPU: &str = "a.example/gpu";
const NIC: &str = "a.example/nic";

struct Node {
    root: TempDir,
    devices: Devices,
}

impl Node {
    async fn new() -> Self {
        let root = tempfile::tempdir().unwrap();
        Self { devices: Devices::start_in_boot(root.path(), "first".into()).await.unwrap(), root }
    }

    async fn restart(&mut self, boot: &str) {
        // A real agent's end takes its unfinished writes with it.
        self.devices.ledger.save(|_| {});
        self.devices = Devices::start_in_boot(self.root.path(), boot.into()).await.unwrap();
    }

    fn path(&self, name: &str) -> PathBuf {
        self.root.path().join("device-plugins").join(name)
    }

    async fn register(&self, resource: &str, endpoint: &str, version: &str) -> Result<(), String> {
        let resource_name = resource.into();
        let endpoint = endpoint.into();
        let version = version.into();
        let mut client = RegistrationClient::new(holdfast_host::grpc::channel(&self.path("kubelet.sock")));
        let answer = client.register(RegisterRequest { resource_name, endpoint, version, options: None }).await;
        answer.map(drop).map_err(|status| status.message().into())
    }

    /// Starts a plugin whose devices are all healthy, and waits until its list stands and is on disk.
    async fn plugin(&self, resource: &str, list: &'static str) -> Arc<Double> {
        let double = Double::serve(&self.path(list), list);
        self.register(resource, list, "v1beta1").await.unwrap();
        self.counts(resource, (list.len(), list.len())).await;
        until("a record", || {
            self.record().is_some_and(|r| r.resources.get(resource).is_some_and(|ids| ids.concat() == list))
        })
        .await;
        double
    }

    fn record(&self) -> Option<Checkpoint> {
        Checkpoint::decode(&fs::read(self.path(ledger::FILE)).ok()?).ok()
    }

    async fn counts(&self, resource: &str, expected: (usize, usize)) {
        until("the capacity", || self.devices.capacity().borrow().get(resource) == Some(&expected)).await;
    }

    /// The ids that the pod's one container gets.
    async fn run(&self, pod: &str, resource: &str, count: usize) -> Result<String, Blocker> {
        self.devices.allocate(pod, &[wants(resource, count)]).await?;
        Ok(self.devices.grant(pod, "app").await?.envs["IDS"].clone())
    }
}

fn wants(resource: &str, count: usize) -> Request {
    Request { container: "app".into(), transient: false, resource: resource.into(), count }
}

#[tokio::test]
async fn a_container_gets_the_preferred_devices_and_all_that_the_plugin_answered() {
    let node = Node::new().await;
    let plugin = node.plugin(GPU, "abc").await;
    assert_eq!(node.run("p", GPU, 2).await.unwrap(), "bc");
    node.devices.allocate("p", &[wants(GPU, 2)]).await.unwrap();
    let expected = Grant {
        envs: [("IDS".into(), "bc".into())].into(),
        mounts: vec![cri::Mount {
            container_path: "/lib".into(),
            host_path: "/opt/bc".into(),
            readonly: true,
            ..Default::default()
        }],
        devices: vec![cri::Device {
            container_path: "/dev/bc".into(),
            host_path: "/dev/null".into(),
            permissions: "rw".into(),
        }],
        annotations: [("list".into(), "abc".into())].into(),
        cdi: vec!["a.example/kind=all".into()],
    };
    assert_eq!(node.devices.grant("p", "app").await, Ok(expected));
    assert_eq!(plugin.calls(), ["Allocate bc", "PreStart bc", "PreStart bc"]);
    assert_eq!(node.devices.grant("p", "other").await, Ok(Grant::default()));
}

#[tokio::test]
async fn of_two_answers_that_conflict_the_first_resource_by_name_stands() {
    let node = Node::new().await;
    let _plugins = (node.plugin(GPU, "a").await, node.plugin(NIC, "x").await);
    node.devices.allocate("p", &[wants(NIC, 1), wants(GPU, 1)]).await.unwrap();
    let grant = node.devices.grant("p", "app").await.unwrap();
    assert_eq!((&*grant.envs["IDS"], &*grant.mounts[0].host_path), ("a", "/opt/a"));
    assert_eq!((grant.mounts.len(), grant.devices.len(), grant.cdi.len()), (1, 2, 1));
}

#[tokio::test]
async fn a_waiting_pod_is_woken_by_health_and_by_a_release() {
    let node = Node::new().await;
    let plugin = node.plugin(GPU, "ab").await;
    plugin.list.send_replace(Some("aB"));
    node.counts(GPU, (2, 1)).await;
    assert_eq!(node.run("p", GPU, 1).await.unwrap(), "a");
    let mut changes = node.devices.changes();
    assert!(node.run("q", GPU, 2).await.unwrap_err().to_string().contains("healthy and free: 0"));
    assert!(!changes.has_changed().unwrap());
    plugin.list.send_replace(Some("ab"));
    until("a change", || changes.has_changed().unwrap()).await;
    changes.mark_unchanged();
    node.devices.release("p").await;
    assert!(changes.has_changed().unwrap() && node.record().unwrap().assignments.is_empty());
    assert_eq!(node.run("q", GPU, 2).await.unwrap(), "ab");
}

#[tokio::test]
async fn pods_that_ask_at_once_get_different_devices() {
    let node = Node::new().await;
    let _plugin = node.plugin(GPU, "abcdef").await;
    let runs = ["1", "2", "3", "4", "5", "6", "7"].map(|pod| node.run(pod, GPU, 1));
    let mut ids: Vec<_> = futures_util::future::join_all(runs).await.into_iter().flatten().collect();
    ids.sort();
    assert_eq!((ids.concat(), node.record().unwrap().assignments.len()), ("abcdef".into(), 6));
}

#[tokio::test]
async fn a_failed_call_or_write_leaves_the_pod_with_nothing() {
    let node = Node::new().await;
    let _gpu = node.plugin(GPU, "a").await;
    let nic = node.plugin(NIC, "x").await;
    let both = [wants(GPU, 1), wants(NIC, 1)];
    nic.mood.send_replace(Mood::Failing);
    let error = node.devices.allocate("p", &both).await.unwrap_err();
    assert_eq!(
        error.to_string(),
        "waiting for the device plugin of a.example/nic: Allocate failed: the device is jammed"
    );
    nic.mood.send_replace(Mood::Willing);
    let obstacle = node.path(&format!(".{}.draft", ledger::FILE));
    fs::create_dir(&obstacle).unwrap();
    assert!(node.devices.allocate("p", &both).await.unwrap_err().to_string().starts_with("cannot record"));
    fs::remove_dir(obstacle).unwrap();
    node.devices.allocate("q", &both).await.unwrap();
    assert_eq!(node.devices.holders(), ["q"]);
}

#[tokio::test]
async fn a_hung_plugin_holds_up_only_its_own_pods_and_a_cancelled_call_frees_what_it_reserved() {
    let node = Node::new().await;
    let gpu = node.plugin(GPU, "a").await;
    let _nic = node.plugin(NIC, "xy").await;
    gpu.mood.send_replace(Mood::Hung);
    let devices = node.devices.clone();
    let stuck = tokio::spawn(async move { devices.allocate("p", &[wants(NIC, 1), wants(GPU, 1)]).await });
    until("the call", || gpu.calls() == ["Allocate a"]).await;
    assert_eq!(node.run("q", NIC, 1).await.unwrap(), "x");
    stuck.abort();
    assert!(stuck.await.unwrap_err().is_cancelled());
    assert_eq!(node.run("r", NIC, 1).await.unwrap(), "y");
}

#[tokio::test]
async fn a_pod_released_while_its_plugin_is_asked_ends_with_nothing() {
    let node = Node::new().await;
    let plugin = node.plugin(GPU, "a").await;
    plugin.mood.send_replace(Mood::Hung);
    let (outcome, ()) = tokio::join!(node.run("p", GPU, 1), async {
        until("the call", || !plugin.calls().is_empty()).await;
        node.devices.release("p").await;
        plugin.mood.send_replace(Mood::Willing);
    });
    assert_eq!((outcome, node.devices.holders()), (Err(Blocker::failed("the pod was released meanwhile")), vec![]));
}

#[tokio::test]
async fn after_a_restart_the_record_stands_but_starts_nothing_until_the_plugin_is_back() {
    let mut node = Node::new().await;
    let _before = node.plugin(GPU, "ab").await;
    assert_eq!(node.run("p", GPU, 1).await.unwrap(), "b");
    node.restart("first").await;
    assert!(!node.path("ab").exists(), "the plugin's socket is its sign to register again");
    assert!(node.devices.knows(GPU) && !node.devices.knows(NIC));
    assert_eq!((node.devices.capacity().borrow()[GPU], node.devices.holders()), ((2, 0), vec!["p".into()]));
    assert_eq!(
        node.devices.allocate("p", &[wants(GPU, 1)]).await,
        Err(Blocker::Device(GPU.into(), Shortfall::PluginAway))
    );
    assert_eq!(node.devices.grant("p", "app").await, Err(Blocker::Device(GPU.into(), Shortfall::PluginAway)));
    let plugin = node.plugin(GPU, "ab").await;
    assert_eq!(node.run("q", GPU, 1).await.unwrap(), "a");
    assert_eq!(node.run("p", GPU, 1).await.unwrap(), "b");
    assert_eq!(plugin.calls(), ["Allocate a", "PreStart a", "PreStart b"]);
}

#[tokio::test]
async fn after_a_reboot_the_same_devices_are_allocated_once_more_even_on_a_full_disk() {
    let mut node = Node::new().await;
    let _before = node.plugin(GPU, "ab").await;
    assert_eq!(node.run("p", GPU, 1).await.unwrap(), "b");
    node.restart("second").await;
    let plugin = node.plugin(GPU, "abc").await;
    fs::create_dir(node.path(&format!(".{}.draft", ledger::FILE))).unwrap();
    node.devices.allocate("p", &[wants(GPU, 1)]).await.unwrap();
    assert_eq!(plugin.calls(), ["Allocate b"]);
    assert_eq!(node.devices.grant("p", "app").await.unwrap().annotations["list"], "abc");
    assert_eq!(plugin.calls(), ["Allocate b", "PreStart b"]);
}

#[tokio::test]
async fn the_kubelets_assignment_is_allocated_again_only_for_a_new_container() {
    let mut node = Node::new().await;
    let _before = node.plugin(GPU, "a").await;
    node.run("p", GPU, 1).await.unwrap();
    node.devices.ledger.state().assignments[0].boot = None;
    node.restart("first").await;
    let plugin = node.plugin(GPU, "a").await;
    node.devices.allocate("p", &[wants(GPU, 1)]).await.unwrap();
    assert_eq!(plugin.calls(), [""; 0]);
    node.devices.grant("p", "app").await.unwrap();
    assert_eq!(plugin.calls(), ["Allocate a", "PreStart a"]);
}

#[tokio::test]
async fn a_corrupt_record_is_set_aside() {
    let root = tempfile::tempdir().unwrap();
    let file = root.path().join("device-plugins").join(ledger::FILE);
    fs::create_dir(file.parent().unwrap()).unwrap();
    fs::write(&file, "{\"Data\":").unwrap();
    assert_eq!(Devices::start_in_boot(root.path(), "boot".into()).await.unwrap().holders(), [""; 0]);
    assert_eq!(
        (fs::read_to_string(file.with_extension("corrupt")).unwrap(), file.exists()),
        ("{\"Data\":".into(), false)
    );
}

#[tokio::test]
async fn the_new_list_stands_while_the_old_stream_talks_on_and_closes() {
    let node = Node::new().await;
    let old = node.plugin(GPU, "a").await;
    let new = node.plugin(GPU, "xyz").await;
    let lengths =
        || Vec::from_iter(node.devices.ledger.state().resources[GPU].streams.values().map(|(_, all)| all.len()));
    old.list.send_replace(Some("AB"));
    until("the old stream's last word", || lengths() == [2, 3]).await;
    assert_eq!(node.devices.capacity().borrow()[GPU], (3, 3));
    old.list.send_replace(None);
    until("the old stream's end", || lengths() == [3]).await;
    assert_eq!(node.run("p", GPU, 1).await.unwrap(), "z");
    new.list.send_replace(None);
    node.counts(GPU, (3, 0)).await;
}

#[tokio::test]
async fn a_plugin_may_register_before_it_serves_and_again_at_the_same_socket() {
    let node = Node::new().await;
    let (registered, old) = tokio::join!(node.register(GPU, "socket", "v1beta1"), async {
        tokio::time::sleep(std::time::Duration::from_millis(50)).await;
        Double::serve(&node.path("socket"), "a")
    });
    registered.unwrap();
    node.counts(GPU, (1, 1)).await;
    let _new = Double::serve(&node.path("socket"), "xy");
    node.register(GPU, "socket", "v1beta1").await.unwrap();
    node.counts(GPU, (2, 2)).await;
    until("the old stream's end", || old.list.receiver_count() == 0).await;
}

#[tokio::test]
async fn a_bad_registration_is_told_why() {
    let node = Node::new().await;
    for (resource, endpoint, version, cause) in [
        ("cpu", "socket", "v1beta1", "not an extended resource"),
        (GPU, "socket", "v1alpha", "needs v1beta1"),
        (GPU, "../socket", "v1beta1", "does not name a socket in"),
    ] {
        let error = node.register(resource, endpoint, version).await.unwrap_err();
        assert!(error.contains(cause) && !node.devices.knows(resource), "{error}");
    }
}

#[tokio::test]
async fn a_resource_loses_its_capacity_when_its_plugin_has_been_away_for_long() {
    let mut node = Node::new().await;
    let _gone = node.plugin(GPU, "ab").await;
    assert_eq!(node.run("p", GPU, 1).await.unwrap(), "b");
    node.restart("first").await;
    let _present = node.plugin(NIC, "cd").await;
    let after = |wait| {
        node.devices.ledger.expire(tokio::time::Instant::now() + wait);
        [GPU, NIC].map(|resource| node.devices.capacity().borrow()[resource])
    };
    assert_eq!(after(ledger::LONGEST_ABSENCE / 2), [(2, 0), (2, 2)]);
    assert_eq!(after(ledger::LONGEST_ABSENCE), [(0, 0), (2, 2)]);
    assert_eq!(node.devices.holders(), ["p"]);
}
