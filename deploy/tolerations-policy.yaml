# Has each new pod in a namespace labelled holdfast/edge=true stay on its node through any outage.
# See docs/tasks/tolerations.md. On Kubernetes 1.34 the API server needs:
#   --feature-gates=MutatingAdmissionPolicy=true
#   --runtime-config=admissionregistration.k8s.io/v1beta1=true
apiVersion: admissionregistration.k8s.io/v1beta1
kind: MutatingAdmissionPolicy
metadata:
  name: holdfast-tolerations
spec:
  failurePolicy: Fail
  reinvocationPolicy: IfNeeded
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [CREATE]
        resources: [pods]
  variables:
    - name: keys
      expression: '["node.kubernetes.io/unreachable", "node.kubernetes.io/not-ready"]'
    # The plugin DefaultTolerationSeconds has run by now, and its five-minute tolerations must go.
    - name: others
      expression: >-
        object.spec.?tolerations.orValue([]).filter(it,
          !(it.?key.orValue("") in variables.keys && it.?effect.orValue("") == "NoExecute"))
  mutations:
    # These come first, since the controller heeds the first toleration that matches a taint.
    - patchType: JSONPatch
      jsonPatch:
        expression: >-
          [JSONPatch{
            op: "add",
            path: "/spec/tolerations",
            value: dyn(variables.keys.map(key, {"key": key, "operator": "Exists", "effect": "NoExecute"}))
              + variables.others
          }]
---
apiVersion: admissionregistration.k8s.io/v1beta1
kind: MutatingAdmissionPolicyBinding
metadata:
  name: holdfast-tolerations
spec:
  policyName: holdfast-tolerations
  matchResources:
    namespaceSelector:
      matchLabels:
        holdfast/edge: "true"
