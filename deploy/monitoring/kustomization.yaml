# The rules and the dashboard as ConfigMaps, and the role to scrape with. See docs/tasks/monitoring.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: kube-system
resources:
  - role.yaml
generatorOptions:
  disableNameSuffixHash: true
configMapGenerator:
  - name: holdfast-alerts
    files: [alerts.yaml]
  - name: holdfast-dashboard
    files: [holdfast.json=dashboard.json]
    options:
      # The sidecar of Grafana's Helm chart loads dashboards that have this label.
      labels: {grafana_dashboard: "1"}
