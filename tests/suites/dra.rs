//! Dynamic resource allocation, with Kubernetes' own test driver.
//!
//! For each request of a claim that it prepares, the driver writes a CDI file that sets `claim_CLAIM_REQUEST`. It
//! removes the file when it unprepares the claim.

use std::sync::Arc;

use holdfast_proto::pod_resources::pod_resources_lister_client::PodResourcesListerClient;
use holdfast_proto::pod_resources::{CdiDevice, ClaimResource, DynamicResource, ListPodResourcesRequest};
use holdfast_tests::node::Process;
use holdfast_tests::parts::tool;
use holdfast_tests::prelude::*;
use holdfast_tests::{block_on, dial};
use nix::sys::signal::Signal;

suite!(
    a_container_gets_only_the_claims_and_requests_that_it_lists,
    a_claim_from_a_template_is_prepared_until_its_pod_ends,
    a_shared_claim_is_unprepared_after_its_last_pod,
    an_extended_resource_is_met_by_the_claim_that_the_scheduler_makes,
    a_pod_waits_for_a_driver_that_comes_late,
    the_pod_resources_socket_lists_a_claim,
    the_slices_of_a_driver_that_is_gone_are_wiped,
    claims_stay_prepared_through_a_restart_unless_their_pod_went_meanwhile;
    holdfast_only:
    a_claim_survives_an_offline_power_cut,
);

const REGISTRY: &str = "/var/lib/kubelet/plugins_registry";
/// On the disk, where the driver's default is not.
const CDI: &str = "/etc/cdi";
const GRANTS: &str = "echo granted $(env | grep ^claim_ | cut -d= -f1 | sort)";

/// Its name is also that of its DeviceClass.
struct Driver {
    name: String,
    node: Arc<Node>,
    process: Option<Process>,
}

impl Driver {
    fn on(t: &Scope, node: &Arc<Node>) -> Self {
        Self::announced_in(t, node, REGISTRY)
    }

    /// Starts it with its registration socket in this folder, and waits for its ResourceSlice.
    fn announced_in(t: &Scope, node: &Arc<Node>, registry: &str) -> Self {
        let mut driver = Self { name: format!("{}.example", t.namespace()), node: node.clone(), process: None };
        let selector = json!({"cel": {"expression": format!("device.driver == {:?}", driver.name)}});
        t.api().create(&object("DeviceClass", &driver.name, json!({"selectors": [selector]})));
        driver.start(t, registry);
        until("the driver's slice", || driver.slices(t) == 1);
        driver
    }

    fn start(&mut self, t: &Scope, registry: &str) {
        self.node.sh(&format!("mkdir -p {registry} /var/lib/kubelet/plugins/{}", self.name));
        let arguments = [
            &tool("bin/test-driver").display().to_string(),
            "kubelet-plugin",
            &format!("--drivername={}", self.name),
            &format!("--node-name={}", self.node.name),
            &format!("--kubeconfig={}", t.cluster().admin.display()),
            &format!("--plugin-registration-path={registry}"),
            &format!("--cdi-dir={CDI}"),
            // From this level it logs each call.
            "-v=6",
        ];
        self.process = Some(self.node.spawn(&self.name, &arguments));
    }

    /// Lets it remove its sockets.
    fn stop(&mut self) {
        if let Some(mut process) = self.process.take() {
            process.stop(Signal::SIGTERM);
        }
    }

    fn slices(&self, t: &Scope) -> usize {
        let query = format!("fieldSelector=spec.driver%3D{}", self.name);
        items(&t.api().get(&format!("/apis/resource.k8s.io/v1/resourceslices?{query}"))["items"]).len()
    }

    fn has_prepared(&self, claim: &Value) -> bool {
        self.node.sh(&format!("ls {CDI}")).contains(uid(claim))
    }

    fn has_logged(&self, words: &[&str]) -> bool {
        let log = std::fs::read_to_string(self.node.log_path(&self.name)).unwrap();
        log.lines().any(|line| words.iter().all(|word| line.contains(word)))
    }

    fn was_told_to_unprepare(&self, claim: &Value) -> bool {
        self.has_logged(&["/NodeUnprepareResources", uid(claim)])
    }

    /// The spec of a claim with one device for each request.
    fn asking(&self, requests: &[&str]) -> Value {
        let request = |name| json!({"name": name, "exactly": {"deviceClassName": self.name}});
        json!({"devices": {"requests": requests.iter().map(request).collect::<Vec<_>>()}})
    }

    /// Creates a claim whose one request is `lens`.
    fn claim(&self, t: &Scope, name: &str) -> Value {
        t.create(object("ResourceClaim", name, self.asking(&["lens"])))
    }

    /// A pod for the scheduler to put on the driver's node, whose container `main` has this claim.
    fn user(&self, name: &str, claim: &str) -> Value {
        let spec = json!({
            "nodeSelector": {"kubernetes.io/hostname": self.node.name},
            "resourceClaims": [{"name": "own", "resourceClaimName": claim}],
        });
        pod(name, IDLE, json!({"resources": {"claims": [{"name": "own"}]}}), spec)
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        self.stop();
    }
}

fn object(kind: &str, name: &str, spec: Value) -> Value {
    json!({"apiVersion": "resource.k8s.io/v1", "kind": kind, "metadata": {"name": name}, "spec": spec})
}

fn uid(object: &Value) -> &str {
    object["metadata"]["uid"].as_str().unwrap()
}

/// The shared node, unless its runtime is too old for CDI.
fn node_with_cdi(t: &Scope) -> Arc<Node> {
    if Runtime::chosen() == Runtime::System { t.boot(t.spec().recent()) } else { t.node() }
}

fn a_container_gets_only_the_claims_and_requests_that_it_lists(t: &Scope) {
    let node = node_with_cdi(t);
    let driver = Driver::on(t, &node);
    let claim = t.create(object("ResourceClaim", "pair", driver.asking(&["left", "right"])));
    let listing =
        |name, claims| container(name, &format!("{GRANTS}; {IDLE}"), json!({"resources": {"claims": claims}}));
    let containers = json!([
        listing("main", json!([{"name": "own"}])),
        listing("half", json!([{"name": "own", "request": "right"}])),
        listing("none", json!([])),
    ]);
    let first = container("first", GRANTS, json!({"resources": {"claims": [{"name": "own", "request": "left"}]}}));
    let spec = json!({"initContainers": [first], "containers": containers});
    let pod = t.await_ready(&t.create(merge(driver.user("camera", "pair"), json!({"spec": spec}))));
    for (name, expected) in [
        ("first", "granted claim_pair_left"),
        ("main", "granted claim_pair_left claim_pair_right"),
        ("half", "granted claim_pair_right"),
        ("none", "granted"),
    ] {
        assert_eq!(find("a line", || node.output(&pod, name, 0).pop()), expected, "in {name}");
    }
    let shown = |status: &Value| {
        let entry = |it: &Value| format!("{} {}", text(&it["name"]), items(&it["resources"]).len());
        String::from_iter(items(&status["allocatedResourcesStatus"]).iter().map(entry))
    };
    let mut shown = Vec::from_iter(items(&t.current(&pod)["status"]["containerStatuses"]).iter().map(shown));
    shown.sort();
    assert_eq!(shown, ["", "claim:own 2", "claim:own/right 1"]);
    assert!(driver.has_logged(&[".DRAResourceHealth/NodeWatchResources"]));
    assert!(driver.has_prepared(&claim));
    t.delete(&pod);
    assert!(!driver.has_prepared(&claim), "the pod went before its claim was unprepared");
}

fn a_claim_from_a_template_is_prepared_until_its_pod_ends(t: &Scope) {
    let node = node_with_cdi(t);
    let driver = Driver::on(t, &node);
    let config = json!([{"opaque": {"driver": driver.name, "parameters": {"focus": "far"}}}]);
    let spec = merge(driver.asking(&["lens"]), json!({"devices": {"config": config}}));
    t.create(object("ResourceClaimTemplate", "optics", json!({"spec": spec})));
    let claims = json!([{"name": "own", "resourceClaimTemplateName": "optics"}]);
    let mut job = merge(driver.user("job", ""), json!({"spec": {"resourceClaims": claims, "restartPolicy": "Never"}}));
    job["spec"]["containers"][0]["command"][2] = "until [ -e /tmp/done ]; do sleep 1; done; sleep 1".into();
    let pod = t.await_ready(&t.create(job));
    let name = text(&pod["status"]["resourceClaimStatuses"][0]["resourceClaimName"]);
    let claim = t.api().get(&format!("/apis/resource.k8s.io/v1/namespaces/{}/resourceclaims/{name}", t.namespace()));
    assert!(driver.has_prepared(&claim));
    assert_eq!(node.exec(&pod, "echo $user_focus; touch /tmp/done"), "far");

    // The control plane gives the devices away once it sees this phase.
    t.await_phase(&pod, "Succeeded");
    assert!(!driver.has_prepared(&claim), "the pod ended before its claim was unprepared");
    t.await_that(&claim, "deleted", Value::is_null);
}

fn a_shared_claim_is_unprepared_after_its_last_pod(t: &Scope) {
    let node = node_with_cdi(t);
    let driver = Driver::on(t, &node);
    let claim = driver.claim(t, "shared");
    let [first, second] = ["first", "second"].map(|name| t.await_ready(&t.create(driver.user(name, "shared"))));
    assert_eq!(node.exec(&first, GRANTS), "granted claim_shared_lens");
    t.delete(&first);
    node.kill(&node.await_running(&second));
    t.await_restart(&second);
    assert_eq!(node.exec(&second, GRANTS), "granted claim_shared_lens");
    assert!(!driver.was_told_to_unprepare(&claim));
    t.delete(&second);
    assert!(driver.was_told_to_unprepare(&claim) && !driver.has_prepared(&claim));
}

fn a_pod_waits_for_a_driver_that_comes_late(t: &Scope) {
    let node = node_with_cdi(t);
    // The scheduler sees its devices, and the agent does not see it.
    let mut driver = Driver::announced_in(t, &node, "/run/unwatched");
    driver.claim(t, "late");
    let pod = t.create(driver.user("camera", "late"));
    t.await_complaint(&pod, &[&driver.name, "not registered"]);
    assert_eq!(node.containers(&pod), []);
    driver.stop();
    driver.start(t, REGISTRY);
    assert_eq!(node.exec(&pod, GRANTS), "granted claim_late_lens");
    t.delete(&pod);
}

fn the_pod_resources_socket_lists_a_claim(t: &Scope) {
    let node = node_with_cdi(t);
    let driver = Driver::on(t, &node);
    let claim = driver.claim(t, "listed");
    let pod = t.await_ready(&t.create(driver.user("camera", "listed")));
    let socket = node.path("/var/lib/kubelet/pod-resources/kubelet.sock");
    let ask = || async { PodResourcesListerClient::new(dial(&socket).await?).list(ListPodResourcesRequest {}).await };
    let all = find("an answer", || block_on(ask()).ok()).into_inner().pod_resources;
    let own = all.iter().find(|it| it.namespace == t.namespace()).unwrap();

    let allocated = &t.current(&claim)["status"]["allocation"]["devices"]["results"][0];
    let device = ClaimResource {
        cdi_devices: vec![CdiDevice { name: format!("{}/test=claim-{}-lens", driver.name, uid(&claim)) }],
        driver_name: driver.name.clone(),
        pool_name: node.name.clone(),
        device_name: text(&allocated["device"]).into(),
    };
    let claim_name = "listed".into();
    let claim_namespace = t.namespace().into();
    let expected = DynamicResource { claim_name, claim_namespace, claim_resources: vec![device] };
    assert_eq!(own.containers[0].dynamic_resources, [expected]);
    t.delete(&pod);
}

fn the_slices_of_a_driver_that_is_gone_are_wiped(t: &Scope) {
    let node = t.node();
    let mut driver = Driver::on(t, &node);
    until("the driver to be registered", || driver.has_logged(&["/NotifyRegistrationStatus"]));
    driver.stop();
    throughout(3, "a driver has time to come back", || driver.slices(t) == 1);
    until("its slice to be wiped", || driver.slices(t) == 0);
}

fn claims_stay_prepared_through_a_restart_unless_their_pod_went_meanwhile(t: &Scope) {
    let node = t.boot(t.spec().recent());
    let driver = Driver::on(t, &node);
    let [kept, dropped, forced] = ["kept", "dropped", "forced"].map(|name| driver.claim(t, name));
    let pods = ["kept", "dropped", "forced"].map(|name| t.create(driver.user(name, name)));
    let [keeper, leaver, evictee] = pods.map(|pod| t.await_ready(&pod));
    let container = node.await_running(&keeper);

    node.kill_agent();
    t.api().delete(&path_of(&leaver));
    // The agent finds no trace of this one in the API.
    t.api().delete(&format!("{}?gracePeriodSeconds=0", path_of(&evictee)));
    node.start_agent();
    // The kubelet looks for the claims of unknown pods once a minute.
    find_within(2 * holdfast_tests::shell::PATIENCE, "two claims to be unprepared", || {
        (!driver.has_prepared(&dropped) && !driver.has_prepared(&forced)).then_some(())
    });
    assert_eq!(node.running(&keeper).as_ref(), Some(&container));

    node.kill(&container);
    t.await_restart(&keeper);
    assert_eq!(node.exec(&keeper, GRANTS), "granted claim_kept_lens");
    assert!(!driver.was_told_to_unprepare(&kept));
    t.delete(&keeper);
    assert!(!driver.has_prepared(&kept));
}

fn a_claim_survives_an_offline_power_cut(t: &Scope) {
    let node = t.boot(t.spec().recent());
    let mut driver = Driver::on(t, &node);
    let claim = driver.claim(t, "lasting");
    let pod = t.await_ready(&t.create(driver.user("camera", "lasting")));
    // The driver does not sync its files. Nor can it write them again offline, as it reads each claim from the API.
    node.sh(&format!("sync {CDI}/* {CDI}"));

    node.set_uplink(false);
    node.cut_power_and(|| driver.process = None);
    node.power_on();
    node.start_runtime();
    node.start_agent();
    driver.start(t, REGISTRY);
    assert_eq!(node.exec(&pod, GRANTS), "granted claim_lasting_lens");

    let container = node.await_running(&pod);
    node.set_uplink(true);
    t.await_restart(&pod);
    assert_eq!(node.running(&pod), Some(container));
    assert!(!driver.was_told_to_unprepare(&claim));
    t.delete(&pod);
    assert!(driver.was_told_to_unprepare(&claim));
}

fn an_extended_resource_is_met_by_the_claim_that_the_scheduler_makes(t: &Scope) {
    let node = node_with_cdi(t);
    let driver = Driver::on(t, &node);
    let resource = format!("{}/lens", driver.name);
    let class = format!("/apis/resource.k8s.io/v1/deviceclasses/{}", driver.name);
    t.api().patch(&class, &json!({"spec": {"extendedResourceName": resource}}));
    let script = format!("env | grep -c ^claim_; {IDLE}");
    let containers = json!([
        container("main", &script, json!({"resources": {"limits": {&resource: 1}}})),
        container("none", &script, json!({}))
    ]);
    let spec = json!({"containers": containers, "resourceClaims": null});
    let pod = t.await_ready(&t.create(merge(driver.user("camera", ""), json!({"spec": spec}))));
    assert_eq!(["main", "none"].map(|name| find("a line", || node.output(&pod, name, 0).pop())), ["1", "0"]);
    let name = text(&pod["status"]["extendedResourceClaimStatus"]["resourceClaimName"]);
    let claim = t.api().get(&format!("/apis/resource.k8s.io/v1/namespaces/{}/resourceclaims/{name}", t.namespace()));
    assert!(driver.has_prepared(&claim));
    t.delete(&pod);
    assert!(!driver.has_prepared(&claim));
}
