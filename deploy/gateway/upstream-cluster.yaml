# Lets leases and the control plane pass, and holds a crowd's lists and new watches back. The name, the servers and BASE64
# are yours to fill in. The Secrets are in the gateway's namespace.
apiVersion: proxy.kubegateway.io/v1alpha1
kind: UpstreamCluster
metadata:
  name: cluster.example # the name that clients dial
spec:
  servers:
    - endpoint: https://10.0.0.11:6443
    - endpoint: https://10.0.0.12:6443
  clientConfig:
    serverName: kubernetes.default.svc
    secretName: holdfast-gateway-upstream
  secureServing:
    secretName: holdfast-gateway-serving
    clientCAData: BASE64
  flowControl:
    flowControlSchemas:
      - {name: vital, exempt: {}}
      # About two for each of the API servers' cores.
      - {name: lists, maxRequestsInflight: {max: 4}}
      - {name: watches, tokenBucket: {qps: 200, burst: 2000}}
      - {name: others, tokenBucket: {qps: 2000, burst: 4000}}
  dispatchPolicies:
    - flowControlSchemaName: vital
      rules:
        - {verbs: [get, create, update, patch], apiGroups: [coordination.k8s.io], resources: [leases]}
        - {verbs: ["*"], apiGroups: ["*"], resources: ["*"], nonResourceURLs: ["*"], userGroups: ["system:masters", "kubeadm:cluster-admins"]}
        - {verbs: ["*"], apiGroups: ["*"], resources: ["*"], nonResourceURLs: ["*"], users: ["system:kube-controller-manager", "system:kube-scheduler"]}
    - flowControlSchemaName: lists
      rules:
        - {verbs: [list], apiGroups: ["*"], resources: ["*"]}
    - flowControlSchemaName: watches
      rules:
        - {verbs: [watch], apiGroups: ["*"], resources: ["*"]}
    - flowControlSchemaName: others
      rules:
        - {verbs: ["*"], apiGroups: ["*"], resources: ["*"], nonResourceURLs: ["*"]}
