# For each cluster behind the gateway. Its UpstreamCluster names this Secret, or a copy of it, in clientConfig.secretName.
apiVersion: v1
kind: ServiceAccount
metadata: {name: holdfast-gateway-upstream, namespace: holdfast-gateway}
---
apiVersion: v1
kind: Secret
type: kubernetes.io/service-account-token
metadata:
  name: holdfast-gateway-upstream
  namespace: holdfast-gateway
  annotations: {kubernetes.io/service-account.name: holdfast-gateway-upstream}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: "holdfast:gateway-upstream"}
rules:
  - {apiGroups: [""], resources: [users, groups, serviceaccounts], verbs: [impersonate]}
  # This is uids and every userextras/KEY, for which RBAC has no narrower pattern.
  - {apiGroups: [authentication.k8s.io], resources: ["*"], verbs: [impersonate]}
  - {apiGroups: [authentication.k8s.io], resources: [tokenreviews], verbs: [create]}
  - {apiGroups: [authorization.k8s.io], resources: [subjectaccessreviews], verbs: [create]}
  - {nonResourceURLs: [/healthz, /readyz], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: "holdfast:gateway-upstream"}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "holdfast:gateway-upstream"}
subjects:
  - {kind: ServiceAccount, name: holdfast-gateway-upstream, namespace: holdfast-gateway}
