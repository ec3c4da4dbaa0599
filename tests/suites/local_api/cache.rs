//! What is kept, and how.

use super::*;

suite!(; holdfast_only:
    lists_follow_their_watches_and_a_miss_is_an_error,
    the_cache_is_sealed_bounded_and_written_only_on_change,
    a_pod_that_asks_for_ever_new_names_soon_writes_no_more,
);

fn lists_follow_their_watches_and_a_miss_is_an_error(t: &Scope) {
    let node = boot(t, json!({}));
    account(t, "reader", &["get", "list", "watch", "create"], &["configmaps", "pods", "pods/log"]);
    let inside = Inside::of(&node, &t.start(&node, pod_of("reader", "reader")));
    let map = |name, shelf, size| {
        t.create(merge(
            config_map(name, json!({"a": "x".repeat(size)})),
            json!({"metadata": {"labels": {"shelf": shelf}}}),
        ))
    };
    // The API server compresses an answer of this size.
    let a = map("a", "top", 1);
    let _ = map("b", "top", 200_000);
    let _ = map("c", "low", 1);
    let [top, low, any] =
        ["shelf%3Dtop", "shelf%3Dlow", "shelf"].map(|it| path(t, &format!("configmaps?labelSelector={it}")));
    let version = text(&inside.fetch(&top)["metadata"]["resourceVersion"]).to_owned();
    let page = inside.fetch(&format!("{any}&limit=1"));
    assert_eq!(inside.get(&path(t, "configmaps/none")).0, 404);
    inside.fetch(&path(t, "pods"));
    assert_eq!(inside.get(&path(t, "pods/reader/log")).0, 200);
    let through_kubectl = || {
        let commands = [
            "api-resources --api-group=apps -o name",
            &format!("-n {} get configmaps -l shelf=low -o wide --no-headers", t.namespace()),
        ];
        commands.map(|it| inside.kubectl(it).checked(it).split(' ').next().unwrap().to_owned())
    };
    let online = through_kubectl();
    t.delete(&a);
    map("d", "top", 1);
    let watch = |list: &str, query: &str| {
        let (status, events) =
            inside.curl("-H \"Authorization: Bearer $token\"", &format!("{list}&watch=1&timeoutSeconds=2&{query}"));
        let word = |line| {
            serde_json::from_str::<Value>(line)
                .ok()
                .map(|it| format!("{} {}", text(&it["type"]), text(&it["object"]["metadata"]["name"])))
        };
        (status, events.lines().filter(|_| status == 200).filter_map(word).collect::<Vec<_>>().join(", "))
    };
    until("the events", || watch(&top, &format!("resourceVersion={version}")).1 == "DELETED a, ADDED d");
    // This one's list is never asked for.
    assert_eq!(watch(&low, "").1, "ADDED c");

    inside.go_offline();
    let (_, listed) = inside.get(&format!("{top}&limit=1"));
    assert_eq!((names(&listed), names(&inside.get(&low).1)), (vec!["b", "d"], vec!["c"]));
    assert_eq!(watch(&top, ""), (200, "ADDED b, ADDED d".into()));
    assert_eq!(
        watch(&top, &format!("resourceVersion={}", text(&listed["metadata"]["resourceVersion"]))),
        (200, String::new())
    );
    assert_eq!(watch(&top, &format!("resourceVersion={version}")).0, 410);
    assert_eq!(through_kubectl(), online);
    assert_eq!(inside.get(&path(t, "configmaps/none")).0, 404);
    assert_eq!(inside.get(&path(t, "pods/reader")).1["kind"], "Pod");
    let next = format!("{any}&limit=1&continue={}", text(&page["metadata"]["continue"]));
    let other_group = format!("/apis/metrics.k8s.io/v1/namespaces/{}/pods", t.namespace());
    let unknown = [path(t, "configmaps"), path(t, "configmaps/a"), path(t, "pods/none"), path(t, "pods/reader/log")];
    for path in unknown.iter().chain([&any, &next, &other_group, &format!("{any}&watch=1")]) {
        let (status, body) = inside.get(path);
        assert!(
            status == 503 && body["kind"] == "Status" && text(&body["message"]).contains("not given"),
            "{path}: {body}"
        );
    }
    assert_eq!(inside.call(&format!("-H 'Accept: {PROTOBUF}'"), &top).0, 503);
    for method in ["POST", "PUT", "PATCH", "DELETE"] {
        assert_eq!(inside.call(&format!("-X {method} -d '{{}}'"), &path(t, "configmaps/b")).0, 503);
    }
    node.set_uplink(true);
    assert_eq!(names(&inside.fetch(&any)), ["b", "c", "d"]);
}

fn the_cache_is_sealed_bounded_and_written_only_on_change(t: &Scope) {
    let node = boot(t, json!({"cacheMemory": "128Ki", "cacheDisk": "256Ki"}));
    let [modest, greedy] = ["modest", "greedy"].map(|name| {
        account(t, name, &["get", "list", "watch"], &["configmaps"]);
        Inside::of(&node, &t.start(&node, pod_of(name, name)))
    });
    let small = t.create(config_map("small", json!({"word": "swordfish"})));
    let one = path(t, "configmaps/small");
    let list = path(t, "configmaps?fieldSelector=metadata.name%3Dsmall");
    let ask = || (modest.fetch(&one), modest.fetch(&list), modest.get(&format!("{list}&watch=1&timeoutSeconds=1")));
    ask();
    assert!(modest.is_steered(SERVICE));
    let files = settled_files(&node);
    assert_eq!(files.lines().count(), 3);
    assert_eq!(node.run(&format!("grep -r -e swordfish -e small {CACHE}")).code, Some(1));
    assert_eq!(node.sh(&format!("stat -c %a {CACHE} {CACHE}/*")), "700\n600\n600\n600");
    // The list's version moves on with any write to the resource.
    t.create(config_map("huge", json!({"a": "x".repeat(70_000)})));
    ask();
    stop_agent(&node);
    node.start_agent();
    until("steering", || modest.is_steered(SERVICE));
    ask();
    assert_eq!(settled_files(&node), files);
    t.patch(&small, json!({"data": {"word": "marlin"}}));
    modest.fetch(&one);
    assert_eq!(settled_files(&node).lines().filter(|it| !files.contains(it)).count(), 1);

    let many: Vec<_> =
        (0..20).map(|it| path_of(&t.create(config_map(&format!("m{it}"), json!({"a": "x".repeat(30_000)}))))).collect();
    let huge = path(t, "configmaps/huge");
    for path in many.iter().chain([&huge]) {
        assert!(text(&greedy.fetch(path)["data"]["a"]).len() >= 30_000);
    }
    modest.go_offline();
    settled_files(&node);
    let used: usize = node.sh(&format!("cat {CACHE}/* | wc -c")).parse().unwrap();
    assert!((128 << 10..=256 << 10).contains(&used), "{used}");
    assert_eq!([&many[0], &many[14], &many[19], &huge].map(|it| greedy.get(it).0), [503, 200, 200, 503]);
    assert_eq!(modest.get(&one).1["data"]["word"], "marlin");
    assert_eq!(node.logged("does not keep an answer of more than 65536 bytes").len(), 1);

    node.kill_agent();
    let mut own = files.lines().map(|it| format!("{CACHE}/{}", it.split(' ').next().unwrap()));
    node.sh(&format!("truncate -s 0 {}; truncate -s -1 {}", own.next().unwrap(), own.next().unwrap()));
    node.start_agent();
    until("steering", || modest.is_steered(SERVICE));
    assert_eq!([modest.get(&one).0, modest.get(&list).0, greedy.get(&many[19]).0], [503, 503, 200]);
    assert!(
        node.logged("setting a cached answer aside").len() == 2 && node.path(&format!("{CACHE}/last.damaged")).exists()
    );
    node.set_uplink(true);
    modest.fetch(&one);
    modest.go_offline();
    assert_eq!(modest.get(&one).0, 200);
}

fn a_pod_that_asks_for_ever_new_names_soon_writes_no_more(t: &Scope) {
    let node = boot(t, json!({}));
    let [modest, greedy] = ["modest", "greedy"].map(|name| {
        account(t, name, &["get"], &["configmaps"]);
        Inside::of(&node, &t.start(&node, pod_of(name, name)))
    });
    assert_eq!(greedy.get(&path(t, "configmaps/first")).0, 404);
    greedy.curl("-H \"Authorization: Bearer $token\"", &path(t, "configmaps/name[1-400]"));
    let count = settled_files(&node).lines().count();
    assert!((50..100).contains(&count), "{count}");
    modest.get(&path(t, "configmaps/own"));
    assert_eq!(settled_files(&node).lines().count(), count + 1);
    greedy.go_offline();
    assert_eq!(greedy.get(&path(t, "configmaps/name400")).0, 404, "what is not written is still served");
}
