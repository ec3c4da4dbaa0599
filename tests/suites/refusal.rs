//! What the agent or the runtime cannot do is said, not skipped.

use holdfast_tests::prelude::*;

suite!(
    fields_at_their_api_defaults_are_not_refused,
    a_pod_that_must_not_run_as_root_does_not;
    holdfast_only:
    a_pod_with_an_unbuilt_field_stays_pending_with_the_field_named,
    a_pod_that_needs_a_handler_that_the_runtime_lacks_stays_pending,
    a_security_field_is_either_enforced_or_refused_by_name,
);

fn fields_at_their_api_defaults_are_not_refused(t: &Scope) {
    let security = json!({"privileged": false, "readOnlyRootFilesystem": false, "procMount": "Default"});
    let main = json!({"securityContext": security, "stdin": false, "terminationMessagePolicy": "File"});
    let spec = json!({"hostPID": false, "hostUsers": true, "shareProcessNamespace": false, "securityContext": {}});
    t.start(&t.node(), pod("explicit", IDLE, main, spec));
}

fn a_pod_that_must_not_run_as_root_does_not(t: &Scope) {
    let node = t.node();
    let pod = t.assign(&node, pod("rootless", IDLE, json!({"securityContext": {"runAsNonRoot": true}}), json!({})));
    t.await_that(&pod, "the field named", |pod| pod["status"].to_string().contains("runAsNonRoot"));
    assert!(node.containers(&pod).is_empty());
}

fn a_pod_with_an_unbuilt_field_stays_pending_with_the_field_named(t: &Scope) {
    let node = t.node();
    let volumes = json!([{"name": "share", "cephfs": {"monitors": ["files.test"]}}]);
    let pod = t.assign(&node, pod("unbuilt", IDLE, json!({}), json!({"volumes": volumes})));
    let status = &t.await_that(&pod, "refused", |pod| pod["status"]["reason"] == "Unsupported")["status"];
    assert!(text(&status["message"]).contains("spec.volumes[0].cephfs"), "{status}");
    throughout(2, "it is Pending", || {
        t.current(&pod)["status"]["phase"] == "Pending" && node.sandboxes(&pod).is_empty()
    });
    t.delete(&pod);
}

fn a_pod_that_needs_a_handler_that_the_runtime_lacks_stays_pending(t: &Scope) {
    let node = t.node();
    let name = t.namespace();
    let class = json!({"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": {"name": name}});
    t.api().create(&merge(class, json!({"handler": "armoured"})));
    let pod = t.assign(&node, pod("sandboxed", IDLE, json!({}), json!({"runtimeClassName": name})));
    let pod = t.await_that(&pod, "the handler named", |pod| pod["status"].to_string().contains("armoured"));
    assert_eq!(pod["status"]["phase"], "Pending");
    assert!(node.containers(&pod).is_empty());
}

fn a_security_field_is_either_enforced_or_refused_by_name(t: &Scope) {
    let node = t.node();
    let cases = [
        ("runAsUser", json!(1234), "[ $(id -u) = 1234 ]"),
        ("readOnlyRootFilesystem", json!(true), "grep -q '^[^ ]* / [^ ]* ro' /proc/mounts"),
        ("allowPrivilegeEscalation", json!(false), "grep -q 'NoNewPrivs:.1' /proc/1/status"),
        ("capabilities", json!({"drop": ["ALL"]}), "grep -q 'CapBnd:.0*$' /proc/1/status"),
        ("seccompProfile", json!({"type": "RuntimeDefault"}), "grep -q 'Seccomp:.2' /proc/1/status"),
    ];
    for (field, value, proof) in cases {
        let main = json!({"securityContext": {field: value}});
        let pod = t.assign(&node, pod(&field.to_lowercase(), IDLE, main, json!({})));
        let pod = t.await_that(&pod, "decided", |pod| is_ready(pod) || pod["status"]["reason"] == "Unsupported");
        if is_ready(&pod) {
            node.exec(&pod, proof);
        } else {
            assert!(text(&pod["status"]["message"]).contains(field), "{}", pod["status"]);
        }
    }
}
