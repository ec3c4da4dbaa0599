# shellcheck shell=bash
# The .deb, the RPM and the tarball, each into $work/out. Part of hack/package.
# shellcheck disable=SC2154 # hack/package sets the options and folders

for_cri_o=/etc/crio/crio.conf.d/50-holdfast.conf

# lay_out FOLDER PREFIX fills the folder with what is to be installed under the prefix.
lay_out() {
    local share=$1/share agent=$work/bin/holdfast
    install -D -t "$1/bin" "${programs[@]/#/$work/bin/}"
    mkdir -p "$1/lib/systemd/system" "$share"/{man/man1,doc/holdfast,holdfast} \
        "$share"/{bash-completion/completions,zsh/site-functions,fish/vendor_completions.d}
    sed -e '1,/^$/d' -e "s|/usr/local/bin/|$2/bin/|" deploy/holdfast.service >"$1/lib/systemd/system/holdfast.service"
    run "$agent" manual "$share/man/man1" >/dev/null
    gzip -9n "$share"/man/man1/*
    run "$agent" completions bash >"$share/bash-completion/completions/holdfast"
    run "$agent" completions zsh >"$share/zsh/site-functions/_holdfast"
    run "$agent" completions fish >"$share/fish/vendor_completions.d/holdfast.fish"
    cp -r --no-preserve=mode README.md CHANGELOG.md CONTRIBUTING.md SECURITY.md LICENSE docs "$share/doc/holdfast"
    crate_licenses holdfast holdfast-cni holdfast-csi holdfast-shim >"$share/doc/holdfast/CRATE-LICENSES"
    cp -r --no-preserve=mode deploy "$share/holdfast"
    sed -i "s|\(image: localhost/holdfast-[a-z]*\):.*|\1:$release|" "$share"/holdfast/deploy/*/*.yaml
}

# archive FOLDER NAME... prints a tar archive that depends only on the files' names, modes and content.
archive() { tar --create --sort=name --owner=0 --group=0 --numeric-owner --mtime="@$SOURCE_DATE_EPOCH" --directory "$@"; }

# To both package managers, a tilde sorts a candidate before its release.
package_version() { echo "${release/-/\~}"; }

make_tar() {
    local name=holdfast-$release-linux-$arch
    lay_out "$work/$name" /usr/local
    archive "$work" "$name" | xz "-$level" >"$work/out/$name.tar.xz"
}

# filled NAME prints a file of debian/, with the values of make_deb in it.
filled() {
    local text field
    text=$(<"hack/packaging/debian/$1")
    for field in "VERSION=$(package_version)" "ARCH=$arch" "GLIBC=$glibc" "SIZE=$size" \
        "DATE=$(date --utc --rfc-email --date "@$SOURCE_DATE_EPOCH")" "MAINTAINER=$maintainer"; do
        text=${text//"@${field%%=*}@"/"${field#*=}"}
    done
    echo "$text"
}

make_deb() {
    local root=$work/deb doc=$work/deb/usr/share/doc/holdfast size=""
    lay_out "$root/usr" /usr
    mkdir -p "$root/etc/kubernetes/manifests"
    install -D -m 644 deploy/cri-o.conf "$root$for_cri_o"
    # Where Debian looks for these.
    mv "$root"/usr/share/zsh/{site-functions,vendor-completions}
    rm "$doc/LICENSE"
    install -m 644 hack/packaging/debian/copyright "$doc"
    filled changelog | gzip -9n >"$doc/changelog.gz"
    install -D -m 644 hack/packaging/debian/lintian-overrides "$root/usr/share/lintian/overrides/holdfast"
    size=$(du --summarize --apparent-size --block-size=1K "$root" | cut -f1)
    install -D -t "$root/DEBIAN" hack/packaging/debian/{postinst,prerm,postrm}
    echo "$for_cri_o" >"$root/DEBIAN/conffiles"
    filled control >"$root/DEBIAN/control"
    (cd "$root" && find usr -type f -print0 | LC_ALL=C sort -z | xargs -0 md5sum) >"$root/DEBIAN/md5sums"
    dpkg-deb --root-owner-group -Zxz "-z$level" --build "$root" "$work/out" >/dev/null
}

make_rpm() {
    need rpm:rpmbuild
    lay_out "$work/rpm/usr" /usr
    install -D -m 644 deploy/cri-o.conf "$work/rpm$for_cri_o"
    rpmbuild -bb --quiet --target "${cpu[$arch]}-linux" --define "_topdir $work/rpmbuild" --define "_rpmdir $work/out" \
        --define "tree $work/rpm" --define "package_version $(package_version)" --define "glibc $glibc" \
        --define "_binary_payload w$level.xzdio" hack/packaging/holdfast.spec >&2
}
