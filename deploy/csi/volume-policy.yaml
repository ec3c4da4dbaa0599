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
          object.spec.csi.volumeHandle == object.metadata.name &&
          object.metadata.name == 'pvc-' + object.spec.?claimRef.?uid.orValue('') &&
          object.spec.nodeAffinity.required.nodeSelectorTerms.all(term, term.matchExpressions.exists(it,
            it.key == 'csi.holdfast.local/node' && it.operator == 'In' && it.values == [variables.node])))
    # Another driver's provisioner goes by an annotation alone, and would delete the data that the volume's handle names.
    - message: the driver may give a volume no annotation but its own
      reason: Forbidden
      expression: >-
        request.operation != 'CREATE' || object.metadata.?annotations.orValue({}).all(key,
          key == 'pv.kubernetes.io/provisioned-by' && object.metadata.annotations[key] == 'csi.holdfast.local')
    - message: the driver may not give a volume to another claim, node or driver
      reason: Forbidden
      expression: >-
        request.operation != 'UPDATE' || (
          object.spec.?claimRef == oldObject.spec.?claimRef && object.spec.?csi == oldObject.spec.?csi &&
          object.spec.?nodeAffinity == oldObject.spec.?nodeAffinity &&
          object.metadata.?annotations == oldObject.metadata.?annotations)
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: holdfast-csi-volumes
spec: {policyName: holdfast-csi-volumes, validationActions: [Deny]}
