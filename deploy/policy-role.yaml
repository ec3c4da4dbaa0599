# Lets every node enforce NetworkPolicy, with no right to read a pod. See docs/tasks/network-policy.md.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: holdfast:policy
rules:
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [list, watch]
  # pod-addresses.yaml keeps each node to its own.
  - apiGroups: [holdfast.local]
    resources: [podaddresses]
    verbs: [list, watch, create, update, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: holdfast:policy
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: holdfast:policy
subjects:
  - apiGroup: rbac.authorization.k8s.io
    kind: Group
    name: system:nodes
