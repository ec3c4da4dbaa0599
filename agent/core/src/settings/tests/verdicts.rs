use std::collections::BTreeSet;

use serde_json::json;

use super::super::table::FIELDS;
use super::*;

fn judged(body: &str) -> Result<Vec<String>, Error> {
    judge(&document::read(format!("{HEAD}{body}").as_bytes()).unwrap()[0])
}

#[test]
fn each_row_of_the_table_is_distinct_and_its_default_is_valid() {
    assert_eq!(FIELDS.iter().map(|field| field.key).collect::<BTreeSet<_>>().len(), FIELDS.len());
    assert_eq!(flags().map(|flag| flag.name).collect::<BTreeSet<_>>().len(), flags().count());
    for field in FIELDS {
        assert_eq!(field.default_value().is_none(), field.default.is_empty(), "{}", field.key);
    }
    let given = flags().filter(|flag| !flag.default.is_empty()).map(|flag| (flag.name, vec![flag.default.into()]));
    let (_, warnings) = resolve(&Sources { flags: given.collect(), ..sources(&[""], &[]) }).unwrap();
    assert_eq!(warnings, [""; 0]);
}

#[test]
fn an_ignored_setting_is_named_once_unless_it_is_at_its_default() {
    let cases: &[(&[&str], &[&str], &[&str])] = &[
        (&[], &[], &[]),
        (&["syncFrequency: 60s\nreadOnlyPort: 0\ntlsCipherSuites: []\ncontainerLogMaxSize: 10485760"], &[], &[]),
        (&["podPidsLimit: -1\nfeatureGates: {SidecarContainers: true, QOSReserved: false}"], &[], &[]),
        (&["eventBurst: 1"], &["event-burst=100"], &[]),
        (&[], &["contention-profiling=false"], &[]),
        (&[""], &["contention-profiling=true"], &["--contention-profiling: not honoured"]),
        (&["eventBurst: 1", "eventBurst: 2"], &[], &["/etc/k/1: eventBurst: not honoured"]),
        (&["eventBurst: 1"], &["event-burst=2", "event-burst=3"], &["--event-burst: not honoured"]),
        (&["eventRecordQPS: 0"], &[], &["/etc/k/0: eventRecordQPS: not honoured"]),
        (&["logging: {format: json}"], &[], &["/etc/k/0: logging.format: not honoured"]),
        (&[], &["storage-driver-password=x"], &["--storage-driver-password: not honoured"]),
        (
            &[],
            &["feature-gates=QOSReserved=true,Typo=false"],
            &[
                "--feature-gates: QOSReserved: not honoured",
                "--feature-gates: Typo: not a feature gate of Kubernetes 1.34 to 1.37",
            ],
        ),
        (&["logging: {colour: 1}"], &[], &["/etc/k/0: logging.colour: not a KubeletConfiguration field"]),
        (&["--root-dir: /a"], &[], &["/etc/k/0: --root-dir: not a KubeletConfiguration field"]),
        (&["logging.verbosity: 1"], &[], &["/etc/k/0: logging.verbosity: not a KubeletConfiguration field"]),
    ];
    for (bodies, given, expected) in cases {
        let expected: Vec<_> = expected.iter().map(|start| format!("{start}, and is ignored")).collect();
        assert_eq!(resolve(&sources(bodies, given)).unwrap().1, expected);
    }
    assert!(judged("maxpods: 1").unwrap()[0].ends_with("did you mean maxPods?"));
}

#[test]
fn a_bad_field_is_named_with_its_cause() {
    for (body, start) in [
        ("maxPods: many", "maxPods: expected a whole number, found text"),
        ("maxPods: -1", "maxPods: -1 is not from 0 to 2147483647"),
        ("failSwapOn: 'false'", "failSwapOn: expected true or false, found text"),
        ("syncFrequency: 30", "syncFrequency: \"30\" is not a duration"),
        ("fileCheckFrequency: -1s", "fileCheckFrequency: -1s is negative"),
        ("cgroupDriver: Systemd", "cgroupDriver: \"Systemd\" is not one of"),
        ("clusterDNS: 10.0.0.1", "clusterDNS: expected a list, found text"),
        ("clusterDNS: [dns]", "clusterDNS: \"dns\" is not an IP address"),
        ("clusterDomain: \"a\\nnameserver b\"", "clusterDomain: must not hold spaces"),
        ("authentication: true", "authentication: expected a map"),
        ("featureGates: {A: 1}", "featureGates: \"A\": expected true or false"),
        ("kubeReserved: {gpu: 1}", "kubeReserved: \"gpu\": only cpu"),
        ("kubeReserved: {memory: 1GB}", "kubeReserved: \"memory\": \"1GB\" is not a quantity"),
        ("kubeReserved: {cpu: -1}", "kubeReserved: \"cpu\": must not be negative"),
        ("containerRuntimeEndpoint: tcp://a:1", "containerRuntimeEndpoint: \"tcp://a:1\" is not a Unix socket"),
        ("staticPodURL: pods.example", "staticPodURL: expected an http"),
        ("staticPodURLHeader: {A: [\"b\\r\\nC: d\"]}", "staticPodURLHeader: \"A\": holds a control character"),
        ("podCIDR: 10.0.0.0/33", "podCIDR: \"10.0.0.0/33\" is not a range"),
        ("allowedUnsafeSysctls: [vm.swappiness]", "allowedUnsafeSysctls: \"vm.swappiness\" is not known to be"),
        ("allowedUnsafeSysctls: ['*']", "allowedUnsafeSysctls: \"*\" is not known to be"),
        ("allowedUnsafeSysctls: [net.*.a]", "allowedUnsafeSysctls: \"net.*.a\" is not a sysctl"),
        ("registerWithTaints: [{key: a}]", "registerWithTaints: missing field `effect`"),
        ("cpuCFSQuotaPeriod: 2s", "cpuCFSQuotaPeriod: must be from 1ms to 1s"),
        ("crashLoopBackOff: {maxContainerRestartPeriod: 6m}", "crashLoopBackOff.maxContainerRestartPeriod: must be"),
        ("serializeImagePulls: true\nmaxParallelImagePulls: 2", "maxParallelImagePulls: above 1 needs"),
        ("preloadedImagesVerificationAllowlist: [a:1]", "preloadedImagesVerificationAllowlist: \"a:1\" is not"),
        ("runOnce: true", "runOnce: the kubelet no longer"),
    ] {
        let error = judged(body).unwrap_err().to_string();
        assert!(error.starts_with(start), "{error}");
    }
    assert_eq!(judge(&json!([])).unwrap_err().to_string(), "kind: expected KubeletConfiguration, found nothing");
    assert_eq!(judge(&json!({"kind": "KubeletConfiguration", "apiVersion": "v1"})).unwrap_err().place, "apiVersion");
}

#[test]
fn a_bad_flag_is_named_with_its_cause() {
    for (given, cause) in [
        ("fail-swap-on=yes", "is not true or false"),
        ("file-check-frequency=0", "must be longer than zero"),
        ("root-dir=", "must not be empty"),
        ("container-runtime-endpoint=", "must not be empty"),
        ("hostname-override=a_b", "is not a DNS name"),
        ("cloud-provider=aws", "is not one of"),
        ("node-ip=10.0.0.1,10.0.0.2", "one IPv4 and one IPv6"),
        ("node-ip=10.0.0.1,::", "a pair cannot include"),
        ("node-labels=node-role.kubernetes.io/edge=", "may not give itself"),
        ("node-labels=k8s.io/a=b", "may not give itself"),
        ("node-labels=a/b/c=d", "the key must be"),
        ("node-labels=a=b c", "the value must be"),
        ("register-with-taints=a=b", "is not KEY[=VALUE]:EFFECT"),
        ("register-with-taints=a:Never", "the effect \"Never\" is not"),
        ("register-with-taints=a:NoExecute,a=b:NoExecute", "twice"),
        ("kube-reserved=cpu", "is not NAME=VALUE"),
        ("manifest-url-header=secret", "a header is not NAME:VALUE"),
    ] {
        let error = resolve(&sources(&[], &[given])).unwrap_err();
        assert_eq!(error.place, format!("--{}", given.split_once('=').unwrap().0));
        assert!(error.cause.contains(cause), "{error}");
    }
}
