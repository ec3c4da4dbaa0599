# Lets a node whose certificate has run out enrol again with no site visit. docs/tasks/offline.md says how to give a node its
# token, and how to revoke it.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: holdfast:reenrol:request
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: system:node-bootstrapper
subjects:
  - apiGroup: rbac.authorization.k8s.io
    kind: Group
    name: system:bootstrappers:holdfast:reenrol
---
# Kubernetes cannot tie a token to one node's name, so with this binding a stolen token can enrol as any node.
# Leave it out to approve each request yourself, with `kubectl certificate approve`.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: holdfast:reenrol:approve
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: system:certificates.k8s.io:certificatesigningrequests:nodeclient
subjects:
  - apiGroup: rbac.authorization.k8s.io
    kind: Group
    name: system:bootstrappers:holdfast:reenrol
