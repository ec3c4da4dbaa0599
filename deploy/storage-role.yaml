# Lets the storage driver that a node's agent runs make that node's volumes, with the node's own credentials.
# Apply it only with the base, whose policy keeps each node to its own. See docs/tasks/bundled-driver.md.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: holdfast:storage
rules:
  - apiGroups: [""]
    resources: [persistentvolumes]
    verbs: [list, watch, create, patch, delete]
  - apiGroups: [""]
    resources: [persistentvolumeclaims]
    verbs: [get, list, watch]
  - apiGroups: [storage.k8s.io]
    resources: [storageclasses]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: holdfast:storage
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: holdfast:storage
subjects:
  - apiGroup: rbac.authorization.k8s.io
    kind: Group
    name: system:nodes
