# Keeps the pods of each node that is labelled as autonomous through an outage of any length. See docs/tasks/tolerations.md.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: holdfast-autonomy
spec:
  failurePolicy: Ignore
  matchConstraints:
    objectSelector:
      matchLabels:
        holdfast.node-restriction.kubernetes.io/autonomous: "true"
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [nodes]}
  validations:
    # A node that reported itself not ready as it went down would keep that taint, so both are held off.
    - message: this node is labelled as autonomous, so an outage does not evict its pods
      reason: Forbidden
      expression: >-
        object.spec.?taints.orValue([]).all(new,
          new.effect != 'NoExecute' ||
          !(new.key in ['node.kubernetes.io/unreachable', 'node.kubernetes.io/not-ready']) ||
          oldObject.spec.?taints.orValue([]).exists(old, old.key == new.key && old.effect == new.effect))
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: holdfast-autonomy
spec: {policyName: holdfast-autonomy, validationActions: [Deny]}
