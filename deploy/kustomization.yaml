# All that `holdfast setup` needs of a cluster: kubectl apply -k deploy. Nothing here can read a pod or a Secret.
# The storage driver as pods, re-enrolment, the tolerations and the fleet's parts are opt-in. See docs/start/install.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - autonomy.yaml
  - csi/class.yaml
  - csi/policy.yaml
  - dns-role.yaml
  - network-role.yaml
  - pod-addresses.yaml
  - policy-role.yaml
  - storage-role.yaml
  - monitoring
