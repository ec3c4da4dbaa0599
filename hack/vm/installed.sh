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

# The agent's lines of this boot, each after its priority.
logged() {
    journalctl --boot --all --output json SYSLOG_IDENTIFIER=holdfast _TRANSPORT=stdout | jq -r '"\(.PRIORITY) \(.MESSAGE)"'
}

priorities_of() { logged | grep -F -- "$1" | cut -c 1 | sort -u; }

# has_priority NUMBER WORDS
has_priority() { same "the priority of '$2'" "$(answer priorities_of "$2")" "$1"; }

# For an agent that has been stopped once in this boot.
journal() {
    ! systemd-run --quiet --wait --collect /usr/bin/holdfast agent --max-pods=many || fail "a bad flag was taken"
    has_priority 3 --max-pods
    echo '{' >"$manifests/broken.yaml"
    has_priority 4 broken.yaml
    rm "$manifests/broken.yaml"
    has_priority 6 "stopping; pods keep running"
    holdfast log-level debug >/dev/null
    await curl -sk https://127.0.0.1:10250/pods
    has_priority 7 "refused a caller"
    holdfast log-level info >/dev/null
    same "the lines that start with a time, a level or a priority of their own" \
        "$(logged | grep -E '^. +([0-9]{4}-[0-9]{2}-|(ERROR|WARN|INFO|DEBUG) |<[0-9]>)' || true)" ""
    passed "the journal has each of the agent's levels as a priority, and no second time"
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

from_tarball() {
    tar -C /usr/local --strip-components=1 --no-overwrite-dir -xf /opt/packages/holdfast-1.0.0-linux-amd64.tar
    systemctl daemon-reload
    systemctl --quiet enable --now holdfast
    same "the agent's program" "$(readlink "/proc/$(property MainPID)/exe")" /usr/local/bin/holdfast
    has_adopted "under the tarball"
    passed "the tarball's unit starts its agent, which adopts the pod"
}

leave() {
    local said
    said=$(holdfast reset --force)
    [[ $said == *"Removed 1 pod."* && $said != *Warning* ]] || fail "the reset said: $said"
    same "the agent" "$(property ActiveState) $(property UnitFileState)" "inactive disabled"
    await is_clean
    same "the pods' cgroup" "$(find /sys/fs/cgroup -maxdepth 1 -name 'kubepods*')" ""
    same "what is left of the node's files" "$(find /etc/kubernetes /var/lib/kubelet -type f -o -type l)" "$manifests/.draft"
    same "the flags" "$(cat /etc/default/holdfast)" ""
    same "the users' data" "$(cat /var/out/ledger /etc/holdfast/holdfast.yaml)" $'sold\ncni: {builtIn: true}'
    passed "a reset disables the agent, removes the pod and the credentials, and keeps the users' data"
}
