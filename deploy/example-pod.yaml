# A static pod: copy it into the agent's staticPodPath, and it answers on the node's port 8080.
apiVersion: v1
kind: Pod
metadata:
  name: example
spec:
  containers:
    - name: web
      # hack/run builds this image. Any busybox will do.
      image: localhost/busybox:1
      command:
        - sh
        - -c
        - |
          echo "Hello from $POD at $ADDRESS" >/www/index.html
          trap exit TERM
          httpd -f -h /www &
          wait
      env:
        - name: POD
          valueFrom: {fieldRef: {fieldPath: metadata.name}}
        - name: ADDRESS
          valueFrom: {fieldRef: {fieldPath: status.podIP}}
      ports:
        - {name: web, containerPort: 80, hostPort: 8080}
      readinessProbe:
        httpGet: {port: web}
      resources:
        limits: {memory: 32Mi}
      volumeMounts:
        - {name: www, mountPath: /www}
  volumes:
    - {name: www, emptyDir: {}}
