# Keeps the pods of a node that its peers still see. See docs/tasks/peer-health.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - role.yaml
  - node-role.yaml
  - deployment.yaml
  - webhooks.yaml
