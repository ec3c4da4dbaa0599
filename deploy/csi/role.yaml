# What `holdfast-csi driver --provision` needs. See docs/tasks/bundled-driver.md.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: holdfast-csi
  namespace: kube-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: holdfast:csi
rules:
  - apiGroups: [""]
    resources: [persistentvolumes]
    verbs: [list, watch, create, patch, delete]
  - apiGroups: [""]
    resources: [persistentvolumeclaims]
    verbs: [get, list, watch, patch]
  - apiGroups: [""]
    resources: [persistentvolumeclaims/status]
    verbs: [patch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
  - apiGroups: [storage.k8s.io]
    resources: [storageclasses]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: holdfast:csi
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: holdfast:csi
subjects:
  - kind: ServiceAccount
    name: holdfast-csi
    namespace: kube-system
