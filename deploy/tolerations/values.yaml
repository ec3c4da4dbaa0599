# What the component copies. This object is left out of the output.
apiVersion: holdfast.local/v1
kind: Tolerations
metadata:
  name: unbounded
  annotations:
    config.kubernetes.io/local-config: "true"
tolerations:
  - {key: node.kubernetes.io/unreachable, operator: Exists, effect: NoExecute}
  - {key: node.kubernetes.io/not-ready, operator: Exists, effect: NoExecute}
