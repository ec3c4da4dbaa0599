# Prometheus rules for holdfast nodes. `groups` also serves as the spec of a PrometheusRule. See docs/tasks/monitoring.md.
groups:
  - name: holdfast
    rules:
      # The nodes that run holdfast, and not the kubelet. One that goes silent stays here while its Node exists.
      - record: holdfast:node
        expr: >-
          group by (node) (kubernetes_build_info{job="kubelet", git_version=~".*holdfast.*"})
          or last_over_time(holdfast:node[1h]) and on (node) up{job="kubelet", metrics_path="/metrics"} == 0

      # Short outages are usual at the edge, and pods run on through them.
      - alert: HoldfastNodeSilent
        expr: up{job="kubelet", metrics_path="/metrics"} == 0 and on (node) holdfast:node
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} has not answered for an hour. On the node, run: holdfast status"

      - alert: HoldfastAgentRestarting
        expr: changes(process_start_time_seconds{job="kubelet", metrics_path="/metrics"}[30m]) >= 3 and on (node) holdfast:node
        labels: {severity: warning}
        annotations:
          summary: "The agent on {{ $labels.node }} keeps restarting. There, run: journalctl -u holdfast"

      # The agent leaves out the count of pods when it cannot ask the runtime.
      - alert: HoldfastRuntimeDown
        expr: (kubelet_node_name{job="kubelet"} unless on (node) kubelet_running_pods{job="kubelet"}) and on (node) holdfast:node
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The container runtime on {{ $labels.node }} does not answer. There, run: holdfast doctor"

      # Pods still run, and the next power cut may find the node without what it needs.
      - alert: HoldfastNodeFault
        expr: holdfast_node_fault{job="kubelet"} == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} has a fault in its {{ $labels.fault }}. There, run: holdfast status"

      - alert: HoldfastPodsWaiting
        expr: >-
          sum by (node) (kubelet_active_pods{job="kubelet"}) - sum by (node) (kubelet_running_pods{job="kubelet"}) > 0
          and on (node) holdfast:node
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Pods on {{ $labels.node }} have no sandbox. There, run holdfast pods, and then holdfast why POD"

      - alert: HoldfastStartsFailing
        expr: >-
          sum by (node) (increase(kubelet_runtime_operations_errors_total{job="kubelet",
            operation_type=~"run_podsandbox|create_container|start_container"}[10m])) > 0
          and on (node) holdfast:node
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The runtime on {{ $labels.node }} keeps failing to start something. There, run: holdfast events"

      - alert: HoldfastProbeFailing
        expr: >-
          sum by (node, namespace, pod) (rate(prober_probe_total{job="kubelet", result="failed", probe_type!="Startup"}[5m])) > 0
          and on (node) holdfast:node
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "A probe keeps failing. On {{ $labels.node }}, run: holdfast why {{ $labels.namespace }}/{{ $labels.pod }}"

      # A series begins at its first eviction, which increase() does not see.
      - alert: HoldfastPodsEvicted
        expr: >-
          (increase(kubelet_evictions{job="kubelet"}[30m]) > 0
            or kubelet_evictions{job="kubelet"} unless last_over_time(kubelet_evictions{job="kubelet"}[7d] offset 30m))
          and on (node) holdfast:node
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} has evicted pods for {{ $labels.eviction_signal }}. There, run: holdfast events"

      # With the 5% that ext4 reserves, this is where images are collected by default. Pods are evicted 5% later.
      - alert: HoldfastDiskFilling
        expr: >-
          container_fs_usage_bytes{job="kubelet", id="/"} / container_fs_limit_bytes{job="kubelet", id="/"} > 0.8
          and on (node) holdfast:node
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The disk of {{ $labels.node }} is {{ $value | humanizePercentage }} full"

      - alert: HoldfastMemoryShort
        expr: >-
          max by (node) (container_memory_working_set_bytes{job="kubelet", id="/"})
            / max by (node) (machine_memory_bytes{job="kubelet"}) > 0.9
          and on (node) holdfast:node
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} uses {{ $value | humanizePercentage }} of its memory"

      - alert: HoldfastClaimFilling
        expr: >-
          kubelet_volume_stats_available_bytes{job="kubelet"} / kubelet_volume_stats_capacity_bytes{job="kubelet"} < 0.1
          and on (node) holdfast:node
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The claim {{ $labels.namespace }}/{{ $labels.persistentvolumeclaim }} has {{ $value | humanizePercentage }} free"
