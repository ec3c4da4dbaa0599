# shellcheck shell=bash
# The packages, under the pod `till`, which serves the boots that it has started in. Part of `inside`.
# shellcheck disable=SC2154 # check.sh sets $boot_id

property() { systemctl show --value --property "$1" holdfast; }

# put_package deb|rpm VERSION. The guest's RPM database knows nothing of its libraries.
put_package() {
    case $1 in
    deb) apt-get install -qq --yes --allow-downgrades "/opt/packages/holdfast_$2_amd64.deb" ;;
    rpm) rpm --upgrade --oldpackage --nodeps "/opt/packages/holdfast-$2-1.x86_64.rpm" ;;
    esac >/dev/null
}

version_of() {
    case $1 in
    deb) dpkg-query --show --showformat '${Version}' holdfast ;;
    rpm) rpm --query --queryformat '%{VERSION}' holdfast ;;
    esac
}

first_install() {
    systemd-run --quiet --unit kubelet sleep infinity
    put_package deb 1.0.0
    systemd-analyze verify --man=no holdfast.service
    same "the agent" "$(property ActiveState) $(property UnitFileState)" "inactive disabled"
    same "the kubelet" "$(systemctl is-active kubelet)" active
    passed "the .deb installs, starts nothing, and leaves a kubelet running"
}

starts() { curl -fsS --max-time 60 "http://$(cat /root/address)/starts"; }

pod_state() { echo "$(running till) $(starts)"; }

# note_pod ADDRESS
note_pod() {
    echo "$1" >/root/address
    await starts
    pod_state >/root/pod
}

is_undisturbed() { same "the pod's container and starts $1" "$(pod_state)" "$(cat /root/pod)"; }

is_ready() { ask /pods | jq -e '.items[0].status.containerStatuses[0].ready'; }

# has_adopted WHEN: a new agent that knows the pod to be well has had its chance to restart it.
has_adopted() {
    await is_ready
    is_undisturbed "$1"
}

change_versions() {
    local version before
    for version in 1.1.0 1.0.0; do
        before=$(property MainPID)
        put_package "$1" $version
        same "the version" "$(version_of "$1")" $version
        [ "$(property MainPID)" != "$before" ] || fail "the agent was not restarted for $version"
        # The link to a file that has been replaced says so.
        same "the agent's program" "$(readlink "/proc/$(property MainPID)/exe")" /usr/bin/holdfast
        same "the unit" "$(property UnitFileState)" enabled
        has_adopted "under $version"
    done
    passed "the $1 is upgraded and rolled back, and the pod does not restart"
}

is_restarted() { [ "$(property NRestarts) $(property ActiveState)" = "1 active" ]; }

bites() { journalctl --unit holdfast --boot --output cat | grep -c 'Watchdog timeout' || true; }

stop_and_freeze() {
    systemctl stop holdfast
    is_undisturbed "with the agent stopped"
    put_package deb 1.1.0
    same "an agent that was stopped before an upgrade" "$(property ActiveState)" inactive
    systemctl start holdfast
    has_adopted "after a stop"
    passed "stopping the agent leaves the pod running, and an upgrade does not start it"

    sleep 75
    same "the watchdog's bites of a sound agent" "$(bites)" 0
    kill -STOP "$(property MainPID)"
    await is_restarted
    same "the watchdog's bites" "$(bites)" 1
    has_adopted "after the watchdog's bite"
    passed "the watchdog spares a sound agent and restarts a frozen one, and the pod does not restart"
}

has_started_twice() { [ "$(starts | sed 1d)" = "$(cat "$boot_id")" ]; }

runs_after_boot() {
    await has_started_twice
    same "the network's waiter" "$(systemctl list-dependencies --after --plain holdfast | grep -c network-online)" 0
    pod_state >/root/pod
}

# Volumes, manifests, settings and credentials.
users_data() {
    sha256sum /var/lib/kubelet/pods/*/volumes/*/own/starts /var/out/ledger /var/lib/kubelet/{config.yaml,pki/*} \
        /etc/kubernetes/{kubelet.conf,pki/ca.crt,manifests/.draft} /etc/default/holdfast /etc/holdfast/holdfast.yaml
}

remove_package() {
    local before
    echo sold | tee /var/out/ledger >/etc/kubernetes/manifests/.draft
    before=$(users_data)
    case $1 in
    deb) apt-get purge -qq --yes holdfast >/dev/null ;;
    rpm) rpm --erase holdfast ;;
    esac
    same "the unit" "$(property LoadState) $(property ActiveState)" "not-found inactive"
    same "what is left of the package" "$(find /usr/bin /usr/share /etc/systemd/system -maxdepth 3 -name '*holdfast*')" ""
    same "the users' data" "$(users_data)" "$before"
    is_undisturbed "with the $1 removed"
    passed "removing the $1 stops the agent, and keeps the pod, its volumes, the settings and the credentials"
}

from_rpm() {
    put_package rpm 1.0.0
    same "the agent" "$(property ActiveState)" inactive
    systemctl --quiet enable --now holdfast
    has_adopted "under the RPM"
    change_versions rpm
    remove_package rpm
}
