# Keeps the driver's account to the claims of its own node. Its token names the node, as that of any pod does.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: holdfast-csi-claims
spec:
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [UPDATE]
        resources: [persistentvolumeclaims, persistentvolumeclaims/status]
  matchConditions:
    - {name: by-the-driver, expression: "request.userInfo.username == 'system:serviceaccount:kube-system:holdfast-csi'"}
  variables:
    - name: node
      expression: request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([''])[0]
    - {name: before, expression: "oldObject.metadata.?annotations.orValue({})"}
    - {name: after, expression: "object.metadata.?annotations.orValue({})"}
    - {name: selected, expression: "variables.before[?'volume.kubernetes.io/selected-node'].orValue('')"}
    - {name: provisioner, expression: "variables.before[?'volume.kubernetes.io/storage-provisioner'].orValue('')"}
    - {name: isStatus, expression: "request.?subResource.orValue('') == 'status'"}
  validations:
    # A claim that was bound by hand names no node, and its volume may still grow.
    - message: the driver may touch only claims that chose the node that its token names
      reason: Forbidden
      expression: >-
        variables.node != '' && (
          variables.selected == variables.node && variables.provisioner == 'csi.holdfast.local' ||
          variables.selected == '' && variables.provisioner == '' && variables.isStatus)
    - message: the driver may only report a claim's size, or hand it back to the scheduler
      reason: Forbidden
      expression: >-
        object.spec == oldObject.spec && object.status.?phase == oldObject.status.?phase &&
        object.metadata.?labels == oldObject.metadata.?labels &&
        object.metadata.?finalizers == oldObject.metadata.?finalizers &&
        object.metadata.?ownerReferences == oldObject.metadata.?ownerReferences &&
        variables.after.all(key, key in variables.before && variables.before[key] == variables.after[key]) &&
        variables.before.all(key, key in variables.after || key == 'volume.kubernetes.io/selected-node')
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: holdfast-csi-claims
spec: {policyName: holdfast-csi-claims, validationActions: [Deny]}
