# shellcheck shell=bash
# Builds the programs for $arch, and sees that they run on Debian 12. Part of hack/package and hack/vm-test.
# shellcheck disable=SC2154 # hack/package sets the options and folders

programs=(holdfast holdfast-cni holdfast-csi containerd-shim-holdfast-v2) proxies=()
declare -A cpu=([amd64]=x86_64 [arm64]=aarch64)
debian_12_glibc=2.36

architecture_of() {
    [ -f "$1" ] || die "$1 is missing"
    case $(LC_ALL=C readelf --file-header "$1" 2>/dev/null) in
    *Machine:*X86-64*) echo amd64 ;;
    *Machine:*AArch64*) echo arm64 ;;
    *) die "$1 is not a program for amd64 or arm64" ;;
    esac
}

is_native() { [ "$arch" = "$(dpkg --print-architecture)" ]; }

# run PROGRAM ARGUMENT... runs one of $arch.
run() {
    if is_native; then "$@"; else "qemu-${cpu[$arch]}" -L "/usr/${cpu[$arch]}-linux-gnu" "$@"; fi
}

need_cross_tools() {
    local gnu=${cpu[$arch]}-linux-gnu
    need "gcc-${gnu/_/-}:$gnu-gcc" "libc6-dev-$arch-cross:/usr/$gnu/include/stdio.h" "qemu-user:qemu-${cpu[$arch]}"
}

# Leaves their folder in $built.
build_programs() {
    note "building for $arch"
    if is_native; then
        need_rust
        need gcc:cc libc6-dev:/usr/include/stdio.h
        as_caller cargo build --locked --release --target-dir "$target"
        [ ${#proxies[@]} = 0 ] || build_proxies
        built=$target/release
        return
    fi
    # The oldest Rust that the project supports, which conda-forge has with a library for each architecture.
    local rust triple=${cpu[$arch]}-unknown-linux-gnu compiler=${cpu[$arch]}-linux-gnu-gcc folder=$target
    rust=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' Cargo.toml)
    conda "rust-$rust-$arch" "rust=$rust" "rust-std-$triple=$rust"
    [ "$caller" = root ] || folder=$HOLDFAST_TOOLS/target
    (
        borrow_cargo
        triple_name=${triple//-/_}
        build=(env PATH="$HOLDFAST_TOOLS/rust-$rust-$arch/bin:$PATH" "CC_$triple_name=$compiler"
            "CARGO_TARGET_${triple_name^^}_LINKER=$compiler" cargo build --locked --target "$triple" --target-dir "$folder/cross")
        "${build[@]}" --release
        if [ ${#proxies[@]} != 0 ]; then
            "${build[@]}" "${proxy_options[@]}"
            ln -f "$folder/cross/$triple"/proxy/holdfast-{cloud,ingress} "$folder/cross/$triple/release"
        fi
    )
    built=$folder/cross/$triple/release
}

# Puts the programs in $work/bin. Sets $glibc to the least version that they need, and $release to their version.
gather_programs() {
    local built=$given gnu=${cpu[$arch]}-linux-gnu name found
    is_native || need_cross_tools
    [ -n "$given" ] || build_programs
    mkdir "$work/bin"
    for name in "${programs[@]}" "${proxies[@]}"; do
        found=$(architecture_of "$built/$name")
        [ "$found" = "$arch" ] || die "$built/$name is for $found, not $arch"
        install --strip --strip-program "$gnu-strip" "$built/$name" "$work/bin"
    done
    glibc=$(readelf --version-info "$work"/bin/* | grep -oP 'Name: GLIBC_\K[0-9.]+' | sort -V | tail -n 1)
    dpkg --compare-versions "$glibc" le $debian_12_glibc ||
        die "the programs need glibc $glibc, and Debian 12 has $debian_12_glibc; build them there"
    # The plugin says what it is when no runtime has called it.
    run "$work/bin/holdfast-cni" 2>&1 | grep -q '^holdfast-cni ' || die "$built/holdfast-cni does not run"
    run "$work/bin/containerd-shim-holdfast-v2" --version >/dev/null
    for name in holdfast-csi "${proxies[@]}"; do
        run "$work/bin/$name" --help >/dev/null
    done
    release=$(run "$work/bin/holdfast" -V)
    release=${version:-${release#holdfast }}
}
