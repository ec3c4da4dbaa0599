apiVersion: apps/v1
kind: Deployment
metadata: {name: holdfast-sites, namespace: holdfast-sites}
spec:
  replicas: 2
  selector:
    matchLabels: {k8s-app: holdfast-sites}
  template:
    metadata:
      labels: {k8s-app: holdfast-sites}
    spec:
      serviceAccountName: holdfast-sites
      priorityClassName: system-cluster-critical
      nodeSelector: {node-role.kubernetes.io/control-plane: ""}
      tolerations:
        - {key: node-role.kubernetes.io/control-plane, effect: NoSchedule}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {k8s-app: holdfast-sites}
      containers:
        - name: main
          image: localhost/holdfast-cloud:0.1.0
          args: [sites]
          readinessProbe:
            httpGet: {path: /readyz, port: 8142}
            periodSeconds: 3
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: 8142}
            timeoutSeconds: 10
          resources:
            requests: {cpu: 20m, memory: 64Mi}
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
