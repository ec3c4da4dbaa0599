# shellcheck shell=bash
# Makes, boots and reaches guests. Sourced inside hack/vm-test's namespaces, with its folder and the programs' as
# arguments. Guest N is named guest-N, at 10.203.0.N.

work=$1
built=$2
disk=$work/mounted
declare -A emulator
runtime=$HOLDFAST_TOOLS/containerd-1.7/usr/bin

note() { echo "== $*" >&2; }
# shellcheck source=hack/vm/check.sh
source hack/vm/check.sh

ip link set lo up
ip link add guests up type bridge
ip address add 10.203.0.254/24 dev guests
mkdir -p "$disk"
[ -e "$work/key" ] || ssh-keygen -q -t ed25519 -N '' -f "$work/key"

# put PATH writes standard input to a file on the open disk.
put() {
    mkdir -p "$(dirname "$disk$1")"
    cat >"$disk$1"
}

# pod_network N
pod_network() {
    cat <<JSON
{"cniVersion": "1.0.0", "name": "pods", "plugins": [{"type": "bridge", "bridge": "pods0", "isDefaultGateway": true,
 "ipam": {"type": "host-local", "ranges": [[{"subnet": "10.204.$1.0/24"}]]}}]}
JSON
}

# open_disk N makes a guest's disk and leaves it mounted, with holdfast installed and the runtime configured.
open_disk() {
    cp --sparse=always "$HOLDFAST_TOOLS/guest/disk" "$work/$1.disk"
    mount -o loop "$work/$1.disk" "$disk"
    install "$built"/{holdfast,holdfast-cni} "$disk/usr/local/bin"
    # Debian's runc copies itself at each start, and the emulator must translate every copy anew.
    install "$HOLDFAST_TOOLS/runc/bin/runc" "$disk/usr/sbin"
    cp -r hack/vm "$disk/opt/checks"
    put /root/.ssh/authorized_keys <"$work/key.pub"
    echo "guest-$1" | put /etc/hostname
    printf '127.0.0.1 localhost\n10.203.0.%s guest-%s\n' "$1" "$1" | put /etc/hosts
    printf '%032x\n' "$1" | put /etc/machine-id
    put /etc/resolv.conf </dev/null
    echo net.ipv4.ip_forward=1 | put /etc/sysctl.d/pods.conf
    printf '[Match]\nName=eth0\n[Network]\nAddress=10.203.0.%s/24\nGateway=10.203.0.254\n' "$1" |
        put /etc/systemd/network/uplink.network
    # Emulation can be slower than any of systemd's own limits allows.
    printf '[Manager]\nDefaultTimeoutStartSec=15min\nDefaultDeviceTimeoutSec=15min\n' |
        put /etc/systemd/system.conf.d/slow.conf
    # No check needs these. The first alone, which compiles Debian's own profiles, would double the time to boot.
    local unit
    for unit in apparmor ldconfig systemd-journal-catalog-update e2scrub_reap getty-static serial-getty@ttyS0; do
        ln -s /dev/null "$disk/etc/systemd/system/$unit.service"
    done
    # A part that needs one of these starts it.
    rm -f "$disk"/etc/systemd/system/*.wants/{nfs-*,rpcbind.service,tgt.service,open-iscsi.service,iscsid.service}
    mkdir -p "$disk/opt/cni" "$disk/etc/kubernetes/manifests"
    cp -r "$disk/usr/lib/cni" "$disk/opt/cni/bin"
    pod_network "$1" | put /etc/cni/net.d/10-pods.conflist
    put /etc/containerd/config.toml <<TOML
version = 2
[timeouts]
  "io.containerd.timeout.shim.cleanup" = "5m"
  "io.containerd.timeout.shim.load" = "5m"
  "io.containerd.timeout.shim.shutdown" = "5m"
  "io.containerd.timeout.task.state" = "5m"
[plugins."io.containerd.grpc.v1.cri"]
  enable_selinux = true
  sandbox_image = "registry.k8s.io/pause:3.10.2"
  disable_hugetlb_controller = false
# Debian's build looks in /usr/lib/cni.
[plugins."io.containerd.grpc.v1.cri".cni]
  bin_dir = "/opt/cni/bin"
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
  runtime_type = "io.containerd.runc.v2"
  options = {SystemdCgroup = true}
TOML
    if [ "${HOLDFAST_SHIM:-}" != stock ]; then
        install "$built/containerd-shim-holdfast-v2" "$disk/usr/local/sbin"
        cat >>"$disk/etc/containerd/config.toml" <<TOML
  runtime_path = "/usr/local/sbin/containerd-shim-holdfast-v2"
  pod_annotations = ["holdfast.sandbox.apart", "holdfast.sandbox.bare"]
TOML
    fi
    open_store
    local tree=$work/busybox busybox=$HOLDFAST_TOOLS/busybox/bin/busybox applet
    mkdir -p "$tree/bin"
    for applet in $("$busybox" --list); do ln -sf busybox "$tree/bin/$applet"; done
    install "$busybox" "$tree/bin/busybox"
    add_image localhost/busybox:1 "$tree" '["sh"]'
    add_image registry.k8s.io/pause:3.10.2 "$tree" '["sleep", "3650d"]'
}

# The guest's version of containerd unpacks its images here, where that is not emulated.
open_store() {
    printf 'version = 2\ndisabled_plugins = ["io.containerd.grpc.v1.cri", "io.containerd.internal.v1.opt"]\n' \
        >"$work/store.toml"
    "$runtime/containerd" --config "$work/store.toml" --root "$disk/var/lib/containerd" --state "$work/store" \
        --address "$work/store.sock" >>"$work/store.log" 2>&1 &
    store=$!
    await test -S "$work/store.sock"
}

# image_archive NAME FOLDER COMMAND [ARCHITECTURE] prints one. The command is JSON.
image_archive() {
    local folder=$work/image
    mkdir "$folder"
    tar -C "$2" -cf "$folder/layer.tar" .
    printf '{"os": "linux", "architecture": "%s", "config": {"Env": ["PATH=/bin"], "Cmd": %s},
        "rootfs": {"type": "layers", "diff_ids": ["sha256:%s"]}}' \
        "${4:-amd64}" "$3" "$(sha256sum <"$folder/layer.tar" | cut -d' ' -f1)" >"$folder/config.json"
    printf '[{"Config": "config.json", "RepoTags": ["%s"], "Layers": ["layer.tar"]}]' "$1" >"$folder/manifest.json"
    tar -C "$folder" -c layer.tar config.json manifest.json
    rm -r "$folder"
}

import_image() { "$runtime/ctr" --address "$work/store.sock" --namespace k8s.io images import - >>"$work/store.log"; }

add_image() { image_archive "$@" | import_image; }

close_disk() {
    kill "$store"
    wait "$store"
    umount "$disk"
}

plug() {
    ip link show "tap$1" &>/dev/null || ip tuntap add "tap$1" mode tap
    ip link set "tap$1" up master guests
}

# boot N MEBIBYTES [KERNEL-OPTIONS] starts a guest, and does not wait for it.
boot() {
    note "booting guest-$1"
    plug "$1"
    local options="root=/dev/vda rw console=ttyS0 quiet net.ifnames=0 mitigations=off cryptomgr.notests tsc=reliable"
    options+=" systemd.service_watchdogs=0 systemd.mask=timers.target systemd.wants=systemd-networkd.service"
    # The emulator can use its translations again where code keeps its address.
    options+=" norandmaps init_on_alloc=0 ${3:-}"
    # The guest's clock counts its instructions while it works, so a busy host makes it slow but trips none of its
    # timeouts. Some cannot be set, such as containerd's 10 s to handle an exit.
    qemu-system-x86_64 -accel tcg -icount shift=0 -nodefaults -display none -machine q35 -m "$2" \
        -kernel "$HOLDFAST_TOOLS/guest/kernel" -initrd "$HOLDFAST_TOOLS/guest/initrd" \
        -append "$options" -serial "file:$work/guest-$1.log" \
        -drive "file=$work/$1.disk,format=raw,if=virtio,cache=unsafe" -device virtio-rng-pci \
        -netdev "tap,id=uplink,ifname=tap$1,script=no,downscript=no" \
        -device "virtio-net-pci,netdev=uplink,romfile=,mac=02:00:00:00:00:0$1" &
    emulator[$1]=$!
}

# on N COMMAND... runs a command in a guest, over one shared connection.
on() {
    local guest=10.203.0.$1
    shift
    ssh -F none -i "$work/key" -o BatchMode=yes -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null \
        -o LogLevel=ERROR -o ControlMaster=auto -o ControlPersist=yes -o "ControlPath=$work/%h.ssh" \
        "root@$guest" -- "${*@Q}"
}

# link_guests on|off: whether the two can reach each other. This side reaches both either way.
link_guests() {
    local tap
    for tap in tap1 tap2; do bridge link set dev $tap isolated "$([ "$1" = on ] && echo off || echo on)"; done
}

is_off() { ! kill -0 "${emulator[$1]}" 2>/dev/null; }

# Shuts a guest down through logind, as a user or a power button does.
power_off() {
    on "$1" systemctl poweroff || true
    await is_off "$1"
}

# Ends a guest with no warning. What it has not written to its disk is lost.
cut_power() {
    ssh -F none -q -S "$work/10.203.0.$1.ssh" -O exit guest || true
    kill -KILL "${emulator[$1]}"
    wait "${emulator[$1]}" 2>/dev/null || true
}

keep_journals() {
    local number
    for number in "${!emulator[@]}"; do
        is_off "$number" || on "$number" journalctl --no-pager >"$work/journal-$number.log" || true
    done
}
trap keep_journals EXIT
