# shellcheck shell=bash
# Shutdowns. Part of `inside`.

holds_lock() { systemd-inhibit --list | grep 'holdfast.*shutdown.*delay'; }

# logind announces this like any shutdown, and takes that back when it finds the host still up at the job's end.
halt_in_vain() {
    printf '[Unit]\nDescription=A halt that stops nothing\n' >/run/systemd/system/halt.target
    systemctl daemon-reload
    systemctl halt
}

await_shutdown() {
    configure <<YAML
failSwapOn: false
shutdownGracePeriodByPodPriority:
  - {priority: 0, shutdownGracePeriodSeconds: 300}
  - {priority: 1000, shutdownGracePeriodSeconds: 20}
  - {priority: 2000000000, shutdownGracePeriodSeconds: 300}
YAML
    local long="terminationGracePeriodSeconds: 3000"
    # Longer than logind waits unless it is told otherwise.
    add low "$(stopping low 40)" "" "$long"
    add stubborn "$(stopping stubborn 2000)" "" "priority: 1000, $long"
    add critical "$(stopping critical 2)" "" "priorityClassName: system-node-critical, $long"
    await test -e /var/out/low -a -e /var/out/stubborn -a -e /var/out/critical
    await holds_lock
}
