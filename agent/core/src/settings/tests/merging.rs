use std::time::Duration;

use holdfast_formats::quantity::Quantity;
use serde_json::json;

use super::*;

fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

#[test]
fn the_defaults_are_the_kubelets() {
    let expected = Settings {
        policies: Policies::default(),
        root_dir: "/var/lib/kubelet".into(),
        kubeconfig: None,
        hostname_override: None,
        node_ips: vec![],
        node_labels: BTreeMap::new(),
        register_node: true,
        register_with_taints: vec![],
        provider_id: None,
        cloud_provider_external: false,
        runtime_endpoint: "/run/containerd/containerd.sock".into(),
        image_endpoint: "/run/containerd/containerd.sock".into(),
        runtime_request_timeout: seconds(120),
        cgroup_driver: CgroupDriver::Cgroupfs,
        cgroup_root: String::new(),
        cpu_cfs_quota: true,
        cpu_cfs_quota_period: Duration::from_millis(100),
        cgroups: Settings::default().cgroups,
        shutdown: vec![],
        static_pod_path: None,
        static_pod_url: None,
        static_pod_url_header: BTreeMap::new(),
        http_check_frequency: seconds(20),
        file_check_frequency: seconds(20),
        cluster_dns: vec![],
        cluster_domain: String::new(),
        resolv_conf: Some("/etc/resolv.conf".into()),
        pod_cidr: None,
        pod_logs_dir: "/var/log/pods".into(),
        max_pods: 110,
        pods_per_core: 0,
        kube_reserved: BTreeMap::new(),
        system_reserved: BTreeMap::new(),
        node_lease_duration: seconds(40),
        node_status_report_frequency: seconds(300),
        node_status_update_frequency: seconds(10),
        node_status_max_images: Some(50),
        enable_controller_attach_detach: true,
        sync_frequency: Duration::from_secs(60),
        volume_plugin_dir: "/usr/libexec/kubernetes/kubelet-plugins/volume/exec/".into(),
        image_volumes: true,
        exempt_images: Default::default(),
        max_parallel_pulls: Some(1),
        max_container_restart_period: seconds(300),
        seccomp_default: false,
        allowed_unsafe_sysctls: vec![],
        protect_kernel_defaults: false,
        make_iptables_util_chains: true,
        fail_swap_on: true,
        oom_score_adj: -999,
        healthz: Some("127.0.0.1:10248".parse().unwrap()),
        verbosity: 0,
        credential_provider_config: None,
        credential_provider_programs: "".into(),
        max_open_files: 1_000_000,
        server: Settings::default().server,
        certificates: Settings::default().certificates,
        housekeeping: Settings::default().housekeeping,
        own: Own::default(),
        effective: Value::Null,
    };
    let zeros =
        "{maxPods: 0, fileCheckFrequency: 0s, cgroupDriver: '', logging: {flushFrequency: 0}, podLogsDir: null}";
    let zeros = zeros.trim_start_matches('{').trim_end_matches('}').replace(", ", "\n");
    for found in [Settings::default(), settings(&[""], &[]), settings(&[&zeros], &[])] {
        assert_eq!(Settings { effective: Value::Null, ..found }, expected);
    }
    // With no file at all there are no eviction thresholds and no webhooks, and nothing is open to strangers.
    let bare = settings(&[], &[]);
    assert!(bare.housekeeping.thresholds.is_empty() && !bare.server.anonymous && bare.server.read_only.is_none());
    let housekeeping = expected.housekeeping.clone();
    let server = expected.server.clone();
    assert_eq!(Settings { effective: Value::Null, housekeeping, server, ..bare }, expected);
}

#[test]
fn every_honoured_setting_reaches_its_field() {
    let body = r"
registerNode: false
registerWithTaints: [{key: site, value: shop, effect: NoSchedule}]
providerID: rack://7
containerRuntimeEndpoint: unix:///run/a.sock
imageServiceEndpoint: /run/b.sock
runtimeRequestTimeout: 15m
cgroupDriver: systemd
cgroupRoot: /edge
cpuCFSQuota: no
cpuCFSQuotaPeriod: 50ms
staticPodPath: ../pods/./here
staticPodURL: https://pods.example/all
staticPodURLHeader: {X-Site: [a, b]}
httpCheckFrequency: 1s
fileCheckFrequency: 2s
clusterDNS: [10.0.0.10]
clusterDomain: edge.local
resolvConf: ''
podCIDR: 10.1.0.0/24,fd00::/64
podLogsDir: logs
maxPods: 30
podsPerCore: 4
kubeReserved: {cpu: 0.5}
systemReserved: {memory: 1Ki}
nodeLeaseDurationSeconds: 60
nodeStatusReportFrequency: 3s
nodeStatusUpdateFrequency: 4s
nodeStatusMaxImages: -1
enableControllerAttachDetach: false
syncFrequency: 7s
volumePluginDir: /opt/flex
maxParallelImagePulls: 3
crashLoopBackOff: {maxContainerRestartPeriod: 5s}
featureGates: {KubeletCrashLoopBackOffMax: true, ImageVolume: false}
imagePullCredentialsVerificationPolicy: NeverVerifyAllowlistedImages
preloadedImagesVerificationAllowlist: [r.test/*]
seccompDefault: true
allowedUnsafeSysctls: [kernel.msg*, net/core/somaxconn]
protectKernelDefaults: true
makeIPTablesUtilChains: false
failSwapOn: false
oomScoreAdj: 0
healthzBindAddress: '::1'
healthzPort: 99
maxOpenFiles: 4096
logging: {verbosity: 4}";
    let given = [
        "root-dir=/data",
        "kubeconfig=/etc/k.conf",
        "hostname-override= Till-1 ",
        "node-ip=10.0.0.2, fd00::2",
        "node-labels=site=shop,node.kubernetes.io/spare",
        "cloud-provider=external",
        "image-credential-provider-config=/etc/providers",
        "image-credential-provider-bin-dir=/opt/providers",
    ];
    let (found, warnings) = resolve(&sources(&[body], &given)).unwrap();
    let expected = Settings {
        policies: Policies::default(),
        root_dir: "/data".into(),
        kubeconfig: Some("/etc/k.conf".into()),
        hostname_override: Some("till-1".into()),
        node_ips: vec!["10.0.0.2".parse().unwrap(), "fd00::2".parse().unwrap()],
        node_labels: [("site".into(), "shop".into()), ("node.kubernetes.io/spare".into(), String::new())].into(),
        register_node: false,
        register_with_taints: vec![Taint { key: "site".into(), value: "shop".into(), effect: "NoSchedule".into() }],
        provider_id: Some("rack://7".into()),
        cloud_provider_external: true,
        runtime_endpoint: "/run/a.sock".into(),
        image_endpoint: "/run/b.sock".into(),
        runtime_request_timeout: seconds(900),
        cgroup_driver: CgroupDriver::Systemd,
        cgroup_root: "/edge".into(),
        cpu_cfs_quota: false,
        cpu_cfs_quota_period: Duration::from_millis(50),
        cgroups: Settings::default().cgroups,
        shutdown: vec![],
        static_pod_path: Some("/etc/pods/here".into()),
        static_pod_url: Some("https://pods.example/all".into()),
        static_pod_url_header: [("X-Site".into(), vec!["a".into(), "b".into()])].into(),
        http_check_frequency: seconds(1),
        file_check_frequency: seconds(2),
        cluster_dns: vec!["10.0.0.10".parse().unwrap()],
        cluster_domain: "edge.local".into(),
        resolv_conf: None,
        pod_cidr: Some("10.1.0.0/24,fd00::/64".into()),
        pod_logs_dir: "/etc/k/logs".into(),
        max_pods: 30,
        pods_per_core: 4,
        kube_reserved: [("cpu".into(), Quantity::from_milli(500))].into(),
        system_reserved: [("memory".into(), Quantity::from_value(1024))].into(),
        node_lease_duration: seconds(60),
        node_status_report_frequency: seconds(3),
        node_status_update_frequency: seconds(4),
        node_status_max_images: None,
        enable_controller_attach_detach: false,
        sync_frequency: Duration::from_secs(7),
        volume_plugin_dir: "/opt/flex".into(),
        image_volumes: false,
        exempt_images: crate::pod::entitlement::Exempt::Listed(vec!["r.test/*".into()]),
        max_parallel_pulls: Some(3),
        max_container_restart_period: seconds(5),
        seccomp_default: true,
        allowed_unsafe_sysctls: vec!["kernel.msg*".into(), "net/core/somaxconn".into()],
        protect_kernel_defaults: true,
        make_iptables_util_chains: false,
        fail_swap_on: false,
        oom_score_adj: 0,
        healthz: Some("[::1]:99".parse().unwrap()),
        verbosity: 4,
        credential_provider_config: Some("/etc/providers".into()),
        credential_provider_programs: "/opt/providers".into(),
        max_open_files: 4096,
        server: Settings::default().server,
        certificates: Settings::default().certificates,
        housekeeping: Settings::default().housekeeping,
        own: Own::default(),
        effective: Value::Null,
    };
    assert_eq!(Settings { effective: Value::Null, ..found }, expected);
    assert_eq!(warnings, [""; 0]);
}

#[test]
fn layers_merge_as_the_kubelet_merges_them() {
    let reserved = "kubeReserved: {cpu: 1, memory: 1Gi}";
    let anonymous = "authentication: {anonymous: {enabled: true}}";
    let update = "nodeStatusUpdateFrequency: 7s";
    let cases: &[(&[&str], &[&str], &str, Value)] = &[
        (&["maxPods: 1", "maxPods: 2", "maxPods: 3"], &[], "/maxPods", json!(3)),
        (&["maxPods: 1", "maxPods: 2"], &["max-pods=5", "max-pods=0x10"], "/maxPods", json!(16)),
        (&["maxPods: 1", "maxPods: null"], &[], "/maxPods", json!(110)),
        (&["maxPods: 1", "maxPods: 0"], &[], "/maxPods", json!(110)),
        (&["maxPods: -1"], &["max-pods=0"], "/maxPods", json!(0)),
        (&[reserved, "kubeReserved: {cpu: 2}"], &[], "/kubeReserved", json!({"cpu": "2", "memory": "1Gi"})),
        (&[reserved, "kubeReserved: {cpu: null}"], &[], "/kubeReserved", json!({"memory": "1Gi"})),
        (&[reserved], &["kube-reserved=cpu=3"], "/kubeReserved", json!({"cpu": "3"})),
        (&["clusterDNS: [10.0.0.1]", "clusterDNS: [10.0.0.2]"], &[], "/clusterDNS", json!(["10.0.0.2"])),
        (&["clusterDNS: [10.0.0.1]"], &["cluster-dns="], "/clusterDNS", json!([])),
        (&[], &["cluster-dns=::1,::2", "cluster-dns=::3"], "/clusterDNS", json!(["::1", "::2", "::3"])),
        (&["featureGates: {A: on, B: on}"], &["feature-gates=B=f"], "/featureGates", json!({"A": true, "B": false})),
        (&[anonymous, "authentication: {x509: {}}"], &[], "/authentication/anonymous/enabled", json!(true)),
        (&[anonymous, "authentication: null"], &[], "/authentication/anonymous/enabled", json!(false)),
        (&[], &[], "/authorization/mode", json!("AlwaysAllow")),
        (&[""], &[], "/authorization/mode", json!("Webhook")),
        (&[update], &[], "/nodeStatusReportFrequency", json!("7s")),
        (&["", update], &[], "/nodeStatusReportFrequency", json!("5m0s")),
        (&["", "staticPodPath: pods"], &[], "/staticPodPath", json!("pods")),
        (&["staticPodPath: a"], &["pod-manifest-path=pods"], "/staticPodPath", json!("pods")),
        (&[""], &[], "/evictionHard/memory.available", json!("100Mi")),
        (&["evictionHard: {pid.available: 1}"], &[], "/evictionHard", json!({"pid.available": "1"})),
        (
            &["evictionHard: {}\nmergeDefaultEvictionSettings: true"],
            &[],
            "/evictionHard/nodefs.available",
            json!("10%"),
        ),
        (
            &[],
            &["eviction-hard=pid.available<1,nodefs.available<2%", "eviction-hard=pid.available<3"],
            "/evictionHard",
            json!({"pid.available": "3", "nodefs.available": "2%"}),
        ),
        (&["logging: {flushFrequency: 2000000000}"], &[], "/logging/flushFrequency", json!("2s")),
        (&[], &["vmodule=a*=3"], "/logging/vmodule", json!([{"filePattern": "a*", "verbosity": 3}])),
        (
            &[],
            &["reserved-memory=1:memory=1Gi"],
            "/reservedMemory",
            json!([{"numaNode": 1, "limits": {"memory": "1Gi"}}]),
        ),
        (&[], &["manifest-url-header=Token:secret"], "/staticPodURLHeader", json!({"Token": ["<masked>"]})),
        (
            &[],
            &["register-with-taints=a=b:NoSchedule", "register-with-taints=c:NoExecute"],
            "/registerWithTaints",
            json!([{"key": "c", "effect": "NoExecute"}]),
        ),
    ];
    for (bodies, given, pointer, value) in cases {
        assert_eq!(settings(bodies, given).effective.pointer(pointer), Some(value), "{bodies:?} {given:?}");
    }
}

#[test]
fn some_zeros_are_values() {
    let found = settings(&["healthzPort: 0\nnodeStatusMaxImages: 0\nserializeImagePulls: false"], &[]);
    assert_eq!((found.healthz, found.node_status_max_images, found.max_parallel_pulls), (None, Some(0), None));
}

#[test]
fn the_effective_configuration_reads_back_unchanged() {
    let first = settings(&["maxPods: 9"], &["v=2", "fail-swap-on=false"]);
    let again = Sources { config: Some(file("/a", &first.effective.to_string())), ..Sources::default() };
    assert_eq!(resolve(&again), Ok((first, vec![])));
}

#[test]
fn own_settings_are_read_strictly() {
    let own =
        |text| resolve(&Sources { own: Some(file("/own", text)), ..Sources::default() }).map(|found| found.0.own.cni);
    for text in ["", "# none", "cni:", "cni: {network: ''}"] {
        assert_eq!(own(text), Ok(Cni::default()), "{text}");
    }
    let expected = Cni {
        managed: false,
        conf_dir: "/a".into(),
        bin_dirs: vec!["/b".into(), "/c".into()],
        state_dir: "/d".into(),
        network: Some("shop".into()),
        built_in: None,
        check_period: seconds(90),
    };
    let text = "cni: {managed: false, confDir: /a, binDirs: [/b, /c], stateDir: /d, network: shop, checkPeriod: 1m30s}";
    assert_eq!(own(text), Ok(expected));
    for (text, start) in [
        ("maxPods: 1", "/own: maxPods: unknown field"),
        ("cni: {confdir: /a}", "/own: cni.confdir: unknown field"),
        ("cni: {managed: 1}", "/own: cni.managed: invalid type"),
        ("cni: {checkPeriod: 0s}", "/own: cni.checkPeriod: must be longer than zero"),
        ("cni: {builtIn: true, network: shop}", "/own: cni.builtIn: cannot be true"),
        ("cni: {builtIn: true, managed: false}", "/own: cni.builtIn: cannot be true"),
        ("cni: {binDirs: []}", "/own: cni.binDirs: must name a folder"),
        ("cni: {binDirs: [/a, b]}", "/own: cni.binDirs: \"b\" is not an absolute path"),
        ("cni:\n---\ncni:", "/own: holds 2 documents"),
    ] {
        let error = own(text).unwrap_err().to_string();
        assert!(error.starts_with(start), "{error}");
    }
}
