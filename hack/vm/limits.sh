# shellcheck shell=bash
# Limits on CPU, memory, processes, swap and huge pages. Part of `inside`.

# counted FILE KEY: whether a counter is above zero.
counted() { grep -q "^$2 [1-9]" "$1"; }

throttles() { figure "$1/cpu.stat" nr_throttled; }

is_throttled() { (($(throttles "$1") >= $2)); }

add_swap() {
    fallocate -l 256M /var/swap
    chmod 600 /var/swap
    mkswap -q /var/swap
    swapon /var/swap
}

# swap_share REQUEST prints what LimitedSwap gives for it, in whole pages.
swap_share() { echo $(($1 * $(meminfo SwapTotal) / $(meminfo MemTotal) / 4096 * 4096)); }

# swap_out POD BYTES presses on its container's memory, and says whether so much is then in swap.
swap_out() {
    local scope
    scope=$(scope_of "$1")
    echo $(($2 * 2)) >"$scope/memory.reclaim" || true
    (($(cat "$scope/memory.swap.current") >= $2))
}

limits() {
    local pods=/sys/fs/cgroup/kubepods.slice
    systemctl start kubepods-besteffort-pod5e1f.slice reserved.slice
    configure <<YAML
podPidsLimit: 64
kubeReserved: {cpu: 100m, memory: 128Mi, pid: "1000"}
kubeReservedCgroup: /reserved.slice
enforceNodeAllocatable: [pods, kube-reserved]
YAML
    add hog "touch /out/hog; until [ -e /out/grow ]; do sleep 1; done; tail /dev/zero; touch /out/survived" \
        "resources: {limits: {cpu: 700m, memory: 48Mi}}" "restartPolicy: Never, overhead: {memory: 8Mi}"
    add spinner "trap exit TERM; touch /out/spinner; until [ -e /out/spin ]; do sleep 1; done; while :; do :; done" \
        "resources: {requests: {cpu: 100m}, limits: {cpu: 255m}}"
    add forker "(for i in \$(seq 99); do sleep 5m & done) 2>/out/forker; $(idle)" "" "terminationGracePeriodSeconds: 1"
    await test -e /var/out/hog -a -e /var/out/spinner -a -s /var/out/forker
    local hog spinner forker
    hog=$(slice_of hog) spinner=$(slice_of spinner) forker=$(slice_of forker)
    same "the classes" "${hog%/*} ${spinner%/*} ${forker%/*}" \
        "$pods $pods/kubepods-burstable.slice $pods/kubepods-besteffort.slice"

    systemctl daemon-reload
    same "the memory of all pods" "$(cat "$pods"/memory.max)" $(($(meminfo MemTotal) - (128 << 20)))
    same "the weight of all pods" "$(cat "$pods"/cpu.weight)" 36
    same "the reserved memory" "$(cat /sys/fs/cgroup/reserved.slice/memory.max)" $((128 << 20))
    same "the pod's memory" "$(cat "$hog/memory.max")" $((56 << 20))
    # The second figure is as systemd rounds it.
    grep -qxE '(25500|26000) 100000' "$spinner/cpu.max" || fail "the pod's quota is $(cat "$spinner/cpu.max")"
    same "the pod's controllers" "$(grep -owE 'cpu|cpuset|memory|hugetlb|pids' "$hog/cgroup.controllers" | wc -l)" 5
    passed "slices have the kubelet's names and figures, and keep them when systemd reloads"

    grep -q "can't fork" /var/out/forker || fail "the pod could fork without end"
    same "the pod's most processes" "$(cat "$forker/pids.peak")" 64
    passed "the PID limit bites"
    touch /var/out/grow
    await counted "$pods"/memory.events oom_group_kill
    await test ! -e "$hog"
    [ ! -e /var/out/survived ] || fail "a process outlived its container's OOM kill"
    passed "the memory limit bites, and takes the whole container"
    local before
    before=$(throttles "$spinner")
    touch /var/out/spin
    await is_throttled "$spinner" $((before + 20))
    passed "the CPU limit bites"

    remove_pods
    passed "nothing is left of deleted pods, nor of a stray slice"
}

# protection FOLDER...
protection() { for folder; do cat "$folder"/memory.{min,low,high}; done | numfmt --invalid=ignore --to=iec | xargs; }

memory_qos() {
    configure <<<$'memoryThrottlingFactor: 0.5\nmemoryReservationPolicy: TieredReservation'
    add sure "touch /out/sure; $(idle)" "resources: {limits: {cpu: 500m, memory: 64Mi}}"
    add elastic "touch /out/elastic; $(idle)" "resources: {requests: {memory: 32Mi}, limits: {memory: 64Mi}}"
    await test -e /var/out/sure -a -e /var/out/elastic
    systemctl daemon-reload
    same "the Guaranteed container and pod" "$(protection "$(scope_of sure)"/{.,..})" "64M 0 max 64M 0 max"
    same "the Burstable container, pod, class and root" "$(protection "$(scope_of elastic)"/{.,..,../..,../../..})" \
        "0 32M 48M 0 32M max 0 32M max 96M 32M max"
    passed "memory QoS protects requests at each level, and throttles short of the limit"
    remove_pods
}

swap_and_huge_pages() {
    add_swap
    echo 4 >/proc/sys/vm/nr_hugepages
    configure <<<$'failSwapOn: false\nsingleProcessOOMKill: true'
    local own="cd /sys/fs/cgroup; cat memory.swap.max memory.oom.group"
    local take="for size in 4 6; do fallocate -l \${size}M /own/file && echo got || echo refused; done"
    volume="emptyDir: {medium: HugePages}" add huge "($own; $take) | xargs >/out/huge; $(idle)" \
        "resources: {limits: {memory: 64Mi, hugepages-2Mi: 4Mi}}"
    volume="emptyDir: {medium: Memory}" add swapless "$(idle)"
    await test -s /var/out/huge
    same "the pod of huge pages" "$(cat /var/out/huge)" "0 0 got refused"
    await grep -q 'empty-dir/own tmpfs .*noswap' /proc/mounts
    passed "huge pages are given up to their limit, and memory volumes stay out of swap"
    remove_pods
    await holds /sys/kernel/mm/hugepages/hugepages-2048kB/free_hugepages 4
    passed "huge pages return when their pod goes"
}
