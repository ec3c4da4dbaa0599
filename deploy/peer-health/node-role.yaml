# Lets every node read the sites' rosters, and the cloud's questions.
apiVersion: v1
kind: Namespace
metadata: {name: holdfast-peers}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: holdfast-nodes, namespace: holdfast-peers}
rules:
  - {apiGroups: [""], resources: [configmaps], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: holdfast-nodes, namespace: holdfast-peers}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: holdfast-nodes}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "system:nodes"}
