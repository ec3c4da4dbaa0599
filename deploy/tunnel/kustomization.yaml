# The tunnel's server, beside each API server. egress-selector.yaml is for the API server. See docs/tasks/tunnel.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - role.yaml
  - daemonset.yaml
