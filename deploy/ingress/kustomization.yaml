# The ingress, on each node with the label holdfast.node-restriction.kubernetes.io/ingress=true. See docs/tasks/ingress.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - role.yaml
  - daemonset.yaml
