# A node cannot change those of its own labels and annotations that grids, units and groups go by. The controller lists
# their keys in the ConfigMap.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: holdfast-sites}
spec:
  paramKind: {apiVersion: v1, kind: ConfigMap}
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [nodes, nodes/status]}
  matchConditions:
    - {name: by-a-node, expression: "'system:nodes' in request.userInfo.groups"}
  variables:
    - name: changed
      expression: >-
        params.?data.?keys.orValue('').split(',').filter(key,
          object.metadata.?labels[?key] != oldObject.metadata.?labels[?key] ||
          object.metadata.?annotations[?key] != oldObject.metadata.?annotations[?key])
  validations:
    - expression: size(variables.changed) == 0
      messageExpression: "'a node cannot change its own ' + variables.changed[0] + ', as that places it in a site'"
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: holdfast-sites}
spec:
  policyName: holdfast-sites
  paramRef: {namespace: holdfast-sites, name: guarded-keys, parameterNotFoundAction: Allow}
  validationActions: [Deny]
