# shellcheck shell=bash
# NFS, iSCSI and the bundled driver. Part of `inside`.
# shellcheck disable=SC2154 # check.sh sets what both sides use

open_access=$'authentication: {webhook: {enabled: false}}\nauthorization: {mode: AlwaysAllow}'

# await_boots IDS POD...
await_boots() {
    local name
    for name in "${@:2}"; do await holds "/var/out/$name" "$1"; done
}

pid_of() { ctr --namespace k8s.io tasks list | awk -v "id=$(answer running "$1")" '$1 == id { print $2 }'; }

# mounted_with POD TYPE OPTION... is about the pod's /own.
mounted_with() {
    local type options option
    read -r type options < <(findmnt --task "$(pid_of "$1")" --noheadings --output FSTYPE,OPTIONS --mountpoint /own)
    same "the filesystem of $1" "$type" "$2"
    for option in "${@:3}"; do [[ ,$options, = *,$option,* ]] || fail "$1 has the options $options, without $option"; done
}

# takes POD SIZE
takes() { fallocate --length "$2" "/proc/$(pid_of "$1")/root/own/fill"; }

# The first sector of a pod's device, as the target has it now.
sector_of() { dd "if=/proc/$(pid_of "$1")/root/dev/own" bs=4096 count=1 iflag=direct status=none | tr -d '\0'; }

is_unmounted() { ! grep "$1" /proc/mounts; }

no_volume_remains() {
    is_clean && is_unmounted ' /var/lib/kubelet/' && ! compgen -G '/sys/class/iscsi_session/*' && ! losetup | grep .
}

static_volumes() {
    local export="server: 10.203.0.1, path: /srv/static"
    volume="nfs: {$export}" add writer "$(noting_boots writer)"
    # The server sees one client, so it would not tell a reader that came first of the writer's change.
    volume="nfs: {$export, readOnly: true}" add reader \
        "until grep -qf $boot_id /out/writer; do sleep 3; done; touch /own/new 2>/out/refusal; cp /own/boots /out/reader; $(idle)"
    volume="iscsi: {targetPortal: 10.203.0.1, iqn: '$targets:open', lun: 1, fsType: ext4}" add disk "$(noting_boots disk)"
    systemctl --quiet enable holdfast
    # No controller attaches volumes here.
    configure <<<"$open_access"$'\nenableControllerAttachDetach: false'
    sync
    await_boots "$(cat "$boot_id")" writer reader disk
    mounted_with writer nfs4 rw
    mounted_with disk ext4 rw
    same "the export" "$(cat /srv/static/boots)" "$(cat "$boot_id")"
    same "the reader's write" "$(cat /var/out/refusal)" "touch: /own/new: Read-only file system"
    passed "static pods write to an NFS export and to a LUN that was blank, and another only reads the export"
}

# static_volumes_again IDS
static_volumes_again() {
    await_boots "$1" writer reader disk
    passed "both have their data after a power cut"
    remove_pods
    await no_volume_remains
    same "the LUN" "$(debugfs -R 'cat boots' /srv/open.lun 2>/dev/null)" "$1"
    same "the export" "$(cat /srv/static/boots)" "$1"
    passed "the mounts and the session go with the pods, and the servers have the data"
}

# service NAME COMMAND...
service() {
    printf '[Unit]\nStartLimitIntervalSec=0\n[Service]\nExecStart=%s\nRestart=always\n[Install]\nWantedBy=multi-user.target\n' \
        "${*:2}" >"/etc/systemd/system/$1.service"
}

# Needs kubelet.conf and csi.conf in /etc/kubernetes.
join_with_driver() {
    local socket=/var/lib/kubelet/plugins/csi.holdfast.local/csi.sock
    service driver holdfast-csi driver --node guest-1 --provision --kubeconfig /etc/kubernetes/csi.conf
    service registrar holdfast-csi registrar --csi-address $socket --kubelet-registration-path $socket \
        --plugin-registration-path /var/lib/kubelet/plugins_registry --timeout 5m
    configure --kubeconfig=/etc/kubernetes/kubelet.conf <<<"$open_access"
    systemctl --quiet enable --now driver registrar
    sync
}
