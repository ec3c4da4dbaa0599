apiVersion: v1
kind: Namespace
metadata:
  name: holdfast-ingress
  labels:
    pod-security.kubernetes.io/enforce: privileged
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: holdfast-ingress, namespace: holdfast-ingress}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: "holdfast:ingress"}
rules:
  - {apiGroups: [""], resources: [services, nodes], verbs: [list, watch]}
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, watch]}
  - {apiGroups: [networking.k8s.io], resources: [ingresses, ingressclasses], verbs: [list, watch]}
  - {apiGroups: [contour.heptio.com], resources: [ingressroutes, tlscertificatedelegations], verbs: [list, watch]}
  - {apiGroups: [contour.heptio.com], resources: [ingressroutes/status], verbs: [patch]}
  - {apiGroups: [tengine.taobao.org], resources: [secretchecksums], verbs: [list, watch]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: "holdfast:ingress"}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "holdfast:ingress"}
subjects:
  - {kind: ServiceAccount, name: holdfast-ingress, namespace: holdfast-ingress}
---
# A namespace opts in with a RoleBinding to this. Each node that runs the ingress can then read all of its Secrets.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: "holdfast:ingress-secrets"}
rules:
  - {apiGroups: [""], resources: [secrets], verbs: [list, watch]}
