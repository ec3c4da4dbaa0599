# shellcheck shell=bash
# The summary and cAdvisor's series, held against the kernel's own files. Part of `inside`.

working_set() { echo $(($(cat "$1/memory.current") - $(figure "$1/memory.stat" inactive_file))); }

# summary_agrees CGROUP FILTER, where the filter picks that cgroup's entry.
summary_agrees() {
    local found
    found=$(ask /stats/summary | jq -r "$2"' | [.cpu | .usageCoreNanoSeconds, .psi.some.total] +
        [.memory | .usageBytes, .workingSetBytes, .rssBytes, .availableBytes, .pageFaults] | join(" ")')
    local expected=(
        $(($(figure "$1/cpu.stat" usage_usec) * 1000)) "$(sed -n 's/^some.*total=//p' "$1/cpu.pressure")"
        "$(cat "$1/memory.current")" "$(working_set "$1")" "$(figure "$1/memory.stat" anon)"
        $(($(cat "$1/memory.max") - $(working_set "$1"))) "$(figure "$1/memory.stat" pgfault)"
    )
    same "the summary of $1" "$found" "${expected[*]}"
}

# series_is PAGE NAME VALUE [SCALE] looks at the one series of that name.
series_is() {
    same "$2" "$(awk -v "name=container_$2{" -v "scale=${4:-1}" \
        'index($0, name) == 1 { printf "%.0f", $(NF - 1) * scale }' <<<"$1")" "$3"
}

cadvisor_agrees() {
    local page
    page=$(ask /metrics/cadvisor | grep -F "container=\"main\"" | grep -F "id=\"${1#/sys/fs/cgroup}\"")
    series_is "$page" cpu_usage_seconds_total "$(figure "$1/cpu.stat" usage_usec)" 1000000
    series_is "$page" cpu_cfs_throttled_periods_total "$(throttles "$1")"
    series_is "$page" cpu_cfs_throttled_seconds_total "$(figure "$1/cpu.stat" throttled_usec)" 1000000
    series_is "$page" memory_working_set_bytes "$(working_set "$1")"
    series_is "$page" memory_cache "$(figure "$1/memory.stat" file)"
    series_is "$page" memory_max_usage_bytes "$(cat "$1/memory.peak")"
    series_is "$page" fs_writes_bytes_total "$(sed -n 's/.* wbytes=\([0-9]*\).*/\1/p' "$1/io.stat")"
    series_is "$page" threads "$(cat "$1/pids.current")"
    series_is "$page" spec_memory_limit_bytes $((96 << 20))
    series_is "$page" spec_cpu_quota 50000
}

figures() {
    configure </dev/null
    add meter "$(hold 16) dd if=/dev/zero of=/out/filler bs=1M count=8 conv=fsync; touch /out/meter; $(idle)" \
        "resources: {limits: {cpu: 500m, memory: 96Mi}}"
    await test -e /var/out/meter
    local scope pod='.pods[] | select(.podRef.name == "meter-guest-1")'
    scope=$(scope_of meter)
    await counted "$scope/memory.stat" inactive_file
    # The figures stand still once the container has gone to sleep.
    await summary_agrees "$scope" "$pod | .containers[0]"
    await summary_agrees "$(slice_of meter)" "$pod"
    await cadvisor_agrees "$scope"
    passed "a pod's figures in /stats/summary and /metrics/cadvisor are the kernel's"

    # The root of cgroup v2 has no memory.current, so the node's figures come another way.
    local before after summary
    before=$(figure /sys/fs/cgroup/cpu.stat usage_usec)
    summary=$(ask /stats/summary)
    after=$(figure /sys/fs/cgroup/cpu.stat usage_usec)
    local claim
    for claim in \
        ".node.cpu.usageCoreNanoSeconds / 1000 | $before <= . and . <= $after" \
        ".node.memory | .workingSetBytes + .availableBytes == $(meminfo MemTotal)" \
        ".node.memory.workingSetBytes > ([.node.systemContainers[].memory.rssBytes] | add)" \
        '[.node.systemContainers[] | select(.memory.workingSetBytes > 0).name] == ["kubelet", "runtime", "pods"]' \
        "$pod | .containers[0].memory.rssBytes >= $((16 << 20))"; do
        jq -e "$claim" <<<"$summary" >/dev/null || fail "the summary belies $claim: $summary"
    done
    passed "the summary has the node, the agent and the runtime"
    remove_pods
}
