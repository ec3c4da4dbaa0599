# For a Prometheus in the cluster that does not scrape its nodes yet. The labels job, node and metrics_path are those that
# kube-prometheus gives, and the rules and the dashboard rely on them.
rule_files: [alerts.yaml]
scrape_configs:
  - &node
    job_name: holdfast
    metrics_path: /metrics
    scheme: https
    authorization: {credentials_file: /var/run/secrets/kubernetes.io/serviceaccount/token}
    # A node signs its own certificate unless it has serverTLSBootstrap. With that, name the cluster's ca_file here.
    tls_config: {insecure_skip_verify: true}
    # A node's clock may be wrong.
    honor_timestamps: false
    kubernetes_sd_configs: [{role: node}]
    relabel_configs:
      - {target_label: job, replacement: kubelet}
      - {target_label: node, source_labels: [__meta_kubernetes_node_name]}
      - {target_label: metrics_path, source_labels: [__metrics_path__]}
  - {<<: *node, job_name: holdfast-cadvisor, metrics_path: /metrics/cadvisor}
  - {<<: *node, job_name: holdfast-probes, metrics_path: /metrics/probes}
