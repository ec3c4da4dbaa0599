# shellcheck shell=bash
# AppArmor and SELinux, as the kernel enforces them. Part of `inside`.

# trying NAME COMMAND prints a script that notes its own label, and whether the command was allowed.
trying() {
    echo "echo \$(cat /proc/self/attr/current) \$( ($2) >/dev/null && echo allowed || echo denied) >/out/$1; $(idle)"
}

# noted NAME TEXT
noted() {
    await test -s "/var/out/$1"
    same "what $1 noted" "$(cat "/var/out/$1")" "$2"
}

# status_has POD TEXT
status_has() { ask /pods | jq -c --arg name "$1-guest-1" '.items[] | select(.metadata.name == $name).status' | grep "$2"; }

load_profile() { apparmor_parser --replace <<<"profile $1 flags=(attach_disconnected) { file, signal, unix, deny /out/guarded w, }"; }

app_armor() {
    local write="echo >/out/guarded" field="securityContext: {appArmorProfile:"
    load_profile strict
    add confined "$(trying confined "$write")" "$field {type: Localhost, localhostProfile: strict}}"
    add usual "$(trying usual "$write")" "" "$field {type: RuntimeDefault}}"
    add free "$(trying free "$write")" "$field {type: Unconfined}}" "$field {type: Localhost, localhostProfile: strict}}"
    add early "$(trying early "$write")" "" "$field {type: Localhost, localhostProfile: late}}"
    noted confined "strict (enforce) denied"
    noted usual "cri-containerd.apparmor.d (enforce) allowed"
    noted free "unconfined allowed"
    passed "AppArmor: a Localhost profile denies a write, RuntimeDefault is applied, and a container's overrides its pod's"
    await status_has early '"waiting":.*profile not found'
    [ ! -e /var/out/early ] || fail "a container ran without its profile"
    load_profile late
    noted early "late (enforce) denied"
    passed "AppArmor: a container waits for a missing profile, and its status says so"
    remove_pods
}

# A policy that allows everything, except that a container reads only files whose categories it has.
load_policy() {
    local folder=/etc/selinux/least categories
    categories=$(seq -f c%g -s ' ' 0 1023)
    mkdir -p $folder/contexts
    {
        # shellcheck disable=SC2086 # one for each word
        printf '(category %s)\n' $categories
        echo "(categoryorder ($categories))"
        cat /opt/checks/policy.cil
    } >$folder/policy.cil
    secilc --policyvers 33 --output $folder/policy --filecontext /dev/null $folder/policy.cil
    printf 'SELINUX=enforcing\nSELINUXTYPE=least\n' >/etc/selinux/config
    printf '%s = "system_u:%s:s0"\n' process system_r:container_t file object_r:container_file_t \
        >$folder/contexts/lxc_contexts
    mountpoint -q /sys/fs/selinux || mount -t selinuxfs selinuxfs /sys/fs/selinux
    dd if=$folder/policy of=/sys/fs/selinux/load bs=16M status=none
    echo 1 >/sys/fs/selinux/enforce
}

label_of() { stat --format %C "$1"; }

enforce_se_linux() {
    load_policy
    systemctl restart containerd
}

se_linux() {
    remove_pods
    enforce_se_linux
    local ours="securityContext: {seLinuxOptions: {level: \"s0:c1,c2\"}}" before own
    before=$(label_of /var/out)
    volume="emptyDir: {}" add owner "echo mine >/own/file; $(trying owner "cat /own/file")" "" "$ours"
    noted owner "system_u:system_r:container_t:s0:c1,c2 allowed"
    own=/var/lib/kubelet/pods/$(uid_of owner)/volumes/kubernetes.io~empty-dir/own
    same "the emptyDir's label" "$(label_of "$own")" system_u:object_r:container_file_t:s0:c1,c2
    volume="hostPath: {path: $own}" add stranger "$(trying stranger "cat /own/file")" \
        "securityContext: {seLinuxOptions: {type: other_t, level: \"s0:c3,c4\"}}" "$ours"
    noted stranger "system_u:system_r:other_t:s0:c3,c4 denied"
    same "the hostPath's label" "$(label_of /var/out)" "$before"
    passed "SELinux: containers and emptyDirs get their labels, a hostPath keeps its own, and another level is denied"
}
