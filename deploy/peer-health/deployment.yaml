apiVersion: apps/v1
kind: Deployment
metadata: {name: holdfast-peer-health, namespace: holdfast-peer-health}
spec:
  replicas: 2
  selector:
    matchLabels: {k8s-app: holdfast-peer-health}
  template:
    metadata:
      labels: {k8s-app: holdfast-peer-health}
    spec:
      serviceAccountName: holdfast-peer-health
      priorityClassName: system-cluster-critical
      nodeSelector: {node-role.kubernetes.io/control-plane: ""}
      tolerations:
        - {key: node-role.kubernetes.io/control-plane, effect: NoSchedule}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {k8s-app: holdfast-peer-health}
      containers:
        - name: main
          image: localhost/holdfast-cloud:0.1.0
          args: [peer-health]
          readinessProbe:
            httpGet: {path: /readyz, port: 8141}
            periodSeconds: 3
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: 8141}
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
metadata: {name: holdfast-peer-health, namespace: holdfast-peer-health}
spec:
  selector: {k8s-app: holdfast-peer-health}
  ports:
    - {port: 443, targetPort: 8443}
