apiVersion: v1
kind: Namespace
metadata:
  name: holdfast-sites
  labels:
    pod-security.kubernetes.io/enforce: restricted
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: holdfast-sites, namespace: holdfast-sites}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: "holdfast:sites"}
rules:
  - {apiGroups: [superedge.io], resources: [deploymentgrids, statefulsetgrids, servicegrids], verbs: [get, list, watch, patch]}
  - {apiGroups: [superedge.io], resources: [deploymentgrids/status, statefulsetgrids/status, servicegrids/status], verbs: [update]}
  - {apiGroups: [site.superedge.io], resources: [nodeunits], verbs: [list, watch, create, delete]}
  - {apiGroups: [site.superedge.io], resources: [nodegroups], verbs: [list, watch]}
  - {apiGroups: [site.superedge.io], resources: [nodeunits/status, nodegroups/status], verbs: [update]}
  - {apiGroups: [apps], resources: [deployments, statefulsets], verbs: [get, list, watch, create, update, delete]}
  - {apiGroups: [""], resources: [services], verbs: [get, list, watch, create, update, delete]}
  - {apiGroups: [""], resources: [nodes], verbs: [list, watch, patch]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: "holdfast:sites"}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "holdfast:sites"}
subjects:
  - {kind: ServiceAccount, name: holdfast-sites, namespace: holdfast-sites}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: holdfast-sites, namespace: holdfast-sites}
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, create, patch]}
  - {apiGroups: [""], resources: [configmaps], verbs: [list, watch, create, patch, delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: holdfast-sites, namespace: holdfast-sites}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: holdfast-sites}
subjects:
  - {kind: ServiceAccount, name: holdfast-sites, namespace: holdfast-sites}
