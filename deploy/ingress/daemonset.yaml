apiVersion: networking.k8s.io/v1
kind: IngressClass
metadata: {name: holdfast}
spec: {controller: holdfast.local/ingress}
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: holdfast-ingress, namespace: holdfast-ingress}
spec:
  # A new pod shares the ports with the old one, so the pod declares none.
  updateStrategy:
    rollingUpdate: {maxSurge: 10%, maxUnavailable: 0}
  minReadySeconds: 10
  selector:
    matchLabels: {k8s-app: holdfast-ingress}
  template:
    metadata:
      labels: {k8s-app: holdfast-ingress}
    spec:
      serviceAccountName: holdfast-ingress
      priorityClassName: system-node-critical
      # No node can give itself a label of this domain, and so draw the pod's token.
      nodeSelector: {holdfast.node-restriction.kubernetes.io/ingress: "true"}
      hostNetwork: true
      volumes:
        - name: state
          hostPath: {path: /var/lib/holdfast-ingress, type: DirectoryOrCreate}
        # The node's agent puts a key here, in memory, which seals the certificates on disk. With no uplink it also
        # says here which pods are ready.
        - name: key
          hostPath: {path: /run/holdfast/ingress, type: DirectoryOrCreate}
      containers:
        - name: main
          image: localhost/holdfast-ingress:0.1.0
          args: [run, --node-name=$(NODE), --reuse-port, --agent-dir=/run/credentials]
          env:
            - name: NODE
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
            - {name: CREDENTIALS_DIRECTORY, value: /run/credentials}
          volumeMounts:
            - {name: state, mountPath: /var/lib/holdfast-ingress}
            - {name: key, mountPath: /run/credentials, readOnly: true}
          readinessProbe:
            httpGet: {path: /readyz, port: 8144}
            periodSeconds: 3
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: 8144}
            timeoutSeconds: 10
          resources:
            requests: {cpu: 20m, memory: 32Mi}
          securityContext:
            # The state's folder is root's.
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL], add: [NET_BIND_SERVICE]}
            seccompProfile: {type: RuntimeDefault}
