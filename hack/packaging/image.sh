# shellcheck shell=bash
# The OCI archives of holdfast-csi, which is both the driver and the registrar, and of the proxies. Part of hack/package.
# shellcheck disable=SC2154 # hack/package sets the options and folders

# image_tree FOLDER PROGRAM TOOL...: those, their libraries, and their licences. There is no shell.
image_tree() {
    local tool emulator=(chroot "$1") inside=""
    image_parts "$arch"
    install -D -t "$1/usr/bin" "$work/bin/$2"
    install -D -m 644 -t "$1/usr/share/doc/holdfast" LICENSE
    crate_licenses "$2" >"$1/usr/share/doc/holdfast/CRATE-LICENSES"
    (
        cd "$HOLDFAST_TOOLS/image-$arch" || exit
        shopt -s nullglob
        cp --archive --parents "${@:3}" lib*/ld-* {,usr/}lib/*-linux-gnu/*.so* usr/share/doc/*/copyright \
            usr/share/common-licenses {etc,usr/lib}/os-release var/lib/dpkg/status.d "$1"
    )
    is_native || emulator=("qemu-${cpu[$arch]}" -L "$1") inside=$1
    for tool in "usr/bin/$2" "${@:3}"; do
        [[ $tool =~ (\.conf|resize2fs)$ ]] || "${emulator[@]}" "$inside/$tool" -V &>"$work/tried" ||
            die "/$tool does not run in the image: $(cat "$work/tried")"
    done
}

# blob TYPE stores standard input in the layout, and prints its descriptor.
blob() {
    local digest
    digest=$(tee "$work/blob" | sha256sum | cut -d' ' -f1)
    jq -nc --arg type "application/vnd.oci.image.$1" --arg digest "sha256:$digest" --argjson size "$(stat -c %s "$work/blob")" \
        '{mediaType: $type, $digest, $size}'
    mv "$work/blob" "$work/layout/blobs/sha256/$digest"
}

# make_image PROGRAM USER TOOL...
make_image() {
    local layer config manifest content
    need jq:jq
    rm -rf "$work/image" "$work/layout"
    image_tree "$work/image" "$1" "${@:3}"
    mkdir -p "$work/layout/blobs/sha256"
    archive "$work/image" . >"$work/layer.tar"
    content=$(sha256sum <"$work/layer.tar" | cut -d' ' -f1)
    layer=$(gzip -n "-$((level + 1))" <"$work/layer.tar" | blob layer.v1.tar+gzip)
    config=$(jq -nc --arg architecture "$arch" --arg content "sha256:$content" --arg release "$release" --arg program "$1" --arg user "$2" '{
        os: "linux", $architecture, created: (env.SOURCE_DATE_EPOCH | tonumber | todate),
        config: {Entrypoint: [$program], User: $user, Env: ["PATH=/usr/sbin:/usr/bin:/sbin"],
                 Labels: {"org.opencontainers.image.version": $release}},
        rootfs: {type: "layers", diff_ids: [$content]}}' | blob config.v1+json)
    manifest=$(jq -nc --argjson config "$config" --argjson layer "$layer" '{
        schemaVersion: 2, mediaType: "application/vnd.oci.image.manifest.v1+json", $config, layers: [$layer]}' |
        blob manifest.v1+json)
    jq -c --arg architecture "$arch" --arg tag "$release" --arg program "$1" '{schemaVersion: 2, manifests: [. + {
        platform: {os: "linux", $architecture},
        annotations: {"io.containerd.image.name": "localhost/\($program):\($tag)", "org.opencontainers.image.ref.name": $tag}
    }]}' <<<"$manifest" >"$work/layout/index.json"
    echo '{"imageLayoutVersion": "1.0.0"}' >"$work/layout/oci-layout"
    archive "$work/layout" oci-layout index.json blobs >"$work/out/$1-$release-linux-$arch.oci.tar"
}

make_oci() {
    make_image holdfast-csi 0 sbin/{mke2fs,mkfs.ext4,e2fsck,resize2fs,mkfs.xfs} usr/sbin/xfs_growfs etc/mke2fs.conf
}

# The program is also wanted alone, for commands such as crds.
make_proxy() {
    make_image "$1" 65532:65532
    install -D -t "$work/$1" "$work/bin/$1"
    install -m 644 -t "$work/$1" LICENSE
    crate_licenses "$1" >"$work/$1/CRATE-LICENSES"
    archive "$work/$1" "$1" LICENSE CRATE-LICENSES | xz "-$level" >"$work/out/$1-$release-linux-$arch.tar.xz"
}

make_cloud() { make_proxy holdfast-cloud; }
make_ingress() { make_proxy holdfast-ingress; }
