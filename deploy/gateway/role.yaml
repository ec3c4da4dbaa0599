# For the cluster that holds the UpstreamClusters.
apiVersion: v1
kind: Namespace
metadata:
  name: holdfast-gateway
  labels:
    pod-security.kubernetes.io/enforce: restricted
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: holdfast-gateway, namespace: holdfast-gateway}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: "holdfast:gateway"}
rules:
  - {apiGroups: [proxy.kubegateway.io], resources: [upstreamclusters], verbs: [list, watch]}
  - {apiGroups: [proxy.kubegateway.io], resources: [upstreamclusters/status], verbs: [update]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: "holdfast:gateway"}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "holdfast:gateway"}
subjects:
  - {kind: ServiceAccount, name: holdfast-gateway, namespace: holdfast-gateway}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: holdfast-gateway, namespace: holdfast-gateway}
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, list, watch, create, patch, delete]}
  - {apiGroups: [""], resources: [secrets], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: holdfast-gateway, namespace: holdfast-gateway}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: holdfast-gateway}
subjects:
  - {kind: ServiceAccount, name: holdfast-gateway, namespace: holdfast-gateway}
