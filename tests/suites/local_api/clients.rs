//! Real clients through an outage.

use super::*;

suite!(; holdfast_only:
    a_service_works_after_an_offline_power_cut_and_a_clean_offline_reboot,
    informers_work_through_an_outage_and_see_what_the_node_observes,
    flannel_builds_its_network_after_an_offline_power_cut,
);

fn a_service_works_after_an_offline_power_cut_and_a_clean_offline_reboot(t: &Scope) {
    let node = t.prepare(t.spec().config(json!({"clusterDomain": "cluster.local"})));
    node.write(SETTINGS, "localApi: {enabled: true}\ndns: {enabled: true}");
    node.sh("sync -f /var");
    t.grant(&node, "dns");
    node.start_agent();
    t.await_node(&node, "Ready", is_ready);
    let proxy = Addon::KubeProxy.start(t, &node);
    // The control plane must not take the pods out of the Service while the node is away.
    let spec = json!({"selector": {"app": "web"}, "ports": [{"port": 80}], "publishNotReadyAddresses": true});
    t.create(json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": "web"}, "spec": spec}));
    let web = pod("web", &serving("echo open"), json!({}), json!({}));
    t.start(&node, merge(web, json!({"metadata": {"labels": {"app": "web"}}})));
    let client = t.start(&node, idle_pod("client"));
    let await_service = || {
        find_within(addons::PATIENCE, "the Service", || {
            (node.try_exec(&client, "timeout 3 wget -qO- http://web").stdout == "open\n").then_some(())
        });
    };
    await_service();
    // The cache is written when an outage is noticed, however busy other tests keep kube-proxy's lists.
    Inside::of(&node, &client).go_offline();
    settled_files(&node);

    for is_clean in [false, true] {
        if is_clean {
            stop_agent(&node);
            node.sh("for id in $(ctr -n k8s.io task list -q); do ctr -n k8s.io task kill -s KILL $id || :; done");
            node.kill_runtime();
            node.sh("sync -f /var");
        }
        node.cut_power();
        node.power_on();
        assert!(!node.sh("iptables-save").contains("KUBE-SVC"));
        node.start_runtime();
        node.start_agent();
        await_service();
    }

    let runs = node.containers(&proxy).len();
    node.set_uplink(true);
    let spec = json!({"selector": {"app": "web"}, "ports": [{"port": 80}], "publishNotReadyAddresses": true});
    let later = t.create(json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": "later"}, "spec": spec}));
    until("kube-proxy to hear of a new Service", || node.fetch(text(&later["spec"]["clusterIP"])).is_some());
    assert!(node.containers(&proxy).len() <= runs);
}

fn informers_work_through_an_outage_and_see_what_the_node_observes(t: &Scope) {
    let node = boot(t, json!({}));
    account(t, "reader", &["list", "watch"], &["configmaps", "pods"]);
    let labelled = |object| merge(object, json!({"metadata": {"labels": {"seen": "yes"}}}));
    let maps = ["a", "b", "c"].map(|name| t.create(labelled(config_map(name, json!({"n": "1"})))));
    let probe = json!({"exec": {"command": ["test", "!", "-e", "/tmp/unready"]}, "periodSeconds": 1, "failureThreshold": 1, "timeoutSeconds": 20});
    let main =
        json!({"readinessProbe": probe, "resources": {"requests": {"cpu": "10m"}, "limits": {"memory": "64Mi"}}});
    let watched = t.start(&node, labelled(pod("watched", IDLE, main, json!({}))));

    // Each has a selector of its own that means the same, so that none is served another's list.
    let start = |name: &str, resource: &str, accept: &str, extra: &str, streams: bool| {
        let script = format!(
            "KUBE_FEATURE_WatchListClient={streams} /informer -resource {resource} -accept {accept} -labels 'seen,!{name}' {extra} 2>/tmp/log"
        );
        let mount = json!({"volumeMounts": [{"name": "program", "mountPath": "/informer"}]});
        let volumes = json!([{"name": "program", "hostPath": {"path": tool("bin/informer")}}]);
        t.assign(&node, pod(name, &script, mount, json!({"serviceAccountName": "reader", "volumes": volumes})))
    };
    let of_maps = [
        start("json-pages", "configmaps", JSON, "-page 2", false),
        start("proto-pages", "configmaps", PROTOBUF, "-page 2", false),
        start("json-stream", "configmaps", JSON, "", true),
        start("proto-stream", "configmaps", PROTOBUF, "", true),
    ];
    let of_pods = [start("json-pods", "pods", JSON, "", false), start("proto-pods", "pods", PROTOBUF, "", false)];
    let await_lines = |attempt, expected: &[&str]| {
        for pod in &of_maps {
            let lines = find("an informer's lines", || {
                Some(node.output(pod, "main", attempt)).filter(|it| it.len() >= expected.len())
            });
            let sorted = |lines: Vec<&str>| std::collections::BTreeSet::from_iter(lines.into_iter().map(String::from));
            assert_eq!(
                sorted(lines.iter().map(String::as_str).collect()),
                sorted(expected.to_vec()),
                "{}",
                pod["metadata"]["name"]
            );
        }
    };
    let await_status = |attempt, what: &str, is_so: &dyn Fn(&Value) -> bool| {
        of_pods.each_ref().map(|pod| {
            find(what, || {
                let line = node.output(pod, "main", attempt).into_iter().rfind(|it| it != "synced")?;
                let status: Value = serde_json::from_str(line.splitn(3, ' ').nth(2)?).ok()?;
                Some(json!({"status": status})).filter(is_so)
            })
        })
    };
    let first = [r#"add a {"n":"1"}"#, r#"add b {"n":"1"}"#, r#"add c {"n":"1"}"#, "synced"];
    await_lines(0, &first);
    let [online, _] = await_status(0, "a ready pod", &is_ready);
    t.patch(&maps[0], json!({"data": {"n": "2"}}));
    t.delete(&maps[1]);
    await_lines(0, &[&first[..], &[r#"update a {"n":"2"}"#, r#"delete b {"n":"1"}"#]].concat());

    Inside::of(&node, &watched).go_offline();
    t.patch(&maps[2], json!({"data": {"n": "3"}}));
    node.exec(&watched, "touch /tmp/unready");
    await_status(0, "a pod that turned unready offline", &|pod| !is_ready(pod));
    node.exec(&watched, "rm /tmp/unready");
    for again in await_status(0, "a pod that is ready again", &is_ready) {
        assert_eq!(again["status"]["containerStatuses"], online["status"]["containerStatuses"]);
        assert_eq!(items(&again["status"]["conditions"]).len(), items(&online["status"]["conditions"]).len());
    }
    node.kill(&node.await_running(&watched));
    of_maps.iter().chain(&of_pods).for_each(|pod| node.kill(&node.await_running(pod)));
    let offline = [r#"add a {"n":"2"}"#, r#"add c {"n":"1"}"#, "synced"];
    await_lines(1, &offline);
    let has_restarted = |pod: &Value| main_status(pod)["restartCount"] == 1 && is_ready(pod);
    until("both encodings to agree", || {
        let [from_json, from_protobuf] = await_status(1, "a pod that restarted offline", &has_restarted);
        from_json == from_protobuf
    });
    assert_eq!(main_status(&t.current(&watched))["restartCount"], 0);

    node.set_uplink(true);
    await_lines(1, &[&offline[..], &[r#"update c {"n":"3"}"#]].concat());
    t.delete(&watched);
    for pod in &of_pods {
        until("the pod's deletion", || node.output(pod, "main", 1).iter().any(|it| it.starts_with("delete watched")));
    }
}

fn flannel_builds_its_network_after_an_offline_power_cut(t: &Scope) {
    let node = boot(t, json!({}));
    t.patch(&t.node_object(&node), json!({"spec": {"podCIDR": "10.244.1.0/24"}}));
    let said = [
        ("backend-type", "vxlan"),
        ("backend-data", r#"{"VNI":1,"VtepMAC":"02:00:00:00:00:99"}"#),
        ("kube-subnet-manager", "true"),
        ("public-ip", "10.201.0.254"),
    ];
    let annotations = Value::from_iter(said.map(|(key, value)| (format!("flannel.alpha.coreos.com/{key}"), value)));
    let metadata = json!({"name": t.namespace(), "annotations": annotations});
    t.api().create(
        &json!({"apiVersion": "v1", "kind": "Node", "metadata": metadata, "spec": {"podCIDR": "10.244.2.0/24"}}),
    );
    let await_network = || {
        until("its range, and a route to the other node's", || {
            node.read("/run/flannel/subnet.env").contains("FLANNEL_SUBNET=10.244.1.1/24")
                && node.sh("ip route").contains("10.244.2.0/24 via 10.244.2.0 dev flannel.1")
        });
    };
    Addon::Flannel.start(t, &node);
    await_network();
    Inside::of(&node, &t.start(&node, idle_pod("witness"))).go_offline();
    settled_files(&node);
    crate::offline::boot_offline(&node);
    await_network();
}
