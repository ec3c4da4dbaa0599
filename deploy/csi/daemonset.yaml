# The bundled driver and its registrar on every node. docs/tasks/bundled-driver.md says what the image must hold.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: holdfast-csi
  namespace: kube-system
spec:
  selector:
    matchLabels:
      k8s-app: holdfast-csi
  template:
    metadata:
      labels:
        k8s-app: holdfast-csi
    spec:
      serviceAccountName: holdfast-csi
      priorityClassName: system-node-critical
      tolerations:
        - operator: Exists
      containers:
        - name: driver
          image: localhost/holdfast-csi:0.1.0
          command: [holdfast-csi, driver, --node=$(NODE), --provision]
          env:
            - name: NODE
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
          securityContext:
            privileged: true
          volumeMounts:
            - name: root
              mountPath: /var/lib/kubelet
              mountPropagation: Bidirectional
            - name: pool
              mountPath: /var/lib/holdfast-csi
            # Loop devices that appear after the container's start are only in the host's /dev.
            - name: dev
              mountPath: /dev
        - name: registrar
          image: localhost/holdfast-csi:0.1.0
          command:
            - holdfast-csi
            - registrar
            - --csi-address=/csi/csi.sock
            - --kubelet-registration-path=/var/lib/kubelet/plugins/csi.holdfast.local/csi.sock
            - --http-endpoint=:9809
          livenessProbe:
            httpGet:
              path: /healthz
              port: 9809
            initialDelaySeconds: 10
            timeoutSeconds: 5
          volumeMounts:
            - name: socket
              mountPath: /csi
            - name: registry
              mountPath: /registration
      volumes:
        - name: root
          hostPath: {path: /var/lib/kubelet, type: Directory}
        - name: pool
          hostPath: {path: /var/lib/holdfast-csi, type: DirectoryOrCreate}
        - name: dev
          hostPath: {path: /dev, type: Directory}
        - name: socket
          hostPath: {path: /var/lib/kubelet/plugins/csi.holdfast.local, type: DirectoryOrCreate}
        - name: registry
          hostPath: {path: /var/lib/kubelet/plugins_registry, type: DirectoryOrCreate}
