# shellcheck shell=bash
# What the commands in this folder need of the machine. Sourced; it leaves the checkout as the working folder.

cd "$(dirname "${BASH_SOURCE[0]}")/.." || exit 1
export HOLDFAST_TOOLS=${HOLDFAST_TOOLS:-$HOME/.cache/holdfast}
# sudo's own PATH leaves out the usual place of Go.
PATH=$PATH:/usr/sbin:/sbin:/usr/local/go/bin
# shellcheck disable=SC2034 # the commands use it
target=$(realpath -m "${CARGO_TARGET_DIR:-target}")

die() {
    echo "${0##*/}: $*" >&2
    exit 1
}

note() { echo "== $*" >&2; }

[ "$(id -u)" = 0 ] || die "namespaces and packages need root; run: sudo $0"
command -v apt-get >/dev/null || die "this needs Debian or Ubuntu"
mkdir -p "$HOLDFAST_TOOLS"
caller=${SUDO_USER:-root}
caller_home=$(getent passwd "$caller" | cut -d: -f6)

# Rust belongs to whoever called sudo, and so must every file that it writes in their home or checkout.
as_caller() {
    local path=${CARGO_HOME:-$caller_home/.cargo}/bin:$PATH
    if [ "$caller" = root ]; then
        PATH=$path "$@"
    else
        runuser -u "$caller" -- env HOME="$caller_home" PATH="$path" "$@"
    fi
}

need_rust() {
    as_caller cargo --version >/dev/null 2>&1 || die "$caller has no Rust; install it with rustup"
}

# So that root's Cargo writes nothing in the caller's checkout or home, it borrows only their settings, and has a
# home and a target folder of its own.
borrow_cargo() {
    [ "$caller" != root ] || return 0
    local settings=${CARGO_HOME:-$caller_home/.cargo} file
    export CARGO_HOME=$HOLDFAST_TOOLS/cargo CARGO_TARGET_DIR=$HOLDFAST_TOOLS/target
    mkdir -p "$CARGO_HOME"
    rm -f "$CARGO_HOME"/{config,config.toml,credentials.toml}
    for file in "$settings"/{config,config.toml,credentials.toml}; do
        [ ! -e "$file" ] || ln -s "$file" "$CARGO_HOME"
    done
}

refresh_apt() {
    [ -n "${apt_is_fresh:-}" ] || apt-get update -qq
    apt_is_fresh=1
}

apt_install() {
    note "installing $*"
    refresh_apt
    DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "$@" >/dev/null
}

# need PACKAGE:PROGRAM... installs each package whose program, a name on PATH or a full path, is missing.
# Going by the program leaves alone one from another source, such as Docker's containerd.
need() {
    local pair missing=()
    for pair in "$@"; do
        command -v "${pair#*:}" >/dev/null || missing+=("${pair%%:*}")
    done
    [ ${#missing[@]} = 0 ] || apt_install "${missing[@]}"
}

# unpack FOLDER APT-ARGUMENT... extracts packages under the tools folder, where they start no service and
# replace nothing. The folder appears whole or not at all.
unpack() {
    local folder=$HOLDFAST_TOOLS/$1 work deb
    shift
    note "unpacking ${folder##*/}"
    work=$(mktemp -d "$HOLDFAST_TOOLS/.unpack.XXXXXX")
    (cd "$work" && apt-get -qq -o APT::Sandbox::User=root download "$@")
    for deb in "$work"/*.deb; do
        dpkg-deb --extract "$deb" "$work/tree"
        # Scanners of images look here for what an image without dpkg was made from.
        mkdir -p "$work/tree/var/lib/dpkg/status.d"
        dpkg-deb --field "$deb" >"$work/tree/var/lib/dpkg/status.d/$(dpkg-deb --field "$deb" Package)"
    done
    mv "$work/tree" "$folder"
    rm -r "$work"
}

need_python() {
    [ ! -x "$HOLDFAST_TOOLS/python/bin/pip" ] || return 0
    python3 -c 'import ensurepip' 2>/dev/null || apt_install python3-venv
    python3 -m venv "$HOLDFAST_TOOLS/python"
}

# conda FOLDER SPEC... A prefix cannot be moved into place, so a mark says that it is whole.
conda() {
    local prefix=$HOLDFAST_TOOLS/$1
    shift
    [ ! -e "$prefix/.whole" ] || return 0
    note "installing $* from conda-forge"
    rm -rf "$prefix"
    if command -v micromamba >/dev/null; then
        micromamba create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge "$@"
    else
        need_python
        "$HOLDFAST_TOOLS/python/bin/pip" install --quiet 'py-rattler==0.28.*'
        "$HOLDFAST_TOOLS/python/bin/python" -B hack/conda.py "$prefix" "$@"
    fi
    touch "$prefix/.whole"
}

# from_suite SUITE[/ARCHITECTURE] FOLDER PACKAGE... takes packages from another Debian, through the machine's own mirror
# but with lists of its own, so that the machine's apt never sees that suite.
from_suite() {
    local suite=${1%/*} folder=$2 state=$HOLDFAST_TOOLS/.apt/$1 mirror
    [ ! -d "$HOLDFAST_TOOLS/$folder" ] || return 0
    local private=(-o "Dir::Etc::SourceList=$state/sources.list" -o "Dir::Etc::SourceParts=$state/none"
        -o "Dir::State::Lists=$state/lists" -o "Dir::Cache=$state" -o Dir::State::Status=/dev/null)
    [[ $1 != */* ]] || private+=(-o "APT::Architecture=${1#*/}" -o "APT::Architectures=${1#*/}")
    shift 2
    if [ ! -d "$state" ]; then
        # Later suites are signed with keys that only an updated keyring has.
        apt_install debian-archive-keyring
        # shellcheck disable=SC2016 # apt fills in the field
        mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | sed -n 1p)
        [ -n "$mirror" ] || die "apt has no Debian mirror; the tests need Debian 12"
        mkdir -p "$state/lists/partial" "$state/none"
        echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror $suite main" >"$state/sources.list"
        apt-get -qq -o APT::Sandbox::User=root "${private[@]}" update
    fi
    unpack "$folder" "${private[@]}" "$@"
}

# image_parts ARCHITECTURE unpacks what the storage driver's image holds besides the driver.
image_parts() {
    from_suite "bookworm/$1" "image-$1" base-files libc6 libgcc-s1 gcc-12-base libblkid1 libuuid1 \
        e2fsprogs libext2fs2 libcom-err2 xfsprogs libinih1 liburcu8
    rm -rf "$HOLDFAST_TOOLS/.apt/bookworm"
}

# Enough to build the programs and boot one node.
need_node_parts() {
    need gcc:cc containerd:containerd runc:runc containernetworking-plugins:/usr/lib/cni/bridge \
        iproute2:ip iptables:iptables e2fsprogs:mkfs.ext4 tini:tini curl:curl
    [ -e /usr/include/stdio.h ] || apt_install libc6-dev
    if [ ! -d "$HOLDFAST_TOOLS/busybox" ]; then
        refresh_apt
        unpack busybox busybox-static
    fi
}

proxy_options=(--profile proxy --package holdfast-cloud --package holdfast-ingress)

# Puts those two beside the release agent.
build_proxies() {
    as_caller cargo build --locked "${proxy_options[@]}" --target-dir "$target"
    as_caller ln -f "$target"/proxy/holdfast-{cloud,ingress} "$target/release"
}

# nginx is only unpacked, as its package would start it. So its libraries must come from the machine.
need_nginx() {
    [ ! -d "$HOLDFAST_TOOLS/nginx" ] || return 0
    apt_install libcrypt1 libpcre2-8-0 libssl3 zlib1g
    unpack nginx nginx
}

# hack/install puts a Go here only where the machine's own will not do.
use_installed_go() {
    [ ! -x "$HOLDFAST_TOOLS/go/bin/go" ] || PATH=$HOLDFAST_TOOLS/go/bin:$PATH
}

# go_build MODULE COMMAND ARGUMENT... Unoptimised code compiles sooner, and the tests mostly wait.
go_build() {
    CGO_ENABLED=${cgo:-0} nice -n 19 go -C "hack/tools/$1" "$2" -buildvcs=false \
        -gcflags='all=-N -l -dwarf=false' -ldflags='-s -w' "${@:3}"
}

# shellcheck disable=SC2034 # the commands use it
go_release_flags=(-buildvcs=false -tags no_btrfs -gcflags=all=-dwarf=false)

# go_source MODULE DEPENDENCY prints the folder of a pinned dependency.
go_source() {
    go -C "hack/tools/$1" mod download "$2"
    go -C "hack/tools/$1" list -m -f '{{.Dir}}' "$2"
}
