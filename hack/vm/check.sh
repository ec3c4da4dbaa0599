# shellcheck shell=bash
# Assertions and manifests, for the host's side and the guest's.

fail() {
    echo "FAILED: $*" >&2
    exit 1
}

passed() { echo "ok: $*"; }

# same WHAT FOUND EXPECTED
same() { [ "$2" = "$3" ] || fail "$1 is '$2', and should be '$3'"; }

# answer COMMAND... tries it until it succeeds, for as long as emulation on a busy machine may need, and prints what it
# then printed.
answer() {
    local end=$((SECONDS + 900)) said
    until said=$("$@" 2>&1); do
        ((SECONDS < end)) || fail "waited in vain for: $*: $said"
        sleep 3
    done
    echo "$said"
}

await() { answer "$@" >/dev/null; }

# manifest NAME SCRIPT [CONTAINER-FIELDS [POD-FIELDS]] prints a pod, which has the guest's /var/out as /out.
# The script is one line with no single quote, and the fields are YAML in flow style.
manifest() {
    cat <<YAML
---
{apiVersion: v1, kind: Pod, metadata: {name: $1}, spec: {${4:+$4,}
 volumes: [{name: out, hostPath: {path: /var/out, type: DirectoryOrCreate}}${volume:+, {name: own, $volume\}}],
 containers: [{name: main, image: "localhost/busybox:1", command: [sh, -c, '$2'], ${3:+$3,}
  volumeMounts: [{name: out, mountPath: /out}${volume:+, {name: own, mountPath: /own\}}]}]}}
YAML
}

idle() { echo 'trap exit TERM; sleep 1d & wait'; }

# stopping NAME SECONDS prints a script that notes its start, the stop signal, and its end so much later.
stopping() {
    echo "trap \"echo $1 told >>/out/order; sleep $2; echo $1 ended >>/out/order; exit\" TERM;" \
        "touch /out/$1; sleep 1d & wait"
}

# hold MEBIBYTES prints the start of a script, which takes that much anonymous memory and keeps it. The kernel
# would drop pages of zeros.
hold() { echo "dd if=/dev/urandom bs=$1M count=1 iflag=fullblock | sleep 1d &"; }

boot_id=/proc/sys/kernel/random/boot_id
# shellcheck disable=SC2034 # both sides name iSCSI targets with it
targets=iqn.2020-01.test.holdfast

# noting_boots NAME prints a script that adds this boot's id to a file of its volume, and shows the file as /out/NAME.
noting_boots() { echo "cat $boot_id >>/own/boots && sync /own/boots /own && cp /own/boots /out/$1; $(idle)"; }
