# The gateway. upstream-cluster.yaml is a configuration to fill in. See docs/tasks/gateway.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - role.yaml
  - upstream-role.yaml
  - deployment.yaml
