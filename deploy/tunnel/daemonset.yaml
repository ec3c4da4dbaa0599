apiVersion: apps/v1
kind: DaemonSet
metadata: {name: holdfast-tunnel, namespace: holdfast-tunnel}
spec:
  selector:
    matchLabels: {k8s-app: holdfast-tunnel}
  template:
    metadata:
      labels: {k8s-app: holdfast-tunnel}
    spec:
      serviceAccountName: holdfast-tunnel
      priorityClassName: system-cluster-critical
      nodeSelector: {node-role.kubernetes.io/control-plane: ""}
      tolerations:
        - {key: node-role.kubernetes.io/control-plane, effect: NoSchedule}
      hostNetwork: true
      volumes:
        - name: tls
          secret: {secretName: holdfast-tunnel}
        - name: socket
          hostPath: {path: /run/holdfast-tunnel, type: DirectoryOrCreate}
      containers:
        - name: main
          image: localhost/holdfast-cloud:0.1.0
          args:
            - tunnel
            - --tls-cert-file=/tls/tls.crt
            - --tls-private-key-file=/tls/tls.key
            - --client-ca-file=/var/run/secrets/kubernetes.io/serviceaccount/ca.crt
            - --socket=/run/holdfast-tunnel/tunnel.sock
            - --replica-address=$(IP):8135
            - --monitor-address=$(IP):8140
            # kubeadm's range for Services. Add the ranges of the cloud's own nodes and pods.
            - --direct=10.96.0.0/12
          env:
            - name: IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
          volumeMounts:
            - {name: tls, mountPath: /tls}
            - {name: socket, mountPath: /run/holdfast-tunnel}
          readinessProbe:
            httpGet: {path: /readyz, port: 8140}
            periodSeconds: 3
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: 8140}
            timeoutSeconds: 10
          resources:
            requests: {cpu: 20m, memory: 64Mi}
          securityContext:
            # The socket's folder is root's.
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
