# Lets every node read the other Nodes, for the built-in network's routes to their pods. See docs/reference/network.md.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: holdfast:network
rules:
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: holdfast:network
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: holdfast:network
subjects:
  - apiGroup: rbac.authorization.k8s.io
    kind: Group
    name: system:nodes
