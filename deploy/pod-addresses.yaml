# What a node tells the others of each of its pods, for NetworkPolicy. See docs/tasks/network-policy.md.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: podaddresses.holdfast.local
spec:
  group: holdfast.local
  names: {kind: PodAddress, plural: podaddresses, singular: podaddress}
  scope: Namespaced
  versions:
    - name: v1
      served: true
      storage: true
      selectableFields:
        - jsonPath: .spec.nodeName
      additionalPrinterColumns:
        - {name: Owner, type: string, jsonPath: ".metadata.ownerReferences[0].name"}
        - {name: Node, type: string, jsonPath: .spec.nodeName}
        - {name: Addresses, type: string, jsonPath: .spec.addresses}
      schema:
        openAPIV3Schema:
          type: object
          required: [spec]
          properties:
            spec:
              type: object
              required: [nodeName]
              properties:
                nodeName: {type: string}
                addresses: {type: array, maxItems: 2, items: {type: string, maxLength: 45}}
                ports:
                  type: array
                  items:
                    type: object
                    required: [name, protocol, port]
                    properties:
                      name: {type: string, maxLength: 15}
                      protocol: {type: string}
                      port: {type: integer, minimum: 1, maximum: 65535}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: holdfast-pod-addresses
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [holdfast.local], apiVersions: ["*"], operations: [CREATE, UPDATE, DELETE], resources: [podaddresses]}
  matchConditions:
    - {name: by-a-node, expression: "'system:nodes' in request.userInfo.groups"}
  validations:
    - message: a node may touch only the PodAddresses that name it
      reason: Forbidden
      expression: "[object, oldObject].all(it, it == null || 'system:node:' + it.spec.nodeName == request.userInfo.username)"
    # One would keep the object, and its namespace, from ever being deleted.
    - message: a node may not give a PodAddress a finalizer
      reason: Forbidden
      expression: object == null || object.metadata.?finalizers.orValue([]).size() == 0
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: holdfast-pod-addresses
spec: {policyName: holdfast-pod-addresses, validationActions: [Deny]}
