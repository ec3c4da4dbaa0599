# Keeps the driver on each node to that node's volumes. It has the node's own credentials, or a token that names the node.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: holdfast-csi-volumes
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE, UPDATE, DELETE], resources: [persistentvolumes]}
  matchConditions:
    - name: by-the-driver
      expression: >-
        request.userInfo.username == 'system:serviceaccount:kube-system:holdfast-csi' ||
        'system:nodes' in request.userInfo.?groups.orValue([])
  variables:
    - name: node
      expression: >-
        request.userInfo.username.startsWith('system:node:') ? request.userInfo.username.substring(12) :
        request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([''])[0]
  validations:
    - message: the driver may touch only PersistentVolumes with the label of the node that its token names
      reason: Forbidden
      expression: >-
        variables.node != '' && [object, oldObject].all(it,
          it == null || it.metadata.?labels[?'csi.holdfast.local/node'].orValue('') == variables.node)
    # Any other source, or a Secret's name, would have the cluster hand this node more.
    - message: the driver may make only its own kind of volume, pinned to its node and to one claim
      reason: Forbidden
      expression: >-
        request.operation != 'CREATE' || (
          object.spec.?csi.?driver.orValue('') == 'csi.holdfast.local' &&
          !has(object.spec.csi.controllerPublishSecretRef) && !has(object.spec.csi.controllerExpandSecretRef) &&
          !has(object.spec.csi.nodeStageSecretRef) && !has(object.spec.csi.nodePublishSecretRef) &&
          !has(object.spec.csi.nodeExpandSecretRef) &&
          object.metadata.name == 'pvc-' + object.spec.?claimRef.?uid.orValue('') &&
          object.spec.nodeAffinity.required.nodeSelectorTerms.all(term, term.matchExpressions.exists(it,
            it.key == 'csi.holdfast.local/node' && it.operator == 'In' && it.values == [variables.node])))
    - message: the driver may not give a volume to another claim
      reason: Forbidden
      expression: request.operation != 'UPDATE' || object.spec.?claimRef == oldObject.spec.?claimRef
---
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
  name: holdfast-csi-volumes
spec: {policyName: holdfast-csi-volumes, validationActions: [Deny]}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: holdfast-csi-claims
spec: {policyName: holdfast-csi-claims, validationActions: [Deny]}
