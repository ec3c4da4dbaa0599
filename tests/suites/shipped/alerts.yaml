# For `promtool test rules`. Each alert has a node in its trouble, named after it. The node `well` is short of every
# threshold, and `kubelet`, which does not run holdfast, is silent and full.
rule_files: [../../../deploy/monitoring/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'kubernetes_build_info{job="kubelet", node="well", git_version="v1.34.3+holdfast.0.1.0"}', values: 1x180}
      - {series: 'kubernetes_build_info{job="kubelet", node="silent", git_version="v1.34.3+holdfast.0.1.0"}', values: 1x5 stale}
      - {series: 'kubernetes_build_info{job="kubelet", node="restarting", git_version="v1.34.3+holdfast.0.1.0"}', values: 1x180}
      - {series: 'kubernetes_build_info{job="kubelet", node="runtime", git_version="v1.34.3+holdfast.0.1.0"}', values: 1x180}
      - {series: 'kubernetes_build_info{job="kubelet", node="waiting", git_version="v1.34.3+holdfast.0.1.0"}', values: 1x180}
      - {series: 'kubernetes_build_info{job="kubelet", node="starts", git_version="v1.34.3+holdfast.0.1.0"}', values: 1x180}
      - {series: 'kubernetes_build_info{job="kubelet", node="probe", git_version="v1.34.3+holdfast.0.1.0"}', values: 1x180}
      - {series: 'kubernetes_build_info{job="kubelet", node="first-eviction", git_version="v1.34.3+holdfast.0.1.0"}', values: 1x180}
      - {series: 'kubernetes_build_info{job="kubelet", node="next-eviction", git_version="v1.34.3+holdfast.0.1.0"}', values: 1x180}
      - {series: 'kubernetes_build_info{job="kubelet", node="disk", git_version="v1.34.3+holdfast.0.1.0"}', values: 1x180}
      - {series: 'kubernetes_build_info{job="kubelet", node="memory", git_version="v1.34.3+holdfast.0.1.0"}', values: 1x180}
      - {series: 'kubernetes_build_info{job="kubelet", node="claim", git_version="v1.34.3+holdfast.0.1.0"}', values: 1x180}
      - {series: 'kubernetes_build_info{job="kubelet", node="kubelet", git_version="v1.34.3"}', values: 1x180}
      - {series: 'up{job="kubelet", node="well", metrics_path="/metrics"}', values: 1x130 0x40 1x10}
      - {series: 'up{job="kubelet", node="silent", metrics_path="/metrics"}', values: 1x5 0x175}
      - {series: 'up{job="kubelet", node="kubelet", metrics_path="/metrics"}', values: 0x180}
      - {series: 'process_start_time_seconds{job="kubelet", node="well", metrics_path="/metrics"}', values: 1x170 2x10}
      - {series: 'process_start_time_seconds{job="kubelet", node="restarting", metrics_path="/metrics"}', values: 1x170 2 3 4x10}
      - {series: 'kubelet_node_name{job="kubelet", node="well"}', values: 1x180}
      - {series: 'kubelet_node_name{job="kubelet", node="runtime"}', values: 1x180}
      - {series: 'kubelet_running_pods{job="kubelet", node="runtime"}', values: 3x100 stale}
      - {series: 'kubelet_running_pods{job="kubelet", node="well"}', values: 3x170 2x10}
      - {series: 'kubelet_active_pods{job="kubelet", node="well"}', values: 2x180}
      - {series: 'kubelet_active_pods{job="kubelet", node="well", static="true"}', values: 1x180}
      - {series: 'kubelet_running_pods{job="kubelet", node="waiting"}', values: 2x180}
      - {series: 'kubelet_active_pods{job="kubelet", node="waiting"}', values: 3x180}
      - {series: 'kubelet_runtime_operations_errors_total{job="kubelet", node="well", operation_type="container_status"}', values: 0+1x180}
      - {series: 'kubelet_runtime_operations_errors_total{job="kubelet", node="starts", operation_type="run_podsandbox"}', values: 0+1x180}
      - {series: 'prober_probe_total{job="kubelet", node="well", result="successful", probe_type="Liveness"}', values: 0+1x180}
      - {series: 'prober_probe_total{job="kubelet", node="probe", result="failed", probe_type="Liveness"}', values: 0+1x180}
      - {series: 'kubelet_evictions{job="kubelet", node="well"}', values: 1x130 _x40 1x10}
      - {series: 'kubelet_evictions{job="kubelet", node="first-eviction"}', values: _x170 1x10}
      - {series: 'kubelet_evictions{job="kubelet", node="next-eviction"}', values: 1x170 2x10}
      - {series: 'container_fs_usage_bytes{job="kubelet", node="well", id="/"}', values: 79x180}
      - {series: 'container_fs_limit_bytes{job="kubelet", node="well", id="/"}', values: 100x180}
      - {series: 'container_fs_usage_bytes{job="kubelet", node="disk", id="/"}', values: 81x180}
      - {series: 'container_fs_limit_bytes{job="kubelet", node="disk", id="/"}', values: 100x180}
      - {series: 'container_fs_usage_bytes{job="kubelet", node="kubelet", id="/"}', values: 99x180}
      - {series: 'container_fs_limit_bytes{job="kubelet", node="kubelet", id="/"}', values: 100x180}
      - {series: 'container_memory_working_set_bytes{job="kubelet", node="well", id="/"}', values: 89x180}
      - {series: 'machine_memory_bytes{job="kubelet", node="well"}', values: 100x180}
      - {series: 'container_memory_working_set_bytes{job="kubelet", node="memory", id="/"}', values: 91x180}
      - {series: 'machine_memory_bytes{job="kubelet", node="memory"}', values: 100x180}
      - {series: 'kubelet_volume_stats_available_bytes{job="kubelet", node="well"}', values: 11x180}
      - {series: 'kubelet_volume_stats_capacity_bytes{job="kubelet", node="well"}', values: 100x180}
      - {series: 'kubelet_volume_stats_available_bytes{job="kubelet", node="claim"}', values: 9x180}
      - {series: 'kubelet_volume_stats_capacity_bytes{job="kubelet", node="claim"}', values: 100x180}
      - {series: 'holdfast_node_fault{job="kubelet", node="well", fault="settings"}', values: 0x177 1x3}
      - {series: 'holdfast_node_fault{job="kubelet", node="fault", fault="settings"}', values: 0x170 1x10}
    promql_expr_test:
      - expr: count by (alertname, node) (ALERTS{alertstate="firing"})
        eval_time: 3h
        exp_samples:
          - {labels: '{alertname="HoldfastNodeSilent", node="silent"}', value: 1}
          - {labels: '{alertname="HoldfastAgentRestarting", node="restarting"}', value: 1}
          - {labels: '{alertname="HoldfastRuntimeDown", node="runtime"}', value: 1}
          - {labels: '{alertname="HoldfastPodsWaiting", node="waiting"}', value: 1}
          - {labels: '{alertname="HoldfastStartsFailing", node="starts"}', value: 1}
          - {labels: '{alertname="HoldfastProbeFailing", node="probe"}', value: 1}
          - {labels: '{alertname="HoldfastPodsEvicted", node="first-eviction"}', value: 1}
          - {labels: '{alertname="HoldfastPodsEvicted", node="next-eviction"}', value: 1}
          - {labels: '{alertname="HoldfastDiskFilling", node="disk"}', value: 1}
          - {labels: '{alertname="HoldfastMemoryShort", node="memory"}', value: 1}
          - {labels: '{alertname="HoldfastClaimFilling", node="claim"}', value: 1}
          - {labels: '{alertname="HoldfastNodeFault", node="fault"}', value: 1}
