# The replicas trust whoever may write Leases in this namespace, so nothing else belongs in it.
apiVersion: v1
kind: Namespace
metadata:
  name: holdfast-tunnel
  labels:
    pod-security.kubernetes.io/enforce: privileged
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: holdfast-tunnel, namespace: holdfast-tunnel}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: "holdfast:tunnel"}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [get]}
  - {apiGroups: [""], resources: [pods], verbs: [get, list]}
  - {apiGroups: [authorization.k8s.io], resources: [subjectaccessreviews], verbs: [create]}
  # To renew its certificate. With these, the account can have the cluster's authority sign for any server's name.
  - {apiGroups: [certificates.k8s.io], resources: [certificatesigningrequests], verbs: [create, get]}
  - {apiGroups: [certificates.k8s.io], resources: [certificatesigningrequests/approval], verbs: [patch]}
  - {apiGroups: [certificates.k8s.io], resources: [signers], resourceNames: [kubernetes.io/kubelet-serving], verbs: [approve]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: "holdfast:tunnel"}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "holdfast:tunnel"}
subjects:
  - {kind: ServiceAccount, name: holdfast-tunnel, namespace: holdfast-tunnel}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: holdfast-tunnel, namespace: holdfast-tunnel}
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, list, watch, create, patch, delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: holdfast-tunnel, namespace: holdfast-tunnel}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: holdfast-tunnel}
subjects:
  - {kind: ServiceAccount, name: holdfast-tunnel, namespace: holdfast-tunnel}
