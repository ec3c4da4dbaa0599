# The program fills in each caBundle. The conditions keep all other writes from waiting on it.
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata: {name: holdfast-peer-health}
webhooks:
  - name: nodes.peer-health.holdfast.local
    admissionReviewVersions: [v1]
    failurePolicy: Ignore
    sideEffects: None
    timeoutSeconds: 3
    clientConfig:
      service: {name: holdfast-peer-health, namespace: holdfast-peer-health}
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [nodes], operations: [UPDATE]}
    matchConditions:
      - name: would-evict
        expression: >-
          object.spec.?taints.orValue([]).exists(it, it.key == 'node.kubernetes.io/unreachable' && it.effect == 'NoExecute')
  - name: pods.peer-health.holdfast.local
    admissionReviewVersions: [v1]
    failurePolicy: Ignore
    sideEffects: None
    timeoutSeconds: 3
    clientConfig:
      service: {name: holdfast-peer-health, namespace: holdfast-peer-health}
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods/status], operations: [UPDATE]}
    matchConditions:
      - name: not-by-a-node
        expression: "!('system:nodes' in request.userInfo.groups)"
      - name: would-turn-unready
        expression: >-
          oldObject.status.?conditions.orValue([]).exists(it, it.type == 'Ready' && it.status == 'True') &&
          object.status.?conditions.orValue([]).exists(it, it.type == 'Ready' && it.status == 'False')
