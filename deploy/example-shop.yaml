# A shop for nodes that `holdfast setup` has made. The tills answer on port 30080 of each node, with a page that they fetch
# from the back office by its name. The office keeps that page on a claim, and lets in only the tills.
apiVersion: v1
kind: Namespace
metadata: {name: shop}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: ledger, namespace: shop}
spec:
  storageClassName: holdfast
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 32Mi}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: office, namespace: shop}
spec:
  podSelector:
    matchLabels: {app: office}
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: till}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: office, namespace: shop}
spec:
  strategy: {type: Recreate}
  selector:
    matchLabels: {app: office}
  template:
    metadata:
      labels: {app: office}
    spec:
      nodeSelector: {holdfast.local/link: shop-17}
      containers:
        - name: main
          image: docker.io/library/busybox:1.37
          command:
            - sh
            - -c
            - |
              cd /ledger
              [ -s index.html ] || { echo "Open since $(date)" >index.html; sync index.html .; }
              trap exit TERM
              httpd -f &
              wait
          readinessProbe:
            tcpSocket: {port: 80}
            periodSeconds: 2
          volumeMounts:
            - {name: ledger, mountPath: /ledger}
      volumes:
        - name: ledger
          persistentVolumeClaim: {claimName: ledger}
---
apiVersion: v1
kind: Service
metadata: {name: office, namespace: shop}
spec:
  selector: {app: office}
  ports: [{port: 80}]
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: till, namespace: shop}
spec:
  selector:
    matchLabels: {app: till}
  template:
    metadata:
      labels: {app: till}
    spec:
      nodeSelector: {holdfast.local/link: shop-17}
      containers:
        - name: main
          image: docker.io/library/busybox:1.37
          command:
            - sh
            - -c
            - |
              mkdir -p /www/cgi-bin
              printf '#!/bin/sh\necho Content-Type: text/plain; echo; timeout 10 wget -qO- http://office\n' >/www/cgi-bin/index.cgi
              chmod +x /www/cgi-bin/index.cgi
              trap exit TERM
              httpd -f -h /www &
              wait
          readinessProbe:
            tcpSocket: {port: 80}
            periodSeconds: 2
---
apiVersion: v1
kind: Service
metadata: {name: till, namespace: shop}
spec:
  type: NodePort
  selector: {app: till}
  ports: [{port: 80, nodePort: 30080}]
