# hack/package defines tree, package_version and glibc. The scripts do what those in debian/ do, for the same reasons.

%global __os_install_post %{nil}
%global _build_id_links none
%global _rpmfilename %%{NAME}-%%{VERSION}-%%{RELEASE}.%%{ARCH}.rpm
%global _buildhost localhost
%global use_source_date_epoch_as_buildtime 1
%global clamp_mtime_to_source_date_epoch 1

Name: holdfast
Version: %{package_version}
Release: 1
Summary: Kubernetes node agent for edge hosts
License: Apache-2.0
AutoReqProv: no
Requires: libc.so.6(GLIBC_%{glibc})(64bit)
Requires: libgcc_s.so.1()(64bit)
Recommends: (containerd or containerd.io or cri-o)
# Were it recommended, it would be removed with this package, while its containers run on.
Suggests: crun

%description
holdfast takes the kubelet's place, with the kubelet's flags and configuration.
After a power cut with no uplink, its pods come back at the same addresses.

%install
cp -a "%{tree}/." "%{buildroot}"
mkdir -p "%{buildroot}/etc/kubernetes/manifests"

%files
/usr/bin/holdfast*
/usr/bin/containerd-shim-holdfast-v2
/usr/lib/systemd/system/holdfast.service
/usr/share/bash-completion/completions/holdfast
/usr/share/fish/vendor_completions.d/holdfast.fish
/usr/share/zsh/site-functions/_holdfast
/usr/share/holdfast
%doc /usr/share/doc/holdfast
%doc /usr/share/man/man1/holdfast*
%config(noreplace) /etc/crio/crio.conf.d/50-holdfast.conf
%dir /etc/kubernetes
%dir /etc/kubernetes/manifests

%posttrans
if [ -d /run/systemd/system ]; then
    systemctl daemon-reload
    systemctl try-restart holdfast.service || echo "holdfast did not restart; run: holdfast doctor" >&2
fi

%preun
if [ "$1" = 0 ] && command -v systemctl >/dev/null; then
    [ ! -d /run/systemd/system ] || systemctl stop holdfast.service || true
    systemctl --no-reload --quiet disable holdfast.service || true
fi
if [ "$1" = 0 ] && [ -d /opt/holdfast/bin ]; then
    touch /opt/holdfast/bin/shim-is-off || true
fi

%postun
if [ "$1" = 0 ] && [ -d /run/systemd/system ]; then
    systemctl daemon-reload || true
fi
