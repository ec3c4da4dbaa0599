//! Which connections reach it.

use super::*;
use holdfast_tests::parts::kubernetes;

suite!(; holdfast_only:
    only_pods_that_trust_it_are_steered_and_only_while_it_is_on,
    steering_wins_over_kube_proxy_in_either_mode_and_needs_no_route,
);

fn only_pods_that_trust_it_are_steered_and_only_while_it_is_on(t: &Scope) {
    let node = t.boot(t.spec().env("PATH", "/opt/double:/usr/sbin:/usr/bin"));
    // The agent needs neither of these programs.
    node.sh("mkdir -p /opt/double; ln -s /bin/false /opt/double/nft; ln -s /bin/false /opt/double/ip");
    let host = || node.sh("nft list tables | grep holdfast || :; ip -brief address show lo; ip rule; ip -6 rule");
    let untouched = host();
    let earlier = [idle_pod("earlier"), host_pod("earlier-host")].map(|it| t.start(&node, it));
    node.kill_agent();
    configure(&node, json!({}));
    node.start_agent();
    let unwilling = merge(idle_pod("unwilling"), json!({"metadata": {"annotations": {"holdfast/local-api": "false"}}}));
    let tokenless = pod("tokenless", IDLE, json!({}), json!({"automountServiceAccountToken": false}));
    let [own, hosted, unwilling, tokenless] =
        [idle_pod("own"), host_pod("hosted"), unwilling, tokenless].map(|it| t.start(&node, it));
    let steered = [&own, &hosted].map(|pod| Inside::of(&node, pod));
    let assert_steered =
        || steered.iter().for_each(|it| assert!(it.is_steered(SERVICE) && it.is_steered(CONTROL_PLANE)));
    assert_steered();
    for pod in earlier.iter().chain([&unwilling, &tokenless]) {
        assert!(Inside::of(&node, pod).is_direct(CONTROL_PLANE), "{}", pod["metadata"]["name"]);
    }
    node.sh(&format!("curl -s --cacert {} {CONTROL_PLANE}/version", quote(cluster::authority())));
    assert_eq!(node.run("curl -sk https://169.254.20.11:10261/version").code, Some(7));

    // The bundle holds both authorities, and the node's is good in 1970 and in 2999.
    for time in [0_u64, 32_500_000_000] {
        let verify =
            format!("-CAfile $bundle -verify_return_error -verify_hostname kubernetes.default.svc -attime {time}");
        steered[0].sh(&format!("openssl s_client -connect 10.203.0.1:443 {verify} </dev/null"));
    }
    let cluster = std::fs::read_to_string(cluster::authority()).unwrap();
    assert_eq!(steered[0].sh("cat $bundle"), (cluster.clone() + &node.read(OWN_AUTHORITY)).trim());
    assert_eq!(Inside::of(&node, &unwilling).sh("cat $bundle"), cluster.trim());

    node.kill(&node.await_running(&earlier[0]));
    assert!(Inside::of(&node, &t.await_restart(&earlier[0])).is_steered(SERVICE));

    // If the agent stays away pods go directly, and what they open then is cut when it is back.
    stop_agent(&node);
    until("the rules to go", || host() == untouched && node.run("pgrep holdfast-keeper").stdout.is_empty());
    let mut talks = steered.each_ref().map(|it| {
        let ask = "while printf 'GET /version HTTP/1.1\\r\\nHost: a\\r\\n\\r\\n'; do sleep 1; done";
        let script = it.script(&format!("{ask} | openssl s_client -quiet -alpn http/1.1 -connect 10.201.0.1:6443"));
        let talk = node.spawn(&it.pid, &["sh", "-ec", &script]);
        until("a direct answer", || std::fs::read_to_string(node.log_path(&it.pid)).unwrap().contains("gitVersion"));
        talk
    });
    assert!(talks.iter_mut().all(|it| it.is_running()));
    node.start_agent();
    until("direct connections to be cut", || talks.iter_mut().all(|it| !it.is_running()));
    assert_steered();
    assert!(Inside::of(&node, &earlier[1]).is_direct(CONTROL_PLANE));

    settled_files(&node);
    node.kill_agent();
    configure(&node, json!({"enabled": false}));
    node.start_agent();
    until("the bundle to be the cluster's", || steered[0].sh("cat $bundle") == cluster.trim());
    assert_eq!(host(), untouched);
    assert!(steered.iter().all(|it| it.is_direct(CONTROL_PLANE)));
    assert!(!node.path(CACHE).exists() && !node.path(OWN_AUTHORITY).exists());
}

fn steering_wins_over_kube_proxy_in_either_mode_and_needs_no_route(t: &Scope) {
    let node = boot(t, json!({"addresses": ["[fd00:201::1]:6443"]}));
    let tokenless = pod("direct", IDLE, json!({}), json!({"automountServiceAccountToken": false}));
    let [own, hosted, direct] =
        [idle_pod("own"), host_pod("hosted"), tokenless].map(|it| Inside::of(&node, &t.start(&node, it)));
    let program = kubernetes("kube-proxy");
    let admin = t.cluster().admin.display();
    for mode in ["iptables", "nftables"] {
        until("no rule for the Service", || direct.run(&format!("curl -sk --max-time 1 {SERVICE}")).code != Some(0));
        let flags = format!("--kubeconfig={admin} --proxy-mode={mode} --conntrack-max-per-core=0 --oom-score-adj=0");
        let proxy = node.spawn("kube-proxy", &["sh", "-c", &format!("exec {} {flags}", quote(&program))]);
        until("kube-proxy's rule", || direct.run(&format!("curl -sk --max-time 2 {SERVICE}")).code == Some(0));
        assert!(direct.is_direct(SERVICE) && own.is_steered(SERVICE) && hosted.is_steered(SERVICE), "{mode}");
        drop(proxy);
        node.sh(&format!("{} --cleanup", quote(&program)));
    }
    let given = hosted.fetch("/api");
    node.sh("ip address flush dev eth0");
    for url in [SERVICE, CONTROL_PLANE, "https://[fd00:201::1]:6443"] {
        assert!(hosted.is_steered(url), "{url}");
    }
    assert_eq!((hosted.get("/api"), own.get("/api")), ((200, given.clone()), (200, given)));
}
