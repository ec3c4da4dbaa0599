apiVersion: v1
kind: Namespace
metadata:
  name: holdfast-peer-health
  labels:
    pod-security.kubernetes.io/enforce: restricted
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: holdfast-peer-health, namespace: holdfast-peer-health}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: "holdfast:peer-health"}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [list, watch, patch]}
  - {apiGroups: [""], resources: [pods], verbs: [list]}
  - {apiGroups: [""], resources: [pods/status], verbs: [patch]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
  - {apiGroups: [admissionregistration.k8s.io], resources: [mutatingwebhookconfigurations], resourceNames: [holdfast-peer-health], verbs: [get, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: "holdfast:peer-health"}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "holdfast:peer-health"}
subjects:
  - {kind: ServiceAccount, name: holdfast-peer-health, namespace: holdfast-peer-health}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: holdfast-peer-health, namespace: holdfast-peer-health}
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, create, patch]}
  - {apiGroups: [""], resources: [secrets], verbs: [get, create, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: holdfast-peer-health, namespace: holdfast-peer-health}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: holdfast-peer-health}
subjects:
  - {kind: ServiceAccount, name: holdfast-peer-health, namespace: holdfast-peer-health}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: holdfast-peer-health, namespace: kube-node-lease}
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: holdfast-peer-health, namespace: kube-node-lease}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: holdfast-peer-health}
subjects:
  - {kind: ServiceAccount, name: holdfast-peer-health, namespace: holdfast-peer-health}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: holdfast-peer-health, namespace: holdfast-peers}
rules:
  - {apiGroups: [""], resources: [configmaps], verbs: [list, watch, create, patch, delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: holdfast-peer-health, namespace: holdfast-peers}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: holdfast-peer-health}
subjects:
  - {kind: ServiceAccount, name: holdfast-peer-health, namespace: holdfast-peer-health}
