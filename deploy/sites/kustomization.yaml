# Grids, NodeUnits and NodeGroups. `holdfast-cloud crds` prints their definitions. See docs/tasks/sites.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - role.yaml
  - policy.yaml
  - deployment.yaml
