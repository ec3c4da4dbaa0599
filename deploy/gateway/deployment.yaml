apiVersion: apps/v1
kind: Deployment
metadata: {name: holdfast-gateway, namespace: holdfast-gateway}
spec:
  replicas: 2
  selector:
    matchLabels: {k8s-app: holdfast-gateway}
  template:
    metadata:
      labels: {k8s-app: holdfast-gateway}
    spec:
      serviceAccountName: holdfast-gateway
      priorityClassName: system-cluster-critical
      nodeSelector: {node-role.kubernetes.io/control-plane: ""}
      tolerations:
        - {key: node-role.kubernetes.io/control-plane, effect: NoSchedule}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {k8s-app: holdfast-gateway}
      containers:
        - name: main
          image: localhost/holdfast-cloud:0.1.0
          args: [gateway, --shutdown-delay=5, --shutdown-timeout=20]
          readinessProbe:
            httpGet: {path: /readyz, port: 8143}
            periodSeconds: 3
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: 8143}
            timeoutSeconds: 10
          resources:
            requests: {cpu: 20m, memory: 64Mi}
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
---
apiVersion: v1
kind: Service
metadata: {name: holdfast-gateway, namespace: holdfast-gateway}
spec:
  selector: {k8s-app: holdfast-gateway}
  ports:
    - {port: 443, targetPort: 9443}
