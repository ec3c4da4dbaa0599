# Lets a Prometheus find the nodes and read their metrics. Bind it to that Prometheus's service account.
# It leaves out nodes/proxy, which would also let the holder run commands in any pod.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: holdfast:metrics
rules:
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [nodes/metrics]
    verbs: [get]
